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
from hoifast.request import Sampling

if TYPE_CHECKING:
    from hoifast.cli.console import Display
    from hoifast.loading.source import ModelTask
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


class Report:
    """Says what became of each image, and at the end how many were not written."""

    def __init__(self, shown: Display, as_json: bool) -> None:
        self.shown, self.as_json = shown, as_json
        self.lost: Counter[str] = Counter()  # by cause
        self.first_with: dict[str, str] = {}  # the image under which each warning was said

    def written(self, result: Result, name: str, record: dict[str, Any]) -> None:
        self.lost["the safety checker withheld"] += result.flagged
        time, warnings = f"{result.timings['total']:.2f} s", [spelled(each, flag) for each in result.warnings]
        has_summary = result.rounds[0].score is not None or result.origin.task == "refine"
        summary = f"{name} ({time}): {result.summary}." if has_summary else f"{name}: {time}."
        earlier = ", ".join(dict.fromkeys(filter(None, map(self.first_with.get, warnings))))
        self.shown.say(f"{summary} Warnings as for {earlier}." if earlier else summary)
        for line in (each for each in warnings if each not in self.first_with):
            self.first_with[line] = name
            self.shown.say(line, "yellow")
        self.shown.deliver(json.dumps(record) if self.as_json else record["path"] or "")

    def failed(self, error: HoifastError, name: str = "") -> None:
        self.lost[
            "sampling gave NaN or infinity in" if isinstance(error, NotFinite) else "could not use"
        ] += 1
        message = spelled(error.message, flag)
        self.shown.say(f"Error: {message}" if name in message else f"Error: {name}: {message}", "red")
        self.shown.deliver("")

    def finish(self, images: int) -> None:
        if causes := [f"{cause} {count} of {images} images" for cause, count in self.lost.items() if count]:
            raise HoifastError(", and ".join(causes))


def run(
    work: Callable[[Pipeline, OnProgress, OnFailure | None], Iterable[Result]],
    requests: Sequence[Sampling],
    *,
    task: ModelTask,
    output: str,
    explain: bool,
    as_json: bool,
    keep_all: bool = False,
    photo: Path | None = None,
    other_inputs: Iterable[str | None] = (),
    lora_dir: str | None = None,
    **model: Any,
) -> None:
    from hoifast.cli.console import display
    from hoifast.cli.output import Output, short_stem, slug

    if lora_dir is not None:
        model["loras"] = with_named_loras(requests, model["loras"], lora_dir)
    inputs = [*other_inputs, photo]
    files = Output(output, images=len(requests), keep_all=keep_all, explain=explain, inputs=inputs)
    with display(len(requests)) as shown, load_pipeline(task=task, **model) as pipeline:
        report = Report(shown, as_json)
        for result in work(pipeline, shown.advance, report.failed if len(requests) > 1 else None):
            stem = slug(result.request.prompt) if photo is None else short_stem(photo.stem)
            report.written(result, f"Seed {result.seed}", files.write(result, stem, str(result.seed)))
    report.finish(len(requests))
