"""Shared by the tests against the stand-in and against ComfyUI itself."""

import json
import shutil
from pathlib import Path

import torch
from diffusers import DDIMScheduler

import hoifast
from hoifast.perception.perceiver import Perceiver
from hoifast.presets import Guidance
from tests.comfyui.stand_in import NODES
from tests.perception import toys
from tests.support import plain
from tests.support.scenes import POSE, fixed_instances

SIDE = 128
PHOTO = NODES.parent / "examples" / "spare-arm.png"
MINI = {"detector": "segmenter.onnx", "pose_model": "pose.onnx"}
FIXED = {"detector": "fixed-segmenter.onnx", "pose_model": "fixed-pose.onnx"}
WIDGETS = "INT", "FLOAT", "STRING", "BOOLEAN", "COMBO"


class Constant(torch.nn.Module):
    def __init__(self, *outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, images):
        return tuple(output.float()[None] + 0 * images.mean() for output in self.outputs)


def write_models(folder):
    """`mini`'s detector and pose model, and a pair that finds a person and a horse in any picture."""
    folder.mkdir(parents=True)
    for file in [*MINI.values(), "pose.hoifast.json"]:
        shutil.copy(Path(hoifast.__file__).with_name("mini") / file, folder)
    person, horse = (torch.from_numpy(each.mask) for each in fixed_instances(SIDE, SIDE))
    classes = 20 * torch.stack([~(person | horse), person, horse])
    labels = ["background", "person", "horse"]
    toys.export(Constant(classes), folder / FIXED["detector"], (SIDE, SIDE), 1, labels)
    x, y, confidence = torch.tensor(POSE).T[..., None]
    peaks = (confidence * (torch.arange(64) == (bins * 8).round()) for bins in (x, y))
    toys.export(Constant(*peaks), folder / FIXED["pose_model"], (32, 32), 1)


def fixed_maps(folder):
    """The plain implementation's attention maps, for what the fixed pair finds."""
    perceiver = Perceiver("cpu", *(folder / file for file in FIXED.values()))
    (scene,) = perceiver.detect_scenes(torch.zeros(1, 3, SIDE, SIDE, dtype=torch.uint8), [""], [Guidance()])
    return plain.attention_maps(scene.joints, fixed_instances(SIDE, SIDE)[1].mask)


def plain_latent(pipe, prompt, seed, steps, **guidance):
    """With these settings, DDIM is ComfyUI's `euler` on its `simple` schedule."""
    settings = {"timestep_spacing": "trailing", "set_alpha_to_one": True}
    pipe.scheduler = DDIMScheduler.from_config(pipe.scheduler.config, **settings)
    return plain.sample(pipe, prompt, seed, (SIDE, SIDE), steps, "ddim", **guidance)[0]


def example(name, input_types):
    """An example as ComfyUI's page would send it. `input_types` gives a node's, or None to omit it."""
    workflow = json.loads((NODES / "example_workflows" / f"{name}.json").read_text())
    sources = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    graph = {}
    for node in workflow["nodes"]:
        if (declared := input_types(node["type"])) is None:
            continue
        inputs, values = {}, iter(node["widgets_values"])
        for key, (kind, *options) in (declared["required"] | declared.get("optional", {})).items():
            if isinstance(kind, list) or kind in WIDGETS:
                inputs[key] = next(values)
                if options and options[0].get("control_after_generate"):
                    next(values)
        inputs |= {each["name"]: sources[each["link"]] for each in node["inputs"]}
        graph[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return graph
