"""Choices and repaints in a folder of results, through the review's server."""

import io
import json
import random
import shutil
import sys
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image, ImageChops, ImageCms
from PIL.PngImagePlugin import PngInfo

from hoifast import read_settings
from hoifast.cli import main
from hoifast.cli.options import flag
from hoifast.imaging import png
from hoifast.imaging.reading import read_photo
from hoifast.review import folder, session
from hoifast.review.session import Review
from hoifast.server.review import build
from tests.server.support import Client, as_file, refusal, running
from tests.support.stand_in import contents, noise, refine, tint

FORMATS = Path(__file__).parents[1] / "formats"
RESULT = Path("out/a-refined.png")


@contextmanager
def reviewing(pipeline, path="out"):
    """Yields a client and the address of the first picture."""

    def load(run, *_):
        pipeline.loads.append(run and run.models)
        return pipeline

    with running(build(Review(Path(path), load), flag)) as client:
        yield client, f"/pictures/{client.get('/pictures').json()[0]['id']}"


def spot(size, box):
    (mask := Image.new("L", size)).paste(255, box)
    return {"mask": as_file(mask)}


@pytest.fixture
def run(stand_in):
    noise("in/a.png")
    refine("in", "-o", "out", "--candidates", "2")
    return stand_in


@pytest.mark.parametrize(("mode", "size"), [("RGB", (50, 37)), ("RGBA", (301, 200)), ("RGB", (2100, 1000))])
def test_any_choice_is_what_the_repair_would_have_written_and_needs_no_source(stand_in, mode, size):
    (recipe := PngInfo()).add_text("parameters", "a horse\nSteps: 20")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    noise("in/a.png", mode=mode)
    Image.open("in/a.png").resize(size, 0).save("in/a.png", pnginfo=recipe, icc_profile=profile)
    refine("in", "-o", "out", "--candidates", "2")
    result, first = stand_in.refine("in/a.png", seed=0, candidates=2), RESULT.read_bytes()
    shutil.rmtree("in")
    every = [list(each) for each in product(range(3), repeat=2) if each != (0, 2)]
    with reviewing(stand_in) as (client, picture):
        for choices in random.Random(0).sample(every, 8 if size[0] < 1000 else 2):
            assert client.put(f"{picture}/choices", json=choices).is_success
            wanted = result
            for region, number in enumerate(choices):
                wanted = wanted.choose(region, number - 1 if number else None)
            written = Image.open(RESULT)
            assert (written.mode, written.tobytes()) == (wanted.image.mode, wanted.image.tobytes())
            assert written.info["icc_profile"] == profile and written.info["parameters"].startswith("a horse")
            assert read_settings(RESULT).choices == tuple(choices)
        client.put(f"{picture}/choices", json=[0, 2])
    assert RESULT.read_bytes() == first and len(stand_in.loads) == 1


def test_a_choice_survives_a_kill_and_another_run(run, monkeypatch):
    first, write = RESULT.read_bytes(), session.write_file

    def fail(*_):
        raise OSError("killed")

    with reviewing(run) as (client, picture):
        for module in folder, session:
            monkeypatch.setattr(module, "write_file", fail)
            assert refusal(client.put(f"{picture}/choices", json=[1, 1]), 422) == "killed"
            assert RESULT.read_bytes() == first
            monkeypatch.setattr(module, "write_file", write)
        client.put(f"{picture}/choices", json=[1, 1])
    chosen = RESULT.read_bytes()
    assert refine("in", "-o", "out", "--candidates", "2", "--keep-all").stdout == f"{RESULT}\n"
    assert RESULT.read_bytes() == chosen != first
    with reviewing(run) as (client, picture):
        assert client.get(picture).json()["choices"] == [1, 1]
        client.put(f"{picture}/choices", json=[0, 0])
    assert Image.open(RESULT).tobytes() == Image.open("in/a.png").tobytes()


def test_repaints_add_new_candidates_with_the_runs_model_and_change_no_pixel(run):
    first, sources = RESULT.read_bytes(), contents("in")
    with reviewing(run) as (client, picture):
        assert len(run.loads) == 1
        client.post(f"{picture}/candidates", files={"prompt": (None, ""), "region": (None, "1")})
        answer = client.post(
            f"{picture}/candidates", data={"prompt": ""}, files=spot((24, 20), (20, 0, 24, 5))
        )
        regions = answer.json()["candidates"]["regions"]
        assert [len({each["seed"] for each in region["candidates"]}) for region in regions] == [2, 4, 2]
        assert RESULT.read_bytes() == first and run.loads[-1]["model"] == "mini"
        client.put(f"{picture}/choices", json=[0, 2, 1])
    changed = ImageChops.difference(Image.open(RESULT), Image.open(io.BytesIO(first))).getbbox()
    assert changed == pytest.approx((40, 0, 48, 10), abs=1) and contents("in") == sources


def test_a_spot_is_repainted_as_it_is_shown_and_a_region_without_its_own_choice(run):
    seen = []
    run.painter = lambda picture, *others: seen.append(picture) or tint(picture, *others)
    with reviewing(run) as (client, picture):
        for number in 0, 2:  # for the leg
            client.put(f"{picture}/choices", json=[0, number])
            client.post(f"{picture}/candidates", files={"prompt": (None, ""), "region": (None, "1")})
            client.post(f"{picture}/candidates", data={"prompt": ""}, files=spot((48, 40), (20, 20, 30, 30)))
        first, second = client.get(picture).json()["candidates"]["regions"][2:]
    assert seen[0].tobytes() == seen[2].tobytes() and seen[1].tobytes() != seen[3].tobytes()
    assert first["view"] == second["view"]  # the page lays the choices over it


