"""The step's two kernels and their references, against the formulas in fp64 with OpenCV's blur."""

from itertools import combinations, permutations

import cv2
import numpy as np
import pytest
import torch

from hoifast_kernels import degrade, guided_update
from hoifast_kernels.coefficients import Coefficients
from tests.kernels.cases import drawn
from tests.support.compare import DEVICE, random, relative_error

pytest.importorskip("triton")
both = pytest.mark.parametrize("kind", ["reference", "fused"])


def random_table(seed, radii):
    """Every row has its own numbers."""
    table = random(len(radii), len(Coefficients._fields), seed=seed).abs() + 0.3
    table[:, Coefficients._fields.index("blur_radius")] = torch.tensor(radii)
    table[:, Coefficients._fields.index("blur_sigma")] += torch.tensor(radii, device=DEVICE) / 3
    return table, [Coefficients(*row) for row in table.tolist()]


def doubles(*tensors):
    return (tensor.double().cpu().numpy() for tensor in tensors)


@both
@drawn(
    8,
    (0, 1, 1, [0]),
    (0, 3, 5, [15, 1]),  # more taps than the kernel reads at once
    seed=range(1000),
    height=range(1, 12),
    width=range(1, 12),
    radii=[*combinations(range(6), 1), *permutations(range(6), 2)],
)
def test_degrade_follows_its_formula(kind, seed, height, width, radii):
    batch = len(radii)
    latents, outputs = (
        random(batch, height, width, 4, seed=seed),
        random(batch, 2, height, width, 4, seed=seed),
    )
    masks = random(batch, 2, height, width, seed=seed) > 0
    table, rows = random_table(seed, radii)
    expected = []
    for c, x, (unconditional, _), mask in zip(rows, *doubles(latents, outputs, masks), strict=True):
        clean = (x - c.noise * (c.from_output * unconditional + c.from_latent * x)) / c.signal
        blurred = cv2.GaussianBlur(clean, (2 * int(c.blur_radius) + 1,) * 2, c.blur_sigma)  # it reflects
        expected.append(x + c.signal * mask[..., None] * (blurred - clean))
    actual = getattr(degrade, kind)(latents, outputs, masks, table, max(radii))
    assert relative_error(actual, torch.from_numpy(np.array(expected))) < 3e-6
    assert torch.equal(actual[~masks], latents[:, None].expand_as(actual)[~masks])


@both
@pytest.mark.parametrize(
    "given",
    [
        (),
        ("degraded",),
        ("replay_term",),
        ("previous",),
        ("step_noise",),
        ("degraded", "replay_term", "previous", "step_noise"),
    ],
    ids=str,
)
def test_guided_update_follows_its_formula(kind, given):
    shape = (13, 11, 4)
    latents, replay_term, previous, step_noise = random(4, 3, *shape)
    outputs, degraded, degraded_outputs = random(3, 3, 2, *shape)
    table, rows = random_table(0, [4] * 3)
    expected = []
    arrays = doubles(latents, outputs, degraded, degraded_outputs, replay_term, previous, step_noise)
    for c, x, output, x_degraded, output_degraded, old, before, z in zip(rows, *arrays, strict=True):
        unconditional, conditional = c.from_output * output + c.from_latent * x
        first, second = unconditional - (c.from_output * output_degraded + c.from_latent * x_degraded)
        term = ("replay_term" in given) * old + ("degraded" in given) * (
            c.first_weight * first + c.second_weight * second
        )
        epsilon = unconditional + c.guidance * (conditional - unconditional) + term
        clean = (x - c.noise * epsilon) / c.signal
        following = c.of_clean * clean + c.of_epsilon * epsilon
        following += ("previous" in given) * c.of_previous * before + (
            "step_noise" in given
        ) * c.of_step_noise * z
        expected.append([following, clean, term])
    optional = {
        "degraded": degraded,
        "replay_term": replay_term,
        "previous": previous,
        "step_noise": step_noise,
    }
    optional = {name: optional[name] for name in given}
    if "degraded" in given:
        optional["degraded_outputs"] = degraded_outputs
    actual = getattr(guided_update, kind)(latents, outputs, table, **optional)
    assert relative_error(torch.stack(actual, 1), torch.from_numpy(np.array(expected))) < 2e-6


@both
def test_empty_masks_add_exactly_nothing(kind):
    latents, outputs = random(1, 4, 4, 4), random(1, 2, 4, 4, 4)
    table, _ = random_table(0, [4])
    masks = torch.zeros(1, 2, 4, 4, dtype=torch.bool, device=DEVICE)
    degraded = getattr(degrade, kind)(latents, outputs, masks, table, 4)
    *_, term = getattr(guided_update, kind)(latents, outputs, table, degraded, outputs[:, [0, 0]])
    assert not term.any()
