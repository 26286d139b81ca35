"""The candidates of a refinement, over HTTP."""

import base64
import io
import json

import pytest
from PIL import Image

from tests.server.support import REFINEMENTS, decoded, refusal
from tests.support.compare import pixel_gap

FIELDS = {"seed": 0, "rounds": 1, "candidates": 2}


@pytest.fixture(scope="module")
def answer(api, photo, mask):
    return api.upload(REFINEMENTS, image=photo, mask=mask, return_candidates=True, **FIELDS).json()["data"][0]


def choose(api, answer, candidates, choices):
    files = {"image": base64.b64decode(answer["b64_json"]), "candidates": json.dumps(candidates).encode()}
    return api.post("/choose", files=files, data={"choices": json.dumps(choices)})


def test_a_client_can_lay_any_candidate_itself(api, answer, photo):
    (region,) = answer["candidates"]["regions"]
    for number, patch in enumerate(region["candidates"], 1):
        left, top, right, bottom = patch["box"]
        picture, opacity = (decoded(patch[name].partition(",")[2]) for name in ("picture", "opacity"))
        size, laid = (right - left, bottom - top), photo.copy()
        alpha = opacity.getchannel("A").resize(size, Image.Resampling.BILINEAR)
        laid.paste(picture.resize(size, Image.Resampling.LANCZOS), (left, top), alpha)
        served = Image.open(io.BytesIO(choose(api, answer, answer["candidates"], [number]).content))
        assert pixel_gap(laid, served) == 0 < pixel_gap(laid, photo)
        assert (pixel_gap(laid, decoded(answer["b64_json"])) == 0) == (number == region["chosen"])


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"box": [0, 0, 10**5, 10**5]}, "limit"),
        ({"box": [0, 0, 1, 1]}, "a patch is over"),
        ({"box": [-1, 0, 9, 9]}, "damaged"),
        ({"picture": "é"}, "a patch is not a picture"),
    ],
)
def test_patches_that_were_tampered_with_are_refused(api, answer, change, says):
    candidates = answer["candidates"] | {"covered": [answer["candidates"]["covered"][0] | change]}
    assert says in refusal(choose(api, answer, candidates, [0]), 422)
