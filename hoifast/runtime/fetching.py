"""Downloads all that a pipeline will load into one folder, without loading any of it."""

from collections.abc import Collection, Iterator
from pathlib import Path

from hoifast.loading import offline
from hoifast.loading.source import DEFAULT_MODEL, locate_default_checker
from hoifast.loading.spec import ModelSpec
from hoifast.perception.maskrcnn import fetch_weights
from hoifast.perception.parts import PARTS
from hoifast.perception.pose import fetch_model
from hoifast.presets import PartName
from hoifast.request import TaskName


def fetch(
    folder: Path, given: ModelSpec, tasks: Collection[TaskName], parts: Collection[PartName]
) -> list[str]:
    """Returns the name of each model. What the folder has stays, so hub models keep their commits."""
    spec = given.resolved()
    spec.open_adapter()  # a mistyped path is refused before any download
    with offline.filling(folder):
        names = list(_checkpoints(spec, tasks))
        if spec.detector is None:
            names.append(fetch_weights().name)
        for name, part in PARTS.items():
            if name in ("body", *parts) and getattr(spec, part.option) is None:
                names.append(fetch_model(part).name)
    return list(dict.fromkeys(names))


def _checkpoints(spec: ModelSpec, tasks: Collection[TaskName]) -> Iterator[str]:
    half = spec.dtype == "fp16"  # not `auto`, since the machine that fetches is seldom the one that serves
    source = None if spec.locate_pipeline(half) else spec.locate(half)
    inpainting, checked = source and source.inpainting, source and source.safety_checker
    revision = spec.pinned().revision
    yield f"{spec.name}@{revision}" if revision else f"{spec.name} (local, so it is not copied)"
    if "inpaint" in tasks and not inpainting and spec.inpaint_model is not None:
        yield from _checkpoints(spec.for_inpainting(), ["inpaint"])
    if spec.safety_checker and spec.makes_photos and not checked and set(tasks) != {"generate"}:
        commit = locate_default_checker(half).config.parents[1].name
        yield f"the safety checker of {DEFAULT_MODEL}@{commit}"
