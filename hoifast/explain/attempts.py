"""Resampling: what was repainted, each candidate, and why it won or lost."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from hoifast.explain import canvas
from hoifast.explain.canvas import GUTTER, INK, MUTED, RETURNED, TILE_WIDTH, WEAK
from hoifast.imaging.composite import Composite
from hoifast.repairing.records import Attempt

COLUMNS = 5


def explain_attempts(source: Composite, attempts: Sequence[Attempt]) -> list[Image.Image]:
    """A row for each region that was changed or marked. If there is none, for the nearest miss."""
    shown = [each for each in attempts if each.chosen is not None or each.region.marked]
    shown = shown or [max(attempts, key=lambda attempt: max(each.gain or 0 for each in attempt.candidates))]
    rows = [_explain_attempt(source, each) for each in shown]
    if others := ", ".join(each.region.name for each in attempts if each not in shown):
        rows.append(canvas.paragraph(f"Also tried, and left alone: {others}.", rows[0].width, MUTED))
    return rows


def _explain_attempt(source: Composite, attempt: Attempt) -> Image.Image:
    left, top, right, bottom = attempt.box
    zoom = min(1, TILE_WIDTH / (right - left))
    size = max(1, round(zoom * (right - left))), max(1, round(zoom * (bottom - top)))
    tile = canvas.tile_of(source.view(attempt.box, size))
    mask = np.asarray(attempt.region.drawn(source.size).resize(size, box=attempt.box)) > 0
    canvas.shade(tile, 0.2 * mask, WEAK)
    panels = [canvas.row([canvas.panel(tile, "Region", "")], [attempt.region.name], MUTED)]
    for index, each in enumerate(attempt.candidates):
        crop = source.with_patch(each.patch).view(attempt.box, size) if each.patch else Image.new("RGB", size)
        tile, gain = canvas.tile_of(crop), "" if each.gain is None else f"gain {each.gain:+.3f}"
        if chosen := index == attempt.chosen:
            canvas.mark_returned(tile)
        titled = canvas.panel(tile, f"Candidate {index + 1}", gain)
        panels.append(canvas.row([titled], [each.verdict], RETURNED if chosen else INK))
    rows = [canvas.row(panels[first : first + COLUMNS]) for first in range(0, len(panels), COLUMNS)]
    return canvas.stack(rows, gap=GUTTER)
