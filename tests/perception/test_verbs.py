import pytest
import torch
from PIL import Image
from transformers import CLIPModel, CLIPProcessor

from hoifast import InputError
from hoifast.data.categories import prompt_for
from hoifast.loading.bundle import MINI
from hoifast.perception import DEFAULT_SCORER
from hoifast.perception.verbs import Query, load_scorer, union_crop
from tests.evaluation.helpers import write_clip
from tests.support.checkpoints import SHARED, needs_shared
from tests.support.hub import hub_model
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import box_of, render
from tools.mini.train.verbs import idle_scene


def query(scene, *verbs):
    boxes = box_of(scene.person_mask), box_of(scene.object_mask)
    return Query(Image.fromarray(scene.image), *boxes, scene.interaction.object.name, verbs)


@pytest.mark.parametrize("interaction", INTERACTIONS, ids=lambda each: each.captions[0])
def test_minis_scorer_passes_a_scenes_own_verbs_and_no_others(interaction):
    scorer, asked = load_scorer(MINI / "verbs.onnx"), ("ride", "kick", "carry", "hold")
    for scores in scorer([query(render(seed, interaction), *asked, "juggle") for seed in range(10)]):
        assert {verb for verb, score in scores.items() if score >= scorer.threshold} == set(interaction.verbs)
        assert "juggle" not in scores


def test_minis_scorer_needs_more_than_the_object():
    scorer = load_scorer(MINI / "verbs.onnx")
    scenes = [scene for scene in map(idle_scene, range(40)) if scene.object_mask.any()]
    scores = scorer([query(scene) for scene in scenes])
    passed = [
        s[scene.interaction.verbs[0]] >= scorer.threshold for s, scene in zip(scores, scenes, strict=True)
    ]
    assert len(passed) > 30 and sum(passed) <= 2


def test_clips_scores_are_its_zero_shot_probabilities_on_the_union_crop(tmp_path):
    scorer, asked = load_scorer(write_clip(tmp_path)), query(render(0, INTERACTIONS[2]), "juggle")
    (scores,) = scorer([asked])
    assert {"juggle", "kick", "hold", "no_interaction"} < set(scores) and "ride" not in scores
    texts = [prompt_for([verb], "sports ball") for verb in scores]
    crop = union_crop(asked.image, asked.person, asked.object, 336)
    inputs = CLIPProcessor.from_pretrained(tmp_path)(
        text=texts, images=crop, return_tensors="pt", padding=True
    )
    expected = CLIPModel.from_pretrained(tmp_path)(**inputs).logits_per_image.softmax(1)[0]
    torch.testing.assert_close(torch.tensor(list(scores.values())), expected)
    assert scorer.threshold is None


@needs_shared
def test_the_published_siglip_knows_that_a_skier_rides_skis(capfd):
    folder = hub_model(DEFAULT_SCORER)
    capfd.readouterr()
    scorer, photo = load_scorer(folder), Image.open(SHARED / "coco/000000000785.jpg")
    asked = Query(photo, (281, 45, 500, 392), (200, 355, 625, 410), "skis", ["eat"])
    (scores,) = scorer([asked])
    assert capfd.readouterr() == ("", "")
    assert scores["ride"] > 10 * scorer.threshold > 10 * scores["eat"]

    # As SigLIP's own tokenizer gives them, which needs the sentencepiece package.
    texts = {
        "a photo of a person holding an airplane": [262, 266, 1304, 267, 262, 266, 641, 2744, 299, 13028]
    }
    tokens = torch.tensor([[*each, *[1] * (64 - len(each))] for each in texts.values()])
    with torch.inference_mode():
        expected = scorer.clip.loaded[0].get_text_features(input_ids=tokens).pooler_output
    torch.testing.assert_close(scorer.clip.texts(list(texts)), expected / expected.norm())


def test_the_crop_holds_both_boxes_and_nothing_else():
    image = Image.new("RGB", (100, 60), "red")
    image.paste("blue", (10, 20, 100, 40))
    crop = union_crop(image, (10, 20, 30, 40), (50, 25, 130, 35), 90)
    assert {colour: count for count, colour in crop.getcolors()} == {(0, 0, 255): 1800, (128, 128, 128): 6300}


def test_another_network_is_refused():
    with pytest.raises(InputError, match="no verb classifier"):
        load_scorer(MINI / "pose.onnx")
