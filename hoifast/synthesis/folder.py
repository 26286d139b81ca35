"""A data set's folder. The ledger is the truth: an image belongs to the set once its line is complete."""

import json
import os
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

from hoifast import __version__
from hoifast.data.categories import Category
from hoifast.run_folder import Json, Layout, RunFolder
from hoifast.synthesis.ledger import Ledger, Record
from hoifast.synthesis.models import ADDED_IN_VERSION_2, by_content
from hoifast_engines.storage import atomic_write

LEDGER = "candidates.jsonl"
IMAGES = "images/train2015"  # where QPIC and GEN-VLKT look
PREVIEWS = "rejected"
LAYOUT = Layout("dataset.json", "hoifast-synthesis", 2, subfolders=(IMAGES, PREVIEWS, "annotations"))
_SUFFIXES = {"png": ".png", "jpeg": ".jpg"}
_LAST_BYTES = {".png": b"IEND\xaeB`\x82", ".jpg": b"\xff\xd9"}
VERSION_1 = {  # its values of the settings that it did not store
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
        self.images = path / IMAGES

    def check(self, manifest: Json | None) -> list[Path]:
        """Refuses a data set that this run cannot continue. Returns the image that a kill left, if any."""
        if manifest is None:
            return []
        stored = stored_settings(manifest)
        if manifest["version"] == 1:
            today = {name: self.settings.get(name) for name in ADDED_IN_VERSION_2}
            stored = VERSION_1 | today | stored
        if next(iter(self.ledger), None):  # a run that never got going binds nothing
            self.run_folder.check_settings(by_content(stored), by_content(self.settings))
        accepted = 0
        for record in self.ledger:
            accepted += record.verdict == "accepted"
            name = self.name(accepted) if record.verdict == "accepted" else None
            if record.file_name != name or record.category not in self.categories:
                raise self.run_folder.refusal(
                    f"{self.ledger.path} lacks lines, or has another run's: restore it from a copy, or ",
                    self.run_folder.elsewhere,
                )
            if name and _is_cut_off(self.images / name):
                raise self.run_folder.refusal(
                    f"{self.images / name} is cut off: restore it, or move it away to do without it"
                )
        return self._unrecorded(accepted, {str(stored.get("seed")), str(self.settings["seed"])})

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other runs out, and clears away what a killed one left half done."""
        checks: list[list[Path]] = []
        with self.run_folder.claim(lambda manifest: checks.append(self.check(manifest))):
            for path in checks[-1]:  # the one that was made under the lock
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
            path = self.images / record.file_name if record.file_name else self.preview(record)
            with atomic_write(path) as scratch:
                scratch.write_bytes(picture)
        self.ledger.append(record)

    def has(self, record: Record) -> bool:
        return bool(record.file_name and (self.images / record.file_name).exists())

    def present(self) -> Iterator[Record]:
        """The accepted records, less those whose image the user has removed."""
        return filter(self.has, self.ledger)

    def _unrecorded(self, accepted: int, seeds: set[str]) -> list[Path]:
        """An image is written just before its line, so a kill explains one image that has none."""
        numbers = {
            path: int(path.stem[-8:])
            for path in self.images.glob(f"synth_*_{'[0-9]' * 8}.*")
            if path.suffix in _LAST_BYTES and path.stem[len("synth_") : -9] in seeds
        }
        unrecorded = sorted(path for path, number in numbers.items() if number > accepted)
        if any(numbers[path] > accepted + 1 for path in unrecorded):
            raise self.run_folder.refusal(
                f"{self.ledger.path} has no line for {len(unrecorded):,} of the images, from "
                f"{unrecorded[0].name} on: restore it from a copy, or ",
                self.run_folder.elsewhere,
            )
        return unrecorded


def _is_cut_off(image: Path) -> bool:
    if not image.exists():
        return False
    with image.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 64, 0))  # some editors leave a few bytes after the marker
        return _LAST_BYTES[image.suffix] not in file.read()
