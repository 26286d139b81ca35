"""The benchmark: `sampling` and `gecho` make the two papers' images, and `scoring` measures any."""

from collections.abc import Callable

OnCount = Callable[[str, int, int], None]  # takes a line to show, how much is done, and of how much


def count(progress: OnCount | None, stage: str, done: int, total: int) -> None:
    if progress is not None:
        progress(f"{stage}: {done:,} of {total:,}", done, total)
