import numpy as np
import torch

from hoifast.data.hico import read_hico
from tools.mini.experiment import ANNOTATIONS, BASELINE, CONTROL, oversampled, report
from tools.mini.hoi_detector import Examples, HoiDetector, fit, predict
from tools.mini.hoi_map import average_precisions
from tools.mini.long_tail import write_long_tail


def test_the_detector_learns_and_oversampling_repeats_the_synthetic_sets_categories(tmp_path):
    write_long_tail(tmp_path, [2] * 6)
    labels = read_hico(tmp_path / ANNOTATIONS)
    examples = Examples.read(labels, tmp_path / "images")
    torch.manual_seed(0)
    fit(detector := HoiDetector(), examples, 80)
    found = average_precisions(predict(detector, examples), [image.pairs for image in labels])
    assert np.mean([*found.values()]) > 0.5
    assert {image.name for image in oversampled(labels, labels[-1:] * 20, 0)} == {x.name for x in labels[-2:]}


def test_the_report_pairs_its_differences_by_seed():
    trials = [{BASELINE: {"rare": x, "full": x}, CONTROL: {"rare": x + 2, "full": x}} for x in (10, 50, 90)]
    cells = report(trials).splitlines()[-1].split(" | ")
    assert (cells[1], cells[3]) == ("52.0 [-47.4, 151.4]", "+2.0 [+2.0, +2.0]")
