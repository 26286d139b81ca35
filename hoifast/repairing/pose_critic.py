"""The default critic. A pose model cannot say which limb is broken, but can compare two versions of one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from hoifast.boxes import overlap, union
from hoifast.perception.findings import (
    FACE,
    HANDS,
    LIMBS,
    bone_length,
    in_frame,
    is_clear,
    part_rows,
    same_person,
    why_unjudged,
)
from hoifast.perception.instances import Detector, Instance
from hoifast.perception.parts import BODY_JOINTS, arms_in_view, hand_boxes
from hoifast.perception.perceiver import Perceiver
from hoifast.perception.scene import Scene
from hoifast.perception.views import CONFIRMING_VIEWS, VIEWS, PoseFunction, View, joints_in_views
from hoifast.presets import PartName
from hoifast.repairing.guards import is_recoloured, what_is_cut_into, what_is_lost
from hoifast.repairing.interfaces import CannotJudge, Verdict
from hoifast.repairing.limbs import Capsule, draw, face_of, limb_capsules
from hoifast.repairing.records import Region
from hoifast.request import Request

LIMB_NAMES = "left arm", "right arm", "left leg", "right leg"
HAND_NAMES = "left hand", "right hand"
LIMB_JOINTS = 12  # they follow the face's
MIN_CONFIDENCE = 0.15  # a limb is out of view if no view gives its middle or its end this much
CLEAR_GAIN = 0.04  # in one joint's confidence, on average over the views, after its price
RESTORED_GAIN = 0.4  # from this gain on, a limb was missing and not hidden, so it may cover something
CHANGE_PRICE = 0.0005  # of confidence, for each 8-bit level over a square of one limb length
SCATTER_PRICE = 0.5  # of confidence, for each limb length by which a joint's place varies between views
USUAL_SPREAD = 0.1  # of a confidence between views, for a detector that brings joints and so has only one
DISAGREEMENT = 0.15  # from which on `only_doubted` tries a person
MIN_MARKED_CHANGE = 0.6  # as a share of the most that any candidate changes a marked region
KEPT_SCENES = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class BodyPart(Region):
    """A limb, a face or a hand."""

    person: Instance
    hand: int | None  # 0 for the left, 1 for the right
    joints: Sequence[int]  # those that must gain
    picture: Image.Image
    views: NDArray[np.float64]  # [views, joints, 3], in `picture`

    @property
    def disagreement(self) -> float:
        """What mirroring does to a joint at most: its move in limb lengths, plus its change in confidence."""
        x, y, confidence = (self.views[1] - self.views[0])[self.joints, :].T
        return (np.hypot(x, y) / bone_length(self.person) + np.abs(confidence)).max()


class PoseCritic:
    """Tries every limb in view, and accepts only a clear gain in confidence over several views.

    The models are as in `Pipeline.load`, and load at their first use. A pose model may also be a function
    from RGB arrays and their boxes [N, 4] to joints [N, K, 3]. `only_doubted` leaves out the people on whom
    the views agree.
    """

    def __init__(
        self,
        detector: Detector | str | Path | None = None,
        pose_model: PoseFunction | str | Path | None = None,
        hand_model: PoseFunction | str | Path | None = None,
        *,
        parts: Sequence[PartName] = ("body",),
        faces: bool = False,
        min_confidence: float | None = None,
        prompt: str = "",
        device: str | torch.device = "cpu",
        only_doubted: bool = False,
    ) -> None:
        self.perceiver, self.only_doubted = Perceiver(device, detector, pose_model, hand_model), only_doubted
        self.request = Request(prompt, guidance={"parts": parts}, faces=faces, min_confidence=min_confidence)
        self._scenes: dict[int, Scene] = {}

    @classmethod
    def sharing(cls, perceiver: Perceiver, request: Request, only_doubted: bool) -> Self:
        """With models that are already loaded, and a request's settings."""
        critic = cls(only_doubted=only_doubted)
        critic.perceiver, critic.request = perceiver, request
        return critic

    def scene(self, picture: Image.Image, known: Scene | None = None) -> Scene:
        """What is in `picture`. The last few are kept, so that no picture is detected twice."""
        key, request = hash((picture.size, picture.tobytes())), self.request
        if (scene := known or self._scenes.get(key)) is None:
            pixels = torch.from_numpy(np.array(picture)).to(self.perceiver.device).permute(2, 0, 1)
            (scene,) = self.perceiver.detect_scenes(pixels[None], [request.prompt], [request.guidance])
        others = [each for each in self._scenes.items() if each[0] != key]
        self._scenes = dict([*others[1 - KEPT_SCENES :], (key, scene)])
        return scene

    def regions(self, picture: Image.Image) -> list[Region]:
        scene = self.scene(picture)
        reasons = [why_unjudged(person, scene) for person in scene.people]
        people = [each for each, reason in zip(scene.people, reasons, strict=True) if reason is None]
        people.sort(key=lambda each: -each.area)
        found = [list(self._parts_of(person, picture, scene)) for person in people]
        if not any(found):
            reason = "no limb is in view" if people else next(filter(None, reasons), "no person was found")
            raise CannotJudge(reason)
        if self.only_doubted and self.perceiver.has_pose_model("body"):
            found = [parts for parts in found if any(each.disagreement > DISAGREEMENT for each in parts)]
        return [each for parts in found for each in sorted(parts, key=lambda each: -each.disagreement)]

    def judge(self, region: Region, before: Image.Image, candidates: Sequence[Image.Image]) -> list[Verdict]:
        """A gain is in the mean confidence of the person's joints, less the candidate's price."""
        if not isinstance(region, BodyPart):
            return self._judge_marked(region, before, candidates)
        person, (gains, prices) = region.person, self._gains(region, before, candidates)
        peaks, merits = gains.max(1) - prices, (gains.sum(1) - prices) / BODY_JOINTS
        objections: list[str | None] = [
            None if peak >= CLEAR_GAIN else "not clearly better" for peak in peaks
        ]
        for k in np.argsort(-merits):  # the detector sees only those that are about to win
            if objections[k] or merits[k] <= 0:
                continue
            if is_recoloured(person, before, candidates[k]):
                objections[k] = "recolours the clothes"
            else:
                scenes = self.scene(before), self.scene(candidates[k])
                objections[k] = what_is_lost(region, *scenes) or what_is_cut_into(
                    region, person, *scenes, may_cover=peaks[k] >= RESTORED_GAIN
                )
            if objections[k] is None:
                break
        return [*map(Verdict, merits.tolist(), objections)]

    def _gains(
        self, part: BodyPart, before: Image.Image, candidates: Sequence[Image.Image]
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The mean gains [candidates, joints], and what each candidate must gain before that means anything.

        That price grows with the pixels that it changes, or with the noise between the views if that is more.
        """
        look, bone = partial(self._joints, part.person, part.hand), bone_length(part.person)
        has_views = self.perceiver.has_pose_model("body" if part.hand is None else "hands")
        was = part.views if before is part.picture else look([before], VIEWS)[0]
        prices = CHANGE_PRICE * _changes(part, before, candidates) / bone**2
        first = look(candidates, VIEWS[:1])
        gains = (first[:, 0] - was[0])[:, part.joints, 2]
        for k, candidate in enumerate(candidates):
            if gains[k].max() - prices[k] < CLEAR_GAIN:  # more views are spent only on a likely winner
                continue
            now = np.concatenate([first[k], look([candidate], VIEWS[1:])[0]])
            gains[k] = (now - was[: len(VIEWS)])[:, part.joints, 2].mean(0)
            if gains[k].max() - prices[k] < CLEAR_GAIN:
                continue
            if len(was) == len(VIEWS):
                was = np.concatenate([was, look([before], CONFIRMING_VIEWS)[0]])
            now = np.concatenate([now, look([candidate], CONFIRMING_VIEWS)[0]])
            gains[k] = (now - was)[:, part.joints, 2].mean(0)
            spread = was[:, -LIMB_JOINTS:, 2].std(0).mean() if has_views else USUAL_SPREAD
            scatter = np.linalg.norm(now[:, part.joints, :2].std(0), axis=-1).max() / bone
            prices[k] = max(prices[k], spread + SCATTER_PRICE * scatter)
        return gains, prices

    def _judge_marked(
        self, region: Region, before: Image.Image, candidates: Sequence[Image.Image]
    ) -> list[Verdict]:
        """The pose model may be blind to what the user has seen, and would then prefer the least change."""
        scene, gains = self.scene(before), np.zeros(len(candidates))
        for person in (each for each in scene.people if is_clear(each) and overlap(each.box, region.box)):
            confidences = self._joints(person, None, [before, *candidates], VIEWS)[..., 2].mean((1, 2))
            gains += confidences[1:] - confidences[0]
        changes = _changes(region, before, candidates)
        slight = [
            "changes too little" if each else None for each in changes < MIN_MARKED_CHANGE * changes.max()
        ]
        harms = [
            why or what_is_lost(region, scene, self.scene(each))
            for why, each in zip(slight, candidates, strict=True)
        ]
        return [*map(Verdict, gains.tolist(), slight if all(harms) else harms)]  # one must win all the same

    def _parts_of(self, person: Instance, picture: Image.Image, scene: Scene) -> Iterator[BodyPart]:
        whose = f"person {number + 1}'s " if (number := scene.people.index(person)) else ""
        faces = [face_of(each) for each in scene.people if not (self.request.faces and each is person)]
        for name, hand, joints, views, capsules in self._in_view(person, picture):
            if drawn := draw(capsules, faces, picture.size):
                context = union(person.box) if hand is None else None  # a hand gets its own enlarged crop
                yield BodyPart(
                    whose + name,
                    *drawn,
                    context,
                    person=person,
                    hand=hand,
                    joints=joints,
                    picture=picture,
                    views=views,
                )

    def _in_view(self, person: Instance, picture: Image.Image) -> Iterator[tuple[Any, ...]]:
        request = self.request
        least = MIN_CONFIDENCE if request.min_confidence is None else request.min_confidence
        if "body" in request.guidance.parts:
            (views,) = self._joints(person, None, [picture], VIEWS)
            seen = (views[..., 2].max(0) >= least) & in_frame(person)
            for name, limb in zip(LIMB_NAMES, LIMBS, strict=True):
                if seen[list(limb[1:])].any():
                    yield name, None, limb[1:], views, list(limb_capsules(person, limb, views))
            if request.faces and seen[FACE].any():
                yield "face", None, FACE, views, [face_of(person, scale=1.5)]
        if "hands" in request.guidance.parts:
            for hand, box in _hand_boxes(person).items():
                centre, (views,) = (box[:2] + box[2:]) / 2, self._joints(person, hand, [picture], VIEWS)
                yield HAND_NAMES[hand], hand, [0], views, [Capsule(centre, centre, box[2] - centre[0])]

    def _joints(
        self, person: Instance, hand: int | None, pictures: Sequence[Image.Image], views: Sequence[View]
    ) -> NDArray[np.float64]:
        """[pictures, views, joints, 3]. A hand is one joint, the mean of its own."""
        part: PartName = "body" if hand is None else "hands"
        if not self.perceiver.has_pose_model(part):  # the detector brings joints, and sees no other view
            people = [same_person(person, self.scene(each)) for each in pictures]
            rows = np.array([part_rows(each or person) * [1, 1, each is not None] for each in people])
            return rows[:, None, range(BODY_JOINTS) if hand is None else [HANDS[hand]]].repeat(len(views), 1)
        box = person.box if hand is None else tuple(_hand_boxes(person)[hand])
        joints = joints_in_views(self.perceiver.pose_model(part), pictures, box, views)
        return joints if hand is None else joints.mean(2, keepdims=True)


def _hand_boxes(person: Instance) -> dict[int, NDArray[np.floating]]:
    joints = np.asarray(person.joints)
    return dict(zip(np.flatnonzero(arms_in_view(joints)).tolist(), hand_boxes(joints), strict=True))


def _changes(region: Region, before: Image.Image, candidates: Sequence[Image.Image]) -> NDArray[np.float64]:
    """The sum of each candidate's difference from `before`, in 8-bit levels."""
    was, *others = (np.asarray(each.crop(region.box), np.int16) for each in (before, *candidates))
    return np.array([np.abs(each - was).sum() / 3 for each in others])
