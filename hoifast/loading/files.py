"""Reads what a checkpoint's files say about themselves, without loading a weight."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hoifast.errors import InputError
from hoifast_engines.digests import digest_of, file_digest

PICKLE_SUFFIXES = (".ckpt", ".bin", ".pt", ".pth", ".pkl")
PICKLE_REMEDY = "which can run code when it is read; use a .safetensors version"
_LFS_POINTER = b"version https://git-lfs"


class Incomplete(InputError):
    """A file is missing or damaged, which a download can mend."""


@dataclass(frozen=True)
class Header:
    shapes: dict[str, list[int]]
    metadata: dict[str, str]

    def mentions(self, *fragments: str) -> bool:
        return any(fragment in key for key in self.shapes for fragment in fragments)

    @property
    def is_lora(self) -> bool:
        differences = any(key.endswith((".diff", ".diff_b")) for key in self.shapes)
        return differences or self.mentions("lora_", "lora.", "lycoris_", ".hada_", ".lokr_")


def read_header(path: Path) -> Header:
    """The tensor shapes and metadata of a safetensors file, whose length is checked against them."""
    start = _read(path, len(_LFS_POINTER))
    try:
        with safe_open(path, "numpy") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
            return Header(shapes, file.metadata() or {})
    except SafetensorError:
        if not start or start[8:9] == b"{":  # 8 bytes of length, then the JSON header
            raise Incomplete(f"{path} is cut off or damaged; download or copy it again") from None
        if path.suffix.lower() in PICKLE_SUFFIXES or start.startswith((b"PK\x03\x04", b"\x80")):
            raise InputError(f"{path} is a pickle, {PICKLE_REMEDY}") from None
        raise Incomplete(f"{path} is not a safetensors file; give the path of one") from None


def read_json(path: Path) -> dict[str, Any]:
    content = _read(path)
    try:
        return {**json.loads(content)}
    except (ValueError, TypeError):
        raise Incomplete(f"{path} is not a valid JSON config; download or copy it again") from None


def read_yaml(path: Path) -> Any:
    import yaml  # few checkpoints have one

    try:
        return yaml.safe_load(_read(path))
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path} is not a valid YAML config; correct or remove it") from None


def fingerprint(*files: Path) -> str:
    """Of their content in this order. Resumed runs know their weights by it, so it must never change."""
    return digest_of([file_digest(file) for file in files])


def check_whole(path: Path) -> None:
    """Refuses a file of a diffusers folder that is cut off or is not what its name says."""
    {".safetensors": read_header, ".json": read_json}.get(path.suffix, _read)(path)


def _read(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(size)
    except OSError as error:
        raise Incomplete(f"cannot read {path}: {error.strerror}; check the path") from None
    if content.startswith(_LFS_POINTER):
        raise Incomplete(f"{path} is a git-lfs pointer, not the file; run `git lfs pull` in its repository")
    return content
