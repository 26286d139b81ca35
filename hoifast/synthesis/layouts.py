"""Where the new person and object go, when they do not simply take the old ones' boxes."""

from hoifast.boxes import Box, union
from hoifast.synthesis.draws import random_bits

Layout = tuple[Box, Box]  # the person's box and the object's
SCALE, SHIFT = 0.1, 0.1  # how far a varied layout may grow or shrink, and move, as shares of its size


def transferred(layout: Layout, place: Box, size: tuple[int, int], seed: int | None) -> Layout:
    """`layout`, made as large as `place` and standing on its base, inside an image of `size`.

    A `seed` varies it: it is mirrored half of the time, scaled, and shifted sideways.
    """
    flip, grow, move = (0.0 if seed is None else random_bits(seed, k) / 2**63 - 1 for k in range(3))
    x1, y1, x2, y2 = union(*layout)
    scale = max(place[2] - place[0], place[3] - place[1]) / max(x2 - x1, y2 - y1) * (1 + SCALE * grow)
    scale = min(scale, size[0] / (x2 - x1), size[1] / (y2 - y1))
    width, height = scale * (x2 - x1), scale * (y2 - y1)
    left = min(max((place[0] + place[2] - width) / 2 + SHIFT * move * width, 0), size[0] - width)
    top = min(max(place[3] - height, 0), size[1] - height)

    def moved(box: Box) -> Box:
        start, end = (x2 - box[2], x2 - box[0]) if flip < 0 else (box[0] - x1, box[2] - x1)
        upper, lower = box[1] - y1, box[3] - y1
        return left + scale * start, top + scale * upper, left + scale * end, top + scale * lower

    return moved(layout[0]), moved(layout[1])
