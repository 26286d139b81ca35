"""How well does each inversion reproduce a picture, and what do the rounds gain?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from hoifast import Pipeline, Request, Result
from hoifast.methods.inversion import invert
from hoifast.methods.job import Job
from hoifast.request import InversionName
from hoifast.sampling.model import Model
from hoifast.sampling.state import SamplingPlan, SamplingState
from tools.mini.render.defects import spoil
from tools.mini.render.scene import render
from tools.mini.study import mean_interval, plan, table

BATCH = 16
DAMAGED = 0.6  # a joint's soundness


def psnr(first: Image.Image, second: Image.Image) -> float:
    """In dB; infinite for equal pictures."""
    error = np.mean((np.asarray(first, float) - np.asarray(second)) ** 2)
    return 10 * np.log10(255**2 / error) if error else np.inf


def _reproduce(model: Model, photo: Image.Image, request: Request) -> Job[dict[str, float]]:
    """Each way's PSNR, with no PIBG and before any compositing."""

    def sample(run: SamplingPlan) -> Job[Image.Image]:
        yield (walk := SamplingState(run))
        return model.decode(walk.latent)

    request, latent = model.completed(request), model.encode(photo)
    round_trip = model.decode(latent)
    direct = yield from invert(model, request.replace(inversion="direct"), latent)
    null_text = yield from invert(model, request.replace(inversion="null-text"), latent)
    runs = {"direct": direct, "null-text": null_text, "plain DDIM": replace(direct, step_noise=None)}
    scores = {}
    for name, run in runs.items():
        scores[name] = psnr((yield from sample(run)), round_trip)
    return scores


def reproductions(pipe: Pipeline, seeds: range) -> dict[str, list[float]]:
    """The inversions, of rendered scenes, against the VAE's round trip. Replay, against its draft."""
    asked, requests = plan(seeds)
    photos = [Image.fromarray(render(seed, what).image) for seed, what in zip(seeds, asked, strict=True)]
    jobs = (
        _reproduce(pipe.models.primary.model, photo, request)
        for photo, request in zip(photos, requests, strict=True)
    )
    rows = [future.result() for future in list(map(pipe.submit_job, jobs))]

    # Masks of ones, so that the round runs whatever the draft shows.
    off = {"method": "blur", "guidance": {"pose_scale": 0, "interaction_scale": 0}}
    replays = [
        [entry.image for entry in pipe.generate(request.replace(**off)).rounds] for request in requests
    ]
    return {"replay": [psnr(first, second) for first, second in replays if first and second]} | {
        name: [row[name] for row in rows] for name in rows[0]
    }


def scores_by_round(pipe: Pipeline, seeds: range, inversion: InversionName) -> list[list[float]]:
    """For each seed, the draft's score and that of each round that ran under the default stopping rule."""
    requests = [request.replace(rounds=None, inversion=inversion) for request in plan(seeds)[1]]
    return list(map(_scores, pipe.stream(requests)))


def scores_of_refining(pipe: Pipeline, seeds: range) -> list[list[float]]:
    """The same for `refine`, on the scenes among these spoilt ones that have a damaged limb."""
    scenes = [spoilt.scene for spoilt in map(spoil, seeds) if spoilt.soundness.min() < DAMAGED]
    return [
        _scores(pipe.refine(Image.fromarray(scene.image), scene.interaction.captions[0], method="pibg"))
        for scene in scenes
    ]


def _scores(result: Result) -> list[float]:
    return [entry.score or 0.0 for entry in result.rounds]


def _psnr_table(psnrs: dict[str, list[float]]) -> str:
    rows = [
        [name, f"{np.median(each):.1f}", f"{min(each):.1f}", f"{np.isinf(each).sum()} of {len(each)}"]
        for name, each in psnrs.items()
    ]
    return table(["Recovered by", "Median PSNR, dB", "Worst", "Identical"], rows)


def _score_table(name: str, scores: Sequence[Sequence[float]]) -> str:
    rows: list[list[object]] = [["Start", len(scores), f"{np.mean([each[0] for each in scores]):.4f}", ""]]
    for k in range(1, max(map(len, scores))):
        ran = np.array([each[k - 1 : k + 1] for each in scores if len(each) > k])
        rows.append(
            [f"Round {k}", len(ran), f"{ran[:, 1].mean():.4f}", mean_interval(ran[:, 1] - ran[:, 0], 4)]
        )
    gains = [max(each) - each[0] for each in scores]
    rows.append(["Returned", len(scores), f"{np.mean(list(map(max, scores))):.4f}", mean_interval(gains, 4)])
    return table([name, "Images", "Mean score", "Change"], rows)


def report_rounds(pipe: Pipeline, seeds: range) -> str:
    tables = [
        _psnr_table(reproductions(pipe, seeds[:BATCH])),
        _score_table("`generate`, replay", scores_by_round(pipe, seeds, "replay")),
        _score_table("`generate`, null-text", scores_by_round(pipe, seeds, "null-text")),
        _score_table("`refine`, direct", scores_of_refining(pipe, seeds)),
    ]
    return "\n\n".join(tables)
