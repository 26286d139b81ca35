"""The study's measures must respond to what the repair does, so critics with known habits stand in for it."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import hoifast
from hoifast.loading.bundle import MINI
from tools.mini.render.datasets import coco_instances
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import render
from tools.photos import repair
from tools.photos.__main__ import main
from tools.photos.cases import ERASES, SOUND, cases, clear_limbs, difference, read_photos
from tools.photos.edits import DAMAGES

SCENE = render(3, INTERACTIONS[0], size=384)
JOINTS = np.c_[SCENE.joints[:, :2], np.ones(17)]


@pytest.fixture
def folder(tmp_path):
    Image.fromarray(SCENE.image).save(tmp_path / "a.png")
    (tmp_path / "instances.json").write_text(json.dumps(coco_instances({"a.png": SCENE})))
    return tmp_path


class Prefers:
    """A critic of the whole picture that wants it nearer to `target`."""

    def __init__(self, target):
        self.target = target

    def regions(self, picture):
        return [hoifast.Region("picture", (0, 0, *picture.size))]

    def judge(self, region, before, candidates):
        was, *errors = (difference(np.array(each), self.target).sum() for each in (before, *candidates))
        return [was - each for each in errors]


@pytest.mark.parametrize("kind", [SOUND, *DAMAGES, ERASES])
def test_a_case_counts_only_if_the_critic_takes_the_offer(folder, monkeypatch, kind):
    (photo,) = read_photos(folder)
    for takes in True, False:
        (case,) = cases(photo, JOINTS, clear_limbs(JOINTS), [kind])
        offer = 255 - case.given if case.offer is None else case.offer
        critic = Prefers(offer if takes else case.given)
        monkeypatch.setattr(hoifast, "PoseCritic", lambda *_, critic=critic, **__: critic)
        assert repair.run(case, 0, {}).hit is takes


def test_the_command_prints_a_table_and_draws_the_worst(folder):
    arguments = ["repair", folder, "--pose-model", MINI / "pose.onnx", "--out", folder, "--kind", SOUND]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert "| Sound photos changed | 0/1 = 0.0% [0.0%, 79.3%] | 0/1 " in result.output
    assert len((folder / "trials.jsonl").read_text().splitlines()) == 2 and (folder / "worst.png").exists()
