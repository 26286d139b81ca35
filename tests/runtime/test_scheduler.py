"""Many callers on one pipeline: futures, coroutines, cancellation, deadlines and failures."""

import asyncio
import multiprocessing
import sys
import threading
import weakref
from concurrent.futures import CancelledError, as_completed, wait

import pytest
import torch

from hoifast import DeadlineExceeded, HoifastError, InputError, Request
from hoifast.runtime import executor
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT, gated, load

LONG = Request(PROMPT, steps=200, rounds=20, min_gain=-1)
KINDS = [
    {"steps": 4, "rounds": 2, "min_gain": -1},
    {"steps": 3, "rounds": 0, "sampler": "euler-a"},
    {"steps": 2, "rounds": 1, "width": 72, "height": 40},
    {"steps": 6, "rounds": 1, "fast": True},
    {"steps": 3, "method": "sag"},
]


def assert_alike(result, alone):
    for entry, other in zip(result.rounds, alone.rounds, strict=True):
        assert pixel_gap(entry.image, other.image) <= 1


@pytest.fixture
def batches(monkeypatch):
    """The stages of the passes in each step."""
    seen, advance = [], executor.advance

    def watched(engine, passes):
        seen.append([p.label for p in passes])
        advance(engine, passes)

    monkeypatch.setattr(executor, "advance", watched)
    return seen


def test_sixteen_mixed_requests_leave_each_other_alone(pipe, batches):
    good = [Request(PROMPT, seed=seed, **KINDS[seed % len(KINDS)]) for seed in range(10)]
    alone = pipe.generate_many(good, batch_size=1)
    with gated(pipe):
        futures = [pipe.submit(request) for request in good[:5]]
        running = pipe.submit(LONG, progress=lambda report: report.step == 2 and running.cancel())
        waiting = pipe.submit(LONG)
        waiting.cancel()
        broken = pipe.submit(PROMPT, steps=1, progress=sys.exit)
        late = pipe.submit(LONG, timeout=0.05)
        for invalid in {"steps": 0}, {"timeout": -1}:
            with pytest.raises(InputError):
                pipe.submit(PROMPT, **invalid)
        futures += [pipe.submit(request) for request in good[5:]]
    assert not wait([*futures, running, waiting, broken, late], 60).not_done
    assert running.cancelled() and waiting.cancelled()
    assert isinstance(broken.exception(), SystemExit)
    assert isinstance(late.exception(), DeadlineExceeded)
    assert any({"draft", "round 1"} <= set(batch) for batch in batches), "drafts and rounds should mix"
    for future, expected in zip(futures, alone, strict=True):
        assert_alike(future.result(), expected)
    assert (pipe.activity().running, pipe.activity().waiting) == (0, 0)


def test_a_newcomer_joins_at_the_next_step_and_leaves_first(pipe, batches):
    short = []
    long = pipe.submit(
        PROMPT,
        steps=6,
        rounds=0,
        progress=lambda report: report.step == 2 and short.append(pipe.submit(PROMPT, steps=2, rounds=0)),
    )
    long.result(60)
    assert short[0].done()
    assert [len(batch) for batch in batches] == [1, 1, 2, 2, 1, 1]


def test_the_batch_has_a_size_and_the_rest_wait_in_order(tiny_folder, batches):
    pipe, finished = load(tiny_folder, batch_size=2), []
    with gated(pipe):
        futures = [pipe.submit(PROMPT, steps=2, rounds=0, seed=seed) for seed in range(5)]
        for future in futures:
            future.add_done_callback(lambda done: finished.append(done.result().seed))
        assert pipe.activity().waiting == 5
    pipe.generate(PROMPT, steps=3, rounds=0)
    assert finished == [0, 1, 2, 3, 4]
    assert max(map(len, batches)) == 2


def test_a_long_stream_lets_others_in_and_waits_for_its_reader(pipe, batches):
    results = pipe.stream(Request.batch([PROMPT], 1000, steps=1, rounds=0), batch_size=2)
    next(results)
    pipe.generate(PROMPT, steps=30, rounds=0)
    assert sum(map(len, batches)) <= 30 + 6
    assert len([next(results) for _ in range(10)]) == 10
    results.close()
    pipe.generate(PROMPT, steps=1, rounds=0)
    assert pipe.activity().waiting == 0


