"""A pipeline whose painter lays a colour of each seed's own, so that many pictures take no time."""

from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

import hoifast
from hoifast import Region, Request, Result, Round
from hoifast.cli import main
from hoifast.imaging.origin import Origin


def tint(picture, mask, _box, seeds, _strengths):
    colours = (tuple(np.random.default_rng(seed).integers(0, 256, 3).tolist()) for seed in seeds)
    opacity = mask.point(lambda level: level * 0.7)
    return [Image.composite(Image.new("RGB", picture.size, colour), picture, opacity) for colour in colours]


class TwoLimbs:
    """They overlap. The leg's second candidate wins, and none of the arm's."""

    def regions(self, picture):
        scale = np.tile(picture.size, 2)
        boxes = {"left arm": (0.1, 0.1, 0.5, 0.6), "right leg": (0.3, 0.4, 0.8, 0.9)}
        return [Region(name, tuple((scale * box).tolist())) for name, box in boxes.items()]

    def judge(self, region, _before, candidates):
        return [1 if (region.name, index) == ("right leg", 1) else -1 for index in range(len(candidates))]


class StandIn:
    batch_size = 2

    def __init__(self, painter=tint, critic=None, size=64):
        self.painter, self.critic, self.size = painter, critic or TwoLimbs(), size
        self.loads = []

    def load(self, **options):
        """In place of `load_pipeline`."""
        self.loads.append(options)
        return nullcontext(self)

    def enable_tuning(self):
        pass

    def refine(self, image, prompt=None, *, progress=None, mask=None, regions=None, **fields):
        request = Request.of(prompt or "", fields).for_refining().resolved()
        options = {name: getattr(request, name) for name in ("candidates", "strength", "seed")}
        repair = hoifast.repair(
            image, self.painter, self.critic, mask=mask, regions=regions, size=self.size, **options
        )
        start = Round(repair.source, scene=_EmptyScene)
        rounds = start, Round(repair.picture, attempts=repair.attempts, start=start)
        origin = Origin(task="refine", model="mini", loras=(), engine="torch", dtype="fp32")
        best = int(repair.outcome == "repaired")
        return Result(request, rounds, origin, None, {"total": 0}, (), best_round=best, repair=repair)

    def submit_refine(self, *arguments, **options):
        (future := Future()).set_result(self.refine(*arguments, **options))
        return future


class _EmptyScene:
    joints = part_joints = contacts = np.zeros((0, 3))
    people = objects = ()


def refine(*arguments, code=0):
    result = CliRunner().invoke(main, ["refine", *arguments, "--model", "mini"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def noise(path, seed=0, size=(48, 40), mode="RGB", **options):
    """Saves a picture in which no two pixels are alike."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], len(mode)), np.uint8)
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
