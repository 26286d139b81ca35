"""Paths and JSON files as users give them, and files that appear whole."""

import errno
import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from hoifast.errors import HoifastError, InputError
from hoifast_engines.storage import atomic_write


def absolute(path: str | Path) -> Path:
    """Links are kept: in the hub's cache they lead to files without a name or neighbours."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises on an unknown user)


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path's raises on a name that is too long)


def load_json(path: str | Path) -> Any:
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
        is_trailing = before.endswith(",") and after.startswith(("]", "}"))
        cause = "a comma before the closing bracket" if is_trailing else error.msg.lower()
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path} is not valid JSON ({place}: {cause}): correct it") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}): save it again, as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path} is JSON that is nested too deeply to read: give another file") from None


def write_file(path: Path, content: bytes, *, replace: bool = True) -> None:
    """With `replace=False`, a `path` that is taken raises `FileExistsError`."""
    try:
        with atomic_write(path, replace=replace) as scratch:
            scratch.write_bytes(content)
    except OSError as error:
        if isinstance(error, FileExistsError) and os.path.lexists(path):
            raise
        raise HoifastError(f"{path} cannot be written: {with_remedy(error, error.strerror)}") from None


def with_remedy(error: OSError, text: str | None) -> str:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return f"{text}: free some space, and run the command again" if is_full else str(text)


def inside(folder: Path, name: str) -> Path:
    """The file that an annotation calls `name`. An annotation may not point outside `folder`."""
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or ":" in name[:2] or "\0" in name:
        raise InputError(f"the image name {name!r:.80} leaves {folder}: give names relative to that folder")
    return folder / relative
