"""A new process that makes an image. Its stdin holds a pickled `Workload` and the path of the PNG.

It prints the engine's name once the PNG is written. On a GPU it then makes a second image, and prints the
most memory that PyTorch had reserved for each.
"""

import pickle
import sys

import torch

from hoifast import Pipeline
from tests.benchmarks.detectors import assert_fully_guided, counted
from tests.benchmarks.workload import ON_GPU, new_prompts


def main(workload, path):
    pipeline = Pipeline.load(workload.checkpoint, **counted(workload))

    def generate():
        result = pipeline.generate(*new_prompts(), seed=0, steps=workload.steps, rounds=1)
        assert_fully_guided(result, 1)
        return result

    generate().save(path)
    print(pipeline.engine, flush=True)
    if ON_GPU:
        print(torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()
        generate()
        print(torch.cuda.max_memory_reserved())


if __name__ == "__main__":
    main(*pickle.load(sys.stdin.buffer))
