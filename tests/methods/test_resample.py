"""Resampling: candidates against diffusers, guards on scripted detections, and the effect on `mini`."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionInpaintPipeline
from PIL import Image

from hoifast import InputError, Pipeline, Request, read_settings
from hoifast.explain.canvas import WEAK
from hoifast.methods import region_crop, verdict
from hoifast.methods.region import depth_in, trunk_of
from tests.support.compare import relative_error
from tests.support.pipelines import PROMPT, load
from tests.support.plain import SCHEDULERS
from tests.support.scenes import LEFT_WRIST, RIGHT_ANKLE, fixed_instances, rectangle
from tools.mini.render.trials import SOUND, changed, damaged
from tools.mini.repair import counted, measure, refine_all

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
QUICK = {"seed": 0, "rounds": 1, "steps": 2}
PERSON, HORSE = fixed_instances(64, 64)


def posed(confidences, **changes):
    joints = PERSON.joints.copy()
    joints[:, 2] = 0.9
    joints[list(confidences), 2] = list(confidences.values())
    return replace(PERSON, joints=joints, **changes)


class Script:
    """A detector that finds `first` in the input, and each of `then` in one candidate."""

    def __call__(self, images):
        return [self.first] if self.fresh.pop() else list(self.then)

    def play(self, first, *then):
        self.first, self.then, self.fresh = first, then, [False] * 9 + [True]


@pytest.fixture(scope="module")
def script():
    return Script()


@pytest.fixture(scope="module")
def scripted(tiny_folder, script):
    return load(tiny_folder, detector=script, safety_checker=False)


@pytest.fixture
def refine(scripted, script, monkeypatch):
    """Random weights paint noise, so what it costs in pixels is left out."""
    monkeypatch.setattr(verdict, "PRICE", 0)
    monkeypatch.setattr(region_crop, "SAME_COLOUR", 255)

    def run(first, *then, photo=PHOTO, **options):
        script.play(first, *then)
        return scripted.refine(photo, PROMPT, candidates=len(then), **QUICK | options)

    return run


def verdicts(result):
    return [each.verdict for each in result.rounds[1].attempts[0].candidates]


LIMPING, MENDED = [posed({RIGHT_ANKLE: 0.5}), HORSE], [posed({}), HORSE]


@pytest.mark.parametrize("strength", [0.3, 0.6, 1])
def test_a_candidate_is_diffusers_inpainting(refine, stock, decoded, strength):
    result = refine(LIMPING, MENDED, box=(16, 8, 48, 40), strength=strength, steps=3, guidance_scale=5)
    (attempt,) = result.rounds[1].attempts
    painter = StableDiffusionInpaintPipeline.from_pipe(
        stock, scheduler=SCHEDULERS["dpm++2m"](stock.scheduler.config)
    )
    latent = stock.vae.encode(stock.image_processor.preprocess(attempt.before)).latent_dist.mean
    latent = latent * stock.vae.config.scaling_factor
    painter._encode_vae_image = lambda image, generator: latent  # the posterior's mean, and no draw for it
    side = latent.shape[-1]
    whole = (
        torch.nn.functional.adaptive_avg_pool2d(torch.tensor(attempt.mask)[None, None].float(), side) > 0.25
    )
    mask = torch.nn.functional.interpolate(whole.float(), attempt.mask.shape)
    (expected,) = painter(
        PROMPT,
        attempt.before,
        mask,
        strength=strength,
        num_inference_steps=round(3 / strength),
        guidance_scale=5,
        generator=torch.Generator().manual_seed(attempt.candidates[0].seed),
        output_type="latent",
    ).images
    assert relative_error(decoded[0][0], expected) < 1e-4 < 0.1 < relative_error(decoded[0], latent)


def test_the_best_candidate_wins_and_the_result_says_what_it_repaired(refine):
    better = [posed({RIGHT_ANKLE: 0.75}), HORSE]
    result = refine(LIMPING, better, MENDED, [posed({RIGHT_ANKLE: 0.55}), HORSE])
    assert verdicts(result) == ["another is better", "chosen", "not clearly better"]
    assert (result.changed, result.summary) == (True, "repaired the right ankle, 0.50 → 0.90")
    (attempt,) = result.rounds[1].attempts
    moved = (np.asarray(result.image) != np.asarray(PHOTO)).any(-1)
    allowed = Image.new("L", PHOTO.size)
    allowed.paste(
        Image.fromarray(attempt.mask)
        .convert("L")
        .resize(np.ptp(np.reshape(attempt.box, (2, 2)), axis=0).tolist()),
        attempt.box[:2],
    )
    assert 0 < moved.mean() < 0.5 and np.asarray(allowed)[moved].all()


FAR = rectangle("horse", (52, 0, 64, 8), (64, 64))
BYSTANDER = replace(posed({}), box=(40.0, 0.0, 60.0, 20.0), score=0.8)


@pytest.mark.parametrize(
    ("found", "why"),
    [
        ([HORSE], "loses a person"),
        ([*MENDED, BYSTANDER], "adds a person"),
        ([posed({})], "loses the horse"),
        ([posed({}), FAR], "loses the contact"),
        ([posed({LEFT_WRIST: 0.65}), HORSE], "spoils the left wrist"),
    ],
)
def test_a_candidate_that_does_harm_is_out_whatever_its_gain(refine, found, why):
    result = refine(LIMPING, found)
    assert (verdicts(result), result.summary) == ([why], "unchanged")
    assert result.image.tobytes() == PHOTO.tobytes()
    assert "Still weak: right ankle (0.50)" in result.warnings[-1]


@pytest.mark.parametrize("label", ["skateboard", "horse"])
def test_a_thing_in_the_region_is_guarded_though_the_scenes_object_is_another(refine, label):
    under_foot = rectangle(label, (0, 58, 12, 64), (64, 64))
    slipped = replace(under_foot, mask=rectangle(label, (0, 63, 1, 64), (64, 64)).mask)
    result = refine([*LIMPING, under_foot], MENDED, [*MENDED, slipped], [*MENDED, under_foot])
    assert result.rounds[0].scene.objects == (HORSE,)
    assert verdicts(result) == [f"loses the {label}", "loses the contact", "chosen"]


def test_a_limb_is_not_drawn_in_front_of_what_hid_it(refine):
    crate = rectangle("suitcase", (0, 44, 30, 52), (64, 64))
    behind = posed({RIGHT_ANKLE: 0.5}, mask=PERSON.mask & ~crate.mask)
    result = refine(
        [behind, HORSE, crate], [posed({}), HORSE, crate], [posed({}, mask=behind.mask), HORSE, crate]
    )
    assert verdicts(result) == ["paints over the suitcase", "chosen"]


@pytest.mark.parametrize(("left", "why"), [(20, "paints over the suitcase"), (300, "chosen")])
def test_a_broken_limb_may_come_in_front_unless_a_foot_shows_nearby(refine, left, why):
    crate = rectangle("suitcase", (0, 44, 30, 52), (64, 64))
    broken = posed({RIGHT_ANKLE: 0.42}, mask=PERSON.mask & ~crate.mask)
    foot = posed(dict.fromkeys(range(17), 0.2), box=(left, 58, left + 6, 64), score=0.6)
    foot = replace(foot, mask=np.zeros_like(foot.mask))
    assert verdicts(refine([broken, foot, HORSE, crate], [posed({}), HORSE, crate])) == [why]


def test_pixels_have_a_price(refine, monkeypatch):
    monkeypatch.setattr(verdict, "PRICE", 0.05)
    result = refine([posed({5: 0.6, 6: 0.6, 11: 0.6}), HORSE], MENDED)
    assert verdicts(result) == ["changes too much for its gain"]


@pytest.mark.parametrize(("covered", "why"), [(1, "chosen"), (3, "recolours the clothes")])
def test_a_sleeve_may_cross_the_shirt_but_the_shirt_keeps_its_colour(refine, monkeypatch, covered, why):
    """The candidate is a red picture with blue over `covered` times the trunk's width."""
    monkeypatch.setattr(region_crop, "SAME_COLOUR", 40)
    person, red = posed({5: 0.4, 6: 0.4, 11: 0.4, 12: 0.4}), Image.new("RGB", PHOTO.size, "red")
    trunk = trunk_of(person)

    def pasted(view, _):
        blue = depth_in([trunk._replace(radius=covered * trunk.radius)], view.crop) > 0
        return view.crop.blend(Image.new("RGB", view.crop.size, "blue"), blue)

    monkeypatch.setattr(region_crop.RegionCrop, "pasted", pasted)
    assert verdicts(refine([person, HORSE], MENDED, photo=red)) == [why]


