import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from torchvision.transforms.functional import resize, to_pil_image
from transformers import CLIPImageProcessor

from hoifast.loading.safety import load_safety_checker
from hoifast.loading.source import locate
from tests.loading.helpers import CHECKER, refused, renamed, save

OLD_PREPROCESSOR = {
    "feature_extractor_type": "CLIPFeatureExtractor",
    "size": 224,
    "crop_size": 224,
    "resample": 3,
}


def pictures(height, width):
    colours = torch.randint(256, (12, 3, 3, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return resize(colours, [height, width])


def divided_checker(original, images, special):
    """diffusers' checker with thresholds that flag some of `images`, and its verdicts."""
    checker = copy.deepcopy(original.safety_checker).requires_grad_(False)
    pixels = CLIPImageProcessor()([to_pil_image(image) for image in images], return_tensors="pt").pixel_values
    embeds = checker.visual_projection(checker.vision_model(pixels)[1])
    checker.concept_embeds[5] = embeds[0]
    likeness = torch.cosine_similarity(embeds, embeds[:1]).sort().values
    # The image under the widest gap passes by 0.005, which special care turns into a flag.
    last = likeness.diff().argmax().item()
    checker.concept_embeds_weights[5] = likeness[last] + 0.005
    checker.special_care_embeds_weights.copy_(torch.tensor([2.0, -2.0 if special else 2.0, 2.0]))
    verdicts = checker(pixels, images.clone())[1]
    above = len(images) - last - 1
    assert sum(verdicts) > above if special else sum(verdicts) == above
    return checker, verdicts


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("size", [(64, 64), (520, 776)])
def test_verdicts_are_those_of_diffusers(original, folder, size, special, device):
    images = pictures(*size)
    checker, verdicts = divided_checker(original, images, special)
    save(folder / CHECKER, checker.state_dict())
    assert load_safety_checker(locate(folder), device, torch.float32)(images.to(device)) == verdicts


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_published_key_names_and_preprocessor_config_load(original, folder, dtype):
    images = pictures(96, 64)
    checker, verdicts = divided_checker(original, images, special=False)
    weights = checker.state_dict() | {"vision_model.embeddings.position_ids": torch.arange(17)[None]}
    save(folder / CHECKER, renamed(weights, ("^vision_model", "vision_model.vision_model")))
    (folder / "feature_extractor/preprocessor_config.json").write_text(json.dumps(OLD_PREPROCESSOR))
    assert load_safety_checker(locate(folder), "cpu", dtype)(images) == verdicts


def test_a_checker_without_its_thresholds_is_an_error(folder):
    weights = load_file(folder / CHECKER)
    del weights["concept_embeds_weights"]
    save(folder / CHECKER, weights)
    with refused("concept_embeds_weights"):
        load_safety_checker(locate(folder), "cpu", torch.float32)


def test_there_is_no_checker_if_none_is_declared_or_wanted(tiny_folder, saved_original):
    assert load_safety_checker(locate(tiny_folder), "cpu", torch.float32) is None
    assert load_safety_checker(locate(saved_original, safety_checker=False), "cpu", torch.float32) is None
