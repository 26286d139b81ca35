"""Makes the benchmark's images: every method's, for every category and seed."""

import logging
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hoifast.distributed.workers import check_workers, parallel_map
from hoifast.errors import InputError
from hoifast.evaluation import OnCount, count
from hoifast.evaluation.interactions import HICO, Interaction
from hoifast.evaluation.manifest import REAL, WITHHELD, Manifest, claimed
from hoifast.evaluation.methods import DEFAULT_METHODS, METHODS, requests_for
from hoifast.evaluation.references import References, write_crops
from hoifast.files import absolute, exists
from hoifast.loading.fingerprints import fingerprint, model_fingerprint
from hoifast.loading.source import DEFAULT_MODEL, Lora, locate
from hoifast.request import Request
from hoifast_engines.storage import atomic_write

log = logging.getLogger(__name__)

PERCEPTION_OPTIONS = "detector", "pose_model", "hand_model", "animal_model"
FILE_OPTIONS = "model", "model_config", *PERCEPTION_OPTIONS


class Job(NamedTuple):
    """One category and seed."""

    stem: str  # CATEGORY/NUMBER
    request: Request
    methods: tuple[str, ...]  # those that have no image yet


@dataclass
class Summary:
    made: int = 0  # by this run
    images: Counter[str] = field(default_factory=Counter)  # by method, with those of earlier runs
    withheld: Counter[str] = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)  # why each missing reference is missing


class Sampler:
    """A process's worker. It returns the files' bytes, so a cluster needs no shared disk."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        from hoifast.pipeline import Pipeline

        self.pipe = Pipeline.load(**options)

    def __call__(self, jobs: Sequence[Job]) -> list[tuple[str, bytes | None]]:
        """Each image's METHOD/CATEGORY/NUMBER, and its PNG unless it was flagged."""
        plans = [requests_for(job.methods, job.request) for job in jobs]
        distinct = [list(dict.fromkeys(plan.values())) for plan in plans]
        futures = [self.pipe.submit_variants(requests) for requests in distinct]
        files = []
        for job, plan, requests, future in zip(jobs, plans, distinct, futures, strict=True):
            results = dict(zip(requests, future.result(), strict=True))
            for method, request in plan.items():
                result, kept = results[request], METHODS[method].round
                # With nothing to guide there is no round 1, and the draft is the method's image.
                index = result.best_round if kept is None else min(kept, len(result.rounds) - 1)
                flagged = result.rounds[index].flagged
                files.append((f"{method}/{job.stem}", None if flagged else result.to_png(round=index)))
        return files

    def close(self) -> None:
        self.pipe.close()


def sample(
    folder: str | Path,
    categories: Sequence[Interaction],
    methods: Sequence[str] = DEFAULT_METHODS,
    numbers: Sequence[int] = range(50),
    *,
    request: Request | None = None,
    references: References | None = None,
    ray: str | None = None,
    workers: int | None = None,
    progress: OnCount | None = None,
    **options: Any,
) -> Summary:
    """Adds what `folder` lacks. `request` has the settings of all images; `options` go to `Pipeline.load`."""
    folder, summary = Path(folder), Summary()
    base = (request or Request("")).replace(prompt="", seed=0, method="pibg")
    check_workers(ray, workers, options.get("device"))
    if unknown := set(methods) - set(METHODS):
        raise InputError(f"there is no method {unknown.pop()!r}: choose among {', '.join(METHODS)}")
    if not base.rounds:
        raise InputError("rounds should be at least 1: for unguided images, use --method plain")
    for each in categories:
        base.replace(prompt=each.prompt)  # refuses one that is too long
    for name in FILE_OPTIONS:  # a cluster's workers start in another folder
        if isinstance(given := options.get(name), str | Path) and given != "mini" and exists(absolute(given)):
            options[name] = absolute(given)
    crops = references.plan(categories) if references else []
    model = options.get("model") or DEFAULT_MODEL
    manifest = Manifest(
        model=Path(model).name if exists(absolute(model)) else str(model),
        request=base,
        networks=_networks(model, options),
        references=references.identity if references else {},
        categories=list(categories),
    )

    def lacking(stem: str) -> tuple[str, ...]:
        done = {m for m in methods for end in (".png", WITHHELD) if (folder / m / (stem + end)).exists()}
        return tuple(method for method in dict.fromkeys(methods) if method not in done)

    with claimed(folder, manifest):
        for each in (each for each in categories if each not in HICO):
            log.info("%s is a category of your own, with the prompt %r.", each.name, each.prompt)
        for done, fault in enumerate(write_crops(crops, folder / REAL), start=1):
            summary.skipped += [fault] if fault else []
            count(progress, "cropping", done, len(crops))

        # Seed by seed, so that a run which is cut short still covers the categories evenly.
        cells = {f"{each.name}/{number:04}": (each, number) for number in numbers for each in categories}
        todo = {stem: left for stem in cells if (left := lacking(stem))}
        total = sum(map(len, todo.values()))
        jobs = (Job(stem, _request(base, *cells[stem]), left) for stem, left in todo.items())
        chunks = _chunks(jobs, options.get("batch_size") or 8)
        with closing(parallel_map(partial(Sampler, options), chunks, ray=ray, workers=workers)) as results:
            for name, content in chain.from_iterable(results):
                with atomic_write(folder / (name + (WITHHELD if content is None else ".png"))) as scratch:
                    scratch.write_bytes(content or b"")
                summary.made += 1
                count(progress, "sampling", summary.made, total)

    for part in (*METHODS, REAL):
        summary.images.update(part for _ in folder.glob(f"{part}/*/*.png"))
        summary.withheld.update(part for _ in folder.glob(f"{part}/*/*{WITHHELD}"))
    return summary


def _request(base: Request, category: Interaction, number: int) -> Request:
    """Categories do not share noise, which would make their images alike, whichever others are chosen."""
    return base.replace(prompt=category.prompt, seed=zlib.crc32(category.name.encode()) + number)


def _chunks(jobs: Iterable[Job], size: int) -> Iterator[list[Job]]:
    rest = iter(jobs)
    return iter(lambda: list(islice(rest, size)), [])


def _networks(model: str | Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """Files count by their content, wherever they lie. Nothing is downloaded to learn a hub model's."""
    checked = options.get("safety_checker", True)
    loras = [Lora.of(each) for each in options.get("loras", ())]
    networks = {
        "--model": str(model),
        "--lora": [[fingerprint(*lora.files)[:16], lora.scale] for lora in loras],
        "--safety-checker": checked,
    }
    if model == "mini" or exists(absolute(model)):
        source = locate(model, task="generate", safety_checker=checked, config=options.get("model_config"))
        networks["--model"] = model_fingerprint(source)[:16]
    for name in PERCEPTION_OPTIONS:
        given, option = options.get(name), "--" + name.replace("_", "-")
        if isinstance(given, str | Path):
            if not absolute(given).is_file():
                raise InputError(f"there is no file {given}: correct {option}, or leave it out")
            networks[option] = fingerprint(absolute(given))[:16]
        else:
            networks[option] = "default" if given is None else type(given).__name__
    return networks
