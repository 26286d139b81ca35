"""The methods that each protocol compares, and the requests that give their images."""

from __future__ import annotations

import hashlib
import re
import runpy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hoifast.boxes import Box
from hoifast.errors import InputError
from hoifast.request import InpaintRequest, MethodName, Request

if TYPE_CHECKING:
    from hoifast.methods.repair_state import Score
    from hoifast.repairing.interfaces import Critic
    from hoifast.sampling.terms import Guide

Protocol = Literal["sa-hoi", "gecho"]


@dataclass(frozen=True, eq=False)
class Method:
    """A method that `hoifast sample` compares under SA-HOI's protocol: hoifast's, or your own."""

    name: str  # of its folder
    repair: MethodName = "pibg"
    round: int | None = None  # whose image is kept, 0 being the draft. None: the best-scoring round's
    guidance: Mapping[str, Any] = field(default_factory=dict)  # constants that replace the run's
    guide: Guide | None = None  # these three are as in a pipeline's calls
    critic: Critic | None = None
    score: Score | None = None
    version: str = field(default="", kw_only=True)  # of its code. In a file of methods, the file's digest

    @property
    def fingerprint(self) -> str:
        """A folder of samples stores it, so that it never mixes the images of two versions of a method."""
        settings = self.repair, self.round, sorted(self.guidance.items()), self.version
        return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]


# Without IIR the guided image counts even if it scores less than its draft, as in the paper's ablation.
METHODS = {
    method.name: method
    for method in (
        Method("plain", "pibg", 0),
        Method("sag", "sag", 0),
        Method("blur", "blur", 1),
        Method("pose", "pose", 1),
        Method("pose-iir", "pose"),
        Method("boundary", "boundary", 1),
        Method("boundary-iir", "boundary"),
        Method("pibg", "pibg", 1),
        Method("pibg-iir", "pibg"),
        Method("resample", "resample", version="2"),
        Method("best-of-3", "pibg", 0),
    )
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
        cause = f"the {protocol} protocol has no method {unknown[0]!r}"
        raise InputError(f"{cause}: choose among {', '.join(known)}", field="methods")
    return distinct


def sa_hoi_methods(given: Iterable[str | Method]) -> dict[str, Method]:
    """Each is a method, the name of one of hoifast's, or a Python file that defines some."""
    methods: dict[str, Method] = {}
    for each in dict.fromkeys(given):
        if isinstance(each, str) and not each.endswith(".py"):
            methods[each] = METHODS[checked_methods([each], "sa-hoi")[0]]
            continue
        for method in [each] if isinstance(each, Method) else _defined_in(each):
            taken = method.name in (*ALL_METHODS, *methods, "real", "ada-cm")
            if taken or not re.fullmatch(r"[a-z0-9][a-z0-9_+-]{0,63}", method.name):
                cause = "is taken" if taken else "is not up to 64 small letters, digits and hyphens"
                raise InputError(f"the name {method.name!r:.80} {cause}: choose another", field="methods")
            methods[method.name] = method
    return methods


def _defined_in(file: str) -> list[Method]:
    defined = runpy.run_path(file).values() if Path(file).is_file() else ()
    if not (methods := [each for each in defined if isinstance(each, Method)]):
        raise InputError(f"{file} is not a file that assigns a hoifast.Method to a variable", field="methods")
    digest = hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return [replace(each, version=digest) for each in methods]


def seeds_of(method: str, seed: int) -> list[int]:
    """The seeds of a method's drafts: one, or for best-of-3 three, of which the best-scoring is kept."""
    return [seed + k * _SEED_STRIDE for k in range(3 if method == "best-of-3" else 1)]


def requests_for(methods: Collection[Method], base: Request) -> dict[Method, list[Request]]:
    """The requests to run for each method. A single pass reuses round 1 of its iterated form if it can."""
    requests, iterated = {}, {each.repair for each in methods if each.round is None and each.name in METHODS}
    replays = base.resolved().inversion == "replay"
    for method in methods:
        changes: dict[str, Any] = {"guidance": {**dict(base.guidance), **method.guidance}}
        # After an inversion, round 1 is no longer a guided pass from the draft's own noise.
        shared = method.name in METHODS and method.repair in iterated and replays
        if method.round is not None and not shared:
            changes |= {"rounds": method.round, "inversion": "replay"}
        request = base.replace(method=method.repair, **changes)
        drafts = (request.replace(seed=seed, rounds=0) for seed in seeds_of(method.name, base.seed)[1:])
        requests[method] = [request, *drafts]
    return requests


def inpaint_request_for(name: str, base: InpaintRequest, person: Box, object: Box) -> InpaintRequest:
    """`base` names the object. The paper gives no mask for its second table, so gecho-pair takes both."""
    if name == INPAINT_BASELINE:
        return base.replace(boxes=[object], object=None, control_scale=None)
    if name == "gecho-fixed":
        return base.replace(boxes=[object], object_box=object)
    if name == "gecho-pair":
        return base.replace(boxes=[person, object], placement="token")
    return base.replace(boxes=[object], placement="prompt" if name == "gecho-prompt" else "token")
