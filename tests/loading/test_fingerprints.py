import hashlib
import json
from pathlib import Path

from hoifast.loading.files import fingerprint
from hoifast.loading.spec import ModelSpec


def test_a_fingerprint_is_of_the_contents_in_order(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name * 2)
    listed = '["{}", "{}"]'.format(*(hashlib.sha256(each).hexdigest() for each in (b"bb", b"aa")))
    assert fingerprint(tmp_path / "b", tmp_path / "a") == hashlib.sha256(listed.encode()).hexdigest()


def test_mini_has_the_fingerprint_that_a_stored_folder_knows_it_by():
    stored = json.loads((Path(__file__).parents[1] / "formats/samples-1/samples.json").read_text())
    assert ModelSpec.of(model="mini").fingerprint()["model"][:16] == stored["networks"]["--model"]
