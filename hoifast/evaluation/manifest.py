"""A folder of samples: METHOD/CATEGORY/NUMBER.png, real/CATEGORY/NAME.png, and a manifest.

Files appear whole, so they are themselves the record of what is done. The manifest says what made them.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from hoifast.errors import InputError, check_version
from hoifast.evaluation.interactions import Interaction
from hoifast.evaluation.methods import METHODS
from hoifast.files import claim, load_json
from hoifast.request import Request
from hoifast_engines.storage import atomic_write

FORMAT, VERSION = "hoifast-samples", 1
MANIFEST, REAL = "samples.json", "real"
WITHHELD = ".withheld"  # the suffix of an empty file that stands for a flagged image


class Manifest(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    model: str  # a hub name or a file's name, never a path
    request: Request  # of every image, apart from its prompt, seed and method
    networks: dict[str, Any]  # by option: a digest of the files, or a hub name
    references: dict[str, Any] = {}  # what the real crops were chosen from
    categories: list[Interaction]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (path := folder / MANIFEST).is_file():
            return None
        stored = load_json(path)
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            return None  # other programs use that name too
        check_version(stored.get("version"), VERSION, str(folder))
        try:
            return cls.model_validate(stored)
        except ValidationError:
            raise InputError(f"{path} is damaged: copy the folder again") from None

    def _settings(self) -> dict[str, Any]:
        request = self.request.model_dump(mode="json")
        return {"preset": None} | request.pop("guidance") | request | self.networks


@contextmanager
def claimed(folder: Path, wanted: Manifest) -> Iterator[None]:
    """Holds `folder` for one run, which may add methods, categories and seeds but change nothing."""
    if folder.is_file() or (any(folder.glob("[!.]*")) and not Manifest.read(folder)):
        raise InputError(f"{folder} holds files that `hoifast sample` did not make: give -o a new folder")
    wanted = wanted.model_copy(update={"categories": _distinct(wanted.categories, "name each one once")})
    with claim(folder):
        if stored := Manifest.read(folder):
            wanted = _merged(folder, stored, wanted)
        for scratch in folder.glob("*/*/.*.part"):  # left by a kill
            scratch.unlink()
        with atomic_write(folder / MANIFEST) as scratch:
            scratch.write_text(wanted.model_dump_json(indent=2) + "\n", encoding="utf-8")
        yield


def _merged(folder: Path, stored: Manifest, wanted: Manifest) -> Manifest:
    """Only what has made a file binds, so a run that failed to start can be corrected."""

    def holds(parts: Iterable[str], category: str = "*") -> bool:
        return any(any(folder.glob(f"{part}/{category}/[!.]*")) for part in parts)

    if holds(METHODS):
        _check_same(folder, stored._settings(), wanted._settings())
    if holds([REAL]) and stored.references and wanted.references:
        _check_same(folder, stored.references, wanted.references)
    used = [each for each in stored.categories if holds([*METHODS, REAL], each.name)]
    categories = _distinct(used + wanted.categories, f"{folder} has the first, so give -o a new folder")
    return wanted.model_copy(
        update={"categories": categories, "references": wanted.references or stored.references}
    )


def _check_same(folder: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name, value in wanted.items():
        if (old := stored.get(name)) != value:
            raise InputError(
                f"{folder} was made with other settings ({name} was {old!r:.60}, and is now {value!r:.60}): "
                "repeat its settings, or give -o a new folder"
            )


def _distinct(categories: Iterable[Interaction], remedy: str) -> list[Interaction]:
    named: dict[str, Interaction] = {}
    for each in categories:
        if (first := named.setdefault(each.name, each)) != each:
            raise InputError(
                f"{each.name} has two prompts, {first.prompt!r:.80} and {each.prompt!r:.80}: {remedy}"
            )
    return list(named.values())