def test_candidates_grow_gentler_unless_the_region_was_marked(refine):
    def strengths(**options):
        (attempt,) = refine(LIMPING, MENDED, MENDED, MENDED, strength=0.9, **options).rounds[1].attempts
        return [each["strength"] for each in attempt.to_json()["candidates"]]

    assert strengths() == pytest.approx([0.9, 0.75, 0.6])
    assert strengths(box=(16, 8, 48, 40)) == [0.9] * 3


def test_candidates_that_the_schedule_cuts_to_other_lengths_share_a_batch(refine, monkeypatch):
    monkeypatch.setattr("hoifast.methods.resample.most_steps", lambda *_: 5)
    seen = []
    result = refine(LIMPING, MENDED, MENDED, steps=3, progress=seen.append)
    assert [(each.step, each.steps) for each in seen] == [(1, 3), (2, 3), (3, 3)]
    assert "chosen" in verdicts(result)


def test_a_stray_foot_is_no_person_to_lose(refine):
    foot = replace(posed(dict.fromkeys(range(15), 0.2)), box=(0.0, 58.0, 6.0, 64.0), score=0.6)
    assert verdicts(refine([*LIMPING, foot], MENDED)) == ["chosen"]


@pytest.mark.parametrize(("faces", "why"), [(False, "chosen"), (True, "spoils the face")])
def test_only_a_face_that_was_repainted_can_be_spoilt(refine, faces, why):
    assert verdicts(refine(LIMPING, [posed({3: 0.69}), HORSE], faces=faces)) == [why]


