"""Whole jobs: hoifast through its public interface, and its peers on diffusers."""

import math

import numpy as np
import pytest
from PIL import Image

from hoifast import Request
from tests.benchmarks.contenders import ENGINES
from tests.benchmarks.detectors import assert_fully_guided
from tests.benchmarks.peers import NULL_TEXT_UPDATES, Peer
from tests.benchmarks.timing import TIMED, measure
from tests.benchmarks.workload import DEFAULT_ENGINE, ON_GPU, new_prompts
from tests.support.compare import pixel_gap

pytestmark = [TIMED, pytest.mark.usefixtures("whole_images")]
WARM_UP_STEPS = 2  # for a peer, whose steps are all alike


def repeats(case):
    """On a GPU, more for the cases that take about a second."""
    return 5 if ON_GPU and case not in ("released", "torch") else 2


def time_generate(benchmark, contenders, job, case, *, images, rounds, repeats):
    contender, steps = contenders[case], contenders.workload.steps

    def ours():
        requests = Request.batch(new_prompts(images), seed=0, steps=steps, rounds=rounds, min_gain=-1)
        return contender.generate_many(requests, batch_size=images)

    def theirs(steps=steps):
        peer = Peer(*contender, new_prompts(images), steps, tuned=case == "tuned-compiled")
        return peer, peer.generate()

    if case in ENGINES:
        ours()
        results = measure(benchmark, job, case, ours, repeats=repeats)
        for result in results:
            assert_fully_guided(result, rounds)
        drafts, guided = ([result.rounds[index].image for result in results] for index in (0, -1))
    else:
        theirs(WARM_UP_STEPS)
        peer, (drafts, guided) = measure(benchmark, job, case, theirs, repeats=repeats)
        assert peer.evaluations == images * steps * (6 if peer.tuned else 8)
    assert len(guided) == images
    assert all(map(pixel_gap, drafts, guided))


def time_null_text(benchmark, contenders, job, work, *, inversions):
    """It takes minutes at full size, so it runs once."""
    contender, steps = contenders["null-text"], contenders.workload.steps

    def theirs(steps=steps):
        peer = Peer(*contender, new_prompts(), steps)
        return peer, work(peer)

    Peer(*contender, new_prompts(), 1).rounds(1)
    peer, result = measure(benchmark, job, "null-text", theirs, repeats=1)
    most = inversions * steps * NULL_TEXT_UPDATES
    assert inversions * steps <= peer.updates <= most
    benchmark.extra_info["note"] = f"{peer.updates} of at most {most} updates" + (
        ": it never stopped early, so this is its upper bound" if peer.updates == most else ""
    )
    return result


@pytest.mark.parametrize("case", [*ENGINES, "released", "released-compiled", "tuned-compiled"])
def test_generate(benchmark, contenders, case):
    time_generate(benchmark, contenders, "generate", case, images=1, rounds=1, repeats=repeats(case))


@pytest.mark.parametrize("case", [DEFAULT_ENGINE])
def test_generate_fast(benchmark, contenders, workload, case):
    """It takes the same share of the workload's steps as `--fast` does of the usual 50."""
    steps = math.ceil(Request("", fast=True).steps * workload.steps / Request("").steps)

    def run():
        return contenders[case].generate(*new_prompts(), seed=0, steps=steps, rounds=1, fast=True)

    run()
    draft, guided = measure(benchmark, "fast", case, run, repeats=repeats(case)).rounds
    assert guided.masks[0].any((1, 2)).all()
    assert pixel_gap(draft.image, guided.image)


@pytest.mark.parametrize("case", [DEFAULT_ENGINE, "released-compiled"])
def test_batch(benchmark, contenders, case):
    time_generate(benchmark, contenders, "8 images", case, images=8, rounds=1, repeats=2 if ON_GPU else 1)


@pytest.mark.parametrize("case", [DEFAULT_ENGINE, "null-text"])
def test_rounds(benchmark, contenders, case):
    if case in ENGINES:
        time_generate(benchmark, contenders, "3 rounds", case, images=1, rounds=3, repeats=repeats(case))
    else:
        images = time_null_text(benchmark, contenders, "3 rounds", lambda peer: peer.rounds(3), inversions=3)
        assert len({image.tobytes() for image in images}) == 4


@pytest.mark.parametrize("case", [DEFAULT_ENGINE, "null-text"])
def test_refine(benchmark, contenders, workload, case):
    """The picture is square and twice the model's size, so both sides work on all of it at that size."""
    colours = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    photo = Image.fromarray(colours).resize((2 * workload.size,) * 2)

    def ours():
        return contenders[case].refine(photo, *new_prompts(), steps=workload.steps, rounds=1)

    if case in ENGINES:
        ours()
        result = measure(benchmark, "refine", case, ours, repeats=repeats(case))
        assert_fully_guided(result, 1)
        assert result.rounds[1].box == (0, 0, *photo.size)
        assert pixel_gap(result.rounds[1].image, photo)
    else:
        image = time_null_text(benchmark, contenders, "refine", lambda peer: peer.refine(photo), inversions=1)
        assert image.size == (workload.size,) * 2
