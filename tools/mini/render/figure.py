"""The articulated figure, seen from the side. It faces +x, y is up, and it stands about 98 units tall."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tools.mini.render.shapes import Color, Part, Points, Shape, line, toward, turned

ARM, LEG, TORSO = 16.5, 21.0, 26.0  # ARM and LEG are the length of each of a limb's two bones
ANKLE_HEIGHT = 4.0

_LIMB_JOINTS = ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
JOINT_NAMES = (
    "nose",
    *(f"{side}_{joint}" for joint in ("eye", "ear", *_LIMB_JOINTS) for side in ("left", "right")),
)
# Facing +x shows the viewer the figure's right side.
JOINT_PARTS = (*[Part.HEAD] * 5, *[Part.FAR_ARM, Part.NEAR_ARM] * 3, *[Part.FAR_LEG, Part.NEAR_LEG] * 3)
MIRRORED_JOINTS = [0, *(k + 1 if k % 2 else k - 1 for k in range(1, 17))]

# Near sleeve, torso, far sleeve: the nearer a limb, the lighter it is.
_SHIRTS = (
    ((255, 124, 104), (222, 58, 62), (150, 32, 48)),
    ((84, 212, 184), (16, 156, 140), (8, 100, 100)),
    ((255, 208, 72), (244, 160, 24), (184, 104, 16)),
)
_NEAR_LEG, _FAR_LEG = (62, 112, 204), (32, 54, 122)
_SKINS = ((242, 178, 134), (184, 122, 84))
_DARK = (44, 36, 52)


@dataclass(frozen=True, eq=False)
class Figure:
    hip: Points
    neck: Points
    head: Points
    tilt: float  # of the head, in degrees
    limbs: dict[Part, Points]  # [3, 2] each: root, middle joint, end

    @property
    def joints(self) -> Points:
        """[17, 2], in COCO's order."""
        face = self._on_head([(9, -2), (7, 1), (5, 1), (-1, 0), (-3, 0)])
        arms = np.stack([self.limbs[Part.FAR_ARM], self.limbs[Part.NEAR_ARM]], axis=1)
        legs = np.stack([self.limbs[Part.FAR_LEG], self.limbs[Part.NEAR_LEG]], axis=1)
        return np.concatenate([face, arms.reshape(6, 2), legs.reshape(6, 2)])

    def _on_head(self, offsets: ArrayLike) -> Points:
        return self.head + turned(offsets, self.tilt)

    def shapes(self, rng: np.random.Generator) -> tuple[list[Shape], list[Shape]]:
        """Dresses the figure. Returns what lies behind its object and what lies in front."""
        near_sleeve, shirt, far_sleeve = _SHIRTS[rng.integers(len(_SHIRTS))]
        skin = _SKINS[rng.integers(len(_SKINS))]
        spine = (self.neck - self.hip) / TORSO
        behind = [*self._arm(Part.FAR_ARM, far_sleeve, skin), *self._leg(Part.FAR_LEG, _FAR_LEG)]
        in_front = [
            line([self.hip + 6 * spine, self.neck - 5 * spine], 18, shirt, Part.TORSO),
            line(self.hip, 14, _NEAR_LEG, Part.NEAR_LEG),
            *self._leg(Part.NEAR_LEG, _NEAR_LEG),
            line(self._on_head([(-1.5, 1.5)]), 22, _DARK, Part.HEAD),
            line(self._on_head([(2.5, -2)]), 17, skin, Part.HEAD),
            *self._arm(Part.NEAR_ARM, near_sleeve, skin),
        ]
        return behind, in_front

    def _arm(self, part: Part, sleeve: Color, skin: Color) -> list[Shape]:
        return [line(self.limbs[part], 7.5, sleeve, part), line(self.limbs[part][2], 8.5, skin, part)]

    def _leg(self, part: Part, trousers: Color) -> list[Shape]:
        _, knee, ankle = self.limbs[part]
        forward = turned((ankle - knee) / LEG, 90)
        return [line(self.limbs[part], 9, trousers, part), line([ankle, ankle + 6 * forward], 8, _DARK, part)]


def _reach(root: Points, target: ArrayLike, bone: float, bend: int) -> Points:
    """Two bones from `root` to `target`, or as near as they get. `bend` picks the middle joint's side."""
    offset = np.asarray(target) - root
    distance = float(np.hypot(*offset))
    along, half = offset / distance, min(distance / 2, bone)
    middle = root + half * along + np.sqrt(bone**2 - half**2) * turned(along, 90 * bend)
    return np.stack([root, middle, root + 2 * half * along])


def neck_of(hip: ArrayLike, lean: float) -> Points:
    return np.asarray(hip) + TORSO * toward(90 - lean)


def pose(hip: ArrayLike, lean: float, wrists: ArrayLike, ankles: ArrayLike) -> Figure:
    """Leans forward by `lean` degrees and reaches for `wrists` and `ankles`: [2, 2] each, near then far."""
    hip, wrists, ankles = np.asarray(hip, dtype=np.float64), np.asarray(wrists), np.asarray(ankles)
    neck = neck_of(hip, lean)
    shoulder = neck - 3 * toward(90 - lean)
    apart = np.array([1.5, 0])
    limbs = {
        Part.NEAR_ARM: _reach(shoulder - apart, wrists[0], ARM, bend=-1),
        Part.FAR_ARM: _reach(shoulder + apart, wrists[1], ARM, bend=-1),
        Part.NEAR_LEG: _reach(hip - apart, ankles[0], LEG, bend=1),
        Part.FAR_LEG: _reach(hip + apart, ankles[1], LEG, bend=1),
    }
    return Figure(hip, neck, neck + 13 * toward(86 - 0.7 * lean), -0.3 * lean, limbs)
