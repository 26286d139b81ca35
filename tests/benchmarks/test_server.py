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
from tests.benchmarks.interfaces import client_of, pictures_in
from tests.benchmarks.peers import Peer
from tests.benchmarks.timing import TIMED, measure
from tests.benchmarks.workload import DEFAULT_ENGINE, ON_GPU, new_prompts
from tests.server.support import EDITS, REFINEMENTS, image_of, running

pytestmark = TIMED
IMAGES = 128 if ON_GPU else 16  # in one measurement, unless that leaves a client fewer than two
# Resident memory rises between two trims of the heap, so every reading is as far from the last trim.
BETWEEN_READINGS, READINGS, LEVEL = 4 * TRIM_EVERY, 8, 1.03
REQUESTS = BETWEEN_READINGS * READINGS


def job(clients):
    return f"{clients} client{'s' * (clients > 1)}, an image"


def time_clients(benchmark, case, clients, send):
    """Each client sends its next request when it has its answer. `send` returns the number of rounds."""

    def client(requests):
        seconds = []
        for _ in range(requests):
            began = time.perf_counter()
            assert send(*new_prompts()) == 2
            seconds.append(time.perf_counter() - began)
        return seconds

    with ThreadPoolExecutor(clients) as threads:

        def load(each):
            return np.concatenate(list(threads.map(client, [each] * clients)))

        load(1)
        seconds = measure(benchmark, job(clients), case, partial(load, max(2, IMAGES // clients)), repeats=1)
    p50, p99 = np.percentile(seconds, [50, 99])
    rate = len(seconds) / benchmark.stats.stats.median
    note = f"p50 {p50:.2f} s, p99 {p99:.2f} s, {rate:.2f} images a second, over {len(seconds)} requests"
    benchmark.extra_info.update(calls=len(seconds), note=note)


@pytest.mark.usefixtures("whole_images")
@pytest.mark.parametrize("way", ["http", "python"])
@pytest.mark.parametrize("clients", [1, 8, 32])
@pytest.mark.parametrize("case", [DEFAULT_ENGINE])
def test_clients(benchmark, contenders, workload, case, clients, way):
    """Over HTTP an image is also encoded and sent, and the clients share the server's process."""
    pipeline, options = contenders[case], {"steps": workload.steps, "rounds": 1, "seed": 0}

    def over_http(prompt):
        return len(pictures_in(client.generate(prompt=prompt, **options))[0]["rounds"])

    def in_python(prompt):
        return len(pipeline.generate(prompt, **options).rounds)

    with client_of(pipeline, "generate") as client:
        time_clients(benchmark, *((case, clients, over_http) if way == "http" else (way, clients, in_python)))


@pytest.mark.usefixtures("whole_images")
@pytest.mark.parametrize("clients", [1, 8])
@pytest.mark.parametrize("case", ["released-compiled"])
def test_clients_of_the_peer(benchmark, contenders, workload, case, clients):
    """It gets its clients' prompts as one batch, and has no server."""

    def batch(steps=workload.steps):
        return Peer(*contenders[case], new_prompts(clients), steps).generate()

    batch(2)
    _, guided = measure(benchmark, job(clients), case, batch, repeats=3 if ON_GPU else 2)
    assert len(guided) == clients
    benchmark.extra_info.update(calls=clients)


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


@pytest.mark.parametrize("case", ["mini", pytest.param(DEFAULT_ENGINE, marks=pytest.mark.gpu)])
def test_memory_is_level(benchmark, request, case):
    """Eight clients. The most in the last three readings is within 3% of the most in the first three."""
    pipeline = Pipeline.load(case) if case == "mini" else request.getfixturevalue("contenders")[case]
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
