"""Reads the CSV files that users supply."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hoifast.errors import InputError

Row = dict[str, str]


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

    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = (cells for row in reader if any(cells := [cell.strip() for cell in row]))
    try:
        names = ["_".join(cell.lower().split()) for cell in next(rows, [])]
        if missing := [name for name in required if name not in names]:
            raise InputError(f"{path} has no column {missing[0]!r}: name the columns in its first line")
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f"{path} has two columns named {twice[0]!r}: keep one")
        for cells in rows:
            row = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            with on_line(path, reader.line_num):
                if any(cells[len(names) :]):
                    raise InputError(
                        f"it has more cells than the header: quote text that holds {delimiter!r}"
                    )
                if missing := [name for name in required if name not in row]:
                    raise InputError(f"it has no {missing[0]}: fill that in, or remove the line")
            yield reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file ({error}): save it as CSV UTF-8") from None


@contextmanager
def on_line(path: Path, line: int) -> Iterator[None]:
    """Says where a refused value stands."""
    try:
        yield
    except InputError as error:
        raise InputError(f"line {line} of {path}: {error}") from None
