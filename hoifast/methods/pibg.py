"""Pose and interaction boundary guidance: from what an image shows to the masks that guide the next."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hoifast.perception.scene import REFERENCE_SIDE
from hoifast.presets import Guidance
from hoifast.request import MethodName, Request
from hoifast.sampling.schedule import Schedule
from hoifast.sampling.state import Guide, SamplingPlan
from hoifast_engines.engine import Engine

Points = NDArray[np.float32]  # [P, 3]: x, y and weight, in the pixels of the image that is sampled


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
        "pibg": (pose, interaction),
        "pose": (pose, None),
        "boundary": (None, interaction),
        "blur": (pose + interaction, None),  # two masks of ones degrade alike, so they are one term
    }
    weights = by_method[request.method]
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
