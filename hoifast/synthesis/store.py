"""A data set's folder. The ledger is the truth: an image belongs to the set once its line is complete."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hoifast import __version__
from hoifast.errors import InputError, check_version
from hoifast.files import claim, load_json
from hoifast.synthesis.models import unnamed
from hoifast.synthesis.records import Record
from hoifast_engines.storage import atomic_write

FORMAT, VERSION = "hoifast-synthesis", 1
MANIFEST, LEDGER = "dataset.json", "candidates.jsonl"
IMAGES = "images/train2015"  # where QPIC and GEN-VLKT look
_SCRATCH = f".{'[0-9a-f]' * 32}.part"  # what `atomic_write` writes first


class Store:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder, self.settings = folder, json.loads(json.dumps(settings))
        self.ledger, self.images = folder / LEDGER, folder / IMAGES

    def check(self) -> None:
        """Refuses a folder that holds anything but a data set with these settings. It writes nothing."""
        if not (self.folder / MANIFEST).exists():
            if self.folder.is_file() or any(self.folder.glob("[!.]*")):
                raise InputError(f"{self.folder} is neither empty nor a data set: give -o a new folder")
            return
        manifest = load_json(self.folder / MANIFEST)
        if ours := isinstance(manifest, dict) and manifest.get("format") == FORMAT:
            check_version(manifest.get("version"), VERSION, f"the data set {self.folder}")
        if not (ours and isinstance(stored := manifest.get("settings"), dict)):
            raise InputError(f"{self.folder / MANIFEST} is not hoifast's: give -o a new folder")
        if not self.ledger.exists() and any(self.images.glob("*")):
            raise InputError(f"{self.ledger} is missing: restore it, or give -o a new folder")
        if next(self.records(), None) is None:
            return  # it never got going, so nothing binds it
        for name, value in stored.items():
            if unnamed(name, now := self.settings.get(name)) != unnamed(name, value):
                raise InputError(
                    f"{self.folder} was made with {name.replace('_', '-')} {value!r}, not {now!r}: "
                    "repeat its settings to continue it, or give -o a new folder"
                )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keeps other runs out, and clears away what a killed one left half done."""
        self.check()
        with claim(self.folder):
            self.check()  # a run may have come and gone since
            manifest = {
                "format": FORMAT,
                "version": VERSION,
                "release": __version__,
                "settings": self.settings,
            }
            with atomic_write(self.folder / MANIFEST) as scratch:
                scratch.write_text(json.dumps(manifest, indent=2) + "\n")
            with self.ledger.open("ab") as ledger:
                ledger.truncate(sum(map(len, self._lines())))
            accepted = sum(record.verdict == "accepted" for record in self.records())
            unrecorded = (self.images / self.name(number) for number in count(accepted + 1))
            for path in [*takewhile(Path.exists, unrecorded), *self.folder.rglob(_SCRATCH)]:
                path.unlink()
            yield

    def name(self, number: int) -> str:
        """With the seed in them, the names of several data sets do not collide."""
        return f"synth_{self.settings['seed']}_{number:08d}.png"

    def add(self, record: Record, png: bytes | None) -> None:
        if record.file_name and png:
            with atomic_write(self.images / record.file_name) as scratch:
                scratch.write_bytes(png)
        with self.ledger.open("ab") as ledger:
            ledger.write(record.model_dump_json(exclude_defaults=True).encode() + b"\n")
            ledger.flush()
            os.fsync(ledger.fileno())

    def records(self) -> Iterator[Record]:
        for number, line in enumerate(self._lines(), start=1):
            try:
                yield Record.model_validate_json(line)
            except ValidationError:
                raise InputError(
                    f"line {number} of {self.ledger} is damaged: delete it and all after it, and the run "
                    "continues from there"
                ) from None

    def present(self) -> Iterator[Record]:
        """The accepted ones, less those whose image the user has deleted."""
        return (each for each in self.records() if each.file_name and (self.images / each.file_name).exists())

    def _lines(self) -> Iterator[bytes]:
        if self.ledger.exists():
            with self.ledger.open("rb") as ledger:
                yield from (line for line in ledger if line.endswith(b"\n"))
