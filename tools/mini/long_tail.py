"""`python -m tools.mini.long_tail DIR` renders a data set whose categories are as unequal as HICO-DET's."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tools.mini.render.datasets import write_dataset
from tools.mini.render.interactions import INTERACTIONS
from tools.mini.render.scene import render

SCENES = (256, 128, 64, 16, 8, 4)  # of each of INTERACTIONS


def write_long_tail(folder: Path, scenes: Sequence[int] = SCENES, first_seed: int = 0) -> None:
    wanted = [each for each, number in zip(INTERACTIONS, scenes, strict=True) for _ in range(number)]
    write_dataset(folder, (render(seed, interaction) for seed, interaction in enumerate(wanted, first_seed)))


if __name__ == "__main__":
    write_long_tail(Path(sys.argv[1]))
