"""Small pictures with their boxes drawn in, for the summary."""

import io
import math
from collections.abc import Iterable

from PIL import Image, ImageDraw

from hoifast.boxes import Box, area

SIDE = 288
PERSON_COLOUR, OBJECT_COLOUR = "#0072b2", "#e69f00"


def preview(image: Image.Image, people: Iterable[Box], objects: Iterable[Box]) -> bytes:
    """A WebP file."""
    marked, file = image.copy(), io.BytesIO()
    pen, width = ImageDraw.Draw(marked), math.ceil(1.5 * max(image.size) / SIDE)
    for boxes, colour in (people, PERSON_COLOUR), (objects, OBJECT_COLOUR):
        for x1, y1, x2, y2 in filter(area, boxes):
            pen.rectangle((x1, y1, x2 - 1, y2 - 1), outline=colour, width=width)
    marked.thumbnail((SIDE, SIDE))
    marked.save(file, "WEBP", quality=85)
    return file.getvalue()
