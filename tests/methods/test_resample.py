"""The repair as a job: candidates against diffusers, what a caller can replace, and the effect on `mini`."""

from itertools import islice

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionInpaintPipeline
from PIL import Image

from hoifast import InputError, Pipeline, Region, Request, read_settings
from hoifast.boxes import area, overlap
from tests.support.compare import relative_error
from tests.support.pipelines import PROMPT, load
from tests.support.plain import SCHEDULERS
from tools.mini.render.trials import SOUND, changed, damaged
from tools.mini.repair import counted, measure, refine_all

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
QUICK = {"seed": 0, "steps": 2, "candidates": 2}


@pytest.fixture(scope="module")
def unchecked(tiny_folder):
    return load(tiny_folder, safety_checker=False)


@pytest.fixture
def refine(unchecked):
    return lambda **options: unchecked.refine(PHOTO, PROMPT, **QUICK | options)


def verdicts(result):
    return [each.verdict for each in result.repair.attempts[0].candidates]


@pytest.mark.parametrize("strength", [0.3, 0.6, 1])
def test_a_candidate_is_diffusers_inpainting(refine, stock, decoded, strength):
    result = refine(box=(16, 8, 48, 40), candidates=1, strength=strength, steps=3, guidance_scale=5)
    (attempt,) = result.rounds[1].attempts
    assert attempt.box == (0, 0, *PHOTO.size)
    marked = np.asarray(attempt.region.drawn(PHOTO.size)) > 0
    painter = StableDiffusionInpaintPipeline.from_pipe(
        stock, scheduler=SCHEDULERS["dpm++2m"](stock.scheduler.config)
    )
    latent = stock.vae.encode(stock.image_processor.preprocess(PHOTO)).latent_dist.mean
    latent = latent * stock.vae.config.scaling_factor
    painter._encode_vae_image = lambda image, generator: latent  # the posterior's mean, and no draw for it
    side = latent.shape[-1]
    whole = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(marked)[None, None].float(), side) > 0.25
    mask = torch.nn.functional.interpolate(whole.float(), marked.shape)
    (expected,) = painter(
        PROMPT,
        PHOTO,
        mask,
        strength=strength,
        num_inference_steps=round(3 / strength),
        guidance_scale=5,
        generator=torch.Generator().manual_seed(attempt.candidates[0].seed),
        output_type="latent",
    ).images
    assert relative_error(decoded[0][0], expected) < 1e-4 < 0.1 < relative_error(decoded[0], latent)


def test_candidates_that_the_schedule_cuts_to_other_lengths_share_a_batch(refine, monkeypatch):
    monkeypatch.setattr("hoifast.methods.resample.most_steps", lambda *_: 5)
    seen = []
    refine(steps=3, progress=seen.append)
    assert [(each.step, each.steps) for each in seen] == [(1, 3), (2, 3), (3, 3)]


def test_candidates_are_sampled_with_the_requests_guidance_rescale(refine):
    plain, rescaled = (refine(box=(16, 8, 48, 40), guidance_rescale=each).image for each in (0, 1))
    assert plain.tobytes() != rescaled.tobytes()


def test_a_marked_region_is_repainted_once_and_nothing_else_is(refine):
    result = refine(box=(40, 8, 60, 24), min_gain=-1)
    assert (len(verdicts(result)), result.best_round, result.summary) == (2, 1, "repainted the marked region")
    rows, columns = np.nonzero((np.asarray(result.image) != np.asarray(PHOTO)).any(-1))
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (40, 8, 59, 23)


def test_a_mark_that_changes_no_pixel_says_so(unchecked):
    cut_out = PHOTO.convert("RGBA")
    cut_out.paste((0, 0, 0, 0), (32, 0, 64, 32))
    result = unchecked.refine(cut_out, PROMPT, box=(40, 8, 60, 24), rounds=1, **QUICK)
    assert (result.outcome, result.summary) == ("left alone", "unchanged")
    assert result.warnings[-1].endswith("every candidate was rejected: changes no pixel.")


def test_with_no_round_nothing_is_judged(refine):
    result = refine(rounds=0)
    assert (result.outcome, result.repair) == ("could not be judged", None)
    assert result.summary == "could not be judged: no round of repair was asked for"


@pytest.mark.parametrize("box", [None, (16, 8, 48, 40)])
def test_a_callers_score_starts_a_repair_and_decides_alone(refine, box):
    def noise(image, _):
        return -np.abs(np.diff(np.asarray(image, float), axis=0)).mean()

    result = refine(score=noise, box=box, candidates=4)
    scores = [each["score"] for each in result.to_json()["rounds"][1]["attempts"][0]["candidates"]]
    assert result.outcome == "repaired" and verdicts(result).index("chosen") == np.argmax(scores)
    assert result.rounds[1].score == noise(result.image, None) > noise(PHOTO, None)


class Corner:
    """A critic that wants the second candidate for one corner."""

    def regions(self, picture):
        return [Region("corner", (0, 0, 24, 24))]

    def judge(self, region, before, candidates):
        return [-1, 1]


def test_a_callers_critic_finds_and_ranks_in_refine_and_in_generate(refine, unchecked):
    for result in refine(critic=Corner()), unchecked.generate(PROMPT, critic=Corner(), **QUICK):
        assert (verdicts(result), result.summary) == (["not better", "chosen"], "repaired the corner")
        assert result.repair.mask.getbbox()[2:] <= (24, 24)
        assert any("critic" in each for each in result.warnings)


