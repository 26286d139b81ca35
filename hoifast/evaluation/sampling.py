"""SA-HOI's protocol: every method's image, for every category and seed."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hoifast.errors import InputError, NotFinite, Option
from hoifast.evaluation import OnCount
from hoifast.evaluation.interactions import HICO, IN_SPLIT, Interaction
from hoifast.evaluation.manifest import REAL, planned_seed
from hoifast.evaluation.methods import DEFAULT_METHODS, Method, requests_for, sa_hoi_methods
from hoifast.evaluation.references import References
from hoifast.evaluation.writing import Output, SampleWriter, Summary, Worker, check_count
from hoifast.loading.spec import ModelSpec
from hoifast.request import Request

if TYPE_CHECKING:
    from hoifast.result import Result
    from hoifast.runtime.jobs import Variant

log = logging.getLogger(__name__)

_AUTHORS_SPLITS = {"human-animal": "animal", "human-object": "connect", "human-human": "human"}


class WorkItem(NamedTuple):
    """One category and seed."""

    stem: str  # CATEGORY/NUMBER
    request: Request
    methods: Sequence[Method]  # those that have no image yet


class GeneratingWorker(Worker):
    def __call__(self, items: Sequence[WorkItem]) -> list[Output]:
        submitted = [self._submit(item) for item in items]  # all first, so that they share a batch
        return [output for outputs in submitted for output in outputs]

    def _submit(self, item: WorkItem) -> Iterator[Output]:
        """The runs of one seed go together, because they share their draft."""
        from hoifast.runtime.jobs import Variant

        plan = {
            method: [Variant(each, method.guide, method.critic, method.score) for each in requests]
            for method, requests in requests_for(item.methods, item.request).items()
        }
        by_seed: dict[int, list[Variant]] = {}
        for variant in chain(*plan.values()):
            if variant not in (group := by_seed.setdefault(variant.request.seed, [])):
                group.append(variant)
        futures = [self.pipe.submit_variants(group) for group in by_seed.values()]
        return self._outputs(item, plan, list(chain(*by_seed.values())), futures)

    def _outputs(
        self,
        item: WorkItem,
        plan: Mapping[Method, list[Variant]],
        variants: list[Variant],
        futures: list[Future[list[Result]]],
    ) -> Iterator[Output]:
        try:
            results = [result for future in futures for result in future.result()]
        except NotFinite as error:
            yield from (Output.failed(f"{method.name}/{item.stem}", item.request, error) for method in plan)
            return
        for method, own in plan.items():
            candidates = [results[variants.index(variant)] for variant in own]
            result = max(candidates, key=self._draft_score) if len(candidates) > 1 else candidates[0]
            # With nothing to guide there is no round 1, and the draft is the method's image.
            index = result.best_round if method.round is None else min(method.round, len(result.rounds) - 1)
            content = None if result.rounds[index].flagged else result.to_png(round=index)
            yield Output(f"{method.name}/{item.stem}", content)

    def _draft_score(self, result: Result) -> float:
        draft = result.rounds[0]
        if draft.image is None:
            return -1.0
        return self.pipe.analyze(draft.image, result.request).score if draft.score is None else draft.score


def sample(
    folder: str | Path,
    categories: Sequence[Interaction],
    methods: Iterable[str | Method] = DEFAULT_METHODS["sa-hoi"],
    numbers: Sequence[int] = range(50),
    *,
    seeds: Mapping[Interaction, Sequence[int]] | None = None,
    request: Request | None = None,
    references: References | None = None,
    ray: str | None = None,
    workers: int | None = None,
    progress: OnCount | None = None,
    **options: Any,
) -> Summary:
    """Adds what `folder` lacks. `request` has the settings of all images; `options` go to `Pipeline.load`.

    Each category gets the images that `numbers` names, or else one for each of its `seeds`.
    """
    folder, named = Path(folder), sa_hoi_methods(methods)
    base = (request or Request("")).replace(prompt="", seed=0, method="pibg")
    if base.rounds == 0:
        raise InputError(
            Option("rounds"), " should be at least 1: for unguided images, use ", Option("method", "plain")
        )
    for each in categories:
        base.replace(prompt=each.prompt)  # refuses one that is too long
    requests_for(named.values(), base)  # and a method's bad constants
    lists = dict.fromkeys(categories, numbers) if seeds is None else _listed(categories, seeds)
    check_count(len(named) * sum(map(len, lists.values())))
    planned = dict(_plan(lists, listed=seeds is not None))
    writer = SampleWriter(folder, ModelSpec.of(**{"task": "generate"} | options), ray, workers, progress)
    base = writer.continuing(base)
    crops = references.plan(categories) if references else []
    manifest = writer.manifest(
        base,
        unused=("adapter", "adapter_lora"),
        seeds="numbered" if seeds is None else "listed",
        references=references.identity if references else {},
        categories=categories,
    )

    with writer.claim(manifest, list(named), planned) as lacking:
        for each in (each for each in categories if each not in HICO):
            log.info("%s is a category of your own, with the prompt %r.", each.name, each.prompt)
        if references:
            references.write(crops, folder / REAL, progress)
        items = (
            WorkItem(
                stem, base.replace(prompt=planned[stem][0], seed=planned[stem][1]), [named[m] for m in left]
            )
            for stem, left in lacking.items()
        )
        writer.make(GeneratingWorker, writer.spec, items)
        _link_for_ada_cm(folder, list(named))
    return writer.summary


def _listed(
    categories: Sequence[Interaction], seeds: Mapping[Interaction, Sequence[int]]
) -> dict[Interaction, Sequence[int]]:
    by_name = {category.name: listed for category, listed in seeds.items()}
    if unlisted := [each.name for each in categories if each.name not in by_name]:
        raise InputError(
            Option("seeds"), f" has no list for {unlisted[0]}: add one, or leave that category out"
        )
    return {each: by_name[each.name] for each in categories}


def _plan(lists: Mapping[Interaction, Sequence[int]], listed: bool) -> Iterator[tuple[str, tuple[str, int]]]:
    """Each image's CATEGORY/NUMBER, prompt and seed.

    It goes seed by seed, so that a run which is cut short still covers the categories evenly.
    """
    for row in zip_longest(*lists.values()):
        for category, number in zip(lists, row, strict=True):
            if number is not None:
                seed = planned_seed(category.name, number, listed)
                yield f"{category.name}/{number:04}", (category.prompt, seed)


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