def test_a_joint_with_no_peak_draws_no_region_towards_where_it_is_parked(refine):
    def region(parked):
        person = posed({7: 0.5, LEFT_WRIST: -0.1})
        person.joints[LEFT_WRIST, :2] = parked
        (attempt,) = refine([person, HORSE], MENDED).rounds[1].attempts
        return attempt.box, attempt.mask.tobytes()

    assert region((60, 2)) == region((-3000, 40))


def test_two_people_keep_their_contact_when_the_detector_ranks_them_the_other_way(refine):
    friend = rectangle("person", (32, 4, 60, 60), (64, 64), 0.98, posed({}).joints + np.array([28, 0, 0]))
    result = refine([posed({RIGHT_ANKLE: 0.5}), friend], [posed({}, score=0.97), friend])
    assert verdicts(result) == ["chosen"]


def test_a_person_is_no_obstacle_to_their_own_second_region(scripted, script, refine, monkeypatch):
    thin = PERSON.mask & (np.arange(64) % 2 == 0)  # no two detections give the same mask
    limbs = {RIGHT_ANKLE: 0.65, 6: 0.69}
    scenes = [posed(limbs, mask=thin), posed({6: 0.69}), posed({})]
    monkeypatch.setattr(Script, "__call__", lambda self, images: [[scenes.pop(0), HORSE]])
    monkeypatch.setattr("hoifast.methods.region.overlap", lambda *_: 0)  # so small a figure has one region
    attempts = refine(None, None).rounds[1].attempts
    assert [each.candidates[0].verdict for each in attempts] == ["chosen", "chosen"]


