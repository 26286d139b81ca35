"""Resampling: repaint each weak region several times, and keep a candidate only if it beats the picture."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from hoifast.imaging.crop import Size
from hoifast.methods.job import Job, RunPipeline, SampleTogether
from hoifast.methods.region import Region, regions_of
from hoifast.methods.region_crop import RegionCrop
from hoifast.methods.repair import RepairState
from hoifast.methods.verdict import judge
from hoifast.perception.findings import same_person
from hoifast.request import DISTILLED, Request, Sampling
from hoifast.rounds import Attempt, Candidate, Round
from hoifast.sampling.base import ImageModel
from hoifast.sampling.model import Model
from hoifast.sampling.pipeline_model import PipelineModel
from hoifast.sampling.schedule import most_steps, steps_at_strength
from hoifast.sampling.state import SamplingState

MAX_REGIONS = 6  # in one round
GENTLEST = 2 / 3  # of `strength`: what the last candidate gets


def with_candidate_settings(request: Request, model: ImageModel) -> Request:
    """With the steps and the guidance scale that its candidates get."""
    usual = model.calibration
    steps = min(usual.steps, request.steps) if request.sampler in DISTILLED else usual.steps
    scales = request.resample_guidance_scale, usual.guidance_scale, request.guidance_scale
    return request.replace(
        resample_steps=request.resample_steps or steps,
        resample_guidance_scale=next(scale for scale in scales if scale is not None),
    )


class Resampling:
    """A `Repair`. `broken` is a mask of the photo's size, where the user has said what to repaint."""

    def __init__(self, state: RepairState, sizes: Sequence[Size], broken: Image.Image | None = None) -> None:
        self.state, self.sizes, self.broken = state, sizes, broken
        self.whole_person = state.model.calibration.context == "person"

    def propose(self, start: Round, number: int) -> Job[Round | None]:
        scene = start.scene
        assert scene is not None
        targets: Sequence[Region | Image.Image]
        if self.broken is not None:
            targets = [] if start.requested else [self.broken]
        else:
            weak = [finding for finding in self.state.findings(scene) if finding.state == "weak"]
            targets = regions_of(scene, weak, whole_person=self.whole_person)
        current, attempts = start, []
        for index, target in enumerate(targets[:MAX_REGIONS]):
            entropy = np.random.SeedSequence([self.state.request.seed, number, index])
            seeds = entropy.generate_state(self.state.request.candidates).tolist()
            current, attempt = yield from self._attempt(current, target, seeds, f"round {number}")
            attempts.append(attempt)
        if not attempts:
            return None
        requested = self.broken is not None and current is not start
        return Round(
            current.picture, current.scene, current.score, attempts=tuple(attempts), requested=requested
        )

    def _attempt(
        self, start: Round, target: Region | Image.Image, seeds: list[int], label: str
    ) -> Job[tuple[Round, Attempt]]:
        """The best of `start` and its candidates, and the record of that choice."""
        state, photo, scene = self.state, start.picture, start.scene
        assert photo is not None and scene is not None
        if isinstance(target, Region) and target.person not in scene.people:  # an earlier region was repaired
            target = replace(target, person=same_person(target.person, scene) or target.person)
        view = RegionCrop(
            photo, scene, target, self.sizes, whole_person=self.whole_person, faces=state.request.faces
        )
        # The least that mends a limb wins. In a marked region nothing shows what is enough.
        most = state.request.strength
        strengths = np.linspace(most, most * GENTLEST if view.region else most, len(seeds)).tolist()
        with state.timed("resampling"):
            painted = yield from self.sample(view.before, view.mask, seeds, strengths, label)
        flags = state.flags(painted)
        passed = [view.pasted(each) for each, flagged in zip(painted, flags, strict=True) if not flagged]
        analysed = iter((yield from state.analyze(passed)) if passed else ())
        proposals = [Round(None) if flagged else next(analysed) for flagged in flags]

        crops = [view.crop.extract(each.picture) if each.picture else None for each in proposals]
        winner, verdicts = judge(start, view, proposals, crops, priced=state.score is None)
        candidates = tuple(
            map(Candidate, seeds, strengths, crops, (each.score for each in proposals), verdicts)
        )
        findings = view.region.findings if view.region else ()
        attempt = Attempt(findings, view.crop.box, view.before, view.mask, candidates)
        return start if winner is None else proposals[winner], attempt

    def sample(
        self,
        picture: Image.Image,
        mask: NDArray[np.bool_],
        seeds: Sequence[int],
        strengths: Sequence[float],
        label: str,
    ) -> Job[list[Image.Image]]:
        """`picture` with `mask` [H, W] repainted, once for each seed and its strength."""
        model = self.state.model
        requests = list(zip(map(self._sampling, seeds, strengths), strengths, strict=True))
        if isinstance(model, PipelineModel):
            painted = []
            for each, strength in requests:
                generator = torch.Generator().manual_seed(each.seed)
                share = steps_at_strength(each.steps, strength) / each.steps  # some pipelines would round up
                call = partial(model.repaint, each, picture, mask, share, generator)
                painted.append((yield RunPipeline(call, label)))
            return painted
        latent = model.encode(picture)
        covered = cv2.resize(
            mask.astype(np.float32), (latent.shape[1], latent.shape[0]), interpolation=cv2.INTER_AREA
        )
        editable = torch.from_numpy(covered > min(0.25, covered.max() / 2))[..., None].to(latent.device)
        plans = (model.plan_from_latent(each, latent, editable, strength) for each, strength in requests)
        yield SampleTogether(states := [SamplingState(plan, label=label) for plan in plans])
        return [model.decode(each.latent) for each in states]

    def _sampling(self, seed: int, strength: float) -> Sampling:
        """A candidate takes the last `strength` of these steps."""
        model = self.state.model
        request = with_candidate_settings(self.state.request, model)
        assert request.resample_steps is not None and request.resample_guidance_scale is not None
        most = most_steps(model.scheduler_config, request.sampler) if isinstance(model, Model) else 999
        steps = math.ceil(request.resample_steps / strength)
        steps += int(steps * strength) < request.resample_steps  # the product may round down
        return Sampling.model_construct(  # the whole schedule may be longer than a request's
            prompt=request.prompt,
            negative_prompt=request.negative_prompt,
            prompt_syntax=request.prompt_syntax,
            seed=seed,
            sampler=request.candidate_sampler,
            steps=min(steps, most),
            guidance_scale=request.resample_guidance_scale,
        )
