"""LoRA sets: what sixteen of them cost, and a server of four beside diffusers' `set_adapters`.

Each is of rank 32, on every layer of the transformer blocks and of the text encoder, as kohya trains them.
Each side has its own default precision and engine.
"""

import base64
import gc
import io
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import cycle
from statistics import median
from types import SimpleNamespace

import psutil
import pytest
import torch
from diffusers import DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from fastapi import FastAPI
from transformers import CLIPTextConfig, CLIPTextModel

from hoifast import Pipeline, Request
from hoifast.server import create_app
from hoifast_engines.host import trim_heap
from tests.benchmarks.files import once
from tests.benchmarks.timing import SAME_RESULT, TIMED, difference, measure, race
from tests.benchmarks.workload import HALF, ON_GPU, PROMPT, new_prompts
from tests.server.support import GENERATIONS, image_of, running
from tests.support.compare import DEVICE, random
from tests.support.loras import random_lora
from tests.support.scenes import FixedDetector

pytestmark = TIMED
CLIENTS, SERVED_SETS = 8, 4


@pytest.fixture(scope="module")
def sets(workload):
    with torch.device("meta"):
        shapes = SimpleNamespace(
            unet=UNet2DConditionModel.from_config(
                UNet2DConditionModel.load_config(workload.checkpoint / "unet")
            ),
            text_encoder=CLIPTextModel(CLIPTextConfig.from_pretrained(workload.checkpoint / "text_encoder")),
        )
    write = partial(random_lora, pipeline=shapes, rank=32)
    return {
        f"set{k}": once(workload.beside(f"lora{k}.safetensors"), partial(write, seed=k)) for k in range(16)
    }


def load(workload, sets):
    return Pipeline.load(workload.checkpoint, lora_sets=sets, detector=FixedDetector())


