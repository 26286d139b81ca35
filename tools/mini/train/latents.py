"""Pools of encoded scenes. Encoding costs as much as a U-Net's training step, so it is done once."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from numpy.typing import NDArray

from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import SIZE, Scene, box_of
from tools.mini.train.batches import images_of, random_scenes, to_signed
from tools.mini.train.loop import Pool, Run
from tools.mini.train.vae import FACTOR, encode, standardised_vae

_CHUNK = 8


def _encoded(run: Run, vae: AutoencoderKL, scenes: list[Scene]) -> Pool:
    objects = torch.from_numpy(np.stack([scene.object_mask for scene in scenes]))
    return {
        "latents": encode(run, vae, to_signed(images_of(scenes))),
        "interaction": torch.tensor([INTERACTIONS.index(scene.interaction) for scene in scenes]),
        "object": F.avg_pool2d(objects[:, None].float(), FACTOR),
    }


def _hole(scene: Scene) -> NDArray[np.bool_]:
    """What users ask to repaint: the object, the person, both, some other box, or everything."""
    person, thing = box_of(scene.person_mask), box_of(scene.object_mask)
    anywhere = torch.randint(SIZE, (2, 2)).sort(dim=0).values.flatten().tolist()
    choices = ([thing], [person], [person, thing], [anywhere], [(0, 0, SIZE, SIZE)])
    hole = np.zeros((SIZE, SIZE), bool)
    for box in choices[torch.tensor([0.42, 0.12, 0.25, 0.18, 0.03]).multinomial(1)]:
        corners = np.reshape(box, (2, 2))
        growth = 1 + 0.6 * torch.rand(2, 2).numpy()
        grown = corners.mean(axis=0) + growth * (corners - corners.mean(axis=0))
        (left, top), (right, bottom) = np.rint(grown).clip(0, SIZE).astype(int)
        hole[top:bottom, left:right] = True
    return hole


def _encoded_with_holes(run: Run, vae: AutoencoderKL, scenes: list[Scene]) -> Pool:
    holes = torch.from_numpy(np.stack([_hole(scene) for scene in scenes]))[:, None]
    known = encode(run, vae, to_signed(images_of(scenes)) * ~holes)
    mask = holes[..., ::FACTOR, ::FACTOR].to(known)  # diffusers shrinks the mask by nearest neighbour
    return {**_encoded(run, vae, scenes), "context": torch.cat([mask, known], dim=1)}


def _pool(run: Run, name: str, count: int, make: Callable[[Run, AutoencoderKL, list[Scene]], Pool]) -> Pool:
    def fill() -> Pool:
        vae = standardised_vae(run)
        torch.manual_seed(count)  # the same scenes whether or not the VAE's moments were cached
        chunks = [make(run, vae, random_scenes(_CHUNK)) for _ in range(0, run.scaled(count), _CHUNK)]
        return {key: torch.cat([chunk[key] for chunk in chunks]) for key in chunks[0]}

    return run.cached(name, fill)


def generation_pool(run: Run) -> Pool:
    return _pool(run, "generate-latents", 24000, _encoded)


def inpainting_pool(run: Run) -> Pool:
    return _pool(run, "inpaint-latents", 10000, _encoded_with_holes)
