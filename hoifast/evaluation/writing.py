"""Fills a folder of samples, under either protocol: what it lacks is made, and nothing else is touched."""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hoifast.distributed.workers import check_workers, parallel_map
from hoifast.errors import InputError, NotFinite
from hoifast.evaluation import OnCount, count
from hoifast.evaluation.manifest import (
    LAYOUT,
    REAL,
    WITHHELD,
    Manifest,
    distinct,
    methods_in,
    shortened,
    stored_request,
)
from hoifast.evaluation.methods import seeds_of
from hoifast.loading.spec import ModelSpec
from hoifast.request import Sampling
from hoifast.run_folder import RunFolder
from hoifast_engines.storage import atomic_write

R = TypeVar("R", bound=Sampling)

MAX_IMAGES = 200_000  # in one run. All methods on SA-HOI's whole benchmark are 77,550
MAX_FAILURES = 10  # after more, a run in which most images fail gives up
_MODELS_OWN = "steps", "sampler", "guidance_scale"  # a distilled model has its own defaults for these
_ADOPTED = *_MODELS_OWN, "guidance_rescale", "prompt_syntax"  # the last is plain for FLUX and in version 1
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


class Output(NamedTuple):
    """What a worker returns for one image. It holds the bytes, so a cluster needs no shared disk."""

    name: str  # METHOD/CATEGORY/NAME
    png: bytes | None  # None: it was flagged, or it failed
    failure: str | None = None

    @classmethod
    def failed(cls, name: str, request: Sampling, error: NotFinite) -> "Output":
        return cls(name, None, f"{name} ({request.prompt!r:.80}, seed {request.seed}): {error}")


class Worker:
    """The pipeline of one process. A subclass turns a chunk of its work items into `Output`s."""

    def __init__(self, spec: ModelSpec) -> None:
        from hoifast.pipeline import Pipeline

        self.pipe = Pipeline.from_spec(spec)
        self.pipe.enable_tuning()

    def __call__(self, items: Sequence[Any]) -> list[Output]:
        raise NotImplementedError

    def close(self) -> None:
        self.pipe.close()


@dataclass
class Summary:
    made: int = 0  # by this run
    images: Counter[str] = field(default_factory=Counter)  # by method, with those of earlier runs
    withheld: Counter[str] = field(default_factory=Counter)


