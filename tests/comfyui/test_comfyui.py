"""The example workflows in ComfyUI itself, through its HTTP API, with a random full-size SD 1.5.

COMFYUI_FOLDER names ComfyUI, and COMFYUI_PYTHON its Python, to which the install step may add packages.
The rest goes to a temporary folder. This takes about 10 GB, and `stabilityai/sd-vae-ft-mse` in the cache.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import CLIPTextModel, CLIPTokenizer

from tests.comfyui.helpers import FIXED, MINI, PHOTO, SIDE, example, fixed_maps, plain_latent, write_models
from tests.comfyui.stand_in import NODES
from tests.loading.ldm import ldm_weights
from tests.support.checkpoints import SCHEDULER, SD15, quickly_random, text_config
from tests.support.compare import relative_error

FOLDER, PYTHON = os.environ.get("COMFYUI_FOLDER"), os.environ.get("COMFYUI_PYTHON", sys.executable)
CHECKPOINT, STEPS = "v1-5-pruned-emaonly-fp16.safetensors", 4  # the examples' name, for random weights

pytestmark = pytest.mark.skipif(not FOLDER, reason="COMFYUI_FOLDER does not name ComfyUI's folder")


class Server:
    def __init__(self, base, port):
        self.base, self.url = base, f"http://127.0.0.1:{port}"

    def ask(self, path, body=None):
        try:
            with build_opener(ProxyHandler({})).open(
                self.url + path, body and json.dumps(body).encode()
            ) as reply:
                return json.loads(reply.read() or "null")
        except HTTPError as error:
            pytest.fail(error.read().decode())

    def example(self, name):
        return example(name, lambda kind: self.ask(f"/object_info/{kind}").get(kind, {}).get("input"))

    def submit(self, graph):
        answer = self.ask("/prompt", {"prompt": graph})
        assert not answer["node_errors"]
        return answer["prompt_id"]

    def wait(self, job):
        while not (history := self.ask(f"/history/{job}")):
            time.sleep(0.2)
        return history[job]

    def run(self, graph):
        """Each output node's files or text."""
        history = self.wait(self.submit(graph))
        assert history["status"]["completed"], history["status"]
        return {
            node: [self.read(each) for each in next(iter(ui.values()))]
            for node, ui in history["outputs"].items()
        }

    def read(self, output):
        if isinstance(output, str):
            return output
        file = self.base / output["type"] / output["subfolder"] / output["filename"]
        return load_file(file)["latent_tensor"] if file.suffix == ".latent" else np.array(Image.open(file))


@pytest.fixture(scope="module")
def sd15():
    torch.manual_seed(0)
    tokenizer = CLIPTokenizer.from_pretrained(Path(FOLDER, "comfy", "sd1_tokenizer"), model_max_length=77)
    return StableDiffusionPipeline(
        vae=AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse"),
        text_encoder=CLIPTextModel(text_config(SD15["text"], tokenizer)).eval(),
        tokenizer=tokenizer,
        unet=quickly_random(UNet2DConditionModel, SD15["unet"], torch.float16),
        scheduler=PNDMScheduler(**SCHEDULER),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).to(torch.float16)


@pytest.fixture(scope="module")
def server(sd15, tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    for folder in "custom_nodes", "input", "user", "models/checkpoints":
        (base / folder).mkdir(parents=True)
    write_models(base / "models" / "hoifast")
    shutil.copy(PHOTO, base / "input")
    weights = {name: each.contiguous() for name, each in ldm_weights(sd15, 1).items()}
    save_file(weights, checkpoint := base / "models" / "checkpoints" / CHECKPOINT)
    del weights
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([PYTHON, NODES / "install.py", base], env=environment, check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    python, main = Path(PYTHON).absolute(), Path(FOLDER, "main.py").absolute()
    command = [python, main, "--listen", "127.0.0.1", "--port", str(port), "--cpu"]
    command += ["--disable-api-nodes", "--force-fp32", "--base-directory", base]
    command += ["--database-url", f"sqlite:///{base}/user/db"]
    process = subprocess.Popen(command, env=environment, cwd=base)
    try:
        server, ready = Server(base, port), None
        while not ready:
            assert process.poll() is None, "ComfyUI did not start"
            time.sleep(0.5)
            with suppress(URLError):
                ready = server.ask("/system_stats")
        yield server
    finally:
        process.kill()
        process.wait()
        checkpoint.unlink()


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def pibg_graph(server):
    graph = server.example("pibg")
    graph["4"]["inputs"] |= {"width": SIDE, "height": SIDE}
    graph["9"]["inputs"] |= FIXED
    for name, sampler in {"draft": "6", "guided": "11"}.items():
        graph[sampler]["inputs"]["steps"] = STEPS
        graph[name] = node("SaveLatent", samples=[sampler, 0], filename_prefix=name)
    return graph


def repair_graph(server, **settings):
    graph = server.example("repair")
    graph["4"]["inputs"]["image"] = PHOTO.name
    graph["5"]["inputs"] |= {"steps": 1, "candidates": 2, "size": SIDE, **MINI, **settings}
    return graph


def test_pibg_equals_the_plain_implementation(server, sd15):
    graph = pibg_graph(server)
    outputs = server.run(graph)
    assert outputs["10"] == ["Guides the pose and the interaction."]
    maps, prompt = fixed_maps(server.base / "models" / "hoifast"), graph["2"]["inputs"]["text"]
    expected = plain_latent(sd15.to(torch.float32), prompt, 0, STEPS, maps=maps) / 0.18215
    guided, draft = (relative_error(outputs[name][0], expected) for name in ("guided", "draft"))
    print(f"from the plain guided latent: the node's {guided:.1e}, the draft {draft:.1e}")
    assert guided < 1e-5 and draft > 100 * guided


def test_pibg_with_an_empty_mask_gives_the_draft(server):
    graph = pibg_graph(server) | {"empty": node("SolidMask", value=0.0, width=SIDE, height=SIDE)}
    graph["9"]["inputs"]["pose_mask"] = ["empty", 0]
    del graph["9"]["inputs"]["draft"]
    graph["draft"]["inputs"]["filename_prefix"] = "again"
    outputs = server.run(graph)
    assert torch.equal(outputs["guided"][0], outputs["draft"][0])


def test_repair_tries_every_limb(server):
    outputs = server.run(repair_graph(server))
    (best,), (changed,), candidates, (summary,) = (outputs[each] for each in "6789")
    assert np.array_equal(changed.any(-1), (best != np.array(Image.open(PHOTO))).any(-1))
    assert len(candidates) >= 8 and summary.startswith("repaired" if changed.any() else "unchanged")


def test_repair_changes_only_its_mask(server):
    graph = repair_graph(server, mask=["spot", 0])
    graph["black"] = node("SolidMask", value=0.0, width=SIDE, height=SIDE)
    graph["white"] = node("SolidMask", value=1.0, width=30, height=40)
    graph["spot"] = node(
        "MaskComposite", destination=["black", 0], source=["white", 0], x=20, y=50, operation="add"
    )
    outputs = server.run(graph)
    changed = (outputs["6"][0] != np.array(Image.open(PHOTO))).any(-1)
    assert np.array_equal(outputs["7"][0].any(-1), changed)
    assert changed.sum() == changed[50:90, 20:50].sum() > 600


def test_cancel_stops_a_repair(server):
    job = server.submit(repair_graph(server, steps=1000))
    time.sleep(5)
    server.ask("/interrupt", {"prompt_id": job})
    kind, where = server.wait(job)["status"]["messages"][-1]
    assert kind == "execution_interrupted" and where["node_type"] == "HoifastRepair"
