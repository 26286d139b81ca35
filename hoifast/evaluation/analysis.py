"""Runs each model once on each image, in batches, and reads the per-image quantities back from the cache."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from hoifast.errors import HoifastError, InputError
from hoifast.evaluation.bootstrap import Values
from hoifast.evaluation.cache import Cache, Stored
from hoifast.evaluation.distances import Array
from hoifast.evaluation.extractors import Clip, Subject, Vectors
from hoifast.evaluation.folders import Entry, ImageSet
from hoifast.evaluation.geometry import RECORD
from hoifast.evaluation.interactions import Interaction
from hoifast.evaluation.models import Instruments
from hoifast.evaluation.retrieval import accuracies, rivals
from hoifast.imaging.masks import read_mask
from hoifast.imaging.reading import read_image
from hoifast.runtime.failures import explained_memory
from hoifast_engines.digests import digest_of


class _Picture:
    """A file is read once, so the bytes that name a result are the bytes that made it."""

    def __init__(self, folder: Path, entry: Entry) -> None:
        self.content = (folder / entry.name).read_bytes()
        self.mask = (folder / entry.mask).read_bytes() if entry.mask else b""
        self.digest, self.mask_digest = (
            hashlib.sha256(each).hexdigest() for each in (self.content, self.mask)
        )

    @cached_property
    def whole(self) -> Image.Image:
        return read_image(self.content)

    @cached_property
    def masked(self) -> Image.Image:
        mask = read_mask(self.mask, self.whole)
        return Image.composite(self.whole, Image.new("RGB", self.whole.size), mask)


class Analysis:
    def __init__(self, instruments: Instruments, cache: Cache, batch_size: int) -> None:
        self.instruments, self.cache, self.batch_size = instruments, cache, batch_size
        self.extractors = instruments.extractors
        self._keys: dict[tuple[Path, str], dict[str, str]] = defaultdict(dict)  # by folder and role, and name

    def analyse(self, images: ImageSet) -> Iterator[int]:
        """Yields how many more are done. Files that cannot be read move to `images.unreadable`."""
        for start in range(0, len(images.entries), self.batch_size):
            batch = images.entries[start : start + self.batch_size]
            waiting: dict[str, dict[str, Subject]] = defaultdict(dict)
            for entry in batch:
                try:
                    self._queue(images.folder, entry, waiting)
                except (InputError, OSError):
                    images.unreadable.append(entry.name)
            for role, subjects in waiting.items():
                with explained_memory("use a smaller --batch-size"):
                    vectors = self.extractors[role](list(subjects.values()))
                self._keep(subjects, vectors, role)
            yield len(batch)
        unreadable = set(images.unreadable)
        images.entries = [entry for entry in images.entries if entry.name not in unreadable]

    def _queue(self, folder: Path, entry: Entry, waiting: dict[str, dict[str, Subject]]) -> None:
        picture, object = _Picture(folder, entry), entry.category.object if entry.category else None
        views = {role: (role, False) for role in self.extractors}
        if "clip" in views:
            views["masked"] = ("clip", bool(entry.mask))
        for view, (role, masked) in views.items():
            facts = picture.digest, masked and picture.mask_digest, role == "body" and object
            key = self._keys[folder, view][entry.name] = digest_of([self.extractors[role].identity, *facts])
            if key not in self.cache:
                waiting[role][key] = Subject(picture.masked if masked else picture.whole, object)

    def _keep(self, keys: Iterable[str], vectors: Vectors, role: str) -> None:
        if role != "body" and not np.isfinite(vectors).all():
            raise HoifastError(f"the --{role} model gave NaN or infinity: give another")
        self.cache.update(dict(zip(keys, vectors, strict=True)))

    def features(self, view: str, images: ImageSet, entries: Sequence[Entry]) -> Stored:
        return Stored(self.cache, [self._keys[images.folder, view][entry.name] for entry in entries])

    def poses(self, images: ImageSet, entries: Sequence[Entry]) -> Values:
        """The fields of `RECORD` that the models at hand can fill."""
        if "body" not in self.extractors or not entries:
            return {}
        records = self.features("body", images, entries)[np.arange(len(entries))].view(RECORD)[:, 0]
        hands = "hands" in self.instruments.names
        return {name: records[name] for name in RECORD.names or () if hands or not name.endswith("_hand")}

    def matches(self, images: ImageSet, entries: Sequence[Entry], group: Iterable[Interaction]) -> Values:
        """CLIP's metrics for the `entries` of one category, which competes with those of its `group`."""
        if "clip" not in self.extractors or not entries:
            return {}
        whole, masked = (self.features(view, images, entries) for view in ("clip", "masked"))
        captions = self._texts([entry.caption or "" for entry in entries])
        category, competing = entries[0].category, dict[str, Array]()
        if category:
            own = self.cache[self._texts([category.prompt]).keys[0]]
            for name, prompts in rivals(category, group).items():
                if name != "r" or prompts:  # one category alone would always be retrieved
                    rows = [self.cache[key] for key in self._texts(list(prompts)).keys]
                    competing[name] = np.reshape(rows, (len(rows), len(own)))
        values: dict[str, list[float]] = defaultdict(list)
        for entry, *keys in zip(entries, whole.keys, masked.keys, captions.keys, strict=True):
            image, inside, caption = (self.cache[key] for key in keys)
            values["clip_distance"].append(1 - float(inside @ caption) if entry.caption else np.nan)
            for name, hit in accuracies(image, inside, own, competing).items() if category else ():
                values[name].append(hit)
        return {name: np.array(column) for name, column in values.items()}

    def _texts(self, texts: Sequence[str]) -> Stored:
        clip = self.extractors["clip"]
        assert isinstance(clip, Clip)
        keys = {text: digest_of([clip.identity, "text", text]) for text in dict.fromkeys(texts)}
        new = sorted(text for text, key in keys.items() if key not in self.cache)
        for start in range(0, len(new), self.batch_size):
            batch = new[start : start + self.batch_size]
            self._keep(map(keys.__getitem__, batch), clip.texts(batch), "clip")
        return Stored(self.cache, [keys[text] for text in texts])
