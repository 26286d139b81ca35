"""The benchmark's metrics: their names, their units in the papers' tables, and what each needs."""

from typing import NamedTuple

import numpy as np

# The quantities whose distributions are compared, and the edges of their histograms. The end bins are open.
BINS = {
    **{f"pdd_{part}": np.linspace(-1, 1, 21) for part in ("body", "hand", "animal", "pair")},
    **{f"hodd_{part}": np.linspace(0, 0.25, 26) for part in ("body", "hand")},
}
ROUNDING = 1e-6  # two batches may differ by this on one picture
_SCALES = {"%": 100, "×10⁻²": 100, "": 1}


class Metric(NamedTuple):
    label: str
    family: str
    unit: str
    higher: bool  # is better
    needs: tuple[str, ...]  # models, and "real", "categories", "captions" or "detections"
    digits: int = 2
    quantity: str | None = None  # the key of `BINS` whose distributions it compares

    @property
    def is_mean(self) -> bool:
        """Whether each image has a value of its own."""
        return "real" not in self.needs

    def shown(self, value: float, sign: str = "") -> str:
        return f"{self.scaled(value):{sign}z.{self.digits}f}".replace("-", "−")

    def interval(self, estimate: tuple[float, float | None, float | None], sign: str = "") -> str:
        _, low, high = estimate
        if low is None or high is None or self.shown(low) == self.shown(high):
            return ""
        return f"{self._end(low, sign)}{' to ' if sign or low < 0 else '–'}{self._end(high, sign)}"

    def _end(self, value: float, sign: str) -> str:
        """The end of a difference's interval must show on which side of zero it lies."""
        if not sign or round(self.scaled(value), self.digits):
            return self.shown(value, sign)
        if abs(value) <= ROUNDING:
            return "0"
        first_digit = np.format_float_positional(self.scaled(value), 1, fractional=False, sign=True)
        return first_digit.replace("-", "−")

    def scaled(self, value: float) -> float:
        return value * _SCALES[self.unit]

    @property
    def title(self) -> str:
        return f"{self.label}{f' ({self.unit})' if self.unit else ''} {'↑' if self.higher else '↓'}"


def _distances(name: str, *parts: str) -> dict[str, Metric]:
    extra = {"hand": ("hands",), "animal": ("animal",)}
    return {
        f"{name.lower()}_{part}_{suffix}": Metric(
            f"{name} {part}, {label}",
            "Authenticity",
            "×10⁻²",
            False,
            ("real", "body", *extra.get(part, ())),
            quantity=f"{name.lower()}_{part}",
        )
        for suffix, label in (("kl", "KL"), ("w", "Wasserstein"))
        for part in parts
    }


def _accuracies(name: str, label: str, family: str) -> dict[str, Metric]:
    return {
        f"{name}_top{k}": Metric(f"{label} top-{k}", family, "%", True, ("categories", "clip"))
        for k in (1, 5)
    }


METRICS = {
    "person_found": Metric("Person found", "Plausibility", "%", True, ("body",), 1),
    "object_found": Metric("Object found", "Plausibility", "%", True, ("body",), 1),
    "pcs_body": Metric("PCS body", "Plausibility", "%", True, ("body",)),
    "pcs_hand": Metric("PCS hand", "Plausibility", "%", True, ("body", "hands")),
    **_distances("PDD", "body", "hand", "animal", "pair"),
    **_distances("HODD", "body", "hand"),
    "hoif": Metric("HOIF", "Fidelity", "%", True, ("categories", "detections")),
    "hoif_script": Metric("HOIF, by SA-HOI's script", "Fidelity", "%", True, ("categories", "detections")),
    "hoif_builtin": Metric(
        "HOIF, built in (not ADA-CM's)", "Fidelity", "%", True, ("categories", "body", "scorer")
    ),
    **_accuracies("r", "R-accuracy", "Fidelity"),
    "clip_distance": Metric("CLIP distance", "GeCHO's", "", False, ("captions", "clip"), 4),
    **_accuracies("action", "Action", "GeCHO's"),
    **_accuracies("object", "Object", "GeCHO's"),
    "fid": Metric("FID", "Image quality", "", False, ("real", "inception")),
    "kid": Metric("KID", "Image quality", "×10⁻²", False, ("real", "inception"), 3),
    "fd_dino": Metric("FD-DINOv2", "Image quality", "", False, ("real", "dino"), 1),
}
