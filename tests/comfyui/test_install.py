"""The install step, and the copy that it makes."""

import importlib.util
import os
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.comfyui.stand_in import NODES


def metadata(name, version, needs=()):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    return "\n".join(lines + [f"Requires-Dist: {each}" for each in needs]) + "\n"


def write_wheel(folder, name, version, needs=()):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{info}/METADATA", metadata(name, version, needs))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


class Comfy:
    """A folder and a Python with empty packages. pip sees only `wheels`."""

    def __init__(self, folder):
        self.folder, self.wheels, self.target = (
            folder,
            folder / "wheels",
            folder / "custom_nodes/hoifast-nodes",
        )
        self.wheels.mkdir()
        self.target.parent.mkdir()
        venv.create(folder / "venv")
        (self.site,) = folder.glob("venv/lib/*/site-packages")
        (self.site / "pip").symlink_to(importlib.util.find_spec("pip").submodule_search_locations[0])
        for module in "torchsde", "torchvision", "pydantic", "cv2", "platformdirs", "numpy":
            (self.site / f"{module}.py").touch()
        (self.site / "numpy-1.26.dist-info").mkdir()
        (self.site / "numpy-1.26.dist-info/METADATA").write_text(metadata("numpy", "1.26"))
        write_wheel(self.wheels, "numpy", "2.0")
        write_wheel(self.wheels, "onnxruntime", "2.0", ["numpy>=2"])

    def install(self, folder=None):
        pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.wheels), "PIP_CONFIG_FILE": os.devnull}
        command = [self.folder / "venv/bin/python", NODES / "install.py", folder or self.folder]
        return subprocess.run(command, env=pip, capture_output=True, text=True)

    def packages(self):
        return sorted(each.stem for each in self.site.glob("*.dist-info"))


@pytest.fixture
def comfy(tmp_path):
    return Comfy(tmp_path)


def test_it_changes_no_package_or_stops(comfy):
    refused = comfy.install()
    assert refused.returncode and "could not add onnxruntime" in refused.stderr
    assert "numpy>=2" in refused.stdout
    assert comfy.packages() == ["numpy-1.26"] and not comfy.target.exists()

    write_wheel(comfy.wheels, "onnxruntime", "1.0", ["numpy"])
    assert comfy.install().returncode == 0
    assert comfy.packages() == ["numpy-1.26", "onnxruntime-1.0"]


def test_it_names_a_wrong_folder_or_python_and_replaces_only_its_own_copy(comfy):
    (comfy.site / "onnxruntime.py").touch()
    assert "has no custom_nodes" in comfy.install(comfy.wheels).stderr
    comfy.target.mkdir()
    assert "holds something else" in comfy.install().stderr
    comfy.target.rmdir()
    assert comfy.install().returncode == 0
    (stale := comfy.target / "old.py").touch()
    assert comfy.install().returncode == 0 and not stale.exists()
    (comfy.site / "torchsde.py").unlink()
    assert "Use the Python that runs ComfyUI" in comfy.install().stderr


CHECK = """
import sys
from unittest import mock
# What hoifast needs elsewhere, and neither ComfyUI nor the install step brings.
sys.modules |= dict.fromkeys(["click", "diffusers", "onnx", "onnxscript", "openvino", "rich", "transformers"])
sys.modules["huggingface_hub"] = mock.Mock(spec=["constants", "hf_hub_url"])  # ComfyUI may have its 0.x
import stand_in, torch
folder, mini = sys.argv[1:]
package = stand_in.load_nodes(folder, mini)
assert [node.INPUT_TYPES() for node in package.NODE_CLASS_MAPPINGS.values()]
assert not {"hoifast", "cv2", "onnxruntime"} & set(sys.modules)

files = {"detector": f"{mini}/segmenter.onnx", "pose_model": f"{mini}/pose.onnx"}
image = torch.ones(1, 64, 64, 3)
package.PibgNode().patch(None, 1, 1, draft=image, **files)
package.pibg._blurred_under(torch.ones(1, 1, 3, 3), torch.ones(1, 4, 1, 3, 3))
package.repair.Painter.__call__ = lambda self, picture, *rest: [picture.point(lambda level: 0)]
settings = dict.fromkeys(package.RepairNode.INPUT_TYPES()["required"]) | {"size": 64, "candidates": 1}
settings |= {"model": mock.MagicMock(), "positive": [], "negative": []}
settings |= {"image": image, "mask": image[..., 0], "seed": 0, "denoise": 1}
package.RepairNode().repair(**settings, **files)
assert sys.modules["hoifast"].__file__.startswith(folder)
"""


def test_the_copy_loads_nothing_until_a_node_runs_and_needs_only_comfyuis_packages(comfy):
    (comfy.site / "onnxruntime.py").touch()
    comfy.install()
    command = [sys.executable, "-c", CHECK, comfy.target, NODES.parent / "hoifast" / "mini"]
    subprocess.run(command, cwd=NODES.parent / "tests" / "comfyui", check=True)
