"""Each of the critic's constants and guards decides one of these cases."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from PIL import Image

from hoifast import CannotJudge, InputError, PoseCritic, Region
from hoifast.perception.views import VIEWS, joints_in_views
from tests.repairing.figures import (
    JOINTS,
    LEFT_ANKLE,
    LEFT_ELBOW,
    LEFT_KNEE,
    LEFT_WRIST,
    SKIN,
    STRANGER,
    critic,
    detector,
    figure,
    pose_model,
)

LIMBS = {"left arm", "right arm", "left leg", "right leg"}
MENDED = {LEFT_WRIST: 0.9}


def names(judge, picture):
    return {each.name for each in judge.regions(picture)}


def objections(before, *candidates, judge=None, name="left arm"):
    judge = judge or critic()
    (region,) = (each for each in judge.regions(before) if each.name == name)
    return [each.objection for each in judge.judge(region, before, candidates)]


def objections_with_noise(noise, candidate):
    """`noise` is added to the pose model's answers while it judges, by the number of the call.

    They are for the candidate's first view, its next three, the original's last four and the candidate's.
    """
    calls = count(-1)  # two calls find the regions

    def noisy(images, boxes):
        return pose_model(images, boxes) + noise.get(next(calls), 0)

    judge, before = critic(noisy), figure()
    judge.scene(candidate, known=judge.scene(before))
    return objections(before, candidate, judge=judge)


def surer_of_mirror_images(images, boxes):
    poses = pose_model(images, boxes)
    for pose, image in zip(poses, images, strict=True):
        if np.nonzero((image == (255, 15 * LEFT_WRIST, 150)).all(-1))[1].mean() < image.shape[1] / 2:
            pose[:, 2] += 0.3
    return poses


def with_joints(images):
    (found,) = detector(images)
    (joints,) = pose_model(images.permute(0, 2, 3, 1).numpy(), None)
    return [[replace(found[0], joints=joints), *found[1:]]]


def test_every_view_gives_the_joints_back_in_their_own_places():
    (views,) = joints_in_views(pose_model, [figure(MENDED)], (36, 44, 244, 256), VIEWS)
    np.testing.assert_allclose(views[..., :2], np.broadcast_to(JOINTS, (4, 17, 2)), atol=1)
    assert views[..., 2].argmax(1).tolist() == [LEFT_WRIST] * 4


@pytest.mark.parametrize("confidence", [0.35, 0.6, 1])
def test_every_limb_is_tried_however_sure_the_model_is(confidence):
    assert names(critic(), figure(rest=confidence)) == LIMBS


def test_a_limb_that_is_out_of_view_is_not_tried_unless_asked_for():
    legless = figure({LEFT_KNEE: 0.1, LEFT_ANKLE: 0.1})
    assert names(critic(), legless) == LIMBS - {"left leg"}
    assert names(critic(min_confidence=0), legless) == LIMBS


def test_a_face_keeps_its_pixels_unless_asked_for():
    picture, nose = figure(), JOINTS[0].tolist()
    assert not any(each.drawn(picture.size).getpixel(nose) for each in critic().regions(picture))
    (face,) = (each for each in critic(faces=True).regions(picture) if each.name == "face")
    assert face.drawn(picture.size).getpixel(nose)


def test_a_limbs_region_takes_in_what_the_skeleton_does_not_explain():
    def covers_the_spot(picture):
        return any(each.drawn(picture.size).getpixel((215, 35)) for each in critic().regions(picture))

    assert covers_the_spot(figure(shapes=[((200, 25, 225, 95), SKIN)])) and not covers_the_spot(figure())


def test_each_hand_gets_a_crop_of_its_own_and_the_same_rule():
    def hand_model(images, boxes):
        levels = [
            image[round(y1) : round(y2), round(x1) : round(x2), 2].max()
            for image, (x1, y1, x2, y2) in zip(images, boxes, strict=True)
        ]
        centres = boxes.reshape(-1, 2, 2).mean(1)
        return np.c_[centres, np.divide(levels, 250)][:, None].repeat(21, 1)

    judge = critic(hand_model=hand_model, parts=["hands"])
    assert {each.name: each.context for each in judge.regions(figure())} == {
        "left hand": None,
        "right hand": None,
    }
    assert all(each.box[2] - each.box[0] > 40 for each in judge.regions(figure()))
    candidates = figure({LEFT_WRIST: 0.62}), figure(MENDED)
    assert objections(figure(), *candidates, judge=judge, name="left hand") == ["not clearly better", None]


def test_a_draft_is_tried_only_if_its_views_disagree():
    assert names(critic(only_doubted=True), figure()) == set()
    assert names(critic(surer_of_mirror_images, only_doubted=True), figure()) == LIMBS


def test_a_blur_is_not_judged():
    with pytest.raises(CannotJudge, match="no person is clear enough"):
        critic().regions(figure(rest=0.2))


@pytest.mark.parametrize("start", [0.35, 0.8])
def test_only_a_clear_gain_counts_at_any_level_of_confidence(start):
    before, slight, clear = (figure({LEFT_WRIST: start + gain}, rest=start) for gain in (0, 0.03, 0.1))
    assert objections(before, slight, clear) == ["not clearly better", None]


def test_a_gain_in_one_view_alone_is_not_clear():
    assert objections_with_noise({1: [[[0, 0, 0.12]]]}, figure()) == ["not clearly better"]


def test_the_winner_is_confirmed_in_views_that_did_not_choose_it():
    lucky = {1: [0, 0, 0.06], 2: [0, 0, 0.06]}
    assert objections_with_noise(lucky, figure()) == ["not clearly better"]
    assert objections_with_noise(lucky | {4: [0, 0, 0.06]}, figure()) == [None]


@pytest.mark.parametrize("noise", [{3: [0, 0, 0.4]}, {4: [30, 0, 0]}], ids=["confidences", "places"])
def test_a_gain_must_exceed_the_noise_between_the_views(noise):
    either_way = {call: np.multiply.outer([[1], [-1]] * 2, each) for call, each in noise.items()}
    assert objections_with_noise(either_way, figure({LEFT_WRIST: 0.8})) == ["not clearly better"]


def test_a_detector_that_brings_joints_has_one_view_so_it_needs_a_larger_gain():
    candidates = figure({LEFT_WRIST: 0.7}), figure(MENDED)
    assert objections(figure(), *candidates, judge=PoseCritic(with_joints)) == ["not clearly better", None]


def test_a_larger_change_must_earn_a_larger_gain():
    lavish = figure({LEFT_WRIST: 0.7}, shapes=[((175, 72, 235, 128), "black")])
    assert objections(figure(), lavish, figure({LEFT_WRIST: 0.7})) == ["not clearly better", None]


def test_a_gain_in_one_joint_does_not_pay_for_a_loss_in_the_next():
    judge, before = critic(), figure()
    (region,) = (each for each in judge.regions(before) if each.name == "left arm")
    (verdict,) = judge.judge(region, before, [figure(MENDED | {LEFT_ELBOW: 0.2})])
    assert verdict.gain < 0


@pytest.mark.parametrize(
    ("harm", "objection"),
    [
        ({"ball": None}, "loses the ball"),
        ({"ball": (260, 80, 286, 120)}, "erases part of the ball"),
        ({"shirt": (0, 90, 160)}, "recolours the clothes"),
        ({"shapes": [((246, 80, 260, 120), SKIN)]}, "paints over the ball"),
        ({"shapes": [((230, 120, 270, 170), STRANGER)]}, "adds a person"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_guard_overrules_the_pose_model(harm, objection):
    assert objections(figure(), figure(MENDED, **harm), figure({LEFT_WRIST: 0.75})) == [
        objection,
        None,
    ]


def test_a_limb_that_was_missing_may_cover_the_object():
    restored = figure({LEFT_WRIST: 1}, shapes=[((246, 80, 260, 120), SKIN)])
    assert objections(figure({LEFT_WRIST: 0.2}), restored) == [None]


def test_in_a_marked_region_the_least_change_does_not_win():
    mark, blot = Image.new("L", figure().size), (60, 200, 100, 240)
    mark.paste(255, blot)
    before, faded = (figure(shapes=[(blot, (level,) * 3)]) for level in (0, 30))
    verdicts = critic().judge(Region.of_mask(mark), before, [faded, figure()])
    assert [each.objection for each in verdicts] == ["changes too little", None]


@pytest.mark.parametrize("joints", [5, 133])
def test_a_pose_model_of_another_skeleton_is_named(joints):
    with pytest.raises(InputError, match=r"`pose_model`.*\(1, 17, 3\)"):
        critic(lambda images, _: np.ones((len(images), joints, 3))).regions(figure())


def marked_verdicts(box, before, *candidates):
    return critic().judge(Region("spot", box, marked=True), before, candidates)


def test_in_a_marked_region_the_pose_model_ranks_those_that_change_enough():
    blot = 210, 110, 240, 135
    candidates = figure(MENDED, shapes=[(blot, (30,) * 3)]), figure(shapes=[(blot, "black")])
    better, same = marked_verdicts((200, 90, 245, 140), figure(), *candidates)
    assert better.gain > same.gain and better.objection is same.objection is None


def test_only_clear_people_in_a_marked_region_rank_its_candidates():
    (elsewhere,) = marked_verdicts((0, 270, 30, 300), figure(), figure(MENDED))
    (blurred,) = marked_verdicts((200, 90, 245, 140), figure(rest=0.1), figure(MENDED, rest=0.1))
    assert elsewhere.gain == blurred.gain == 0


def test_in_a_marked_region_a_harm_counts_unless_all_do_harm():
    box, blot = (200, 60, 260, 140), [((200, 110, 240, 140), "black")]
    harmful, harmless = figure(ball=None, shapes=blot), figure(shapes=[((200, 105, 244, 140), "black")])
    verdicts = [*marked_verdicts(box, figure(), harmful, harmless), *marked_verdicts(box, figure(), harmful)]
    assert [each.objection for each in verdicts] == ["loses the ball", None, None]


def test_one_faint_joint_in_one_view_puts_a_limb_in_view():
    assert names(critic(), figure({LEFT_KNEE: 0.2, LEFT_ANKLE: 0.1})) == LIMBS
    assert names(critic(surer_of_mirror_images), figure({LEFT_KNEE: 0.1, LEFT_ANKLE: 0.1})) == LIMBS


def test_a_limb_at_the_edge_of_the_frame_is_not_tried():
    def cut_off(images, boxes):
        poses = pose_model(images, boxes)
        poses[:, [LEFT_KNEE, LEFT_ANKLE], 1] = 319
        return poses

    assert names(critic(cut_off), figure()) == LIMBS - {"left leg"}


def test_a_head_alone_is_not_judged():
    with pytest.raises(CannotJudge, match="no limb is in view"):
        critic().regions(figure(dict.fromkeys(range(5), 0.9), rest=0.1))


def test_a_face_is_tried_only_in_view_and_with_a_margin():
    assert names(critic(faces=True), figure(dict.fromkeys(range(5), 0.1))) == LIMBS
    (face,) = (each for each in critic(faces=True).regions(figure()) if each.name == "face")
    assert face.box[2] - face.box[0] > 60


def test_a_draft_is_tried_if_mirroring_moves_a_joint_far():
    def tried(shift):
        def moved(images, boxes):
            poses = pose_model(images, boxes)
            poses[1:2, LEFT_ANKLE, 1] += shift
            return poses

        return [each.name for each in critic(moved, only_doubted=True).regions(figure())]

    assert tried(3) == [] and len(tried(20)) == 4 and tried(20)[0] == "right leg"


def test_a_limb_is_compared_with_the_picture_as_it_now_is():
    judge = critic()
    (region,) = (each for each in judge.regions(figure()) if each.name == "left arm")
    assert judge.judge(region, figure(MENDED), [figure(MENDED)])[0].gain == 0


def test_of_two_equal_gains_the_smaller_change_wins_but_a_fair_one_may():
    judge, before = critic(), figure()
    (region,) = (each for each in judge.regions(before) if each.name == "left arm")
    lavish = figure(MENDED, shapes=[((175, 72, 235, 128), "black")])
    large, small = judge.judge(region, before, [lavish, figure(MENDED)])
    assert 0 < large.gain < small.gain and large.objection is None


def test_a_clear_gain_outweighs_a_little_scatter():
    noise = {4: np.multiply.outer([[1], [-1]] * 2, [15, 0, 0])}
    assert objections_with_noise(noise, figure(MENDED)) == [None]


def test_the_models_are_run_only_for_what_may_win():
    detected, looks = [], []
    judge = PoseCritic(
        lambda images: detected.append(1) or detector(images),
        lambda images, boxes: looks.append(len(images)) or pose_model(images, boxes),
    )
    before = figure()
    objections(before, figure({LEFT_WRIST: 0.5}), figure(MENDED | {LEFT_ELBOW: 0.2}), judge=judge)
    assert (len(detected), looks) == (1, [1, 4, 2, 3, 4, 4])
    for _ in range(2):
        objections(
            before,
            figure(MENDED, ball=None),
            figure({LEFT_WRIST: 0.8}),
            figure({LEFT_WRIST: 0.75}),
            judge=judge,
        )
    assert len(detected) == 3


def test_with_one_view_every_draft_is_tried():
    assert names(PoseCritic(with_joints, only_doubted=True), figure()) == LIMBS


def test_a_person_whom_the_detector_loses_has_no_confidence():
    judge, before, gone = PoseCritic(with_joints), figure(), figure(MENDED)
    judge.scene(gone, known=replace(judge.scene(before), people=()))
    assert judge.judge(judge.regions(before)[0], before, [gone])[0].gain < -0.05


def test_the_largest_person_comes_first_and_anothers_face_is_spared():
    def small_first(images):
        return [detector(images)[0][::-1]]

    picture = figure(shapes=[((230, 120, 270, 170), STRANGER)])
    first, *_ = regions = PoseCritic(small_first, pose_model, faces=True).regions(picture)
    (arm,) = (each for each in regions if each.name == "person 2's left arm")
    assert first.person is arm.person and not arm.drawn(picture.size).getpixel((255, 124))


def test_only_the_last_few_scenes_are_kept():
    judge, first = critic(), figure(rest=1)
    scene = judge.scene(first)
    for level in range(20):
        judge.scene(figure(rest=level / 25))
    assert judge.scene(first) is not scene


def test_noise_in_the_face_does_not_raise_a_limbs_price():
    noise = np.zeros((4, 17, 3))
    noise[:, :5, 2] = [[0.4], [-0.4]] * 2
    assert objections_with_noise({3: noise}, figure({LEFT_WRIST: 0.7})) == [None]


def test_a_candidate_pays_for_its_change_or_for_the_noise_but_not_both():
    noise = {3: np.multiply.outer([[1], [-1]] * 2, [0, 0, 0.3])}
    lavish = figure(MENDED, shapes=[((175, 72, 235, 128), "black")])
    assert objections_with_noise(noise, lavish) == [None]
