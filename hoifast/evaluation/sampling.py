"""SA-HOI's protocol: every method's image, for every category and seed."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hoifast.errors import InputError, NotFinite, Option
from hoifast.evaluation import OnCount
from hoifast.evaluation.interactions import HICO, IN_SPLIT, Interaction
from hoifast.evaluation.manifest import REAL, planned_seed
from hoifast.evaluation.methods import DEFAULT_METHODS, METHODS, checked_methods, requests_for
from hoifast.evaluation.references import References
from hoifast.evaluation.writing import Output, SampleWriter, Summary, Worker, check_count
from hoifast.loading.spec import ModelSpec
from hoifast.request import Request

if TYPE_CHECKING:
    from hoifast.result import Result

log = logging.getLogger(__name__)

_AUTHORS_SPLITS = {"human-animal": "animal", "human-object": "connect", "human-human": "human"}


class WorkItem(NamedTuple):
    """One category and seed."""

    stem: str  # CATEGORY/NUMBER
    request: Request
    methods: Sequence[str]  # those that have no image yet


class GeneratingWorker(Worker):
    def __call__(self, items: Sequence[WorkItem]) -> list[Output]:
        submitted = [(item, *self._submit(item)) for item in items]  # all first, so that they share a batch
        return [output for each in submitted for output in self._outputs(*each)]

    def _submit(self, item: WorkItem) -> tuple[dict[str, list[Request]], list[Future[list["Result"]]]]:
        """The requests of one seed go together, because they share their draft."""
        plan = requests_for(item.methods, item.request)
        return plan, [self.pipe.submit_variants(requests) for requests in _by_seed(plan)]

    def _outputs(
        self, item: WorkItem, plan: dict[str, list[Request]], futures: list[Future[list["Result"]]]
    ) -> list[Output]:
        try:
            finished = [result for future in futures for result in future.result()]
        except NotFinite as error:
            return [Output.failed(f"{method}/{item.stem}", item.request, error) for method in plan]
        results, outputs = dict(zip(chain(*_by_seed(plan)), finished, strict=True)), []
        for method, requests in plan.items():
            candidates, kept = [results[request] for request in requests], METHODS[method].round
            result = max(candidates, key=self._draft_score) if len(candidates) > 1 else candidates[0]
            # With nothing to guide there is no round 1, and the draft is the method's image.
            index = result.best_round if kept is None else min(kept, len(result.rounds) - 1)
            content = None if result.rounds[index].flagged else result.to_png(round=index)
            outputs.append(Output(f"{method}/{item.stem}", content))
        return outputs

    def _draft_score(self, result: "Result") -> float:
        draft = result.rounds[0]
        if draft.image is None:
            return -1.0
        return self.pipe.analyze(draft.image, result.request).score if draft.score is None else draft.score


def _by_seed(plan: Mapping[str, Sequence[Request]]) -> list[list[Request]]:
    groups: dict[int, list[Request]] = {}
    for request in dict.fromkeys(chain(*plan.values())):
        groups.setdefault(request.seed, []).append(request)
    return list(groups.values())


def sample(
    folder: str | Path,
    categories: Sequence[Interaction],
    methods: Sequence[str] = DEFAULT_METHODS["sa-hoi"],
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
    folder, methods = Path(folder), checked_methods(methods, "sa-hoi")
    base = (request or Request("")).replace(prompt="", seed=0, method="pibg")
    if base.rounds == 0:
        raise InputError(
            Option("rounds"), " should be at least 1: for unguided images, use ", Option("method", "plain")
        )
    for each in categories:
        base.replace(prompt=each.prompt)  # refuses one that is too long
    lists = dict.fromkeys(categories, numbers) if seeds is None else _listed(categories, seeds)
    check_count(len(methods) * sum(map(len, lists.values())))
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

    with writer.claim(manifest, methods, planned) as lacking:
        for each in (each for each in categories if each not in HICO):
            log.info("%s is a category of your own, with the prompt %r.", each.name, each.prompt)
        if references:
            references.write(crops, folder / REAL, progress)
        items = (
            WorkItem(stem, base.replace(prompt=planned[stem][0], seed=planned[stem][1]), left)
            for stem, left in lacking.items()
        )
        writer.make(GeneratingWorker, writer.spec, items)
        _link_for_ada_cm(folder, methods)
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
