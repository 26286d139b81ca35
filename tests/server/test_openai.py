"""The real openai client against a running server. The same call in Python is the oracle."""

import base64
import io
import json

import openai
import pytest
from openai.types import ImagesResponse
from PIL import ExifTags, Image, ImageChops, ImageOps

from hoifast import read_settings
from hoifast.loading.bundle import MINI
from hoifast.server import create_app
from tests.server.support import (
    EDITS,
    GENERATIONS,
    QUICK,
    REFINEMENTS,
    as_file,
    decoded,
    events_of,
    image_of,
    let_any_repair_succeed,
    refusal,
    running,
)
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT
from tools.mini.rounds import psnr

FEW = {"steps": 2, "seed": 5}
PLAIN = FEW | {"rounds": 0}


def with_hole(picture, mask):
    holed = picture.convert("RGBA")
    holed.putalpha(ImageOps.invert(mask))
    return holed


def test_openais_client_gets_a_picture_for_each_seed(api, mini):
    options = FEW | {
        "rounds": 1,
        "negative_prompt": "blur",
        "preset": "released",
        "guidance": {"blur_size": 5},
    }
    answer = api.openai.images.generate(model="mini", prompt=PROMPT, n=2, size="96x64", extra_body=options)

    ImagesResponse.model_validate(answer.to_dict(), strict=True)
    assert (answer.size, answer.model, answer.output_format) == ("96x64", "mini", "png")
    assert [each.seed for each in answer.data] == [5, 6]
    for each in answer.data:
        alone = mini.generate(PROMPT, width=96, height=64, **options | {"seed": each.seed})
        assert pixel_gap(decoded(each.b64_json), alone.image) <= 1
        assert [entry["score"] for entry in each.rounds] == [entry.score for entry in alone.rounds]
        assert read_settings(io.BytesIO(base64.b64decode(each.b64_json))).request == alone.request


def test_auto_and_null_mean_the_defaults(api):
    fields = {"n": None, "size": "auto", "quality": "auto", "background": "auto", "user": "u", "style": None}
    (only,) = api.openai.images.generate(prompt="", **fields, extra_body=PLAIN | {"sampler": None}).data
    assert decoded(only.b64_json).size == (128, 128)
    assert only.warnings == []


def test_openais_hints_are_taken_with_a_warning(api):
    hints = {"quality": "hd", "style": "vivid", "moderation": "low"}
    (only,) = api.openai.images.generate(prompt=PROMPT, **hints, extra_body=PLAIN).data
    assert [warning.split("`")[1] for warning in only.warnings] == list(hints)


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_urls_carry_other_formats_at_the_quality_asked_for(api, format):
    def fetch(**options):
        (only,) = api.openai.images.generate(
            prompt=PROMPT, response_format="url", output_format=format, extra_body=PLAIN, **options
        ).data
        assert only.url.startswith(f"data:image/{format};base64,")
        return decoded(only.url.partition(",")[2])

    exact, best, poor = image_of(api.generate(**PLAIN)), fetch(), fetch(output_compression=5)
    assert best.format == format.upper()
    assert psnr(best, exact) > psnr(poor, exact) + 3


@pytest.mark.parametrize(
    "form", ["photo with a hole", "white with a hole", "white on black", "boxes", "list"]
)
def test_an_edit_equals_the_pipelines_and_keeps_to_its_mask(api, mini, photo, mask, form):
    given = {
        "photo with a hole": {"mask": as_file(with_hole(photo, mask))},
        "white with a hole": {"mask": as_file(with_hole(Image.new("L", photo.size, 255), mask))},
        "white on black": {"mask": as_file(mask)},
        "boxes": {"extra_body": FEW | {"boxes": [[40, 30, 70, 90], [70, 30, 100, 90]]}},
        "list": {"mask": as_file(mask), "image": [as_file(photo)], "size": "160x120"},
    }[form]
    (only,) = api.openai.images.edit(
        **{"image": as_file(photo), "prompt": PROMPT, "extra_body": FEW} | given
    ).data

    alone, edited = mini.inpaint(photo, PROMPT, mask=mask, **FEW), decoded(only.b64_json)
    assert pixel_gap(edited, alone.image) == 0 < pixel_gap(edited, photo)
    assert pixel_gap(Image.composite(photo, edited, mask), photo) == 0
    assert any("ControlNet" in warning for warning in only.warnings)


@pytest.mark.parametrize("form", ["drawing with a clear edge", "erased sheet", "black-and-white photo"])
def test_masks_with_black_white_and_transparency(api, photo, mask, form):
    if form == "black-and-white photo":
        photo = photo.convert("1").convert("RGB")
        given = with_hole(photo, mask)
    elif form == "erased sheet":
        given = Image.new("RGBA", photo.size, "white")
        given.paste((0, 0, 0, 0), mask=mask)
    else:
        given = mask.convert("RGBA")
        given.paste((0, 0, 0, 0), (0, 0, 160, 2))
    edited = image_of(api.upload(EDITS, image=photo, mask=given))
    assert ImageChops.difference(edited, photo).getbbox() == mask.getbbox()


