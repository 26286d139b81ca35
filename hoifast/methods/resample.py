"""Resampling: the repair of `hoifast.repairing` as a job, with the model's sampler as its painter."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import torch
from PIL import Image

from hoifast.boxes import Box, overlap, union
from hoifast.imaging.composite import Composite, PixelBox, Size
from hoifast.imaging.reading import flatten
from hoifast.methods.job import Job, RunPipeline, SampleTogether
from hoifast.methods.repair_state import RepairState
from hoifast.perception.enlarged import enlarge
from hoifast.perception.scene import Scene
from hoifast.repairing.loop import repairing
from hoifast.repairing.pose_critic import PoseCritic
from hoifast.repairing.records import MAX_REPAINTS, Region
from hoifast.request import DISTILLED, Request, Sampling
from hoifast.sampling.base import ImageModel
from hoifast.sampling.model import Model
from hoifast.sampling.pipeline_model import PipelineModel
from hoifast.sampling.schedule import most_steps, steps_at_strength
from hoifast.sampling.state import SamplingState


def resample(state: RepairState, sizes: Sequence[Size], rounds: int, *, only_doubted: bool) -> Job[None]:
    """Repairs the best picture so far, in crops of `sizes`. All of its `rounds` are recorded as one."""
    start, judges = state.best, state.judges
    assert start.picture is not None and start.scene is not None
    source = Composite.of(start.picture)
    poses = PoseCritic.sharing(state.perceiver, state.request, only_doubted and not judges.score)
    poses.scene(source.preview(), known=state.previewed.get(start, start.scene))
    critic = judges.critic or (ScoreCritic(state, poses) if judges.score else poses)
    show = (lambda each: flatten(each.render())) if judges.score else Composite.preview
    context = partial(_person_around, start.scene) if state.model.calibration.context == "person" else None

    painter, request = SamplerPainter(state, len(state.rounds) - 1), state.request.replace(rounds=rounds)
    with state.timed("resampling"):
        repair = yield from repairing(source, painter, critic, judges.regions, sizes, request, show, context)
        changed = repair.outcome == "repaired"
        after = state.scored(repair.picture, poses.scene(repair.picture.preview())) if changed else start
    state.repair = repair
    if repair.attempts:
        state.rounds.append(replace(after, masks=None, box=None, attempts=repair.attempts, start=start))
    if changed:
        state.best_round = len(state.rounds) - 1
    elif marked := [each for each in repair.attempts if each.region.marked]:
        why = "; ".join(dict.fromkeys(each.verdict for attempt in marked for each in attempt.candidates))
        state.notes.append(f"The marked region is unchanged, since every candidate was rejected: {why}.")
    if repair.skipped:
        names = ", ".join(repair.skipped)
        state.notes.append(f"A picture gets {MAX_REPAINTS} crops at most, so these were not tried: {names}.")


def _person_around(scene: Scene, box: Box) -> Box:
    """With its person and their objects, or the whole picture. A loose limb may be detected as a person."""
    largest = max((each.area for each in scene.people), default=0)
    people = [each for each in scene.people if each.area > largest / 4 and overlap(each.box, box)]
    if not people:
        return 0, 0, math.inf, math.inf
    person = max(people, key=lambda each: overlap(each.box, box))
    return union(box, person.box, *(each.box for each in scene.objects if overlap(each.box, person.box)))


class ScoreCritic:
    """Tries the limbs in view, and lets a caller's `score` alone decide. That gets pictures at full size."""

    def __init__(self, state: RepairState, poses: PoseCritic) -> None:
        self.state, self.poses = state, poses

    def regions(self, picture: Image.Image) -> list[Region]:
        preview = Composite(picture).preview()
        return [each.scaled(preview.size, picture.size) for each in self.poses.regions(preview)]

    def judge(self, region: Region, before: Image.Image, candidates: Sequence[Image.Image]) -> list[float]:
        was, *now = (self._score(Composite(each)) for each in (before, *candidates))
        return [each - was for each in now]

    def _score(self, picture: Composite) -> float:
        scene = enlarge(self.poses.scene(picture.preview()), picture.preview_size, picture.size)
        return self.state.score(picture, scene)


class SamplerPainter:
    """A painter whose sampling joins the scheduler's batches. It withholds what the safety checker flags."""

    def __init__(self, state: RepairState, earlier_rounds: int) -> None:
        self.state, self.earlier_rounds = state, earlier_rounds

    def __call__(
        self,
        number: int,
        picture: Image.Image,
        mask: Image.Image,
        _: PixelBox,
        seeds: list[int],
        strengths: list[float],
    ) -> Job[list[Image.Image | None]]:
        label = f"round {self.earlier_rounds + number}"
        painted = yield from self._sample(picture, np.asarray(mask) > 0, seeds, strengths, label)
        return [None if flag else each for each, flag in zip(painted, self.state.flags(painted), strict=True)]

    def _sample(
        self, picture: Image.Image, mask: np.ndarray, seeds: list[int], strengths: list[float], label: str
    ) -> Job[list[Image.Image]]:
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
            guidance_rescale=request.guidance_rescale,
        )


def with_candidate_settings(request: Request, model: ImageModel) -> Request:
    """With the steps and the guidance scale that its candidates get."""
    usual = model.calibration
    steps = min(usual.steps, request.steps) if request.sampler in DISTILLED else usual.steps
    scales = request.resample_guidance_scale, usual.guidance_scale, request.guidance_scale
    return request.replace(
        resample_steps=request.resample_steps or steps,
        resample_guidance_scale=next(scale for scale in scales if scale is not None),
    )
