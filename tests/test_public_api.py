"""What editors, type checkers and `help` show of the package."""

import ast
import asyncio
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import hoifast
import hoifast_engines
from hoifast import InpaintRequest, Pipeline, Request
from hoifast.loading.spec import OPTIONS
from hoifast.request import InpaintOptions, RequestOptions
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT, load

PACKAGE = Path(hoifast.__file__).parent


@pytest.mark.parametrize(("model", "keywords"), [(Request, RequestOptions), (InpaintRequest, InpaintOptions)])
def test_the_typed_keywords_are_the_requests_fields(model, keywords):
    assert keywords.__optional_keys__ == {"box", *model.model_fields} - {"prompt"}
    assert all(field.description for field in model.model_fields.values())


def test_load_takes_the_fields_of_a_model_spec():
    assert set(inspect.signature(Pipeline.load).parameters) == set(OPTIONS)


def test_no_public_call_hides_its_keywords_or_lacks_a_docstring():
    assert set(hoifast.__all__) <= set(dir(hoifast))
    calls = [each for name, each in inspect.getmembers(Pipeline, inspect.isroutine) if name[0] != "_"]
    for each in (*calls, *(getattr(hoifast, name) for name in hoifast.__all__)):
        assert each.__doc__ and not each.__doc__.startswith(f"{each.__name__}("), each
    for call in calls:
        hidden = [
            each for each in inspect.signature(call).parameters.values() if each.kind == each.VAR_KEYWORD
        ]
        assert all(each.annotation.startswith("Unpack[") for each in hidden), call


def test_an_option_means_the_same_in_every_call(pipe):
    options = {"steps": 2, "rounds": 0, "seed": 3}
    results = [
        pipe.generate(PROMPT, **options),
        *pipe.generate_many([PROMPT], **options),
        *pipe.stream([Request(PROMPT, steps=9)], **options),
        pipe.submit_many([PROMPT], **options)[0].result(),
        *pipe.submit_variants([Request(PROMPT)], **options).result(),
    ]
    assert len({result.image.tobytes() for result in results}) == 1
    with pytest.raises(hoifast.InputError, match="no option 'stepz'") as refusal:
        pipe.generate_many([PROMPT], stepz=2)
    assert refusal.value.field == "stepz"


def test_a_photo_gets_the_same_answer_from_a_call_its_future_and_its_coroutine(tiny_folder):
    pipe = load(tiny_folder, safety_checker=False)
    photo = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    options = {"box": (8, 8, 40, 40), "steps": 2, "seed": 3}

    def pictures(*results):
        return [result.image.tobytes() for result in results]

    for name, more in ("refine", {"candidates": 1}), ("inpaint", {}):
        call, submit, coroutine = (getattr(pipe, prefix + name) for prefix in ("", "submit_", "a"))
        first, *others = pictures(
            call(photo, PROMPT, **options, **more),
            submit(photo, PROMPT, **options, **more).result(),
            asyncio.run(coroutine(photo, PROMPT, **options, **more)),
        )
        assert others == [first, first] and first != photo.tobytes()

    streamed = list(pipe.inpaint_seeds(photo, PROMPT, [3, 4], **options))
    futures = [each.result() for each in pipe.submit_inpaint_seeds(photo, PROMPT, [3, 4], **options)]
    assert [each.seed for each in (*streamed, *futures)] == [3, 4, 3, 4]
    assert pixel_gap(streamed[0].image, pipe.inpaint(photo, PROMPT, **options).image) <= 1
    assert (
        pixel_gap(streamed[1].image, futures[1].image) <= 1 < pixel_gap(streamed[0].image, futures[1].image)
    )
    assert pipe.submit_analyze(photo).result().findings == pipe.analyze(photo).findings != ()


def test_type_checkers_see_the_public_names_and_no_catch_all():
    module = ast.parse((PACKAGE / "__init__.py").read_text())
    blocks = {ast.unparse(each.test): each.body for each in module.body if isinstance(each, ast.If)}
    assert {each.names[0].asname for each in blocks["TYPE_CHECKING"]} == set(hoifast.__all__)
    assert [each.name for each in blocks["not TYPE_CHECKING"]] == ["__getattr__"]


def test_the_library_names_no_command_line_flag():
    files = [*PACKAGE.rglob("*.py"), *Path(hoifast_engines.__file__).parent.rglob("*.py")]
    texts = [
        (file.name, node.value)
        for file in files
        if file.parent.name != "cli"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    assert [each for each in texts if re.search(r"(?<!tensorboard)\s(--[a-z]{3}|-o\b)", each[1])] == []