def test_without_a_mask_the_image_has_the_hole(api, mini, photo, mask):
    holed = with_hole(photo, mask)
    expected = mini.inpaint(holed, PROMPT, mask=mask, **FEW).image
    response = api.upload(EDITS, image=holed, **FEW)
    assert pixel_gap(image_of(response), expected) == 0
    assert response.json()["data"][0]["region"] == "transparency"
    assert api.upload(EDITS, image=photo.convert("RGBA")).json()["data"][0]["region"] == "image"


@pytest.mark.parametrize(
    ("fields", "background"),
    [
        ({}, "transparent"),
        ({"output_format": "webp"}, "transparent"),
        ({"output_format": "jpeg"}, "opaque"),
        ({"background": "opaque"}, "opaque"),
    ],
    ids=str,
)
def test_transparency_outside_the_edit_is_kept_where_the_format_can(api, photo, mask, fields, background):
    response = api.upload(EDITS, image=with_hole(photo, mask), boxes="110,0,160,50", **fields)
    assert response.json()["background"] == background
    pixel = image_of(response).convert("RGBA").getpixel((70, 60))
    assert pixel[3] == 0 if background == "transparent" else pixel == (255,) * 4


def test_strokes_on_a_layer_follow_openai_unless_the_request_says_otherwise(api, photo, mask):
    strokes = with_hole(Image.new("RGB", photo.size, "white"), ImageOps.invert(mask))
    for fields, box in ({}, (0, 0, *photo.size)), ({"mask_area": "opaque"}, mask.getbbox()):
        edited = image_of(api.upload(EDITS, image=photo, mask=strokes, **fields))
        assert ImageChops.difference(edited, photo).getbbox() == box
    assert '`mask_area` "opaque"' in refusal(api.upload(REFINEMENTS, image=photo, mask=strokes), 422)


def test_an_edit_with_a_placed_object(api, mini, photo, mask):
    options = FEW | {"object": "horse", "object_box": (50, 50, 90, 80), "control_scale": 1.5}
    answer = api.openai.images.edit(
        image=as_file(photo), mask=as_file(mask), prompt=PROMPT, n=2, extra_body=options | {"explain": True}
    )
    alone = mini.inpaint(photo, PROMPT, mask=mask, **options | {"seed": 6})
    assert pixel_gap(decoded(answer.data[1].b64_json), alone.image) <= 1
    assert decoded(answer.data[1].explanation).size == alone.explain().size

    place = Image.new("L", photo.size)
    place.paste(255, options.pop("object_box"))
    by_file = api.upload(EDITS, image=photo, boxes="40,30,100,90", object_mask=place, **options | {"seed": 6})
    assert pixel_gap(image_of(by_file), alone.image) <= 1


def test_a_turned_photo_is_edited_upright(api, photo, mask):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    _, turned = as_file(with_hole(photo, mask).transpose(Image.Transpose.ROTATE_90), exif=exif)
    upright = image_of(api.upload(EDITS, image=with_hole(photo, mask), **FEW))
    assert pixel_gap(image_of(api.upload(EDITS, image=turned, **FEW)), upright) == 0


@pytest.mark.parametrize(
    "form",
    [
        {"guidance": '{"blur_size": 5, "parts": ["body"]}'},
        {"guidance[blur_size]": 5, "guidance[parts][]": "body"},
    ],
)
def test_a_refinement_equals_the_pipelines(api, mini, photo, form):
    response = api.upload(REFINEMENTS, image=photo, rounds=1, **FEW, **form)
    alone = mini.refine(photo, PROMPT, rounds=1, guidance={"blur_size": 5}, **FEW)
    assert pixel_gap(image_of(response), alone.image) == 0
    assert len(response.json()["data"][0]["rounds"]) == 2
    assert read_settings(image_of(response).fp).request == alone.request


def test_a_refinement_needs_no_prompt_and_takes_a_mask_or_boxes(api, mini, photo, mask):
    options = FEW | {"candidates": 2}
    alone = mini.refine(photo, mask=mask, **options)
    for files, data in ({"mask": as_file(mask)}, {}), ({}, {"boxes": "40,30,100,90"}):
        response = api.post(REFINEMENTS, files={"image": as_file(photo)} | files, data=options | data)
        assert pixel_gap(image_of(response), alone.image) == 0 < pixel_gap(alone.image, photo)
        assert read_settings(image_of(response).fp).request.prompt == alone.request.prompt != ""


def test_an_answer_has_all_that_the_library_says_of_a_repair(api, mini, monkeypatch):
    options = FEW | {"method": "resample", "rounds": 1, "candidates": 2, "resample_steps": 2}
    let_any_repair_succeed(monkeypatch)
    (told,) = api.generate(**options, draft=True).json()["data"]
    let_any_repair_succeed(monkeypatch)
    alone = mini.generate(PROMPT, **options)

    expected = json.loads(json.dumps(alone.to_json()))
    assert expected["repairs"] and expected.keys() - told.keys() == {"prompt", "model_path"}
    assert all(told[key] == expected[key] for key in told.keys() & expected.keys() - {"timings"})
    assert (
        pixel_gap(decoded(told["draft"]), alone.rounds[0].image)
        == 0
        < pixel_gap(decoded(told["draft"]), alone.image)
    )


