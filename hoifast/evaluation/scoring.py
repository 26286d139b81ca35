"""Evaluates folders of images: finds them, analyses each once, and scores every split."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hoifast.errors import InputError
from hoifast.evaluation import OnCount, count
from hoifast.evaluation.analysis import Analysis
from hoifast.evaluation.cache import open_cache
from hoifast.evaluation.detections import DETECTIONS, read_confidences
from hoifast.evaluation.folders import METADATA, ImageSet, open_folder, open_set, open_sets
from hoifast.evaluation.groups import LEAST_PAIRS, NO_CATEGORY, Group, Scorer, form_groups
from hoifast.evaluation.metrics import METRICS
from hoifast.evaluation.models import Models
from hoifast.files import absolute
from hoifast.perception.parts import is_animal

REFERENCE = "(real)"  # the real set's name among the methods'
FAVOURED = (
    "A method that selects by PCS is favoured by PCS. IIR keeps the round with the highest pose confidence, "
    "so judge it by the other metrics."
)


@dataclass(frozen=True)
class Evaluation:
    sets: list[ImageSet]
    real: ImageSet | None
    baseline: str
    groups: list[Group]
    models: dict[str, str]  # names, by role
    not_computed: dict[str, str]  # reasons, by metric
    notes: list[str]


def evaluate(
    folders: Sequence[str | Path],
    real: str | Path | None = None,
    *,
    models: Models | None = None,
    detections: Sequence[str | Path] = (),
    baseline: str | None = None,
    batch_size: int = 16,
    progress: OnCount | None = None,
) -> Evaluation:
    """`detections` has an HOI detector's file for each of `folders`. The default `baseline` is the first."""
    sets, own_real = open_sets(folders)
    references = own_real if real is None else open_set(real)
    names = [each.name for each in sets]
    for each in sets:
        if references and each.folder in references.folder.parents:
            raise InputError(f"{each.folder} holds the real images too: move {references.folder} out of it")
    if baseline not in (None, *names):
        raise InputError(f"there is no set {baseline!r} to be the baseline: choose among {', '.join(names)}")
    everyone = [*sets, *filter(None, [references])]
    confidences = _confidences(folders, detections, everyone)
    pooled = not all(any(entry.category for entry in each.entries) for each in everyone)
    if references:
        _narrow(references, sets, pooled)

    missing = _missing_data(sets, references, bool(confidences))
    usable = [metric.needs for metric in METRICS.values() if not missing.keys() & set(metric.needs)]
    instruments = (models or Models()).find({"detector", *(need for needs in usable for need in needs)})
    missing |= instruments.missing

    with open_cache() as cache:
        analysis, done, total = (
            Analysis(instruments, cache, batch_size),
            0,
            sum(len(s.entries) for s in everyone),
        )
        for each in everyone:
            for more in analysis.analyse(each):
                count(progress, "analysing", done := done + more, total)
            if not each.entries:
                raise InputError(
                    f"no picture in {each.folder} can be read, such as {each.unreadable[0]}: replace them"
                )
        groups = form_groups(sets)
        scorer = Scorer(analysis, sets, references, baseline or names[0], pooled, confidences)
        count(progress, "splits scored", 0, len(groups))
        for done, group in enumerate(groups, start=1):
            scorer.score(group)
            count(progress, "splits scored", done, len(groups))

    computed = {metric for group in groups for name in names for metric in group.scores.get(name, {})}
    not_computed = {metric: _reason(metric, missing) for metric in METRICS if metric not in computed}
    notes = list(_notes(sets, references, groups, scorer))
    return Evaluation(sets, references, scorer.baseline, groups, instruments.names, not_computed, notes)


def _confidences(
    folders: Sequence[str | Path], files: Sequence[str | Path], sets: Sequence[ImageSet]
) -> dict[Path, dict[str, float]]:
    if files and len(files) != len(folders):
        raise InputError(f"give --detections once for each of the {len(folders)} folders, in their order")
    found: dict[Path, dict[str, float]] = {}
    for index, folder in enumerate(map(open_folder, folders)):
        if files or (folder / DETECTIONS).is_file():
            found |= read_confidences(absolute(files[index]) if files else folder / DETECTIONS, folder, sets)
    return found


