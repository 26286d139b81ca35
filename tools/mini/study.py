"""Does `mini` draw what it is asked for, and does guidance improve its pictures? A paired study."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import stats

from hoifast import Pipeline
from hoifast.perception.perceiver import Perceiver
from hoifast.perception.scene import Scene
from hoifast.presets import PRESETS
from hoifast.request import Request
from tools.mini.render.interactions import INTERACTIONS, Interaction
from tools.mini.render.scene import render

BESIDE = 8.0  # pixels from a joint to the object's contour, at most
# Where both masks are empty, `released` is plain guidance at 7.5 − (3 + 1)/2.
CONTROL_SCALE = 5.5


@dataclass(frozen=True)
class Reading:
    """What is measured in one image."""

    confidence: float  # the mean over the joints; 0 with no person
    distance: float  # the mean over the contacts with the prompted object; NaN with none
    beside: bool
    weak: bool  # some joint is in the band that pose guidance acts on

    @classmethod
    def of(cls, scene: Scene, interaction: Interaction) -> "Reading":
        prompted = [thing.label for thing in scene.objects] == [interaction.object.name]
        distances = scene.contacts[:, 2] if prompted and len(scene.contacts) else np.array([np.nan])
        return cls(scene.score, distances.mean(), bool(distances.min() <= BESIDE), len(scene.pose_points) > 0)


def load_perceiver(model: Path, device: str) -> Perceiver:
    return Perceiver(device, model / "segmenter.onnx", model / "pose.onnx")


def look(perceiver: Perceiver, image: ArrayLike, interaction: Interaction) -> Scene:
    """Every image is read with the standard constants, whichever preset made it."""
    pixels = torch.tensor(np.asarray(image), device=perceiver.device).permute(2, 0, 1)[None]
    return perceiver.detect_scenes(pixels, interaction.captions[:1], [PRESETS["standard"]])[0]


def mean_interval(values: ArrayLike, digits: int) -> str:
    """The mean of the values that are not NaN, and Student's 95% interval."""
    values = np.asarray(values, dtype=float)
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return "too few"
    mean, margin = values.mean(), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{mean:+.{digits}f} [{mean - margin:+.{digits}f}, {mean + margin:+.{digits}f}]"


def share_interval(hits: Sequence[bool]) -> str:
    """The share of hits, and Wilson's 95% interval."""
    if not hits:
        return "none"
    low, high = stats.binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    return f"{sum(hits)}/{len(hits)} = {np.mean(hits):.1%} [{low:.1%}, {high:.1%}]"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def load_pipeline(model: Path, device: str, **options: object) -> Pipeline:
    detector, pose_model = model / "segmenter.onnx", model / "pose.onnx"
    return Pipeline.load(
        model / "generate",
        device=device,
        detector=detector,
        pose_model=pose_model,
        safety_checker=False,
        **options,
    )


def plan(seeds: range) -> tuple[list[Interaction], list[Request]]:
    """The seeds take the interactions in turn, in both wordings, for one round at the default settings."""
    asked = [INTERACTIONS[seed % len(INTERACTIONS)] for seed in seeds]
    return asked, [
        Request(interaction.captions[seed // len(INTERACTIONS) % 2], seed=seed, rounds=1, method="pibg")
        for seed, interaction in zip(seeds, asked, strict=True)
    ]


def measure(model: Path, seeds: range, device: str) -> dict[str, list[Reading]]:
    """One reading a seed for each arm."""
    pipe, (asked, requests) = load_pipeline(model, device), plan(seeds)
    standard, released, control = (
        pipe.generate_many([request.replace(**changes) for request in requests])
        for changes in ({}, {"preset": "released"}, {"guidance_scale": CONTROL_SCALE, "rounds": 0})
    )
    # The last round, not the best one. It is the draft itself only where there was nothing to guide.
    images = {
        "renderer": [render(seed, interaction).image for seed, interaction in zip(seeds, asked, strict=True)],
        "draft": [result.rounds[0].image for result in standard],
        "standard": [result.rounds[-1].image for result in standard],
        "released": [result.rounds[-1].image for result in released],
        "control": [result.image for result in control],
    }
    perceiver = load_perceiver(model, device)
    return {
        arm: [Reading.of(look(perceiver, image, what), what) for image, what in zip(made, asked, strict=True)]
        for arm, made in images.items()
    }


def _level(arm: str, readings: list[Reading]) -> list[object]:
    distances = [each.distance for each in readings if not np.isnan(each.distance)]
    return [
        arm,
        share_interval([each.beside for each in readings]),
        f"{np.mean([each.confidence for each in readings]):.3f}",
        f"{np.mean(distances):.2f}" if distances else "none",
        sum(each.weak for each in readings),
    ]


def _change(name: str, pairs: list[tuple[Reading, Reading]]) -> list[object]:
    gains = [after.confidence - before.confidence for after, before in pairs]
    moves = [after.distance - before.distance for after, before in pairs]
    counts = f"{len(pairs)}, {np.isfinite(moves).sum()}"
    return [
        name,
        mean_interval(gains, 4),
        f"{sum(gain > 0 for gain in gains)}",
        mean_interval(moves, 3),
        counts,
    ]


def report(readings: dict[str, list[Reading]]) -> str:
    """Markdown tables: each arm's level, then the paired changes over all seeds and over the weak drafts."""
    header = ["Arm", "Object beside a person", "Pose confidence", "Contact distance, px", "With a weak joint"]
    tables = [table(header, [_level(arm, each) for arm, each in readings.items()])]
    comparisons = (
        ("standard", "draft"),
        ("released", "draft"),
        ("control", "draft"),
        ("released", "control"),
    )
    drafts = readings["draft"]
    weak = [k for k, draft in enumerate(drafts) if draft.weak]
    for title, chosen in ("All seeds", range(len(drafts))), ("Drafts with a weak joint", weak):
        rows = [
            _change(f"{after} − {before}", [(readings[after][k], readings[before][k]) for k in chosen])
            for after, before in comparisons
        ]
        header = [title, "Change in confidence", "Rose in", "Change in distance, px", "Pairs for each"]
        tables.append(table(header, rows))
    return "\n\n".join(tables)