def test_another_choice_is_saved_as_such(refine):
    result = refine(critic=Corner())
    original, other = result.choose(0, None), result.choose(0, 0)
    assert (original.outcome, original.image.tobytes()) == ("left alone", PHOTO.tobytes())
    assert other.image.tobytes() not in (PHOTO.tobytes(), result.image.tobytes())
    assert other.choose(0, 1).to_png() == result.to_png()


def test_a_flagged_candidate_is_not_kept(refine, monkeypatch):
    monkeypatch.setattr(
        "hoifast.methods.job_state.JobState.flags", lambda _, images: [False, True][: len(images)]
    )
    result = refine(box=(16, 8, 48, 40))
    assert verdicts(result) == ["chosen", "withheld by the painter or safety checker"]
    assert result.repair.attempts[0].candidates[1].patch is None and result.explain()
    with pytest.raises(InputError, match="withheld"):
        result.choose(0, 1)


def test_the_regions_over_the_cap_are_named(refine):
    regions = [Region(f"spot {k}", (6 * k, 0, 6 * k + 6, 6), marked=True) for k in range(10)]
    result = refine(regions=lambda _: regions, candidates=1, steps=1)
    assert len(result.repair.attempts) == 8 and result.warnings[-1].endswith("not tried: spot 8, spot 9.")


@pytest.mark.parametrize("options", [{"box": (0, 0, 9, 9)}, {"critic": Corner()}, {"regions": []}])
def test_what_would_be_ignored_is_refused(refine, options):
    with pytest.raises(InputError, match="resample"):
        refine(method="pibg", **options)


def test_a_draft_has_no_marked_region(unchecked):
    with pytest.raises(InputError, match="photo"):
        unchecked.generate(PROMPT, box=(0, 0, 9, 9))


def test_pibgs_round_comes_first_and_never_ends_the_loop(pipe):
    result = pipe.generate(PROMPT, seed=1, steps=2, resample_steps=1, candidates=1)
    assert [(entry.masks is not None, bool(entry.attempts)) for entry in result.rounds[1:]] == [
        (True, False),
        (False, True),
    ]
    alone = pipe.generate(result.request, rounds=1)
    assert alone.rounds[1].image.tobytes() == result.rounds[1].image.tobytes()


@pytest.mark.parametrize(
    ("options", "generating", "refining"),
    [
        ({}, "pibg+resample", "resample"),
        ({"fast": True}, "resample", "resample"),
        ({"fast": True, "method": "pibg"}, "pibg", "pibg"),
        ({"preset": "standard"}, "pibg+resample", "pibg"),
        ({"inversion": "null-text"}, "pibg+resample", "pibg"),
        ({"guidance": {"pose_scale": 1}}, "pibg+resample", "pibg"),
        ({"guidance": {"parts": ["hands"]}}, "pibg+resample", "resample"),
        ({"guidance": {"parts": ["body", "animal"]}}, "pibg+resample", "pibg"),
        ({"method": "pibg+resample"}, "pibg+resample", "pibg+resample"),
    ],
    ids=str,
)
def test_the_default_method_follows_what_was_asked_for(options, generating, refining):
    request = Request("", **options).replace(seed=1)
    assert (request.resolved().method, request.for_refining().method) == (generating, refining)
    assert request.for_refining().for_refining() == request.for_refining()


@pytest.fixture(scope="module")
def mini():
    return Pipeline.load("mini", device="cpu")


def test_on_mini_damaged_limbs_come_closer_to_their_twins(mini):
    trials = list(islice(damaged(50_000), 12))
    with counted(mini) as evaluations:
        pictures = refine_all(mini, trials)
    change, base = measure(mini, trials, pictures).mean(0).T
    gap_closed, where_damaged, overall = change / base
    assert gap_closed > 0.7 and where_damaged < -0.35 and overall < 0
    one_round = 4 * 12 * 2  # candidates, steps and prompts
    assert one_round <= sum(evaluations) / len(trials) < 2 * one_round


@pytest.mark.parametrize("kind", SOUND)
def test_on_mini_sound_pictures_come_back_byte_for_byte(mini, kind):
    trials = [changed(SOUND[kind], seed) for seed in range(50_000, 50_012)]
    assert all(np.array_equal(a, b.image) for a, b in zip(refine_all(mini, trials), trials, strict=True))


def test_minis_crop_shows_the_object_too_or_it_would_draw_a_second_one(mini):
    trial = changed(SOUND["behind the object"], 70_000)
    result = mini.refine(trial.image, trial.prompt, seed=trial.seed)
    (horse,), crop = result.rounds[0].scene.objects, result.repair.attempts[0].box
    assert overlap(horse.box, crop) == area(horse.box) and result.outcome == "left alone"


def test_the_stored_settings_of_a_repair_repeat_it(mini):
    trial = next(damaged(20_000))
    result = mini.refine(trial.image, candidates=2, rounds=1, seed=0)
    again = mini.refine(trial.image, read_settings(result.to_png()).request)
    assert result.changed and again.image.tobytes() == result.image.tobytes()


def test_analyze_finds_what_refine_then_repairs(mini):
    trial = next(damaged(20_000))
    analysis, result = mini.analyze(trial.image), mini.refine(trial.image, seed=0)
    assert analysis.score == result.rounds[0].score < mini.analyze(result.image).score
    assert (
        {each.part for each in analysis.weak}
        == {each.part for each in result.repairs}
        == {"right knee", "right ankle"}
    )
    assert result.request.prompt == "a photo of a person with an umbrella"
