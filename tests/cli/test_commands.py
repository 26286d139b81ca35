import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from hoifast import read_settings
from hoifast.cli import main
from tests.support.checkpoints import random_pipeline
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT
from tests.support.scenes import FixedDetector


@pytest.fixture
def hoifast(tiny_folder, tmp_path, monkeypatch):
    """Runs a command in an empty folder, on the tiny model with the fixed scene."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hoifast.perception.perceiver.Perceiver.load", lambda *_: None)
    monkeypatch.setattr("hoifast.perception.perceiver.Perceiver._loaded_detector", lambda _: FixedDetector())

    def run(command, *arguments, code=0, stdin=None):
        usual = ["--model", tiny_folder, "--device", "cpu", "--steps", 2]
        result = CliRunner().invoke(
            main, list(map(str, [command, *usual, *arguments])), stdin, catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result

    return run


def records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def test_it_writes_the_librarys_image_and_prints_its_path(hoifast, pipe):
    result = hoifast("generate", PROMPT, "--seed", 5, "--size", "72x48", "--sampler", "euler")
    assert result.stdout.split() == files() == ["a-person-riding-a-horse-5.png"]
    assert "torch engine" in result.stderr
    expected = pipe.generate(PROMPT, seed=5, steps=2, width=72, height=48, sampler="euler").image
    assert pixel_gap(Image.open(files()[0]), expected) == 0


def test_json_describes_every_round_and_file(hoifast, tiny_folder):
    flags = "--json", "--keep-all", "--explain", "--min-gain", -1, "--rounds", 2, "--method", "pibg"
    (record,) = records(hoifast("generate", PROMPT, "--seed", 5, *flags, "-o", "out/rider.png"))
    assert (record["seed"], record["engine"], record["model_path"]) == (5, "torch", str(tiny_folder))
    assert (record["best_round"], record["warnings"]) == (0, [])
    assert record["timings"]["total"] > 0
    paths = [record["path"], record["explain_path"], *(entry["path"] for entry in record["rounds"])]
    assert paths == [f"out/rider{tag}.png" for tag in ("", ".explain", ".round0", ".round1", ".round2")]
    assert sorted(paths) == files()
    for index, entry in enumerate(record["rounds"]):
        assert read_settings(entry["path"]).round == index
        assert entry["score"] == pytest.approx(sum(confidence for _, _, confidence in entry["joints"]) / 17)
        assert [len(contact) for contact in entry["contacts"]] == [3] * 8


def test_constants_reach_the_request(hoifast):
    flags = (
        "--preset",
        "released",
        "--set",
        "blur-sigma=2",
        "--set",
        "people=all",
        "--set",
        "confidence_band=[0.2,0.5]",
    )
    request = read_settings(hoifast("generate", PROMPT, *flags, "--parts", "body").stdout.strip()).request
    guidance = request.guidance
    assert (request.rounds, guidance.pose_scale, guidance.blur_sigma) == (1, 3, 2)
    assert (guidance.people, guidance.confidence_band) == ("all", (0.2, 0.5))


@pytest.mark.parametrize(
    "content", [b"one\ntwo \xc3\xa9\n", b"\xef\xbb\xbfone\r\n\r\n  \r\ntwo \xc3\xa9", b"one\rtwo \xc3\xa9\r"]
)
@pytest.mark.parametrize("name", ["prompts.txt", "-"])
def test_a_prompts_file_as_editors_save_it(hoifast, content, name):
    Path("prompts.txt").write_bytes(content)
    result = hoifast(
        "generate", "--prompts", name, "-n", 2, "--seed", 10, "--rounds", 0, "--json", stdin=content
    )
    expected = [("one", 10), ("one", 11), ("two é", 12), ("two é", 13)]
    assert [(record["prompt"], record["seed"]) for record in records(result)] == expected


@pytest.mark.parametrize("prompt", ["../../etc/passwd", "", "𠮷" * 300, "[red]-rf *\n"])
def test_a_prompt_never_leaves_the_output_folder(hoifast, prompt):
    path = Path(hoifast("generate", "--rounds", 0, "--explain", "-o", "out", "--", prompt).stdout.strip())
    assert path.parent == Path("out")
    assert path.is_file()


def test_a_taken_name_gets_a_new_one_and_a_given_name_is_replaced(hoifast):
    Path("a-1.png").write_text("mine")
    Path("a-1-2.explain.png").write_text("mine too")
    assert hoifast("generate", "a", "--seed", 1, "--explain").stdout == "a-1-3.png\n"
    assert hoifast("generate", "a", "--seed", 1, "-n", 2, "-o", "a.png").stdout == "a-1-2.png\na-2.png\n"
    assert (Path("a-1.png").read_text(), Path("a-1-2.explain.png").read_text()) == ("mine", "mine too")
    hoifast("generate", "b", "-o", "a-1.png")
    assert read_settings("a-1.png").request.prompt == "b"


def test_a_flagged_image_is_reported_and_not_written(hoifast, tmp_path_factory):
    random_pipeline(safety="flags").save_pretrained(model := tmp_path_factory.mktemp("flags"))
    result = hoifast("generate", PROMPT, "--model", model, "--json", "--keep-all", "--explain", code=1)
    (record,) = records(result)
    assert (record["path"], record["flagged"], files()) == (None, True, [])
    assert "safety checker" in result.stderr


def test_refine_names_its_result_after_the_photo(hoifast):
    Image.new("RGB", (101, 77), "teal").save("holiday.jpg")
    (record,) = records(
        hoifast("refine", "holiday.jpg", PROMPT, "--no-safety-checker", "--json", "--explain")
    )
    assert record["path"] == "holiday-refined.png"
    assert Image.open(record["path"]).size == (101, 77)
    assert len(record["rounds"]) == 2
    settings = read_settings(record["path"])
    assert (settings.origin.task, settings.request.method) == ("refine", "resample")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("generate", "either a PROMPT or --prompts"),
        ("generate a --prompts utf16.txt", "either a PROMPT or --prompts"),
        ("generate --prompts missing.txt", "missing.txt cannot be read"),
        ("generate --prompts utf16.txt", "not UTF-8"),
        ("generate --prompts blank.txt", "no prompts"),
        ("generate a --size 4096x512", "2048"),
        ("generate a --size 500x500", "multiple of 8"),
        ("generate a --size big", "WIDTHxHEIGHT"),
        ("generate a --steps 201", "200"),
        ("generate a -n 0", "-n"),
        ("generate a -n 999999999", "limit"),
        ("generate a --sampler plms", "'ddim'"),
        ("generate a --set sharpness=2", "no option 'guidance.sharpness'"),
        ("generate a --parts feet", "not 'feet'"),
        ("generate a --preset released --method pibg --rounds 3", "one round"),
        ("generate a --lora missing.safetensors", "missing.safetensors"),
        ("generate a --model ./missing", "missing"),
        ("generate a --model model.ckpt", "pickle"),
        ("generate a --pose-model missing.onnx", "missing.onnx"),
        ("generate a -o out.jpg", "PNG"),
        ("generate a -o blank.txt/out", "cannot write"),
        ("refine photo.png a -o photo.png", "is an input"),
        ("refine photo.round1.png a --keep-all -o photo.png", "is an input"),
        ("refine blank.txt a", "not a picture"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_any_model_loads(hoifast, monkeypatch, arguments, says):
    monkeypatch.setattr(
        "hoifast.loading.checkpoint.load_checkpoint", lambda *_: pytest.fail("a model was loaded")
    )
    Path("utf16.txt").write_text("a person", "utf-16")
    Path("blank.txt").write_text("\n \n")
    Path("model.ckpt").write_bytes(b"\x80\x02")
    Image.new("RGB", (8, 8)).save("photo.png")
    shutil.copy("photo.png", "photo.round1.png")
    before = files()
    result = hoifast(*arguments.split(), code=2)
    (line,) = result.stderr.splitlines()
    assert says in line
    assert (result.stdout, files()) == ("", before)


def test_a_model_that_cannot_be_downloaded_is_a_failure_with_a_way_out(hoifast):
    (line,) = hoifast("generate", PROMPT, "--model", "nobody/nothing", code=1).stderr.splitlines()
    assert all(words in line for words in ("nobody/nothing", "--model DIR", "--model mini"))


def test_doctor_says_what_runs_on_the_cpu():
    report = json.loads(CliRunner().invoke(main, ["doctor", "--device", "cpu", "--json"]).stdout)
    assert report["engines"]["auto"] == "picks torch, or on x86 openvino for a full-size model"
    assert "NVIDIA GPU" in report["engines"]["triton"]
    assert set(report["operations"].values()) == {"reference"}


@pytest.mark.parametrize(
    "arguments", [["--help"], ["generate", "a", "--steps", "0"], ["generate", "a", "-o", "a.gif"]]
)
def test_help_and_refusals_do_not_wait_for_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "hoifast", *arguments]
    imported = {
        line.rpartition("|")[2].strip()
        for line in subprocess.run(command, capture_output=True, text=True, check=False).stderr.splitlines()
    }
    assert "click" in imported
    assert "torch" not in imported
