"""Names and writes a command's files."""

import os
import re
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image

from hoifast.errors import InputError
from hoifast.imaging import png
from hoifast.result import Result


def slug(prompt: str) -> str:
    """Letters and digits only, so a prompt can name neither a folder nor an option. Names hold 255 bytes."""
    return "-".join(re.findall(r"[^\W_]+", prompt.lower()))[:50].strip("-") or "image"


def check_writable(folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write into {nearest}: give -o a folder that you can write to")


class Output:
    """A file that the user named is replaced, unless it is an input. Other names are always new."""

    def __init__(
        self,
        output: str,
        *,
        images: int,
        rounds: int,
        keep_all: bool,
        explain: bool,
        inputs: Iterable[str | Path],
    ) -> None:
        path = Path(output).expanduser()
        self.keep_all, self.explain = keep_all, explain
        self.tags = ["", *[".explain"] * explain, *(f".round{k}" for k in range(rounds + 1) if keep_all)]
        is_folder = output.endswith(("/", os.sep)) or path.is_dir()
        is_file = not is_folder and (path.exists() or path.suffix.lower() in Image.registered_extensions())
        self.folder = path.parent if is_file else path
        self.file = path if is_file else None
        self.named = is_file and images == 1
        if is_file:
            png.check_name(path)
        existing = [given for name in inputs if (given := Path(name).expanduser()).exists()]
        for target in self._files(path) if self.named else []:
            if target.exists() and any(target.samefile(given) for given in existing):
                raise InputError(f"{target} is an input, and would be overwritten: give -o another name")
        check_writable(self.folder)

    def write(self, result: Result, stem: str, suffix: str) -> dict[str, Any]:
        """Returns the result's JSON, with its paths. Unless the user named it, it is `stem`-`suffix`.png."""
        record: dict[str, Any] = {"path": None, **result.to_json()}
        for entry in record.get("rounds", ()):
            entry["path"] = None
        if result.flagged:
            return record
        path = self._save(result, f"{self.file.stem if self.file else stem}-{suffix}")
        record["path"] = str(path)
        for index, entry in enumerate(record.get("rounds", ())):
            if self.keep_all and not entry["flagged"]:
                entry["path"] = str(_tagged(path, f".round{index}"))
                result.save(entry["path"], round=index, replace=self.named)
        if self.explain:
            record["explain_path"] = str(target := _tagged(path, ".explain"))
            png.write(result.explain(), target, replace=self.named)
        return record

    def _save(self, result: Result, stem: str) -> Path:
        if self.named and self.file:
            result.save(self.file)
            return self.file
        for attempt in count(1):
            path = self.folder / (f"{stem}.png" if attempt == 1 else f"{stem}-{attempt}.png")
            if any(map(os.path.lexists, self._files(path))):
                continue
            try:
                result.save(path, replace=False)
                break
            except FileExistsError:  # another process took the name just now
                continue
        return path

    def _files(self, path: Path) -> list[Path]:
        return [_tagged(path, tag) for tag in self.tags]


def _tagged(path: Path, tag: str) -> Path:
    return path.with_stem(path.stem + tag)
