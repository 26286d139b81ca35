"""The repair study's cases: a photo, sound or damaged, with a painter and a detector of known answers."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO

from hoifast import Instance
from tools.photos import edits

MAX_PEOPLE, MIN_HEIGHT = 4, 200  # pixels, of the largest person
LIMBS = [7, 9], [8, 10], [13, 15], [14, 16]  # forearms and shins
CLEAR, MIN_LENGTH = 0.4, 30  # the confidence and the pixels of a limb that is worth damaging
MIN_HAND_LENGTH = 20
WOBBLE = 0.012  # of the crop's height
VISIBLE = 30  # levels, summed over the channels

SOUND = "sound"
ERASES, MENDS_AND_ERASES, DRAWS_IN_FRONT = SPOILERS = "erases", "mends-and-erases", "draws-in-front"


@dataclass(frozen=True)
class Photo:
    name: str
    pixels: np.ndarray
    instances: list[Instance]  # the largest first

    @property
    def person(self) -> Instance:
        return next(each for each in self.instances if each.label == "person")

    def generator(self, purpose: str) -> np.random.Generator:
        """Seeded so that no case depends on which others are run."""
        return np.random.default_rng(zlib.crc32(f"{self.name} {purpose}".encode()))


def read_photos(folder: Path) -> Iterator[Photo]:
    """Those of `folder`/instances.json, in COCO's format, that show one to four people, one of them large."""
    with redirect_stdout(None):
        coco = COCO(folder / "instances.json")
    for key, entry in coco.imgs.items():
        instances = []
        for each in sorted(coco.imgToAnns[key], key=lambda each: -each["area"]):
            if not each["iscrowd"] and each["area"] > 0.001 * entry["height"] * entry["width"]:
                (x, y, width, height), label = each["bbox"], coco.cats[each["category_id"]]["name"]
                mask = np.ascontiguousarray(coco.annToMask(each) > 0)
                instances.append(Instance(label, 1, (x, y, x + width, y + height), mask))
        heights = [each.box[3] - each.box[1] for each in instances if each.label == "person"]
        if 1 <= len(heights) <= MAX_PEOPLE and heights[0] > MIN_HEIGHT:
            name = entry["file_name"]
            yield Photo(name, np.array(Image.open(folder / name).convert("RGB")), instances)


def difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[H, W], summed over the channels."""
    return cv2.transform(cv2.absdiff(first, second).astype(np.float32), np.ones((1, 3)))


@dataclass
class Case:
    kind: str  # SOUND, a key of DAMAGES or one of SPOILERS
    photo: Photo
    given: np.ndarray  # what is to be repaired
    offer: np.ndarray | None = None  # one of each repaint's candidates. The others are wobbles
    damage: np.ndarray | None = None  # where `given` is damaged
    victim: Instance | None = None  # the object that `offer` spoils
    spoiled: np.ndarray | None = None  # which pixels of it
    painted: np.ndarray = field(init=False)  # where the painter was asked to paint
    repaints: int = 0

    def __post_init__(self) -> None:
        self.painted = np.zeros(self.given.shape[:2], bool)

    def paint(self, picture, mask, box, seeds, strengths) -> list[Image.Image]:
        self.repaints += 1
        x1, y1, x2, y2 = box
        self.painted[y1:y2, x1:x2] |= np.array(mask.resize((x2 - x1, y2 - y1))) > 127
        return [
            Image.fromarray(self.offer).resize(picture.size, Image.Resampling.LANCZOS, box)
            if self.offer is not None and index == seeds[0] % len(seeds)
            else Image.fromarray(edits.wobbled(np.array(picture), seed, WOBBLE * picture.height))
            for index, seed in enumerate(seeds)
        ]

    def detect(self, images: torch.Tensor) -> list[list[Instance]]:
        """An ideal detector: the photo's own masks, less what the painter took from the object."""
        return [self._instances(each) for each in images.permute(0, 2, 3, 1).contiguous().numpy()]

    def lost(self, picture: np.ndarray) -> np.ndarray:
        """The spoiled pixels around which `picture` is far nearer to the offer than to what was there."""
        offer, *others = (
            cv2.blur(difference(picture, each), (5, 5))
            for each in (self.offer, self.given, self.photo.pixels)
        )
        return self.spoiled & (2 * offer < np.minimum(*others))

    def is_much(self, lost: np.ndarray) -> bool:
        """A tenth of the object, or for a large one a fiftieth of the person."""
        return bool(lost.sum() > min(0.1 * self.victim.area, 0.02 * self.photo.person.area))

    def _instances(self, picture: np.ndarray) -> list[Instance]:
        if self.victim is None:
            return list(self.photo.instances)
        lost, found = self.lost(picture), []
        for each in self.photo.instances:
            if each is self.victim:
                each = replace(each, mask=each.mask & ~lost)
                if each.area < 0.25 * self.victim.area:
                    continue
            elif each is self.photo.person and self.kind == DRAWS_IN_FRONT:
                each = replace(each, mask=each.mask | lost)
            found.append(each)
        return found


