"""Requests as Open WebUI and LibreChat send them: OpenAI's model names and sizes, and edits with no mask."""

import numpy as np
import pytest
from PIL import Image, ImageChops

from hoifast import read_settings
from hoifast.server import create_app
from tests.server.support import EDITS, as_file, image_of, running
from tests.support.compare import pixel_gap, psnr
from tests.support.scenes import fixed_instances


@pytest.mark.parametrize("name", ["dall-e-2", "dall-e-3", "gpt-image-1", "gpt-image-1.5", "hoifast", ""])
def test_openais_model_names_mean_the_served_model(api, name):
    assert api.generate(model=name, size="auto", quality="auto").json()["model"] == "mini"


@pytest.mark.parametrize(
    ("name", "fields"),
    [("image", {"response_format": "b64_json", "n": 1}), ("image[]", {"quality": "auto", "size": "auto"})],
    ids=["Open WebUI", "LibreChat"],
)
def test_an_edit_with_no_mask_changes_the_whole_picture_gently(api, mini, photo, name, fields):
    data = {"model": "gpt-image-1", "prompt": "make the sky darker", "steps": 5} | fields
    response = api.post(EDITS, data=data, files={name: as_file(photo)})
    (told,), edited = response.json()["data"], image_of(response)
    assert (told["region"], told["summary"]) == ("image", "repainted the whole picture")
    assert told["sampled_size"] == "144x112" and "sampled at 144x112" in told["warnings"][-1]
    assert ImageChops.difference(edited, photo).getbbox() == (0, 0, *photo.size)
    request = read_settings(edited).request
    assert request.strength == 0.4 and pixel_gap(edited, mini.inpaint(photo, request).image) == 0


def test_an_edit_with_an_object_and_no_mask_repaints_the_subject(api, photo):
    response = api.upload(EDITS, image=photo, object="horse")
    changed = (np.asarray(image_of(response)) != np.asarray(photo)).any(2)
    assert all(changed[each.mask].mean() > 0.9 for each in fixed_instances(photo.height, photo.width))
    assert not changed[:15, -35:].any()  # the corner that is far from both
    (told,) = response.json()["data"]
    assert (told["region"], told["summary"]) == ("subject", "repainted the person and the horse")


def test_an_inverted_edit_with_no_mask_keeps_the_subject(api, photo):
    changed = (np.asarray(image_of(api.upload(EDITS, image=photo, invert_mask=True))) != photo).any(2)
    assert changed.any() and not any(changed[each.mask].any() for each in fixed_instances(*changed.shape))


def test_an_object_for_a_picture_with_no_one_repaints_all_of_it(api, gate, photo, monkeypatch):
    monkeypatch.setattr(type(gate), "__call__", lambda _, images: [[] for _ in images])
    response = api.upload(EDITS, image=photo, object="horse")
    assert response.json()["data"][0]["region"] == "image"
    assert read_settings(image_of(response)).request.strength == 0.75


def test_an_edit_at_one_of_openais_sizes_keeps_its_own_and_says_so(api, photo):
    answer = api.upload(EDITS, image=photo, size="1024x1024").json()
    assert answer["size"] == "160x120"
    assert "`size` has no effect here: a photo keeps its own size." in answer["data"][0]["warnings"]


@pytest.mark.parametrize(("size", "sampled"), [("1024x1024", (128, 128)), ("1792x1024", (168, 96))])
def test_openais_sizes_are_sampled_near_the_models_own_and_enlarged(api, mini, size, sampled):
    response = api.generate(size=size, seed=0)
    (told,), image = response.json()["data"], image_of(response)
    assert response.json()["size"] == told["size"] == "{}x{}".format(*image.size) == size
    assert told["sampled_size"] == "{}x{}".format(*sampled) and told["sampled_size"] in told["warnings"][0]
    own = mini.generate(read_settings(image).request).image
    assert own.size == sampled and psnr(image.resize(sampled, Image.Resampling.LANCZOS), own) > 35


def test_a_size_that_the_operator_named_is_sampled_as_it_is(serve, mini):
    with running(create_app(mini, sizes=[(256, 256)])) as client:
        response = client.generate(size="256x256", steps=1)
    assert read_settings(image_of(response)).request.width == 256
    assert "sampled_size" not in response.json()["data"][0]
