"""Values as people type them, absurd ones, and JSON that no parser can follow."""

import pytest
from click.testing import CliRunner

from hoifast import InputError
from hoifast.cli import generate, main
from hoifast.files import load_json

DEEP = "[" * 100_000


@pytest.mark.parametrize("text", ["0.05,0.7", "0.05, 0.7", "(0.05,0.7)", "[0.05,0.7]", ".05 .7"])
def test_set_takes_a_pair_with_or_without_brackets(monkeypatch, text):
    requests = []
    monkeypatch.setitem(generate.callback.__globals__, "run", lambda _, made, **__: requests.extend(made))
    arguments = ["generate", "a", "--set", f"confidence_band={text}", "--set", "parts=body,hands"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert requests[0].guidance.confidence_band == (0.05, 0.7)
    assert requests[0].guidance.parts == ("body", "hands")


@pytest.mark.parametrize("name", ["confidence_band", "threshold"])
@pytest.mark.parametrize("text", [DEEP, "[" * 900 + "]" * 900, "9" * 5000], ids=["deep", "closed", "long"])
def test_set_refuses_a_hopeless_value_in_one_line(name, text):
    result = CliRunner().invoke(main, ["generate", "a", "--set", f"{name}={text}"], catch_exceptions=False)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, f"--set {name}" in line) == (2, True)


def test_a_deeply_nested_file_is_refused(tmp_path):
    (path := tmp_path / "deep.json").write_text(DEEP)
    with pytest.raises(InputError, match=r"deep\.json .* nested too deeply"):
        load_json(path)


def test_a_rank_beyond_any_layers_width_is_refused_with_the_limit(tmp_path):
    files = f"--images {tmp_path} --annotations {tmp_path}/a.json --adapter {tmp_path}"
    result = CliRunner().invoke(main, ["train", "lora", *files.split(), "--rank", "100000000"])
    assert (result.exit_code, "--rank" in result.stderr, "1280" in result.stderr) == (2, True, True)
