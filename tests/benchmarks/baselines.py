"""PIBG and IIR on diffusers, with the `standard` preset's mathematics: what hoifast is timed against.

They share only hoifast's reading of a scene and its pasting of a crop. PIBG never waits for the device.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DDIMInverseScheduler, DDIMScheduler, DPMSolverMultistepScheduler

from hoifast import Guidance
from hoifast.imaging.crop import Crop

GUIDANCE_SCALE, NULL_TEXT_UPDATES = 7.5, 10
OFFSET_STEPS = 5  # of direct inversion in one batch on a GPU: it divides 10 and 50, so one shape is compiled
PIBG = Guidance()
WEIGHTS = PIBG.pose_scale / 2, PIBG.interaction_scale / 2


class Baseline:
    """One job. By default each degraded latent is run with both prompts, as the authors' code does.

    `tuned` runs the two in one batch, with only the prompt that is needed. `fast` is what hoifast's does to
    PIBG: DPM-Solver++ on Karras's sigmas, and one evaluation at the mean of the degraded latents.
    """

    def __init__(self, networks, perceiver, prompts, steps, *, tuned=True, fast=False, size=None):
        self.networks, self.perceiver, self.prompts = networks, perceiver, prompts
        self.tuned, self.fast, self.size = tuned, fast, size or (networks.size,) * 2
        config = networks.pipeline.scheduler.config
        self.up = DDIMInverseScheduler.from_config(config, clip_sample=False)
        self.down = DDIMScheduler.from_config(config, clip_sample=False)
        if fast:
            self.down = DPMSolverMultistepScheduler.from_config(config, use_karras_sigmas=True)
        self.down.set_timesteps(steps)
        self.up.set_timesteps(steps)
        # The scheduler gets each timestep from the host, and the U-Net from the device.
        timesteps = self.down.timesteps
        self.times = dict(zip(timesteps.tolist(), timesteps.to(networks.device), strict=True))
        alphas = 1 / (1 + self.down.sigmas[:-1] ** 2) if fast else self.down.alphas_cumprod[timesteps]
        self.alphas = dict(zip(self.times, alphas.tolist(), strict=True))
        offsets = torch.arange(PIBG.blur_size, device=networks.device) - PIBG.blur_size // 2
        taps = torch.softmax(-0.5 * (offsets / PIBG.blur_sigma) ** 2, 0)
        self.blur = torch.outer(taps, taps).repeat(4, 1, 1, 1)
        with torch.no_grad():
            self.empty, self.conditional = networks.prompts(prompts)
        self.evaluations = self.updates = 0  # of the U-Net, a latent each, and of null-text embeddings

    @torch.no_grad()
    def drafts(self):
        """Image k has seed k."""
        return self._sample(self._noise())

    @torch.no_grad()
    def generate(self, drafts=None):
        """The drafts, which are made unless they are given, and the guided images."""
        drafts = drafts or self.drafts()
        return drafts, self._sample(self._noise(), self._maps(self._detect(drafts)))

    @torch.no_grad()
    def rounds(self, count, inversion):
        """The paper's loop, which inverts before every round and scores after it. Returns every image."""
        images = self.drafts()
        scenes = self._detect(images)
        for _ in range(count):
            images += self._improve(images[-1], self._maps(scenes), inversion)
            scenes = self._detect(images[-1:])
        return images

    @torch.no_grad()
    def refine(self, photo, inversion):
        """One round on a photo of the model's size. Only what is guided may change."""
        self.networks.check(self.networks.pixels(photo))
        maps = self._maps(self._detect([photo]))
        region = torch.stack([mask for t in self.times for mask in self._masks(maps, t)]).any(0)
        (image,) = self._improve(photo, maps, inversion, region)
        return (
            Crop(photo, (0, 0, *photo.size), [photo.size])
            .lay_back(image, region[0, 0].cpu().numpy())
            .render()
        )

    def _noise(self):
        width, height = (side // self.networks.pipeline.vae_scale_factor for side in self.size)
        generators = [torch.Generator().manual_seed(seed) for seed in range(len(self.prompts))]
        noise = torch.stack([torch.randn(4, height, width, generator=each) for each in generators])
        return noise.to(self.networks.device)

    def _detect(self, images):
        pixels = torch.from_numpy(np.stack(images)).to(self.networks.device).permute(0, 3, 1, 2)
        return self.perceiver.detect_scenes(pixels, self.prompts, [PIBG] * len(images))

    def _unet(self, latents, t, contexts):
        """One call on a list of batches, and its output as such a list. `t` may be a tensor, one a row."""
        self.evaluations += sum(map(len, latents))
        times = t if torch.is_tensor(t) else self.times[t]
        return self.networks.unet(torch.cat(latents), times, torch.cat(contexts)).chunk(len(latents))

    def _sample(self, x, maps=None, null_texts=None, corrected=lambda t, x: x):
        self.down.set_timesteps(len(self.times))  # a multistep solver forgets the last pass
        for t in self.times:
            empty = null_texts[t] if null_texts else self.empty
            unconditional, conditional = self._unet([x, x], t, [empty, self.conditional])
            epsilon = _guided(unconditional, conditional)
            if maps:
                degraded = self._degrade(x, unconditional, t, maps)
                if self.fast:
                    outputs = (
                        self._unet([degraded[0].lerp(degraded[1], WEIGHTS[1] / sum(WEIGHTS))], t, [empty]) * 2
                    )
                elif self.tuned:
                    outputs = self._unet(degraded, t, [empty, empty])
                else:
                    outputs = [self._unet([y, y], t, [empty, self.conditional])[0] for y in degraded]
                for weight, output in zip(WEIGHTS, outputs, strict=True):
                    epsilon = epsilon + weight * (unconditional - output)
            x = corrected(t, self.down.step(epsilon, t, x).prev_sample)
        return self.networks.images(x)

    def _maps(self, scenes):
        return [
            torch.stack([self._map(scene.pose_points, PIBG.pose_variance) for scene in scenes]),
            torch.stack([self._map(scene.interaction_points, PIBG.interaction_variance) for scene in scenes]),
        ]

    def _map(self, points, variance):
        """An attention map over its maximum, at the pixels that the latent's take."""
        (width, height), device = self.size, self.networks.device
        x, y, weight = torch.from_numpy(points).to(device).T[..., None, None]
        columns, rows = torch.arange(width, device=device), torch.arange(height, device=device)[:, None]
        squared = (columns - x) ** 2 + (rows - y) ** 2
        attention = (weight * torch.exp(-squared / (2 * variance * width * height / 512**2))).sum(0)
        factor = self.networks.pipeline.vae_scale_factor
        return attention[None, ::factor, ::factor] / attention.max()

    def _masks(self, maps, t):
        threshold = PIBG.threshold * (1 + PIBG.threshold_swing * math.cos(math.pi * t / 2000))
        return [attention > threshold for attention in maps]

    def _degrade(self, x, unconditional, t, maps):
        alpha = self.alphas[t]
        clean = (x - math.sqrt(1 - alpha) * unconditional) / math.sqrt(alpha)
        blurred = F.conv2d(F.pad(clean, [PIBG.blur_size // 2] * 4, "reflect"), self.blur, groups=4)
        return [x + mask * math.sqrt(alpha) * (blurred - clean) for mask in self._masks(maps, t)]

    def _improve(self, image, maps, inversion, region=None):
        """DDIM inversion, the repair of its error, and a guided pass. Only `region` leaves the path."""
        path = self.networks.posterior(self.networks.pixels(image))[:1]
        for t in reversed(self.times):
            (epsilon,) = self._unet(path[-1:], t, [self.conditional])
            path.append(self.up.step(epsilon, t, path[-1]).prev_sample)
        starts, targets = (dict(zip(self.times, each, strict=False)) for each in (path[::-1], path[-2::-1]))
        null_texts, offsets = {}, dict.fromkeys(self.times, 0)
        if inversion == "direct":
            offsets = dict(self._offsets(starts, targets))
        else:
            embedding, x = self.empty, path[-1]
            for index, t in enumerate(self.times):
                embedding, x = self._null_text(embedding, x, t, targets[t], 50 * index / len(self.times))
                null_texts[t] = embedding

        def corrected(t, x):
            return x + offsets[t] if region is None else torch.where(region, x + offsets[t], targets[t])

        return self._sample(path[-1], maps, null_texts, corrected)

    def _offsets(self, starts, targets):
        """Direct inversion: by how much each step misses the path."""
        steps, size = list(self.times), OFFSET_STEPS if self.networks.device.type == "cuda" else 1
        for first in range(0, len(steps), size):
            batch = steps[first : first + size]
            x, times = torch.cat([starts[t] for t in batch]), torch.stack([self.times[t] for t in batch])
            contexts = [each.expand(len(batch), -1, -1) for each in (self.empty, self.conditional)]
            for t, epsilon in zip(
                batch, _guided(*self._unet([x, x], times.repeat(2), contexts)), strict=True
            ):
                yield t, targets[t] - self.down.step(epsilon[None], t, starts[t]).prev_sample

    def _null_text(self, embedding, x, t, target, i):
        """One step's embedding and the latent that it leads to. `i` is the step's place among 50."""
        (conditional,) = self._unet([x], t, [self.conditional])

        def following(unconditional):
            return self.down.step(_guided(unconditional, conditional), t, x).prev_sample

        embedding = embedding.clone().requires_grad_()
        optimiser = torch.optim.Adam([embedding], lr=0.01 * (1 - i / 100))
        for _ in range(NULL_TEXT_UPDATES):
            with torch.enable_grad():
                (output,) = self._unet([x], t, [embedding])
                loss = F.mse_loss(following(output), target)
            # Loss scaling, without which the gradient underflows in fp16.
            (slope,) = torch.autograd.grad(loss, output)
            scale = 2**-6 / slope.abs().max().clamp(min=1e-30)
            embedding.grad = torch.autograd.grad(output, embedding, scale * slope)[0] / scale
            optimiser.step()
            self.updates += 1
            if loss < 1e-5 + 2e-5 * i:
                break
        embedding = embedding.detach()
        return embedding, following(*self._unet([x], t, [embedding]))


def _guided(unconditional, conditional):
    return unconditional + GUIDANCE_SCALE * (conditional - unconditional)
