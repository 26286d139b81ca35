"""GeCHO's protocol: each annotated pair of a test set is inpainted, and every result is kept."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from hoifast.boxes import area
from hoifast.data.categories import NO_INTERACTION
from hoifast.data.checks import Omissions, Unusable
from hoifast.data.hico import Labelled, Pair, read_hico
from hoifast.errors import InputError, Option
from hoifast.evaluation.interactions import HICO, Interaction
from hoifast.evaluation.methods import DEFAULT_METHODS, INPAINT_BASELINE, checked_methods, inpaint_request_for
from hoifast.evaluation.references import check_pictures, file_stems, shuffle_key
from hoifast.evaluation.writing import SampleWriter, Summary, Task, check_count
from hoifast.files import inside
from hoifast.loading.spec import PERCEPTION_OPTIONS
from hoifast.request import InpaintRequest
from hoifast_engines.digests import file_digest

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline

# The paper trains on no pair of two people, and its metrics are about an action.
DEFAULT_CATEGORIES = [each for each in HICO if each.object != "person" and each.verb != NO_INTERACTION]


class Source(NamedTuple):
    image: Labelled
    pair: Pair
    category: Interaction


def sample(
    folder: str | Path,
    annotations: Path,
    images: Path,
    categories: Sequence[Interaction] = DEFAULT_CATEGORIES,
    methods: Sequence[str] = DEFAULT_METHODS["gecho"],
    *,
    limit: int | None = None,
    request: InpaintRequest | None = None,
    **options: Any,
) -> Summary:
    """Adds what `folder` lacks, for up to `limit` pairs of each category. `options` are `sampling.sample`'s.

    `request` has the settings of all images. Its seed is added to each pair's own.
    """
    methods = checked_methods(methods, "gecho")
    base = (request or InpaintRequest("", seed=0)).replace(prompt="")
    options.setdefault("task", "inpaint")
    writer = SampleWriter(folder, base, **options)
    if (adapted := [each for each in methods if each != INPAINT_BASELINE]) and not writer.spec.open_adapter():
        remedy = Option("adapter"), " one from `hoifast train`, or use ", Option("method", INPAINT_BASELINE)
        raise InputError(f"{adapted[0]} needs a ControlNet: give ", *remedy, field="adapter")
    sources = _choose(read_hico(annotations), categories, limit)
    check_pictures([each.image for each in sources.values()], annotations, images)
    check_count(len(methods) * len(sources))
    planned = {
        stem: (each.category.prompt, zlib.crc32(stem.encode()) + base.seed) for stem, each in sources.items()
    }
    omissions, unusable = Omissions(annotations, "chosen pairs"), set[str]()

    def tasks(lacking: Mapping[str, Sequence[str]], wanted: Collection[str]) -> Iterator[Task]:
        for stem, left in lacking.items():
            if stem not in unusable and (own := [each for each in left if each in wanted]):
                (image, pair, category), (prompt, seed) = sources[stem], planned[stem]
                common = writer.request.replace(prompt=prompt, seed=seed, object=category.object)
                try:
                    photo = image.read_photo(inside(images, image.name))
                    if not (area(pair.person) and area(pair.object)):
                        raise Unusable("a box is empty")
                except Unusable as error:
                    unusable.add(stem)
                    omissions.add(error.cause, image.name)
                    omissions.check(len(sources))
                    continue
                for method in own:
                    request = inpaint_request_for(method, common, pair.person, pair.object)
                    yield Task([f"{method}/{stem}"], partial(_submit, photo, request))

    with writer.claim(
        methods,
        planned,
        unused=PERCEPTION_OPTIONS,
        protocol="gecho",
        references={"annotations": file_digest(annotations)[:16]},
        categories=[each.category for each in sources.values()],
    ) as lacking:
        # The adapter's LoRA is merged into the U-Net, so the baseline needs a model of its own.
        writer.make(replace(writer.spec, adapter="none"), tasks(lacking, [INPAINT_BASELINE]))
        writer.make(writer.spec, tasks(lacking, adapted))
        omissions.report(len(sources))
    return writer.summary


def _submit(photo: Image.Image, request: InpaintRequest, pipe: Pipeline) -> Iterator[bytes | None]:
    results = (future.result() for future in [pipe.submit_inpaint(photo, request)])  # it is submitted at once
    return (None if each.flagged else each.to_png() for each in results)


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
