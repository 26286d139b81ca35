"""One call of a network, on each engine and on diffusers. A step is a guidance pair: a batch of 2."""

from functools import partial

import pytest
import torch

from hoifast import Request
from tests.benchmarks.timing import TIMED, assert_same_results, race
from tests.benchmarks.workload import ENGINES, ON_GPU, PROMPT, TUNED
from tests.support.compare import DEVICE, random

pytestmark = [TIMED, pytest.mark.parametrize("model", ["sd15", "sdxl"], scope="module")]


def time_network(benchmark, contenders, model, job, ours, theirs):
    """`ours` takes a `Pipeline`'s model and `theirs` a `StockNetworks`. Each prepares a call on a latent."""

    def exclusively(engine, call):
        with engine.exclusive():
            return call()

    workload, runs = contenders.workload, {}
    side = workload.size // 8 * (2 if model == "sdxl" else 1)
    latents = random(1, side, side, 4)
    with torch.no_grad():
        for case, each in contenders.among(*ENGINES, *TUNED, model=model).items():
            if case in ENGINES:
                loaded = each.models.primary
                call = exclusively(loaded.engine, partial(ours, loaded.model, latents))
                runs[case] = partial(exclusively, loaded.engine, call)
            else:
                runs[case] = theirs(each, latents.permute(0, 3, 1, 2))
            for _ in range(3 if ON_GPU else 1):  # torch.compile captures its CUDA graph on the second call
                runs[case]()
        slow, title = workload.full and not ON_GPU, f"{job}, SDXL" if model == "sdxl" else job
        outputs = race(benchmark, title, runs, repeats=4 if slow else 8, calls=1 if slow else 10)
    as_ours = {case: each if case in ENGINES else each.permute(0, 2, 3, 1) for case, each in outputs.items()}
    assert_same_results(benchmark, as_ours, workload.dtype)


def test_step(benchmark, contenders, model):
    def ours(model, latents):
        contexts = model.plan(Request(PROMPT).resolved(), latents[0]).contexts[:1]
        times = model.engine.conditioning.time(torch.tensor([500.0]))
        return lambda: model.engine.unet(latents, times, contexts)[0][0]

    def theirs(networks, latents):
        timestep, contexts = torch.tensor(500, device=DEVICE), torch.cat(networks.prompts([PROMPT]))
        return partial(networks.unet, latents.repeat(2, 1, 1, 1), timestep, contexts)

    time_network(benchmark, contenders, model, "U-Net step", ours, theirs)


def test_decode(benchmark, contenders, model):
    def ours(model, latents):
        return lambda: model.engine.decoder(latents)[0]

    time_network(
        benchmark, contenders, model, "VAE decode", ours, lambda networks, x: partial(networks.decoder, x)
    )