def test_streams_hold_only_openai_events_unless_asked(api, photo, mask):
    images = api.openai.images
    (made,) = images.generate(prompt=PROMPT, stream=True, partial_images=2, extra_body=PLAIN)
    (edited,) = images.edit(
        image=as_file(photo), mask=as_file(mask), prompt=PROMPT, stream=True, extra_body=FEW
    )

    assert isinstance(made, openai.types.ImageGenCompletedEvent)
    assert pixel_gap(decoded(made.b64_json), image_of(api.generate(**PLAIN))) == 0
    assert isinstance(edited, openai.types.ImageEditCompletedEvent)
    assert edited.size == "160x120"


def test_a_stream_reports_each_step_and_then_the_picture(api):
    events = events_of(api.generate(n=2, rounds=1, stream=True, progress=True))
    for index in 0, 1:
        *steps, last = (event for event in events if event["index"] == index)
        told = [(event["stage"], event["step"], event["steps"]) for event in steps]
        assert told == [("draft", 1, 2), ("draft", 2, 2), ("round 1", 1, 2), ("round 1", 2, 2)]
        assert last["type"] == "image_generation.completed"


def test_the_model_is_listed_with_its_size_and_tasks(api):
    (model,) = api.openai.models.list()
    assert (model.id, model.native_size, set(model.tasks)) == ("mini", 128, {"generate", "refine", "inpaint"})
    assert api.openai.models.retrieve("mini") == model
    with pytest.raises(openai.NotFoundError, match="ask for 'mini'"):
        api.openai.images.generate(model="flux", prompt=PROMPT)


@pytest.mark.parametrize(
    "field",
    [
        {"background": "transparent"},
        {"output_format": "svg"},
        {"size": "large"},
        {"n": 11},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(api, field):
    with pytest.raises(openai.UnprocessableEntityError) as refused:
        api.openai.images.generate(prompt=PROMPT, **field)
    assert [refused.value.param] == list(field)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"size": "640x480"}, "the image's size, 160x120"),
        ({"boxes": "1,2,3"}, "boxes"),
        ({"boxes": "200,200,300,300"}, "outside"),
        ({"rounds": 1}, "no field 'rounds'"),
        ({"image": b"not a picture"}, "not a picture"),
        ({"image": Image.new("L", (16_384, 50)), "output_format": "webp"}, "ask for png"),
        ({"progress": True}, "set `stream` too"),
        ({"seed": [1, 2]}, "seed"),
        ({"mask": Image.new("L", (160, 120), 255)}, "either `mask` or `boxes`"),
        ({"object": "cup"}, 'or use `placement` "prompt"'),
        ({"control_scale": 1}, "`control_scale` needs `object`,"),
        ({"object_box": "1,1,9,9", "placement": "token"}, "`object_box` and `placement` each"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_edit_is_refused_with_its_cause(api, photo, fields, cause):
    assert cause in refusal(api.upload(EDITS, **{"image": photo, "boxes": "0,0,50,50"} | fields), 422)


def test_several_images_are_not_cut_to_one(api, photo, mask):
    with pytest.raises(openai.UnprocessableEntityError, match="one uploaded file"):
        api.openai.images.edit(image=[as_file(photo)] * 2, mask=as_file(mask), prompt=PROMPT)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(api, encoding):
    text = '{"prompt": "é",\r\n"steps": 1, "rounds": 0}'
    sent = api.post(GENERATIONS, content=text.encode(encoding), headers={"Content-Type": "application/json"})
    assert read_settings(image_of(sent).fp).request.prompt == "é"


def test_answers_name_no_folder(api):
    response = api.generate(rounds=1)
    assert "model_path" not in response.text
    assert str(MINI) not in response.text + str(image_of(response).info) + api.get("/v1/models").text


def test_flagged_images_are_reported_and_withheld(tmp_path, monkeypatch):
    from tests.support.checkpoints import random_pipeline
    from tests.support.pipelines import load

    random_pipeline(safety="flags").save_pretrained(tmp_path)
    with load(tmp_path) as pipeline, running(create_app(pipeline, tasks=["generate"])) as client:
        with pytest.raises(openai.BadRequestError) as blocked:
            client.openai.images.generate(prompt=PROMPT, extra_body=PLAIN)
        assert blocked.value.code == "moderation_blocked"
        with pytest.raises(openai.APIError, match="flagged"):
            next(client.openai.images.generate(prompt=PROMPT, stream=True, extra_body=PLAIN))

        verdicts = iter([True, False])
        monkeypatch.setattr("hoifast.loading.safety.SafetyChecker.__call__", lambda *_: [next(verdicts)])
        withheld, shown = client.post(GENERATIONS, json=QUICK | {"n": 2, "explain": True}).json()["data"]
        assert withheld["flagged"] and not {"b64_json", "url", "explanation"} & withheld.keys()
        assert not shown["flagged"] and shown["b64_json"]
        assert client.metric("hoifast_images_total", outcome="flagged") == 3
