"""Pose and interaction boundary guidance: from what an image shows to the masks that guide the next."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hoifast.boxes import union
from hoifast.imaging.composite import Composite
from hoifast.imaging.crop import Crop, Size
from hoifast.methods.attention import attention_masks
from hoifast.methods.inversion import invert
from hoifast.methods.job import Job
from hoifast.methods.repair_state import RepairState
from hoifast.presets import Guidance
from hoifast.request import MethodName
from hoifast.rounds import Round
from hoifast.sampling.model import Model
from hoifast.sampling.state import Blur, SamplingPlan, SamplingState


class Pibg:
    """Samples the last image again, with guidance at its weak joints and contacts.

    `last` is the pass that made the first image, if known. With `sizes`, the work is on a crop of a photo.
    """

    def __init__(
        self, state: RepairState, *, last: SamplingState | None = None, sizes: Sequence[Size] = ()
    ) -> None:
        self.state, self.last, self.sizes = state, last, sizes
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

        timesteps, guidance = model.schedule(request.sampler, request.steps).timesteps, request.guidance
        kernel = model.engine.ops.attention_masks
        masks = attention_masks(maps, canvas.size, timesteps, guidance, model.factor, model.device, kernel)
        blur, guide = pibg_blur(masks, request.method, guidance), model.tensors.get("guide")
        if blur is None and guide is None:
            state.notes.append(f"Round {number} did not run, because it had nothing to guide.")
            return None
        last, crop = None if request.inversion == "null-text" else self.last, self.crop
        if last is not None:
            plan = last.replayed()
        else:
            with state.timed("inversion"):
                plan = yield from invert(model, request, model.encode(canvas))
        if crop is not None:
            # Only the region goes back into the photo, so it has to grow in the photo's surroundings.
            # An inverted run is unstable: left free, the rest may turn into another picture.
            self.region = masks.any(1).any(0) | self.region
            plan = replace(plan, editable_mask=self.region[..., None])
        with state.timed("guidance"):
            term = guide(scene, masks) if guide else None
            self.last = guided = SamplingState(plan, blur, term=term, label=f"round {number}")
            if last is not None and term is None:
                guided.skip_unguided_steps(last)
            yield guided
            image = model.decode(guided.latent)

        if state.flagged(image):
            return Round(None)
        whole = crop.lay_back(image, self.region.cpu().numpy()) if crop else image
        proposal = yield from state.analyze(whole)
        return replace(proposal, masks=masks.cpu().numpy(), box=crop.box if crop else None)


def pibg_blur(masks: Tensor, method: MethodName, guidance: Guidance) -> Blur | None:
    """The guidance of `method`, or None where its masks are empty throughout. It changes `masks`."""
    pose, interaction = guidance.pose_scale / 2, guidance.interaction_scale / 2
    # Two masks of ones degrade alike, so `blur` has one term.
    alone = {"pose": (pose, 0), "boundary": (0, interaction), "blur": (pose + interaction, 0)}
    if method == "blur":
        masks.fill_(True)
    if method in alone:
        masks[:, 0 if method == "boundary" else 1] = False
    end = math.ceil(guidance.guided_share * len(masks))
    masks[end:] = False
    filled = masks.flatten(2).any(2).cpu().numpy()  # the only trip to the host in a whole pass
    if not filled.any():
        return None
    # The masks are empty after the end, where the conditional prompt's term is still not zero.
    by_step = guidance.step_weights(len(masks))[:end] + [1] * (len(masks) - end)
    weights = np.outer(by_step, alone.get(method, (pose, interaction)))
    prompt, radius = int(guidance.degraded_prompt == "conditional"), guidance.blur_size // 2
    merged = bool(guidance.merge_degraded)
    return Blur(masks, filled & (weights != 0), weights, guidance.blur_sigma, radius, prompt, merged)


def sag_blur(plan: SamplingPlan, guidance: Guidance) -> Blur:
    """Self-attention guidance (Hong et al., 2023), the paper's baseline."""
    first = np.tile([True, False], (len(plan.times), 1))
    return Blur(None, first, guidance.sag_scale * first, guidance.blur_sigma, guidance.blur_size // 2, 0)
