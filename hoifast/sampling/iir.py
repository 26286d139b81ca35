"""SA-HOI for one image: a draft or a photo, then rounds of PIBG (the paper's Algorithm 1)."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from hoifast.errors import InputError
from hoifast.perception.scene import Scene
from hoifast.request import Request
from hoifast.result import Round
from hoifast.sampling.frame import Frame, Size, subject_of
from hoifast.sampling.inversion import invert
from hoifast.sampling.model import Model
from hoifast.sampling.pibg import pibg_guide, sag_guide
from hoifast.sampling.run import Pass, Run
from hoifast.sampling.tasks import Look
from hoifast.sampling.work import Job, SafetyCheck, Work

Score = Callable[[Image.Image, Scene], float]
Drafts = dict[Hashable, Any]  # what one request has made that another can start from
DRAFTED_BY = "prompt", "negative_prompt", "seed", "width", "height", "steps", "sampler", "guidance_scale"


class Refinement(Work):
    request: Request

    def __init__(
        self, model: Model, request: Request, safety: SafetyCheck | None, score: Score | None
    ) -> None:
        super().__init__(model, request, safety)
        self.score = score

    def generate(self, width: int, height: int, drafts: Drafts | None = None) -> Job:
        request, drafts = self.request, {} if drafts is None else drafts
        sag = request.guidance if request.method == "sag" else None
        key = sag, *(getattr(request, name) for name in DRAFTED_BY)
        if key not in drafts:
            with self.timed("draft"):
                run, _ = self.model.run_from_noise(request, width, height)
                yield (draft := Pass(run, sag_guide(run, sag) if sag else None, label="draft"))
                drafts[key] = run, self.model.decode(draft.latent)
        run, image = drafts[key]
        if (seen := (key, request.rounds > 0 and request.guidance)) in drafts:
            self.rounds.append(drafts[seen])
        else:
            yield from self._record(image, image)
            if not self.rounds[0].flagged:
                drafts[seen] = self.rounds[0]
        yield from self._improve(run if request.inversion == "replay" else None, None)

    def refine(self, photo: Image.Image, sizes: Sequence[Size]) -> Job:
        yield from self._record(photo, photo)
        if (scene := self.rounds[0].scene) is not None:
            yield from self._improve(None, Frame(photo, subject_of(scene, photo), sizes))

    def _improve(self, run: Run | None, frame: Frame | None) -> Job:
        """`run` reproduces the last image, if one is known. A `frame` places the work inside a photo."""
        model, request = self.model, self.request
        region = torch.tensor(False)  # every latent cell that has been guided
        for number in range(1, request.rounds + 1):
            last = self.rounds[-1]
            if last.image is None or last.scene is None or last.score is None:
                return
            self.notes += [note if number == 1 else f"Round {number}: {note}" for note in last.scene.notes]
            canvas, maps = last.image, (last.scene.pose_points, last.scene.interaction_points)
            if frame is not None:
                canvas, maps = frame.crop(canvas), (frame.points(maps[0]), frame.points(maps[1]))

            schedule, _ = model.schedule(request.sampler, request.steps)
            guide = pibg_guide(model.engine, schedule, canvas.size, maps, request)
            if guide is None or guide.masks is None:
                self.notes.append(f"Round {number} did not run, because it had nothing to guide.")
                return
            if run is None or request.inversion == "null-text":
                with self.timed("inversion"):
                    run = yield from invert(model, request, model.encode(canvas))
            if frame is not None:
                # Only the region goes back into the photo, so it has to grow in the photo's surroundings.
                # An inverted run is unstable: left free, the rest may turn into another picture.
                region = guide.masks.any(1).any(0) | region
                run = replace(run, free=region[..., None])
            with self.timed("guidance"):
                guided = Pass(run, guide, label=f"round {number}")
                yield guided
                run, image = guided.replayed(), model.decode(guided.latent)

            masks, sampled = guide.masks.cpu().numpy(), image
            if frame is not None:
                image = frame.lay_back(sampled, region.cpu().numpy())
            yield from self._record(image, sampled, masks=masks, box=frame and frame.box)
            score = self.rounds[-1].score
            if score is None or score - last.score < request.min_gain:
                return

    def _record(self, image: Image.Image, sampled: Image.Image, **guided_by: Any) -> Job:
        """Checks `sampled`, which is the image or the crop that went into it, then looks and scores."""
        if self.flagged(sampled):
            return
        if self.request.rounds == 0:
            self.rounds.append(Round(image))
            return
        with self.timed("perception"):
            scene: Scene = yield Look(self.model.upload(image).permute(2, 0, 1), self.request)
            score = scene.score if self.score is None else float(self.score(image, scene))
        if not math.isfinite(score):
            raise InputError(f"the score function returned {score}: it must return a finite number")
        self.rounds.append(Round(image, scene, score, **guided_by))
