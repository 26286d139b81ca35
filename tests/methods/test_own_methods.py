"""Guidance terms, critics and jobs from outside the package."""

import json
import runpy
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import gaussian_blur

from hoifast import InputError, Method, Pipeline, Request, read_settings
from hoifast.evaluation.interactions import choose
from hoifast.evaluation.sampling import sample
from hoifast.sampling.state import SamplingState
from tests.evaluation.helpers import hoifast, refusal
from tests.methods.test_pibg import MAPS, OPTIONS, SIZE, STEPS, assert_same_guidance, finds
from tests.support import plain
from tests.support.checkpoints import random_pipeline
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT, load, load_stock
from tests.support.scenes import FixedDetector

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pose_term(scene, masks):
    """PIBG's first term, by the public interface alone."""

    def term(step):
        clean = ((step.latent - step.noise * step.unconditional) / step.signal).permute(2, 0, 1)
        change = masks[step.index, 0] * (gaussian_blur(clean, 9, 1.0) - clean)
        return (
            step.unconditional - step.predict(step.latent + step.signal * change.permute(1, 2, 0), False)
        ) / 2

    return term


@pytest.mark.parametrize(("prediction", "sampler"), [("epsilon", "euler-a"), ("v_prediction", "dpm++2m")])
def test_a_term_adds_to_pibgs_and_later_rounds_replay_both(tmp_path, decoded, prediction, sampler):
    random_pipeline(scheduler={"prediction_type": prediction}).save_pretrained(tmp_path)
    options = {"rounds": 2, "min_gain": -1, "sampler": sampler, "guidance": {"pose_scale": 0}, **OPTIONS}
    result = load(tmp_path).generate(PROMPT, guide=pose_term, **options)
    assert len(decoded) == 3 and any("do not hold the guide" in note for note in result.warnings)
    stock, kept = load_stock(tmp_path), None
    for before, after in pairwise(decoded):
        expected, kept = plain.sample(stock, PROMPT, 3, SIZE, STEPS, sampler, MAPS, kept=kept)
        assert_same_guidance(before, after, expected)


def test_a_term_gets_every_step_even_where_pibg_has_nothing_to_guide(tiny_folder):
    seen = []
    result = load(tiny_folder, detector=finds()).generate(
        PROMPT, steps=10, rounds=1, guidance_scale=1, guide=lambda scene, masks: seen.append
    )
    assert [step.index for step in seen] == list(range(10)) and len(result.rounds) == 2
    assert not torch.equal(seen[0].unconditional, seen[0].conditional)
    assert pixel_gap(result.rounds[0].image, result.rounds[1].image) <= 1


def test_a_bad_term_fails_only_its_own_request(pipe):
    request = Request(PROMPT, seed=0, steps=2, rounds=1)
    bad, good = pipe.submit(request, guide=lambda *_: lambda step: step.latent[0]), pipe.submit(request)
    with pytest.raises(InputError, match=r"tensor of shape \[8, 8, 4\]"):
        bad.result()
    assert len(good.result().rounds) == 2


@pytest.mark.parametrize("options", [{"fast": True}, {"rounds": 0}, {"guide": "pose"}], ids=str)
def test_a_guide_that_would_not_run_is_refused(pipe, options):
    with pytest.raises(InputError, match="guide"):
        pipe.generate(PROMPT, **{"guide": pose_term} | options)


def test_the_example_is_compared_with_the_papers_methods_on_their_drafts(monkeypatch):
    labels, start = [], SamplingState.__init__

    def counted(self, *arguments, **options):
        start(self, *arguments, **options)
        labels.append(self.label)

    monkeypatch.setattr(SamplingState, "__init__", counted)
    example = EXAMPLES / "own_method.py"
    assert len(example.read_text("utf-8").splitlines()) < 50
    command = "sample", "--model", "mini", "--category", "ride_horse", "-n", 2, "--steps", 6, "-o", "run"
    hoifast(*command, "--method", f"plain,pibg,resample,{example}")
    assert labels.count("draft") == 2
    draft, *others = (f"run/{name}/ride_horse/0000.png" for name in ("plain", "pibg", "reward", "sharpest"))
    for other in others:
        assert read_settings(other).request.seed == read_settings(draft).request.seed
        assert pixel_gap(Image.open(other), Image.open(draft)) > 0
    assert "sampled 0." in hoifast(*command, "--method", example).stderr
    metrics = json.loads(hoifast("evaluate", "run", "--model", "mini", "--json").stdout)
    assert all(f'"{name}"' in json.dumps(metrics) for name in ("plain", "pibg", "reward", "sharpest"))


def test_a_methods_score_is_its_own_and_its_images_bind_the_folders_settings(tiny_folder):
    model = {"model": tiny_folder, "detector": FixedDetector()}
    scores = iter([-5.0, -4.0])  # both far under the pose score of the draft, which `pibg-iir` finds first
    own, horse = Method("own", score=lambda *_: next(scores)), choose(names=["ride_horse"])
    sample("both", horse, ["pibg-iir", own], [0], request=Request("", steps=2, rounds=1), **model)
    assert [read_settings(f"both/{name}/ride_horse/0000.png").round for name in ("pibg-iir", "own")] == [0, 1]

    sample("alone", horse, [Method("own", round=0)], [0], request=Request("", steps=2), **model)
    with pytest.raises(InputError, match="steps"):
        sample("alone", horse, ["plain"], [0], request=Request("", steps=3), **model)


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("", "assigns a hoifast.Method"),
        ("a = Method('pibg')", "is taken"),
        ("a = Method('../up')", "small letters"),
        ("a = Method('a', guidance={'scale': 1})", "no option"),
    ],
)
def test_a_bad_file_of_methods_is_refused_before_anything_is_written(code, says):
    Path("mine.py").write_text(f"from hoifast import Method\n{code}")
    assert says in refusal("sample", "--model", "mini", "-o", "run", "--method", "mine.py")
    assert not Path("run").exists()


def test_the_example_of_a_job_ends_in_each_prompts_own_picture():
    runpy.run_path(str(EXAMPLES / "own_job.py"), run_name="__main__")
    with Pipeline.load("mini") as mini:
        for at, thing in (0, "bicycle"), (20, "horse"):
            expected = mini.generate(f"a person riding a {thing}", seed=0, steps=20, rounds=0).image
            assert pixel_gap(Image.open(f"switched-at-{at}.png"), expected) <= 1
