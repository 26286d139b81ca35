"""`hoifast train controlnet` and `hoifast train lora`."""

from __future__ import annotations

import os
import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from pydantic import BaseModel

from hoifast.cli import options as shared
from hoifast.cli.options import Decorator, field
from hoifast.errors import needs_extra
from hoifast.request import DtypeName
from hoifast.training.settings import (
    ControlNetRecipe,
    Data,
    DeviceName,
    LoraRecipe,
    Running,
    SavedDtype,
    ScheduleName,
)

if TYPE_CHECKING:
    from hoifast.cli.console import Display

_PATH = click.Path(path_type=Path)
_LINE_SECONDS = 30


def _options(recipe: type[BaseModel], formats: str, model: str, *own: Decorator) -> Decorator:
    return shared.together(
        click.option("--annotations", type=_PATH, metavar="FILE", required=True, help=f"In {formats}."),
        click.option("--images", type=_PATH, metavar="DIR", required=True, help="The images that it names."),
        click.option("--captions", type=_PATH, metavar="FILE", help="Scene prompts.  [default: a template]"),
        *own,
        click.option("--model", metavar="ID|DIR|FILE|mini", help=f"The base.  [default: {model}]"),
        click.option("--revision", metavar="COMMIT", help="A hub model's commit, tag or branch."),
        click.option("--model-config", metavar="ID|DIR", help="The configs and tokenizer for a single file."),
        click.option(
            "--work", type=_PATH, metavar="DIR", help="Checkpoint and log.  [default: OUTPUT/training]"
        ),
        field(recipe, "steps", int, "Updates.  [default: one pass over the examples]"),
        field(recipe, "batch_size", int, "Examples in an update, over all processes."),
        field(recipe, "learning_rate", float, "AdamW's."),
        field(recipe, "schedule", ScheduleName, "The rate's course."),
        field(recipe, "warmup", int, "Updates over which the rate rises from 0."),
        field(recipe, "weight_decay", float, "AdamW's."),
        field(recipe, "clip_norm", float, "The greatest norm of the gradient."),
        field(recipe, "size", int, "The side of a training image.  [default: the model's]"),
        field(recipe, "min_area", float, "The least object, in pixels.  [default: 300; for pairs, over 250]"),
        field(recipe, "precision", DtypeName, "auto is bf16 or else fp16 on a GPU, and fp32 on a CPU."),
        field(recipe, "cache_latents", bool, "Encode each example once, with one crop, mask and caption."),
        field(recipe, "seed", int, "Fixes the starting weights, the order and the noise."),
        field(Data, "max_bad", float, "The share of images that may be missing or unusable."),
        field(Running, "device", DeviceName, "auto takes a GPU if there is one."),
        field(Running, "accumulate", int, "Passes that each process splits its share of a batch into."),
        field(Running, "gradient_checkpointing", bool, "Recompute activations, to save memory."),
        field(Running, "workers", int, "Image readers for each process.  [default: up to 8; 0 on a CPU]"),
        field(Running, "checkpoint_every", int, "Updates between checkpoints."),
        field(Running, "sample_every", int, "Updates between sample images; 0 is none."),
        field(Running, "save_dtype", SavedDtype, "Of the adapter's weights."),
        click.option(
            "--safety-checker/--no-safety-checker",
            default=True,
            help="Use the base's, if it has one, on the samples.  [default: on]",
        ),
    )


@click.group()
def train() -> None:
    """Train an adapter for inpaint: its ControlNet, then its LoRA.

    The same command resumes a run that was stopped. For several GPUs, start it with
    `accelerate launch --multi_gpu -m hoifast train ...`.
    """


@train.command()
@_options(
    ControlNetRecipe,
    "COCO's format or either of HICO-DET's",
    "Stable Diffusion 2 inpainting",
    click.option("-o", "--output", type=_PATH, metavar="DIR", required=True, help="The new adapter."),
    click.option(
        "--embedding-channels",
        metavar="A,B,C,D",
        default=",".join(map(str, ControlNetRecipe.model_fields["embedding_channels"].default)),
        show_default=True,
        callback=lambda _context, _option, text: text.split(","),
        help="The widths of the layers that read the object mask.",
    ),
)
def controlnet(**options: Any) -> None:
    """Stage 1: teach a ControlNet to put an object in its box."""
    _run(ControlNetRecipe, options)


@train.command()
@_options(
    LoraRecipe,
    "either of HICO-DET's formats",
    "the adapter's",
    click.option("--adapter", type=_PATH, metavar="DIR", required=True, help="What stage 1 wrote."),
    click.option("-o", "--output", type=_PATH, metavar="DIR", help="The result.  [default: the adapter]"),
    field(LoraRecipe, "rank", int, "The LoRA's rank."),
    field(LoraRecipe, "alpha", int, "The LoRA is scaled by alpha/rank."),
)
def lora(**options: Any) -> None:
    """Stage 2: fit the U-Net to that ControlNet, on interactions."""
    _run(LoraRecipe, options | {"output": options["output"] or options["adapter"]})


def _run(kind: type[ControlNetRecipe | LoraRecipe], options: dict[str, Any]) -> None:
    from hoifast.cli.console import display
    from hoifast.cli.output import check_writable
    from hoifast.files import absolute
    from hoifast.training.config import configure

    needs_extra("train", "peft", "tensorboard")
    recipe = kind(**shared.take(options, tuple(kind.model_fields)))
    data = Data(**shared.take(options, tuple(Data.model_fields)))
    running = Running(**shared.take(options, tuple(Running.model_fields)))
    for folder in filter(None, (options["output"], options["work"])):
        check_writable(absolute(folder))
    with display(1) as shown:
        if os.environ.get("RANK", "0") != "0":
            shown.bars.stop()  # a launcher's processes share one terminal
        config = configure(recipe, data, running, **options)
        from hoifast.training import loop

        wrote = loop.train(config, _Meter(shown))
    if wrote:
        click.echo(config.output)


class _Meter:
    """A bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, shown: Display) -> None:
        self.shown, self.said = shown, time.monotonic()
        self.starts: dict[str, tuple[float, int]] = {}

    def __call__(self, activity: str, done: int, total: int, loss: float | None) -> None:
        now, line = time.monotonic(), f"{activity} {done:,}/{total:,}"
        began, first = self.starts.setdefault(activity, (now, done))
        if loss is not None:
            line += f", loss {loss:.4f}"
        if first < done < total:
            seconds = (now - began) / (done - first) * (total - done)
            line += f", {timedelta(seconds=round(seconds))} left"
        self.shown.bars.update(self.shown.overall, description=line, completed=done, total=total)
        if not self.shown.console.is_terminal and (done == total or now > self.said + _LINE_SECONDS):
            self.shown.say(line)
            self.said = now
