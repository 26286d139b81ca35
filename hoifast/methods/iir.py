"""SA-HOI for one image: a draft or a photo, then rounds of PIBG (the paper's Algorithm 1)."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from hoifast.boxes import Box, union
from hoifast.errors import InputError
from hoifast.imaging.crop import Crop, Size
from hoifast.methods.inversion import invert
from hoifast.methods.job import DetectScene, Job
from hoifast.methods.pibg import pibg_guide, sag_guide
from hoifast.methods.state import JobState, SafetyCheck
from hoifast.perception.scene import Scene
from hoifast.request import Request
from hoifast.rounds import Round
from hoifast.sampling.model import Model
from hoifast.sampling.state import SamplingPlan, SamplingState

Score = Callable[[Image.Image, Scene], float]
Drafts = dict[Hashable, Any]  # what one request has made that another can start from
DRAFTED_BY = "prompt", "negative_prompt", "seed", "width", "height", "steps", "sampler", "guidance_scale"


def subject_of(scene: Scene, photo: Image.Image) -> Box:
    """The people and their object."""
    return union(*[found.box for found in (*scene.people, *scene.objects)] or [(0, 0, *photo.size)])


class Refinement(JobState):
    request: Request

    def __init__(
        self, model: Model, request: Request, safety: SafetyCheck | None, score: Score | None
    ) -> None:
        super().__init__(model, request, safety)
        self.score = score

    def generate(self, width: int, height: int, drafts: Drafts | None = None) -> Job[None]:
        request, drafts = self.request, {} if drafts is None else drafts
        sag = request.guidance if request.method == "sag" else None
        key = sag, *(getattr(request, name) for name in DRAFTED_BY)
        if key not in drafts:
            with self.timed("draft"):
                plan, _ = self.model.plan_from_noise(request, width, height)
                yield (draft := SamplingState(plan, sag_guide(plan, sag) if sag else None, label="draft"))
                drafts[key] = plan, self.model.decode(draft.latent)
        plan, image = drafts[key]
        if (seen := (key, request.rounds > 0 and request.guidance)) in drafts:
            self.rounds.append(drafts[seen])
        else:
            yield from self._record(image, image)
            if not self.rounds[0].flagged:
                drafts[seen] = self.rounds[0]
        yield from self._improve(plan if request.inversion == "replay" else None, None)

    def refine(self, photo: Image.Image, sizes: Sequence[Size]) -> Job[None]:
        yield from self._record(photo, photo)
        if (scene := self.rounds[0].scene) is not None:
            yield from self._improve(None, Crop(photo, subject_of(scene, photo), sizes))

    def _improve(self, plan: SamplingPlan | None, crop: Crop | None) -> Job[None]:
        """`plan` reproduces the last image, if one is known. A `crop` places the work inside a photo."""
        model, request = self.model, self.request
        region = torch.tensor(False)  # every latent cell that has been guided
        for number in range(1, request.rounds + 1):
            last = self.rounds[-1]
            if last.image is None or last.scene is None or last.score is None:
                return
            self.notes += [note if number == 1 else f"Round {number}: {note}" for note in last.scene.notes]
            canvas, maps = last.image, (last.scene.pose_points, last.scene.interaction_points)
            if crop is not None:
                canvas, maps = crop.extract(canvas), (crop.points(maps[0]), crop.points(maps[1]))

            schedule, _ = model.schedule(request.sampler, request.steps)
            guide = pibg_guide(model.engine, schedule, canvas.size, maps, request)
            if guide is None or guide.masks is None:
                self.notes.append(f"Round {number} did not run, because it had nothing to guide.")
                return
            if plan is None or request.inversion == "null-text":
                with self.timed("inversion"):
                    plan = yield from invert(model, request, model.encode(canvas))
            if crop is not None:
                # Only the region goes back into the photo, so it has to grow in the photo's surroundings.
                # An inverted run is unstable: left free, the rest may turn into another picture.
                region = guide.masks.any(1).any(0) | region
                plan = replace(plan, editable_mask=region[..., None])
            with self.timed("guidance"):
                guided = SamplingState(plan, guide, label=f"round {number}")
                yield guided
                plan, image = guided.replayed(), model.decode(guided.latent)

            masks, sampled = guide.masks.cpu().numpy(), image
            if crop is not None:
                image = crop.lay_back(sampled, region.cpu().numpy())
            yield from self._record(image, sampled, masks=masks, box=crop and crop.box)
            score = self.rounds[-1].score
            if score is None or score - last.score < request.min_gain:
                return

    def _record(self, image: Image.Image, sampled: Image.Image, **guided_by: Any) -> Job[None]:
        """Checks `sampled`, which is the image or the crop that went into it, then looks and scores."""
        if self.flagged(sampled):
            return
        if self.request.rounds == 0:
            self.rounds.append(Round(image))
            return
        with self.timed("perception"):
            scene: Scene = yield DetectScene(self.model.upload(image).permute(2, 0, 1), self.request)
            score = scene.score if self.score is None else float(self.score(image, scene))
        if not math.isfinite(score):
            raise InputError(f"the score function returned {score}: it must return a finite number")
        self.rounds.append(Round(image, scene, score, **guided_by))
