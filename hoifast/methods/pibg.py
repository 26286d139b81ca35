"""Pose and interaction boundary guidance: from what an image shows to the masks that guide the next."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hoifast.boxes import union
from hoifast.imaging.composite import Composite
from hoifast.imaging.crop import Crop, Size
from hoifast.methods.inversion import invert
from hoifast.methods.job import Job
from hoifast.methods.repair import RepairState
from hoifast.perception.scene import REFERENCE_SIDE
from hoifast.presets import Guidance
from hoifast.request import MethodName, Request
from hoifast.rounds import Round
from hoifast.sampling.model import Model
from hoifast.sampling.schedule import Schedule
from hoifast.sampling.state import Guide, SamplingPlan, SamplingState
from hoifast_engines.engine import Engine

Points = NDArray[np.float32]  # [P, 3]: x, y and weight, in the pixels of the image that is sampled


class Pibg:
    """A `Repair`: samples the last image again, with guidance at its weak joints and contacts.

    `plan` reproduces the first image, if that is known. With `sizes`, the work is on a crop of a photo.
    """

    def __init__(
        self, state: RepairState, *, plan: SamplingPlan | None = None, sizes: Sequence[Size] = ()
    ) -> None:
        self.state, self.plan, self.sizes = state, plan, sizes
        self.crop: Crop | None = None
        self.region = torch.tensor(False)  # every latent pixel that has been guided

    def propose(self, start: Round, number: int) -> Job[Round | None]:
        state, model, request = self.state, self.state.model, self.state.request
        assert isinstance(model, Model)  # any other refuses these methods
        picture, scene = start.picture, start.scene
        if picture is None or scene is None:
            return None
        state.notes += [note if number == 1 else f"Round {number}: {note}" for note in scene.notes]
        maps = scene.pose_points, scene.interaction_points
        if self.sizes:
            subject = [found.box for found in (*scene.people, *scene.objects)] or [(0, 0, *picture.size)]
            self.crop = self.crop or Crop(picture, union(*subject), self.sizes)
            canvas, maps = self.crop.extract(picture), (self.crop.points(maps[0]), self.crop.points(maps[1]))
        else:
            canvas = Composite.of(picture).render()

        schedule = model.schedule(request.sampler, request.steps)
        guide = pibg_guide(model.engine, schedule, canvas.size, maps, request)
        if guide is None or guide.masks is None:
            state.notes.append(f"Round {number} did not run, because it had nothing to guide.")
            return None
        plan, crop = self.plan, self.crop
        if plan is None or request.inversion == "null-text":
            with state.timed("inversion"):
                plan = yield from invert(model, request, model.encode(canvas))
        if crop is not None:
            # Only the region goes back into the photo, so it has to grow in the photo's surroundings.
            # An inverted run is unstable: left free, the rest may turn into another picture.
            self.region = guide.masks.any(1).any(0) | self.region
            plan = replace(plan, editable_mask=self.region[..., None])
        with state.timed("guidance"):
            yield (guided := SamplingState(plan, guide, label=f"round {number}"))
            self.plan, image = guided.replayed(), model.decode(guided.latent)

        if state.flagged(image):
            return Round(None)
        (proposal,) = yield from state.analyze(
            [crop.lay_back(image, self.region.cpu().numpy()) if crop else image]
        )
        return replace(proposal, masks=guide.masks.cpu().numpy(), box=crop.box if crop else None)


def attention_masks(
    engine: Engine, schedule: Schedule, size: tuple[int, int], maps: tuple[Points, Points], guidance: Guidance
) -> Tensor:
    """M_t = (map > φ_t) for the pose and interaction maps, as [steps, 2, h, w]."""
    width, height = size
    points = np.zeros((2, max(1, *map(len, maps)), 3))
    for padded, found in zip(points, maps, strict=True):
        padded[: len(found)] = found
    variances = (
        np.array([guidance.pose_variance, guidance.interaction_variance]) * height * width / REFERENCE_SIDE**2
    )
    thresholds = guidance.threshold * (
        1 + guidance.threshold_swing * np.cos(np.pi * schedule.timesteps / 2000)
    )
    inputs = (
        torch.tensor(array, dtype=torch.float32, device=engine.device)
        for array in (points, variances, np.stack([thresholds] * 2))
    )
    return engine.ops.attention_masks(*inputs, height, width, engine.networks.factor).transpose(0, 1)


def pibg_guide(
    engine: Engine, schedule: Schedule, size: tuple[int, int], maps: tuple[Points, Points], request: Request
) -> Guide | None:
    """The guide of `request.method`, or None where its masks are empty throughout."""
    guidance = request.guidance
    pose, interaction = guidance.pose_scale / 2, guidance.interaction_scale / 2
    by_method: dict[MethodName, tuple[float | None, float | None]] = {
        "pose": (pose, None),
        "boundary": (None, interaction),
        "blur": (pose + interaction, None),  # two masks of ones degrade alike, so they are one term
    }
    weights = by_method.get(request.method, (pose, interaction))
    masks = attention_masks(engine, schedule, size, maps, guidance)
    if request.method == "blur":
        masks.fill_(True)
    for k, weight in enumerate(weights):
        if weight is None:
            masks[:, k] = False
    masks[math.ceil(guidance.guided_share * len(masks)) :] = False
    filled = masks.flatten(2).any(2).cpu().numpy()  # the only trip to the host in a whole pass
    if not filled.any():
        return None
    first, second = (weight or 0.0 for weight in weights)
    return _guide(masks, (filled & [first != 0, second != 0]).tolist(), (first, second), guidance)


def sag_guide(plan: SamplingPlan, guidance: Guidance) -> Guide:
    """Self-attention guidance (Hong et al., 2023), the paper's baseline."""
    unconditional = guidance.model_copy(update={"degraded_prompt": "unconditional"})
    return _guide(None, [[True, False]] * len(plan.times), (guidance.sag_scale, 0.0), unconditional)


def _guide(
    masks: Tensor | None, evaluated: list[list[bool]], weights: tuple[float, float], guidance: Guidance
) -> Guide:
    prompt = int(guidance.degraded_prompt == "conditional")
    return Guide(
        masks,
        evaluated,
        weights,
        guidance.blur_sigma,
        guidance.blur_size // 2,
        prompt,
        guidance.merge_degraded,
    )
