"""PIBG and IIR on diffusers, with the `standard` preset's mathematics: what hoifast is timed against.

They share only hoifast's reading of a scene (weak joints and contacts). PIBG never waits for the device.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DDIMInverseScheduler, DDIMScheduler
from PIL import Image

from hoifast import Guidance

GUIDANCE_SCALE, NULL_TEXT_UPDATES = 7.5, 10
PIBG = Guidance()


class Peer:
    """One job. By default each degraded latent is run with both prompts, as the authors' code does.

    `tuned` runs the two in one batch, with only the prompt that is needed.
    """

    def __init__(self, networks, perceiver, prompts, steps, *, tuned=False):
        self.networks, self.perceiver, self.prompts, self.tuned = networks, perceiver, prompts, tuned
        config = networks.pipeline.scheduler.config
        self.down = DDIMScheduler.from_config(config, clip_sample=False)
        self.up = DDIMInverseScheduler.from_config(config, clip_sample=False)
        self.down.set_timesteps(steps)
        self.up.set_timesteps(steps)
        # The scheduler gets each timestep from the host, and the U-Net from the device.
        timesteps = self.down.timesteps
        self.times = dict(zip(timesteps.tolist(), timesteps.to(networks.device), strict=True))
        offsets = torch.arange(PIBG.blur_size, device=networks.device) - PIBG.blur_size // 2
        taps = torch.softmax(-0.5 * (offsets / PIBG.blur_sigma) ** 2, 0)
        self.blur = torch.outer(taps, taps).repeat(4, 1, 1, 1)
        with torch.no_grad():
            self.empty, self.conditional = networks.prompts(prompts)
        self.evaluations = self.updates = 0  # of the U-Net, a latent each, and of null-text embeddings

    @torch.no_grad()
    def generate(self):
        """The drafts and the guided images. Image k has seed k."""
        noise = self._noise()
        drafts = self._sample(noise)
        return drafts, self._sample(noise, self._look(drafts))

    @torch.no_grad()
    def rounds(self, count):
        """The paper's loop, which inverts before every round and scores after it. Returns every image."""
        images = self._sample(self._noise())
        scenes = self._look(images)
        for _ in range(count):
            images += self._improve(images[-1], scenes)
            scenes = self._look(images[-1:])
        return images

    @torch.no_grad()
    def refine(self, photo):
        image = photo.resize((self.networks.size,) * 2, Image.Resampling.LANCZOS)
        return self._improve(image, self._look([image]))[0]

    def _noise(self):
        cells = self.networks.pipeline.unet.config.sample_size
        generators = [torch.Generator().manual_seed(seed) for seed in range(len(self.prompts))]
        noise = torch.stack([torch.randn(4, cells, cells, generator=each) for each in generators])
        return noise.to(self.networks.device)

    def _look(self, images):
        pixels = torch.from_numpy(np.stack(images)).to(self.networks.device).permute(0, 3, 1, 2)
        return self.perceiver.detect_scenes(pixels, self.prompts, [PIBG] * len(images))

    def _unet(self, latents, t, contexts):
        """One call on a list of batches, and its output as such a list."""
        self.evaluations += sum(map(len, latents))
        return self.networks.unet(torch.cat(latents), self.times[t], torch.cat(contexts)).chunk(len(latents))

    def _sample(self, x, scenes=None, null_texts=None):
        maps = scenes and [
            torch.stack([self._map(scene.pose_points, PIBG.pose_variance) for scene in scenes]),
            torch.stack([self._map(scene.interaction_points, PIBG.interaction_variance) for scene in scenes]),
        ]
        for t in self.times:
            empty = null_texts[t] if null_texts else self.empty
            unconditional, conditional = self._unet([x, x], t, [empty, self.conditional])
            epsilon = unconditional + GUIDANCE_SCALE * (conditional - unconditional)
            if maps:
                degraded = self._degrade(x, unconditional, t, maps)
                if self.tuned:
                    outputs = self._unet(degraded, t, [empty, empty])
                else:
                    outputs = [self._unet([y, y], t, [empty, self.conditional])[0] for y in degraded]
                for scale, output in zip((PIBG.pose_scale, PIBG.interaction_scale), outputs, strict=True):
                    epsilon = epsilon + scale / 2 * (unconditional - output)
            x = self.down.step(epsilon, t, x).prev_sample
        return self.networks.images(x)

    def _map(self, points, variance):
        """An attention map over its maximum, at the pixels that latent cells take."""
        size, device = self.networks.size, self.networks.device
        x, y, weight = torch.from_numpy(points).to(device).T[..., None, None]
        pixels = torch.arange(size, device=device)
        squared = (pixels - x) ** 2 + (pixels[:, None] - y) ** 2
        attention = (weight * torch.exp(-squared / (2 * variance * (size / 512) ** 2))).sum(0)
        factor = self.networks.pipeline.vae_scale_factor
        return attention[None, ::factor, ::factor] / attention.max()

    def _degrade(self, x, unconditional, t, maps):
        alpha = float(self.down.alphas_cumprod[t])
        clean = (x - math.sqrt(1 - alpha) * unconditional) / math.sqrt(alpha)
        blurred = F.conv2d(F.pad(clean, [PIBG.blur_size // 2] * 4, "reflect"), self.blur, groups=4)
        change = math.sqrt(alpha) * (blurred - clean)
        threshold = PIBG.threshold * (1 + PIBG.threshold_swing * math.cos(math.pi * t / 2000))
        return [x + (attention > threshold) * change for attention in maps]

    def _improve(self, image, scenes):
        """DDIM inversion, null-text optimisation, and a guided pass."""
        path = [self.networks.latent(image)]
        for t in reversed(self.times):
            (epsilon,) = self._unet(path[-1:], t, [self.conditional])
            path.append(self.up.step(epsilon, t, path[-1]).prev_sample)
        x = start = path.pop()
        embedding, null_texts = self.empty.float(), {}
        for index, t in enumerate(self.times):
            embedding, x = self._null_text(embedding, x, t, path.pop(), 50 * index / len(self.times))
            null_texts[t] = embedding
        return self._sample(start, scenes, null_texts)

    def _null_text(self, embedding, x, t, target, i):
        """One step's embedding and the latent that it leads to. `i` is the step's place among 50."""
        (conditional,) = self._unet([x], t, [self.conditional])

        def following(unconditional):
            epsilon = unconditional + GUIDANCE_SCALE * (conditional - unconditional)
            return self.down.step(epsilon, t, x).prev_sample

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