def test_the_explanation_marks_the_joints_that_the_request_counted_as_weak(refine):
    def weak_pixels(**options):
        picture = refine([posed({RIGHT_ANKLE: 0.2}), HORSE], MENDED, **options).explain()
        return (np.asarray(picture) == WEAK).all(-1).sum()

    assert weak_pixels(min_confidence=0) > weak_pixels() + 50  # the legend has some


def test_a_hand_is_replaced_only_by_a_clearly_better_one(refine):
    def with_hand(confidence):
        hand = np.tile([*PERSON.joints[LEFT_WRIST, :2], confidence], (1, 21, 1))
        return [posed({}, hands=hand), HORSE]

    result = refine(*map(with_hand, (0.3, 0.35, 0.6)), guidance={"parts": ["body", "hands"]})
    assert verdicts(result) == ["not clearly better", "chosen"]
    assert result.summary == "repaired the left hand, 0.30 → 0.60"


def test_a_face_keeps_its_pixels_beside_a_weak_shoulder(refine):
    result = refine([posed({5: 0.4, 6: 0.4}), HORSE], MENDED)
    moved = (np.asarray(result.image) != np.asarray(PHOTO)).any(-1)
    assert moved[16:20, 11:21].any() and not moved[6:10, 14:18].any()


def test_a_sound_picture_costs_no_evaluation(refine, decoded):
    result = refine(MENDED, MENDED)
    assert (len(result.rounds), result.summary, result.warnings, decoded) == (1, "unchanged", (), [])


def test_a_marked_region_is_repainted_once_though_the_score_falls(refine):
    result = refine(MENDED, [posed({0: 0.85}), HORSE], box=(40, 8, 60, 24), rounds=3, min_gain=-1)
    assert (len(result.rounds), result.best_round, result.summary) == (2, 1, "repainted the marked region")
    rows, columns = np.nonzero((np.asarray(result.image) != np.asarray(PHOTO)).any(-1))
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (40, 8, 59, 23)


def test_a_marked_region_that_stays_as_it_is_says_why(refine):
    result = refine(MENDED, [HORSE], [posed({})], box=(40, 8, 60, 24))
    assert not result.changed
    assert result.warnings[0].endswith("every candidate was rejected: loses a person; loses the horse.")


def test_what_is_still_weak_names_its_person(refine):
    other = replace(posed({RIGHT_ANKLE: 0.5}), score=0.8)
    result = refine([*MENDED, other], [*MENDED, other])
    assert "Still weak: person 2's right ankle (0.50)." in result.warnings[-1]


def test_a_callers_score_chooses(refine):
    result = refine(LIMPING, MENDED, [posed({RIGHT_ANKLE: 0.45}), HORSE], score=lambda _, scene: -scene.score)
    assert verdicts(result) == ["not clearly better", "chosen"]


def test_a_region_is_refused_where_it_would_be_ignored(scripted):
    with pytest.raises(InputError, match="resample"):
        scripted.refine(PHOTO, PROMPT, box=(0, 0, 9, 9), method="pibg")
    with pytest.raises(InputError, match="photo"):
        scripted.generate(PROMPT, box=(0, 0, 9, 9))


def test_pibgs_round_comes_first_and_never_ends_the_loop(pipe):
    result = pipe.generate(PROMPT, seed=1, steps=2, resample_steps=1, candidates=1)
    assert [(entry.masks is not None, bool(entry.attempts)) for entry in result.rounds[1:]] == [
        (True, False),
        (False, True),
    ]
    papers = pipe.generate(PROMPT, seed=1, steps=2, method="pibg")
    assert [entry.image.tobytes() for entry in papers.rounds] == [
        entry.image.tobytes() for entry in result.rounds[:2]
    ]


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
    assert 0 < sum(evaluations) / len(trials) < 100


@pytest.mark.parametrize("kind", SOUND)
def test_on_mini_sound_pictures_come_back_byte_for_byte(mini, kind):
    trials = [changed(SOUND[kind], seed) for seed in range(50_000, 50_012)]
    assert all(np.array_equal(a, b.image) for a, b in zip(refine_all(mini, trials), trials, strict=True))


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
