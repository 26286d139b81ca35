import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from diffusers import DiffusionPipeline
from PIL import Image

from hoifast.perception.pose import PoseModel
from hoifast.perception.segmenter import Segmenter
from tools.mini.__main__ import main
from tools.mini.render.scene import render
from tools.mini.train import diffusion
from tools.mini.train.batches import images_of, to_signed
from tools.mini.train.loop import Paused, Run
from tools.mini.train.muon import orthogonalise
from tools.mini.train.pose import INPUT_SIZE, PoseNet
from tools.mini.train.segmenter import SegmenterNet
from tools.mini.train.stages import STAGES
from tools.mini.train.text import TOKENS, build_tokenizer, caption_table
from tools.mini.train.vae import build_vae, standardised_vae

CPU, BUDGET = torch.device("cpu"), 1e-4  # two steps a stage


@pytest.fixture(scope="module", autouse=True)
def small_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diffusion, "_BATCH", 4)
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory, small_batches):
    work = tmp_path_factory.mktemp("mini")
    arguments = ["train", "--work", work, "--budget", BUDGET, "--device", "cpu"]
    assert CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    return Run(work, CPU, BUDGET)


def test_diffusers_runs_both_exported_pipelines(run):
    holes = {"image": Image.fromarray(render(0).image), "mask_image": Image.new("L", (128, 128), 255)}
    for name, channels, inputs in ("generate", 4, {}), ("inpaint", 9, holes):
        pipe = DiffusionPipeline.from_pretrained(run.folder / "export" / name)
        (image,) = pipe("a person", num_inference_steps=2, output_type="np", **inputs).images
        assert image.shape == (128, 128, 3) and np.isfinite(image).all()
        assert pipe.unet.conv_in.in_channels == channels
        trained = run.load(name)["average"]["unet.conv_in.weight"]
        assert torch.equal(pipe.unet.conv_in.weight, trained.half().float())


@torch.no_grad()
def test_the_onnx_files_compute_what_was_trained(run):
    pose = PoseModel.load(run.folder / "export" / "pose.onnx")
    segmenter = Segmenter(run.folder / "export" / "segmenter.onnx")
    crops, images = torch.randn(3, 3, *INPUT_SIZE), torch.rand(3, 3, 128, 128)
    torch.testing.assert_close(pose.network(crops), run.trained("pose", PoseNet())(crops), atol=1e-4, rtol=0)
    logits = run.trained("segmenter", SegmenterNet())(images)
    torch.testing.assert_close(segmenter.network(images)[0], logits, atol=1e-4, rtol=0)
    assert {"person", "sports ball"} < set(segmenter.labels)


@pytest.mark.parametrize("stage", STAGES)
def test_a_resumed_stage_equals_an_unbroken_one(run, stage, tmp_path):
    for name in {"vae", "generate"} - {stage}:
        shutil.copy(run.path(name), tmp_path)
    train, steps = STAGES[stage]
    with pytest.raises(Paused):
        train(Run(tmp_path, CPU, BUDGET, deadline=0), run.scaled(steps))
    resumed = Run(tmp_path, CPU, BUDGET)
    halfway = resumed.load(stage)
    train(resumed, run.scaled(steps))
    assert (halfway["step"], resumed.load(stage)["step"]) == (1, 2)
    expected = run.load(stage)["average"]
    torch.testing.assert_close(resumed.load(stage)["average"], expected, atol=0, rtol=0)
    assert not all(torch.equal(halfway["average"][key], expected[key]) for key in expected)


def test_a_stage_names_the_one_that_it_needs(tmp_path):
    outcome = CliRunner().invoke(main, ["train", "pose", "--work", str(tmp_path)])
    assert outcome.exit_code == 1 and "train the stage 'vae' first" in outcome.output


@torch.no_grad()
def test_standardising_the_latents_keeps_the_reconstruction(run):
    images = to_signed(images_of([render(0), render(1)]))
    before, after = run.trained("vae", build_vae()), standardised_vae(run)
    decoded = [
        vae(images, True, generator=torch.Generator().manual_seed(0)).sample for vae in (before, after)
    ]
    torch.testing.assert_close(*decoded, atol=1e-3, rtol=0)
    latents = after.encode(images).latent_dist.mean * after.config.scaling_factor
    assert latents.std(dim=(0, 2, 3)).tolist() == pytest.approx([1] * 4, abs=0.3)


def test_orthogonalise_flattens_the_singular_values():
    matrices = torch.randn(2, 40, 16, generator=torch.Generator().manual_seed(0)) * torch.logspace(
        0, -1.5, 16
    )
    values = torch.linalg.svdvals(orthogonalise(matrices))
    assert 0.6 < values.min() < values.max() < 1.25


def test_the_tokenizer_knows_the_captions_and_spells_anything_else():
    tokenizer = build_tokenizer()
    assert len(tokenizer.tokenize("A photo of a person kicking a sports ball")) == 9
    text = "zebra café 自転車 🚲"
    assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text


def test_a_tenth_of_the_captions_are_empty_and_the_rest_name_the_object():
    ids, names_object = caption_table(500)
    assert ids.shape[-1] == TOKENS
    empty = ids[..., 1] == build_tokenizer().eos_token_id
    assert empty.float().mean() == pytest.approx(0.1, abs=0.02)
    assert names_object.any(dim=-1)[~empty].float().mean() > 0.99
    assert not names_object[empty].any()