def test_a_choice_undoes_no_edit_of_the_result_and_leaves_its_copy_alone(run):
    shutil.copy(RESULT, copy := Path("out/a-refined_backup.png"))
    first = copy.read_bytes()

    def retouch(place):
        (edited := read_photo(RESULT)).putpixel(place, (1, 2, 3))
        RESULT.write_bytes(png.revised(edited))

    with reviewing(run) as (client, picture):
        retouch((47, 0))
        assert client.put(f"{picture}/choices", json=[0, 1]).is_success
        assert Image.open(RESULT).getpixel((47, 0)) == (1, 2, 3)
        retouch((30, 30))  # in the leg
        edited = RESULT.read_bytes()
        assert "was edited after the repair" in refusal(client.put(f"{picture}/choices", json=[0, 0]), 422)
    assert (RESULT.read_bytes(), copy.read_bytes()) == (edited, first)


def test_a_flagged_candidate_is_not_kept(stand_in):
    stand_in.painter = lambda *arguments: [None, *tint(*arguments)[1:]]
    noise("in/a.png")
    refine("in", "-o", "out", "--candidates", "3")
    with reviewing(stand_in) as (client, picture):
        shown = client.get(picture).json()
        assert len(shown["candidates"]["regions"][1]["candidates"]) == 2 and shown["choices"] == [0, 2]
        stand_in.painter = lambda *arguments: [None] * 3
        answer = client.post(f"{picture}/candidates", data={"prompt": ""}, files=spot((48, 40), (0, 0, 9, 9)))
        assert "flagged every repaint" in refusal(answer, 422)


def test_only_this_machines_page_is_answered_and_only_about_the_runs_files(run):
    shutil.copy(RESULT, "elsewhere.png")
    noise("out/mine.png")
    Path("out/z-refined.png").symlink_to("../elsewhere.png")
    before = contents(".")
    with reviewing(run) as (client, picture):
        assert [each["name"] for each in client.get("/pictures").json()] == ["a-refined.png"]
        for headers in {"Origin": "https://example.org"}, {"Host": "example.org"}:
            refusal(client.get(picture, headers=headers), 403)
            refusal(client.put(f"{picture}/choices", json=[1, 1], headers=headers), 403)
        refusal(client.get("/pictures/mine.png"), 422)
        for choices in [3, 0], [-1, 0], [0, 0, 0]:
            assert "from 0 to" in refusal(client.put(f"{picture}/choices", json=choices), 422)
    assert {file: each for file, each in contents(".").items() if file.name != "lock"} == before


def test_a_result_with_no_candidates_can_be_painted_on(stand_in):
    shutil.copytree(FORMATS / "refined-0", "out")
    with reviewing(stand_in) as (client, picture):
        assert client.get(picture).json()["candidates"]["regions"] == []
        client.post(f"{picture}/candidates", data={"prompt": ""}, files=spot((32, 32), (4, 4, 20, 20)))
        for number, changed in (1, (4, 4, 20, 20)), (0, None):
            assert client.put(f"{picture}/choices", json=[number]).is_success
            assert ImageChops.difference(Image.open(RESULT), Image.open("out/a.png")).getbbox() == changed


def test_a_stored_folder_opens_whole_and_a_later_version_is_refused(stand_in):
    shutil.copytree(FORMATS / "refined-1/out", "out")
    with reviewing(stand_in) as (client, picture):
        assert client.get(picture).json()["choices"] == [1, 2]
        client.put(f"{picture}/choices", json=[0, 0])
        assert Image.open(RESULT).tobytes() == Image.open(FORMATS / "refined-1/a.png").tobytes()
        (file,) = Path("out/.hoifast").glob("candidates-*")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 2}))
        assert "upgrade hoifast" in refusal(client.get(picture), 422)
        file.write_text("{")
        assert f"{file} is damaged" in refusal(client.get(picture), 422)


def test_the_command_loads_the_runs_model_once_at_the_first_repaint(stand_in, monkeypatch):
    def browse(url):
        with Client(url) as client:
            picture = f"/pictures/{client.get('/pictures').json()[0]['id']}"
            assert client.put(f"{picture}/choices", json=[1, 1]).is_success and len(stand_in.loads) == 1
            for _ in range(2):
                client.post(f"{picture}/candidates", data={"prompt": ""}, files=spot((48, 40), (0, 0, 9, 9)))
            assert len(client.get(picture).json()["choices"]) == 4
        raise KeyboardInterrupt

    noise("in/a.png")
    refine("in", "-o", "out", "--clip-skip", "2", "--no-safety-checker")
    monkeypatch.setattr("click.launch", browse)
    monkeypatch.setattr(sys.modules["hoifast.cli.review"], "load_pipeline", stand_in.load)
    result = CliRunner().invoke(main, ["review", "out", "--engine", "torch"], catch_exceptions=False)
    assert result.exit_code == 0 and result.stdout.startswith("http://127.0.0.1:")
    _, loaded = stand_in.loads
    wanted = {"model": "mini", "clip_skip": 2, "safety_checker": False, "engine": "torch"}
    assert {name: loaded[name] for name in wanted} == wanted


def test_a_folder_of_sources_is_refused(run):
    result = CliRunner().invoke(main, ["review", "in"])
    assert result.exit_code == 2 and "give the folder that its -o named" in result.stderr
