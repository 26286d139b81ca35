"""Resampling: what was repainted, each candidate, and why it won or lost."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from hoifast.explain.canvas import (
    GUTTER,
    INK,
    MUTED,
    RETURNED,
    TEXT_SIZE,
    TILE_WIDTH,
    WEAK,
    panel,
    paragraph,
    shade,
    stack,
    tile_of,
)
from hoifast.imaging.composite import Composite
from hoifast.repairing.records import Attempt

COLUMNS = 5


def explain_attempts(source: Composite, attempts: Sequence[Attempt]) -> list[Image.Image]:
    """A row for each region that was changed or marked. If there is none, for the nearest miss."""
    shown = [each for each in attempts if each.chosen is not None or each.region.marked]
    shown = shown or [max(attempts, key=lambda attempt: max(each.gain or 0 for each in attempt.candidates))]
    rows = [_explain_attempt(source, each) for each in shown]
    if others := ", ".join(each.region.name for each in attempts if each not in shown):
        rows.append(paragraph(f"Also tried, and left alone: {others}.", rows[0].width, TEXT_SIZE, MUTED))
    return rows


def _explain_attempt(source: Composite, attempt: Attempt) -> Image.Image:
    left, top, right, bottom = attempt.box
    zoom = min(1, TILE_WIDTH / (right - left))
    size = max(1, round(zoom * (right - left))), max(1, round(zoom * (bottom - top)))
    tile = tile_of(source.view(attempt.box, size))
    mask = np.asarray(attempt.region.drawn(source.size).resize(size, box=attempt.box)) > 0
    shade(tile, 0.2 * mask, WEAK, (0, 0, *tile.size))
    panels = [_captioned(panel(tile, "Region", ""), attempt.region.name, MUTED)]
    for index, each in enumerate(attempt.candidates):
        tile = tile_of(
            source.with_patch(each.patch).view(attempt.box, size) if each.patch else Image.new("RGB", size)
        )
        if chosen := index == attempt.chosen:
            ImageDraw.Draw(tile).rectangle((0, 0, tile.width - 1, tile.height - 1), outline=RETURNED, width=8)
        titled = panel(tile, f"Candidate {index + 1}", "" if each.gain is None else f"gain {each.gain:+.3f}")
        panels.append(_captioned(titled, each.verdict, RETURNED if chosen else INK))
    rows = (panels[first : first + COLUMNS] for first in range(0, len(panels), COLUMNS))
    return stack([stack(row, gap=GUTTER, across=True) for row in rows], gap=GUTTER)


def _captioned(picture: Image.Image, caption: str, colour: tuple[int, int, int]) -> Image.Image:
    return stack([picture, paragraph(caption, TILE_WIDTH, TEXT_SIZE, colour)], gap=GUTTER // 2)
