"""Evaluates folders of images: finds them, analyses each once, and scores every split."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hoifast.errors import InputError, Message, Option
from hoifast.evaluation import OnCount, count
from hoifast.evaluation.analysis import Analysis
from hoifast.evaluation.cache import open_cache
from hoifast.evaluation.detections import DETECTIONS, SCRIPT_FLOOR, Detections
from hoifast.evaluation.folders import METADATA, ImageSet, open_folder, open_set, open_sets
from hoifast.evaluation.groups import MIN_PAIRS, NO_CATEGORY, Comparison, Group, form_groups, has_categories
from hoifast.evaluation.metrics import METRICS
from hoifast.evaluation.models import Models
from hoifast.files import absolute
from hoifast.loading.bundle import BUILT_IN, bundle_of
from hoifast.perception.parts import is_animal

REAL_SET_NAME = "(real)"  # the real set's name among the methods'
SELECTION_CAVEAT = (
    "A method that selects by PCS is favoured by PCS. IIR, resampling and best-of-3 keep the image with the "
    "highest pose confidence, so judge them by the other metrics."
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
    weighs_images: bool  # a mean is over images, and not over categories

    def category_title(self, group: Group, label: str) -> str:
        """A category that is in two splits has other rivals for R-accuracy in each."""
        return f"{label} ({group.name})" if sum(label in g.by_category for g in self.groups) > 1 else label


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
    if (baseline := baseline or names[0]) not in names:
        raise InputError(Option("baseline"), f" {baseline!r} is no set: choose among {', '.join(names)}")
    all_sets = [*sets, *filter(None, [references])]
    detected = _read_detections(folders, detections, all_sets)
    present = [{entry.category_name for entry in each.entries} for each in sets if has_categories(each)]
    if len(present) > 1 and len(set().union(*present)) == sum(map(len, present)):
        raise InputError("the sets have no category in common, so nothing compares: evaluate each one alone")
    if references:
        references.name = REAL_SET_NAME
        if all(map(has_categories, all_sets)):  # or else poses are compared with all the real ones
            references.entries = [e for e in references.entries if any(e.category_name in p for p in present)]
        if not references.entries:
            cause = f"{references.folder} has none of the images' categories"
            raise InputError(f"{cause}: give ", Option("real"), " another folder", field="real")

    missing = _missing_data(sets, references, any(map(detected.covers, sets)))
    usable = [metric.needs for metric in METRICS.values() if not missing.keys() & set(metric.needs)]
    found = (models or Models()).find({"detector", *(need for needs in usable for need in needs)})
    missing |= found.missing

    with open_cache() as cache:
        analysis, done = Analysis(found, cache, batch_size), 0
        total = sum(len(each.entries) for each in all_sets)
        for each in all_sets:
            for more in analysis.analyse(each):
                count(progress, "analysing", done := done + more, total)
            if not each.entries:
                raise InputError(
                    f"no picture in {each.folder} can be read, such as {each.unreadable[0]}: replace them"
                )
        comparison = Comparison(analysis, sets, references, baseline, detected)
        groups = form_groups(sets, splits=not comparison.weighs_images)
        count(progress, "splits scored", 0, len(groups))
        for done, group in enumerate(groups, start=1):
            comparison.score(group)
            count(progress, "splits scored", done, len(groups))

    computed = {metric for group in groups for name in names for metric in group.scores.get(name, {})}
    not_computed = {metric: _reason(metric, missing) for metric in METRICS if metric not in computed}
    notes = [*_input_notes(comparison), *_comparison_notes(comparison, groups)]
    return Evaluation(
        sets, references, baseline, groups, found.names, not_computed, notes, comparison.weighs_images
    )


def _read_detections(
    folders: Sequence[str | Path], files: Sequence[str | Path], sets: Sequence[ImageSet]
) -> Detections:
    if files and len(files) != len(folders):
        raise InputError(
            Option("detections"), f" needs a file for each of the {len(folders)} folders, in their order"
        )
    detections = Detections(sets)
    for index, folder in enumerate(map(open_folder, folders)):
        if files or (folder / DETECTIONS).is_file():
            detections.read_csv(absolute(files[index]) if files else folder / DETECTIONS, folder)
    for each in (each for each in sets if not files and not detections.covers(each)):
        detections.read_ada_cm(each)
    return detections


def _missing_data(sets: Sequence[ImageSet], real: ImageSet | None, detections: bool) -> dict[str, str]:
    """Why the metrics that need each kind of data cannot be computed, by the names in `Metric.needs`."""
    entries = [entry for each in sets for entry in each.entries]
    remedy = f"put them in folders such as ride_horse, or add a {METADATA} with the columns"
    missing: dict[str, str] = {}
    if real is None:
        missing["real"] = Message("there are no real images: give ", Option("real"))
    if not any(entry.category for entry in entries):
        missing["categories"] = f"the images have no categories: {remedy} file_name, verb and object"
    if not any(entry.caption for entry in entries):
        missing["captions"] = f"the images have no captions: {remedy} file_name and prompt"
    if not detections:
        missing["detections"] = Message("it needs an HOI detector's output: give ", Option("detections"))
    if all(entry.category and not is_animal(entry.category.object) for entry in entries):
        missing["animal"] = "no category has an animal that the pose model knows"
    return missing


def _reason(metric: str, missing: Mapping[str, str]) -> str:
    for need in METRICS[metric].needs:
        if need in missing:
            return missing[need]
    if "_pair_" in metric and "animal" in missing:
        return Message("no second person was found on both sides, and for animals, ", missing["animal"])
    if "_pair_" in metric:
        return "no second person, or animal with joints, was found in the real or the generated images"
    if metric.startswith(("pdd", "hodd")):
        return "what it measures was never found in the real images, or never in the generated ones"
    if metric == "hoif_script":
        return f"no image's detections add up to more than {SCRIPT_FLOOR}"
    if metric == "hoif_builtin":
        return "the interaction scorer knows none of the verbs"
    return f"it needs at least two {'categories' if metric.startswith('r_') else 'images on each side'}"


def _input_notes(comparison: Comparison) -> Iterator[str]:
    """What was left out of each set."""
    detections = comparison.detections
    made_by = {each.manifest.model for each in comparison.sets if each.manifest}
    yield from filter(None, (bundle_of(name).caveat for name in BUILT_IN if name in made_by))
    yield from detections.notes
    for each in comparison.all_sets:
        yield from (f"{each.name}: {note}" for note in each.notes)
        if each.withheld:
            yield f"{each.name}: the safety checker withheld {each.withheld:,} more, which no metric counts."
        if each.unreadable:
            yield (
                f"{each.name}: {len(each.unreadable):,} of the files or their masks cannot be read, and "
                f"are left out, such as {each.unreadable[0]!r}."
            )
        if 0 < (bare := sum(not entry.category for entry in each.entries)) < len(each.entries):
            yield f"{each.name}: {bare:,} of the images have no category, and are scored as one more."
        yield from (f"{each.name}: {note}" for note in detections.notes_on(each))
    uncovered = [each.name for each in comparison.sets if each.name not in comparison.detected]
    if 0 < len(uncovered) < len(comparison.sets):
        yield f"HOIF is not computed for {', '.join(uncovered)}, because no detection names their images."


def _comparison_notes(comparison: Comparison, groups: Sequence[Group]) -> Iterator[str]:
    """What limits the comparison of the sets with each other and with the real images."""
    sets, real = comparison.sets, comparison.real
    if comparison.weighs_images and any(map(has_categories, sets)):
        yield "Each image weighs the same in a mean, whatever its category."
    for each in () if comparison.weighs_images else sets:
        sizes = Counter(entry.category_name or NO_CATEGORY for entry in each.entries)
        if single := sorted(name for name, size in sizes.items() if size == 1):
            yield (
                f"{each.name}: a category of one image, such as {single[0]!r}, leaves its split with no "
                "intervals, so no difference is marked there."
            )
    if any(group.pairs[name] < MIN_PAIRS for group in groups for name in group.differences):
        yield f"A difference over fewer than {MIN_PAIRS} pairs has no interval, and is not marked."
    paired = {comparison.baseline, *(name for group in groups for name in group.differences)}
    if unpaired := [each.name for each in sets if each.name not in paired]:
        yield (
            f"No difference is marked for {_some(unpaired)}: no image has the name, the category, the seed "
            f"and the inpainted boxes of one in {comparison.baseline}. Seeds that the files do not store "
            f"can go in a column seed of {METADATA}."
        )
    if unshared := sorted({label for group in groups for label in group.unshared}):
        yield (
            "So that all columns cover the same categories, they leave out those that some set lacks: "
            f"{_some(unshared)}. The report still has their figures by category."
        )
    if len({frozenset(entry.pairing for entry in each.entries) for each in sets}) > 1:
        yield "The sets' names, seeds or categories differ. Differences count only what two sets share."
    if real and comparison.pools_poses:
        yield "Some sets have no categories, so poses are compared all together, and not by category."
    elif real:
        present = {each.name for group in groups for each in group.members if each}
        if alone := sorted(present - {entry.category_name for entry in real.entries}):
            yield (
                f"PDD, HODD and the real column leave out categories with no real images: {_some(alone)}. "
                "Their generated images still count in FID, KID and FD-DINOv2."
            )


def _some(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
