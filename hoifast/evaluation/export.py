"""Writes an evaluation as JSON, as CSV and as a page."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hoifast import __version__
from hoifast.evaluation.bootstrap import REPLICATES
from hoifast.evaluation.groups import Scores
from hoifast.evaluation.metrics import METRICS
from hoifast.evaluation.page import page
from hoifast.evaluation.published import counterparts
from hoifast.evaluation.scoring import SELECTION_CAVEAT, Evaluation
from hoifast.files import write_file
from hoifast.run_folder import Layout, RunFolder

LAYOUT = Layout("metrics.json", "hoifast-evaluation", 1, outputs=("report.html", "metrics.csv", "images.csv"))


def write(evaluation: Evaluation, folder: str | Path) -> None:
    """It replaces an earlier report in `folder`, and refuses to replace files that hoifast did not write."""
    with (run := RunFolder(Path(folder), LAYOUT)).claim():
        write_claimed(evaluation, run)


def write_claimed(evaluation: Evaluation, run: RunFolder) -> None:
    html = page(evaluation)
    run.write(to_json(evaluation))  # first, because it marks the other files as hoifast's
    write_file(run.path / "report.html", html.encode(errors="replace"))
    _write_csv(run.path / "metrics.csv", _metric_rows(evaluation))
    _write_csv(run.path / "images.csv", _image_rows(evaluation))


def to_json(evaluation: Evaluation) -> dict[str, Any]:
    """Values are not scaled: a share is from 0 to 1."""

    def plain(scores: Scores) -> dict[str, Any]:
        return {name: {m: own[m]._asdict() for m in METRICS if m in own} for name, own in scores.items()}

    return {
        "format": LAYOUT.format,
        "version": LAYOUT.version,
        "release": __version__,
        "baseline": evaluation.baseline,
        "replicates": REPLICATES,
        "means_over": "images" if evaluation.weighs_images else "categories",
        "models": evaluation.models,
        "sets": {
            each.name: {"images": len(each.entries), "withheld": each.withheld, "unreadable": each.unreadable}
            for each in (*evaluation.sets, *filter(None, [evaluation.real]))
        },
        "not_computed": evaluation.not_computed,
        "notes": [*evaluation.notes, SELECTION_CAVEAT],
        "splits": {
            group.name: {
                "images": {name: group.counts[name] for name in group.scores},
                "scores": plain(group.scores),
                "pairs": {name: group.pairs[name] for name in group.differences},
                "differences": plain(group.differences),
                "unshared": group.unshared,
                "partial": group.partial,
                "published": {
                    name: row._asdict() for name, row in counterparts(evaluation.sets, group).items()
                },
                "categories": {label: plain(scores) for label, scores in group.by_category.items()},
            }
            for group in evaluation.groups
        },
    }


def _metric_rows(evaluation: Evaluation) -> Iterator[Sequence[object]]:
    yield "split", "category", "set", "minus", "metric", "value", "low", "high"
    for group in evaluation.groups:
        tables = [("", "", group.scores), ("", evaluation.baseline, group.differences)]
        tables += [(label, "", each) for label, each in group.by_category.items()]
        for label, minus, scores in tables:
            for name, own in scores.items():
                yield from ((group.name, label, name, minus, m, *own[m]) for m in METRICS if m in own)


def _image_rows(evaluation: Evaluation) -> Iterator[Sequence[object]]:
    parts = [
        (g.name, name, part) for g in evaluation.groups for name, own in g.by_image.items() for part in own
    ]
    metrics = [metric for metric in METRICS if any(metric in part.values for _, _, part in parts)]
    yield "split", "set", "file_name", "category", "caption", *metrics
    for split, name, (entries, values) in parts:
        for row, entry in enumerate(entries):
            numbers = (float(values[metric][row]) if metric in values else None for metric in metrics)
            yield split, name, entry.name, entry.category and entry.category.label, entry.caption, *numbers


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """The byte-order mark tells spreadsheets that it is UTF-8."""
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)
    write_file(path, text.getvalue().encode("utf-8-sig", errors="replace"))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return None if math.isnan(value) else float(f"{value:.7g}")
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value  # or a spreadsheet would run it
