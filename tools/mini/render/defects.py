"""Scenes spoilt in the ways that a diffusion model spoils them, to teach perception what to doubt."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tools.mini.render.scene import Layout, Scene, develop, lay_out
from tools.mini.render.shapes import Image, Part, Points, Shape, bounds, line, turned

_LIMBS = (Part.NEAR_ARM, Part.FAR_ARM, Part.NEAR_LEG, Part.FAR_LEG)


@dataclass(frozen=True, eq=False)
class Spoilt:
    scene: Scene  # the mask of a wrecked object or figure is empty
    soundness: NDArray[np.float64]  # [17]: 1 for an untouched joint, down to 0


def _faded(shapes: list[Shape], severity: float, _: Generator) -> list[Shape]:
    return [replace(shape, opacity=max(0.0, 1 - 1.2 * severity)) for shape in shapes]


def _withered(shapes: list[Shape], severity: float, _: Generator) -> list[Shape]:
    return [replace(shape, width=shape.width * (1 - 0.9 * severity)) for shape in shapes]


def _doubled(shapes: list[Shape], severity: float, rng: Generator) -> list[Shape]:
    root, angle = shapes[0].points[0], rng.choice([-1, 1]) * rng.uniform(22, 55)
    opacity = min(1.0, 0.2 + 1.3 * severity)
    ghost = [replace(s, points=root + turned(s.points - root, angle), opacity=opacity) for s in shapes]
    return ghost + shapes


def _broken(shapes: list[Shape], severity: float, rng: Generator) -> list[Shape]:
    """Each bone, and the hand or foot, drifts off on its own."""
    bones = [
        replace(shape, points=shape.points[k : k + 2])
        for shape in shapes
        for k in range(max(1, len(shape.points) - 1))
    ]
    return [replace(b, points=b.points + rng.normal(0, 6 * severity, b.points.shape)) for b in bones]


def _smeared(image: Image, centre: Points, severity: float, rng: Generator) -> tuple[Image, NDArray]:
    """Ripples and blurs a patch. Returns the image and the damage done at each pixel, [H, W]."""
    grid = np.stack(np.indices(image.shape[:2], dtype=np.float32)[::-1], axis=-1)
    patch = np.exp(-((np.square(grid - centre).sum(axis=-1) / rng.uniform(11, 20) ** 2) ** 2))[..., None]
    ripple = cv2.resize(rng.normal(size=(14, 14, 2)), image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    source = (grid + rng.uniform(2, 6) * severity * patch * ripple).astype(np.float32)
    image = cv2.remap(image, source, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(2, 5) * severity)
    return np.rint(image + patch * (blurred - image.astype(float))).astype(np.uint8), severity * patch[..., 0]


def _wreck(shapes: list[Shape], rng: Generator) -> list[Shape]:
    """Blobs of the colours of `shapes`, about where they were, that no longer make anything."""
    low, high = bounds(shapes)
    spread = np.maximum(high - low, 36) / 2
    blobs = []
    for k in rng.integers(len(shapes), size=rng.integers(1, 7)):
        start = (low + high) / 2 + spread * rng.uniform(-0.8, 0.8, 2)
        points = start + rng.normal(0, 7, (3, 2)).cumsum(axis=0)
        blobs.append(line(points, rng.uniform(5, 18), shapes[k].color, Part.BACKGROUND))
    return blobs


def _swap(layout: Layout, part: Part, shapes: list[Shape]) -> Layout:
    """`layout` with `shapes` painted in place of `part`, whose shapes are consecutive."""
    own = [k for k, shape in enumerate(layout.shapes) if shape.part == part]
    return replace(layout, shapes=[*layout.shapes[: own[0]], *shapes, *layout.shapes[own[-1] + 1 :]])


def spoil(seed: int) -> Spoilt:
    """`render(seed)` with random defects, or with none in about a quarter of the seeds."""
    rng = np.random.default_rng(seed)
    layout = lay_out(rng)
    whole, soundness = develop(layout), np.ones(17)
    if rng.random() < 0.2:
        return Spoilt(whole, soundness)

    def shapes_of(part: Part) -> list[Shape]:
        return [shape for shape in layout.shapes if shape.part == part]

    for limb in _LIMBS:
        own = layout.joint_parts == limb
        if rng.random() < 0.25 and (whole.joints[own, 2] == 2).any():  # a hidden limb shows no defect
            defect, severity = (_faded, _withered, _doubled, _broken)[rng.integers(4)], rng.uniform(0.25, 1)
            layout = _swap(layout, limb, defect(shapes_of(limb), severity, rng))
            soundness[own] = 1 - severity * np.array([0.2, 0.8, 0.9])  # the root is held by the torso
    if rng.random() < 0.25:
        layout = _swap(layout, Part.OBJECT, _wreck(shapes_of(Part.OBJECT), rng))
    if rng.random() < 0.05:
        figure = [shape for shape in layout.shapes if shape.part > Part.OBJECT]
        layout = replace(layout, shapes=[*_wreck(figure, rng), *shapes_of(Part.OBJECT), *_wreck(figure, rng)])
        soundness[:] = 0

    scene = develop(layout)
    image, (x, y) = scene.image, np.rint(layout.joints).astype(int).T
    for _ in range(rng.poisson(0.6)):
        centre = layout.joints[rng.integers(4, 17)] + rng.normal(0, 3, 2)
        image, damage = _smeared(image, centre, rng.uniform(0.25, 1), rng)
        soundness *= 1 - 0.8 * damage[y, x]
    return Spoilt(replace(scene, image=image), soundness)
