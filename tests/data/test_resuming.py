"""Runs that release 0.2.0 began on faulty annotations. The digests are those that it computed."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hoifast import InputError
from hoifast.cli import main
from hoifast.data.resuming import as_begun
from hoifast.training.examples import read_examples
from hoifast.training.settings import Data
from hoifast_engines.digests import file_digest
from tests.synthesis.stand_ins import run, write_source

FORMATS = Path(__file__).parents[1] / "formats"
RUN = FORMATS / "training-1"
WARNING = "Release 0.2.0 began this run"

_BOXES = [{"bbox": [3, 3, 14, 30], "category_id": 1}, {"bbox": [13, 9, 30, 26], "category_id": 47}]
_HOLD_CUP = {"subject_id": 0, "object_id": 1, "category_id": 37}
_IMAGE = {"id": 1, "file_name": "a.png", "width": 32, "height": 32}
_CUP = {"image_id": 1, "category_id": 1, "bbox": [4, 4, 20, 20]}
FAULTY = {
    "an own interaction id": [
        {"file_name": "a.png", "annotations": _BOXES, "hoi_annotation": [_HOLD_CUP | {"hoi_category_id": 1}]}
    ],
    "an image listed twice": [
        {"file_name": "a.png", "annotations": _BOXES, "hoi_annotation": [_HOLD_CUP | {"category_id": verb}]}
        for verb in (37, 9)
    ],
    "an inverted box": {
        "filenames": ["a.png"],
        "size": [[32, 32]],
        "annotation": [{"boxes_h": [[14, 3, 3, 30]], "boxes_o": [[13, 9, 30, 26]], "hoi": [297]}],
    },
    "a brush mask and a box outside": {
        "images": [_IMAGE],
        "categories": [{"id": 1, "name": "cup"}],
        "annotations": [
            _CUP | {"iscrowd": 1, "attributes": {"occluded": False}},
            _CUP | {"bbox": [20, 20, 30, 30]},
        ],
    },
}
DIGESTS = {
    "an own interaction id": "5470a396b812442fdf669b35458b0b7bba8c3fe84fa62265de7bfdc7fca07ded",
    "an image listed twice": "5316afc753c616208e97283755e6f6a353c54a233941f9fafc9d9882fc4de8a5",
    "an inverted box": "dd18dd77ff7b31313ce3dd76b1afab663c3449e729d6947aca2ee63b6699d926",
    "a brush mask and a box outside": "2f7556e54fd96d1ecc25ed87496a30a54920fcda29aca1be73f582d9fbf5a17f",
}


def write(folder, name):
    (path := folder / "labels.json").write_text(json.dumps(FAULTY[name]))
    return path


@pytest.mark.parametrize("name", FAULTY)
def test_training_gets_the_examples_that_it_began_with(name, tmp_path, caplog):
    data = Data(annotations=write(tmp_path, name), images=RUN / "images")

    def digest(stored):
        try:
            return as_begun(
                lambda readers: read_examples(data, "controlnet", None, readers).digest, str, stored
            )
        except InputError:
            return "refused"

    assert DIGESTS[name] != digest(None) == digest("of another run") and WARNING not in caplog.text
    assert digest(DIGESTS[name]) == DIGESTS[name] and WARNING in caplog.text


def test_a_checkpoint_resumes_more_than_once(tmp_path):
    name = "an inverted box"
    checkpoint = shutil.copytree(RUN / "work", tmp_path / "work") / "lora/checkpoint.safetensors"
    with safe_open(checkpoint, "pt") as file:
        state = json.loads(file.metadata()["hoifast_training"])
    state["identity"]["data"] = DIGESTS[name]
    save_file(
        load_file(RUN / "work/lora/checkpoint.safetensors"),
        checkpoint,
        {"hoifast_training": json.dumps(state)},
    )

    data = ["--model", RUN / "base", "--annotations", write(tmp_path, name), "--images", RUN / "images"]
    for steps in 3, 4:
        folders = [
            "--adapter",
            FORMATS / "adapter-1",
            "--work",
            tmp_path / "work",
            "-o",
            tmp_path / str(steps),
        ]
        recipe = f"--steps {steps} --batch-size 2 --learning-rate 0.01 --rank 1 --alpha 2 --sample-every 0"
        arguments = ["train", "lora", "--device", "cpu", *data, *folders, *recipe.split()]
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0 and f"Resuming from step {steps - 1}" in result.stderr, result.output


def faulty_source(folder):
    """One image is listed twice."""
    entries = json.loads((write_source(folder) / "pairs.json").read_text())
    (folder / "pairs.json").write_text(json.dumps([*entries, entries[1]]))
    return folder


def test_a_synthetic_set_resumes_more_than_once(tmp_path, caplog):
    source, out = (
        faulty_source(tmp_path / "source"),
        shutil.copytree(FORMATS / "synthesis-1", tmp_path / "out"),
    )
    with pytest.raises(InputError, match="listed a second time"):
        run(source, tmp_path / "new", 1)
    manifest = json.loads((out / "dataset.json").read_text())
    manifest["settings"]["annotations"] = "a10f014f6632"
    (out / "dataset.json").write_text(json.dumps(manifest))
    assert [run(source, out, count).accepted for count in (4, 12)] == [4, 12] and WARNING in caplog.text


def test_a_folder_of_samples_gets_the_rest_of_its_references(tmp_path):
    source, out = faulty_source(tmp_path / "source"), shutil.copytree(FORMATS / "samples-1", tmp_path / "out")
    manifest = json.loads((out / "samples.json").read_text())
    manifest["references"] = {"--annotations": file_digest(source / "pairs.json")[:16], "--references": 200}
    (out / "samples.json").write_text(json.dumps(manifest))

    def crop(folder, category):
        data = ["--annotations", source / "pairs.json", "--images", source / "images", "--category", category]
        arguments = ["sample", "--model", "mini", "-n", 0, "-o", folder, *data]
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    assert "listed a second time" in crop(tmp_path / "new", "ride_bicycle").stderr
    for category, count in ("ride_bicycle", 8), ("hold_umbrella", 1):
        assert WARNING in crop(out, category).stderr
        assert len(list((out / "real" / category).iterdir())) == count
