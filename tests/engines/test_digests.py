import hashlib
import os

import pytest

from hoifast_engines import digests
from hoifast_engines.digests import Weights, file_digest, source_digest

pytestmark = pytest.mark.usefixtures("empty_cache")


def rewrite_unnoticeably(path, content):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)


def test_an_untouched_file_is_read_once(tmp_path, monkeypatch):
    (path := tmp_path / "weights").write_bytes(b"first")
    assert file_digest(path) == hashlib.sha256(b"first").hexdigest()
    monkeypatch.setattr(digests, "_hash", lambda path: pytest.fail("it was read again"))
    assert file_digest(path) == hashlib.sha256(b"first").hexdigest()


@pytest.mark.parametrize("damage", [b"", b"\xff" * 64, b"0" * 32, b"\0" * 64])
def test_a_damaged_memo_is_made_again(tmp_path, empty_cache, damage):
    (path := tmp_path / "weights").write_bytes(b"first")
    file_digest(path)
    (memo,) = empty_cache.glob(".digests/*")
    memo.write_bytes(damage)
    assert file_digest(path) == memo.read_text() == hashlib.sha256(b"first").hexdigest()


def test_a_change_in_place_is_seen_however_soon_it_comes(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"0")
    for content in (str(digit).encode() for digit in range(10)):
        rewrite_unnoticeably(path, content)
        assert file_digest(path) == hashlib.sha256(content).hexdigest()


def test_weights_go_by_content_scale_and_order_and_not_by_name(tmp_path):
    def lora(folder, content):
        (tmp_path / folder).mkdir()
        (path := tmp_path / folder / "lora.safetensors").write_bytes(content)
        return [path]

    a, b, twin = lora("a", b"A"), lora("b", b"B"), lora("twin", b"A")
    recipes = [[(a, 1.0)], [(b, 1.0)], [(a, 0.5)], [(a, 1.0), (b, 0.5)], [(a, 0.5), (b, 1.0)]]
    assert len({Weights("model", parts).digest for parts in recipes}) == len(recipes)
    assert Weights("other", [(twin, 1.0)]).digest == Weights("model", [(a, 1.0)]).digest


def test_weights_of_unknown_content_match_nothing(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    old, loading = Weights("", [([path], 1)]).digest, Weights("", [([path], 1)])
    rewrite_unnoticeably(path, b"new")
    assert loading.digest not in (old, Weights("", [([path], 1)]).digest)
    assert Weights().digest != Weights().digest


@pytest.mark.parametrize(("name", "counts"), [("kernel.py", True), ("_cuda.so", True), ("kernel.pyc", False)])
def test_the_code_digest_follows_sources_and_the_extension(tmp_path, name, counts):
    (tmp_path / name).write_text("1")
    before = source_digest([tmp_path])
    (tmp_path / name).write_text("2")
    assert (source_digest([tmp_path]) != before) == counts
