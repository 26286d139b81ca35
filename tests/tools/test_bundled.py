"""The weights in the package have learnt what docs/mini.md says of them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import StableDiffusionInpaintPipeline
from PIL import Image

from hoifast.loading.bundle import MINI
from tools.mini.audit import compare
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import box_of, render
from tools.mini.study import Reading, load_perceiver, load_pipeline, look, plan
from tools.mini.train.diffusion import RecordingAttention


@pytest.fixture(scope="module")
def perceiver():
    return load_perceiver(MINI, "cpu")


def test_the_weights_leave_room_for_an_adapter():
    assert 15e6 < sum(path.stat().st_size for path in MINI.rglob("*") if path.is_file()) < 25e6


def test_perception_doubts_what_is_spoilt_and_nothing_else(perceiver):
    found = compare(perceiver, range(300))
    soundness, confidence, error = found.joints.T
    assert error[soundness == 1].mean() < 1
    assert np.percentile(confidence[soundness == 1], 10) > 0.8
    assert np.percentile(confidence[soundness < 0.4], 75) < 0.7
    assert np.mean(found.beside["intact"]) > 0.95 and np.mean(found.beside["wrecked"]) < 0.1


def test_every_prompt_gives_its_object_beside_a_person(perceiver):
    asked, requests = plan(range(len(INTERACTIONS)))
    results = load_pipeline(MINI, "cpu").generate_many(
        [each.replace(steps=12, rounds=0) for each in requests]
    )
    for result, interaction in zip(results, asked, strict=True):
        reading = Reading.of(look(perceiver, result.image, interaction), interaction)
        assert reading.beside and reading.confidence > 0.6, interaction.captions[0]


@pytest.mark.parametrize("interaction", INTERACTIONS[::2], ids=lambda each: each.object.name)
def test_inpainting_restores_the_object_and_attends_to_it(perceiver, interaction):
    scene, hole = render(0, interaction), Image.new("L", (128, 128))
    hole.paste(255, tuple(np.add(box_of(scene.object_mask), [-4, -4, 4, 4])))
    pipe, attention = StableDiffusionInpaintPipeline.from_pretrained(MINI / "inpaint"), RecordingAttention()
    pipe.unet.set_attn_processor(attention)
    prompt, generator = interaction.captions[0], torch.Generator().manual_seed(0)
    (image,) = pipe(
        prompt, Image.fromarray(scene.image), hole, num_inference_steps=12, generator=generator
    ).images

    assert np.abs(np.asarray(image, float) - scene.image)[np.asarray(hole) == 0].mean() < 8
    seen = look(perceiver, image, interaction)
    assert Reading.of(seen, interaction).beside
    # The conditional row's maps at half the latent resolution, on the prompt's last word.
    last_word = len(pipe.tokenizer.tokenize(prompt))
    heat = torch.stack([each[1, :, last_word] for each in attention.maps if each.shape[1] == 64]).mean(dim=0)
    covered = F.avg_pool2d(torch.tensor(seen.objects[0].mask)[None].float(), 16).flatten()
    assert np.corrcoef(heat, covered)[0, 1] > 0.7
