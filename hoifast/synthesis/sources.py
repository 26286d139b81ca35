"""The folder of real photos that a run repaints."""

from contextlib import suppress
from pathlib import Path

from hoifast.data.checks import BAD_IMAGES_REMEDY, Unusable
from hoifast.data.hico import Labelled
from hoifast.errors import HoifastError, InputError, Option
from hoifast.files import exists, inside


class SourcePhotos:
    def __init__(self, folder: Path, names: list[str], max_bad: float) -> None:
        """`max_bad` is the share of them that may be missing or unusable."""
        if not 0 <= max_bad <= 1:
            raise InputError(Option("max_bad"), f" should be from 0 to 1, not {max_bad}")
        self.folder, self.names, self.max_bad = folder, names, max_bad
        self.missing = {name for name in names if not exists(inside(folder, name))}

    def check(self, skipped: dict[str, str]) -> None:
        """Refuses to go on if too many are missing or were `skipped`, as when the folder is half copied."""
        bad = self.missing | skipped.keys()
        if len(bad) > self.max_bad * len(self.names) or len(self.missing) == len(self.names):
            first = min(bad)
            cause = f"{len(bad):,} of the {len(self.names):,} photos in {self.folder} are missing or unusable"
            example = f"{first} ({skipped.get(first, 'it is missing')})"
            raise InputError(f"{cause}, such as {example}: ", BAD_IMAGES_REMEDY, field="images")

    def read(self, name: str) -> bytes | str:
        """The file, or why there is none."""
        path = inside(self.folder, name)
        try:
            return path.read_bytes()
        except OSError as error:
            if name in self.missing or isinstance(error, IsADirectoryError):
                return f"it cannot be read ({error.strerror})"
            fault = f"cannot be read ({error.strerror})" if exists(path) else "has vanished during the run"
            raise HoifastError(
                f"{path} {fault}: check its disk and permissions, then run the command again"
            ) from None

    def is_usable(self, labels: Labelled) -> bool:
        with suppress(Unusable):
            return isinstance(photo := self.read(labels.name), bytes) and bool(labels.read_photo(photo))
        return False
