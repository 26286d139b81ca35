import importlib
import os
import random
import sys
from collections import Counter, defaultdict
from types import ModuleType

import numpy as np
import pytest

from hoifast.data.categories import CATEGORIES, find
from hoifast.data.hico import Pair, read_hico
from tests.support.checkpoints import SHARED, needs_shared
from tools.mini.hoi_map import average_precisions

RIDE, FEED = find("ride", "horse"), find("feed", "horse")
CLONE = os.environ.get("GEN_VLKT")


def test_duplicates_loose_boxes_and_wrong_verbs_are_false_positives():
    true = Pair((0, 0, 10, 10), (10, 0, 20, 10), RIDE)
    loose, misnamed = Pair(true.person, (14, 0, 24, 10), RIDE), Pair(true.person, true.object, FEED)
    predictions = [[(true, 0.8), (true, 0.9)], [(loose, 0.7), (misnamed, 1)], [(true, 0.6)]]
    # Hit, miss, miss, hit, of three: precision 1 up to a recall of 1/3, and 1/2 up to 2/3.
    assert average_precisions(predictions, [[true]] * 3) == {RIDE: pytest.approx((4 * 1 + 3 * 0.5) / 11)}


def noisy_predictions(pairs, rng):
    def moved(box):
        x1, y1, x2, y2 = box
        x, y = rng.gauss(0, 0.13) * (x2 - x1), rng.gauss(0, 0.13) * (y2 - y1)
        return x1 + x, y1 + y, x2 + x, y2 + y

    named = [(p, p.category if rng.random() < 0.7 else rng.choice(CATEGORIES)) for p in pairs[:50] * 2]
    return [(Pair(moved(p.person), moved(p.object), category), rng.random()) for p, category in named]


def in_their_layout(pairs, boxes_key, links_key, scores):
    """Their boxes include the last pixel."""
    boxes = [{"bbox": [x1, y1, x2 - 1, y2 - 1]} for p in pairs for x1, y1, x2, y2 in (p.person, p.object)]
    links = [
        {"subject_id": 2 * k, "object_id": 2 * k + 1, "category_id": pair.category.id - 1, "score": score}
        for k, (pair, score) in enumerate(zip(pairs, scores, strict=True))
    ]
    return {boxes_key: boxes, links_key: links}


@needs_shared
@pytest.mark.skipif(not CLONE, reason="set GEN_VLKT to a clone of github.com/YueLiao/gen-vlkt")
def test_it_equals_gen_vlkts_evaluator_on_hico_dets_test_set(monkeypatch):
    package = ModuleType("gen_vlkt")  # its own __init__ imports the whole training code
    package.__path__ = [f"{CLONE}/datasets"]
    monkeypatch.setitem(sys.modules, "gen_vlkt", package)
    monkeypatch.syspath_prepend(CLONE)
    kind = importlib.import_module("gen_vlkt.hico_eval_triplet").HICOEvaluator

    rng, truths = random.Random(0), [x.pairs for x in read_hico(SHARED / "hicodet/instances_test2015.json")]
    predictions = [noisy_predictions(pairs, rng) for pairs in truths]
    totals = Counter(pair.category.id - 1 for pairs in truths for pair in pairs)
    evaluator = kind.__new__(kind)  # its constructor takes their network's raw outputs
    vars(evaluator).update(
        overlap_iou=0.5,
        zero_shot_type="default",
        **{name: defaultdict(list) for name in ("tp", "fp", "score")},
        sum_gts=totals,
        gt_triplets=list(totals),
        hico_triplet_labels=[(each.verb, each.object) for each in CATEGORIES],
        rare_triplets=[(0, each.object, each.verb) for each in CATEGORIES if each.train_pairs < 10],
        non_rare_triplets=[(0, each.object, each.verb) for each in CATEGORIES if each.train_pairs >= 10],
        gts=[in_their_layout(pairs, "annotations", "hoi_annotation", [1] * len(pairs)) for pairs in truths],
        preds=[
            in_their_layout([p for p, _ in each], "predictions", "hoi_prediction", [s for _, s in each])
            for each in predictions
        ],
    )
    theirs, ours = evaluator.evaluate(), average_precisions(predictions, truths)
    rare = [value for category, value in ours.items() if category.train_pairs < 10]
    assert len(ours) == 600 and 0.2 < theirs["mAP"] < 0.8
    assert (np.mean([*ours.values()]), np.mean(rare)) == pytest.approx(
        (theirs["mAP"], theirs["mAP rare"]), abs=1e-9
    )
