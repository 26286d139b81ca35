"""Does resampling repair? It is judged against each picture's undamaged twin, which chooses nothing."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress, islice, starmap
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from diffusers import DPMSolverMultistepScheduler, StableDiffusionInpaintPipeline
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from hoifast import Pipeline, Request, Result
from hoifast.repairing.records import Outcome
from tools.mini.render.trials import MARKED_DAMAGE, SOUND, UNSEEN_DAMAGE, Trial, changed, damaged
from tools.mini.study import load_pipeline, plan, share_interval, table

WEAK = 0.7  # the confidence under which a limb counts as weak here
Pictures = list[Image.Image]


def refined(pipe: Pipeline, trials: Sequence[Trial], **options: Any) -> list[Result]:
    futures = [pipe.submit_refine(each.image, each.prompt, seed=each.seed, **options) for each in trials]
    return [future.result() for future in futures]


def refine_all(pipe: Pipeline, trials: Sequence[Trial], **options: Any) -> Pictures:
    return [each.image for each in refined(pipe, trials, **options)]


def marked_defects_gone(pipe: Pipeline, trials: Sequence[Trial], **options: Any) -> list[bool]:
    """With a box drawn 3 px around the defect: whether the error at its pixels has fallen by half."""
    boxes = (np.add(Image.fromarray(each.hurt).getbbox(), [-3, -3, 3, 3]).tolist() for each in trials)
    futures = [
        pipe.submit_refine(each.image, each.prompt, seed=each.seed, box=box, **options)
        for each, box in zip(trials, boxes, strict=True)
    ]

    def error(picture: Any, trial: Trial) -> float:
        return np.abs(np.asarray(picture, float) - trial.twin)[trial.hurt].sum()

    pairs = zip(futures, trials, strict=True)
    return [error(future.result().image, each) < error(each.image, each) / 2 for future, each in pairs]


def detail_all(pipe: Pipeline, trials: Sequence[Trial]) -> Pictures:
    """ADetailer's defaults, on diffusers: each person's box at strength 0.4, always, with no choice."""
    stock = StableDiffusionInpaintPipeline.from_pretrained(pipe.models.primary.path, dtype=torch.float32)
    stock.scheduler = DPMSolverMultistepScheduler.from_config(stock.scheduler.config)
    stock.set_progress_bar_config(disable=True)
    pictures = []
    for trial in trials:
        image = Image.fromarray(trial.image)
        mask = Image.new("L", image.size)
        for person in pipe.analyze(image).scene.people:
            ImageDraw.Draw(mask).rectangle(np.add(person.box, [-4, -4, 4, 4]).tolist(), 255)
        settings = {"strength": 0.4, "num_inference_steps": 20, "guidance_scale": 7}
        noise = torch.Generator().manual_seed(trial.seed)
        (painted,) = stock(trial.prompt, image, mask, generator=noise, **settings).images
        pictures.append(Image.composite(painted, image, mask.filter(ImageFilter.GaussianBlur(1))))
    return pictures


def best_of_three(pipe: Pipeline, requests: Sequence[Request]) -> Pictures:
    """Three drafts, and the one that scores best. It is another picture, and no repair."""
    drafts = pipe.generate_many(
        each.replace(rounds=0, seed=each.seed + k * 10**6) for each in requests for k in range(3)
    )
    images = [each.image for each in drafts]
    return [
        max(images[k : k + 3], key=lambda image: pipe.analyze(image).score) for k in range(0, len(images), 3)
    ]


@contextmanager
def counted(pipe: Pipeline) -> Iterator[list[int]]:
    """The U-Net evaluations of each call in the block."""
    rows: list[int] = []
    unet = pipe.models.primary.engine.networks.unet
    with unet.register_forward_hook(lambda _, __, outputs: rows.append(outputs[0].shape[:2].numel())):
        yield rows


def has_weak_limb(pipe: Pipeline, image: Image.Image) -> bool:
    joints = pipe.analyze(image).scene.joints.reshape(-1, 17, 3)
    return not len(joints) or bool(joints[:, 5:, 2].min() < WEAK)


def measure(pipe: Pipeline, trials: Sequence[Trial], pictures: Pictures) -> NDArray[np.float64]:
    """[pictures, 3, 2]: the change in score, error where damaged and error overall, each with its base."""
    rows = []
    for trial, picture in zip(trials, pictures, strict=True):
        before, after, sound = (pipe.analyze(each).score for each in (trial.image, picture, trial.twin))
        was, now = (np.abs(np.asarray(each, float) - trial.twin) for each in (trial.image, picture))
        hurt = trial.hurt
        was_there, now_there = (each[hurt].mean() if hurt.any() else 0 for each in (was, now))
        rows.append(
            [
                [after - before, sound - before],
                [now_there - was_there, was_there],
                [now.mean() - was.mean(), was.mean()],
            ]
        )
    return np.array(rows)


def ratios(rows: NDArray[np.float64]) -> list[str]:
    """Of each column's means, with a 95% bootstrap interval."""
    means = rows[np.random.default_rng(0).integers(len(rows), size=(2000, len(rows)))].mean(1)
    lows, highs = np.quantile(means[..., 0] / means[..., 1], [0.025, 0.975], axis=0)
    values = rows[..., 0].mean(0) / rows[..., 1].mean(0)
    return [
        f"{value:+.0%} [{low:+.0%}, {high:+.0%}]"
        for value, low, high in zip(values, lows, highs, strict=True)
    ]


