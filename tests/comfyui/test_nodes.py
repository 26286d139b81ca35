"""The nodes against a stand-in for ComfyUI."""

import sys

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionPipeline
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.functional import gaussian_blur

import hoifast
from hoifast.repairing.records import MAX_REPAINTS
from tests.comfyui import stand_in
from tests.comfyui.helpers import FIXED, MINI, PHOTO, SIDE, example, fixed_maps, plain_latent, write_models
from tests.comfyui.stand_in import Model, Vae, conditioning
from tests.support.checkpoints import random_pipeline
from tests.support.compare import relative_error

PROMPT, SEED, STEPS = "a person riding a horse", 3, 4
PHOTO_PROMPT = "a photo of a person carrying a suitcase"
DRAFT = torch.zeros(1, SIDE, SIDE, 3)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    write_models(folder := tmp_path_factory.mktemp("models") / "hoifast")
    return folder


@pytest.fixture(scope="module")
def package(models):
    path, modules = list(sys.path), set(sys.modules)
    with torch.inference_mode():
        yield stand_in.load_nodes(stand_in.NODES, models.parent)
    sys.path[:] = path
    for name in set(sys.modules) - modules:
        if name.partition(".")[0] in ("comfy", "folder_paths", "nodes", "hoifast_nodes"):
            del sys.modules[name]


@pytest.fixture(scope="module")
def tiny():
    return random_pipeline()


@pytest.fixture(scope="module")
def mini():
    return StableDiffusionPipeline.from_pretrained(stand_in.NODES.parent / "hoifast/mini/generate")


