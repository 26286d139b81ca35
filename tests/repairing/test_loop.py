"""`hoifast.repair` with functions as painters, and critics that need no model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import hoifast
from hoifast import CannotJudge, InputError, Region, Verdict
from tests.repairing.figures import LEFT_WRIST, SIDE, critic, figure, offering

GREY = Image.new("RGB", (96, 64), (100, 100, 100))
SPOT = 40, 20, 60, 40


def filling(*colours):
    def paint(picture, mask, box, seeds, strengths):
        return [Image.composite(Image.new("RGB", picture.size, each), picture, mask) for each in colours]

    return paint


class Redder:
    def __init__(self, *boxes):
        self.boxes = boxes or [SPOT]

    def regions(self, picture):
        return [Region(f"spot {index}", box) for index, box in enumerate(self.boxes)]

    def judge(self, region, before, candidates):
        was, *now = (np.asarray(each.crop(region.box))[..., 0].mean() for each in (before, *candidates))
        return [each - was for each in now]


def repair(painter, critic=None, image=GREY, **options):
    return hoifast.repair(image, painter, critic or Redder(), **{"candidates": 1, "size": 64} | options)


def test_a_critic_with_no_pose_model_finds_and_ranks():
    result = repair(filling("black", "red", (180, 0, 0)), candidates=3)
    verdicts = [each.verdict for each in result.attempts[0].candidates]
    assert (verdicts, result.summary) == (
        ["not better", "chosen", "another is better"],
        "repaired the spot 0",
    )
    assert result.image.getpixel((50, 30)) == (255, 0, 0)
    assert result.choose(0, 2).image.getpixel((50, 30)) == (180, 0, 0)


def test_the_three_outcomes():
    class Blind(Redder):
        def regions(self, picture):
            raise CannotJudge("it is dark")

    results = repair(filling("red")), repair(filling("black")), repair(None, Blind())
    assert [each.outcome for each in results] == ["repaired", "left alone", "could not be judged"]
    assert results[2].summary == "could not be judged: it is dark"
    assert results[1].image.tobytes() == results[2].image.tobytes() == GREY.tobytes()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(16, 400), st.integers(16, 400), st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_no_pixel_changes_outside_a_marked_region(width, height, corners):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 100, (height, width, 3), np.uint8))
    left, top = int(corners[0] * (width - 8)), int(corners[1] * (height - 8))
    right, bottom = left + 8 + int(corners[2] * (width - 8 - left)), top + 8 + int(corners[3] * 8)
    mask = Image.new("L", photo.size)
    mask.paste(255, (left, top, right, bottom))

    def paint_everything(picture, mask, box, seeds, strengths):
        return [Image.composite(Image.new("RGB", picture.size, "red"), picture.rotate(180), mask)]

    changed = np.asarray(repair(paint_everything, image=photo, mask=mask).mask) > 0
    assert changed.any() and not (changed & ~np.asarray(mask, bool)).any()


def test_strengths_fall_unless_the_region_is_marked_and_seeds_follow_the_seed():
    calls = []

    def paint(picture, mask, box, seeds, strengths):
        calls.append((seeds, np.round(strengths, 2).tolist()))
        return filling(*["red"] * 3)(picture, mask, box, seeds, strengths)

    for options in {}, {"regions": [Region("spot", SPOT, marked=True)]}, {"seed": 1}:
        repair(paint, candidates=3, **options)
    (seeds, falling), (same, level), (others, _) = calls
    assert (falling, level) == ([0.6, 0.5, 0.4], [0.6] * 3)
    assert seeds == same and len({*seeds, *others}) == 6


@pytest.mark.parametrize(("verdict", "repaints"), [(Verdict(-1), 1), (Verdict(1, "harms"), 3)])
def test_only_a_gain_that_was_ruled_out_earns_another_round(verdict, repaints):
    class Stubborn(Redder):
        def judge(self, region, before, candidates):
            return [verdict]

    result = repair(filling("red"), Stubborn())
    assert (len(result.attempts[0].candidates), result.outcome) == (repaints, "left alone")


def test_what_a_vae_would_change_stays_as_it_was():
    (candidate,) = repair(filling((110, 100, 100))).attempts[0].candidates
    assert candidate.verdict == "changes no pixel"


def test_a_painter_that_shifts_the_tone_leaves_no_patch():
    def tinting(picture, mask, box, seeds, strengths):
        (painted,) = filling((200, 100, 100))(picture, mask, box, seeds, strengths)
        return [painted.point(lambda level: level + 20)]

    np.testing.assert_allclose(repair(tinting).image.getpixel((50, 30)), (200, 100, 100), atol=1)


@pytest.mark.parametrize("answer", [None, [], ["red"]])
def test_a_painters_wrong_answer_is_named(answer):
    with pytest.raises(InputError, match="painter should return a list of 1 PIL images"):
        repair(lambda *_: answer)


def test_one_repaint_serves_all_limbs_and_each_is_judged_by_itself():
    damaged = figure({LEFT_WRIST: 0.3}, ball=None)
    offer = figure({LEFT_WRIST: 0.9, 16: 0.3}, ball=None)
    calls = []

    def paint(*arguments):
        calls.append(arguments)
        return offering(offer)(*arguments)

    result = repair(paint, critic(), damaged, size=SIDE)
    assert (len(calls), len(result.attempts), result.summary) == (1, 4, "repaired the left arm")
    assert result.mask.getbbox()[1] < 100 < result.mask.getbbox()[3] < 110


def test_a_painter_may_paint_into_the_crop_that_it_is_given():
    def in_place(picture, mask, box, seeds, strengths):
        picture.paste("red", mask=mask)
        mask.thumbnail((8, 8))
        return [picture]

    assert repair(in_place).image.getpixel((50, 30)) == (255, 0, 0)


@pytest.mark.parametrize(
    "box", [(60, 40, 40, 20), (9, 9, 9, 9), (0, 0, np.inf, 9), (np.nan, 0, 9, 9), (1, 2)]
)
def test_a_box_with_no_area_is_refused(box):
    with pytest.raises(InputError, match="x1 < x2"):
        Region("spot", box)


class Answering(Redder):
    def __init__(self, *answers):
        super().__init__()
        self.answers = answers

    def judge(self, region, before, candidates):
        return self.answers


@pytest.mark.parametrize("answers", [(), (1, 1), (np.nan,)])
def test_a_critics_wrong_answer_is_named(answers):
    with pytest.raises(InputError, match="a finite gain for each of its 1"):
        repair(filling("red"), Answering(*answers))


@pytest.mark.parametrize(("marked", "outcome"), [(False, "left alone"), (True, "repaired")])
def test_only_a_marked_region_changes_with_no_gain(marked, outcome):
    assert repair(filling("red"), Answering(0), regions=[Region("a", SPOT, marked=marked)]).outcome == outcome


def test_a_marked_region_gets_every_round_and_new_seeds_in_each():
    regions = [Region(name, SPOT, marked=True) for name in "ab"]
    result = repair(lambda *_: [None], regions=regions, seed=-1)
    assert len({each.seed for attempt in result.attempts for each in attempt.candidates}) == 6
    assert result.outcome == "left alone"


def test_another_round_repaints_only_what_is_pending():
    class Choosy(Redder):
        def judge(self, region, before, candidates):
            return [Verdict(1, None if region.name == "a" else "harms")]

    areas = []

    def paint(picture, mask, *rest):
        areas.append(np.count_nonzero(mask))
        return filling("red")(picture, mask, *rest)

    boxes = {"a": SPOT, "b": (10, 20, 30, 40)}
    repair(paint, Choosy(), regions=[Region(*each, context=(0, 0, 64, 64)) for each in boxes.items()])
    assert areas == [800, 400, 400]


def test_a_region_gets_no_credit_for_what_an_earlier_one_mended():
    assert repair(filling("red"), Redder(SPOT, (45, 25, 55, 35))).summary == "repaired the spot 0"


def test_the_crops_over_the_cap_are_skipped():
    result = repair(filling("red"), Redder(*((9 * k, 0, 9 * k + 8, 20) for k in range(9))))
    assert (len(result.attempts), result.skipped) == (8, ("spot 8",))


def test_a_critic_works_in_the_pixels_of_a_large_photos_reduced_copy():
    photo, box = GREY.resize((2048, 2048)), (1000, 1000, 1100, 1100)
    found = repair(filling("red"), Redder(box), photo)
    given = repair(filling("red"), image=photo, regions=[Region("spot", box)])
    assert found.image.getpixel((1485, 1485)) == given.image.getpixel((1050, 1050)) == (255, 0, 0)


def test_a_mask_and_regions_are_not_both_taken():
    with pytest.raises(InputError, match="either regions, or a mask"):
        repair(None, mask=Image.new("L", GREY.size, 255), regions=[])


def test_a_slight_gain_that_was_ruled_out_earns_no_other_round():
    assert len(repair(filling("red"), Answering(Verdict(1e-6, "harms"))).attempts[0].candidates) == 1


def test_a_critic_that_shrinks_its_picture_leaves_the_result_whole():
    class Shrinking(Redder):
        def regions(self, picture):
            picture.thumbnail((8, 8))
            return []

    assert repair(None, Shrinking()).image.tobytes() == GREY.tobytes()


def test_no_round_is_no_verdict():
    assert repair(None, rounds=0).outcome == "could not be judged"
