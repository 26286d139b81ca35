"""GeCHO's protocol: each annotated pair of a test set is inpainted, and every result is kept."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from hoifast.data.categories import NO_INTERACTION
from hoifast.data.hico import Labelled, Pair, read_hico
from hoifast.data.omissions import Omissions, Unusable
from hoifast.errors import InputError, NotFinite, Option
from hoifast.evaluation import OnCount
from hoifast.evaluation.interactions import HICO, Interaction
from hoifast.evaluation.methods import DEFAULT_METHODS, INPAINT_BASELINE, checked_methods, inpaint_request_for
from hoifast.evaluation.references import check_pictures, file_stems, read_labelled, shuffle_key
from hoifast.evaluation.writing import Output, SampleWriter, Summary, Worker, check_count
from hoifast.loading.spec import PERCEPTION_OPTIONS, ModelSpec
from hoifast.request import InpaintRequest
from hoifast_engines.digests import file_digest

# The paper trains on no pair of two people, and its metrics are about an action.
DEFAULT_CATEGORIES = [each for each in HICO if each.object != "person" and each.verb != NO_INTERACTION]


class Source(NamedTuple):
    image: Labelled
    pair: Pair
    category: Interaction


class WorkItem(NamedTuple):
    name: str  # METHOD/CATEGORY/PHOTO-PAIR
    photo: Image.Image
    request: InpaintRequest


class InpaintingWorker(Worker):
    def __call__(self, items: Sequence[WorkItem]) -> list[Output]:
        futures, outputs = [self.pipe.submit_inpaint(item.photo, item.request) for item in items], []
        for item, future in zip(items, futures, strict=True):
            try:
                result = future.result()
                outputs.append(Output(item.name, None if result.flagged else result.to_png()))
            except NotFinite as error:
                outputs.append(Output.failed(item.name, item.request, error))
        return outputs


def sample(
    folder: str | Path,
    annotations: Path,
    images: Path,
    categories: Sequence[Interaction] = DEFAULT_CATEGORIES,
    methods: Sequence[str] = DEFAULT_METHODS["gecho"],
    *,
    limit: int | None = None,
    request: InpaintRequest | None = None,
    ray: str | None = None,
    workers: int | None = None,
    progress: OnCount | None = None,
    **options: Any,
) -> Summary:
    """Adds what `folder` lacks, for up to `limit` pairs of each category. `options` go to `Pipeline.load`.

    `request` has the settings of all images. Its seed is added to each pair's own.
    """
    methods, spec = checked_methods(methods, "gecho"), ModelSpec.of(**{"task": "inpaint"} | options)
    base = (request or InpaintRequest("", seed=0)).replace(prompt="")
    if (adapted := [each for each in methods if each != INPAINT_BASELINE]) and not spec.open_adapter():
        raise InputError(
            f"{adapted[0]} needs a ControlNet: give ",
            Option("adapter"),
            " one that `hoifast train` made, or use ",
            Option("method", INPAINT_BASELINE),
            field="adapter",
        )
    sources = _choose(read_hico(annotations), categories, limit)
    check_pictures([each.image for each in sources.values()], annotations, images)
    check_count(len(methods) * len(sources))
    planned = {
        stem: (each.category.prompt, zlib.crc32(stem.encode()) + base.seed) for stem, each in sources.items()
    }
    writer = SampleWriter(Path(folder), spec, ray, workers, progress)
    base = writer.continuing(base)
    manifest = writer.manifest(
        base,
        unused=PERCEPTION_OPTIONS,
        protocol="gecho",
        references={"annotations": file_digest(annotations)[:16]},
        categories=[each.category for each in sources.values()],
    )
    omissions, unusable = Omissions(annotations, "chosen pairs"), set[str]()

    def items(lacking: Mapping[str, Sequence[str]], wanted: Collection[str]) -> Iterator[WorkItem]:
        for stem, left in lacking.items():
            if stem not in unusable and (own := [each for each in left if each in wanted]):
                (image, pair, category), (prompt, seed) = sources[stem], planned[stem]
                common = base.replace(prompt=prompt, seed=seed, object=category.object)
                try:
                    photo = read_labelled(image, images, pair.person, pair.object)
                except Unusable as error:
                    unusable.add(stem)
                    omissions.add(error.cause, image.name)
                    omissions.check(len(sources))
                    continue
                for method in own:
                    request = inpaint_request_for(method, common, pair.person, pair.object)
                    yield WorkItem(f"{method}/{stem}", photo, request)

    with writer.claim(manifest, methods, planned) as lacking:
        # The adapter's LoRA is merged into the U-Net, so the baseline needs a model of its own.
        writer.make(
            InpaintingWorker, replace(writer.spec, adapter="none"), items(lacking, [INPAINT_BASELINE])
        )
        writer.make(InpaintingWorker, writer.spec, items(lacking, adapted))
        omissions.report(len(sources))
    return writer.summary


def _choose(
    images: Sequence[Labelled], categories: Sequence[Interaction], limit: int | None
) -> dict[str, Source]:
    """By CATEGORY/PHOTO-PAIR, a pair of each category in turn, so that a run cut short covers them evenly."""
    wanted = {each.name: each for each in categories}
    found: dict[str, dict[str, Source]] = defaultdict(dict)
    for image, stem in zip(images, file_stems(images), strict=True):
        for index, pair in enumerate(image.pairs):
            if category := wanted.get(HICO[pair.category.id - 1].name):
                found[category.name][f"{category.name}/{stem}-{index}"] = Source(image, pair, category)
    columns = (sorted(own.items(), key=lambda each: shuffle_key(each[0]))[:limit] for own in found.values())
    return dict(filter(None, chain(*zip_longest(*columns))))
