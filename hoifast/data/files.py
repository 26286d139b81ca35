"""Opens annotation files, and the pictures that they name."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import InputError


def load_json(path: str | Path) -> Any:
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}): save it again, as UTF-8") from None


def inside(folder: Path, name: str) -> Path:
    """The file that an annotation calls `name`. An annotation may not point outside `folder`."""
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or ":" in name[:2] or "\0" in name:
        raise InputError(f"the image name {name!r:.80} leaves {folder}: give names relative to that folder")
    return folder / relative
