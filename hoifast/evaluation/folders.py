"""Finds the images in a folder, whoever made them, and what each is meant to show."""

import filecmp
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from PIL import Image

from hoifast.boxes import Box, union
from hoifast.data.checks import Omissions
from hoifast.data.hico import read_hico
from hoifast.errors import InputError
from hoifast.evaluation import interactions
from hoifast.evaluation.interactions import HICO, IN_SPLIT, Interaction, from_row, is_off_by_one, recognise
from hoifast.evaluation.manifest import (
    MANIFEST,
    REAL,
    WITHHELD,
    Manifest,
    planned_seed,
    stored_request,
    subfolders,
)
from hoifast.evaluation.methods import ALL_METHODS
from hoifast.evaluation.tables import Row, composed, on_line, read_table
from hoifast.files import absolute, inside, load_json
from hoifast.imaging.reading import FORMATS, HEIC_SUFFIXES, recipe_chunks

METADATA = "metadata.csv"
ADA_CM_OUTPUT = "hoid.json"
_SYNTHETIC_LABELS, _SYNTHETIC_IMAGES = "annotations/trainval_hico.json", "images/train2015"
_SEED = re.compile(r'(?:, Seed|"(?:noise_)?seed"): ?(\d{1,20})')  # as A1111, ComfyUI and hoifast store it
_MARGIN = 0.25  # of a pair's box, on each side: the context in which its poses are measured


class Pairing(NamedTuple):
    """What an image has in common with its counterpart in another set."""

    category: str
    stem: str
    seed: int | None


@dataclass(frozen=True, slots=True)
class Entry:
    name: str  # its path in the set's folder, with forward slashes
    category: Interaction | None = None
    caption: str | None = None
    mask: str | None = None  # the file of what was inpainted, named as the image is
    boxes: tuple[Box, ...] = ()  # or else the boxes that were
    region: Box | None = None  # where its person and object are looked for, if others may be in the picture
    seed: int | None = None

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def category_name(self) -> str:
        return self.category.name if self.category else ""

    @property
    def pairing(self) -> Pairing:
        return Pairing(self.category_name, self.stem, self.seed)


@dataclass
class ImageSet:
    """One method's images, or the real ones."""

    name: str
    folder: Path
    entries: list[Entry]
    manifest: Manifest | None = None
    withheld: int = 0  # by the safety checker
    unreadable: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on how it was read

    @property
    def is_inpainted(self) -> bool:
        """By GeCHO's protocol or by `synthesize`, whose categories have any number of images."""
        return any(entry.boxes for entry in self.entries)


def open_sets(folders: Sequence[str | Path]) -> tuple[list[ImageSet], ImageSet | None]:
    """A folder of `hoifast sample` has a set in each subfolder, and perhaps real images. Any other is one."""
    sets, reals = [], []
    for folder in map(open_folder, folders):
        if Manifest.read(folder) is None:
            sets.append(open_set(folder))
            continue
        parts = [part for part in (*subfolders(folder), REAL) if any(map(_is_picture, _files(folder / part)))]
        if parts in ([], [REAL]):
            raise InputError(f"{folder} holds no samples yet: run `hoifast sample` until it has some")
        sets += [open_set(folder / part) for part in parts if part != REAL]
        reals += [open_set(folder / REAL)] if REAL in parts else []

    if len({each.folder for each in sets}) < len(sets):
        raise InputError("a folder is given twice: give each one once")
    paths = [each.folder.parts for each in sets]
    for each in sets:  # as many of the last folders' names as tell it from the others
        own, depth = each.folder.parts, 1
        while sum(path[-depth:] == own[-depth:] for path in paths) > 1:
            depth += 1
        each.name = _printable("/".join(own[-depth:]))
        each.entries = [replace(entry, seed=_seed(each, entry)) for entry in each.entries]
    return sets, _joined(reals) if reals else None


def _seed(images: ImageSet, entry: Entry) -> int | None:
    """That of the picture's first draft, by the folder's manifest, its metadata or the file's recipe."""
    path, manifest = images.folder / entry.name, images.manifest
    if manifest and manifest.protocol == "sa-hoi" and path.stem.isdecimal():
        return planned_seed(path.parent.name, int(path.stem), manifest.seeds == "listed")
    with suppress(Exception), Image.open(path) as image:  # a damaged file is reported when it is analysed
        if entry.seed is None and (found := _SEED.search("\n".join(recipe_chunks(image).values()))):
            return int(found[1])
    return entry.seed


def _is_picture(name: str) -> bool:
    suffix = PurePosixPath(name).suffix.lower()
    known = Image.registered_extensions().get(suffix) in FORMATS or suffix in HEIC_SUFFIXES
    return known and not name.endswith(".explain.png")


def _joined(reals: Sequence[ImageSet]) -> ImageSet:
    """One set of all their images, with each copy of a picture counted once."""
    home, entries = Path(os.path.commonpath([each.folder for each in reals])), []
    namesakes: dict[str, list[Path]] = {}
    for each in reals:
        for entry in each.entries:
            path, earlier = each.folder / entry.name, namesakes.setdefault(entry.name, [])
            if not any(filecmp.cmp(path, other, shallow=False) for other in earlier):
                earlier.append(path)
                entries.append(replace(entry, name=path.relative_to(home).as_posix()))
    return replace(reals[0], folder=home, entries=entries)


