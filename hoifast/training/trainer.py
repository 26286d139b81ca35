"""One process's networks, data and optimiser, and one update of them."""

from collections.abc import Iterator

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from diffusers import ControlNetModel
from torch import Tensor

from hoifast.errors import HoifastError, InputError, Option
from hoifast.loading.checkpoint import load_checkpoint
from hoifast.loading.pretrained import load_part
from hoifast.loading.text import TextEncoder
from hoifast.training import checkpoints, export
from hoifast.training.batches import Batches, Prompts
from hoifast.training.config import RunConfig
from hoifast.training.draws import Viewer, shares
from hoifast.training.networks import ControlledUNet, add_lora, new_controlnet
from hoifast.training.objective import Objective
from hoifast.training.settings import ControlNetRecipe
from hoifast_engines.selection import DTYPES


class Trainer:
    def __init__(self, config: RunConfig, accelerator: Accelerator) -> None:
        self.config, self.accelerator, self.step = config, accelerator, 0
        recipe, device = config.recipe, accelerator.device
        self.dtype = DTYPES.get(accelerator.mixed_precision, torch.float32)

        base, self.lora = load_checkpoint(config.source), None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            if isinstance(recipe, ControlNetRecipe):
                controlnet = new_controlnet(base.unet, recipe.embedding_channels)
            else:
                assert config.controlnet
                controlnet = load_part(ControlNetModel, config.controlnet)
                self.lora = add_lora(base.unet, recipe)
        self.denoiser = ControlledUNet(base.unet, controlnet)
        self.denoiser.place(device, self.dtype)
        if config.running.gradient_checkpointing:
            base.unet.enable_gradient_checkpointing()
            controlnet.enable_gradient_checkpointing()

        vae = torch.nn.Module.to(base.vae, device, self.dtype).to(memory_format=torch.channels_last)
        prompts = Prompts(TextEncoder(base).to(device, self.dtype), config.examples.items)
        viewer = Viewer(config.examples, config.size, recipe.seed)
        self.batches = Batches(viewer, vae, accelerator, config.running.workers)
        self.objective = Objective(base.scheduler_config, prompts, config.size, recipe)

        self.weights = self.denoiser.trainable()
        self.adamw = torch.optim.AdamW(
            self.weights.values(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
        )
        if config.checkpoint.exists():
            state = checkpoints.restore(config.checkpoint, self.weights, self.adamw)
            self.step = state.step
            if accelerator.scaler and state.scaler:
                accelerator.scaler.load_state_dict(state.scaler)
        if len(set(gather_object([self.step]))) > 1:
            raise InputError(f"the processes see different checkpoints: let them all share {config.work}")
        self.model, self.optimizer = accelerator.prepare(self.denoiser, self.adamw)

    def updates(self) -> Iterator[Tensor]:
        """Trains to the last step. After each update, yields this process's loss, still on the device."""
        recipe, accelerator, passes = self.config.recipe, self.accelerator, self.config.running.accumulate
        steps = range(self.step, self.config.steps)
        split = (steps, recipe.batch_size, passes, accelerator.process_index, accelerator.num_processes)
        work = zip(self.batches.at(shares(*split)), shares(*split), strict=True)
        for step in steps:
            self.adamw.param_groups[0]["lr"] = recipe.rate(step, self.config.steps)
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
            remedy = "a lower ", Option("learning_rate"), ", or another ", Option("precision")
            raise HoifastError(f"training diverged by step {self.step}: start again with ", *remedy)

    def save(self) -> None:
        self.check_finite(*self.weights.values())  # or the last good checkpoint would be replaced
        scaler = self.accelerator.scaler and self.accelerator.scaler.state_dict()
        state = checkpoints.RunState(
            step=self.step, identity=self.config.identity, revision=self.config.source.revision, scaler=scaler
        )
        checkpoints.save(self.config.checkpoint, state, self.weights, self.adamw)

    def export(self) -> None:
        if self.lora is None:
            export.export_controlnet(self.config, self.denoiser.controlnet)
        else:
            export.export_lora(self.config, self.lora)
