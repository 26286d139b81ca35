"""A folder of samples goes on after any accident, or is refused as it is."""

import json
import random
import shutil
from concurrent.futures import Future
from pathlib import Path

import pytest
from PIL import Image

from hoifast import InputError, Pipeline, Request, read_settings
from hoifast.errors import NotFinite
from hoifast.evaluation.folders import open_sets
from hoifast.evaluation.interactions import choose
from hoifast.evaluation.references import References
from hoifast.evaluation.sampling import sample
from hoifast.evaluation.writing import Worker
from hoifast.loading import hub
from hoifast.run_folder import LOCK
from tests.evaluation.helpers import hoifast
from tools.mini.render.datasets import write_dataset
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import render

FORMATS = Path(__file__).parents[1] / "formats"
CATEGORIES = choose(names=["ride_horse", "juggle:pineapple"])


@pytest.fixture(scope="module")
def loaded_once():
    with (
        Pipeline.load("mini", device="cpu", engine="torch", batch_size=1) as pipe,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(Worker, "__init__", lambda self, _: setattr(self, "pipe", pipe))
        patch.setattr(Worker, "close", lambda _: None)
        yield pipe


@pytest.fixture(scope="module")
def run(loaded_once, tmp_path_factory):
    scenes = tmp_path_factory.mktemp("scenes")
    write_dataset(scenes, [render(seed, INTERACTIONS[1]) for seed in range(2)])
    references = References(scenes / "trainval_hico.json", scenes / "images")
    options = {"request": Request("", steps=1), "references": references, "model": "mini"}
    return lambda folder: sample(folder, CATEGORIES, ["plain"], range(2), **options)


@pytest.fixture(scope="module")
def whole(run, tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("whole"))
    return folder


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != LOCK)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def results(folder):
    """What the files mean: a PNG is the same without the checksum of its empty last chunk."""
    return {
        name: json.loads(content) if name.endswith(".json") else content.partition(b"\0\0\0\0IEND")[0]
        for name, content in contents(folder).items()
    }


def damage(folder, generator):
    files = sorted(contents(folder))
    path, kind = folder / generator.choice(files), generator.randrange(6)
    content, samples = path.read_bytes(), sorted(folder.glob("plain/*/*.png"))
    place = generator.randrange(len(content) + 1)
    if kind == 0:
        path.unlink()
    elif kind == 1:
        path.write_bytes(content[:place])
    elif kind == 2:
        path.write_bytes(content[:place] + generator.randbytes(1) + content[place + 1 :])
    elif kind == 3 and samples:
        generator.choice(samples).write_bytes(generator.choice(samples).read_bytes())
    elif kind == 4 and samples:
        Image.new("RGB", (8, 8)).save(generator.choice(samples), generator.choice(["PNG", "JPEG"]))
    elif (manifest := folder / "samples.json").exists() and (lines := manifest.read_bytes().splitlines(True)):
        line = generator.randrange(len(lines))
        lines[line] = generator.choice(
            [b"", lines[line].replace(b"0", b"1"), lines[line].replace(b"e", b"a")]
        )
        manifest.write_bytes(b"".join(lines))


def test_a_folder_cut_or_edited_at_random_resumes_to_the_whole_or_is_refused_untouched(run, whole, tmp_path):
    refused = 0
    for seed in range(120):
        folder, generator = shutil.copytree(whole, tmp_path / str(seed)), random.Random(seed)
        for _ in range(generator.randint(1, 2)):
            damage(folder, generator)
        before = contents(folder)
        try:
            run(folder)
        except InputError:
            refused += 1
            assert contents(folder) == before, seed
        else:
            assert results(folder) == results(whole), seed
    assert 20 < refused < 100


@pytest.mark.usefixtures("loaded_once")
def test_a_folder_of_version_1_resumes_under_its_own_settings():
    before = contents(shutil.copytree(FORMATS / "samples-1", "run"))
    Path("own.csv").write_text("verb,object,prompt\nride,horse,\njuggle,pineapple,a clown juggling\n")
    command = "sample", "-o", "run", "--model", "mini", "--steps", 8, "--categories", "own.csv", "--method"
    assert "sampled 0." in hoifast(*command, "plain,pibg-iir", "-n", 1).stderr
    assert "sampled 2." in hoifast(*command, "plain", "-n", 2).stderr
    assert all(contents("run")[name] == content for name, content in before.items() if name != "samples.json")
    new = read_settings("run/plain/ride_horse/0001.png").request
    assert (new.seed, new.steps, new.prompt_syntax, new.method) == (901358857, 8, "plain", "pibg")


def test_a_folder_of_version_2_opens():
    (images,), real = open_sets([FORMATS / "samples-2"])
    (entry,) = images.entries
    assert (images.name, images.manifest.protocol, real) == ("gecho-pair", "gecho", None)
    assert entry.category.name == "ride_horse" and len(entry.boxes) == 2


def test_a_hub_model_is_kept_to_the_revision_that_the_folder_began_with(loaded_once, monkeypatch):
    head, loaded = ["a" * 40], []
    monkeypatch.setattr(hub, "index_of", lambda place: Path(place.partition("@")[2] or head[0], "index.json"))
    monkeypatch.setattr(
        Worker,
        "__init__",
        lambda self, spec: loaded.append(spec.revision) or setattr(self, "pipe", loaded_once),
    )
    options = {"request": Request("", steps=1), "model": "someone/model"}
    sample("run", CATEGORIES[:1], ["plain"], [0], **options)
    head[0] = "b" * 40
    sample("run", CATEGORIES[:1], ["plain"], [1], **options)
    assert loaded == ["a" * 40] * 2
    with pytest.raises(InputError, match="revision was 'aaa"):
        sample("run", CATEGORIES[:1], ["plain"], [2], revision=head[0], **options)


def test_one_image_that_fails_is_named_and_the_others_are_written(run, whole, loaded_once, monkeypatch):
    submit, unlucky = loaded_once.submit_variants, read_settings(whole / "plain/ride_horse/0000.png").request

    def failing(requests):
        if requests[0].request.seed != unlucky.seed:
            return submit(requests)
        (future := Future()).set_exception(NotFinite("the image is not finite"))
        return future

    with monkeypatch.context() as patch:
        patch.setattr(loaded_once, "submit_variants", failing)
        with pytest.raises(
            NotFinite, match=r"3 were written.*plain/ride_horse/0000: the image is not finite"
        ):
            run("run")
    assert run("run").made == 1 and results(Path("run")) == results(whole)
