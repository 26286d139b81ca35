"""`python -m tools.mini.experiment DIR`: does synthetic data help an HOI detector on a long tail?

This is GeCHO's headline experiment, on cartoons. mini's generator was trained on every category in equal
numbers, so it knows the rare ones far better than the long tail that the detector sees.
"""

import json
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
import torch

from hoifast.data.hico import Labelled, read_hico
from hoifast.synthesis.folder import IMAGES
from hoifast.synthesis.run import synthesize
from hoifast.synthesis.settings import Settings
from tools.mini.hoi_detector import Examples, HoiDetector, fit, predict
from tools.mini.hoi_map import average_precisions
from tools.mini.long_tail import write_long_tail
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.study import mean_interval, table

ANNOTATIONS = "trainval_hico.json"
SCENES = (256, 128, 64, 4, 2, 1)  # of each interaction; with 16, 8 and 4, real data leaves little to gain
RARE_BELOW = 10  # training pairs, as in HICO-DET
TEST_SEED, TRAIN_SEED = 3_000_000, 4_000_000  # of scenes that none of mini's networks was trained on
BASELINE, CONTROL = "real alone", "real, with rare pairs oversampled"
Scores = dict[str, dict[str, float]]  # by arm: the rare and the full mAP, in percent


def oversampled(real: Sequence[Labelled], synthetic: Sequence[Labelled], seed: int) -> list[Labelled]:
    """A real scene of the same category in the place of each synthetic one."""
    rng = random.Random(seed)
    wanted = (image.pairs[0].category for image in synthetic)
    return [rng.choice([x for x in real if any(pair.category == c for pair in x.pairs)]) for c in wanted]


def trial(folder: Path, test_folder: Path, seed: int, count: int, steps: int) -> Scores:
    """A seed has its own real scenes, synthetic set and starting weights. Each arm makes `steps` updates."""
    scenes, made = folder / "real", folder / "synthetic"
    write_long_tail(scenes, SCENES, first_seed=TRAIN_SEED + 1000 * seed)
    settings = Settings(seed=seed, inpainting={"fast": True})
    tally = synthesize(scenes / ANNOTATIONS, scenes / "images", made, count, settings, model="mini")
    click.echo(f"Seed {seed}: accepted {tally.accepted} of {tally.tried} candidates.", err=True)

    real_labels, synthetic_labels = (
        read_hico(scenes / ANNOTATIONS),
        read_hico(made / "annotations" / ANNOTATIONS),
    )
    real, synthetic = (
        Examples.read(real_labels, scenes / "images"),
        Examples.read(synthetic_labels, made / IMAGES),
    )
    copies = Examples.read(oversampled(real_labels, synthetic_labels, seed), scenes / "images")
    arms = {
        BASELINE: [(real, steps)],
        CONTROL: [(real.joined(copies), steps)],
        "real and synthetic together": [(real.joined(synthetic), steps)],
        "pre-trained on synthetic, then real": [(synthetic, steps // 3), (real, steps - steps // 3)],
    }

    test_labels = read_hico(test_folder / ANNOTATIONS)
    test = Examples.read(test_labels, test_folder / "images")
    pairs, scores = Counter(pair.category for image in real_labels for pair in image.pairs), {}
    for arm, stages in arms.items():
        torch.manual_seed(seed)
        detector = HoiDetector()
        for examples, updates in stages:
            fit(detector, examples, updates)
        found = average_precisions(predict(detector, test), [image.pairs for image in test_labels])
        rare = [value for category, value in found.items() if pairs[category] < RARE_BELOW]
        scores[arm] = {"rare": 100 * float(np.mean(rare)), "full": 100 * float(np.mean([*found.values()]))}
    return scores


def report(trials: Sequence[Scores]) -> str:
    """A Markdown table of means with Student's 95% intervals. Differences are paired by seed."""

    def cell(arm: str, split: str, minus: str | None) -> str:
        values = [each[arm][split] - (each[minus][split] if minus else 0) for each in trials]
        return "" if arm == minus else mean_interval(values, 1).replace("+", "+" if minus else "")

    columns = {"": None, ", minus real alone": BASELINE, ", minus oversampled": CONTROL}
    return table(
        ["Training data", *(f"{split} mAP{name}" for name in columns for split in ("Rare", "Full"))],
        [
            [arm, *(cell(arm, s, minus) for minus in columns.values() for s in ("rare", "full"))]
            for arm in trials[0]
        ],
    )


@click.command(context_settings={"show_default": True}, help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(2), default=5)
@click.option("--count", type=click.IntRange(1), default=300, help="Synthetic images for each seed.")
@click.option("--steps", type=click.IntRange(30), default=900, help="Updates of each detector.")
@click.option("--test-scenes", type=click.IntRange(1), default=100, help="Of each interaction.")
def main(folder: Path, seeds: int, count: int, steps: int, test_scenes: int) -> None:
    write_long_tail(folder / "test", [test_scenes] * len(INTERACTIONS), first_seed=TEST_SEED)
    trials = []
    for seed in range(seeds):
        trials.append(trial(folder / f"seed-{seed}", folder / "test", seed, count, steps))
        (folder / "scores.json").write_text(json.dumps(trials, indent=1))
    click.echo(report(trials))
    click.echo("\nmini's generator saw every category in its training, the rare ones as often as the others.")


if __name__ == "__main__":
    main()
