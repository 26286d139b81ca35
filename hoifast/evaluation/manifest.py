"""A folder of samples: METHOD/CATEGORY/NAME.png, real/CATEGORY/NAME.png, and a manifest.

The files are themselves the record of what is done. The manifest says what made them.
"""

import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

from PIL import Image
from pydantic import BaseModel, InstanceOf

from hoifast.errors import InputError
from hoifast.evaluation.interactions import Interaction
from hoifast.evaluation.methods import ALL_METHODS, Protocol
from hoifast.imaging import png
from hoifast.request import InpaintRequest, Request
from hoifast.run_folder import Json, Layout, RunFolder

MANIFEST, REAL = "samples.json", "real"
LAYOUT = Layout(MANIFEST, "hoifast-samples", 2, subfolders=("*/*",))
WITHHELD = ".withheld"  # the suffix of an empty file that stands for a flagged image
_RESAMPLING = "strength", "candidates", "resample_steps", "resample_guidance_scale", "min_confidence", "faces"


class Manifest(BaseModel):
    protocol: Protocol = "sa-hoi"
    seeds: Literal["numbered", "listed"] = "numbered"  # a listed seed is its file's name
    model: str  # a hub name or a file's name, never a path
    request: InstanceOf[Request] | InstanceOf[InpaintRequest]  # what all images have in common
    networks: dict[str, Any]  # `ModelSpec.fingerprint`, `shortened`
    references: dict[str, Any] = {}  # what the real crops, or the photos to inpaint, were chosen from
    categories: list[Interaction]
    method_versions: dict[str, str] = {}  # the `Method.fingerprint` of each that can change
    allows_bare_images: bool = False  # PNGs with no settings inside, which version 1 accepted

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        run = RunFolder(folder, LAYOUT)
        if (stored := run.read()) is None:
            return None
        try:
            stored = _from_version_1(stored) if stored["version"] == 1 else stored
            kind = InpaintRequest if stored["protocol"] == "gecho" else Request
            return cls.model_validate(stored | {"request": kind.from_stored(stored["request"])})
        except (KeyError, TypeError, ValueError, AttributeError):
            raise run.refusal(f"{folder / MANIFEST} is damaged", "restore it") from None

    def continuing(self, run: RunFolder) -> Self:
        """This manifest, merged with the one in `run`. A later run may add images but change no setting.

        Only the settings that have made a file are compared, so a run that failed to start can be corrected.
        """
        if (stored := self.read(run.path)) is None:
            return self
        if made := methods_in(run.path):
            may_resample = set(made) - (set(ALL_METHODS) - {"resample"})
            skipped = () if may_resample else _RESAMPLING
            adopted = {"revision": self.networks["revision"]}  # version 1 recorded none
            run.check_settings(adopted | stored._settings(skipped), self._settings(skipped))
        for name, fingerprint in self.method_versions.items():
            if name in made and stored.method_versions.get(name) != fingerprint:
                cause = f"the method {name} has changed since it made {run.path / name}"
                raise run.refusal(cause, "move that folder away")
        uses_references = holds(run.path, made if self.protocol == "gecho" else [REAL])
        if uses_references and stored.references and self.references:
            run.check_settings(stored.references, self.references)
        used = [each for each in stored.categories if holds(run.path, [*made, REAL], each.name)]
        merged = {
            "categories": distinct(used + self.categories, f"keep to the first, which {run.path} has"),
            "references": self.references or stored.references,
            "method_versions": stored.method_versions | self.method_versions,
            "allows_bare_images": stored.allows_bare_images,
        }
        return self.model_copy(update=merged)

    def _settings(self, skipped: Iterable[str]) -> Json:
        """In the order in which a difference is best named: a preset before its constants."""
        request = self.request.model_dump(mode="json", exclude=set(skipped))
        first = {"protocol": self.protocol, "seeds": self.seeds, "preset": None}
        return first | request.pop("guidance", {}) | request | self.networks


def _from_version_1(stored: Json) -> Json:
    """It named settings by their command-line flags."""

    def renamed(settings: Json) -> Json:
        names = (name.removeprefix("--").replace("-", "_") for name in settings)
        return {{"lora": "loras"}.get(n, n): value for n, value in zip(names, settings.values(), strict=True)}

    return stored | {
        "protocol": "sa-hoi",
        "allows_bare_images": True,
        "networks": renamed(stored["networks"]),
        "references": renamed(stored.get("references", {})),
    }


def planned_seed(category: str, number: int, listed: bool) -> int:
    """Numbered images of two categories do not share their noise, which would make them alike."""
    return number if listed else zlib.crc32(category.encode()) + number


def shortened(fingerprint: Json) -> Json:
    """With each SHA-256 digest cut to 16 digits."""
    return json.loads(re.sub(r'"([0-9a-f]{16})[0-9a-f]{48}"', r'"\1"', json.dumps(fingerprint)))


def subfolders(folder: Path) -> list[str]:
    """Those that may hold a method's images: hoifast's in their order, then any others."""
    others = {each.name for each in folder.glob("[!.]*")} - {*ALL_METHODS, REAL, "ada-cm"}
    return [*ALL_METHODS, *sorted(others)]


def methods_in(folder: Path) -> list[str]:
    """Those that have made an image there."""
    return [name for name in subfolders(folder) if holds(folder, [name])]


def holds(folder: Path, parts: Iterable[str], category: str = "*") -> bool:
    return any(any(folder.glob(f"{part}/{category}/[!.]*")) for part in parts)


def distinct(categories: Iterable[Interaction], remedy: str) -> list[Interaction]:
    named: dict[str, Interaction] = {}
    for each in categories:
        if (first := named.setdefault(each.name, each)) != each:
            prompts = f"{first.prompt!r:.80} and {each.prompt!r:.80}"
            raise InputError(f"{each.name} has two prompts, {prompts}: {remedy}")
    return list(named.values())


def stored_request(file: Path | BinaryIO) -> Json | None:
    """The request in a PNG file, or {} if it has none. None if a checksum fails. No pixel is decoded."""
    try:
        with Image.open(file, formats=["PNG"]) as image:
            text = image.info.get(png.KEY)
            image.verify()
        return json.loads(text)["request"] if text else {}
    except (OSError, SyntaxError, ValueError, LookupError, TypeError):  # Pillow's, for a damaged file
        return None


def is_damaged_png(path: Path) -> bool:
    """Whether it starts as a PNG does and is no whole one. Such a file is ours, and is made again."""
    with path.open("rb") as file:
        return b"\x89PNG\r\n\x1a\n".startswith(file.read(8)) and stored_request(path) is None