def _narrow(references: ImageSet, sets: Sequence[ImageSet], pooled: bool) -> None:
    """Drops the real images of categories that no set has."""
    references.name = REFERENCE
    present = {entry.category_name for each in sets for entry in each.entries}
    references.entries = [entry for entry in references.entries if pooled or entry.category_name in present]
    if not references.entries:
        raise InputError(
            f"{references.folder} has none of the images' categories: give --real another folder"
        )


def _missing_data(sets: Sequence[ImageSet], real: ImageSet | None, detections: bool) -> dict[str, str]:
    entries = [entry for each in sets for entry in each.entries]
    remedy = f"put them in folders such as ride_horse, or add a {METADATA} with"
    lacks = {
        "real": (real is None, "there are no real images: give --real DIR"),
        "categories": (
            not any(entry.category for entry in entries),
            f"the images have no categories: {remedy} the columns file_name, verb and object",
        ),
        "captions": (
            not any(entry.caption for entry in entries),
            f"the images have no captions: {remedy} the columns file_name and prompt",
        ),
        "detections": (not detections, "it needs an HOI detector's output: give --detections FILE"),
        "animal": (
            all(entry.category and not is_animal(entry.category.object) for entry in entries),
            "no category has an animal that the pose model knows",
        ),
    }
    return {need: reason for need, (lacking, reason) in lacks.items() if lacking}


def _reason(metric: str, missing: Mapping[str, str]) -> str:
    for need in METRICS[metric].needs:
        if need in missing:
            return missing[need]
    if "_pair_" in metric and "animal" in missing:
        return f"no second person was found on both sides, and for animals, {missing['animal']}"
    if "_pair_" in metric:
        return "no second person, or animal with joints, was found in the real or the generated images"
    if metric.startswith(("pdd", "hodd")):
        return "what it measures was never found in the real images, or never in the generated ones"
    return f"it needs at least two {'categories' if metric.startswith('r_') else 'images on each side'}"


def _notes(
    sets: Sequence[ImageSet], real: ImageSet | None, groups: Sequence[Group], scorer: Scorer
) -> Iterator[str]:
    if any(each.manifest and each.manifest.model == "mini" for each in sets):
        yield "These images are by mini, a tiny model of cartoons. They say nothing about Stable Diffusion."
    for each in (*sets, *filter(None, [real])):
        if each.withheld:
            yield f"{each.name}: the safety checker withheld {each.withheld:,} more, which no metric counts."
        if each.unreadable:
            yield (
                f"{each.name}: {len(each.unreadable):,} of the files or their masks cannot be read, and "
                f"are left out, such as {each.unreadable[0]!r}."
            )
        if 0 < (bare := sum(not entry.category for entry in each.entries)) < len(each.entries):
            yield f"{each.name}: {bare:,} of the images have no category. Together they weigh as much as one."
        if found := scorer.confidences.get(each.folder):
            unnamed = sum(bool(entry.category) and entry.name not in found for entry in each.entries)
            if unnamed:
                yield (
                    f"{each.name}: no detection names {unnamed:,} of the images, so their HOIF is 0. If the "
                    "detector has not seen them, run it again."
                )
    for each in sets:
        sizes = Counter(entry.category_name or NO_CATEGORY for entry in each.entries)
        if lone := sorted(name for name, size in sizes.items() if size == 1):
            yield (
                f"{each.name}: a category of one image, such as {lone[0]!r}, leaves its split with no "
                "intervals, so no difference is marked there."
            )
    if any(group.pairs[name] < LEAST_PAIRS for group in groups for name in group.differences):
        yield f"A difference over fewer than {LEAST_PAIRS} pairs has no interval, and is not marked."
    if scorer.confidences and (unseen := [s.name for s in sets if s.folder not in scorer.confidences]):
        yield f"HOIF is not computed for {', '.join(unseen)}, because no detection names their images."
    if len({frozenset(entry.pairing for entry in each.entries) for each in sets}) > 1:
        yield "The sets' file names or categories differ. Paired differences count only what two sets share."
    if real and scorer.pooled:
        yield "Some sets have no categories, so poses are compared all together, and not by category."
    elif real:
        present = {each.name for group in groups for each in group.members if each}
        if alone := sorted(present - {entry.category_name for entry in real.entries}):
            yield (
                f"PDD and HODD leave out the categories with no real images: {', '.join(alone)}. Their "
                "generated images still count in FID, KID and FD-DINOv2."
            )
