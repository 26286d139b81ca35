"""The pool of spoilt scenes that the pose model and the segmenter learn from."""

import numpy as np
import torch
from torch import Tensor

from tools.mini.render.defects import spoil
from tools.mini.render.interactions import CATEGORIES, PERSON
from tools.mini.render.scene import Scene, box_of
from tools.mini.train.batches import images_of, random_seeds, to_bytes, to_signed
from tools.mini.train.loop import Pool, Run
from tools.mini.train.vae import decode, encode, standardised_vae

LABELS = ["background", *(category.name for category in CATEGORIES)]
_CHUNK = 8


def class_map(scene: Scene) -> np.ndarray:
    """Each pixel's index in LABELS, [H, W]."""
    person, thing = LABELS.index(PERSON.name), LABELS.index(scene.interaction.object.name)
    return (person * scene.person_mask + thing * scene.object_mask).astype(np.uint8)


def spoilt_pool(run: Run) -> Pool:
    """On the host. Half of the images have been through the VAE, as every generated image has."""

    @torch.no_grad()
    def fill() -> Pool:
        vae = standardised_vae(run)
        torch.manual_seed(1)  # the same scenes whether or not the VAE's moments were cached
        spoilt = [spoil(seed) for seed in random_seeds(run.scaled(12000))]
        scenes = [each.scene for each in spoilt]
        images = images_of(scenes)
        for chunk in images[: len(images) // 2].split(_CHUNK):
            with run.autocast():
                chunk.copy_(to_bytes(decode(vae, encode(run, vae, to_signed(chunk)))))
        boxes = [box_of(scene.person_mask) if scene.person_mask.any() else (0, 0, 0, 0) for scene in scenes]
        return {
            "images": images,
            "classes": torch.from_numpy(np.stack([class_map(scene) for scene in scenes])),
            "boxes": torch.tensor(boxes),
            "joints": torch.from_numpy(np.stack([scene.joints[:, :2] for scene in scenes])),
            "soundness": torch.from_numpy(np.stack([each.soundness for each in spoilt])).float(),
        }

    return run.cached("spoilt-scenes", fill, device="cpu")


def recoloured(images: Tensor, deviation: float) -> Tensor:
    """Varies the contrast and the tint of `images`, whose values are centred and spread by `deviation`."""
    gain = (
        0.1 * torch.randn_like(images[:, :1, :1, :1]) + 0.03 * torch.randn_like(images[:, :, :1, :1])
    ).exp()
    return torch.addcmul(0.1 * deviation * torch.randn_like(gain), images, gain)
