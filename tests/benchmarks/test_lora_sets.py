"""LoRA sets: what sixteen of them cost, and a server of four beside diffusers' `set_adapters`.

Each is of rank 32, on every layer of the transformer blocks and of the text encoder, as kohya trains them.
Each side has its own default precision and engine.
"""

import base64
import gc
import io
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from statistics import median
from types import SimpleNamespace

import numpy as np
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
from tests.benchmarks.timing import TIMED, assert_same_results, race
from tests.benchmarks.workload import HALF, ON_GPU, PROMPT, new_prompts
from tests.server.support import GENERATIONS, image_of, running
from tests.support.compare import DEVICE, random
from tests.support.loras import random_lora
from tests.support.scenes import FixedDetector

pytestmark = TIMED
CLIENTS, SERVED_SETS = 8, 4
ALONE = "http, one at a time"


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


def bytes_held():
    gc.collect()
    trim_heap()
    return torch.cuda.memory_allocated() if ON_GPU else psutil.Process().memory_info().rss


def test_sixteen_sets(benchmark, workload, sets):
    """Their pipeline loads first, so what the libraries take at their first use counts against them."""
    readings = [bytes_held()]
    step = stepper(pipeline := load(workload, sets), "set15")
    readings.append(bytes_held())
    plain_step = stepper(load(workload, {}), None)
    with_sets, without = np.diff([*readings, bytes_held()])
    unet = sum(each.nbytes for each in pipeline.models.primary.engine.networks.unet.buffers())

    engines = cycle([pipeline.models.for_task("generate", name).engine for name in sets])
    runs = {"step, no sets": plain_step, "step, 16 sets": step, "switch": lambda: next(engines).activate()}
    calls = 1 if workload.full and not ON_GPU else 10
    race(benchmark, f"LoRA sets on {pipeline.engine}", runs, repeats=max(4, workload.repeats), calls=calls)
    plain, steps, switches = map(np.array, benchmark.extra_info["seconds"].values())
    added, slower, share = with_sets - without, median(steps / plain), median(switches / steps)
    benchmark.extra_info["note"] = (
        f"they add at most {added / 1e9:.2f} GB to a U-Net of {unet / 1e9:.2f} GB, "
        f"a step takes {slower:.3f} times as long, and a switch {share:.2f} steps"
    )
    assert not workload.full or (added < unet and slower <= 1.05 and (ON_GPU or share < 1))


def diffusers_app(workload, sets, side):
    pipeline = StableDiffusionPipeline.from_pretrained(workload.checkpoint, dtype=HALF).to(DEVICE)
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
    pipeline.set_progress_bar_config(disable=True)
    for name, path in sets.items():
        pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name=name)
    app, lock = FastAPI(), threading.Lock()

    @app.post(GENERATIONS)
    def generate(body: dict):
        generator = torch.Generator().manual_seed(body["seed"])
        noise = torch.randn(1, 4, side // 8, side // 8, generator=generator).to(HALF)
        with lock:
            pipeline.set_adapters(body["model"])
            (image,) = pipeline(body["prompt"], side, side, body["steps"], latents=noise).images
        image.save(file := io.BytesIO(), "PNG")
        return {"data": [{"b64_json": base64.b64encode(file.getvalue()).decode()}]}

    return app


def test_eight_clients_with_four_sets(benchmark, workload, sets):
    """Each client keeps to one set, and asks again when it has its answer. Neither side repairs.

    `ALONE` is hoifast behind a lock too. Its gain is the engine's, and the rest comes from shared batches.
    Full-size networks on a CPU get one request from each client, at half the side, and skip that case.
    """
    sets, slow = dict([*sets.items()][:SERVED_SETS]), workload.full and not ON_GPU
    requests, side = (1, workload.size // 2) if slow else (4, workload.size)
    pipeline, lock, latencies = load(workload, sets), threading.Lock(), defaultdict(list)
    if slow:  # only the graphs for one and two clients: a whole warm-up makes the repair's too
        pipeline.warmup = lambda *_, **__: [
            pipeline.generate_many([PROMPT] * n, width=side, height=side, steps=1, rounds=0) for n in (1, 2)
        ]

    def send(case, index, prompt):
        body = {"model": f"set{index % SERVED_SETS}", "prompt": prompt, "seed": index, "rounds": 0}
        body |= {"steps": workload.steps, "size": f"{side}x{side}"}
        began, client = time.perf_counter(), theirs if case == "set_adapters" else ours
        with lock if case == ALONE else nullcontext():
            image = image_of(client.post(GENERATIONS, json=body, timeout=None))
        latencies[case].append(time.perf_counter() - began)
        return image

    def crowd(case, prompts):
        return [*threads.map(lambda k: [send(case, k, each) for each in prompts[k]][-1], range(CLIENTS))]

    def new_crowd():
        return [[new_prompts(requests) for _ in range(CLIENTS)]]

    runs = {case: partial(crowd, case) for case in ("http", *[ALONE] * (not slow), "set_adapters")}
    with (
        running(create_app(pipeline, tasks=["generate"], sizes=[(side, side)])) as ours,
        running(diffusers_app(workload, sets, side)) as theirs,
        ThreadPoolExecutor(CLIENTS) as threads,
    ):
        for run in () if slow else runs.values():
            run([new_prompts() for _ in range(CLIENTS)])
        latencies.clear()
        images = race(benchmark, "8 clients, 4 LoRA sets", runs, repeats=workload.repeats, given=new_crowd)
    count, primary = CLIENTS * requests, pipeline.models.primary
    figures = (
        f"{case}: {count / median(benchmark.extra_info['seconds'][case]):.3g} images/s, "
        f"latency {median(each):.3g} s at the median and {max(each):.3g} s at worst"
        for case, each in latencies.items()
    )
    note = f"{side} px, {pipeline.engine} in {primary.origin.dtype}; {'; '.join(figures)}"
    benchmark.extra_info.update(calls=count, note=note)
    assert_same_results(benchmark, images, primary.runtime.dtype)
