"""The palette, and the panels and text that explanations are laid out from."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from hoifast.imaging.composite import PixelBox

Colour = tuple[int, int, int]

PAPER, INK, MUTED, OUTLINE = (22, 24, 29), (240, 241, 245), (156, 162, 175), (8, 8, 10)
# From Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
SOUND, WEAK, UNSEEN = (86, 180, 233), (230, 159, 0), (150, 150, 150)
CONTOUR, CONTACT, RETURNED = (240, 228, 66), (224, 121, 180), (0, 190, 140)

# Pillow does not antialias shapes, so the picture is drawn at twice its size. Lengths are before halving.
OVERSAMPLING = 2
TILE_WIDTH, TILE_MAX_HEIGHT, MARGIN, GUTTER = 576, 864, 56, 20
TITLE_SIZE, TEXT_SIZE, LINE = 44, 28, 44


def page(title: str, rows: Sequence[Image.Image]) -> Image.Image:
    heading = paragraph(title, max(each.width for each in rows), INK, TITLE_SIZE)
    return stack([heading, *rows], gap=2 * GUTTER, margin=MARGIN).reduce(OVERSAMPLING)


def row(panels: Sequence[Image.Image], notes: Sequence[str] = (), colour: Colour = INK) -> Image.Image:
    """Panels side by side, with notes under them."""
    top = stack(panels, gap=GUTTER, across=True)
    return stack([top, *(paragraph(note, top.width, colour) for note in notes)], gap=GUTTER // 2)


def shade(tile: Image.Image, share: NDArray[Any], colour: Colour, box: PixelBox | None = None) -> None:
    """Tints `box` of `tile`, or all of it, by `share`, which is from 0 to 1."""
    opacity = np.where(share > 0, 0.25 + 0.6 * share, 0)  # a pixel masked once still shows
    mask = Image.fromarray((255 * opacity).astype(np.uint8))
    left, top, right, bottom = box or (0, 0, *tile.size)
    size = (max(right - left, 1), max(bottom - top, 1))
    tile.paste(colour, (left, top), mask.resize(size, Image.Resampling.NEAREST))


def tile_of(image: Image.Image) -> Image.Image:
    zoom = min(TILE_WIDTH / image.width, TILE_MAX_HEIGHT / image.height)
    size = (max(round(image.width * zoom), 1), max(round(image.height * zoom), 1))
    return image.convert("RGB").resize(size, Image.Resampling.LANCZOS)


def mark_returned(tile: Image.Image) -> None:
    ImageDraw.Draw(tile).rectangle((0, 0, tile.width - 1, tile.height - 1), outline=RETURNED, width=8)


def backdrop(image: Image.Image) -> Image.Image:
    """Grey and dim, so that every colour drawn on it means something."""
    return tile_of(image).convert("L").point(lambda level: 14 + 0.42 * level).convert("RGB")


def panel(tile: Image.Image, heading: str, detail: str, colour: Colour = INK) -> Image.Image:
    framed = Image.new("RGB", (TILE_WIDTH, LINE + tile.height), PAPER)
    left = paragraph(heading, TILE_WIDTH, colour)
    right = paragraph(detail, TILE_WIDTH - left.width - 2 * GUTTER, MUTED, lines=1)
    framed.paste(left)
    framed.paste(right, (left.width + GUTTER, 0))
    framed.paste(tile, (0, LINE))
    return framed


def paragraph(text: str, width: int, colour: Colour, size: int = TEXT_SIZE, lines: int = 2) -> Image.Image:
    """`text` wrapped to `width`, and cut short after `lines` lines."""
    font = ImageFont.load_default(size)
    rest = _printable(text)
    wrapped: list[str] = []
    while rest and len(wrapped) < lines:
        end = min(len(rest), 4 * width // size)
        while end > 1 and font.getlength(rest[:end]) > width - size:  # with room for the ellipsis
            end = rest.rfind(" ", 1, end) if " " in rest[1:end] else end - 1
        wrapped.append(rest[:end])
        rest = rest[end:].lstrip()
    if rest:
        wrapped[-1] += "..."
    height = OVERSAMPLING * round(1.3 * size / OVERSAMPLING)  # what follows stays on whole pixels
    extent = (int(max(map(font.getlength, wrapped), default=0)) + 2, height * len(wrapped))
    picture = Image.new("RGB", extent, PAPER)
    for number, line in enumerate(wrapped):
        ImageDraw.Draw(picture).text((0, number * height), line, colour, font)
    return picture


def _printable(text: str) -> str:
    """Pillow's own font has little beyond ASCII: accents go, and other scripts leave a mark."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    plain = " ".join(plain.translate(str.maketrans("‘’“”–—", "''\"\"--")).split())
    return re.sub(r"[^ -~]+( [^ -~]+)*", "[...]", plain)


def stack(
    parts: Sequence[Image.Image], *, gap: int = 0, margin: int = 0, across: bool = False
) -> Image.Image:
    """`parts` one under another, or side by side, aligned at the top left."""
    axis = 0 if across else 1
    sizes = np.array([part.size for part in parts])
    corners = np.full_like(sizes, margin)
    corners[1:, axis] += (sizes[:-1, axis] + gap).cumsum()
    width, height = ((corners + sizes).max(axis=0) + margin).tolist()
    picture = Image.new("RGB", (width, height), PAPER)
    for part, (x, y) in zip(parts, corners.tolist(), strict=True):
        picture.paste(part, (x, y))
    return picture
