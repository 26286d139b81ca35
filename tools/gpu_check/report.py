"""Writes the tables and the chart between two markers of a Markdown page."""

from collections.abc import Mapping, Sequence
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
    from matplotlib.figure import Figure

    figure = Figure((10, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row['job']} on {row['case']}, against {_baseline(row).replace('`', '')}" for row in rows]
    bars = axes.barh(range(len(rows)), [row["speed_up"] for row in rows], tick_label=labels, color="#2f6fb3")
    axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.axvline(1, color="grey", linestyle="--", zorder=0)
    axes.set(title=title, xlabel="Times as fast as the baseline")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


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
        parts.append(table(list(map(_benchmark_row, timed))))
    parts += [table(rows) for rows in tables if "job" not in rows[0]]
    parts.append(table([{"Stage": stage.name, "Outcome": progress.outcome(stage)} for stage in stages]))

    text = page.read_text(encoding="utf-8") if page.exists() else ""
    if START not in text or END not in text:
        text += f"\n{START}\n{END}\n"
    before, after = text.partition(START)[0], text.partition(END)[2]
    with atomic_write(page) as scratch:
        scratch.write_text("\n\n".join([before + START, *parts, END + after]), encoding="utf-8")
