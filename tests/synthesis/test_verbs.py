"""The verb score, with mini's real segmenter and scorer on rendered scenes whose actions are known."""

import io
from concurrent.futures import Future

import pytest
import torch
from PIL import Image

from hoifast import InputError
from hoifast.data.categories import find
from hoifast.data.hico import Labelled, Pair
from hoifast.perception.verbs import load_scorer
from hoifast.synthesis.detectors import load_detector
from hoifast.synthesis.draws import Draw, SourcePair
from hoifast.synthesis.models import WorkerSpec
from hoifast.synthesis.settings import Settings
from hoifast.synthesis.worker import Candidate, Worker
from tests.synthesis.stand_ins import Painted, ledger, run
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import box_of, render

RIDE_BICYCLE, _, KICK_BALL, HOLD_BALL, *_ = INTERACTIONS


class Unchanged:
    def submit_inpaint(self, photo, request):
        (future := Future()).set_result(Painted(photo))
        return future


@pytest.fixture(scope="module")
def judge():
    spec, cpu = WorkerSpec.of(model="mini"), torch.device("cpu")
    models = load_detector(str(spec.detector), cpu), load_scorer(str(spec.scorer), cpu)

    def records(interaction, verb, scenes=10, **settings):
        category, candidates = find(verb, interaction.object.name), []
        for seed in range(scenes):
            scene, file = render(7_000_000 + seed, interaction), io.BytesIO()
            Image.fromarray(scene.image).save(file, "PNG")
            pair = Pair(box_of(scene.person_mask), box_of(scene.object_mask), category)
            source = SourcePair(Labelled("scene.png", (pair,)), pair)
            candidates.append(Candidate(Draw(category, *source, source, False, seed, seed), file.getvalue()))
        worker = Worker(Unchanged(), *models, Settings(**settings).resolved(has_adapter=False))
        return [outcome.record for outcome in worker(candidates)]

    return records


def test_nine_in_ten_rightly_labelled_scenes_pass(judge):
    verdicts = [record.verdict for each in INTERACTIONS for record in judge(each, each.verbs[0])]
    assert verdicts.count("accepted") >= 0.9 * len(verdicts)


@pytest.mark.parametrize(
    ("scene", "verb"), [(RIDE_BICYCLE, "carry"), (HOLD_BALL, "kick"), (KICK_BALL, "hold")]
)
def test_scenes_labelled_with_another_verb_are_rejected(judge, scene, verb):
    assert {record.verdict for record in judge(scene, verb)} == {"wrong action"}


def test_a_verb_that_the_scorer_cannot_judge_is_not_let_through(judge):
    assert {record.verdict for record in judge(RIDE_BICYCLE, "wash", 2)} == {"verb unknown to the scorer"}


def test_with_the_filter_off_the_score_is_still_recorded(judge):
    records = judge(RIDE_BICYCLE, "carry", 2, verb_score=0)
    assert all(record.verdict == "accepted" and record.scores["verb"] < 0.2 for record in records)


def test_a_scorer_with_no_threshold_rejects_only_when_asked(source, tmp_path):
    for name, least in ("recorded", None), ("filtered", 0.5):
        run(source, tmp_path / name, 20, verb_score=least)
    recorded, filtered = (
        [r for r in ledger(tmp_path / each) if "verb" in r.get("scores", {})]
        for each in ("recorded", "filtered")
    )
    assert {each["verdict"] for each in recorded} == {"accepted"}
    assert min(each["scores"]["verb"] for each in recorded) < 0.5
    assert all((each["verdict"] == "wrong action") == (each["scores"]["verb"] < 0.5) for each in filtered)
    with pytest.raises(InputError, match="needs a scorer"):
        run(source, tmp_path / "none", 1, verb_score=0.5, models={"scorer": "none"})
