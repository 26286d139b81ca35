"""Finds the text that says how a picture was made, in any program's format, so that a result can keep it.

Text under a name that some program made up is kept whatever it says. Where people and cameras write too,
as in a comment, it is kept only if it has the words of a recipe. A position's numbers become zeros.
"""

import html
import re
import struct
import zlib
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import IO, Self

from PIL import ExifTags, Image

RECIPE_WORDS = re.compile(
    r"prompt\\?[\"':]|\b(steps|seed|cfg|cfg.?scale|guidance.?scale)\\?[\"']? ?[:=] ?\\?[\"']?-?\d"
    r"|\bsampler\\?[\"':]|\"(class_type|nodes)\"|Job ID: | --(ar|v|niji) \d",
    re.IGNORECASE,
)
_POSITION = re.compile(  # its name, and the numbers after it
    r"(gps.?(?:lat|lon|pos|info|coord)[a-z]{0,9}"
    r"|(?<![a-z])(?:gps|geo|location|lat|lon|lng|latitude|longitude)(?=\W{1,6}\d{1,3}\.\d{3}))"
    r"((?:deg|(?<![a-z])[NSEW](?![a-z])|[^a-z}\n]){1,200})",
    re.IGNORECASE,
)
# PNG's standard keywords, the copies of EXIF fields that converters make, and Pillow's note on a TIFF.
_SHARED_NAME = re.compile(
    r"^(title|author|description|disclaimer|warning|source|label|compression|lat|long?|lng|alt)$|:|comment"
    r"|caption|keywords|date|time|camera|lens|serial|owner|exif"
    r"|gps|geo|location|position|place|city|country|address|itude|coord|lat.?(lon|lng)"
    rf"|(?-i:^({'|'.join(ExifTags.Base.__members__)}|ISO)$)",
    re.IGNORECASE,
)
_NOVELAI_NAMES = "Title", "Description", "Software", "Source", "Generation time", "Comment"
TEXT_KINDS = b"tEXt", b"zTXt", b"iTXt"
_XMP, _HEX = "XML:com.adobe.xmp", "Raw profile type"
_TAGS = ("UserComment", "ImageDescription", "Make", "Model", "MakerNote", "XPComment", "Copyright")
_NAMED = re.compile(r"(prompt|workflow): ?(\{.*)", re.IGNORECASE | re.DOTALL)  # ComfyUI's, in EXIF


class Compressed(str):
    """Text with its compressed PNG chunk, which a result copies, so that it is no larger than it came."""

    kind: bytes
    payload: bytes  # what follows the chunk's name

    @classmethod
    def of(cls, text: str, chunk: tuple[bytes, bytes] | None = None) -> Self:
        made = cls(text)
        made.kind, made.payload = chunk or (b"iTXt", b"\1\0\0\0" + zlib.compress(text.encode(), 9))
        return made


def png_chunks(file: IO[bytes], kinds: Container[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """The kind and data of those chunks. Pillow keeps neither."""
    place = 8
    while file.seek(place) and len(header := file.read(8)) == 8 and header[4:] != b"IEND":
        length, kind = struct.unpack(">I4s", header)
        place += length + 12
        if kind in kinds:
            yield kind, file.read(min(length, 2**27))


def by_name(chunks: list[tuple[bytes, bytes]]) -> dict[str, tuple[bytes, bytes]]:
    """The kind and payload of the text chunks. Of two with one name the last counts, as in Pillow."""
    texts = ((kind, *data.partition(b"\0")) for kind, data in chunks if kind in TEXT_KINDS)
    return {name.decode("latin-1"): (kind, payload) for kind, name, _, payload in texts}


def recipe_chunks(image: Image.Image) -> dict[str, str]:
    """By the name of the PNG chunk that a result keeps it in."""
    own_names = _NOVELAI_NAMES if image.info.get("Software") == "NovelAI" else ()
    chunks = {
        name: text
        for name, text in image.info.items()
        if isinstance(name, str) and isinstance(text, str) and re.fullmatch(r"[ -~¡-ÿ]{1,79}", name)
        if not name.startswith((_XMP, _HEX))
        if name in own_names or not _SHARED_NAME.search(name) or RECIPE_WORDS.search(text)
    }
    was_compressed = any(isinstance(image.info.get(name), Compressed) for name in (_XMP, f"{_HEX} exif"))
    for text, size in _embedded(image):
        name, text = (named[1].lower(), named[2]) if (named := _NAMED.match(text)) else ("parameters", text)
        if (named or RECIPE_WORDS.search(text)) and text not in chunks.values():
            grows = was_compressed or len(text.encode()) > size
            chunks[f"{name}-{len(chunks)}" if name in chunks else name] = (
                Compressed.of(text) if grows else text
            )
    return {name: _without_positions(text) for name, text in chunks.items()}


def _without_positions(text: str) -> str:
    """A workflow can hold the EXIF data of a photo that went into it."""
    blanked = _POSITION.sub(lambda found: found[1] + re.sub(r"\d[\d.]*", "0", found[2]), text)
    return rewritten(text, blanked)


def rewritten(old: str, new: str) -> str:
    """`new`, compressed if `old` was."""
    return old if new == old else Compressed.of(new) if isinstance(old, Compressed) else new


def _embedded(image: Image.Image) -> Iterator[tuple[str, int]]:
    """The text of EXIF fields, of a JPEG or GIF comment and of XMP, each with its size in the file."""
    values, xmp = [image.info.get("comment")], image.info.get("xmp") or image.info.get(_XMP) or b""
    with suppress(Exception):  # damaged EXIF data fails in many ways
        exif = image.getexif()
        values += [exif.get(ExifTags.Base[name]) for name in _TAGS]
        values += [exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)]
    yield from ((_decoded(value), len(value)) for value in values if isinstance(value, str | bytes))
    pieces = re.findall(r'>([^<]{8,})|="([^"]{8,})', xmp if isinstance(xmp, str) else _decoded(xmp))
    texts = filter(RECIPE_WORDS.search, (html.unescape("".join(piece)).strip() for piece in pieces))
    yield from ((text, len(text.encode())) for text in sorted(texts, key=len)[-2:])


def _decoded(value: str | bytes) -> str:
    """EXIF leaves UTF-16's byte order open, and programs put UTF-8 where it asks for ASCII."""
    data = value.encode("latin-1", "replace") if isinstance(value, str) else value
    if data.startswith(b"JIS\0"):
        return data[8:].decode("shift_jis", "replace").strip("\0")
    data = data[8:] if data.startswith((b"UNICODE\0", b"ASCII\0\0\0", bytes(8))) else data
    if b"\0" not in data.strip(b"\0"):  # a recipe's words are ASCII, so in UTF-16 it has zeros
        return as_utf8(data.strip(b"\0").decode("latin-1"))
    readings = (data.decode(each, "ignore").strip("\0\ufeff") for each in ("utf-16-be", "utf-16-le"))
    return next(filter(RECIPE_WORDS.search, readings), "")


def as_utf8(text: str) -> str:
    """Pillow reads Latin-1 where the standards say so, and several programs write UTF-8 there."""
    with suppress(UnicodeError):
        return text.encode("latin-1").decode()
    return text
