"""The methods that each protocol compares, and the requests that give their images."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from hoifast.boxes import Box
from hoifast.errors import InputError
from hoifast.request import InpaintRequest, MethodName, Request

Protocol = Literal["sa-hoi", "gecho"]


class Method(NamedTuple):
    """One of SA-HOI's protocol."""

    repair: MethodName
    round: int | None  # the one that it keeps. None: the best-scoring, the draft included
    seeds: int = 1  # it keeps the best-scoring of this many drafts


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
    "resample": Method("resample", None),
    "best-of-3": Method("pibg", 0, seeds=3),
}
INPAINT_BASELINE = "sd-inpaint"  # the one that has no adapter
INPAINT_METHODS = INPAINT_BASELINE, "gecho-fixed", "gecho-token", "gecho-prompt", "gecho-pair"

METHODS_OF: dict[Protocol, tuple[str, ...]] = {"sa-hoi": tuple(METHODS), "gecho": INPAINT_METHODS}
DEFAULT_METHODS: dict[Protocol, tuple[str, ...]] = {
    "sa-hoi": ("plain", "sag", "pibg", "pibg-iir"),
    "gecho": (INPAINT_BASELINE, "gecho-fixed", "gecho-pair"),
}
ALL_METHODS = (*METHODS, *INPAINT_METHODS)
_SEED_STRIDE = 2**20  # far from the other images' seeds. torch's generator reads only a seed's low 32 bits


def checked_methods(names: Iterable[str], protocol: Protocol) -> list[str]:
    distinct, known = list(dict.fromkeys(names)), METHODS_OF[protocol]
    if unknown := [name for name in distinct if name not in known]:
        raise InputError(
            f"the {protocol} protocol has no method {unknown[0]!r}: choose among {', '.join(known)}",
            field="methods",
        )
    return distinct


def seeds_of(method: str, seed: int) -> list[int]:
    """Those that the method's image may have."""
    return [seed + k * _SEED_STRIDE for k in range(METHODS[method].seeds if method in METHODS else 1)]


def requests_for(names: Collection[str], base: Request) -> dict[str, list[Request]]:
    """For each method, the requests that pass through its candidates. Methods share them where they can."""
    requests = {}
    for name in names:
        repair, kept, _ = METHODS[name]
        iterated = Method(repair, None) in map(METHODS.get, names)
        # After an inversion, round 1 is no longer a guided pass from the draft's own noise.
        if kept is None or (iterated and base.resolved().inversion == "replay"):
            request = base.replace(method=repair)
        else:
            request = base.replace(method=repair, rounds=kept, inversion="replay")
        drafts = (request.replace(seed=seed, rounds=0) for seed in seeds_of(name, base.seed)[1:])
        requests[name] = [request, *drafts]
    return requests


def inpaint_request_for(name: str, base: InpaintRequest, person: Box, object: Box) -> InpaintRequest:
    """`base` names the object. The paper states the mask of its first table, and not of its second."""
    if name == INPAINT_BASELINE:
        return base.replace(boxes=[object], object=None, control_scale=None)
    if name == "gecho-fixed":
        return base.replace(boxes=[object], object_box=object)
    if name == "gecho-pair":
        return base.replace(boxes=[person, object], placement="token")
    return base.replace(boxes=[object], placement="prompt" if name == "gecho-prompt" else "token")
