"""A run: draws candidates, has the workers try them, and commits the outcomes in the order of the draws."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from hoifast.data.hico import Labelled, read_hico
from hoifast.distributed.workers import check_workers, parallel_map
from hoifast.errors import HoifastError, InputError
from hoifast.files import absolute, exists, inside
from hoifast.synthesis.export import write_annotations
from hoifast.synthesis.models import Models
from hoifast.synthesis.plan import Plan
from hoifast.synthesis.settings import Settings
from hoifast.synthesis.store import Store
from hoifast.synthesis.summary import write_summary
from hoifast.synthesis.tally import Tally
from hoifast.synthesis.worker import Candidate, Outcome, Worker

log = logging.getLogger(__name__)
MakeWorker = Callable[[], Callable[[Sequence[Candidate]], list[Outcome]]]
OnOutcome = Callable[[Outcome, Tally], None]


def synthesize(
    annotations: str | Path,
    images: str | Path,
    output: str | Path,
    count: int,
    settings: Settings | None = None,
    *,
    batch_size: int = 8,
    ray: str | None = None,
    workers: int | None = None,
    progress: OnOutcome | None = None,
    **models: Any,
) -> Tally:
    """Starts or continues the data set in `output`, until it has `count` images or all is given up.

    `models` are `detector` and the options of `Pipeline.load`. `progress` is called after each commit.
    """
    if min(count, batch_size, workers or 1) < 1:
        raise InputError("count, batch_size and workers should each be at least 1")
    check_workers(ray, workers, models.get("device"))
    job = Job.prepare(annotations, images, settings or Settings(), Models(**models))
    make_worker = partial(Worker.load, job.models, job.settings, batch_size)
    return job.run(output, count, make_worker, batch_size, progress, ray=ray, workers=workers)


@dataclass(frozen=True)
class Job:
    plan: Plan
    images: Path
    missing: list[str]  # the source images that are not in that folder
    settings: Settings
    models: Models

    @classmethod
    def prepare(
        cls, annotations: str | Path, images: str | Path, settings: Settings, models: Models
    ) -> "Job":
        settings = settings.resolved(models.has_adapter)
        plan, folder = Plan(read_hico(annotations), settings), absolute(images)
        missing = [name for name in plan.names if not exists(inside(folder, name))]
        return cls(plan, folder, missing, settings, models)

    def store(self, output: str | Path) -> Store:
        own = self.settings.model_dump(exclude={"inpainting"}) | self.settings.inpainting
        return Store(
            absolute(output), own | self.models.identity | {"annotations": _digest(self.plan.images)}
        )

    def run(
        self,
        output: str | Path,
        count: int,
        make_worker: MakeWorker,
        batch_size: int,
        progress: OnOutcome | None = None,
        **where: Any,
    ) -> Tally:
        """`where` is `parallel_map`'s `ray` and `workers`."""
        if len(self.missing) == len(self.plan.names):
            raise InputError(
                f"{self.images} has none of the annotated images, such as {self.missing[0]!r}: "
                "give --images the folder that holds them"
            )
        store, tally = self.store(output), Tally(self.plan, self.settings.give_up)
        results = parallel_map(
            make_worker, self._chunks(tally, count, batch_size), **where
        )  # nothing starts yet
        with store.writing():
            for record in store.records():
                tally.add(record)
            if tally.tried:
                log.info("%s has %s of %s images.", output, f"{tally.accepted:,}", f"{count:,}")
            try:
                with closing(results):
                    _commit(
                        (outcome for chunk in results for outcome in chunk), store, tally, count, progress
                    )
            finally:  # also after a failure, so that what there is can be used
                if tally.tried or tally.skipped:
                    write_annotations(store)
                    write_summary(store, tally, count)
        return tally

    def _chunks(self, tally: Tally, count: int, size: int) -> Iterator[list[Candidate]]:
        """They carry their source files, so that workers on other machines need no shared disk."""
        draws = self.plan.draws(tally.is_open)
        wanted = (draw for draw in draws if tally.wants(draw.pair.category, draw.attempt, draw.image.name))
        size = min(size, count - tally.accepted)
        while tally.accepted < count and (chunk := list(islice(wanted, size))):
            yield [Candidate(draw, self._read(draw.image.name)) for draw in chunk]

    def _read(self, name: str) -> bytes | str:
        path = inside(self.images, name)
        try:
            return path.read_bytes()
        except OSError as error:
            if name in self.missing or isinstance(error, IsADirectoryError):
                return f"it cannot be read ({error.strerror})"
            # Skips are for good, and a disk that has dropped out would make one of every source.
            fault = f"cannot be read ({error.strerror})" if exists(path) else "has vanished during the run"
            raise HoifastError(
                f"{path} {fault}: check its disk and permissions, or remove it; then run the command again"
            ) from None


def _commit(
    outcomes: Iterator[Outcome], store: Store, tally: Tally, count: int, progress: OnOutcome | None
) -> None:
    said: set[str] = set()
    for outcome in outcomes:
        record = outcome.record
        if not tally.wants(record.category, record.attempt, record.source):
            continue  # an outcome before it has ruled it out since it was drawn
        if record.verdict == "accepted":
            record = record.model_copy(update={"file_name": store.name(tally.accepted + 1)})
        store.add(record, outcome.png)
        if record.verdict == "skipped":
            log.warning("Skipped %s: %s.", record.source, record.cause)
        for category in tally.add(record):
            log.warning("Gave up %s %s: %s.", category.verb, category.object, tally.rows[category].given_up)
        for note in outcome.details.get("warnings", ()):
            if note not in said:
                said.add(note)
                log.warning("%s", note)
        if progress:
            progress(Outcome(record, outcome.png, outcome.details), tally)
        if tally.accepted >= count:
            return


def _digest(images: Sequence[Labelled]) -> str:
    """Of the pairs, and not of their file, which may be saved again in any form."""
    digest = hashlib.sha256()
    for image in images:
        pairs = [(*map(float, pair.person + pair.object), pair.category.id) for pair in image.pairs]
        digest.update(ascii((image.name, pairs)).encode())
    return digest.hexdigest()[:12]