def repair(model: Path, seeds: range, device: str) -> str:
    """Markdown tables of repairing photos: damaged ones, sound ones, and ones with a marked defect."""
    pipe, few = load_pipeline(model, device), seeds[::4]
    trials = list(islice(damaged(seeds.start), len(seeds)))
    cases: list[tuple[str, Sequence[Trial], Callable[[Pipeline, Sequence[Trial]], Pictures]]] = [
        ("`refine`", trials, refine_all),
        ("ADetailer's recipe", trials, detail_all),
        ("`refine --method pibg`", trials[::4], partial(refine_all, method="pibg")),
    ]
    for name, change in UNSEEN_DAMAGE.items():
        cases.append((f"`refine`, {name}", [changed(change, seed) for seed in few], refine_all))
    rows = []
    for name, some, arm in cases:
        with counted(pipe) as evaluations:
            pictures = arm(pipe, some)
        cost = f"{sum(evaluations) / len(some):.0f}" if evaluations else ""
        rows.append([name, len(some), *ratios(measure(pipe, some, pictures)), cost])
    header = ["Repair", "Scenes", "Score gap closed", "Error where damaged", "Error overall", "Evaluations"]

    sound = []
    for name, change in SOUND.items():
        outcomes = Counter(each.outcome for each in refined(pipe, [changed(change, seed) for seed in seeds]))
        sound.append([name, *(outcomes[each] for each in get_args(Outcome))])
    marked = [
        [name, share_interval(marked_defects_gone(pipe, [changed(change, seed) for seed in few]))]
        for name, change in MARKED_DAMAGE.items()
    ]
    tables = (header, rows), (["Sound", *get_args(Outcome)], sound), (["Marked defect", "Gone"], marked)
    return "\n\n".join(starmap(table, tables))


def weak_limbs(model: Path, seeds: range, device: str) -> str:
    """A Markdown table of how many generated images have a weak limb, and what each method spends."""
    pipe, (_, requests) = load_pipeline(model, device), plan(seeds)
    drafts = [each.image for each in pipe.generate_many(requests, rounds=0)]
    sound = [not has_weak_limb(pipe, each) for each in drafts]
    groups = [list(compress(requests, sound)), list(compress(requests, np.logical_not(sound)))]

    def generated(**options: Any) -> Callable[[Sequence[Request]], Pictures]:
        return lambda some: [each.image for each in pipe.generate_many(some, **options)]

    arms = {
        "`--rounds 1`": generated(rounds=1, method="pibg+resample"),
        "The default": generated(rounds=3, method="pibg+resample"),
        "Best of 3 seeds": partial(best_of_three, pipe),
    }
    rows = [["The draft", share_interval([not each for each in sound]), "", ""]]
    for name, arm in arms.items():
        pictures, costs = [], []
        for some in groups:
            with counted(pipe) as evaluations:
                pictures += arm(some)
            costs.append(f"{sum(evaluations) / max(len(some), 1):.0f}")
        rows.append([name, share_interval([has_weak_limb(pipe, each) for each in pictures]), *costs])
    return table(["Method", "With a weak limb", "Evaluations for a sound draft", "For a weak one"], rows)
