"""Everything about a run that can be settled, or refused, before torch is imported."""

import filecmp
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hoifast.errors import InputError, Option
from hoifast.files import absolute, exists
from hoifast.loading.adapter import MANIFEST, VERSION, Adapter, Manifest, architecture
from hoifast.loading.bundle import BUILT_IN
from hoifast.loading.files import fingerprint, read_json
from hoifast.loading.source import DEFAULT_MODELS, Part, Source
from hoifast.loading.spec import ModelSpec
from hoifast.run_folder import Layout, RunFolder
from hoifast.training import checkpoints
from hoifast.training.examples import Examples, read_examples
from hoifast.training.settings import ControlNetRecipe, Data, LoraRecipe, Running, Stage

ADAPTER = Layout(MANIFEST, "hoifast-adapter", VERSION, outputs=("controlnet", "lora"))


@dataclass(frozen=True)
class RunConfig:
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

    @property
    def output_folder(self) -> RunFolder:
        return RunFolder(self.output, ADAPTER)

    @property
    def work_folder(self) -> RunFolder:
        return RunFolder(self.work, option="work")

    def check_output(self) -> None:
        _check_output(self.output, self.controlnet, self.work, self.steps)

    def check_checkpoint(self) -> None:
        if not exists(self.checkpoint):
            return
        state = checkpoints.read_state(self.checkpoint)
        # Options first, because some of them change the data. `steps` follows `schedule`.
        late = ["steps", "data", "model", "controlnet"]
        names = [*sorted({*state.identity, *self.identity} - {*late}), *late]
        self.work_folder.check_settings({name: state.identity.get(name) for name in names}, self.identity)
        if state.step > self.steps:
            cause = f"{self.checkpoint} is at step {state.step}, past {self.steps}"
            raise self.work_folder.refusal(cause, "raise ", Option("steps"))


def configure(
    recipe: ControlNetRecipe | LoraRecipe,
    data: Data,
    running: Running,
    output: Path,
    *,
    adapter: Path | None = None,
    work: Path | None = None,
    model: str | None = None,
    **model_options: Any,
) -> RunConfig:
    """`adapter` has the ControlNet that a LoRA is trained with. `model_options` go to `ModelSpec`."""
    first = None if adapter is None else Adapter.open(adapter)
    controlnet, output = first.controlnet if first else None, absolute(output)
    work = absolute(work or output / "training") / recipe.stage
    _check_work(work.parent, output)
    state = checkpoints.read_state(work / checkpoints.NAME) if exists(work / checkpoints.NAME) else None
    examples = read_examples(data, recipe.stage, recipe.min_area)
    steps = recipe.steps or -(-len(examples.items) // recipe.batch_size)
    _check_output(output, controlnet, work, steps)

    spec = ModelSpec.of(
        model=model or (first and _base_of(first)),
        task="inpaint",
        safety_checker=running.safety_checker and running.sample_every > 0,
        **model_options,
    )
    name, earlier = str(spec.resolved().name), first.manifest.training if first else {}
    if state:
        spec = spec.pinned(state.revision)
    elif first and first.manifest.base_model == name:
        spec = spec.pinned(earlier.get("controlnet", {}).get("revision"))
    source = spec.locate()
    if not source.inpainting:
        cause = f"{name} is no inpainting checkpoint"
        raise InputError(f"{cause}: give one, such as {DEFAULT_MODELS['inpaint']}", field="model")
    if source.text_encoder_2:
        raise InputError(f"{name} is SDXL: adapters are trained for SD 1.x and 2.x", field="model")
    unet = read_json(source.unet.config) | {"in_channels": 9}  # a single file may borrow other configs
    levels = len(read_json(source.vae.config).get("block_out_channels", [64]))
    if first:
        first.check_fits(unet)
    if isinstance(recipe, ControlNetRecipe) and len(recipe.embedding_channels) != levels:
        raise InputError(
            Option("embedding_channels"), f" needs a width for each of the VAE's {levels} levels"
        )

    stages = {stage: each for stage, each in earlier.items() if stage != "lora"}
    manifest = Manifest(base_model=name, architecture=architecture(unet), training=stages)
    size = recipe.size or _latent_side(unet) * 2 ** (levels - 1)
    identity = recipe.model_dump(mode="json") | {
        "steps": None if recipe.schedule == "constant" else steps,  # at a constant rate a run can be extended
        "size": size,
        "data": examples.digest,
        "model": source.fingerprint(),
        "controlnet": controlnet and fingerprint(*controlnet.weights),
    }
    config = RunConfig(
        recipe, running, source, examples, steps, size, output, work, manifest, controlnet, identity
    )
    config.check_checkpoint()
    return config


def _latent_side(unet: dict[str, Any]) -> int:
    """The U-Net's `sample_size` as loading corrects it: diffusers before 0.9 saved too small a one."""
    stated = unet.get("sample_size") or 64
    if not isinstance(stated, int):
        return math.isqrt(math.prod(stated))
    return max(stated, 64) if re.match(r"0\.[0-8]\.", unet.get("_diffusers_version", "")) else stated


def _base_of(adapter: Adapter) -> str:
    name = adapter.manifest.base_model
    if name not in BUILT_IN and "/" not in name:
        cause = f"{adapter.path} was trained on a local model, {name}"
        raise InputError(f"{cause}: give its path as ", Option("model"), field="model")
    return name


def _check_work(work: Path, output: Path) -> None:
    """Refuses an adapter's folder, which checkpoints would clutter, and a stage's, which would not resume."""
    if work.resolve() == output.resolve() or exists(work / MANIFEST):
        kind, meant = "an adapter's own", work / "training"
    elif exists(work / checkpoints.NAME):
        kind, meant = "one stage's", work.parent
    else:
        return
    raise InputError(f"{work} is {kind} folder: give ", Option("work", str(meant)), field="work")


def _check_output(output: Path, controlnet: Part | None, work: Path, steps: int) -> None:
    """Trained weights are never replaced. A LoRA may join the ControlNet that it is trained with."""
    folder = RunFolder(output, ADAPTER)
    folder.check()
    taken = [name for name in ("lora", "controlnet") if exists(output / name)]
    if controlnet and "controlnet" in taken:
        there, checkpoint = Adapter.open(output), work / checkpoints.NAME
        # A kill in the export can leave a LoRA that the manifest does not list yet. The export compares it.
        was_exporting = (
            "lora" not in there.manifest.training
            and exists(checkpoint)
            and checkpoints.read_state(checkpoint).step == steps
        )
        own, theirs = controlnet.weights[0], there.controlnet.weights[0]
        is_same = own.samefile(theirs) or filecmp.cmp(own, theirs, shallow=False)
        if is_same and ("lora" not in taken or was_exporting):
            return
    if taken:
        onward = "more ", Option("steps"), " and ", Option("work", str(work.parent))
        refusal = folder.refusal(f"{output} already has a trained {taken[0]}")
        raise InputError(refusal.message, " (and to go on from its last step, ", *onward, ")", field="output")
