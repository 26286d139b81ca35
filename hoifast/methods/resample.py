"""Resampling: repaint each weak region several times, and keep a candidate only if it beats the picture."""

import math
from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from hoifast.boxes import Box, overlap, union
from hoifast.imaging.crop import Crop, Size
from hoifast.methods.job import Job, RunPipeline, SampleTogether
from hoifast.methods.region import Region, depth_in, faces_of, regions_of
from hoifast.methods.repair import RepairState
from hoifast.methods.verdict import judge
from hoifast.perception.scene import Scene
from hoifast.request import Sampling
from hoifast.rounds import Attempt, Candidate, Round
from hoifast.sampling.model import Model
from hoifast.sampling.pipelines import PipelineModel
from hoifast.sampling.schedule import DISTILLED, most_steps
from hoifast.sampling.state import SamplingState

MAX_REGIONS = 6  # in one round
MAX_ENLARGEMENT = 8
CONTEXT_MARGIN = {"region": 0.4, "person": 0.08}  # around what a crop must show, as a share of its extent
FEATHER = 0.2  # as a share of a capsule's radius


class Resampling:
    """A `Repair`. `broken` is a mask of the photo's size, where the user has said what to repaint."""

    def __init__(self, state: RepairState, sizes: Sequence[Size], broken: Image.Image | None = None) -> None:
        self.state, self.sizes, self.broken = state, sizes, broken
        self.calibration = state.model.calibration

    def propose(self, start: Round, number: int) -> Job[Round | None]:
        scene = start.scene
        assert scene is not None
        regions: Sequence[Region | None]
        if self.broken is not None:
            regions = [] if start.requested else [None]
        else:
            weak = [finding for finding in self.state.findings(scene) if finding.state == "weak"]
            regions = regions_of(scene, weak, whole_person=self.calibration.context == "person")
        current, attempts = start, []
        for index, region in enumerate(regions[:MAX_REGIONS]):
            current, attempt = yield from self._attempt(current, region, number, index)
            attempts.append(attempt)
        if not attempts:
            return None
        requested = self.broken is not None and current is not start
        return Round(
            current.picture, current.scene, current.score, attempts=tuple(attempts), requested=requested
        )

    def _attempt(
        self, start: Round, region: Region | None, number: int, index: int
    ) -> Job[tuple[Round, Attempt]]:
        """The best of `start` and its candidates, and the record of that choice."""
        state, request, photo, scene = self.state, self.state.request, start.picture, start.scene
        assert photo is not None and scene is not None
        box = region.box if region else self.broken.getbbox() if self.broken else None
        assert box is not None
        context = self.calibration.context
        subject = _people_around(box, scene) if context == "person" else box
        crop = Crop(photo, subject, self.sizes, margin=CONTEXT_MARGIN[context], enlarge=MAX_ENLARGEMENT)
        before = crop.extract(photo)
        opacity = self._opacity(crop, region, scene)

        seeds = (
            np.random.SeedSequence([request.seed, number, index]).generate_state(request.candidates).tolist()
        )
        with state.timed("resampling"):
            painted = yield from self.sample(before, opacity > 0, seeds, f"round {number}")
        flags = state.flags(painted)
        if region is None and self.broken is not None:
            seam = crop.seam(self.broken)
            images = [crop.paste(each, seam) for each in painted]
        else:
            images = [crop.blend(each, opacity * _changed(before, each)) for each in painted]
        shown = [image for image, flagged in zip(images, flags, strict=True) if not flagged]
        analysed = iter((yield from state.analyze(shown)) if shown else ())
        proposals = [Round(None) if flagged else next(analysed) for flagged in flags]

        crops = [crop.extract(each.picture) if each.picture else None for each in proposals]
        changes = [_change(before, each, opacity) if each else 0.0 for each in crops]
        winner, verdicts = judge(start, proposals, changes, region, priced=state.score is None)
        candidates = map(Candidate, seeds, crops, (each.score for each in proposals), verdicts)
        parts = region.findings if region else ()
        attempt = Attempt(parts, crop.box, before, opacity > 0, tuple(candidates))
        return start if winner is None else proposals[winner], attempt

    def sample(
        self, picture: Image.Image, mask: NDArray[np.bool_], seeds: Sequence[int], label: str
    ) -> Job[list[Image.Image]]:
        """`picture` with `mask` [H, W] repainted, once for each seed."""
        model, strength = self.state.model, self.state.request.strength
        requests = [self._sampling(seed) for seed in seeds]
        if isinstance(model, PipelineModel):
            painted = []
            for each in requests:
                generator = torch.Generator().manual_seed(each.seed)
                call = partial(model.repaint, each, picture, mask, strength, generator)
                painted.append((yield RunPipeline(call, label)))
            return painted
        latent = model.encode(picture)
        covered = cv2.resize(
            mask.astype(np.float32), (latent.shape[1], latent.shape[0]), interpolation=cv2.INTER_AREA
        )
        editable = torch.from_numpy(covered > min(0.25, covered.max() / 2))[..., None].to(latent.device)
        plans = (model.plan_from_latent(each, latent, editable, strength) for each in requests)
        yield SampleTogether(states := [SamplingState(plan, label=label) for plan in plans])
        return [model.decode(each.latent) for each in states]

    def _sampling(self, seed: int) -> Sampling:
        """A candidate takes the last `strength` of these steps."""
        model, request = self.state.model, self.state.request
        distilled = request.sampler in DISTILLED
        steps = request.resample_steps or min(self.calibration.steps, request.steps if distilled else 999)
        most = most_steps(model.scheduler_config, request.sampler) if isinstance(model, Model) else 999
        scales = request.resample_guidance_scale, self.calibration.guidance_scale, request.guidance_scale
        return Sampling.model_construct(  # the whole schedule may be longer than a request's
            prompt=request.prompt,
            negative_prompt=request.negative_prompt,
            prompt_syntax=request.prompt_syntax,
            seed=seed,
            sampler=request.sampler if distilled else "dpm++2m",
            steps=min(math.ceil(steps / request.strength), most),
            guidance_scale=next(scale for scale in scales if scale is not None),
        )

    def _opacity(self, crop: Crop, region: Region | None, scene: Scene) -> NDArray[np.floating]:
        """[H, W], from 0 to 1. It fades inward, and toward a face."""
        if region is None:
            assert self.broken is not None
            return crop.extract_mask(self.broken).astype(float)
        depth = depth_in(region.capsules, crop)
        if not self.state.request.faces:
            depth = np.minimum(depth, -depth_in(faces_of(scene), crop))
        return np.clip(depth / FEATHER, 0, 1)


def _people_around(box: Box, scene: Scene) -> Box:
    """The person whom `box` overlaps most, with the object. With nobody there, the whole picture."""
    person = max(scene.people, key=lambda each: overlap(each.box, box), default=None)
    if person is None or not overlap(person.box, box):
        return 0, 0, math.inf, math.inf
    return union(box, person.box, *(each.box for each in scene.objects if overlap(each.box, person.box)))


def _changed(before: Image.Image, painted: Image.Image) -> NDArray[np.floating]:
    return np.ones(before.size[::-1])


def _change(before: Image.Image, after: Image.Image, opacity: NDArray[np.floating]) -> float:
    """The mean change over the crop, in 8-bit levels."""
    return float(np.abs(np.asarray(after, float) - np.asarray(before)).mean())
