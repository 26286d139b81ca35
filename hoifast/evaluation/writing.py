"""Fills a folder of samples, under either protocol: what it lacks is made, and nothing else is touched."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hoifast.distributed.workers import check_workers, parallel_map
from hoifast.errors import InputError, NotFinite
from hoifast.evaluation import OnCount, count
from hoifast.evaluation.manifest import (
    LAYOUT,
    REAL,
    WITHHELD,
    Manifest,
    distinct,
    is_damaged_png,
    methods_in,
    shortened,
    stored_request,
)
from hoifast.evaluation.methods import seeds_of
from hoifast.files import write_file
from hoifast.loading.spec import ModelSpec
from hoifast.run_folder import RunFolder

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline

MAX_IMAGES = 200_000  # in one run. All methods on SA-HOI's whole benchmark are 77,550
MAX_FAILURES = 10  # after more, a run in which most images fail gives up
_SAMPLING = {"steps", "sampler", "guidance_scale"}  # every image of a folder stores the same values
_MODEL_DEFAULTS = _SAMPLING | {"guidance_rescale", "prompt_syntax"}  # they depend on the model or the release


class Task(NamedTuple):
    """Images that are sampled together."""

    names: list[str]  # each METHOD/CATEGORY/NAME
    submit: Callable[[Pipeline], Iterable[bytes | None]]  # iterating waits for each PNG. None: it was flagged


class Worker:
    """The pipeline of one process. It returns the files' bytes, so that a cluster needs no shared disk."""

    def __init__(self, spec: ModelSpec) -> None:
        from hoifast.pipeline import Pipeline

        self.pipe = Pipeline.from_spec(spec)
        self.pipe.enable_tuning()

    def __call__(self, tasks: Sequence[Task]) -> list[tuple[str, bytes | NotFinite | None]]:
        submitted = [(names, submit(self.pipe)) for names, submit in tasks]  # all first, to share a batch
        outputs: list[tuple[str, bytes | NotFinite | None]] = []
        for names, images in submitted:
            try:
                outputs += zip(names, list(images), strict=True)
            except NotFinite as error:
                outputs += [(name, error) for name in names]
        return outputs

    def close(self) -> None:
        self.pipe.close()


@dataclass
class Summary:
    made: int = 0  # by this run
    images: Counter[str] = field(default_factory=Counter)  # by method, with those of earlier runs
    withheld: Counter[str] = field(default_factory=Counter)


class SampleWriter:
    def __init__(
        self,
        folder: str | Path,
        request: Any,
        *,
        ray: str | None = None,
        workers: int | None = None,
        progress: OnCount | None = None,
        **options: Any,
    ) -> None:
        """`request` has the settings of all images, and `options` are those of `Pipeline.load`."""
        self.spec, self.progress = ModelSpec.of(**options), progress
        self.run = RunFolder(Path(folder), LAYOUT)
        check_workers(ray, workers, self.spec.device)
        self._map: Callable[..., Any] = partial(parallel_map, ray=ray, workers=workers)
        self.request, self.summary, self._failures = request, Summary(), list[str]()
        self._knows_defaults = False

    @contextmanager
    def claim(
        self,
        methods: Sequence[str],
        planned: dict[str, tuple[str, int]],
        unused: Sequence[str],
        **fields: Any,
    ) -> Iterator[dict[str, list[str]]]:
        """Holds the folder, and yields the methods that each of `planned` still lacks.

        `planned` has a prompt and a seed for each CATEGORY/NAME. `unused` are the keys of the model's
        fingerprint that the protocol ignores, and `fields` go into the manifest.
        """
        self.run.check()
        name, revision = str(self.spec.resolved().name), None
        if methods_in(self.run.path) and (stored := Manifest.read(self.run.path)):
            # A folder that has images keeps to their defaults, and to their hub model's revision.
            self.request = self.request.with_defaults(**stored.request.model_dump(include=_MODEL_DEFAULTS))
            revision = stored.networks.get("revision") if stored.model == name else None
        self.spec = self.spec.pinned(revision)
        networks = {key: each for key, each in self.spec.fingerprint().items() if key not in unused}
        fields["categories"] = distinct(fields["categories"], "name each one once")
        wanted = Manifest(model=name, request=self.request.resolved(), networks=shortened(networks), **fields)

        with self.run.claim(lambda _: wanted.continuing(self.run)):
            self._manifest = wanted.continuing(self.run)
            lacking = {
                stem: left
                for stem, (prompt, seed) in planned.items()
                if (left := [each for each in methods if not self._is_done(each, stem, prompt, seed)])
            }
            self._total = sum(map(len, lacking.values()))
            self.run.write(self._manifest.model_dump(mode="json"))
            yield lacking
        for part in (*methods_in(self.run.path), REAL):
            self.summary.images.update(part for _ in self.run.path.glob(f"{part}/*/*.png"))
            self.summary.withheld.update(part for _ in self.run.path.glob(f"{part}/*/*{WITHHELD}"))
        self._raise_failures()

    def make(self, spec: ModelSpec, tasks: Iterator[Task]) -> None:
        """Runs `tasks` and writes their images. One that fails takes no other with it."""
        chunks = iter(lambda: list(islice(tasks, spec.batch_size or 8)), [])
        with closing(self._map(partial(Worker, spec), chunks)) as results:
            for name, png in chain.from_iterable(results):
                if isinstance(png, NotFinite):
                    self._failures.append(f"{name}: {png}")
                    if len(self._failures) > max(MAX_FAILURES, self.summary.made):
                        self._raise_failures()
                    continue
                if png and not self._knows_defaults:
                    self._record_defaults(png)
                write_file(self.run.path / (name + (".png" if png else WITHHELD)), png or b"")
                self.summary.made += 1
                count(self.progress, "sampling", self.summary.made, self._total)

    def _record_defaults(self, png: bytes) -> None:
        """Only a loaded model knows its defaults, so the manifest learns them from the first image."""
        self._knows_defaults = True
        actual = stored_request(io.BytesIO(png)) or {}
        defaults = {name: actual[name] for name in _MODEL_DEFAULTS}
        request = self._manifest.request.replace(**defaults).resolved()
        self.run.write(self._manifest.model_copy(update={"request": request}).model_dump(mode="json"))

    def _is_done(self, method: str, stem: str, prompt: str, seed: int) -> bool:
        """A file that was cut or damaged is made again. One that is something else is refused."""
        path = self.run.path / method / f"{stem}.png"
        if not path.exists():
            return path.with_suffix(WITHHELD).exists()
        request = stored_request(path)
        expected = {"prompt": prompt, **self._manifest.request.model_dump(include=_SAMPLING)}
        if request and expected.items() <= request.items() and request["seed"] in seeds_of(method, seed):
            return True
        if request == {} and self._manifest.allows_bare_images:
            return True
        if is_damaged_png(path):
            return False
        cause = f"{path} is not this run's image of {prompt!r:.80} with seed {seed}"
        raise self.run.refusal(cause, "move it away")

    def _raise_failures(self) -> None:
        if self._failures:
            raise NotFinite(
                f"{len(self._failures):,} of the images failed and {self.summary.made:,} were written. "
                f"The first was {self._failures[0]}"
            )


def check_count(images: int) -> None:
    if images > MAX_IMAGES:
        raise InputError(
            f"that is {images:,} images, and the limit for one run is {MAX_IMAGES:,}: choose fewer methods, "
            "categories or seeds, and add the rest to the same folder in another run"
        )
