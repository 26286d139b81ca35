"""The figures that the two papers report, and why a user's own may differ from them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hoifast.evaluation.folders import ImageSet
from hoifast.evaluation.groups import Group
from hoifast.evaluation.metrics import METRICS
from hoifast.request import Request


class Published(NamedTuple):
    source: str
    row: str  # the source's name for the method
    values: dict[str, float]  # by metric, unscaled as an `Estimate` is


def _table(source: str, metrics: str, rows: str) -> dict[tuple[str, ...], Published]:
    """A line of `rows` is: its key | its name in the source | its figures as printed there, or dashes."""
    table = {}
    for line in rows.strip().splitlines():
        key, name, figures = map(str.strip, line.split("|"))
        cells = zip(metrics.split(), figures.split(), strict=True)
        values = {metric: float(cell) / METRICS[metric].scaled(1) for metric, cell in cells if cell != "-"}
        table[tuple(key.split())] = Published(source, name, values)
    return table


# By split, method and guided parts. The paper's "PPD" is PDD, and its "joint" is the pair.
_SA_HOI = _table(
    "SA-HOI's tables 1, 2, 4 and 5 (Xu et al., 2024)",
    "fid kid pcs_body pcs_hand hodd_body_kl hodd_hand_kl pdd_body_kl pdd_hand_kl pdd_animal_kl pdd_pair_kl "
    "hoif r_top1 r_top5",
    """
animal plain | SD | 58.84 2.022 69.54 27.83 15.71 18.82 8.14 12.22 9.24 7.63 30.06 38.06 83.38
animal sag | SAG | 56.91 2.019 71.35 27.93 14.33 17.90 7.92 11.34 7.99 7.06 32.14 38.92 87.50
animal blur | GB | 57.40 - 70.08 26.54 15.11 18.83 8.02 12.15 9.11 7.45 30.15 37.34 82.88
animal pose-iir body | P+R | 54.97 - 73.15 29.04 13.70 16.92 7.88 11.84 8.60 7.33 31.26 39.57 86.10
animal boundary-iir body | IB+R | 55.70 - 72.43 28.55 13.15 15.99 7.85 11.61 7.89 7.12 33.00 39.11 88.93
animal pibg body | P+IB | 54.56 - 73.40 28.77 13.08 16.31 8.11 11.07 8.05 7.09 32.31 41.91 92.73
animal pibg-iir body | Ours | 54.55 1.812 73.88 29.01 12.70 15.77 7.63 11.01 7.19 6.94 34.38 42.48 96.57
animal pibg-iir hands | H | - - - 29.71 - - - 10.72 8.35 7.44 - - -
animal pibg-iir animal | A | - - - 28.05 - - - 13.11 6.89 6.83 - - -
animal pibg-iir body hands | B+H | - - - 31.50 - - - 10.56 7.67 6.97 - - -
animal pibg-iir animal body | B+A | - - - 29.67 - - - 11.14 6.73 6.40 - - -
animal pibg-iir animal body hands | B+A+H | - - - 31.37 - - - 10.71 6.67 6.42 - - -
object plain | SD | 78.28 2.896 67.48 28.86 12.10 14.48 12.87 10.86 - - 25.21 93.08 99.04
object sag | SAG | 75.99 2.845 67.05 28.37 12.23 14.37 12.31 10.99 - - 26.93 94.57 99.91
object pibg-iir body | Ours | 74.70 2.784 68.69 29.65 11.50 13.97 11.19 10.81 - - 32.77 94.69 99.91
human plain | SD | 137.66 3.5792 70.67 23.57 11.49 12.89 8.77 13.54 - 8.62 27.08 47.83 85.66
human sag | SAG | 138.06 3.6213 73.40 25.50 11.43 12.77 8.65 13.07 - 8.55 28.33 49.10 88.77
human pibg-iir body | Ours | 134.72 3.3218 75.31 26.77 10.82 11.56 7.91 12.00 - 7.92 29.32 52.10 93.12
""",
)
# What the authors' code gives for the seeds that they publish.
_SA_HOI_CODE = _table(
    "the README of XZPKU/SA-HOI",
    "fid kid pcs_body pdd_body_w hodd_body_w hodd_hand_w r_top5 hoif_script",
    """