@pytest.mark.parametrize(("batch_size", "side"), [(1, 64), (4, 128)])
def test_a_stream_gives_way_to_a_request_that_needs_the_whole_batch(tiny_folder, batch_size, side):
    pipe, newcomer, seen = load(tiny_folder, batch_size=batch_size), [], []

    def score(image, scene):
        seen.append(newcomer[0].done() if newcomer else False)
        newcomer[:] = newcomer or [pipe.submit(PROMPT, steps=1, rounds=0, width=side, height=side)]
        return 0

    pipe.generate_many(Request.batch([PROMPT], 4 * batch_size, steps=1, rounds=1), score=score)
    assert seen[-1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_a_thread_of_its_own(tiny_folder):
    pipe = load(tiny_folder)
    pipe.generate(PROMPT, steps=1, rounds=0)

    def child():
        torch.set_num_threads(1)  # as torch asks of any forked process
        for _ in range(2):
            pipe.generate(PROMPT, steps=1, rounds=0)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_running_out_of_memory_fails_only_who_cannot_run_alone(pipe, monkeypatch):
    requests = [Request(PROMPT, seed=seed, steps=2, rounds=1, guidance_scale=2 + seed) for seed in range(5)]
    alone, advance = pipe.generate_many(requests, batch_size=1), executor.advance

    def cramped(engine, passes):
        if len(passes) > 2 or any(p.plan.guidance_scale == 4 for p in passes):
            raise torch.OutOfMemoryError
        advance(engine, passes)

    monkeypatch.setattr(executor, "advance", cramped)
    with gated(pipe):
        futures = [pipe.submit(request) for request in requests]
    with pytest.raises(HoifastError, match="out of memory"):
        futures.pop(2).result(60)
    for future, expected in zip(futures, alone[:2] + alone[3:], strict=True):
        assert_alike(future.result(60), expected)


@pytest.mark.parametrize("refusal", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")])
def test_candidates_that_do_not_fit_in_memory_together_are_sampled_in_parts(pipe, monkeypatch, refusal):
    request = Request(PROMPT, seed=0, steps=2, rounds=1, method="resample", resample_steps=2, candidates=3)
    together, advance = pipe.generate(request), executor.advance

    def cramped(engine, passes):
        if len(passes) > 1:
            raise refusal
        advance(engine, passes)

    monkeypatch.setattr(executor, "advance", cramped)
    results = together, pipe.generate(request)
    candidates = ([each.choose(0, k) for k in range(request.candidates)] for each in results)
    assert all(pixel_gap(a.image, b.image) <= 1 for a, b in zip(*candidates, strict=True))


def test_a_deadline_passes_for_a_call_that_waits(pipe):
    with pytest.raises(TimeoutError, match=r"not done in 0\.05 s"):
        pipe.generate(LONG, timeout=0.05)


def test_coroutines_report_on_their_loop_and_cancel_their_jobs(pipe):
    request, threads = Request(PROMPT, seed=0, steps=2, rounds=1), set()

    async def serve():
        started = asyncio.Event()
        long = asyncio.create_task(pipe.agenerate(LONG, progress=lambda _: started.set()))
        await started.wait()
        long.cancel()
        return await pipe.agenerate(request, progress=lambda _: threads.add(threading.current_thread()))

    assert_alike(asyncio.run(serve()), pipe.generate(request))
    assert threads == {threading.current_thread()}
    assert pipe.activity().running == 0


def test_variants_share_their_draft(pipe, batches):
    base = Request(PROMPT, seed=0, steps=2, rounds=1)
    requests = [
        base.replace(rounds=0),
        base,
        base.replace(method="blur"),
        base.replace(method="sag", rounds=0),
    ]
    results = pipe.submit_variants(requests).result(60)
    assert batches.count(["draft"]) == 2 * 2  # the plain one's steps, and SAG's
    for request, result in zip(requests, results, strict=True):
        assert_alike(result, pipe.generate(request))


def test_closing_ends_the_requests_the_thread_and_the_weights(tiny_folder):
    before = set(threading.enumerate())
    with load(tiny_folder) as pipe:
        assert set(threading.enumerate()) <= before
        weight, started = (
            weakref.ref(pipe.models.primary.engine.networks.unet.entry.weight),
            threading.Event(),
        )
        failed = pipe.submit(PROMPT, steps=1, score=lambda image, scene: 1 / 0)
        assert "1 / 0" in failed.exception(60).__notes__[0]
        futures = [pipe.submit(LONG, progress=lambda _: started.set()) for _ in range(20)]
        assert started.wait(60)
    for future in as_completed(futures, 0):
        assert "closed" in str(future.exception())
    assert weight() is None
    assert set(threading.enumerate()) <= before
    with pytest.raises(HoifastError, match="closed"):
        pipe.generate(PROMPT)
    pipe.close()


def test_a_future_outlives_the_callers_pipeline(tiny_folder):
    assert load(tiny_folder).submit(PROMPT, steps=2).result(60).image.size == (64, 64)


def test_a_cancelled_future_says_so(pipe):
    with gated(pipe):
        (future := pipe.submit(LONG)).cancel()
    with pytest.raises(CancelledError):
        future.result()


def test_a_callback_that_waits_for_its_own_pipeline_is_told(pipe):
    with pytest.raises(HoifastError, match="its own pipeline"):
        pipe.generate(PROMPT, steps=1, score=lambda image, scene: pipe.generate(PROMPT))


def test_many_requests_get_a_future_each(pipe):
    requests, seen = Request.batch([PROMPT], 3, seed=0, steps=2, rounds=0), set()
    with gated(pipe):
        first, second, third = pipe.submit_many(requests, progress=lambda report: seen.add(report.image))
        second.cancel()
    assert_alike(first.result(60), pipe.generate(requests[0]))
    assert_alike(third.result(60), pipe.generate(requests[2]))
    assert seen == {0, 2}
