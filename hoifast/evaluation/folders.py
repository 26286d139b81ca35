"""Finds the images in a folder, whoever made them, and what each is meant to show."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from PIL import Image

from hoifast.errors import InputError
from hoifast.evaluation.interactions import Interaction, from_row, recognise, written_prompt
from hoifast.evaluation.manifest import MANIFEST, REAL, WITHHELD, Manifest
from hoifast.evaluation.methods import METHODS
from hoifast.evaluation.tables import on_line, read_table
from hoifast.files import absolute, inside
from hoifast.imaging.reading import FORMATS

METADATA = "metadata.csv"


@dataclass(frozen=True, slots=True)
class Entry:
    name: str  # its path in the set's folder, with forward slashes
    category: Interaction | None = None
    caption: str | None = None
    mask: str | None = None  # the file of what was inpainted, named as the image is

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def category_name(self) -> str:
        return self.category.name if self.category else ""

    @property
    def pairing(self) -> tuple[str, str]:
        """What it has in common with its counterpart in another set."""
        return self.category_name, self.stem


@dataclass
class ImageSet:
    """One method's images, or the real ones."""

    name: str
    folder: Path
    entries: list[Entry]
    manifest: Manifest | None = None
    withheld: int = 0  # by the safety checker
    unreadable: list[str] = field(default_factory=list)


def open_sets(folders: Sequence[str | Path]) -> tuple[list[ImageSet], ImageSet | None]:
    """A folder of `hoifast sample` has a set a method, and perhaps the real one. Any other is one set."""
    sets, real = [], None
    for folder in map(open_folder, folders):
        if Manifest.read(folder) is None:
            found = [open_set(folder)]
        else:
            parts = [
                open_set(folder / part) for part in (*METHODS, REAL) if any(folder.glob(f"{part}/*/*.png"))
            ]
            found = [each for each in parts if each.name != REAL]
            real = real or next((each for each in parts if each.name == REAL), None)
            if not found:
                raise InputError(f"{folder} holds no samples yet: run `hoifast sample` until it has some")
        sets += found

    if len({each.folder for each in sets}) < len(sets):
        raise InputError("a folder is given twice: give each one once")
    paths = [each.folder.parts for each in sets]
    for each in sets:  # as many of the last folders' names as tell it from the others
        own, depth = each.folder.parts, 1
        while sum(path[-depth:] == own[-depth:] for path in paths) > 1:
            depth += 1
        each.name = _printable("/".join(own[-depth:]))
    return sets, real


def open_set(folder: str | Path) -> ImageSet:
    folder = open_folder(folder)
    if Manifest.read(folder):
        raise InputError(f"{folder} holds several sets of images: give one of them, such as {folder / REAL}")
    manifest = Manifest.read(folder.parent) if folder.name in (*METHODS, REAL) else None
    own = {each.name: each for each in manifest.categories} if manifest else {}
    names = sorted(_files(folder))
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}

    entries = {}
    for name in names:
        path = PurePosixPath(name)
        if path.name == MANIFEST and Manifest.read(inner := folder / path.parent):
            raise InputError(f"{folder} would mix the methods of {inner} in one set: give that folder itself")
        if path.suffix.lower() in suffixes and not name.endswith(".explain.png"):
            clues = (*reversed(path.parent.parts), path.stem, folder.name)
            category = own.get(path.parent.name) or next(filter(None, map(recognise, clues)), None)
            entries[name] = Entry(name, category, category.prompt if category else None)
    if (folder / METADATA).is_file():
        _describe(entries, folder)
    if not entries:
        raise InputError(f"{folder} holds no pictures: give a folder of {', '.join(FORMATS)} files")
    withheld = sum(name.endswith(WITHHELD) for name in names)
    return ImageSet(_printable(folder.name), folder, list(entries.values()), manifest, withheld)


def _describe(entries: dict[str, Entry], folder: Path) -> None:
    """Applies metadata.csv. The masks that it names are not images to score."""

    def existing(name: str) -> str:
        if (relative := inside(folder, name).relative_to(folder).as_posix()) not in entries:
            raise InputError(f"{folder} holds no picture {name!r:.80}: correct the name, or remove the line")
        return relative

    for line, row in read_table(folder / METADATA, "file_name"):
        with on_line(folder / METADATA, line):
            entry = entries[existing(row["file_name"])]
            category = from_row(row) or entry.category
            caption = written_prompt(row) or (category.prompt if category else None)
            mask = existing(row["mask"]) if "mask" in row else None
            entries[entry.name] = replace(entry, category=category, caption=caption, mask=mask)
    for mask in {entry.mask for entry in entries.values() if entry.mask}:
        del entries[mask]


def open_folder(name: str | Path) -> Path:
    if not os.path.isdir(path := absolute(name)):  # noqa: PTH112 (Path's raises on a name that is too long)
        raise InputError(f"there is no folder {name}: give a folder of images")
    return Path(os.path.normpath(path))


def _files(folder: Path) -> Iterator[str]:
    """Hidden files and folders are left out. Links are followed, but to each folder only once."""
    seen = set()
    for root, folders, files in os.walk(folder, followlinks=True):
        if (real := Path(root).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(root, name).relative_to(folder).as_posix() for name in files if name[0] != ".")


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in name)
