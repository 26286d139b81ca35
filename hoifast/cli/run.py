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
    from hoifast.runtime.scheduler import OnError

RUN_OPTIONS = (*MODEL_OPTIONS, "lora_dir", "output", "keep_all", "explain", "as_json")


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
    work: Callable[[Pipeline, OnProgress, OnError | None], Iterable[Result]],
    requests: Sequence[Sampling],
    *,
    task: TaskName,
    source: str | None,
    output: str,
    explain: bool,
    as_json: bool,
    keep_all: bool = False,
    other_inputs: Iterable[str] = (),
    lora_dir: str | None = None,
    **model: Any,
) -> None:
    """`source` is the photo or the prompts file."""
    from hoifast.cli.console import display
    from hoifast.cli.output import Output, slug

    if lora_dir is not None:
        model["loras"] = with_named_loras(requests, model["loras"], lora_dir)
    files = Output(
        output,
        images=len(requests),
        rounds=getattr(requests[0], "rounds", 0),
        keep_all=keep_all,
        explain=explain,
        inputs=[name for name in (source, *other_inputs) if name],
    )
    lost: Counter[str] = Counter()  # the images that were not written, by cause
    kind = "inpaint" if task == "inpaint" else "generate"
    with display(len(requests)) as shown, load_pipeline(task=kind, **model) as pipeline:

        def skip(error: NotFinite) -> None:
            lost["sampling gave NaN or infinity in"] += 1
            shown.say(f"Error: {spelled(error.message, flag)}", "red")
            shown.deliver("")

        for result in work(pipeline, shown.advance, skip if len(requests) > 1 else None):
            stem = slug(result.request.prompt) if task == "generate" else Path(source or "").stem[:50]
            record = files.write(result, stem, "refined" if task == "refine" else str(result.seed))
            lost["the safety checker withheld"] += result.flagged
            for line in result.warnings:
                shown.say(spelled(line, flag), "yellow")
            shown.say(_summary(result))
            shown.deliver(json.dumps(record) if as_json else record["path"] or "")
    if causes := [f"{cause} {count} of {len(requests)} images" for cause, count in lost.items() if count]:
        raise HoifastError(", and ".join(causes))


def _summary(result: Result) -> str:
    repaired = f", {result.summary}" if result.rounds[0].score is not None else ""
    return f"Seed {result.seed}: {result.timings['total']:.2f} s{repaired}."
