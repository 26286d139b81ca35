from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from hoifast.explain import canvas as drawing
from hoifast.explain.rounds import explain
from hoifast.perception.scene import describe
from hoifast.presets import Guidance
from hoifast.rounds import Round
from tests.support.scenes import LEFT_WRIST, fixed_instances

TINTS = [(200, 10, 10), (10, 200, 10), (10, 10, 200)]
TILE, PITCH = drawing.TILE_WIDTH // 2, (drawing.TILE_WIDTH + drawing.GUTTER) // 2


def make_rounds(count, size=(128, 128), instances=None):
    """Rounds of one flat tint each. The pose mask is in the top left, the other in the bottom right."""
    scene = describe(fixed_instances(*size) if instances is None else instances, size, "", Guidance())
    masks = np.zeros((4, 2, 4, 4), bool)
    masks[:, 0, 0, 0] = masks[3:, 0, 0, 1] = masks[:, 1, 3, 3] = True
    return [
        Round(Image.new("RGB", size[::-1], tint), scene, scene.score, masks if i else None)
        for i, tint in enumerate(TINTS[:count])
    ]


def where(picture, colour):
    """The (x, y) of every pixel of exactly this colour."""
    return np.argwhere((np.array(picture) == colour).all(-1))[:, ::-1]


def test_overlays_lie_where_the_scene_and_the_masks_say():
    rounds = make_rounds(2)
    picture = explain(rounds, 1, "a title")
    left, top = where(picture, TINTS[0]).min(0)

    def at(column, x, y):
        return picture.getpixel(
            (left + column * PITCH + (x + 0.5) * TILE / 128, top + (y + 0.5) * TILE / 128)
        )

    joints = rounds[0].scene.joints
    assert at(1, *joints[LEFT_WRIST, :2]) == drawing.WEAK
    assert at(1, *joints[5, :2]) == drawing.SOUND
    assert at(2, *rounds[0].scene.contacts[1, :2]) == drawing.CONTACT
    assert at(2, 90, 64) == drawing.CONTOUR
    always, once, never = (at(3, x, 16) for x in (16, 48, 80))
    assert always[0] > once[0] > never[0]
    assert at(3, 112, 112) == at(4, 16, 16) == never != at(4, 112, 112)
    assert at(5, 64, 64) == TINTS[1]

    picture = explain([rounds[0], replace(rounds[1], box=(64, 64, 128, 128))], 1, "a title")
    assert (at(3, 16, 16), at(3, 72, 72)) == (never, always)


@pytest.mark.parametrize("best", range(3))
def test_each_round_is_shown_and_the_returned_one_framed(best):
    picture = explain(make_rounds(3), best, "")
    assert [round(len(where(picture, tint)) / TILE**2) for tint in TINTS] == [1, 2, 1]
    frame = where(picture, drawing.RETURNED)
    assert np.ptp(frame[:, 0]) < TILE
    assert picture.getpixel(tuple(frame.mean(0))) == TINTS[best]


def test_a_draft_alone_shows_its_notes():
    (draft,) = make_rounds(1, instances=[])
    silent = replace(draft, scene=replace(draft.scene, notes=()))
    with_notes, without = explain([draft], 0, ""), explain([silent], 0, "")
    assert with_notes.width == without.width > 3 * TILE
    assert with_notes.height > without.height
    assert explain([Round(draft.image)], 0, "").width < 2 * TILE


@pytest.mark.parametrize(
    "title", ["word " * 2000, "W" * 10_000, "一个人骑马 🐎", "a\nb\0\u202e", "é" * 500], ids=range(5)
)
def test_no_title_disturbs_the_layout(title):
    rounds = make_rounds(1)
    plain, picture = explain(rounds, 0, "a title"), explain(rounds, 0, title)
    assert picture.width == plain.width
    assert 0 <= picture.height - plain.height <= drawing.TITLE_SIZE


@pytest.mark.parametrize("size", [(768, 512), (64, 2048), (2048, 64)])
def test_images_keep_their_aspect(size):
    width, height = np.ptp(where(explain(make_rounds(2, size), 1, ""), TINTS[0]), axis=0) + 1
    assert width / height == pytest.approx(size[1] / size[0], rel=0.12)


def test_a_flagged_round_and_joints_far_outside_are_drawn():
    person, horse = fixed_instances(128, 128)
    person.joints[:3] = [[1e12, -1e12, 2.0], [-5, 300, 0.5], [0, 0, -1]]
    picture = explain([*make_rounds(1, instances=[person, horse]), Round(None)], 0, "")
    assert len(where(picture, drawing.OUTLINE)) > 0.9 * TILE**2
