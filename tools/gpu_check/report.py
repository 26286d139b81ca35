"""Writes the tables and the chart between two markers of a Markdown page."""

import re
from collections.abc import Mapping, Sequence
from html import escape
from itertools import count
from pathlib import Path
from typing import Any

from hoifast_engines.storage import atomic_write
from tests.benchmarks.report import duration
from tools.gpu_check.stages import Progress, Stage

START, END = "<!-- gpu_check: start -->", "<!-- gpu_check: end -->"
CHART = "gpu-speed.svg"


def table(rows: Sequence[Mapping[str, object]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(str(cell).replace('|', '/') for cell in line)} |" for line in lines)


def _baseline(row: Mapping[str, Any]) -> str:
    return f"`{row['baseline']}`" + " (another algorithm)" * bool(row["other_algorithm"])


def _benchmark_row(row: Mapping[str, Any]) -> dict[str, str]:
    return {
        "Job": row["job"],
        "Case": f"`{row['case']}`",
        "Median": row["figure"] or duration(row["seconds"]),
        "Speed-up": f"{row['speed_up']:.2f}× {_baseline(row)}" if row["baseline"] else "",
        "Target": f"{row['target']}: {'met' if row['met'] else 'missed'}" if row["target"] else "",
    }


def _draw(rows: Sequence[Mapping[str, Any]], title: str, path: Path) -> None:
    """A bar for each row, and a dashed line at the baseline's speed."""
    left, unit, height = 520, 300 / max(1, *(row["speed_up"] for row in rows)), 44 + 24 * len(rows)
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left}" y="20" font-weight="bold">{escape(title)}: times as fast as the baseline</text>',
        f'<path d="M{left + unit:.1f} 30V{height}" stroke="grey" stroke-dasharray="4"/>',
    ]
    for y, row in zip(count(36, 24), rows):
        label = f"{row['job']} on {row['case']}, against {_baseline(row).replace('`', '')}"
        width = unit * row["speed_up"]
        shapes += [
            f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.1f}" height="18" fill="#2f6fb3"/>',
            f'<text x="{left + width + 4:.1f}" y="{y + 14}">{row["speed_up"]:.2f}×</text>',
        ]
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 {height}" style="font: 13px sans-serif">'
    path.write_text("\n".join([svg, *shapes, "</svg>\n"]), encoding="utf-8")


def _counted(stages: Sequence[Stage], progress: Progress) -> str:
    """What the benchmarks say that their whole jobs include, and leave out."""
    logs = "".join(stage.log(progress.work).read_text("utf-8") for stage in stages if progress.figures(stage))
    return " ".join(dict.fromkeys(re.findall(r"^(?:NOT c|C)ounted.*", logs, re.MULTILINE)))


def write(page: Path, stages: Sequence[Stage], progress: Progress, *, rehearsal: bool) -> None:
    """The rest of the page stays as it is. One with no markers gets them at its end."""
    device, software = progress.setup["device"], progress.setup["software"]
    where = "a rehearsal on a CPU, whose figures say nothing of any GPU" if rehearsal else f"one {device}"
    parts = [
        f"From `python -m tools.gpu_check`: {where}, with torch {software['torch']} and Triton "
        f"{software['triton']}. The diffusion models have random weights."
    ]
    tables = list(filter(None, map(progress.figures, stages)))
    if timed := [row for rows in tables for row in rows if "job" in row]:
        if compared := [row for row in timed if row["baseline"]]:
            _draw(compared, "Rehearsal on a CPU" if rehearsal else device, page.with_name(CHART))
            parts.append(f"![hoifast's speed-up over each baseline]({CHART})")
        parts += table(list(map(_benchmark_row, timed))), _counted(stages, progress)
    parts += [table(rows) for rows in tables if "job" not in rows[0]]
    parts.append(table([{"Stage": stage.name, "Outcome": progress.outcome(stage)} for stage in stages]))

    text = page.read_text(encoding="utf-8") if page.exists() else ""
    if START not in text or END not in text:
        text += f"\n{START}\n{END}\n"
    before, after = text.partition(START)[0], text.partition(END)[2]
    with atomic_write(page) as scratch:
        scratch.write_text("\n\n".join([before + START, *filter(None, parts), END + after]), encoding="utf-8")
