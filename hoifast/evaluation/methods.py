"""The methods that the benchmark compares, and the fewest requests that give all their images."""

from collections.abc import Collection
from typing import NamedTuple

from hoifast.request import MethodName, Request


class Method(NamedTuple):
    guidance: MethodName
    round: int | None  # the one that it keeps. None: the best-scoring, the draft included


# Without IIR the guided image counts even if it scores less than its draft, as in the paper's ablation.
METHODS = {
    "plain": Method("pibg", 0),
    "sag": Method("sag", 0),
    "blur": Method("blur", 1),
    "pose": Method("pose", 1),
    "pose-iir": Method("pose", None),
    "boundary": Method("boundary", 1),
    "boundary-iir": Method("boundary", None),
    "pibg": Method("pibg", 1),
    "pibg-iir": Method("pibg", None),
}
DEFAULT_METHODS = ("plain", "sag", "pibg", "pibg-iir")


def requests_for(names: Collection[str], base: Request) -> dict[str, Request]:
    """A request that passes through each method's image. Methods share one wherever they can."""
    requests = {}
    for name in names:
        guidance, kept = METHODS[name]
        iterated = Method(guidance, None) in map(METHODS.get, names)
        # After an inversion, round 1 is no longer a guided pass from the draft's own noise.
        if kept is None or (iterated and base.inversion == "replay"):
            requests[name] = base.replace(method=guidance)
        else:
            requests[name] = base.replace(method=guidance, rounds=kept, inversion="replay")
    return requests
