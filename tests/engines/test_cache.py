import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from hoifast_engines import cache
from hoifast_engines.errors import EngineError
from hoifast_engines.storage import engines_dir

pytestmark = pytest.mark.usefixtures("empty_cache")

# It says when it has begun to build, and goes on when it is sent a line.
BUILDER = """
import logging, sys
from hoifast_engines import cache

def build(folder):
    (folder / "plan").write_text("half")
    print("building", flush=True)
    input()
    (folder / "plan").write_text(sys.argv[1])

logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
print((cache.obtain({"network": "a"}, "model", build).folder / "plan").read_text())
"""


def start_builder(content):
    command = [sys.executable, "-c", BUILDER, content]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def obtain(name, content=b"whole"):
    return cache.obtain({"network": name}, "model", lambda folder: (folder / "plan").write_bytes(content))


def names():
    return [entry.cache_key["network"] for entry in cache.entries()]


def plans(root):
    return [path.read_bytes() for path in root.rglob("plan")]


def test_an_entry_is_built_once_and_keeps_its_notes():
    obtain("a", b"first").remember("verdict", {"error": 0.5})
    again = obtain("a", b"second")
    assert (again.folder / "plan").read_bytes() == b"first"
    assert (again.recall("verdict"), again.recall("timing"), again.size) == ({"error": 0.5}, None, 5)


@pytest.mark.parametrize(
    ("name", "damage"), [("plan", b"who"), ("plan", b"whale"), ("plan", None), ("entry.json", b'{"fa')]
)
def test_a_damaged_entry_is_built_and_verified_again(name, damage):
    entry = obtain("a")
    entry.remember("verdict", True)
    (entry.folder / name).unlink() if damage is None else (entry.folder / name).write_bytes(damage)
    assert cache.find({"network": "a"}) is None
    rebuilt = obtain("a", b"again")
    assert ((rebuilt.folder / "plan").read_bytes(), rebuilt.recall("verdict")) == (b"again", None)


def test_a_full_disk_leaves_nothing_and_says_what_to_do(empty_cache):
    def build(folder):
        (folder / "plan").write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(EngineError, match=r"No space left.*hoifast engines clear"):
        cache.obtain({"network": "a"}, "model", build)
    assert plans(empty_cache) == []
    obtain("a")
    assert plans(empty_cache) == [b"whole"]


def test_of_two_processes_one_builds_and_the_other_waits():
    with start_builder("first") as first:
        assert first.stdout.readline() == "building\n"
        with start_builder("second") as second:
            assert second.stdout.readline().startswith("Waiting")
            assert names() == []
            assert first.communicate("\n")[0] == second.communicate("\n")[0] == "first\n"


def test_of_several_threads_one_builds():
    barrier, built = threading.Barrier(4), []

    def work():
        barrier.wait()
        cache.obtain({"network": "a"}, "model", built.append)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(built) == 1


@pytest.mark.parametrize("following", ["a", "b"])
def test_a_killed_build_is_never_used_and_is_swept_up(empty_cache, following):
    with start_builder("killed") as process:
        assert process.stdout.readline() == "building\n"
        process.kill()
    assert (names(), plans(empty_cache)) == ([], [b"half"])
    obtain(following)
    assert plans(empty_cache) == [b"whole"]


def test_clearing_and_trimming_spare_a_build_under_way():
    with start_builder("finished") as process:
        assert process.stdout.readline() == "building\n"
        obtain("b")
        assert [entry.cache_key["network"] for entry in cache.clear()] == ["b"]
        assert process.communicate("\n")[0] == "finished\n"
    assert names() == ["a"]


FOREIGN = {
    "my-llm/weights.bin": "weights",
    "notes.txt": "notes",
    f"{'a' * 24}/model.bin": "a name like an entry's",
    f"{'b' * 24}/entry.json": json.dumps({"facts": {}, "label": "", "files": {}, "size": 10**12}),
    "listed/entry.json": "[1]",
    ".building/site/index.html": "another program's",
    f".building/{'c' * 24}/part": "a name like a build's, with no lock",
    ".digests/list.txt": "d" * 64,
    f".digests/{'e' * 64}": "a blob that is stored under its digest",
}


@pytest.mark.parametrize("action", [cache.clear, lambda: obtain("b")], ids=["clear", "build"])
def test_only_hoifasts_own_files_are_deleted(monkeypatch, action):
    monkeypatch.setenv("HOIFAST_CACHE_GB", "0")
    own = obtain("a").folder
    backup = shutil.copytree(own, own.with_name("backup"))
    for name, text in FOREIGN.items():
        (engines_dir() / name).parent.mkdir(exist_ok=True)
        (engines_dir() / name).write_text(text)
    assert names() == ["a"]
    action()
    assert not own.exists()
    assert {name: (engines_dir() / name).read_text() for name in FOREIGN} == FOREIGN
    assert (backup / "plan").read_bytes() == b"whole"


def test_clearing_leaves_no_entry_and_no_remembered_digest():
    obtain("a")
    assert list(engines_dir().glob(".digests/*"))
    cache.clear()
    assert {path.parent.name for path in engines_dir().rglob("*") if path.is_file()} <= {".locks"}


def test_a_linked_entry_is_unlinked_and_its_target_stays(tmp_path):
    folder = obtain("a").folder
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    assert len(cache.clear()) == 1
    assert plans(tmp_path) == [b"whole"]


def test_an_entry_of_release_0_2_0_is_listed_and_cleared():
    folder = engines_dir() / hashlib.sha256(b'{"cuda": null, "network": "old"}').hexdigest()[:24]
    folder.mkdir(parents=True)
    (folder / "entry.json").write_text(
        '{"facts": {"network": "old", "cuda": null}, "label": "mini", "files": {}, "size": 0}'
    )
    assert names() == ["old"]
    cache.clear()
    assert not folder.exists()


def test_a_tilde_in_the_cache_folder_means_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HOIFAST_CACHE", "~/x")
    monkeypatch.chdir(tmp_path)
    assert obtain("a").folder.parent == tmp_path / "home/x/engines"
    monkeypatch.setenv("HOIFAST_CACHE", "~no-such-user/x")
    with pytest.raises(EngineError, match="no home folder"):
        obtain("a")


def test_the_cap_drops_the_least_recently_used_but_never_the_newest(monkeypatch):
    monkeypatch.setenv("HOIFAST_CACHE_GB", "2.5e-6")
    for age, name in enumerate("ab"):
        os.utime(obtain(name, bytes(1000)).folder / cache.MANIFEST, (age, age))
    obtain("a")
    obtain("c", bytes(1000))
    assert sorted(names()) == ["a", "c"]
    obtain("huge", bytes(5000))
    assert names() == ["huge"]


@pytest.mark.parametrize("text", ["lots", "-1", "nan", "inf"])
def test_a_bad_cap_is_refused_before_the_build(monkeypatch, text):
    monkeypatch.setenv("HOIFAST_CACHE_GB", text)
    with pytest.raises(EngineError, match=f"HOIFAST_CACHE_GB is '{text}'"):
        cache.obtain({}, "model", lambda folder: pytest.fail("it was built"))