def stepper(pipeline, name):
    """Puts the set's weights in place. The function that it returns evaluates a guidance pair."""
    model = pipeline.models.for_task("generate", name).model
    latents = random(1, *[pipeline.native_size // 8] * 2, 4)
    model.engine.activate()
    with model.engine.exclusive():
        plan = model.plan(Request(PROMPT).resolved(), latents[0])

    def step():
        with model.engine.exclusive():
            return model.engine.unet(latents, plan.times[:1], plan.contexts[:1])

    step()
    return step


def bytes_held(workload, sets):
    """After a step with the first set and with the last, and the bytes of the U-Net's own weights."""
    pipeline = load(workload, sets)
    for name in [*sets][:: len(sets) - 1] or [None]:
        stepper(pipeline, name)
    gc.collect()
    trim_heap()
    held = torch.cuda.memory_allocated() if ON_GPU else psutil.Process().memory_info().rss
    return held, sum(each.nbytes for each in pipeline.models.primary.engine.networks.unet.buffers())


def test_sixteen_sets_add_less_than_a_unet(benchmark, workload, sets):
    def in_new_process(sets):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            return child.submit(bytes_held, workload, sets).result()

    both = partial(map, in_new_process, [{}, sets])
    (plain, unet), (held, _) = measure(benchmark, "16 LoRA sets", "two starts", lambda: [*both()], repeats=1)
    added = held - plain
    benchmark.extra_info["note"] = f"they add {added / 1e9:.2f} GB, and the U-Net has {unet / 1e9:.2f} GB"
    assert added < unet or not workload.full


def test_a_step_and_a_switch(benchmark, workload, sets):
    pipeline = load(workload, sets)
    engines = cycle([pipeline.models.for_task("generate", name).engine for name in sets])
    runs = {
        "step, no sets": stepper(load(workload, {}), None),
        "step, 16 sets": stepper(pipeline, "set15"),
        "switch": lambda: next(engines).activate(),
    }
    slow = workload.full and not ON_GPU
    race(benchmark, f"LoRA sets on {pipeline.engine}", runs, repeats=6, calls=1 if slow else 10)
    plain, step, switch = benchmark.extra_info["seconds"].values()
    slower, share = (
        median(a / b for a, b in zip(*pair, strict=True)) for pair in ((step, plain), (switch, step))
    )
    benchmark.extra_info["note"] = f"a step takes {slower:.3f} times as long, and a switch {share:.2f} steps"
    assert not workload.full or (slower <= 1.05 and (ON_GPU or share < 1))


def diffusers_app(workload, sets):
    pipeline = StableDiffusionPipeline.from_pretrained(workload.checkpoint, dtype=HALF).to(DEVICE)
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
    pipeline.set_progress_bar_config(disable=True)
    for name, path in sets.items():
        pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name=name)
    app, lock = FastAPI(), threading.Lock()

    @app.post(GENERATIONS)
    def generate(body: dict):
        noise = torch.randn(1, 4, *[workload.size // 8] * 2, generator=torch.manual_seed(body["seed"]))
        with lock:
            pipeline.set_adapters(body["model"])
            (image,) = pipeline(
                body["prompt"], num_inference_steps=body["steps"], latents=noise.to(HALF)
            ).images
        image.save(file := io.BytesIO(), "PNG")
        return {"data": [{"b64_json": base64.b64encode(file.getvalue()).decode()}]}

    return app


def test_eight_clients_with_four_sets(benchmark, workload, sets):
    """Each client keeps to one set, and asks again when it has its answer. Neither side repairs."""
    sets = dict([*sets.items()][:SERVED_SETS])
    slow = workload.full and not ON_GPU
    pipeline, requests, latencies = load(workload, sets), 1 if slow else 4, {"http": [], "set_adapters": []}
    if slow:  # a whole warm-up makes every graph of the repair too, which takes minutes
        pipeline.warmup = lambda *_, **__: pipeline.generate(PROMPT, steps=1, rounds=0)

    def send(case, index, prompt):
        began = time.perf_counter()
        options = {
            "model": f"set{index % SERVED_SETS}",
            "prompt": prompt,
            "seed": index,
            "steps": workload.steps,
        }
        image = image_of(clients[case].post(GENERATIONS, json=options | {"rounds": 0}, timeout=None))
        latencies[case].append(time.perf_counter() - began)
        return image

    def crowd(case, prompts):
        return [
            *threads.map(
                lambda index: [send(case, index, each) for each in prompts[index]][-1], range(CLIENTS)
            )
        ]

    def new_crowd():
        return [[new_prompts(requests) for _ in range(CLIENTS)]]

    with (
        running(create_app(pipeline, tasks=["generate"])) as ours,
        running(diffusers_app(workload, sets)) as theirs,
        ThreadPoolExecutor(CLIENTS) as threads,
    ):
        clients = {"http": ours, "set_adapters": theirs}
        runs = {case: partial(crowd, case) for case in clients}
        if slow:
            pipeline.generate_many([PROMPT] * 2, steps=1, rounds=0)  # the graph for a set's two clients
        for case in () if slow else clients:
            runs[case](*new_crowd())
            latencies[case].clear()
        images = race(benchmark, "8 clients, 4 LoRA sets", runs, repeats=workload.repeats, given=new_crowd)
    seconds, gap = benchmark.extra_info["seconds"], difference(*images.values())
    benchmark.extra_info["calls"] = CLIENTS * requests
    benchmark.extra_info["note"] = (
        f"{pipeline.engine} in {pipeline.models.primary.origin.dtype}; "
        + "; ".join(
            f"{case}: {CLIENTS * requests / median(seconds[case]):.3g} images/s, "
            f"latency {median(each):.3g} s at the median and {max(each):.3g} s at worst"
            for case, each in latencies.items()
        )
    )
    benchmark.extra_info.update(differences={"http": gap}, compared_with="set_adapters")
    assert gap < SAME_RESULT[pipeline.models.primary.runtime.dtype]
