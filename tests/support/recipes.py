"""Recipes as A1111 and ComfyUI write them."""

import io

from PIL.PngImagePlugin import PngInfo

A1111 = (
    "a person riding a (horse:1.3),\n馬 <lora:ink:0.8>\nNegative prompt: blurry,\nextra arms\n"
    'Steps: 20, Sampler: Euler a, Seed: 7, Lora hashes: "ink: 0a1b, \\"x\\": 2c", Size: 512x768\n'
    "Template: a __person__"
)


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


GRAPH = {
    "1": node("KSampler", positive=["8", 0], negative=["9", 0], latent_image=["2", 0]),
    "2": node("KSampler", positive=["3", 0], negative=["3", 1], latent_image=["7", 0], sampler_name="euler"),
    "3": node("ControlNetApplyAdvanced", positive=["4", 0], negative=["5", 0], strength=1),
    "4": node("CLIPTextEncodeSDXL", text_g=["6", 0], text_l=["6", 0]),
    "5": node("CLIPTextEncode", text="blurry"),
    "6": node("PrimitiveString", value="a person riding a horse"),
    "7": node("EmptyLatentImage", width=512),
    "8": node("CLIPTextEncode", text="sharp details"),
    "9": node("ConditioningZeroOut", conditioning=["8", 0]),
}


def as_png(image, **chunks):
    text = PngInfo()
    for name, value in chunks.items():
        text.add_text(name, value)
    image.save(file := io.BytesIO(), "PNG", pnginfo=text)
    return file.getvalue()
