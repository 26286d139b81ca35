"""CLIP and Inception run on random weights here. DINOv2 also runs on its real ones."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from safetensors.torch import load_file, save_file
from torch_fidelity import FeatureExtractorInceptionV3, feature_extractor_inceptionv3
from transformers import CLIPModel, CLIPProcessor

from hoifast import InputError
from hoifast.evaluation.extractors import Inception, Subject
from hoifast.evaluation.interactions import HICO, IN_SPLIT, recognise
from hoifast.evaluation.models import Models
from hoifast.evaluation.retrieval import accuracies, rivals
from hoifast.evaluation.scoring import evaluate
from tests.evaluation.helpers import with_seed
from tests.support.hub import hub_model

CPU = torch.device("cpu")


def only(**models):
    return Models(mini=True, device="cpu", detector="none", **models)


def test_accuracies_match_a_case_worked_by_hand():
    texts = np.array([[0.9, 0.0], [0.8, 0], [0.7, 0], [0.6, 0], [0.5, 0.5]])
    competing = {"r": texts[:4], "action": texts[:4], "object": texts}
    hits = accuracies(np.array([1.0, 0]), np.array([0.0, 1]), texts[4], competing)
    # The whole image puts four ahead. The masked one puts none, but ties with the copy of its own prompt.
    assert list(hits.values()) == [0, 1, 1, 1, 0, 1]
    assert accuracies(np.array([1.0, 0]), texts[0], texts[4], {"r": texts})["r_top5"] == 0


def test_rivals_share_the_split_the_object_or_the_verb():
    found = rivals(recognise("lasso_cow"), IN_SPLIT["human-animal"])
    assert len(found["r"]) == 90 and found["object"] == set()
    assert "a photo of a person riding a cow" in rivals(recognise("ride_horse"), [])["object"]
    assert found["action"] == {each.prompt for each in HICO if each.object == "cow" and each.verb != "lasso"}


def test_clip_metrics_are_those_of_transformers_logits(sound, tiny_clip, tmp_path):
    folder = shutil.copytree(sound, tmp_path / "inpainted")
    mask = Image.new("L", (128, 128))
    mask.paste(255, (30, 20, 90, 128))
    mask.save(folder / "mask.png")
    names = sorted(path.relative_to(sound).as_posix() for path in sound.rglob("*.png"))
    lines = [f"{name},mask.png,{'a long caption ' * k}{k}" for k, name in enumerate(names)]
    (folder / "metadata.csv").write_text("\n".join(["file_name,mask,caption", *lines]))
    (group,) = evaluate([folder], models=only(clip=tiny_clip)).groups

    model, processor = CLIPModel.from_pretrained(tiny_clip), CLIPProcessor.from_pretrained(tiny_clip)

    def cosines(image, texts):
        inputs = processor(text=texts, images=image, return_tensors="pt", padding=True, truncation=True)
        return (model(**inputs).logits_per_image[0] / model.logit_scale.exp()).detach()

    assert group.counts["inpainted"] == len(names)
    for entries, values in group.by_image["inpainted"]:
        for row, entry in list(enumerate(entries))[::3]:
            whole, own = Image.open(folder / entry.name), entry.category
            masked = Image.fromarray(np.asarray(whole) * (np.asarray(mask)[..., None] > 0))
            assert values["clip_distance"][row] == pytest.approx(
                1 - cosines(masked, [entry.caption]).item(), abs=1e-5
            )
            for name, image, among in (
                ("r", whole, group.members),
                ("action", masked, [each for each in HICO if each.object == own.object]),
                ("object", masked, [each for each in HICO if each.verb == own.verb]),
            ):
                ranked = [
                    among[k] for k in cosines(image, [each.prompt for each in among]).argsort(descending=True)
                ]
                assert [values[f"{name}_top{k}"][row] for k in (1, 5)] == [own in ranked[:k] for k in (1, 5)]


def test_weights_that_a_file_lacks_are_not_invented(sound, tiny_clip, tmp_path):
    weights = shutil.copytree(tiny_clip, tmp_path / "clip") / "model.safetensors"
    save_file({key: each for key, each in load_file(weights).items() if "visual_proj" not in key}, weights)
    with pytest.raises(InputError, match="lacks the weight visual_projection"):
        evaluate([sound], models=only(clip=weights.parent))


def test_inception_gives_the_librarys_features_and_runs_no_pickle(sound, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(feature_extractor_inceptionv3, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        library = FeatureExtractorInceptionV3("random", ["2048"])
    for weight in (each for each in library.parameters() if each.ndim == 4):
        weight *= 6**0.5  # He's variance, without which the image fades from the features
    torch.save(library.state_dict(), tmp_path / "random.pth")
    images = [Image.open(path) for path in sorted(sound.rglob("0.png"))]
    features = Inception(tmp_path / "random.pth", CPU)(list(map(Subject, images)))
    pixels = torch.tensor(np.asarray(images[1].resize((299, 299), Image.BICUBIC))).permute(2, 0, 1)[None]
    np.testing.assert_allclose(features[1], library(pixels)[0][0], atol=1e-4)
    assert np.abs(features[0] - features[1]).max() > 1e-2

    for k, image in enumerate(images):
        image.save(f"{k}.png")
    (group,) = evaluate(["."], ".", models=only(inception="random.pth")).groups
    scores, kernel = group.scores[tmp_path.name], (features.astype(float) @ features.T / 2048 + 1) ** 3
    assert scores["fid"].value == pytest.approx(0, abs=1e-2)
    assert scores["kid"].value == pytest.approx(2 * kernel[0, 1] - 2 * kernel.mean(), abs=1e-5)

    class Code:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(Code(), tmp_path / "code.pth")
    with pytest.raises(InputError, match="holds no weights"):
        Inception(tmp_path / "code.pth", CPU)([Subject(images[0])])
    assert not (tmp_path / "ran").exists()


def test_kid_has_an_interval_and_a_paired_difference(sound, tmp_path, monkeypatch):
    def colours(_, subjects):
        return np.float32([np.asarray(image.resize((2, 2))).ravel() / 255 for image, *_ in subjects])

    monkeypatch.setattr(Inception, "__call__", colours)
    (tmp_path / "colours.pth").write_text("colours")
    for path in shutil.copytree(sound, tmp_path / "dark").rglob("*.png"):
        Image.open(path).point(lambda level: level // 2).save(path, pnginfo=with_seed(path.stem))
    (shutil.copytree(sound, tmp_path / "fewer") / "kick_sports_ball/0.png").unlink()
    (group,) = evaluate([sound, "dark", "fewer"], sound, models=only(inception="colours.pth")).groups
    value, low, high = group.scores["dark"]["kid"]
    assert 0 < low < value < high and group.scores["dark"]["fid"].low is None
    assert group.differences["dark"]["kid"].value == pytest.approx(value - group.scores["sound"]["kid"].value)
    assert group.differences["dark"]["kid"].low > 0
    assert group.differences["fewer"]["kid"] == (0, 0, 0)


def test_real_dinov2_tells_blurred_scenes_from_fresh_ones(sound, tmp_path):
    for seed in range(10):
        picture = Image.open(sound / "kick_sports_ball" / f"{seed}.png")
        variants = {"fresh": picture, "blurred": picture.filter(ImageFilter.GaussianBlur(4))}
        for name, each in ({"real": picture} if seed < 5 else variants).items():
            (tmp_path / name).mkdir(exist_ok=True)
            each.save(tmp_path / name / f"{seed}.png")
    models = only(dino=hub_model("facebook/dinov2-small"))
    (group,) = evaluate(["real", "fresh", "blurred"], "real", models=models).groups
    itself, fresh, blurred = (group.scores[name]["fd_dino"].value for name in ("real", "fresh", "blurred"))
    assert itself < 0.01 < fresh < blurred / 2