animal plain | SD | 56.67 1.950 63.15 6.18 13.37 16.90 62.22 68.41
animal pibg | PIA | 53.67 1.801 66.28 6.13 13.51 16.65 62.43 69.19
object plain | SD | 76.44 2.878 52.95 5.29 16.88 13.40 99.39 69.28
object pibg | PIA | 73.15 2.716 56.15 5.42 16.82 13.03 99.48 74.96
human plain | SD | 137.58 3.544 59.47 10.79 12.20 12.92 99.2 58.32
human pibg | PIA | 135.48 3.323 62.16 10.71 10.96 12.42 99.6 61.69
""",
)
_GECHO = _table(
    "GeCHO's tables (Minelli et al., 2026)",
    "clip_distance action_top1 action_top5 object_top1 object_top5",
    """
sd-inpaint | SD Inpaint | 0.6757 25.87 81.30 79.40 91.34
gecho-fixed | Fixed Mask | 0.6747 26.12 81.85 83.33 93.79
gecho-token | Token-Attention | 0.6715 27.37 82.73 83.79 93.60
gecho-prompt | Prompt-Attention | 0.6715 27.71 82.83 82.71 92.90
gecho-pair | GeCHO, against Add-SD | 0.6574 35.50 86.12 84.95 94.60
""",
)
_AUTHORS_FOLDERS = {"sd": "plain", "pia": "pibg"}


def counterparts(sets: Sequence[ImageSet], group: Group) -> dict[str, Published]:
    """The published row of each set that has one in `group`."""
    found = {each.name: _counterpart(each, group.name.removeprefix("human-")) for each in sets}
    return {name: row for name, row in found.items() if row and name in group.scores}


def _counterpart(images: ImageSet, split: str) -> Published | None:
    method, manifest = images.folder.name, images.manifest
    if manifest is None:
        return _SA_HOI_CODE.get((split, _AUTHORS_FOLDERS.get(method, "")))
    if not isinstance(request := manifest.request, Request):
        return _GECHO.get((method,))
    if request.preset == "benchmark":
        return _SA_HOI_CODE.get((split, method))
    return _SA_HOI.get((split, method)) or _SA_HOI.get((split, method, *sorted(request.guidance.parts)))


def caveats(sets: Sequence[ImageSet], group: Group) -> list[str]:
    """Why the figures of `sets` may differ from their `counterparts`."""
    matched = counterparts(sets, group)
    return list(
        dict.fromkeys(line for each in sets if each.name in matched for line in _caveats(each, group))
    )


def _caveats(images: ImageSet, group: Group) -> Iterator[str]:
    manifest = images.manifest
    request = manifest.request if manifest else Request("", preset="benchmark").resolved()
    if not isinstance(request, Request):
        assert manifest
        yield f"The paper inpaints with Stable Diffusion 2.1, and these images are by {manifest.model}."
        if (request.steps, request.sampler, request.control_scale) != (45, "ddpm", 0.9):
            yield "The authors take 45 steps of DDPM at a control scale of 0.9, and this run does not."
        yield "The authors published no weights, so the ControlNet and the LoRA are not theirs."
        yield "Captions come from a template. By default, no_interaction and pairs of people are left out."
        yield "The paper does not state the mask of its second table. gecho-pair takes the pair's two boxes."
        return
    if manifest and "stable-diffusion-v1-5" not in manifest.model:
        yield f"The authors sample Stable Diffusion 1.5, and these images are by {manifest.model}."
    if (request.steps, request.sampler, request.guidance_scale, request.fast) != (50, "ddim", 7.5, False):
        yield "The authors take 50 steps of DDIM at a guidance scale of 7.5, and this run does not."
    if len(group.members) - len(group.unshared) < len(group.candidates):
        yield "This run lacks some of the split's categories."
    if request.preset == "benchmark":
        if manifest and manifest.seeds != "listed":
            yield "This run does not use the authors' lists of seeds."
        if group.name == "human-animal":
            yield (
                "The authors' prompts for the horse categories 132 to 143 are those of 134 to 145. hoifast "
                "takes each id to mean HICO-DET's own category."
            )
        yield "Their code normalises PDD and HODD in its own way, and leaves out images with no person."
    else:
        yield "The paper's seeds are unpublished, and it has 49 human-object categories to its code's 46."
        yield "The paper states no bins for its KL divergences, so PDD and HODD compare only in their order."
        if images.folder.name.endswith("-iir") and request.inversion != "null-text":
            yield f"The paper's IIR uses null-text inversion, and this run uses {request.inversion}."
    yield "The authors measure with detectron2, mmpose and clean-fid, and their own choice of real images."
