"""A bundle: a folder whose `bundle.json` names a model's checkpoints and the small models that go with it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from hoifast.errors import InputError, check_version
from hoifast.files import absolute, exists, load_json

MANIFEST, VERSION = "bundle.json", 1
MINI = Path(__file__).absolute().parents[1] / "mini"
BUILT_IN = {MINI.name: MINI}  # by the name that loads each


class Bundle(BaseModel):
    """A field is named after the option that it gives a default. None leaves the usual default."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: int = VERSION
    generate: Path | None = None
    inpaint: Path | None = None
    adapter: Path | None = None
    detector: Path | None = None
    pose_model: Path | None = None
    scorer: Path | None = None
    categories: tuple[str, ...] = ()  # the interactions that it can draw, if not all
    caveat: str | None = None  # what a report on its images must say

    @field_validator("generate", "inpaint", "adapter", "detector", "pose_model", "scorer")
    @classmethod
    def _in_its_folder(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        return path and absolute(info.context or "") / path


def bundle_of(model: Any) -> Bundle:
    """Of a built-in name or a folder. Any other model has an empty one."""
    if not model or not isinstance(model, str | Path):
        return Bundle()
    folder = BUILT_IN.get(model, absolute(model))  # type: ignore[arg-type]
    if not exists(file := folder / MANIFEST):
        return Bundle()
    try:
        bundle = Bundle.model_validate(load_json(file), context=folder)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{file} cannot be used: {problem['msg']} {list(problem['loc'])}") from None
    check_version(bundle.version, VERSION, str(file))
    return bundle
