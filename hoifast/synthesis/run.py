"""A run: draws candidates, has the workers try them, and records the outcomes in the order of the draws."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hoifast.data.hico import Labelled, read_hico
from hoifast.distributed.workers import check_workers, parallel_map
from hoifast.errors import InputError, Option, counted
from hoifast.files import absolute
from hoifast.run_folder import RunFolder
from hoifast.synthesis.draws import DrawOrder
from hoifast.synthesis.export import write_annotations
from hoifast.synthesis.folder import LAYOUT, LEDGER, DatasetFolder, stored_settings
from hoifast.synthesis.ledger import Ledger
from hoifast.synthesis.models import WorkerSpec
from hoifast.synthesis.settings import Settings
from hoifast.synthesis.sources import SourcePhotos
from hoifast.synthesis.summary import write_summary
from hoifast.synthesis.tally import Tally
from hoifast.synthesis.worker import Candidate, Outcome, Worker

log = logging.getLogger(__name__)

MAX_COUNT = 10_000_000
MAX_BAD = 0.02
PREVIEWS_PER_VERDICT = 6
MakeWorker = Callable[[WorkerSpec, Settings], Callable[[Sequence[Candidate]], list[Outcome]]]
OnOutcome = Callable[[Outcome, Tally], None]


def synthesize(
    annotations: str | Path,
    images: str | Path,
    output: str | Path,
    count: int,
    settings: Settings | None = None,
    *,
    batch_size: int = 8,
    max_bad: float = MAX_BAD,
    ray: str | None = None,
    workers: int | None = None,
    progress: OnOutcome | None = None,
    **models: Any,
) -> Tally:
    """Starts or continues the data set in `output`, until it has `count` images or every category has ended.

    `max_bad` is the share of the photos that may be missing or unusable. `models` are `detector`, `scorer`
    and the options of `Pipeline.load`. `progress` is called after each candidate is recorded.
    """
    if not 1 <= count <= MAX_COUNT:
        raise InputError(Option("count"), f" should be from 1 to {MAX_COUNT:,}, not {count}")
    check_workers(ray, workers, models.get("device"))
    spec = WorkerSpec.of(batch_size=batch_size, **models)
    synthesis = Synthesis(annotations, images, output, settings or Settings(), spec, max_bad)
    return synthesis.run(count, Worker.load, batch_size, progress, ray=ray, workers=workers)


class Synthesis:
    """The constructor reads and checks the inputs. It writes and downloads nothing."""

    def __init__(
        self,
        annotations: str | Path,
        images: str | Path,
        output: str | Path | None,
        settings: Settings,
        spec: WorkerSpec,
        max_bad: float = MAX_BAD,
    ) -> None:
        self.output, self.spec = None if output is None else absolute(output), spec
        self.manifest = RunFolder(self.output, LAYOUT).check() if self.output else None
        if settings.verb_score and not spec.scorer:
            raise InputError(Option("verb_score"), " needs a scorer: leave out ", Option("scorer", "none"))
        self.settings = settings.resolved(has_adapter=spec.inpainting.open_adapter() is not None)
        self.order = DrawOrder(read_hico(annotations), self.settings)
        self.photos = SourcePhotos(absolute(images), self.order.names, max_bad)
        self._warned: set[str] = set()

    def forecast(self, count: int) -> Tally:
        """What a run would make if it accepted every candidate. It refuses what `run` would refuse."""
        if self.manifest:
            self._pinned()[1].check(self.manifest)
        return Tally.forecast(self.order, count)

    def run(
        self,
        count: int,
        make_worker: MakeWorker,
        batch_size: int,
        progress: OnOutcome | None = None,
        **where: Any,
    ) -> Tally:
        """`where` is `parallel_map`'s `ray` and `workers`."""
        self.photos.check({})
        if 0 < (most := self.settings.max_per_source * len(self.order.names)) < count:
            cause = f"{counted(len(self.order.names), 'photo')} can make at most {counted(most, 'image')}"
            remedy = "lower ", Option("count"), ", or raise ", Option("max_per_source")
            raise InputError(f"{cause}: ", *remedy, field="count")
        spec, folder = self._pinned()
        with folder.claim():
            tally = self._replay(folder)
            if tally.tried:
                log.info(f"{folder.path} already has {counted(tally.accepted - tally.deleted, 'image')}.")
            chunks = self._chunks(tally, count, batch_size)
            results = parallel_map(partial(make_worker, spec, self.settings), chunks, **where)
            try:
                with closing(results):
                    for outcome in chain.from_iterable(results):
                        if (recorded := self._record(outcome, folder, tally)) and progress:
                            progress(recorded, tally)
                        if tally.accepted >= count:
                            break
            finally:  # also after a failure or an interrupt, so that what there is can be used
                if tally.tried or tally.skipped:
                    write_annotations(folder)
                    write_summary(folder, tally, count)
        return tally

    def _pinned(self) -> tuple[WorkerSpec, DatasetFolder]:
        assert self.output
        has_begun = any(Ledger(self.output / LEDGER)) if self.manifest else False
        stored = stored_settings(self.manifest) if has_begun else {}
        spec = self.spec.pinned(stored, needs_scorer=bool(self.settings.verb_score))
        settings = self.settings.model_dump(exclude={"inpainting"}) | self.settings.inpainting
        settings |= spec.identity() | {"annotations": _digest(self.order.images)}
        return spec, DatasetFolder(self.output, settings, self.order.shares)

    def _replay(self, folder: DatasetFolder) -> Tally:
        """A photo that an earlier run skipped is tried again, in case it has appeared or been replaced."""
        tally, labels = Tally(self.order), {image.name: image for image in self.order.images}
        for record in folder.ledger:
            is_skip = record.verdict == "skipped" and record.source in labels
            is_usable = is_skip and self.photos.is_usable(labels[record.source])
            tally.add(record, is_usable=is_usable, is_deleted=not folder.has(record))
        self.photos.check(tally.skipped)
        if absent := tally.deleted:
            log.warning(f"{absent:,} of its images are no longer in {folder.images}, and get no annotations.")
        return tally

    def _chunks(self, tally: Tally, count: int, size: int) -> Iterator[list[Candidate]]:
        """They carry their source files, so that workers on other machines need no shared disk."""
        draws, size = tally.wanted_draws(), min(size, count - tally.accepted)
        while tally.accepted < count and (chunk := list(islice(draws, size))):
            yield [Candidate(draw, self.photos.read(draw.image.name)) for draw in chunk]

    def _record(self, outcome: Outcome, folder: DatasetFolder, tally: Tally) -> Outcome | None:
        """Returns it with its file's name, or None if an earlier outcome has ruled it out since its draw."""
        record = outcome.record
        if not tally.wants(record.category, record.attempt, record.source):
            return None
        if record.verdict == "accepted":
            record = record.model_copy(update={"file_name": folder.name(tally.accepted + 1)})
        elif outcome.picture and tally.previews[record.verdict] < PREVIEWS_PER_VERDICT:
            record = record.model_copy(update={"has_preview": True})
        folder.add(record, outcome.picture)
        ended = tally.add(record)
        if record.verdict == "skipped":
            log.warning(f"Skipped {record.source}: {record.cause}.")
            self.photos.check(tally.skipped)
        for category in ended:
            log.warning(f"Gave up {category.verb} {category.object}: {tally.rows[category].given_up}.")
        for note in outcome.details.get("warnings", ()):
            if note not in self._warned:
                self._warned.add(note)
                log.warning(note)
        return replace(outcome, record=record)


def _digest(images: Sequence[Labelled]) -> str:
    """A digest of the pairs themselves, so that their file may be saved again in another layout."""
    digest = hashlib.sha256()
    for image in images:
        pairs = [(*map(float, pair.person + pair.object), pair.category.id) for pair in image.pairs]
        digest.update(ascii((image.name, pairs)).encode())
    return digest.hexdigest()[:12]
