"""Does a zero-shot scorer tell right verbs from wrong ones, on Stanford 40's actions?"""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from hoifast.boxes import area, overlap
from hoifast.perception.verbs import Query, VerbScorer
from tools.mini.study import share_interval, table
from tools.photos.stanford40 import BoxFinder, shuffled

RECALL = 0.95  # the threshold passes this share of the true verbs, in the photos that choose it


class Action(NamedTuple):
    """In HICO-DET's words. The action is Stanford 40's label; what follows from it is model-labelled."""

    object: str
    verb: str
    implied: tuple[str, ...]  # true too
    wrong: tuple[str, ...]


ACTIONS = {
    "brushing_teeth": Action("toothbrush", "brush_with", ("hold",), ("wash",)),
    "drinking": Action("cup", "drink_with", ("hold",), ("pour", "fill", "wash")),
    "feeding_a_horse": Action("horse", "feed", (), ("ride", "jump", "race", "wash")),
    "fixing_a_bike": Action("bicycle", "repair", ("inspect",), ("ride", "jump", "walk", "carry")),
    "holding_an_umbrella": Action("umbrella", "hold", ("carry",), ("repair", "lose")),
    "phoning": Action("cell phone", "talk_on", ("hold",), ("text_on", "repair", "read")),
    "pouring_liquid": Action("bottle", "pour", ("hold",), ("drink_with", "lick", "open")),
    "reading": Action("book", "read", (), ("carry",)),
    "riding_a_bike": Action("bicycle", "ride", ("straddle", "hold"), ("repair", "wash", "carry", "push")),
    "riding_a_horse": Action("horse", "ride", ("straddle",), ("feed", "wash", "kiss", "groom")),
    "rowing_a_boat": Action("boat", "row", ("sit_on", "ride"), ("repair", "wash", "tie", "jump")),
    "texting_message": Action("cell phone", "text_on", ("hold",), ("talk_on", "repair")),
    "throwing_frisby": Action("frisbee", "throw", (), ("block", "catch")),
    "walking_the_dog": Action("dog", "walk", (), ("wash", "feed", "carry", "kiss")),
}


def queries(root: Path, split: str, action: str, find: BoxFinder) -> Iterator[Query]:
    """The data set's own person, with the nearest object that DETR finds. Photos with none are left out."""
    name = ACTIONS[action].object
    for file in (each for each in shuffled(root, split, seed=0) if each.startswith(action)):
        image = Image.open(root / "JPEGImages" / file).convert("RGB")
        corners = ElementTree.parse((root / "XMLAnnotations" / file).with_suffix(".xml")).find(
            "object/bndbox"
        )
        person = tuple(float(corners.findtext(each)) for each in ("xmin", "ymin", "xmax", "ymax"))
        if boxes := [box for label, box in find(image) if label == name]:
            yield Query(image, person, max(boxes, key=lambda box: (overlap(box, person), area(box))), name)


def _scores(scorer: VerbScorer, photos: dict[str, Sequence[Query]]) -> dict[str, list[np.ndarray]]:
    """For each action, the scores of its own verb, of the implied verbs and of the wrong ones."""
    found = {}
    for name, own in photos.items():
        action, scores = ACTIONS[name], scorer(own)
        groups = [action.verb], action.implied, action.wrong
        found[name] = [np.array([each[verb] for each in scores for verb in verbs]) for verbs in groups]
    return found


def report(scorer: VerbScorer, train: dict[str, Sequence[Query]], test: dict[str, Sequence[Query]]) -> str:
    """A Markdown table of the shares that pass in `test`, at the threshold that `train` gives."""
    true = np.concatenate([each for own in _scores(scorer, train).values() for each in own[:2]])
    threshold, scores = float(f"{np.quantile(true, 1 - RECALL):.1g}"), _scores(scorer, test)
    scores["all"] = [np.concatenate(column) for column in zip(*scores.values(), strict=True)]
    rows = [
        [name, *(share_interval((each >= threshold).tolist()) for each in own)]
        for name, own in scores.items()
    ]
    return table([f"Passed at {threshold:g}", "The action's verb", "An implied verb", "A wrong verb"], rows)


def study(scorer: VerbScorer, root: Path, count: int) -> str:
    """With `count` photos of each action from each split."""
    find = BoxFinder()
    train, test = (
        {action: list(islice(queries(root, split, action, find), count)) for action in ACTIONS}
        for split in ("train", "test")
    )
    return report(scorer, train, test)
