"""What each candidate for `--fast` saves, and what it costs against the exact image."""

from pathlib import Path

import numpy as np

from tools.mini.probe import WIDE_MASKS
from tools.mini.rounds import psnr
from tools.mini.schedule import evaluations
from tools.mini.study import Reading, load_pipeline, mean_interval, plan, table

CANDIDATES = {
    "exact": {},
    "merged degraded latents": {"guidance": {"merge_degraded": True}},
    "guidance in the first half": {"guidance": {"guided_share": 0.5}},
    "guidance in the first quarter": {"guidance": {"guided_share": 0.25}},
    **{
        f"{sampler}, {steps} steps": {"sampler": sampler, "steps": steps}
        for sampler, counts in (("ddim", [12]), ("dpm++2m", [20, 16, 12, 8]), ("dpm++2m-karras", [16, 12, 8]))
        for steps in counts
    },
    "dpm++2m-karras, 12 steps, merged": {"fast": True, "guidance": {"skipped_share": 0}},
}


def shortcuts(model: Path, seeds: range, device: str) -> str:
    """A Markdown table. The masks are wide, or guidance would be too slight to tell its shortcuts apart."""
    pipe, (asked, requests) = load_pipeline(model, device), plan(seeds)
    variants = [
        changes | {"guidance": WIDE_MASKS | changes.get("guidance", {})} for changes in CANDIDATES.values()
    ]
    futures = [pipe.submit_variants([request.replace(**each) for each in variants]) for request in requests]
    by_candidate = dict(
        zip(CANDIDATES, zip(*(future.result() for future in futures), strict=True), strict=True)
    )
    exact = [result.rounds[-1] for result in by_candidate["exact"]]

    def row(name: str, rounds: list, work: float) -> list[object]:
        pairs = list(zip(rounds, exact, strict=True))
        decibels = np.quantile([min(psnr(own.image, other.image), 99) for own, other in pairs], [0.5, 0.1])
        return [
            name,
            f"{work:.0f}",
            "" if name == "exact" else "{:.1f}, {:.1f}".format(*decibels),
            "" if name == "exact" else mean_interval([own.score - other.score for own, other in pairs], 3),
            sum(Reading.of(entry.scene, what).beside for entry, what in zip(rounds, asked, strict=True)),
        ]

    rows = [
        row(name, [result.rounds[-1] for result in results], np.mean([evaluations(each) for each in results]))
        for name, results in by_candidate.items()
    ]
    rows.insert(1, row("no guidance: the draft", [each.rounds[0] for each in by_candidate["exact"]], 100))
    header = ["Evaluations", "PSNR, dB: median, worst tenth", "Change in pose confidence"]
    return table(["Candidate", *header, f"Prompt matched, of {len(seeds)}"], rows)
