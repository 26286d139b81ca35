"""A data set's folder. An image belongs to the set once its line in the ledger is complete."""

import json
import os
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

from hoifast import __version__
from hoifast.data.categories import Category
from hoifast.errors import InputError
from hoifast.files import write_file
from hoifast.run_folder import Json, Layout, RunFolder
from hoifast.synthesis.ledger import Ledger, Record
from hoifast.synthesis.models import ADDED_IN_VERSION_2, by_content

LEDGER = "candidates.jsonl"
IMAGES = "images/train2015"  # where QPIC and GEN-VLKT look
PREVIEWS = "rejected"
LAYOUT = Layout("dataset.json", "hoifast-synthesis", 2, subfolders=(IMAGES, PREVIEWS, "annotations"))
_SUFFIXES = {"png": ".png", "jpeg": ".jpg"}
_LAST_BYTES = {".png": b"IEND\xaeB`\x82", ".jpg": b"\xff\xd9"}
VERSION_1 = {  # how format version 1 behaved, for the settings that it did not store
    "category": [],
    "with_no_interaction": True,
    "max_per_source": 0,
    "borrow_below": 0,
    "vary_layout": False,
    "verb_score": 0.0,
    "image_format": "png",
    "prompt_syntax": "plain",
}


def stored_settings(manifest: Json | None) -> Json:
    settings = manifest and manifest.get("settings")
    return settings if isinstance(settings, dict) else {}


class DatasetFolder:
    def __init__(self, path: Path, settings: Json, categories: Container[Category]) -> None:
        """`settings` and `categories` are those of the run that is to start or continue it."""
        self.path, self.settings, self.categories = path, json.loads(json.dumps(settings)), categories
        self.run_folder, self.ledger = RunFolder(path, LAYOUT), Ledger(path / LEDGER)
        self.images, self._unrecorded = path / IMAGES, list[Path]()

    def check(self, manifest: Json | None) -> None:
        """Refuses a data set that this run cannot continue."""
        if manifest is None:
            return
        stored, accepted = stored_settings(manifest), 0
        if manifest["version"] == 1:
            stored = VERSION_1 | {name: self.settings.get(name) for name in ADDED_IN_VERSION_2} | stored
        if any(self.ledger):  # the settings of a run that recorded nothing may still be corrected
            self.run_folder.check_settings(by_content(stored), by_content(self.settings))
        for record in self.ledger:
            accepted += record.verdict == "accepted"
            name = self.name(accepted) if record.verdict == "accepted" else None
            if record.file_name != name or record.category not in self.categories:
                raise self._damaged("lacks lines, or has another run's")
            if name and _is_cut_off(path := self.images / name):
                raise self.run_folder.refusal(f"{path} is cut off", "restore it, or move it away to drop it")
        # An image is written just before its line, so a kill explains one image that has none.
        numbers = self._image_numbers({str(stored.get("seed")), str(self.settings["seed"])})
        self._unrecorded = late = sorted(path for path, number in numbers.items() if number > accepted)
        if any(numbers[path] > accepted + 1 for path in late):
            raise self._damaged(f"has no line for {len(late):,} of the images, from {late[0].name} on")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other runs out, and clears away what a killed one left half done."""
        with self.run_folder.claim(self.check):
            for path in self._unrecorded:
                path.unlink()
            self.run_folder.write({"release": __version__, "settings": self.settings})
            self.ledger.reopen()
            yield

    def name(self, number: int) -> str:
        """With the seed in them, the names of several data sets do not collide."""
        return f"synth_{self.settings['seed']}_{number:08d}{_SUFFIXES[self.settings['image_format']]}"

    def preview(self, record: Record) -> Path:
        return self.path / PREVIEWS / f"{record.category_id}-{record.attempt}.webp"

    def add(self, record: Record, picture: bytes | None) -> None:
        if picture and (record.file_name or record.has_preview):
            write_file(self.images / record.file_name if record.file_name else self.preview(record), picture)
        self.ledger.append(record)

    def has(self, record: Record) -> bool:
        return bool(record.file_name and (self.images / record.file_name).exists())

    def present(self) -> Iterator[Record]:
        """The accepted records, less those whose image the user has removed."""
        return filter(self.has, self.ledger)

    def _image_numbers(self, seeds: set[str]) -> dict[Path, int]:
        return {
            path: int(path.stem[-8:])
            for path in self.images.glob(f"synth_*_{'[0-9]' * 8}.*")
            if path.suffix in _LAST_BYTES and path.stem[len("synth_") : -9] in seeds
        }

    def _damaged(self, cause: str) -> InputError:
        return self.run_folder.refusal(f"{self.ledger.path} {cause}", "restore it from a copy")


def _is_cut_off(image: Path) -> bool:
    if not image.exists():
        return False
    with image.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 64, 0))  # some editors leave a few bytes after the marker
        return _LAST_BYTES[image.suffix] not in file.read()
