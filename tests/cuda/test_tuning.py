"""When kernels are tuned, which candidate wins, and who goes by the stored choice."""

import json
from itertools import count

import pytest
import torch
from click.testing import CliRunner

from hoifast import Request
from hoifast.cli import main
from hoifast_engines import overlap, tuning
from hoifast_engines.tuning import DEFAULT, Tuner
from hoifast_kernels import layer_norm
from tests.engines.conftest import small_folder  # noqa: F401
from tests.simulated_cuda import timeline
from tests.support.compare import DEVICE, psnr, random
from tests.support.pipelines import PROMPT, load

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("empty_cache")]
GUIDED = Request(PROMPT, seed=0, steps=2, rounds=1, method="blur")


@pytest.fixture
def timed(monkeypatch):
    """Each timing is faster than the last, so the last sound candidate wins. The list has their results."""
    times = []

    def microseconds(call, milliseconds=None):
        times.append(0.9 ** len(times) * 1e30)
        return times[-1]

    monkeypatch.setattr(tuning, "microseconds", microseconds)
    return times


@pytest.fixture
def load_small(small_folder):  # noqa: F811
    return lambda **options: load(small_folder, device=DEVICE, batch_size=1, **options)


def choose(tuner, monkeypatch, rows=64, dtype=torch.float16, **candidates):
    monkeypatch.setattr(layer_norm, "candidates", lambda *_: candidates)
    x = torch.full((rows, 32), torch.nan, dtype=dtype, device=DEVICE)  # a bad image must not sway the choice
    tuner.operations().layer_norm(x, random(32), 1e-5)
    return tuner.choices.get(tuning.signature("layer_norm", x, random(32), 1e-5))


def tuning_tuner():
    tuner = Tuner(DEVICE)
    tuner.enabled = True
    return tuner


def test_a_faster_candidate_loses_if_it_is_wrong_anywhere_fails_or_does_not_repeat(timed, monkeypatch):
    calls = count()

    def one_wrong(*arguments):
        y = layer_norm.reference(*arguments)
        y[-1, -1] += 0.1
        return y

    def failing(*_):
        raise RuntimeError("out of resource:\nshared memory")

    choice = choose(
        tuning_tuner(),
        monkeypatch,
        sound=layer_norm.reference,
        wrong=one_wrong,
        failing=failing,
        unsteady=lambda *arguments: layer_norm.reference(*arguments) + 1e-3 * next(calls),
        nan=lambda x, *_: x * torch.nan,
    )
    assert choice["winner"] == "sound" and list(choice["microseconds"]) == [DEFAULT, "sound"]
    assert list(choice["rejected"]) == ["wrong", "failing", "unsteady", "nan"]
    assert choice["rejected"]["failing"] == "RuntimeError: out of resource: shared memory"


@pytest.mark.parametrize(("time", "winner"), [(99, DEFAULT), (95, "other")])
def test_the_default_stays_unless_it_clearly_loses(monkeypatch, time, winner):
    times = iter([100, time])
    monkeypatch.setattr(tuning, "microseconds", lambda call: next(times))
    assert choose(tuning_tuner(), monkeypatch, other=layer_norm.reference)["winner"] == winner


def test_a_choice_holds_for_its_gpu_shape_and_precision_and_the_first_one_stays(timed, monkeypatch):
    def ask(tuner, **options):
        return choose(tuner, monkeypatch, other=layer_norm.reference, **options)

    first, second = tuning_tuner(), tuning_tuner()
    assert not second.choices  # it has read the cache before the first one writes
    assert ask(first) == ask(second) == ask(Tuner(DEVICE)) and len(timed) == 2
    assert ask(Tuner(DEVICE), rows=32) is ask(Tuner(DEVICE), dtype=torch.float32) is None
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "another")
    assert ask(Tuner(DEVICE)) is None and len(timed) == 2


def test_running_out_of_memory_stores_nothing_and_an_unwritable_cache_stops_nothing(
    timed, monkeypatch, tmp_path
):
    def greedy(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        choose(tuning_tuner(), monkeypatch, greedy=greedy)
    assert not Tuner(DEVICE).choices
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOIFAST_CACHE", str(tmp_path / "file"))
    assert choose(tuning_tuner(), monkeypatch, other=layer_norm.reference)["winner"] == "other"


def test_only_a_warm_up_tunes_and_later_pipelines_give_its_bytes(load_small, timed, monkeypatch):
    monkeypatch.setattr(layer_norm, "candidates", lambda *_: {"marked": marked})
    monkeypatch.setattr("hoifast.runtime.warmup.offset_batch", lambda _: 1)

    def marked(*arguments):
        """Within the tolerance, and yet visible in a picture's bytes."""
        return layer_norm.reference(*arguments) * 1.002

    def picture(pipeline, **options):
        return pipeline.generate(GUIDED.replace(**options)).rounds[-1].image

    with load_small() as pipeline:
        untuned = picture(pipeline)
        assert not timed and not timeline.counts["cuDNN searches"]
        pipeline.warmup(tasks=["generate"])
        timings, captures = len(timed), timeline.counts["captures"]
        tuned = picture(pipeline)
        assert timeline.counts["captures"] == captures
        picture(pipeline, width=24)
        winners = {
            choice["winner"] for choice in pipeline.models.primary.engine.backend.tuner.choices.values()
        }
    assert {"marked", "cuDNN", overlap.SECOND_STREAM} <= winners
    assert tuned.tobytes() != untuned.tobytes() and psnr(tuned, untuned) > 35
    with load_small() as pipeline:
        assert picture(pipeline).tobytes() == tuned.tobytes()
    assert len(timed) == timings


def test_after_enable_tuning_a_request_tunes_its_kernels(load_small, timed):
    with load_small() as pipeline:
        pipeline.enable_tuning()
        assert not timed
        pipeline.generate(GUIDED.replace(rounds=0))
    assert timed


def test_the_second_stream_gives_the_same_pictures(tiny_folder, pipe, monkeypatch):
    monkeypatch.setattr(
        Tuner, "choose", lambda _, key, __: overlap.SECOND_STREAM if "guided" in key else DEFAULT
    )
    # With one mask unused, the step reads the conditional evaluation in its place.
    requests = Request.batch(
        [PROMPT], 2, seed=0, steps=2, rounds=1, method="pose", guidance={"degraded_prompt": "conditional"}
    )
    with load(tiny_folder, device=DEVICE, dtype="fp32") as pipeline:
        results = pipeline.generate_many(requests)
        assert pipeline.models.primary.engine.guidance_pairs._second_runner.plans
    for result, expected in zip(results, pipe.generate_many(requests), strict=True):
        assert psnr(result.rounds[1].image, expected.rounds[1].image) > 50


def test_engines_build_tunes_and_the_list_shows_it(small_folder, monkeypatch):  # noqa: F811
    def engines(*arguments):
        result = CliRunner().invoke(main, ["engines", *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    monkeypatch.setattr("hoifast_engines.backends.trt.library.find_spec", lambda _: None)
    said = engines("build", "--model", str(small_folder), "--no-pose").stderr
    assert "TensorRT is not installed" in said and "The triton engine is ready" in said
    assert "kernel choices" in engines("list").stdout
    (choices,) = filter(
        None, (json.loads(line)["choices"] for line in engines("list", "--json").stdout.splitlines())
    )
    names = {key.partition("(")[0] for key in choices}
    assert names == {"attention", "convolution", "geglu", "group_norm", "layer_norm", "guided step"}
    assert all(DEFAULT in choice["microseconds"] for choice in choices.values())
