"""How near the cheap guided round stays to the exact one, beside what bf16's rounding does."""

from pathlib import Path

import numpy as np
from PIL import Image

from hoifast import Pipeline, Request, Result
from hoifast.presets import EXACT
from tools.mini.probe import WIDE_MASKS
from tools.mini.study import load_pipeline, plan, table

WORST_TEN = Path("runs/mini/schedule-worst.png")
HARDER = {
    "`--fast`": {"fast": True},
    "4 steps": {"steps": 4},
    "20 steps": {"steps": 20},
    "`dpm++2m`, 30 steps": {"sampler": "dpm++2m", "steps": 30},
    "`ddpm`": {"sampler": "ddpm"},
    "Scales × 2": {"guidance": {"pose_scale": 2, "interaction_scale": 2}},
    "`--preset released`": {"preset": "released"},
}
Pair = list[Result]  # the exact round, then the default one


def evaluations(result: Result) -> int:
    """Of the U-Net, a latent and a prompt each, in the draft and one guided round."""
    request, masks = result.request, result.rounds[-1].masks
    if masks is None:
        return 2 * request.steps
    (guided,) = np.nonzero(request.guidance.step_weights(request.steps))
    terms = masks[guided].any((2, 3))
    return (
        4 * request.steps - 2 * guided[0] + (terms.any(1) if request.guidance.merge_degraded else terms).sum()
    )


def _pairs(pipe: Pipeline, seeds: range, guidance: dict | None = None, **options: object) -> list[Pair]:
    def both(request: Request) -> list[Request]:
        constants = WIDE_MASKS | (guidance or {})
        return [
            request.replace(method="pibg+resample", guidance=constants | schedule, **options)
            for schedule in (EXACT, {})
        ]

    futures = [pipe.submit_variants(both(request)) for request in plan(seeds)[1]]
    return [future.result() for future in futures]


def _pixels(result: Result, round: int = -1) -> np.ndarray:
    return np.asarray(result.rounds[round].image, float)


def _errors(pairs: list[Pair], others: list[Result]) -> np.ndarray:
    """[seeds, 2]: the RMS distance from the exact image of each of `others`, and of the draft."""
    gaps = [
        [_pixels(other) - _pixels(exact), _pixels(exact, 0) - _pixels(exact)]
        for (exact, _), other in zip(pairs, others, strict=True)
    ]
    return np.sqrt(np.mean(np.square(gaps), (2, 3, 4)))


def _row(name: str, pairs: list[Pair], others: list[Result]) -> list[object]:
    """Over the seeds whose exact round changed the draft."""
    errors = _errors(pairs, others)
    error, effect = errors[guided := errors[:, 1] > 0].T
    work = np.array([[evaluations(a), evaluations(b)] for (a, _), b in zip(pairs, others, strict=True)])[
        guided
    ]
    return [
        name,
        f"{guided.sum()} of {len(pairs)}",
        f"{work[:, 1].max()}, {work[:, 0].max()}",
        "{:.0%}, {:.0%}".format(*np.quantile(error / effect, [0.5, 0.9])),
        "{:.1f}, {:.1f}".format(*np.quantile(20 * np.log10(255 / error.clip(1e-2)), [0.5, 0.1])),
    ]


def _draw_worst(pairs: list[Pair]) -> str:
    error, effect = _errors(pairs, [cheap for _, cheap in pairs]).T
    worst = np.argsort(-np.divide(error, effect, np.zeros_like(error), where=effect > 0))[:10]
    columns = [np.vstack([_pixels(pairs[k][0], 0), *map(_pixels, pairs[k])]) for k in worst]
    WORST_TEN.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.hstack(columns).astype(np.uint8)).save(WORST_TEN)
    listed = ", ".join(f"{pairs[k][0].seed} ({error[k]:.1f} of {effect[k]:.1f} levels)" for k in worst)
    return f"{WORST_TEN} has the draft, the exact and the cheap image of the worst seeds: {listed}."


def schedule(model: Path, seeds: range, device: str) -> str:
    """A Markdown table. The masks are wide, or guidance would be too slight to tell its schedules apart."""
    engine = "openvino" if device == "cpu" else "auto"
    full, half = (
        load_pipeline(model, device, engine=engine, dtype=dtype, batch_size=16) for dtype in ("fp32", "bf16")
    )
    pairs, rounded = _pairs(full, seeds), _pairs(half, seeds)
    both = [pair for pair in pairs if evaluations(pair[0]) > 5 * pair[0].request.steps]
    rows = [
        _row("Cheap", pairs, [cheap for _, cheap in pairs]),
        *([_row("Cheap, where both masks act", both, [cheap for _, cheap in both])] if both else []),
        _row("Exact, in bf16", pairs, [exact for exact, _ in rounded]),
        _row("Cheap, in bf16", pairs, [cheap for _, cheap in rounded]),
    ]
    for name, options in HARDER.items():
        some = _pairs(full, seeds[: max(2, len(seeds) // 8)], **options)
        rows.append(_row(name, some, [cheap for _, cheap in some]))
    header = ["Seeds guided", "Most evaluations: own, exact", "Error: median, worst tenth", "PSNR, dB"]
    return f"{table(['Round', *header], rows)}\n\n{_draw_worst(pairs)}"