class SampleWriter:
    def __init__(
        self, folder: Path, spec: ModelSpec, ray: str | None, workers: int | None, progress: OnCount | None
    ) -> None:
        """A folder that has images keeps to its hub model's revision."""
        check_workers(ray, workers, spec.device)
        self.run, self.progress = RunFolder(folder, LAYOUT), progress
        self._map: Callable[..., Any] = partial(parallel_map, ray=ray, workers=workers)
        self.run.check()
        self._stored = stored = Manifest.read(folder) if methods_in(folder) else None
        same_model = stored is not None and stored.model == spec.resolved().name
        self.spec = spec.pinned(stored.networks.get("revision") if stored and same_model else None)
        self.summary, self._total, self._failures = Summary(), 0, list[str]()
        self._knows_model = False

    def continuing(self, request: R) -> R:
        """`request`, with the folder's values where a default depends on the model or the release."""
        if self._stored is None:
            return request
        return request.with_defaults(**self._stored.request.model_dump(include=set(_ADOPTED)))

    def manifest(self, request: Any, *, unused: Sequence[str] = (), **fields: Any) -> Manifest:
        """`unused` are the keys of the model's fingerprint that the protocol has no use for."""
        networks = {name: each for name, each in self.spec.fingerprint().items() if name not in unused}
        fields["categories"] = distinct(fields["categories"], "name each one once")
        return Manifest(
            model=str(self.spec.resolved().name),
            request=request.resolved(),
            networks=shortened(networks),
            **fields,
        )

    @contextmanager
    def claim(
        self, wanted: Manifest, methods: Sequence[str], planned: dict[str, tuple[str, int]]
    ) -> Iterator[dict[str, list[str]]]:
        """Holds the folder, and yields the methods that each of `planned` still lacks.

        `planned` has a prompt and a seed for each CATEGORY/NAME. A refused folder is left as it was.
        """

        def merged(_: object = None) -> Manifest:
            stored = Manifest.read(self.run.path)
            return wanted.continuing(stored, self.run) if stored else wanted

        with self.run.claim(merged):
            self._manifest = merged()
            lacking = {
                stem: left
                for stem, (prompt, seed) in planned.items()
                if (left := [each for each in methods if not self._has(each, stem, prompt, seed)])
            }
            self._total = sum(map(len, lacking.values()))
            self.run.write(self._manifest.model_dump(mode="json"))
            yield lacking
        for part in (*methods_in(self.run.path), REAL):
            self.summary.images.update(part for _ in self.run.path.glob(f"{part}/*/*.png"))
            self.summary.withheld.update(part for _ in self.run.path.glob(f"{part}/*/*{WITHHELD}"))
        self._raise_failures()

    def make(self, worker: type[Worker], spec: ModelSpec, items: Iterable[Any]) -> None:
        """Runs `items` and writes their images. One that fails takes no other with it."""
        rest = iter(items)
        chunks = iter(lambda: list(islice(rest, spec.batch_size or 8)), [])
        with closing(self._map(partial(worker, spec), chunks)) as results:
            for name, content, failure in chain.from_iterable(results):
                if failure:
                    self._failures.append(failure)
                    if len(self._failures) > max(MAX_FAILURES, self.summary.made):
                        self._raise_failures()
                    continue
                if content and not self._knows_model:
                    self._record_models_own(content)
                with atomic_write(self.run.path / (name + (".png" if content else WITHHELD))) as scratch:
                    scratch.write_bytes(content or b"")
                self.summary.made += 1
                count(self.progress, "sampling", self.summary.made, self._total)

    def _record_models_own(self, content: bytes) -> None:
        """Only a loaded model knows its defaults, so the manifest learns them from the first image."""
        self._knows_model = True
        actual = stored_request(io.BytesIO(content)) or {}
        request = self._manifest.request.replace(**{name: actual[name] for name in _ADOPTED}).resolved()
        self.run.write(self._manifest.model_copy(update={"request": request}).model_dump(mode="json"))

    def _has(self, method: str, stem: str, prompt: str, seed: int) -> bool:
        """A file that was cut or damaged is made again. One that is something else is refused."""
        path = self.run.path / method / f"{stem}.png"
        if not path.exists():
            return path.with_suffix(WITHHELD).exists()
        if (request := stored_request(path)) is None and is_cut_png(path):
            return False
        if request == {} and self._manifest.allows_bare_images:
            return True
        expected = {"prompt": prompt, **self._manifest.request.model_dump(include=set(_MODELS_OWN))}
        if (
            not request
            or not expected.items() <= request.items()
            or request["seed"] not in seeds_of(method, seed)
        ):
            raise self.run.refusal(
                f"{path} is not this run's image of {prompt!r:.80} with seed {seed}: move it away, or ",
                self.run.elsewhere,
            )
        return True

    def _raise_failures(self) -> None:
        if self._failures:
            raise NotFinite(
                f"{len(self._failures):,} of the images failed and {self.summary.made:,} were written. "
                f"The first was {self._failures[0]}"
            )


def is_cut_png(path: Path) -> bool:
    """Whether a file that is no sound PNG starts as one, and so is not someone's file of another kind."""
    with path.open("rb") as file:
        return _PNG_SIGNATURE.startswith(file.read(len(_PNG_SIGNATURE)))


def check_count(images: int) -> None:
    if images > MAX_IMAGES:
        raise InputError(
            f"that is {images:,} images, and the limit for one run is {MAX_IMAGES:,}: choose fewer methods, "
            "categories or seeds, and add the rest to the same folder in another run"
        )