def open_set(folder: str | Path) -> ImageSet:
    folder = open_folder(folder)
    if Manifest.read(folder):
        raise InputError(f"{folder} holds several sets of images: give one of them, such as {folder / REAL}")
    images = _open_synthetic(folder) if _is_synthetic(folder) else _open_pictures(folder)
    if not images.entries:
        raise InputError(f"{folder} holds no pictures: give a folder of {', '.join(FORMATS)} files")
    return images


def _open_pictures(folder: Path) -> ImageSet:
    run = Manifest.read(folder.parent)
    is_sampled = run and folder.name in (*ALL_METHODS, *run.method_versions, REAL)  # and not added by hand
    manifest = run if is_sampled else None
    names = sorted(_files(folder))
    own = {each.name: each for each in run.categories} if run else _numbered_folders(names)
    images, entries = ImageSet(_printable(folder.name), folder, [], manifest), {}
    for name in names:
        path = PurePosixPath(name)
        if path.name == MANIFEST and Manifest.read(inner := folder / path.parent):
            raise InputError(f"{folder} would mix the methods of {inner} in one set: give that folder itself")
        if _is_picture(name):
            clues = (*reversed(path.parent.parts), path.stem, folder.name)
            category = own.get(path.parent.name) or next(filter(None, map(recognise, clues)), None)
            entries[name] = Entry(name, category, category.prompt if category else None)
    if manifest and manifest.protocol == "gecho":  # each file says what was inpainted in it
        for name in list(entries):
            if boxes := (stored_request(folder / name) or {}).get("boxes"):
                entries[name] = replace(entries[name], boxes=tuple(map(tuple, boxes)))
            else:
                images.unreadable.append(entries.pop(name).name)
    if (folder / METADATA).is_file():
        images.notes += _apply_metadata(entries, folder)
    images.entries, images.withheld = list(entries.values()), sum(name.endswith(WITHHELD) for name in names)
    return images


def _numbered_folders(names: Iterable[str]) -> dict[str, Interaction]:
    """SA-HOI's authors name folders by interaction id. Numbers are read so only in a folder like theirs."""
    paths = list(map(PurePosixPath, names))
    by_id = {str(number): each for number, each in enumerate(HICO, start=1)}
    present = {by_id.get(path.parent.name) for path in paths if path.parent.name.isdecimal()}
    is_split = any(present <= set(each) and len(present) > len(each) / 2 for each in IN_SPLIT.values())
    return by_id if is_split or any(path.name == ADA_CM_OUTPUT for path in paths) else {}


def _apply_metadata(entries: dict[str, Entry], folder: Path) -> list[str]:
    """Returns notes on what is left out. The masks that the file names are not images to score."""
    file, masks, total, from_zero = folder / METADATA, set[str](), 0, 0
    omissions, described = Omissions(file, "lines"), dict[str, tuple[int, Row]]()
    on_disk = {composed(name): name for name in entries}

    def relative(written: str) -> str:
        name = inside(folder, written).relative_to(folder).as_posix()
        return on_disk.get(name, name)

    for line, row in read_table(file, "file_name"):
        total += 1
        with on_line(file, line):
            name, mask = relative(row.pop("file_name")), relative(row["mask"]) if "mask" in row else None
            masks.add(mask or "")
            if name not in entries:
                omissions.add("there is no such picture", f"line {line}: {name:.80}")
                continue
            if mask and mask not in entries:
                raise InputError(f"{folder} holds no picture {mask!r:.80}: correct the mask's name")
            first_line, first_row = described.setdefault(name, (line, row))
            if first_row != row:
                raise InputError(f"{name!r:.80} is described otherwise on line {first_line}: keep one line")
            entry, stated = entries[name], from_row(row)
            from_zero += "verb" not in row and is_off_by_one(stated, entry.category)
            category = stated or entry.category
            caption = interactions.written_prompt(row) or (category.prompt if category else None)
            if not re.fullmatch(r"\d{0,20}", seed := row.get("seed", "").removesuffix(".0")):
                raise InputError(f"the seed should be a whole number, not {seed!r:.40}")
            entry = replace(entry, seed=int(seed)) if seed else entry
            entries[name] = replace(entry, category=category, caption=caption, mask=mask)
    if from_zero > total / 2:
        raise InputError(f"hoi_id in {file} is one less than the folders' names say: count from 1 to 600")
    for mask in masks:
        entries.pop(mask, None)
    return omissions.notes(total)


def _is_synthetic(folder: Path) -> bool:
    manifest = load_json(path) if (path := folder / "dataset.json").is_file() else None
    return isinstance(manifest, dict) and manifest.get("format") == "hoifast-synthesis"


def _open_synthetic(folder: Path) -> ImageSet:
    """An image stands for its first pair, which is the one that was painted."""
    if not (folder / _SYNTHETIC_LABELS).is_file():
        raise InputError(f"{folder} has no annotations yet: repeat its `hoifast synthesize` to write them")
    images = ImageSet(_printable(folder.name), folder, [])
    for labelled in (each for each in read_hico(folder / _SYNTHETIC_LABELS) if each.pairs):
        pair, name = labelled.pairs[0], inside(Path(_SYNTHETIC_IMAGES), labelled.name).as_posix()
        category, (x1, y1, x2, y2) = HICO[pair.category.id - 1], union(pair.person, pair.object)
        across, down = _MARGIN * (x2 - x1), _MARGIN * (y2 - y1)
        region = x1 - across, y1 - down, x2 + across, y2 + down
        boxes = pair.person, pair.object
        images.entries.append(Entry(name, category, category.prompt, boxes=boxes, region=region))
    images.notes.append(
        "A filter chose these images, so it favours them on any metric that uses its detector or its scorer."
    )
    return images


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
