"""One call of a network, on each engine and on diffusers. A step is a guidance pair: a batch of 2."""

import pytest
import torch

from tests.benchmarks.contenders import ENGINES
from tests.benchmarks.timing import TIMED, measure
from tests.benchmarks.workload import ON_GPU, PROMPT
from tests.support.compare import DEVICE, random

pytestmark = [TIMED, pytest.mark.parametrize("case", [*ENGINES, "eager", "compiled"])]


def time_network(benchmark, workload, job, case, run):
    for _ in range(3 if ON_GPU else 1):  # torch.compile records its CUDA graph on the second call
        run()
    slow = workload.full and not ON_GPU
    output = measure(benchmark, job, case, run, repeats=3 if slow else 7, calls=1 if slow else 10)
    assert output.isfinite().all()
    assert output.std() > 0
    return output


def test_step(benchmark, contenders, workload, case):
    cells = workload.size // 8
    if case in ENGINES:
        model = contenders[case].models.primary.model
        with model.engine.exclusive():
            latents = random(1, cells, cells, 4)
            times = model.engine.conditioning.time(torch.tensor([500.0]))
            contexts = torch.stack([model.prompt(text)[1] for text in ("", PROMPT)])[None]
            (output,) = time_network(
                benchmark,
                workload,
                "U-Net step",
                case,
                lambda: model.engine.unet(latents, times, contexts)[0],
            )
            assert not torch.equal(*output)
    else:
        networks, _ = contenders[case]
        with torch.no_grad():
            latents = random(1, 4, cells, cells).repeat(2, 1, 1, 1)
            time, contexts = torch.tensor(500, device=DEVICE), torch.cat(networks.prompts([PROMPT]))
            output = time_network(
                benchmark, workload, "U-Net step", case, lambda: networks.unet(latents, time, contexts)
            )
            assert not torch.equal(*output)


def test_decode(benchmark, contenders, workload, case):
    cells = workload.size // 8
    if case in ENGINES:
        engine = contenders[case].models.primary.engine
        with engine.exclusive():
            latents = random(1, cells, cells, 4)
            output = time_network(benchmark, workload, "VAE decode", case, lambda: engine.decoder(latents)[0])
    else:
        networks, _ = contenders[case]
        with torch.no_grad():
            latents = random(1, 4, cells, cells)
            output = time_network(benchmark, workload, "VAE decode", case, lambda: networks.decoder(latents))
    assert output.numel() == 3 * workload.size**2
