"""Runs a plan: updates, and between them the log, the samples and the checkpoints."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch.utils.tensorboard import SummaryWriter

from hoifast.errors import InputError
from hoifast.files import claim
from hoifast.loading.safety import load_safety_checker
from hoifast.runtime.failures import explained_memory
from hoifast.training.draws import keys_at
from hoifast.training.export import SCRATCH
from hoifast.training.plan import Plan
from hoifast.training.samples import Sampler
from hoifast.training.trainer import Trainer

log = logging.getLogger(__name__)

LOG_EVERY = 10  # reading the loss waits for the device
SAMPLES = 4
# These keep the recipe, so that the checkpoint resumes.
_SAVE_MEMORY = (
    "run again with a higher --accumulate, such as 4, or with --gradient-checkpointing or --sample-every 0"
)


class Report(NamedTuple):
    activity: str
    done: int
    total: int
    loss: float | None = None


def train(plan: Plan, progress: Callable[[Report], None] = lambda _: None) -> bool:
    """Trains or resumes, and writes the adapter. Only the main process reports, writes and returns True."""
    accelerator = _accelerator(plan)
    main = accelerator.is_main_process
    with explained_memory(_SAVE_MEMORY), ExitStack() as stack:
        if main:
            stack.enter_context(_claimed(plan))
        trainer = Trainer(plan, accelerator)
        if main:
            _announce(trainer)
            # Events from the steps that a killed run did after its last checkpoint are hidden.
            board = stack.enter_context(SummaryWriter(plan.work, purge_step=trainer.step + 1))
            show_samples = _sampling(trainer, board)
        if plan.recipe.cache_latents and trainer.step < plan.steps:
            trainer.batches.cache(
                lambda done, total: progress(Report("encoding", done, total)) if main else None
            )

        def due(every: int) -> bool:
            return every > 0 and (trainer.step % every == 0 or trainer.step == plan.steps)

        losses, mean, since = [], None, time.perf_counter()
        for loss in trainer.updates():
            losses.append(loss)
            if due(LOG_EVERY):
                loss = accelerator.reduce(torch.stack(losses).mean(), "mean")
                trainer.check_finite(loss)
                mean, now = loss.item(), time.perf_counter()
                if main:
                    speed = len(losses) * plan.recipe.batch_size / (now - since)
                    rate = plan.recipe.rate(trainer.step - 1, plan.steps)
                    for name, value in {
                        "loss": mean,
                        "learning_rate": rate,
                        "examples_per_second": speed,
                    }.items():
                        board.add_scalar(name, value, trainer.step)
                losses, since = [], now
            if main:
                progress(Report(plan.stage, trainer.step, plan.steps, mean))
                if due(plan.running.checkpoint_every):
                    trainer.save()
                    board.flush()
                if due(plan.running.sample_every):
                    show_samples()
        if main:
            trainer.export()
    accelerator.end_training()
    return main


def _accelerator(plan: Plan) -> Accelerator:
    if plan.running.device == "cuda" and not torch.cuda.is_available():
        raise InputError("there is no device 'cuda' here: check the driver and torch, or use --device cpu")
    cpu = plan.running.device == "cpu" or not torch.accelerator.is_available()
    precision = plan.recipe.precision
    if precision == "auto" and not cpu and torch.cuda.is_available():
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if precision == "fp16" and cpu:
        raise InputError("training in fp16 needs a GPU: use --precision bf16 or fp32")
    accelerator = Accelerator(
        cpu=cpu,
        mixed_precision="no" if precision in ("auto", "fp32") else precision,
        gradient_accumulation_steps=plan.running.accumulate,
    )
    if plan.recipe.batch_size % (parts := accelerator.num_processes * plan.running.accumulate):
        raise InputError(
            f"a batch of {plan.recipe.batch_size} does not split into {parts} equal passes: make "
            "--batch-size a multiple of --accumulate times the number of processes"
        )
    return accelerator


@contextmanager
def _claimed(plan: Plan) -> Iterator[None]:
    """Keeps other runs out of the work folder, and clears what a killed one left half-written."""
    plan.output.mkdir(parents=True, exist_ok=True)
    with claim(plan.work):
        for pattern in ".*.part", ".tmp*":  # the second are safetensors' own
            for file in plan.work.glob(pattern):
                file.unlink()
        for folder in plan.output.glob(f"{SCRATCH}*"):
            shutil.rmtree(folder)
        yield


def _announce(trainer: Trainer) -> None:
    plan, accelerator = trainer.plan, trainer.accelerator
    weights = sum(weight.numel() for weight in trainer.weights.values())
    precision = str(trainer.dtype).removeprefix("torch.")
    log.info(
        f"Training {weights:,} weights for {plan.steps:,} steps of {plan.recipe.batch_size} on "
        f"{len(plan.examples.items):,} examples at {plan.size} px, in {precision} on "
        f"{accelerator.num_processes} × {accelerator.device.type}."
    )
    if trainer.step:
        log.info(f"Resuming from step {trainer.step:,}.")
    log.info(f"To follow it: tensorboard --logdir {plan.work.parent}")


def _sampling(trainer: Trainer, board: SummaryWriter) -> Callable[[], None]:
    """Always the same examples and noise, so that only the weights differ from one sheet to the next."""
    plan, batches, objective = trainer.plan, trainer.batches, trainer.objective
    safety = load_safety_checker(plan.source, trainer.accelerator.device, trainer.dtype)
    sampler = Sampler(trainer.denoiser, batches.vae, objective.scheduler, objective.prompts, safety)

    def show() -> None:
        views = batches.viewer[keys_at(range(SAMPLES), plan.recipe.seed, len(plan.examples.items))]
        if isinstance(views, InputError):
            raise views
        with trainer.accelerator.autocast():
            board.add_image("samples", sampler.sheet(views), trainer.step)

    return show
