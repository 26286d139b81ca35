"""SA-HOI written plainly on diffusers, from the formulas alone: one evaluation at a time, nothing skipped."""

import math
from functools import partial

import diffusers
import numpy as np
import torch
from torchvision.transforms.functional import gaussian_blur

SCHEDULERS = {
    "ddim": partial(diffusers.DDIMScheduler.from_config, clip_sample=False),
    "ddpm": partial(diffusers.DDPMScheduler.from_config, clip_sample=False),
    "euler": diffusers.EulerDiscreteScheduler.from_config,
    "euler-a": diffusers.EulerAncestralDiscreteScheduler.from_config,
    "dpm++2m": diffusers.DPMSolverMultistepScheduler.from_config,
    "dpm++2m-karras": partial(diffusers.DPMSolverMultistepScheduler.from_config, use_karras_sigmas=True),
}


def rectangle_contour(mask, count):
    """`count` points along a filled rectangle's outline from its top left, downward first; or its corners."""
    ys, xs = np.nonzero(mask)
    left, top, right, bottom = xs.min(), ys.min(), xs.max(), ys.max()
    loop = np.array([(left, top), (left, bottom), (right, bottom), (right, top), (left, top)], float)
    if count is None:
        return loop[:4]
    walked = np.append(0, np.abs(np.diff(loop, axis=0)).sum(1).cumsum())
    places = np.linspace(0, walked[-1], count, endpoint=False)
    return np.stack([np.interp(places, walked, loop[:, 0]), np.interp(places, walked, loop[:, 1])], 1)


def attention_maps(joints, object_mask, released=False):
    """The pose and interaction maps, at the image's size."""
    height, width = object_mask.shape
    r = math.sqrt(height * width) / 512
    y, x = np.mgrid[:height, :width]

    def normalised(bumps, variance):
        total = np.zeros((height, width))
        for (px, py), weight in bumps:
            total += weight * np.exp(-((x - px) ** 2 + (y - py) ** 2) / (2 * variance * r**2))
        return total / total.max() if bumps else total

    contour = rectangle_contour(object_mask, None if released else 64)
    pairs = [(math.dist(j[:2], p), j[:2], p) for j in joints if released or j[2] > 0.3 for p in contour]
    closest = sorted(pairs, key=lambda pair: pair[0])[: 3 if released else 4]
    contacts = [(end, max(d / r, 1) ** (-1 if released else -2)) for d, *ends in closest for end in ends]
    weak = [(j[:2], j[2] ** -2) for j in joints if 0.4 <= j[2] <= 0.7]
    return normalised(weak, 2000), normalised(contacts, 1000)


@torch.no_grad()
def sample(
    pipe,
    prompt,
    seed,
    size,
    steps,
    sampler="ddim",
    maps=(),
    scales=(1, 1),
    released=False,
    kept=None,
    weights=None,
):
    """One pass. Returns the last latent, NCHW, and each step's guidance term."""
    config = pipe.scheduler.config
    scheduler = SCHEDULERS[sampler](config)
    scheduler.set_timesteps(steps)
    conditional, unconditional = pipe.encode_prompt(prompt, "cpu", 1, True)
    generator = torch.Generator().manual_seed(seed)
    state = torch.randn(1, 4, size[1] // 8, size[0] // 8, generator=generator) * scheduler.init_noise_sigma
    velocity, terms = config.prediction_type == "v_prediction", []

    def epsilon(x, t, alpha, text):
        output = pipe.unet(x, t, text).sample
        return alpha**0.5 * output + (1 - alpha) ** 0.5 * x if velocity else output

    for step, t in enumerate(scheduler.timesteps):
        x = scheduler.scale_model_input(state, t)
        alpha = (
            scheduler.alphas_cumprod[t]
            if sampler in ("ddim", "ddpm")
            else 1 / (1 + scheduler.sigmas[step] ** 2)
        )
        e_u, e_c = epsilon(x, t, alpha, unconditional), epsilon(x, t, alpha, conditional)
        clean = (x - (1 - alpha) ** 0.5 * e_u) / alpha**0.5
        threshold = 0.6 * (1 + 0.6 * math.cos(math.pi * float(t) / 2000))
        term = 0 if kept is None else kept[step]
        for attention, scale in zip(maps, scales, strict=False):
            scale *= 1 if weights is None else weights[step]
            # Several maps in one term are merged: their masks' mean degrades the latent.
            masks = torch.from_numpy(attention > threshold)[..., ::8, ::8].float()
            mask = masks.mean(0) if masks.ndim == 3 else masks
            degraded = x + alpha**0.5 * mask * (gaussian_blur(clean, 9, 1.0) - clean)
            term = term + scale / 2 * (
                e_u - epsilon(degraded, t, alpha, conditional if released else unconditional)
            )
        terms.append(term)
        guided = e_u + 7.5 * (e_c - e_u) + term
        output = (guided - (1 - alpha) ** 0.5 * x) / alpha**0.5 if velocity else guided
        state = scheduler.step(output, t, state, generator=generator).prev_sample
    return state, terms


def null_text(pipe, prompt, latent, steps):
    """DDIM inversion, null-text optimisation, and the sampling that follows. Returns the last latent."""
    forward = SCHEDULERS["ddim"](pipe.scheduler.config)
    backward = diffusers.DDIMInverseScheduler.from_config(forward.config)
    for scheduler in forward, backward:
        scheduler.set_timesteps(steps)
    conditional, embedding = pipe.encode_prompt(prompt, "cpu", 1, True)
    path = [latent]
    for t in backward.timesteps:
        path.append(backward.step(pipe.unet(path[-1], t, conditional).sample, t, path[-1]).prev_sample)

    def guided_step(x, t, embedding):
        e_u, e_c = (pipe.unet(x, t, text).sample for text in (embedding, conditional))
        return forward.step(e_u + 7.5 * (e_c - e_u), t, x).prev_sample

    x = path.pop()
    for step, t in enumerate(forward.timesteps):
        i, target, embedding = step * 50 / steps, path.pop(), embedding.clone().requires_grad_()
        adam = torch.optim.Adam([embedding], lr=0.01 * (1 - i / 100))
        for _ in range(10):
            loss = torch.nn.functional.mse_loss(guided_step(x, t, embedding), target)
            adam.zero_grad()
            loss.backward()
            adam.step()
            if loss < 1e-5 + 2e-5 * i:
                break
        embedding = embedding.detach()
        x = guided_step(x, t, embedding)
    return x
