import os
import signal

import click
import pytest
from click.testing import CliRunner

from hoifast import InputError
from hoifast.cli import main
from hoifast.run_folder import Layout, RunFolder

LAYOUT = Layout("run.json", "hoifast-test", 2, subfolders=("images",))
SCRATCH = f".{'a' * 32}.part"


def listing(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "out", LAYOUT)


def test_a_second_run_is_refused_during_the_first_and_gets_its_manifest_after_it(folder):
    with folder.claim() as stored:
        assert stored is None
        folder.write({"seed": 1})
        with pytest.raises(InputError, match="another run is writing"), folder.claim():
            pass
    with folder.claim() as stored:
        assert stored == {"format": "hoifast-test", "version": 2, "seed": 1}


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("notes.txt", "mine", "did not make, such as notes.txt"),
        ("run.json", '{"format": "another"}', "did not make, such as run.json"),
        ("run.json", '{"format": "hoifast-test", "version": 3}', "upgrade hoifast"),
        ("run.json", '{"format": "hoifast-test", "version": "2"}', "damaged"),
    ],
)
def test_a_refused_folder_is_left_as_it_was(folder, name, text, words):
    folder.path.mkdir()
    (folder.path / name).write_text(text)
    (folder.path / SCRATCH).touch()
    before = listing(folder.path)
    with pytest.raises(InputError, match=words), folder.claim():
        pass
    assert listing(folder.path) == before


def test_only_hoifasts_own_scratch_files_are_swept(folder):
    folder.write({})
    others = ["images/.video.part", ".tmp-notes", f"nested-run/{SCRATCH}"]
    for name in *others, f"{SCRATCH}/weights", f"images/{SCRATCH}":
        (folder.path / name).parent.mkdir(exist_ok=True)
        (folder.path / name).write_text("x")
    with folder.claim():
        assert {name for name, content in listing(folder.path).items() if content} == {*others, "run.json"}


@pytest.mark.parametrize("wanted", [{"top_k": 2}, {}, {"top_k": 1, "seed": 0}])
def test_a_changed_added_or_dropped_setting_is_refused(folder, wanted):
    folder.check_settings({"top_k": 1}, {"top_k": 1})
    with pytest.raises(InputError, match=r"top-k was 1, and is now|seed was None"):
        folder.check_settings({"top_k": 1}, wanted)


def test_default_names_are_never_shared_and_an_unused_one_is_given_back(tmp_path):
    first, second = (RunFolder.numbered(tmp_path / "report", LAYOUT) for _ in range(2))
    with first.claim(), second.claim():
        second.write({})
    assert [path.name for path in tmp_path.iterdir()] == ["report-2"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_a_command_as_ctrl_c_does_and_a_second_one_lets_it_clean_up(monkeypatch, number):
    @click.command()
    def stopped():
        try:
            os.kill(os.getpid(), number)
            click.echo("went on")
        except KeyboardInterrupt:
            os.kill(os.getpid(), number)
            click.echo("cleaned up")

    monkeypatch.setitem(main.commands, "stopped", stopped)
    before = signal.signal(number, signal.SIG_DFL)
    try:
        assert CliRunner().invoke(main, ["stopped"]).output == "cleaned up\n"
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, before)
