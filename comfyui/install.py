"""Installs hoifast's nodes. Run it with the Python that runs ComfyUI, and again to update them."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = ["hoifast", "engines/hoifast_engines", "kernels/hoifast_kernels"]
# By module, because several distributions hold cv2 and onnxruntime, and would overwrite each other.
NEEDED = {"cv2": "opencv-python-headless", "onnxruntime": "onnxruntime", "platformdirs": "platformdirs"}


def add_missing_packages() -> None:
    missing = [package for module, package in NEEDED.items() if find_spec(module) is None]
    if not missing:
        return
    with tempfile.TemporaryDirectory() as folder:
        pip, pins = [sys.executable, "-m", "pip"], Path(folder, "pins.txt")
        installed = subprocess.run([*pip, "list", "--format=freeze"], stdout=subprocess.PIPE)
        pins.write_bytes(installed.stdout)
        command = [*pip, "install", "--only-binary=:all:", "--constraint", str(pins), *missing]
        if installed.returncode or subprocess.run(command).returncode:
            sys.exit(f"Stopped: pip could not add {', '.join(missing)} and leave ComfyUI's packages alone.")


def install(comfyui: Path) -> Path:
    if not (comfyui / "custom_nodes").is_dir():
        sys.exit(f"Stopped: {comfyui} has no custom_nodes. Name ComfyUI's folder.")
    if sys.version_info < (3, 11):  # noqa: UP036 (ComfyUI also runs on older ones)
        sys.exit(f"Stopped: hoifast needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    if not all(map(find_spec, ["torchsde", "torchvision", "pydantic"])):
        sys.exit(f"Stopped: {sys.executable} lacks ComfyUI's packages. Use the Python that runs ComfyUI.")
    target = comfyui / "custom_nodes" / "hoifast-nodes"
    if target.exists() and not (target / "packages" / "hoifast").is_dir():
        sys.exit(f"Stopped: {target} holds something else. Move it away.")
    add_missing_packages()
    if target.exists():
        shutil.rmtree(target)
    # ComfyUI-Manager would run an install.py that it found there.
    unused = shutil.ignore_patterns("__pycache__", "mini", "install.py")
    for package in PACKAGES:
        shutil.copytree(HERE.parent / package, target / "packages" / Path(package).name, ignore=unused)
    shutil.copytree(HERE, target, ignore=unused, dirs_exist_ok=True)
    return target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path, help="ComfyUI's folder, which holds custom_nodes")
    print(f"Installed in {install(parser.parse_args().comfyui)}. Restart ComfyUI.")
