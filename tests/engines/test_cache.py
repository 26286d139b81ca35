import errno
import os
import subprocess
import sys
import threading

import pytest

from hoifast_engines import cache
from hoifast_engines.errors import EngineError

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
def test_a_damaged_entry_is_built_and_proven_again(name, damage):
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
