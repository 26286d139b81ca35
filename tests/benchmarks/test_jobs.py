"""Whole jobs: hoifast through its public interface, and its baselines on diffusers."""

import math
from functools import partial

import numpy as np
from PIL import Image

from hoifast import Request
from tests.benchmarks.baselines import NULL_TEXT_UPDATES, Baseline
from tests.benchmarks.detectors import assert_fully_guided
from tests.benchmarks.timing import TIMED, assert_same_results, clock, race
from tests.benchmarks.workload import APPROXIMATE, ENGINES, ON_GPU, RELEASED, TUNED, new_prompts
from tests.support.compare import pixel_gap

pytestmark = TIMED
PIBG = {"method": "pibg", "seed": 0, "min_gain": -1}
RESAMPLE_STEPS = 12  # the default of a candidate


def share(workload, steps):
    """The same share of the workload's steps as `steps` is of the usual 50, rounded up."""
    return math.ceil(steps * workload.steps / Request("").resolved().steps)


def race_jobs(benchmark, job, runs, steps, *, repeats, images=1, warm=()):
    """Each run takes prompts and a number of steps. Steps are alike, so a few warm up those not `warm`."""
    for case in runs:
        if case not in warm:
            runs[case](new_prompts(images), steps if ON_GPU else 1)
    return race(benchmark, job, runs, repeats=repeats, given=lambda: (new_prompts(images), steps))


def generate(pipeline, prompts, steps, *, rounds=1, fast=False, method="pibg"):
    """The drafts, and then the last round's images."""
    guidance = {"skipped_share": 0} if fast else {}  # as the baseline
    options = PIBG | {"method": method, "guidance": guidance}
    requests = Request.batch(prompts, steps=steps, rounds=rounds, fast=fast, **options)
    results = pipeline.generate_many(requests, batch_size=len(prompts))
    for result in results:
        assert_fully_guided(result, rounds, steps=1 if fast else None)
    return [result.rounds[index].image for index in (0, -1) for result in results]


def time_generate(benchmark, contenders, job, cases, steps, *, images=1, fast=False, defaults=False):
    """`defaults` adds the first engine with the default method."""
    workload, loaded = contenders.workload, contenders.among(*cases)
    # Their drafts are one computation, which takes a CPU minutes: it runs once, and its time counts for both.
    sharing = [case for case in loaded if case.endswith("-openvino") and workload.repeats == 1]
    shared = {}

    def theirs(case, networks, prompts, steps):
        baseline = Baseline(networks, contenders.perceiver(), prompts, steps, tuned=case in TUNED, fast=fast)
        if drafts := shared["drafts"] if case in sharing[1:] else None:
            baseline.evaluations = 2 * images * steps
        else:
            began, drafts = clock(), baseline.drafts()
            if case in sharing:
                shared.update(drafts=drafts, seconds=clock() - began)
        _, guided = baseline.generate(drafts)
        assert baseline.evaluations == images * steps * (5 if fast else 6 if case in TUNED else 8)
        return drafts + guided

    default = APPROXIMATE.format(workload.engine)
    runs = {default: partial(generate, contenders.pipeline(), method=None)} if defaults else {}
    runs |= {
        case: partial(generate, each, fast=fast) if case in ENGINES else partial(theirs, case, each)
        for case, each in loaded.items()
    }
    results = race_jobs(
        benchmark, job, runs, steps, repeats=workload.repeats, images=images, warm=sharing[1:]
    )
    for case in sharing[1:]:
        benchmark.extra_info["seconds"][case][0] += shared["seconds"]
        benchmark.extra_info["note"] = f"{case} is charged the time of {sharing[0]}'s identical draft"
    assert all(all(map(pixel_gap, each[:images], each[images:])) for each in results.values())
    assert_same_results(benchmark, results, workload.dtype, approximate=[default])


def test_generate(benchmark, contenders, workload):
    cases = [*ENGINES, *TUNED, *RELEASED]
    contenders.warmed.append(contenders.pipeline())
    time_generate(benchmark, contenders, "generate", cases, workload.steps, defaults=True)


def test_fast(benchmark, contenders, workload):
    steps = share(workload, Request("", fast=True).resolved().steps)
    time_generate(benchmark, contenders, "fast", [*ENGINES, *TUNED], steps, fast=True)


def test_batch(benchmark, contenders, workload):
    time_generate(
        benchmark, contenders, "8 images", [*ENGINES, *TUNED, *RELEASED[:2]], workload.steps, images=8
    )


def inverting(benchmark, contenders, work, inversions):
    """The runs of the baselines that invert: the tuned ones directly, and `null-text` as the paper does."""

    def run(case, networks, prompts, steps):
        baseline = Baseline(networks, contenders.perceiver(), prompts, steps, tuned=case in TUNED)
        result = work(baseline, "direct" if case in TUNED else "null-text")
        if baseline.updates:
            most = inversions * steps * NULL_TEXT_UPDATES
            benchmark.extra_info["note"] = f"null-text made {baseline.updates} of at most {most} updates"
        return result

    loaded = contenders.among(*ENGINES, *TUNED, "null-text")
    return {case: partial(run, case, each) for case, each in loaded.items() if case not in ENGINES}


def test_rounds(benchmark, contenders, workload):
    """hoifast replays its own sampling run, so every ratio is between two algorithms."""
    ours = {case: partial(generate, each, rounds=3) for case, each in contenders.among(*ENGINES).items()}
    theirs = inverting(benchmark, contenders, lambda baseline, how: baseline.rounds(3, how), 3)
    benchmark.extra_info["algorithms"] = {case: "direct" if case in TUNED else case for case in theirs}
    results = race_jobs(benchmark, "3 rounds", ours | theirs, workload.steps, repeats=1)
    assert_same_results(benchmark, {case: images[:1] for case, images in results.items()}, workload.dtype)
    assert all(pixel_gap(images[0], images[-1]) for images in results.values())


def test_refine(benchmark, contenders, workload):
    """One round on a photo of the model's size: by direct inversion, and by resampling one region."""
    colours = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    photo = Image.fromarray(colours).resize((workload.size,) * 2)
    box = tuple(workload.size * eighths // 8 for eighths in (1, 4, 3, 7))

    def by_inversion(pipeline, prompts, steps):
        result = pipeline.refine(photo, *prompts, steps=steps, rounds=1, inversion="direct", **PIBG)
        assert_fully_guided(result, 1)
        return result.rounds[1].image

    def by_resampling(prompts, steps):
        steps = share(workload, RESAMPLE_STEPS) if steps == workload.steps else steps
        result = contenders.pipeline().refine(
            photo, *prompts, box=box, resample_steps=steps, rounds=1, seed=0
        )
        (attempt,) = result.rounds[1].attempts
        assert len(attempt.candidates) == Request("").candidates
        return result.rounds[1].image

    resampling = f"{workload.engine}, resampling"
    runs = {case: partial(by_inversion, each) for case, each in contenders.among(*ENGINES).items()}
    runs[resampling] = by_resampling
    runs |= inverting(benchmark, contenders, lambda baseline, how: baseline.refine(photo, how), 1)
    others = benchmark.extra_info["algorithms"] = {resampling: "resampling", "null-text": "null-text"}
    results = race_jobs(benchmark, "refine", runs, workload.steps, repeats=min(2, workload.repeats))
    assert all(pixel_gap(image, photo) for image in results.values())
    # Only the region can differ, so it is the changes that are compared.
    changes = {
        case: [np.asarray(image, float) - photo] for case, image in results.items() if case not in others
    }
    assert_same_results(benchmark, changes, workload.dtype)
