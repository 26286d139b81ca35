"""Why does guidance do what the study finds? The standard preset, made stronger and wider."""

from pathlib import Path

import numpy as np

from hoifast.result import Result
from tools.mini.study import load_pipeline, mean_interval, plan, table

# As many latent pixels across as the masks of a 512 px image.
WIDE_MASKS = {"pose_variance": 16 * 2000, "interaction_variance": 16 * 1000}
VARIANTS = {
    "standard": {},
    "scales × 4": {"guidance": {"pose_scale": 4, "interaction_scale": 4}},
    "masks 4 times as wide": {"guidance": WIDE_MASKS},
    "blur everywhere": {"method": "blur"},
}


def _row(name: str, results: list[Result]) -> list[object]:
    covered, moved, gains = [], [], []
    for result in results:
        draft, guided = result.rounds[0], result.rounds[-1]
        covered.append(0 if guided.masks is None else guided.masks.any(axis=1).mean())
        moved.append(np.abs(np.asarray(guided.image, float) - np.asarray(draft.image)).mean())
        gains.append(guided.score - draft.score)
    rose = f"{sum(gain > 0 for gain in gains)}/{len(gains)}"
    return [name, f"{np.mean(covered):.1%}", f"{np.mean(moved):.2f}", mean_interval(gains, 4), rose]


def probe(model: Path, seeds: range, device: str) -> str:
    """A Markdown table, one row a variant."""
    pipe, (_, requests) = load_pipeline(model, device), plan(seeds)
    rows = [
        _row(name, pipe.generate_many([request.replace(**changes) for request in requests]))
        for name, changes in VARIANTS.items()
    ]
    return table(
        ["Variant", "Latent pixels masked", "Pixel change, of 255", "Change in confidence", "Rose in"], rows
    )
