"""A new process that makes an image. Its stdin holds a pickled `Workload` and the path of the PNG.

It prints the engine's name once the PNG is written, and then its peak memory. On a GPU that is what PyTorch
had reserved, and the same follows for a second image.
"""

import pickle
import sys

import torch

from hoifast import Pipeline
from tests.benchmarks.detectors import assert_fully_guided, counted, hand_over
from tests.benchmarks.interfaces import peak_resident_bytes
from tests.benchmarks.workload import ON_GPU, new_prompts


def main(workload, path):
    detectors = counted(workload)
    pipeline = Pipeline.load(workload.checkpoint, dtype=workload.precision, **detectors)
    hand_over(pipeline, detectors["detector"])

    def generate():
        result = pipeline.generate(*new_prompts(), seed=0, steps=workload.steps, rounds=1, method="pibg")
        assert_fully_guided(result, 1)
        return result

    generate().save(path)
    print(pipeline.engine, flush=True)
    if ON_GPU:
        print(torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()
        generate()
    print(torch.cuda.max_memory_reserved() if ON_GPU else peak_resident_bytes())


if __name__ == "__main__":
    main(*pickle.load(sys.stdin.buffer))
