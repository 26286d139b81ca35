"""Lists of seeds by category, as SA-HOI's authors publish theirs: {"25": ["3794", "1803"], ...}."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from hoifast.errors import InputError
from hoifast.evaluation.interactions import Interaction, by_id, by_name
from hoifast.files import load_json

_LISTS = TypeAdapter(dict[str, list[Annotated[int, Field(ge=0, lt=2**62)]]])


def read_seeds(files: Iterable[str | Path]) -> dict[Interaction, list[int]]:
    """A key is a HICO-DET interaction id, from 1, or a category's name. A repeated seed counts once."""
    seeds: dict[Interaction, list[int]] = {}
    for file in files:
        try:
            lists = _LISTS.validate_python(load_json(file))
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"])) or "the top level"
            raise InputError(
                f'{file} is malformed at {place}: give seeds by category, as in {{"140": [7, 42]}}',
                field="seeds",
            ) from None
        if not any(lists.values()):
            raise InputError(f"{file} holds no seeds: give another file", field="seeds")
        for key, listed in lists.items():
            try:
                category = by_id(key) if key.isdecimal() else by_name(key)
            except InputError as error:
                raise InputError(f"{file}: ", error.message, field="seeds") from None
            seeds[category] = list(dict.fromkeys([*seeds.get(category, ()), *listed]))
    return seeds
