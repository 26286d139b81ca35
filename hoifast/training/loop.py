"""Runs a stage: updates, and between them the log, the samples and the checkpoints."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import torch
from accelerate import Accelerator

from hoifast.errors import HoifastError, InputError, Message, Option, counted
from hoifast.loading.safety import load_safety_checker
from hoifast.runtime.failures import explained_failures
from hoifast.training.config import RunConfig
from hoifast.training.events import EventLog
from hoifast.training.samples import Previewer
from hoifast.training.trainer import Trainer

log = logging.getLogger(__name__)

LOG_EVERY = 10  # reading the loss waits for the device
# None of these changes the weights, so the checkpoint still resumes.
_SAVE_MEMORY = Message(
    "run again with a higher ",
    Option("accumulate"),
    ", such as 4, or with ",
    Option("gradient_checkpointing", True),
    " or ",
    Option("sample_every", 0),
)


def train(config: RunConfig, progress: Callable[[str, int, int, float | None], None]) -> bool:
    """Trains or resumes, and writes the adapter. Only the main process reports, writes and returns True.

    `progress` gets the activity, how much of it is done, its total, and the latest mean loss.
    """
    accelerator = _accelerator(config)
    main = accelerator.is_main_process
    with explained_failures(_SAVE_MEMORY), ExitStack() as stack:
        if main:
            stack.enter_context(_claimed(config))
        trainer = Trainer(config, accelerator)
        if main:
            _announce(trainer)
            board = stack.enter_context(closing(EventLog(config.work, first_step=trainer.step + 1)))
            safety = load_safety_checker(config.source, accelerator.device, trainer.dtype)
            previewer = Previewer(trainer, safety)
        if config.recipe.cache_latents and trainer.step < config.steps:
            trainer.batches.cache(
                lambda done, total: progress("encoding", done, total, None) if main else None
            )

        def due(every: int) -> bool:
            return every > 0 and (trainer.step % every == 0 or trainer.step == config.steps)

        losses, mean, since = [], None, time.perf_counter()
        for loss in trainer.updates():
            losses.append(loss)
            if due(LOG_EVERY):
                loss = accelerator.reduce(torch.stack(losses).mean(), "mean")
                trainer.check_finite(loss)
                mean, now = loss.item(), time.perf_counter()
                if main:
                    speed = len(losses) * config.recipe.batch_size / (now - since)
                    rate = config.recipe.rate(trainer.step - 1, config.steps)
                    board.add_scalars(trainer.step, loss=mean, learning_rate=rate, examples_per_second=speed)
                losses, since = [], now
            if main:
                progress(config.stage, trainer.step, config.steps, mean)
                if due(config.running.checkpoint_every):
                    trainer.save()
                if due(config.running.sample_every):
                    with accelerator.autocast():
                        board.add_image("samples", previewer.sheet(), trainer.step)
        if main:
            trainer.export()
    accelerator.end_training()
    return main


def _accelerator(config: RunConfig) -> Accelerator:
    if config.running.device == "cuda" and not torch.cuda.is_available():
        remedy = "check the driver and torch, or use ", Option("device", "cpu")
        raise InputError("there is no device 'cuda' here: ", *remedy, field="device")
    cpu = config.running.device == "cpu" or not torch.accelerator.is_available()
    precision = config.recipe.precision
    if precision == "auto" and not cpu and torch.cuda.is_available():
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if precision == "fp16" and cpu:
        raise InputError(Option("precision", "fp16"), " needs a GPU: use bf16 or fp32")
    accelerator = Accelerator(
        cpu=cpu,
        mixed_precision="no" if precision in ("auto", "fp32") else precision,
        gradient_accumulation_steps=config.running.accumulate,
    )
    if config.recipe.batch_size % (parts := accelerator.num_processes * config.running.accumulate):
        cause = Option("batch_size", config.recipe.batch_size), f" does not split into {parts} equal passes"
        raise InputError(*cause, ": make it a multiple of ", Option("accumulate"), " times the processes")
    return accelerator


@contextmanager
def _claimed(config: RunConfig) -> Iterator[None]:
    """Keeps other runs out of the adapter and the work folder, and explains a failure to write to them."""
    try:
        with (
            config.output_folder.claim(lambda _: config.check_output()),
            config.work_folder.claim(lambda _: config.check_checkpoint()),
        ):
            yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise HoifastError(
            f"training stopped ({error}): check that {config.work} and {config.output} can be written and "
            "have room, then run it again to resume from the last checkpoint"
        ) from error


def _announce(trainer: Trainer) -> None:
    config, accelerator = trainer.config, trainer.accelerator
    weights = sum(weight.numel() for weight in trainer.weights.values())
    precision = str(trainer.dtype).removeprefix("torch.")
    log.info(
        f"Training {weights:,} parameters for {config.steps:,} steps of {config.recipe.batch_size} on "
        f"{len(config.examples.items):,} examples at {config.size} px, in {precision} on "
        f"{accelerator.num_processes} × {accelerator.device.type}."
    )
    if left_out := config.examples.left_out:
        log.info(f"Left out {counted(left_out, 'annotation')} whose object is a person or is too small.")
    if trainer.step:
        log.info(f"Resuming from step {trainer.step:,}.")
    log.info(f"To follow it: tensorboard --logdir {config.work.parent}")
