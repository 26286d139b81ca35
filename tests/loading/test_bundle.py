import json

import pytest

from hoifast import InputError, ModelSpec
from hoifast.loading.bundle import MINI


def test_a_folder_with_a_manifest_brings_its_companions_and_is_still_checked_for_safety(tmp_path):
    (tmp_path / "bundle.json").write_bytes((MINI / "bundle.json").read_bytes())
    own, built_in = (ModelSpec.of(model=model).resolved() for model in (tmp_path, "mini"))
    for name in "model", "inpaint_model", "adapter", "detector", "pose_model":
        assert getattr(own, name) == tmp_path / getattr(built_in, name).relative_to(MINI)
    assert own.makes_photos and own.for_inpainting().makes_photos
    assert not built_in.makes_photos and not built_in.for_inpainting().makes_photos


@pytest.mark.parametrize(("content", "says"), [({"version": 2}, "upgrade hoifast"), ({"pose": "a"}, "pose")])
def test_a_manifest_that_cannot_be_used_is_refused(content, says, tmp_path):
    (tmp_path / "bundle.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=says):
        ModelSpec.of(model=tmp_path).resolved()
