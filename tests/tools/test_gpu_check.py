import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from tests.benchmarks import report as benchmarks
from tests.benchmarks.workload import Workload
from tests.support.scenes import rectangle
from tools.gpu_check import __main__ as command
from tools.gpu_check import report
from tools.gpu_check.detections import movement
from tools.gpu_check.stages import ROOT, Stage, stages

ROW = {"job": "generate", "case": "triton", "seconds": 0.5, "baseline": "tuned-compiled", "speed_up": 1.25}
ROW |= {"target": "1.5×", "met": False, "figure": "", "other_algorithm": False}


def script(name, code):
    return Stage(name, [sys.executable, "-c", code])


def test_stages_go_on_past_a_failure_resume_and_fill_the_page(tmp_path, monkeypatch):
    count, table, fixed, page = (
        tmp_path / name for name in ("count", "generate.json", "fixed", "results.md")
    )
    workload = Workload(True, Path(), Path(), None, ("triton",), "fp16", 50, 1, 512)
    method = "\n".join(benchmarks._method(workload))
    planned = [
        script("kernels", f"open({str(fixed)!r})"),
        script("tasks", f"import os, time; os.path.exists({str(fixed)!r}) or time.sleep(60)"),
        Stage("memcheck", [], "it is missing"),
        script(
            "generate",
            f"print({method!r});"
            f"open({str(count)!r}, 'a').write('x'); open({str(table)!r}, 'w').write({json.dumps([ROW])!r})",
        ),
    ]
    monkeypatch.setattr(command, "stages", lambda *_, **__: planned)
    monkeypatch.setattr(command.torch.cuda, "is_available", lambda: False)
    page.write_text(f"# Results\n{report.START}\nNot measured.\n{report.END}\nThe rest.\n")

    def run(*options, limit=60):
        monkeypatch.setattr(command, "LIMIT_SECONDS", limit)
        return (
            CliRunner().invoke(command.main, ["--work", tmp_path, *options], catch_exceptions=False).exit_code
        )

    assert run("--stage", "tasks", limit=0.1) == 1
    assert "| tasks | timed out |" in page.read_text() and "| generate | not run |" in page.read_text()
    assert run("--stage", "kernels", "--stage", "generate") == 1
    assert "| kernels | failed |" in page.read_text() and "| generate | passed |" in page.read_text()
    fixed.touch()
    assert run() == 0 and count.read_text() == "x"

    text = page.read_text()
    assert text.startswith("# Results\n") and text.endswith("The rest.\n") and "Not measured" not in text
    assert text.count("| generate | `triton` | 500 ms | 1.25× `tuned-compiled` | 1.5×: missed |") == 1
    assert "| memcheck | skipped: it is missing |" in text and "rehearsal" in text
    assert "NOT counted: the pose model" in text
    assert "1.25×" in ElementTree.parse(tmp_path / report.CHART).getroot().itertext()

    setup = command.device_key
    monkeypatch.setattr(command, "device_key", lambda *arguments: setup(*arguments) | {"device": "another"})
    assert run() == 0 and count.read_text() == "xx"


@pytest.mark.parametrize("rehearsal", [False, True])
def test_every_test_that_a_stage_names_exists(tmp_path, rehearsal):
    named = [part for stage in stages(tmp_path, rehearsal=rehearsal) for part in stage.command]
    for file, _, test in (str(part).partition("::") for part in named if str(part).startswith("tests/")):
        assert (ROOT / file).exists()
        assert not test or f"def {test}(" in (ROOT / file).read_text()


def test_the_stages_import_only_what_hoifast_itself_needs():
    optional = "accelerate fastapi hypothesis matplotlib mmpose openai openvino peft pybind11 scipy uvicorn"
    named = [str(part) for stage in stages(Path(), rehearsal=False) for part in stage.command]
    tests = sorted({part.partition("::")[0] for part in named if part.startswith("tests/")})
    code = f"""
import sys
sys.modules.update(dict.fromkeys({optional.split()}))
import pytest, tools.gpu_check.__main__, tools.gpu_check.detections
sys.exit(pytest.main(["--collect-only", "--disable-plugin-autoload", "-p", "benchmark", *{tests}]))
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_detections_are_matched_once_and_within_their_class():
    def found(label, right, score=0.9):
        return rectangle(label, (0, 0, right, 10), (20, 20), score)

    expected = [[found("person", 10), found("person", 9), found("dog", 20)]]
    moved = movement(expected, [[found("person", 8, 0.8), found("cat", 20)]])
    assert list(moved.values()) == ["1 of 3", 1, "0.800, 0.800", "0.800, 0.800", "0.100, 0.100"]
