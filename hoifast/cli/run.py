"""What the commands that make pictures share: load, work, write and report."""

from __future__ import annotations

import gc
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hoifast.cli.options import MODEL_OPTIONS, flag
from hoifast.cli.repeat import with_named_loras
from hoifast.errors import HoifastError, NotFinite, spelled
from hoifast.request import Sampling, TaskName

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline
    from hoifast.result import Result
    from hoifast.runtime.executor import OnProgress

RUN_OPTIONS = (*MODEL_OPTIONS, "lora_dir", "output", "keep_all", "explain", "as_json")
OnFailure = Callable[[HoifastError], None]


def load_pipeline(**options: Any) -> Pipeline:
    """The imports make a million objects that live to the end. Searching them for cycles takes a second."""
    gc.disable()
    try:
        from hoifast.pipeline import Pipeline

        pipeline = Pipeline.load(**options)
    finally:
        gc.enable()
    gc.collect()
    gc.freeze()
    return pipeline


def run(
    work: Callable[[Pipeline, OnProgress, OnFailure | None], Iterable[Result]],
    requests: Sequence[Sampling],
    *,
    task: TaskName,
    output: str,
    explain: bool,
    as_json: bool,
    keep_all: bool = False,
    photos: Sequence[Path] = (),
    other_inputs: Iterable[str] = (),
    lora_dir: str | None = None,
    **model: Any,
) -> None:
    """`photos` has each request's photo, if the task takes one."""
    from hoifast.cli.console import display
    from hoifast.cli.output import Output, slug

    if lora_dir is not None:
        model["loras"] = with_named_loras(requests, model["loras"], lora_dir)
    files = Output(
        output,
        images=len(requests),
        rounds=getattr(requests[0].resolved(), "rounds", 0),
        keep_all=keep_all,
        explain=explain,
        inputs=[*set(photos), *other_inputs],
    )
    lost: Counter[str] = Counter()  # the images that were not written, by cause
    stems = Counter(photo.stem for photo in set(photos))
    kind = "inpaint" if task == "inpaint" else "generate"
    with display(len(requests)) as shown, load_pipeline(task=kind, **model) as pipeline:

        def skip(error: HoifastError) -> None:
            cause = "sampling gave NaN or infinity in" if isinstance(error, NotFinite) else "could not use"
            lost[cause] += 1
            shown.say(f"Error: {spelled(error.message, flag)}", "red")
            shown.deliver("")

        for result in work(pipeline, shown.advance, skip if len(requests) > 1 else None):
            photo = photos[shown.done] if photos else None
            stem = slug(result.request.prompt) if photo is None else photo.stem[:50]
            if photo is not None and stems[photo.stem] > 1:  # a.jpg beside a.png
                stem += f"-{photo.suffix[1:].lower()}"
            record = files.write(result, stem, "refined" if task == "refine" else str(result.seed))
            lost["the safety checker withheld"] += result.flagged
            shown.say(_summary(result, photo.name if photo and task == "refine" else f"Seed {result.seed}"))
            for line in result.warnings:
                shown.say(spelled(line, flag), "yellow")
            shown.deliver(json.dumps(record) if as_json else record["path"] or "")
    if causes := [f"{cause} {count} of {len(requests)} images" for cause, count in lost.items() if count]:
        raise HoifastError(", and ".join(causes))


def _summary(result: Result, name: str) -> str:
    time = f"{result.timings['total']:.2f} s"
    return f"{name}: {time}." if result.rounds[0].score is None else f"{name} ({time}): {result.summary}."
