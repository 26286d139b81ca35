"""SA-HOI's protocol: every method's image, for every category and seed."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from hoifast.data.checks import validated
from hoifast.errors import InputError, Option
from hoifast.evaluation.interactions import HICO, IN_SPLIT, Interaction, by_id, by_name
from hoifast.evaluation.manifest import REAL, planned_seed
from hoifast.evaluation.methods import DEFAULT_METHODS, METHODS, Method, requests_for, sa_hoi_methods
from hoifast.evaluation.references import References
from hoifast.evaluation.writing import SampleWriter, Summary, Task, check_count
from hoifast.files import load_json
from hoifast.request import Request

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline
    from hoifast.result import Result

log = logging.getLogger(__name__)

_AUTHORS_SPLITS = {"human-animal": "animal", "human-object": "connect", "human-human": "human"}
_SeedLists = dict[str, list[Annotated[int, Field(ge=0, lt=2**62)]]]


def sample(
    folder: str | Path,
    categories: Sequence[Interaction],
    methods: Iterable[str | Method] = DEFAULT_METHODS["sa-hoi"],
    numbers: Sequence[int] = range(50),
    *,
    seeds: Mapping[Interaction, Sequence[int]] | None = None,
    request: Request | None = None,
    references: References | None = None,
    **options: Any,
) -> Summary:
    """Adds what `folder` lacks. Each category gets the images that `numbers` names, or else its `seeds`.

    `request` has the settings of all images. `options` are `ray`, `workers`, `progress` and those of
    `Pipeline.load`.
    """
    named, base = sa_hoi_methods(methods), (request or Request("")).replace(prompt="", seed=0, method="pibg")
    if base.rounds == 0:
        remedy = "for unguided images, use ", Option("method", "plain")
        raise InputError(Option("rounds"), " should be at least 1: ", *remedy)
    for each in categories:
        base.replace(prompt=each.prompt)  # refuses one that is too long
    requests_for(named.values(), base)  # and a method's bad constants
    lists = {c.name: numbers for c in categories} if seeds is None else {c.name: seeds[c] for c in seeds}
    if unlisted := [each.name for each in categories if each.name not in lists]:
        raise InputError(Option("seeds"), f" has no list for {unlisted[0]}: add one, or leave it out")
    columns = {each: lists[each.name] for each in categories}
    check_count(len(named) * sum(map(len, columns.values())))
    planned = dict(_plan(columns, listed=seeds is not None))
    options.setdefault("task", "generate")
    writer = SampleWriter(folder, base, **options)
    crops = references.plan(categories) if references else []

    def task(stem: str, left: list[str]) -> Task:
        own = writer.request.replace(prompt=planned[stem][0], seed=planned[stem][1])
        return Task([f"{name}/{stem}" for name in left], partial(_submit, [named[m] for m in left], own))

    with writer.claim(
        list(named),
        planned,
        unused=("adapter", "adapter_lora"),
        seeds="numbered" if seeds is None else "listed",
        references=references.identity if references else {},
        categories=categories,
        method_versions={m.name: m.fingerprint for m in named.values() if m.version or m.name not in METHODS},
    ) as lacking:
        for each in (each for each in categories if each not in HICO):
            log.info("%s is a category of your own, with the prompt %r.", each.name, each.prompt)
        if references:
            references.write(crops, writer.run.path / REAL, writer.progress)
        writer.make(writer.spec, (task(stem, left) for stem, left in lacking.items()))
        _link_for_ada_cm(writer.run.path, list(named))
    return writer.summary


def read_seeds(files: Iterable[str | Path]) -> dict[Interaction, list[int]]:
    """As SA-HOI's authors publish theirs. A key is HICO-DET's id, from 1, or a category's name."""
    seeds: dict[Interaction, list[int]] = {}
    for file in files:
        lists = validated(_SeedLists, load_json(file), file, 'seeds by category: {"140": [7, 42]}', "seeds")
        if not any(lists.values()):
            raise InputError(f"{file} holds no seeds: give another file", field="seeds")
        for key, listed in lists.items():
            try:
                category = by_id(key) if key.isdecimal() else by_name(key)
            except InputError as error:
                raise InputError(f"{file}: ", error.message, field="seeds") from None
            seeds[category] = list(dict.fromkeys([*seeds.get(category, ()), *listed]))
    return seeds


def _plan(lists: Mapping[Interaction, Sequence[int]], listed: bool) -> Iterator[tuple[str, tuple[str, int]]]:
    """Each image's CATEGORY/NUMBER, prompt and seed.

    It goes seed by seed, so that a run which is cut short still covers the categories evenly.
    """
    for row in zip_longest(*lists.values()):
        for category, number in zip(lists, row, strict=True):
            if number is not None:
                seed = planned_seed(category.name, number, listed)
                yield f"{category.name}/{number:04}", (category.prompt, seed)


def _submit(methods: Sequence[Method], request: Request, pipe: Pipeline) -> Iterator[bytes | None]:
    """A `Task.submit`, for one category and seed. The runs that share a draft are submitted together."""
    from hoifast.runtime.jobs import Variant

    plan = {
        method: [Variant(each, method.guide, method.critic, method.score) for each in requests]
        for method, requests in requests_for(methods, request).items()
    }
    by_seed: dict[int, list[Variant]] = {}
    for variant in chain(*plan.values()):
        if variant not in (group := by_seed.setdefault(variant.request.seed, [])):
            group.append(variant)
    futures = {seed: pipe.submit_variants(group) for seed, group in by_seed.items()}

    def draft_score(result: Result) -> float:
        if (draft := result.rounds[0]).image is None:
            return -1.0
        return pipe.analyze(draft.image, result.request).score if draft.score is None else draft.score

    def image_of(method: Method) -> bytes | None:
        results = [futures[v.request.seed].result()[by_seed[v.request.seed].index(v)] for v in plan[method]]
        result = max(results, key=draft_score) if len(results) > 1 else results[0]
        # With nothing to guide there is no round 1, and the draft is the method's image.
        index = result.best_round if method.round is None else min(method.round, len(result.rounds) - 1)
        return None if result.rounds[index].flagged else result.to_png(round=index)

    return map(image_of, methods)


def _link_for_ada_cm(folder: Path, methods: Sequence[str]) -> None:
    """The authors' HOIF script walks SPLIT/METHOD/ID, and needs every category of the split."""
    for split, members in IN_SPLIT.items():
        for method in (each for each in methods if all((folder / each / m.name).is_dir() for m in members)):
            home = folder / "ada-cm" / _AUTHORS_SPLITS[split] / method
            home.mkdir(parents=True, exist_ok=True)
            try:
                for member in members:
                    if not (link := home / str(HICO.index(member) + 1)).exists():
                        link.symlink_to(Path("..", "..", "..", method, member.name))
            except OSError as error:  # some disks have no links, and the samples are complete without them
                log.warning("%s cannot hold the links that ADA-CM's script needs: %s.", home, error.strerror)
                return
