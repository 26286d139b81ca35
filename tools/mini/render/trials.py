"""Pictures to try a repair on: damaged ones with their sound twins, and sound ones that look doubtful."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count

import cv2
import numpy as np

from tools.mini.render.defects import spoil
from tools.mini.render.scene import Layout, develop, lay_out, render
from tools.mini.render.shapes import Image, Part


@dataclass(frozen=True, eq=False)
class Trial:
    seed: int
    image: Image
    twin: Image  # as it should be
    prompt: str

    @property
    def hurt(self) -> np.ndarray:
        """[H, W]: the pixels that visibly differ from the twin's."""
        return np.abs(self.image.astype(int) - self.twin).max(-1) > 24


def damaged(first_seed: int) -> Iterator[Trial]:
    """A badly damaged limb, in the ways that the pose model was trained on. Faces and objects are whole."""
    for seed in count(first_seed):
        spoilt, twin = spoil(seed), render(seed)
        limbs, face = spoilt.soundness[5:].min(), spoilt.soundness[:5].min()
        if 0 < limbs < 0.5 and face > 0.9 and spoilt.scene.object_mask.any():
            yield Trial(seed, spoilt.scene.image, twin.image, twin.interaction.captions[0])


def _around_a_joint(layout: Layout, rng: np.random.Generator, change: Callable[[Image], Image]) -> Image:
    scene = develop(layout)
    in_view = [index for index in (7, 8, 9, 10, 13, 14, 15, 16) if scene.joints[index, 2] == 2]
    x, y = np.clip(scene.joints[rng.choice(in_view), :2].astype(int) - 12, 0, len(scene.image) - 24)
    image = scene.image.copy()
    image[y : y + 24, x : x + 24] = change(image[y : y + 24, x : x + 24])
    return image


def _mosaic(layout: Layout, rng: np.random.Generator) -> Image:
    def coarse(square: Image) -> Image:
        return cv2.resize(square, (3, 3), interpolation=cv2.INTER_AREA).repeat(8, 0).repeat(8, 1)

    return _around_a_joint(layout, rng, coarse)


def _turned(layout: Layout, rng: np.random.Generator) -> Image:
    return _around_a_joint(layout, rng, lambda square: np.rot90(square, rng.choice([1, 3])))


def _swollen(layout: Layout, rng: np.random.Generator) -> Image:
    limb = rng.choice([Part.NEAR_ARM, Part.NEAR_LEG])
    shapes = [replace(each, width=2 * each.width) if each.part == limb else each for each in layout.shapes]
    return develop(replace(layout, shapes=shapes)).image


def _behind_the_object(layout: Layout, _: np.random.Generator) -> Image:
    shapes = sorted(layout.shapes, key=lambda shape: shape.part == Part.OBJECT)
    return develop(replace(layout, shapes=shapes)).image


def _half_figure(layout: Layout, rng: np.random.Generator) -> Image:
    """Cut between the waist and the knees, or down the side."""
    image, (x, y) = develop(layout).image, layout.joints[11:15].mean(0) + rng.uniform(-12, 4, 2)
    return np.ascontiguousarray(image[: int(y)] if rng.random() < 0.7 else image[:, int(x) - 10 :])


def _floating_arm(layout: Layout, rng: np.random.Generator) -> Image:
    """A copy of the near arm, in the freest of some places."""
    arm, places = (
        [each for each in layout.shapes if each.part == Part.NEAR_ARM],
        rng.uniform(20, 108, (12, 2)),
    )
    taken = np.concatenate([each.points for each in layout.shapes if each.part != Part.BACKGROUND])
    place = max(places, key=lambda each: np.linalg.norm(taken - each, axis=1).min())
    moved = [replace(each, points=each.points - arm[0].points.mean(0) + place) for each in arm]
    return develop(replace(layout, shapes=[*layout.shapes, *moved])).image


def _blot(layout: Layout, rng: np.random.Generator) -> Image:
    """A disc of any colour, on the figure."""
    centre = layout.joints[rng.integers(5, 17)].astype(int).tolist()
    return cv2.circle(develop(layout).image.copy(), centre, 5, rng.integers(256, size=3).tolist(), -1)


Change = Callable[[Layout, np.random.Generator], Image]
UNSEEN_DAMAGE: dict[str, Change] = {"mosaic": _mosaic, "turned square": _turned, "swollen limb": _swollen}
MARKED_DAMAGE: dict[str, Change] = {"floating arm": _floating_arm, "blot": _blot}
SOUND: dict[str, Change] = {
    "whole figure": lambda layout, _: develop(layout).image,
    "half-figure": _half_figure,
    "behind the object": _behind_the_object,
}


def changed(change: Change, seed: int) -> Trial:
    layout = lay_out(rng := np.random.default_rng(seed))
    return Trial(seed, change(layout, rng), develop(layout).image, layout.interaction.captions[0])
