"""Reads the CSV files that users supply."""

import csv
import io
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hoifast.errors import InputError

Row = dict[str, str]
HEADER_WITHIN = 20  # lines: above the header there may be a title, comments, or Excel's "sep=,"


def read_table(path: Path, *required: str) -> Iterator[tuple[int, Row]]:
    """Each row's line and its cells that are not empty, by the header's names in lower case."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8")

    lines = io.StringIO(composed(text), newline=None).readlines()
    try:
        header_line, delimiter, names = _find_header(lines, required, path)
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f"{path} has two columns named {twice[0]!r}: keep one")
        reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
        for cells in ([" ".join(cell.split("\xa0")).strip() for cell in row] for row in reader):
            if not any(cells) or _names(cells) == names:  # files that were joined repeat their header
                continue
            line = header_line + reader.line_num
            row = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            with on_line(path, line):
                if any(cells[len(names) :]):
                    raise InputError(
                        f"it has more cells than the header: quote text that holds {delimiter!r}"
                    )
                if missing := [name for name in required if name not in row]:
                    raise InputError(f"it has no {missing[0]}: fill that in, or remove the line")
            yield line, row
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file ({error}): save it as CSV UTF-8") from None


def composed(text: str) -> str:
    """With each accented letter as one character. macOS writes two, in file names too."""
    return unicodedata.normalize("NFC", text)


def _find_header(lines: Sequence[str], required: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """The number, the delimiter and the names of the first line that has all `required` columns."""
    lacking = list(required)
    for number, line in enumerate(lines[:HEADER_WITHIN], start=1):
        delimiter = max(",;\t", key=line.count)
        names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        lacking = min(lacking, [name for name in required if name not in names], key=len)
        if not lacking:
            return number, delimiter, names
    raise InputError(f"{path} has no column {lacking[0]!r}: name the columns in its first line")


def _names(cells: Sequence[str]) -> list[str]:
    return ["_".join(cell.lstrip("\ufeff").lower().replace("-", " ").split()) for cell in cells]


@contextmanager
def on_line(path: Path, line: int) -> Iterator[None]:
    """Says where a refused value stands."""
    try:
        yield
    except InputError as error:
        raise InputError(f"line {line} of {path}: ", error.message) from None
