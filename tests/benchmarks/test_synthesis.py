"""`hoifast synthesize` beside the same job on diffusers: its time, and the GPU's load.

Both sides read JPEG files, inpaint batches of 8 with Token-Attention, run the safety checker and Grounding
DINO, and write the same data set. The baseline does one thing after the other, as a script would.
"""

import io
import json
import statistics
import subprocess
from contextlib import contextmanager
from functools import partial
from itertools import count, islice
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from hoifast.data.categories import CATEGORIES
from hoifast.data.hico import Labelled, Pair, to_ppdm
from hoifast.distributed.workers import parallel_map
from hoifast.synthesis.detectors import TransformersDetector
from hoifast.synthesis.labels import Detection
from hoifast.synthesis.worker import Worker
from tests.benchmarks import files
from tests.benchmarks.inpainting import InpaintingBaseline, models, photo_and_mask, steps
from tests.benchmarks.timing import TIMED, assert_same_results, race
from tests.benchmarks.workload import ENGINES, ON_GPU, TUNED
from tests.support.compare import DEVICE
from tests.support.grounding_dino import write_grounding_dino
from tests.synthesis.stand_ins import Painted, prepare

pytestmark = TIMED
BATCH, BATCHES, WARM_UP = 8, 16 if ON_GPU else 3, 4 if ON_GPU else 1
BUSY = 0.9


class CountedDetector(TransformersDetector):
    """Random weights find nothing, so the network is run and its answer is replaced: all is accepted."""

    def __call__(self, queries):
        super().__call__(queries)
        return [[Detection(1, boxes(image.width)[name != "person"])] for image, name, _ in queries]


class LastingWorker(Worker):
    def close(self):
        """Leaves the pipeline open for the next run."""


class BatchingPipeline:
    """Collects a chunk's submissions, and inpaints them as one batch when a result is first asked for."""

    def __init__(self, baseline):
        self.baseline, self.waiting, self.images = baseline, [], {}

    def submit_inpaint(self, photo, request):
        mask = Image.new("L", photo.size)
        for box in request.boxes:
            mask.paste(255, tuple(map(int, box)))
        self.waiting.append((photo, mask, request.prompt, request.object, request.seed))
        return SimpleNamespace(result=partial(self.result, request))

    def result(self, request):
        if self.waiting:
            *inputs, seeds = map(list, zip(*self.waiting, strict=True))
            self.images = dict(zip(seeds, self.baseline.inpaint(*inputs, request.steps, seeds), strict=True))
            self.waiting = []
        return Painted(self.images[request.seed])


def boxes(side):
    return [tuple(side * each // 8 for each in box) for box in ((1, 1, 4, 8), (3, 4, 7, 8))]


@pytest.fixture
def source(workload, tmp_path):
    """A photo for each category, at the model's size, so that neither side crops."""
    (tmp_path / "images").mkdir()
    photo_and_mask(workload)[0].save(encoded := io.BytesIO(), "JPEG")
    images = [Labelled(f"{each.id}.jpg", (Pair(*boxes(workload.size), each),)) for each in CATEGORIES]
    for image in images:
        (tmp_path / "images" / image.name).write_bytes(encoded.getvalue())
    (tmp_path / "pairs.json").write_text(json.dumps(list(map(to_ppdm, images))))
    return tmp_path


@contextmanager
def gpu_load(samples):
    """Adds the driver's samples of the share of time in which a kernel was running."""
    if not ON_GPU:
        yield
        return
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(DEVICE).uuid}"
    command = [
        "nvidia-smi",
        gpu,
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "-lms",
        "200",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as monitor:
        try:
            yield
        finally:
            monitor.terminate()
        samples += [int(line) / 100 for line in monitor.stdout if line.strip().isdigit()]


def test_synthesize(benchmark, contenders, workload, source, monkeypatch):
    folder = files.once(workload.beside("grounding-dino"), partial(write_grounding_dino, full=workload.full))
    detector, adapter, seeds, load = CountedDetector(str(folder), DEVICE), models(workload)[1], count(), []
    settings = {
        "placement": "token",
        "borrow_below": 0,
        "vary_layout": False,
        "person_score": 1,
        "object_score": 1,
        "inpainting": {"steps": steps(workload)},
    }

    def run(case, pipeline, seed, batches):
        def only(make_worker, chunks):  # so that no work runs ahead of the last candidate
            chunks = islice(chunks, batches)
            yield from parallel_map(make_worker, chunks) if case in ENGINES else map(make_worker(), chunks)

        monkeypatch.setattr("hoifast.synthesis.run.parallel_map", only)
        stored = {"model": "mini", "adapter": adapter, "scorer": "none"}  # `pipeline` paints
        synthesis = prepare(source, out := source / f"{case}-{seed}", stored, seed=seed, **settings)
        worker = LastingWorker(pipeline, detector, None, synthesis.settings)
        with gpu_load(load if case == workload.engine and batches == BATCHES else []):
            tally = synthesis.run(batches * BATCH, lambda *_: worker, BATCH)
        assert tally.accepted == tally.tried == batches * BATCH
        return out

    runs = {}
    for case, each in contenders.among(*ENGINES, *TUNED, model="inpainting").items():
        if case in ENGINES:
            each.warmup(tasks=["inpaint"])
        runs[case] = partial(
            run, case, each if case in ENGINES else BatchingPipeline(InpaintingBaseline(each, adapter))
        )
        runs[case](next(seeds), WARM_UP)
    folders = race(
        benchmark, "synthesize", runs, repeats=min(2, workload.repeats), given=lambda: (next(seeds), BATCHES)
    )
    note = f"{BATCHES * BATCH} candidates, with Grounding DINO as the only detector"
    if load:
        busy = statistics.mean(load)
        verdict = "met" if busy >= BUSY else "MISSED"
        note += f"; hoifast kept the GPU busy {busy:.0%} of the time ({BUSY:.0%}: {verdict})"
    benchmark.extra_info["note"] = note

    inner = [workload.size * sixteenths // 16 for sixteenths in (7, 9, 13, 15)]  # of the object's box
    painted = {
        case: [Image.open(path).crop(inner) for path in sorted(out.glob("images/**/*.png"))]
        for case, out in folders.items()
    }
    assert_same_results(benchmark, painted, workload.dtype)
