"""The metrics on CLIP's embeddings: R-accuracy, and GeCHO's caption distance and zero-shot accuracies."""

from collections.abc import Iterable, Mapping

import numpy as np

from hoifast.evaluation.distances import Array
from hoifast.evaluation.interactions import HICO, Interaction


def rivals(category: Interaction, group: Iterable[Interaction]) -> dict[str, set[str]]:
    """For each accuracy, the prompts that compete with the category's own."""
    others = {each.name: each for each in group if each.name != category.name}
    known = [
        each for each in ({each.name: each for each in HICO} | others).values() if each.name != category.name
    ]
    return {
        "r": {each.prompt for each in others.values()},
        "action": {each.prompt for each in known if each.object == category.object},
        "object": {each.prompt for each in known if each.verb == category.verb},
    }


def accuracies(whole: Array, masked: Array, own: Array, competing: Mapping[str, Array]) -> dict[str, float]:
    """For one image, from unit vectors: the image's, its prompt's, and [m, d] of each kind of `rivals`."""
    hits: dict[str, float] = {}
    for name, texts in competing.items():
        similarities = (np.vstack([own, texts]) * (whole if name == "r" else masked)).sum(1)
        ahead = np.count_nonzero(similarities[1:] >= similarities[0])  # a tie is no hit
        hits |= {f"{name}_top{k}": float(ahead < k) for k in (1, 5)}
    return hits
