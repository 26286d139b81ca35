"""Everything about a run that can be settled, or refused, before torch is imported."""

import filecmp
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hoifast.errors import InputError
from hoifast.files import absolute, exists
from hoifast.loading.adapter import MANIFEST, Adapter, Manifest, architecture
from hoifast.loading.files import read_json
from hoifast.loading.fingerprints import fingerprint, model_fingerprint
from hoifast.loading.source import DEFAULT_MODELS, Part, Source, locate
from hoifast.training import checkpoints
from hoifast.training.examples import Examples, read_examples
from hoifast.training.settings import ControlNetRecipe, Data, LoraRecipe, Running, Stage


@dataclass(frozen=True)
class Plan:
    recipe: ControlNetRecipe | LoraRecipe
    running: Running
    source: Source
    examples: Examples
    steps: int
    size: int
    output: Path
    work: Path  # this stage's checkpoint and TensorBoard log
    manifest: Manifest  # before this stage is added
    controlnet: Part | None  # the first stage's, in the second
    identity: dict[str, Any]  # what a resumed run must share with its checkpoint

    @property
    def stage(self) -> Stage:
        return self.recipe.stage

    @property
    def checkpoint(self) -> Path:
        return self.work / checkpoints.NAME


def make_plan(
    recipe: ControlNetRecipe | LoraRecipe,
    data: Data,
    running: Running,
    output: Path,
    *,
    adapter: Path | None = None,
    work: Path | None = None,
    model: str | None = None,
    model_config: str | None = None,
) -> Plan:
    """`adapter` has the ControlNet that a LoRA is trained with."""
    first = None if adapter is None else Adapter.open(adapter)
    output = absolute(output)
    work = absolute(work or output / "training")
    _check_work(work, output)
    _check_free(output, first, work)
    examples = read_examples(data, recipe.stage, recipe.min_area)

    model = model or (_base_of(first) if first else DEFAULT_MODELS["inpaint"])
    checked = running.safety_checker and running.sample_every > 0
    source = locate(model, task="inpaint", safety_checker=checked, config=model_config)
    unet = read_json(source.unet.config) | {"in_channels": 9}  # a single file may borrow other configs
    levels = len(read_json(source.vae.config).get("block_out_channels", [64]))
    if first:
        first.check_fits(unet)
    if isinstance(recipe, ControlNetRecipe) and len(recipe.embedding_channels) != levels:
        raise InputError(f"this model's VAE has {levels} levels: give as many --embedding-channels")

    name = absolute(model).resolve().name if exists(absolute(model)) and model != "mini" else model
    manifest = Manifest(
        base_model=name,
        architecture=architecture(unet),
        training={key: each for key, each in first.manifest.training.items() if key != "lora"}
        if first
        else {},
    )
    steps = recipe.steps or -(-len(examples.items) // recipe.batch_size)
    size = recipe.size or (unet.get("sample_size") or 64) * 2 ** (levels - 1)
    identity = recipe.model_dump(mode="json") | {
        "steps": None if recipe.schedule == "constant" else steps,  # at a constant rate a run can be extended
        "size": size,
        "data": examples.digest,
        "model": model_fingerprint(source),
        "controlnet": first and fingerprint(*first.controlnet.weights),
    }
    controlnet = first.controlnet if first else None
    plan = Plan(
        recipe,
        running,
        source,
        examples,
        steps,
        size,
        output,
        work / recipe.stage,
        manifest,
        controlnet,
        identity,
    )
    if exists(plan.checkpoint):
        checkpoints.check_resumable(plan.checkpoint, identity, steps)
    return plan


def _base_of(adapter: Adapter) -> str:
    name = adapter.manifest.base_model
    if name != "mini" and "/" not in name:
        raise InputError(f"{adapter.path} was trained on a local model, {name}: give its path with --model")
    return name


def _check_work(work: Path, output: Path) -> None:
    """A level too high, the checkpoint would spoil an adapter. A level too deep, nothing is resumed."""
    if work.resolve() == output.resolve() or exists(work / MANIFEST):
        raise InputError(f"{work} is an adapter's own folder: give --work {work / 'training'}")
    if exists(work / checkpoints.NAME):
        raise InputError(f"{work} is one stage's folder: give --work {work.parent}")


def _check_free(output: Path, first: Adapter | None, work: Path) -> None:
    """Trained weights are never replaced. A LoRA may join the ControlNet that it is trained with."""
    taken = [name for name in ("lora", "controlnet") if exists(output / name)]
    if first and taken == ["controlnet"] and exists(output / MANIFEST):
        own, there = first.controlnet.weights[0], Adapter.open(output).controlnet.weights[0]
        if own.samefile(there) or filecmp.cmp(own, there, shallow=False):
            return
    if taken:
        raise InputError(
            f"{output} already has a trained {taken[0]}: give another folder with -o "
            f"(and to go on from its last step, more --steps and --work {work})"
        )