def sample(model, cfg=7.5, batch=1, negative=True):
    prompts = conditioning(model.pipe, PROMPT), conditioning(model.pipe, "") if negative else None
    empty = {"samples": torch.zeros(batch, 4, SIDE // 8, SIDE // 8)}
    return stand_in.common_ksampler(model, SEED, STEPS, cfg, "euler", "simple", *prompts, empty)[0]["samples"]


def box(x1, y1, x2, y2, size=(SIDE, SIDE)):
    mask = torch.zeros(1, *size)
    mask[:, y1:y2, x1:x2] = 1
    return mask


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_pibg_from_a_draft_equals_the_plain_implementation(package, models, prediction):
    model = Model(random_pipeline(scheduler={"prediction_type": prediction}))
    guided, summary = package.PibgNode().patch(model, 3.0, 2.0, draft=DRAFT, object="horse", **FIXED)
    expected = plain_latent(model.pipe, PROMPT, SEED, STEPS, maps=fixed_maps(models), scales=(3, 2))
    assert relative_error(sample(guided), expected) < 1e-5 < 1e-3 < relative_error(sample(model), expected)
    assert summary == "Guides the pose and the interaction."


def test_pibg_on_a_flow_model_adds_the_papers_term_to_the_noise(package, tiny):
    """Its latents are (1 − σ)·x₀ + σ·ε, and these have an axis of frames, as Qwen-Image's do."""
    sigma, model, mask = 0.7, Model(tiny), box(2, 3, 9, 12, (16, 16))
    model.denoised = lambda latents, sigma, conditioning: latents.roll(1, -1).tanh()
    model.noise_scaling = lambda sigma, noise, clean: sigma * noise + (1 - sigma) * clean
    x = torch.randn(1, 16, 1, 16, 16, generator=torch.Generator().manual_seed(0))

    def noise(latents, denoised):
        return (latents - (1 - sigma) * denoised) / sigma

    clean = model.denoised(x, 0, 0)
    degraded = x + (1 - sigma) * mask * (gaussian_blur(clean[0], 9, 1.0) - clean)
    guided, _ = package.PibgNode().patch(model, 3.0, 1.0, pose_mask=mask)
    (guide,) = guided.model_options["sampler_post_cfg_function"]
    step = {"model": model, "model_options": {}, "uncond": [], "input": x, "sigma": torch.tensor([sigma])}
    result = guide(step | {"uncond_denoised": clean, "denoised": 2 * clean})
    term = 3 / 2 * (noise(x, clean) - noise(degraded, model.denoised(degraded, 0, 0)))
    assert relative_error(noise(x, result) - noise(x, 2 * clean), term) < 1e-5


def test_pibg_takes_masks_of_any_size_and_opacity(package, tiny):
    pose, interaction = box(16, 32, 64, 96), box(64, 0, 128, 32)
    given = {"pose_mask": 0.3 * pose[0], "interaction_mask": interaction[:, ::2, ::2]}
    guided, _ = package.PibgNode().patch(Model(tiny), 1.0, 2.0, **given)
    expected = plain_latent(
        tiny, PROMPT, SEED, STEPS, maps=torch.cat([pose, interaction]).numpy(), scales=(1, 2)
    )
    assert relative_error(sample(guided), expected) < 1e-5


def test_pibg_guides_each_picture_by_its_own_mask_and_skips_an_empty_term(package, tiny):
    masks = torch.cat([0 * box(0, 0, 1, 1), box(0, 0, 64, 64)])
    guided, _ = package.PibgNode().patch(model := Model(tiny), 1.0, 1.0, pose_mask=masks)
    (first, second), evaluations = sample(guided, cfg=1, batch=2), len(model.evaluations)
    drafts = sample(model, cfg=1, batch=2)
    assert relative_error(first, drafts[0]) < 1e-5 < 1e-3 < relative_error(second, drafts[1])
    assert evaluations == 3 * STEPS


def test_pibg_with_nothing_to_guide_gives_the_model_back_and_says_why(package, tiny):
    patch, model = package.PibgNode().patch, Model(tiny)
    assert patch(model, 1.0, 1.0, pose_mask=torch.zeros(1, 64, 64))[0] is model
    assert patch(model, 0.0, 1.0, pose_mask=torch.ones(1, 64, 64))[0] is model
    guided, summary = patch(model, 1.0, 1.0, draft=DRAFT + 1, **MINI)
    assert guided is model and "No person was found" in summary


def test_pibg_says_what_to_connect(package, tiny):
    patch, model, mask = package.PibgNode().patch, Model(tiny), box(0, 0, 64, 64)
    for where in {}, {"draft": DRAFT, "pose_mask": mask}:
        with pytest.raises(ValueError, match="either a draft, or masks"):
            patch(model, 1.0, 1.0, **where)
    with pytest.raises(ValueError, match="2 pictures for a batch of 3"):
        sample(patch(model, 1.0, 1.0, pose_mask=torch.cat([mask, mask]))[0], batch=3)
    with pytest.raises(ValueError, match="needs a negative conditioning"):
        sample(patch(model, 1.0, 1.0, pose_mask=mask)[0], negative=False)
    with pytest.raises(hoifast.InputError, match=r"segmenter\.onnx is not a SimCC model"):
        patch(model, 1.0, 1.0, draft=DRAFT, **FIXED | {"pose_model": "segmenter.onnx"})


@pytest.mark.parametrize("name", ["repair", "pibg"])
def test_an_example_fills_its_node_with_what_is_declared(package, name):
    classes = package.NODE_CLASS_MAPPINGS
    (node,) = example(name, lambda kind: classes[kind].INPUT_TYPES() if kind in classes else None).values()
    kind = classes[node["class_type"]]
    declared = kind.INPUT_TYPES()
    assert declared["required"].keys() <= node["inputs"].keys()
    for key, (accepted, options) in (declared["required"] | declared["optional"]).items():
        assert options["tooltip"]
        assert not isinstance(accepted, list) or node["inputs"][key] in accepted
        assert key == "object" or "default" not in options or node["inputs"][key] == options["default"]
    assert len(kind.RETURN_TYPES) == len(kind.RETURN_NAMES) == len(kind.OUTPUT_TOOLTIPS)


@pytest.fixture(scope="module")
def repair(package, mini):
    settings = {"model": Model(mini), "vae": Vae(mini), "seed": 0, "steps": 4, "cfg": 4.0, "denoise": 0.6}
    settings |= {"positive": conditioning(mini, PHOTO_PROMPT), "negative": conditioning(mini, "")}
    settings |= {"sampler_name": "euler", "scheduler": "simple", "candidates": 2, "size": SIDE, **MINI}
    return lambda image, **changes: package.RepairNode().repair(
        image, **settings | {"uncropped": False} | changes
    )


def photo():
    return torch.from_numpy(np.array(Image.open(PHOTO)))[None] / 255


def test_repair_gives_every_candidate_of_every_limb(repair):
    best, changed, candidates, summary = repair(photo(), candidates=4, steps=6, uncropped=True)
    assert summary.startswith("repaired") and any(torch.equal(each, best) for each in candidates)
    assert torch.equal(changed > 0, (best != photo()).any(-1)) and 0 < changed.mean() < 0.3
    errors = {float((each - photo()).abs().mean()) for each in candidates}
    assert len(candidates) >= 16 and len(errors) > 8 and max(errors) < 0.05  # each its own, and all faithful


@given(st.integers(40, 200), st.integers(40, 200), st.sampled_from([1, 3, 4]), st.integers(0, 2**64 - 1))
def test_repair_keeps_every_bit_outside_the_mask(package, repair, height, width, channels, seed):
    image = 1.2 * torch.rand(2, height, width, channels, generator=torch.Generator().manual_seed(seed)) - 0.1
    mask = torch.cat([box(0, 0, 0, 0, (height, width)), box(10, 5, width // 2, height, (height, width))])
    before = image.clone()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(package.repair.Painter, "__call__", _paint_it_red)
        best, changed, candidates, summary = repair(image, mask=0.3 * mask + 0.01, seed=seed, candidates=1)
    assert torch.equal(image, before) and best.shape == (2, height, width, max(channels, 3))
    assert torch.equal(best[mask == 0], image.expand_as(best)[mask == 0])
    assert torch.equal(best[..., 3:], image[..., 3:])
    assert torch.equal(changed > 0, (best != image).any(-1)) and changed[1].any()
    assert len(candidates) == 1 and "the mask is empty" in summary.splitlines()[0]


def test_repair_of_one_picture_joins_a_detectors_masks(package, repair, monkeypatch):
    monkeypatch.setattr(package.repair.Painter, "__call__", _paint_it_red)
    masks = torch.cat([box(10, 10, 40, 40), box(70, 80, 100, 120)])
    changed = repair(photo(), mask=masks)[1]
    assert all((changed * mask).any() for mask in masks) and not changed[0, masks.sum(0) == 0].any()
    assert "the mask is empty" in repair(photo(), mask=masks[:0])[3]


def test_repair_names_what_it_did_not_try(package, repair, monkeypatch):
    monkeypatch.setattr(package.repair.Painter, "__call__", _paint_it_red)
    regions = [hoifast.Region(f"spot {k}", (8 * k, 0, 8 * k + 8, 8)) for k in range(MAX_REPAINTS + 1)]
    monkeypatch.setattr(hoifast.PoseCritic, "regions", lambda self, picture: regions)
    assert repair(photo(), candidates=1)[3].endswith(f"Too many crops to try: spot {MAX_REPAINTS}")


def _paint_it_red(painter, picture, mask, box, seeds, strengths):
    return [Image.composite(Image.new("RGB", picture.size, "red"), picture, mask) for _ in seeds]


@pytest.mark.parametrize(("latent_format", "side"), [(stand_in.SD15(), 528), (object(), 1008)])
def test_repair_paints_at_the_models_size_in_whole_latent_pixels(repair, monkeypatch, latent_format, side):
    def encode(self, positive, negative, pixels, vae, mask):
        assert pixels.shape[:3] == mask.shape == (1, side, side)
        raise stand_in.Interrupted

    monkeypatch.setattr(stand_in.InpaintModelConditioning, "encode", encode)
    monkeypatch.setattr(Model, "get_model_object", lambda self, name: latent_format)
    monkeypatch.setattr(Vae, "spacial_compression_encode", lambda self: 48)
    with pytest.raises(stand_in.Interrupted):
        repair(photo(), mask=torch.ones(8, 8), size=0)


def test_repair_of_a_picture_with_no_person_paints_nothing(repair, mini):
    best, changed, candidates, summary = repair(DRAFT + 1, model=(model := Model(mini)))
    assert summary.startswith("could not be judged") and not model.evaluations
    assert torch.equal(best, DRAFT + 1) and not changed.any() and len(candidates) == 1


def test_repair_refuses_what_is_laid_out_for_the_whole_picture(package, repair, mini):
    with pytest.raises(ValueError, match="a ControlNet is laid out"):
        repair(photo(), negative=conditioning(mini, "", control=object()))
    with pytest.raises(ValueError, match="PIBG is laid out"):
        repair(photo(), model=package.PibgNode().patch(Model(mini), 1.0, 1.0, pose_mask=box(0, 0, 9, 9))[0])


def test_repair_stops_at_nan_and_at_cancel(repair, monkeypatch):
    with pytest.raises(ValueError, match="gave NaN"):
        repair(photo(), cfg=float("nan"), steps=1)

    def cancelled(*arguments, **options):
        raise stand_in.Interrupted

    monkeypatch.setattr(stand_in, "common_ksampler", cancelled)
    with pytest.raises(stand_in.Interrupted):
        repair(photo())
