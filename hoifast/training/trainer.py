"""One process's networks, data and optimiser, and one update of them."""

from collections.abc import Iterator

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from hoifast.errors import HoifastError, InputError
from hoifast.loading.checkpoint import load_checkpoint
from hoifast.loading.text import TextEncoder
from hoifast.training import checkpoints, export
from hoifast.training.batches import Batches, Prompts
from hoifast.training.draws import Viewer, shares
from hoifast.training.networks import Denoiser, add_lora, frozen_controlnet, new_controlnet
from hoifast.training.objective import Objective
from hoifast.training.plan import Plan
from hoifast.training.settings import ControlNetRecipe
from hoifast_engines.selection import DTYPES


class Trainer:
    def __init__(self, plan: Plan, accelerator: Accelerator) -> None:
        self.plan, self.accelerator, self.step = plan, accelerator, 0
        recipe, device = plan.recipe, accelerator.device
        self.dtype = DTYPES.get(accelerator.mixed_precision, torch.float32)

        base, self.lora = load_checkpoint(plan.source), None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            if isinstance(recipe, ControlNetRecipe):
                controlnet = new_controlnet(base.unet, recipe.embedding_channels)
            else:
                assert plan.controlnet
                controlnet, self.lora = frozen_controlnet(plan.controlnet), add_lora(base.unet, recipe)
        self.denoiser = Denoiser(base.unet, controlnet)
        self.denoiser.place(device, self.dtype)
        if plan.running.gradient_checkpointing:
            base.unet.enable_gradient_checkpointing()
            controlnet.enable_gradient_checkpointing()

        vae = torch.nn.Module.to(base.vae, device, self.dtype).to(memory_format=torch.channels_last)
        prompts = Prompts(
            TextEncoder(base.tokenizer, base.text_encoder, device, self.dtype), plan.examples.items
        )
        self.batches = Batches(
            Viewer(plan.examples, plan.size, recipe.seed), vae, accelerator, plan.running.workers
        )
        self.objective = Objective(base.scheduler_config, prompts, plan.size, recipe.batch_size, recipe.seed)

        self.weights = self.denoiser.learning()
        self.adamw = torch.optim.AdamW(
            self.weights.values(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
        )
        if plan.checkpoint.exists():
            record = checkpoints.restore(plan.checkpoint, self.weights, self.adamw)
            self.step = record.step
            if accelerator.scaler and record.scaler:
                accelerator.scaler.load_state_dict(record.scaler)
        if len(set(gather_object([self.step]))) > 1:
            raise InputError(
                f"the processes see different checkpoints: put {plan.work} where all can read it"
            )
        self.model, self.optimizer = accelerator.prepare(self.denoiser, self.adamw)

    def updates(self) -> Iterator[Tensor]:
        """Trains to the last step. After each update, yields this process's loss, still on the device."""
        recipe, accelerator, passes = self.plan.recipe, self.accelerator, self.plan.running.accumulate
        steps = range(self.step, self.plan.steps)
        split = (steps, recipe.batch_size, passes, accelerator.process_index, accelerator.num_processes)
        work = zip(self.batches.at(shares(*split)), shares(*split), strict=True)
        for step in steps:
            self.adamw.param_groups[0]["lr"] = recipe.rate(step, self.plan.steps)
            losses = []
            for _ in range(passes):
                with accelerator.accumulate(self.model):  # gradients are exchanged in the last pass only
                    loss = self.objective(self.model, *next(work))
                    accelerator.backward(loss)
                losses.append(loss.detach())
            accelerator.clip_grad_norm_(self.weights.values(), recipe.clip_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step = step + 1
            yield torch.stack(losses).mean()

    def check_finite(self, *tensors: Tensor) -> None:
        if not torch.stack([each.isfinite().all() for each in tensors]).all():
            raise HoifastError(
                f"training diverged by step {self.step}: start again with a lower --learning-rate, or "
                "another --precision"
            )

    def save(self) -> None:
        self.check_finite(*self.weights.values())  # or a sound checkpoint would be lost
        scaler = self.accelerator.scaler and self.accelerator.scaler.state_dict()
        record = checkpoints.Record(step=self.step, identity=self.plan.identity, scaler=scaler)
        checkpoints.save(self.plan.checkpoint, record, self.weights, self.adamw)

    def export(self) -> None:
        if self.lora is None:
            export.export_controlnet(self.plan, self.denoiser.controlnet)
        else:
            export.export_lora(self.plan, self.lora)
