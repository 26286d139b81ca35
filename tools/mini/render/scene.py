"""Frames a staged interaction against a landscape, and renders it with its labels."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tools.mini.render.figure import JOINT_PARTS, MIRRORED_JOINTS
from tools.mini.render.interactions import INTERACTIONS, Interaction
from tools.mini.render.shapes import Image, Part, Points, Shape, bounds, paint

SIZE = 128

# Sky overhead, sky at the horizon, hills, ground.
_LANDSCAPES = np.array(
    [
        [(168, 212, 244), (230, 243, 250), (190, 222, 200), (170, 208, 150)],
        [(250, 208, 190), (255, 240, 212), (234, 206, 190), (226, 200, 156)],
        [(200, 198, 240), (244, 230, 242), (196, 206, 228), (172, 204, 196)],
    ],
    dtype=np.float32,
)


@dataclass(frozen=True, eq=False)
class Layout:
    """A scene before it is painted, in pixels."""

    interaction: Interaction
    background: Image
    shapes: list[Shape]
    joints: Points  # [17, 2]
    joint_parts: NDArray[np.integer]  # [17]: the Part that carries each joint


@dataclass(frozen=True, eq=False)
class Scene:
    interaction: Interaction
    image: Image
    person_mask: NDArray[np.bool_]  # [H, W], the pixels in view
    object_mask: NDArray[np.bool_]
    joints: Points  # [17, 3]: x, y, and COCO's flag (2 in view, 1 hidden)


def box_of(mask: NDArray[np.bool_]) -> tuple[int, int, int, int]:
    """x1, y1, x2, y2, the far edges exclusive."""
    columns, rows = np.flatnonzero(mask.any(axis=0)), np.flatnonzero(mask.any(axis=1))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def _landscape(rng: np.random.Generator, size: int) -> Image:
    top, low, hills, ground = _LANDSCAPES[rng.integers(len(_LANDSCAPES))]
    x = (np.arange(size, dtype=np.float32) + 0.5) / size
    y = x[:, None, None]
    ridge = 0.62 + 0.05 * np.sin(2 * np.pi * (0.9 * x[:, None] + rng.random()))
    image = top + (low - top) * np.minimum(y / 0.6, 1)
    for edge, color in ((ridge, hills), (0.8, ground)):
        image = image + (color - image) * np.clip((y - edge) / 0.03 + 0.5, 0, 1)
    return np.rint(image).astype(np.uint8)


def lay_out(rng: np.random.Generator, interaction: Interaction | None = None, size: int = SIZE) -> Layout:
    interaction = interaction or INTERACTIONS[rng.integers(len(INTERACTIONS))]
    figure, thing = interaction.stage(rng)
    behind, in_front = figure.shapes(rng)
    shapes = [*behind, *thing, *in_front]

    # Fill most of the frame, stand on the ground, and face either way.
    low, high = bounds(shapes)
    scale = size * rng.uniform(0.83, 0.89) / max(high[0] - low[0], high[1])
    mirrored = rng.random() < 0.5
    axes = scale * np.array([-1 if mirrored else 1, -1])
    origin = size * np.array([rng.uniform(0.47, 0.53), rng.uniform(0.93, 0.95)])
    origin[0] -= axes[0] * (low[0] + high[0]) / 2
    order = MIRRORED_JOINTS if mirrored else slice(None)  # a mirror swaps left and right
    return Layout(
        interaction,
        _landscape(rng, size),
        [replace(shape, points=origin + axes * shape.points, width=scale * shape.width) for shape in shapes],
        (origin + axes * figure.joints)[order],
        np.array(JOINT_PARTS)[order],
    )


def develop(layout: Layout) -> Scene:
    image, parts = paint(layout.background, layout.shapes)
    x, y = np.rint(layout.joints).astype(int).T
    in_view = parts[y, x] == layout.joint_parts
    joints = np.column_stack([layout.joints, 1 + in_view])
    return Scene(layout.interaction, image, parts > Part.OBJECT, parts == Part.OBJECT, joints)


def render(seed: int, interaction: Interaction | None = None, size: int = SIZE) -> Scene:
    """The scene of `seed`, of a random interaction unless one is given."""
    return develop(lay_out(np.random.default_rng(seed), interaction, size))
