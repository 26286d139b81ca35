"""Folders of rendered scenes, and small random networks in the layouts of the real ones."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from transformers import (
    BitImageProcessor,
    CLIPConfig,
    CLIPImageProcessor,
    CLIPModel,
    CLIPProcessor,
    Dinov2Config,
    Dinov2Model,
)

from hoifast.cli import main
from hoifast.evaluation.interactions import recognise
from hoifast.evaluation.models import Models
from tests.support.checkpoints import clip, letter_tokenizer, perturbed
from tools.mini.render.scene import develop, lay_out
from tools.mini.render.shapes import Part

CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}


def hoifast(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def mini(**options):
    return Models(mini=True, device="cpu", **options)


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def refusal(*arguments):
    (line,) = hoifast(*arguments, code=2).stderr.splitlines()
    return line


def with_seed(seed):
    (text := PngInfo()).add_text("parameters", f"a person\nSteps: 20, Sampler: Euler, Seed: {seed}")
    return text


def write_scenes(folder, interactions, seeds, change=lambda layout, _: layout):
    """CATEGORY/SEED.png, each of a layout after `change(layout, generator)`."""
    for interaction in interactions:
        home = folder / recognise(interaction.captions[0]).name
        home.mkdir(parents=True)
        for seed in seeds:
            random = np.random.default_rng(seed)
            scene = develop(change(lay_out(random, interaction), random))
            Image.fromarray(scene.image).save(home / f"{seed}.png", pnginfo=with_seed(seed))
    return folder


def broken_limbs(layout, random):
    limbs = (Part.NEAR_ARM, Part.FAR_ARM, Part.NEAR_LEG, Part.FAR_LEG)
    shapes = [
        replace(s, points=s.points + random.normal(0, 9, s.points.shape)) if s.part in limbs else s
        for s in layout.shapes
    ]
    return replace(layout, shapes=shapes)


def displaced_object(layout, _):
    """Moves the object 20 px sideways, away from the person's hips."""
    centre = np.concatenate([s.points for s in layout.shapes if s.part == Part.OBJECT]).mean(0)
    shift = [20 * np.sign(centre[0] - layout.joints[11:13, 0].mean()), 0]
    shapes = [replace(s, points=s.points + shift) if s.part == Part.OBJECT else s for s in layout.shapes]
    return replace(layout, shapes=shapes)


def write_clip(folder, seed=0):
    torch.manual_seed(seed)
    tokenizer = letter_tokenizer()
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = CLIPConfig(
        text_config={**clip(16, 1, 2), "vocab_size": len(tokenizer), **ends},
        vision_config={**clip(16, 1, 2), "image_size": 32, "patch_size": 8},
        projection_dim=12,
    )
    perturbed(CLIPModel(config)).save_pretrained(folder)
    CLIPProcessor(CLIPImageProcessor(**CROP), tokenizer).save_pretrained(folder)
    return folder


def write_dino(folder, width=16):
    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=width, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8
    )
    perturbed(Dinov2Model(config)).save_pretrained(folder)
    BitImageProcessor(**CROP).save_pretrained(folder)
    return folder
