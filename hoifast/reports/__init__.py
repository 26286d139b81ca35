"""Self-contained HTML pages. A template extends "reports/base.html", and all that it prints is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from hoifast import __version__
from hoifast.errors import counted

_PAGES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_PAGES.filters.update(commas="{:,}".format, counted=counted)


def render(template: str, /, **context: Any) -> str:
    """`template` is a path inside the package, such as "evaluation/report.html"."""
    return _PAGES.get_template(template).render(release=__version__, **context)


def thumbnail(image: Image.Image, side: int = 256) -> bytes:
    """A WebP file of an RGB picture, shrunk to fit in a square of `side`."""
    small, encoded = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.save(encoded, "WEBP", quality=85)
    return encoded.getvalue()


def data_uri(webp: bytes) -> str:
    return "data:image/webp;base64," + base64.b64encode(webp).decode()
