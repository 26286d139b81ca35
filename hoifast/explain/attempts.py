"""One region's resampling: what was repainted, each candidate, and why it won or lost."""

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
from hoifast.rounds import Attempt, Candidate

COLUMNS = 5


def explain_attempt(attempt: Attempt) -> Image.Image:
    tile = tile_of(attempt.before)
    shade(tile, 0.2 * attempt.mask, WEAK, (0, 0, *tile.size))
    parts = ", ".join(f"{each.part} {each.confidence:.2f}" for each in attempt.findings)
    panels = [_captioned(panel(tile, "Region", ""), parts or "as marked", MUTED)]
    panels += [_candidate(number, each, attempt) for number, each in enumerate(attempt.candidates, 1)]
    rows = (panels[first : first + COLUMNS] for first in range(0, len(panels), COLUMNS))
    return stack([stack(row, gap=GUTTER, across=True) for row in rows], gap=GUTTER)


def _candidate(number: int, candidate: Candidate, attempt: Attempt) -> Image.Image:
    tile, chosen = (
        tile_of(candidate.image or Image.new("RGB", attempt.before.size)),
        candidate.verdict == "chosen",
    )
    if chosen:
        ImageDraw.Draw(tile).rectangle((0, 0, tile.width - 1, tile.height - 1), outline=RETURNED, width=8)
    detail = "" if candidate.score is None else f"score {candidate.score:.3f}"
    return _captioned(
        panel(tile, f"Candidate {number}", detail), candidate.verdict, RETURNED if chosen else INK
    )


def _captioned(picture: Image.Image, caption: str, colour: tuple[int, int, int]) -> Image.Image:
    return stack([picture, paragraph(caption, TILE_WIDTH, TEXT_SIZE, colour)], gap=GUTTER // 2)