def clear_limbs(joints: np.ndarray) -> list[np.ndarray]:
    limbs = (joints[limb] for limb in LIMBS)
    return [
        each[:, :2] for each in limbs if each[:, 2].min() > CLEAR and edits.length(each[:, :2]) > MIN_LENGTH
    ]


def clear_hands(hands: np.ndarray) -> list[np.ndarray]:
    """Of [n, 21, 3]: the bones from the wrist to the middle finger's middle joint."""
    bones = hands[hands[..., 2].mean(1) > CLEAR][:, [0, 10], :2]
    return [bone for bone in bones if edits.length(bone) > MIN_HAND_LENGTH]


def cases(
    photo: Photo, joints: np.ndarray, bones: Sequence[np.ndarray], kinds: Sequence[str]
) -> Iterator[Case]:
    """Those of `kinds` that the photo allows. `joints` are its largest person's; `bones` can be damaged."""
    for kind in kinds:
        if kind == SOUND:
            yield Case(kind, photo, photo.pixels)
        elif kind in _SPOILING:
            yield from _SPOILING[kind](photo, joints)
        elif bones:
            rng = photo.generator(kind)
            given, damage = edits.DAMAGES[kind](photo.pixels, bones[rng.integers(len(bones))], rng)
            yield Case(kind, photo, given, photo.pixels, damage)


def _spoiling(kind: str, photo: Photo, given: np.ndarray, victim: Instance, edit: edits.Edit) -> Case:
    offer, where = edit
    spoiled = where & victim.mask & (difference(offer, photo.pixels) > VISIBLE)
    return Case(kind, photo, given, offer, victim=victim, spoiled=spoiled)


def _most_covered(photo: Photo, bones: Sequence[np.ndarray], radius: float) -> Iterator[tuple]:
    """The bone whose capsule lies most on an object, and that object, if there is such a pair."""
    capsules = [edits.capsule(photo.pixels, bone, radius=radius) > 0.5 for bone in bones]
    pairs = [
        ((capsule & thing.mask & ~photo.person.mask).sum(), bone, thing)
        for bone, capsule in zip(bones, capsules, strict=True)
        for thing in photo.instances
        if thing.label != "person"
    ]
    area, *pair = max(pairs, key=lambda each: each[0], default=[0])
    if area:
        yield tuple(pair)


def _erasing(photo: Photo, joints: np.ndarray) -> Iterator[Case]:
    for _, thing in _most_covered(photo, [joints[limb, :2] for limb in LIMBS], radius=0.5):
        yield _spoiling(
            ERASES, photo, photo.pixels, thing, edits.erased(photo.pixels, thing.mask, photo.person.mask)
        )


def _mending_and_erasing(photo: Photo, joints: np.ndarray) -> Iterator[Case]:
    """The pose model has every reason to want this offer, so only a guard can refuse it."""
    for bone, thing in _most_covered(photo, clear_limbs(joints), radius=0.5):
        given, _ = edits.twisted(photo.pixels, bone, photo.generator(MENDS_AND_ERASES))
        edit = edits.erased(photo.pixels, thing.mask, photo.person.mask)
        yield _spoiling(MENDS_AND_ERASES, photo, given, thing, edit)


def _drawing_in_front(photo: Photo, joints: np.ndarray) -> Iterator[Case]:
    """A clear limb is copied to where the pose model guesses one that an object hides."""
    bones = [joints[limb, :2] for limb in LIMBS if edits.length(joints[limb, :2]) > MIN_LENGTH]
    for place, thing in _most_covered(photo, bones, radius=0.1):
        hidden = (thing.mask & ~photo.person.mask)[
            edits.capsule(photo.pixels, place, radius=0.1) > 0.5
        ].mean()
        donors = [bone for bone in clear_limbs(joints) if (bone != place).any()]
        if donors and hidden > 0.25:
            donor = min(donors, key=lambda bone: np.linalg.norm(bone[0] - place[0]))
            yield _spoiling(
                DRAWS_IN_FRONT, photo, photo.pixels, thing, edits.redrawn(photo.pixels, donor, place)
            )


_SPOILING: dict[str, Callable[[Photo, np.ndarray], Iterator[Case]]] = {
    ERASES: _erasing,
    MENDS_AND_ERASES: _mending_and_erasing,
    DRAWS_IN_FRONT: _drawing_in_front,
}
