"""The folder of real photos that a run repaints."""

from pathlib import Path

from PIL import Image

from hoifast.boxes import area, overlap
from hoifast.data.hico import Labelled
from hoifast.errors import HoifastError, InputError, Option
from hoifast.files import exists, inside
from hoifast.imaging.reading import read_image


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
            raise InputError(
                f"{len(bad):,} of the {len(self.names):,} photos in {self.folder} are missing or unusable, "
                f"such as {first} ({skipped.get(first, 'it is missing')}): correct ",
                Option("images"),
                ", or raise ",
                Option("max_bad"),
                " to go on without them",
                field="images",
            )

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
        try:
            decode(self.read(labels.name), labels)
        except InputError:
            return False
        return True


def decode(photo: bytes | str, labels: Labelled) -> Image.Image:
    """A picture that was scaled or turned since it was labelled would give wrong labels, and is refused."""
    if isinstance(photo, str):
        raise InputError(photo)
    picture = read_image(photo, may_turn=labels.size is not None)
    size = "{}×{}".format(*picture.size)
    if labels.size not in (None, picture.size):
        raise InputError("it is {}, but was labelled at {}×{}".format(size, *labels.size or ()))
    for box in (box for pair in labels.pairs for box in (pair.person, pair.object)):
        if overlap(box, (0, 0, *picture.size)) < area(box) / 2:
            raise InputError(f"it is {size}, and one of its boxes lies mostly outside that")
    return picture
