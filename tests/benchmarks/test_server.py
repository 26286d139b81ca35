"""The server under load: latency and throughput, and memory over a thousand requests."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from hoifast import Pipeline
from hoifast.server import create_app
from hoifast.server.service import TRIM_EVERY
from tests.benchmarks.baselines import Baseline
from tests.benchmarks.interfaces import client_of, pictures_in
from tests.benchmarks.timing import TIMED, measure, race
from tests.benchmarks.workload import ON_GPU, RELEASED, TUNED, new_prompts
from tests.server.support import EDITS, REFINEMENTS, image_of, running

pytestmark = TIMED
IMAGES = 32 if ON_GPU else 8  # in one turn
# Resident memory rises between two trims of the heap, so every reading is as far from the last trim.
BETWEEN_READINGS, READINGS, LEVEL = 4 * TRIM_EVERY, 8, 1.03
REQUESTS = BETWEEN_READINGS * READINGS


@pytest.mark.parametrize("clients", [1, 8, 32])
def test_clients(benchmark, contenders, workload, clients):
    """Each client sends its next request when it has its answer.

    Over HTTP an image is also encoded and sent, and the clients share the server's process. A baseline has
    no server: it gets its clients' prompts as one batch.
    """
    pipeline, latencies = contenders.pipeline(), []
    options = {"steps": workload.steps, "rounds": 1, "seed": 0, "method": "pibg"}

    def over_http(prompt):
        began = time.perf_counter()
        rounds = pictures_in(client.generate(prompt=prompt, **options))[0]["rounds"]
        latencies.append(time.perf_counter() - began)
        return rounds

    def load(send, requests):
        answers = threads.map(lambda _: [*map(len, map(send, new_prompts(requests)))], range(clients))
        assert list(answers) == [[2] * requests] * clients

    def in_batches(case, networks, requests):
        for _ in range(requests):
            prompts = new_prompts(clients)
            Baseline(
                networks, contenders.perceiver(), prompts, workload.steps, tuned=case in TUNED
            ).generate()

    runs = {
        workload.engine: partial(load, over_http),
        "python": partial(load, lambda prompt: pipeline.generate(prompt, **options).rounds),
    }
    loaded = contenders.among(workload.engine, *([*TUNED, *RELEASED[:2]] if clients <= 8 else []))
    runs |= {case: partial(in_batches, case, each) for case, each in loaded.items() if case not in runs}
    job, requests = f"{clients} client{'s' * (clients > 1)}, an image", max(1, IMAGES // clients)
    with client_of(pipeline, "generate") as client, ThreadPoolExecutor(clients) as threads:
        for run in runs.values():
            run(1)
        latencies.clear()
        race(benchmark, job, runs, repeats=2, given=lambda: [requests])
    p50, p99 = np.percentile(latencies, [50, 99])
    note = f"over HTTP p50 {p50:.2f} s and p99 {p99:.2f} s, in {len(latencies)} requests"
    benchmark.extra_info.update(calls=clients * requests, note=note)


def mixed_request(client, seed, *, photo, sides, tasks):
    """Its task, size, sampler, prompt and number of steps all follow from `seed`."""
    choose = random.Random(seed).choice
    size, task = (choose(sides), choose(sides)), choose(["generate", *tasks])
    thing = choose(["bicycle", "horse", "suitcase", "sports ball"])
    options = {"prompt": f"a person with a {thing} {seed}", "seed": seed, "steps": choose([2, 3, 4])}
    if task == "generate":
        sampler, rounds = choose(["ddim", "euler-a", "dpm++2m"]), choose([0, 1])
        response = client.generate(size="{}x{}".format(*size), sampler=sampler, rounds=rounds, **options)
    else:
        size = size[0] + choose(range(50)), size[1] + choose(range(50))
        photo = photo.resize(size)
        if task == "refine":
            response = client.upload(REFINEMENTS, image=photo, rounds=1, **options)
        else:
            box = f"{size[0] // 4},{size[1] // 4},{size[0] - 9},{size[1] - 9}"
            response = client.upload(EDITS, image=photo, boxes=box, object=thing, **options)
    assert image_of(response).size == size


@pytest.mark.parametrize("case", ["mini", pytest.param("full size", marks=pytest.mark.gpu)])
def test_memory_is_level(benchmark, request, case):
    """Eight clients. The most in the last three readings is within 3% of the most in the first three."""
    pipeline = Pipeline.load(case) if case == "mini" else request.getfixturevalue("contenders").pipeline()
    tasks, native = ["generate", "refine", *["inpaint"] * (case == "mini")], pipeline.native_size
    sides = range(native // 2, native * 5 // 4 + 1, native // 4 if ON_GPU else 8)
    sizes = [(width, height) for width in sides for height in sides] if ON_GPU else []
    gauges = {"resident": "process_resident_memory_bytes"} | (
        {"GPU": "hoifast_gpu_memory_bytes"} if ON_GPU else {}
    )
    megabytes = {name: [] for name in gauges}

    def load():
        for seeds in np.arange(REQUESTS).reshape(READINGS, -1).tolist():
            list(threads.map(partial(mixed_request, client, photo=photo, sides=sides, tasks=tasks), seeds))
            for name, gauge in gauges.items():
                megabytes[name].append(round(client.metric(gauge) / 1e6))

    with running(create_app(pipeline, tasks=tasks, sizes=sizes)) as client, ThreadPoolExecutor(8) as threads:
        photo = image_of(client.generate(seed=0, steps=20)).convert("RGB")
        measure(benchmark, f"{REQUESTS:,} mixed requests", case, load, repeats=1)
        assert client.metric("hoifast_images_total", outcome="done") == REQUESTS + 1
    benchmark.extra_info["note"] = "; ".join(
        f"{name} MB, every {BETWEEN_READINGS}: {each}" for name, each in megabytes.items()
    )
    for readings in megabytes.values():
        assert 0 < max(readings[-3:]) <= LEVEL * max(readings[:3]), megabytes
