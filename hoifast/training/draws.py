"""Which example comes when, and how it is cropped and masked.

Every random choice is a function of the seed and of a position in one endless sequence. So a run needs
no random state to resume, and sees the same batches however processes and workers share them.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from hoifast.errors import InputError
from hoifast.files import inside
from hoifast.imaging.reading import read_image
from hoifast.training.examples import Example, Examples

GROWTH = (1.1, 1.5)
Key = tuple[int, int]  # an example's index, and which pass over the examples it is
Boxes = NDArray[np.float64]  # [K, 4]


class Stream(IntEnum):
    ORDER, VIEW, NOISE = range(3)


def randomness(seed: int, stream: Stream, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *place)))


@lru_cache(2)
def _order(seed: int, count: int, epoch: int) -> NDArray[np.int64]:
    return randomness(seed, Stream.ORDER, epoch).permutation(count)


def keys_at(positions: range, seed: int, count: int) -> list[Key]:
    places = (divmod(position, count) for position in positions)
    return [(int(_order(seed, count, epoch)[k]), epoch) for epoch, k in places]


def shares(steps: range, batch: int, passes: int, process: int, processes: int) -> Iterator[range]:
    """The positions of each of one process's forward passes."""
    size = batch // (passes * processes)
    for step in steps:
        for part in range(process, passes * processes, processes):
            yield range(step * batch + part * size, step * batch + (part + 1) * size)


class Views(NamedTuple):
    pixels: Tensor  # uint8 [N, S, S, 3]
    boxes: Tensor  # [N, 3, 4]: the condition, then the mask's two, in whole pixels
    captions: Sequence[str]
    objects: Sequence[str]
    seeds: Sequence[int]  # for the VAE's posterior
    faults: dict[str, str]  # the cause, by each unusable image that another replaced


class Viewer(Dataset[Views | InputError]):
    """Maps a list of keys to a batch. A worker cannot raise a one-line error, so it returns one."""

    def __init__(self, examples: Examples, size: int, seed: int) -> None:
        self.examples, self.size, self.seed = examples, size, seed

    def __getitem__(self, keys: list[Key]) -> Views | InputError:
        faults: dict[str, str] = {}
        try:
            pixels, boxes, captions, objects, seeds = zip(*(self._view(k, faults) for k in keys), strict=True)
        except InputError as error:
            return error
        tensors = torch.from_numpy(np.stack(pixels)), torch.from_numpy(np.stack(boxes)).long()
        return Views(*tensors, captions, objects, seeds, faults)

    def _view(self, key: Key, faults: dict[str, str]) -> tuple[NDArray[np.uint8], Boxes, str, str, int]:
        rng, items = randomness(self.seed, Stream.VIEW, *key), self.examples.items
        example = items[key[0]]
        for _ in range(100):
            try:
                path = inside(self.examples.folder, example.image)
                image = read_image(path, may_turn=example.size is not None)
                pixels, boxes = frame(image, example, self.size, rng)
            except InputError as error:
                fault = faults[example.image] = str(error)
                example = items[rng.integers(len(items))]
            else:
                caption = example.captions[rng.integers(len(example.captions))]
                return pixels, boxes, caption, example.object, int(rng.integers(2**63))
        raise InputError(f"almost none of the images can be used: {fault}")


def frame(
    image: Image.Image, example: Example, size: int, rng: np.random.Generator
) -> tuple[NDArray[np.uint8], Boxes]:
    """A square of the image at `size`, with the condition and the grown holes in its pixels."""
    boxes = _in_pixels(example, image.size).reshape(3, 2, 2)  # [box, corner, axis]
    centres = boxes[1:].mean(axis=1, keepdims=True)
    boxes[1:] = centres + rng.uniform(*GROWTH) * (boxes[1:] - centres)

    # The largest square, at a random place that shows the condition and as much of the mask as fits.
    side = min(image.size)
    shown = boxes.clip(0, image.size)
    corner = rng.uniform(*_showing(shown[1:, 0].min(axis=0), shown[1:, 1].max(axis=0), side, image.size))
    corner = np.clip(corner, *_showing(shown[0, 0], shown[0, 1], side, image.size)).round()
    square = image.crop((*corner, *(corner + side))).resize((size, size), Image.Resampling.BICUBIC)
    return np.asarray(square), ((boxes - corner) * size / side).round().clip(0, size).reshape(3, 4)


def _showing(start: Boxes, end: Boxes, side: int, extent: tuple[int, int]) -> Boxes:
    """The least and greatest corner at which a square holds start…end, or lies within it."""
    return np.sort([start, end - side], axis=0).clip(0, np.subtract(extent, side))


def _in_pixels(example: Example, size: tuple[int, int]) -> Boxes:
    """A data set may have been scaled since it was annotated, but not turned or cut."""
    annotated = example.size or size
    if min(annotated) < 1 or abs(size[0] * annotated[1] / (size[1] * annotated[0]) - 1) > 0.02:
        shapes = "{}×{} upright, but annotated as {}×{}".format(*size, *annotated)
        raise InputError(f"{example.image} is {shapes}: use the image that was annotated")
    boxes = np.array([example.condition, *example.holes]) * np.tile(np.divide(size, annotated), 2)
    if (boxes[0, :2] >= size).any() or (boxes[0, 2:] <= 0).any():
        raise InputError(f"{example.image} has an object outside it: use the image that was annotated")
    return boxes


def filled(boxes: Tensor, size: int) -> Tensor:
    """Boxes [N, K, 4] as masks [N, 1, size, size], true in any of the K."""
    at = torch.arange(size, device=boxes.device)
    x1, y1, x2, y2 = boxes[..., None].unbind(2)
    columns, rows = (at >= x1) & (at < x2), (at >= y1) & (at < y2)
    return (rows[..., :, None] & columns[..., None, :]).any(dim=1, keepdim=True)
