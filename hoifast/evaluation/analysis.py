"""Runs each model once on each image, in batches, and reads the per-image quantities back from the cache."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from hoifast.errors import HoifastError, InputError, Option
from hoifast.evaluation.bootstrap import Values
from hoifast.evaluation.cache import Cache, Stored
from hoifast.evaluation.distances import Array
from hoifast.evaluation.extractors import Embeddings, Subject, Vectors
from hoifast.evaluation.folders import Entry, ImageSet
from hoifast.evaluation.geometry import RECORD
from hoifast.evaluation.interactions import Interaction
from hoifast.evaluation.models import FoundModels
from hoifast.evaluation.retrieval import accuracies, rivals
from hoifast.imaging.masks import draw_boxes, read_mask
from hoifast.imaging.reading import read_image
from hoifast.perception.encoders import ClipEncoder
from hoifast.runtime.failures import explained_failures
from hoifast_engines.digests import digest_of


class _Picture:
    """A file is read once, so that a result is cached under the digest of the very bytes that made it."""

    def __init__(self, folder: Path, entry: Entry) -> None:
        self.folder, self.entry, self.content = folder, entry, (folder / entry.name).read_bytes()
        self.mask = (folder / entry.mask).read_bytes() if entry.mask else b""
        self.digest = hashlib.sha256(self.content).hexdigest()
        self.mask_key = hashlib.sha256(self.mask).hexdigest() if self.mask else entry.boxes

    @cached_property
    def whole(self) -> Image.Image:
        return read_image(self.content)

    @property
    def masked(self) -> Image.Image:
        whole = self.whole
        mask = read_mask(self.mask, whole) if self.mask else draw_boxes(self.entry.boxes, whole.size)
        return Image.composite(whole, Image.new("RGB", whole.size), mask)

    @property
    def region(self) -> Image.Image:
        if self.entry.region is None:
            return self.whole
        return self.whole.crop(draw_boxes([self.entry.region], self.whole.size).getbbox())


class Analysis:
    """An image has a view for each model, and for CLIP also the view "masked"."""

    def __init__(self, found: FoundModels, cache: Cache, batch_size: int) -> None:
        self.found, self.extractors, self.cache, self.batch_size = found, found.extractors, cache, batch_size
        self._keys: dict[tuple[Path, str], dict[str, str]] = defaultdict(dict)  # by folder and view, and name
        self._pending: dict[str, dict[str, Subject]] = defaultdict(dict)  # by model, and key in the cache

    def analyse(self, images: ImageSet) -> Iterator[int]:
        """Yields how many more are done. Files that cannot be read move to `images.unreadable`."""
        for start in range(0, len(images.entries), self.batch_size):
            batch, pictures = images.entries[start : start + self.batch_size], []
            for entry in batch:
                try:
                    self._queue_views(picture := _Picture(images.folder, entry))
                    pictures.append(picture)
                except (InputError, OSError):
                    images.unreadable.append(entry.name)
            self._extract()
            for picture in pictures if "scorer" in self.extractors else ():
                self._queue_pair(picture)  # it needs the boxes that were just found
            self._extract()
            yield len(batch)
        unreadable = set(images.unreadable)
        images.entries = [entry for entry in images.entries if entry.name not in unreadable]

    def _queue_views(self, picture: _Picture) -> None:
        entry = picture.entry
        views: dict[str, tuple[str, str, object]] = {  # the model, what it sees, and what else decides
            **{role: (role, "whole", None) for role in ("clip", "inception", "dino")},
            "masked": ("clip", "masked" if picture.mask_key else "whole", picture.mask_key or None),
            "body": ("body", "region", [entry.region, entry.category and entry.category.object]),
        }
        for view, (role, seen, key_part) in views.items():
            if role in self.extractors and (key := self._uncached(picture, view, role, key_part)):
                self._pending[role][key] = Subject(getattr(picture, seen), entry.category)

    def _queue_pair(self, picture: _Picture) -> None:
        category, body = picture.entry.category, self._keys[picture.folder, "body"][picture.entry.name]
        if category and (key := self._uncached(picture, "scorer", "scorer", [body, category.verb])):
            image = picture.region
            boxes = self.cache[body].view(RECORD)[0]["boxes"] * [*image.size, *image.size]
            found = [] if np.isnan(boxes).any() else boxes.tolist()
            self._pending["scorer"][key] = Subject(image, category, found)

    def _uncached(self, picture: _Picture, view: str, role: str, key_part: object) -> str | None:
        """Notes the view's key in the cache, and returns it if the cache lacks it."""
        key = digest_of([self.extractors[role].identity, picture.digest, key_part])
        self._keys[picture.folder, view][picture.entry.name] = key
        return None if key in self.cache else key

    def _extract(self) -> None:
        while self._pending:
            role, subjects = self._pending.popitem()
            with explained_failures("use a smaller ", Option("batch_size")):
                self._keep(subjects, self.extractors[role](list(subjects.values())), role)

    def _keep(self, keys: Iterable[str], vectors: Vectors, role: str) -> None:
        if role not in ("body", "scorer") and not np.isfinite(vectors).all():
            raise HoifastError(Option(role), " names a model that gave NaN or infinity: give another")
        self.cache.update(dict(zip(keys, vectors, strict=True)))

    def features(self, view: str, images: ImageSet, entries: Sequence[Entry]) -> Stored:
        return Stored(self.cache, [self._keys[images.folder, view][entry.name] for entry in entries])

    def poses(self, images: ImageSet, entries: Sequence[Entry]) -> Values:
        """The fields of `RECORD` that the models at hand can fill."""
        if "body" not in self.extractors or not entries:
            return {}
        records = self.features("body", images, entries)[:].view(RECORD)[:, 0]
        names = [name for name in RECORD.names or () if name != "boxes"]
        return {name: records[name] for name in names if "hands" in self.found.names or "_hand" not in name}

    def verbs(self, images: ImageSet, entries: Sequence[Entry]) -> Values:
        """The built-in HOIF, for the `entries` of one category."""
        if "scorer" not in self.extractors or not entries or not entries[0].category:
            return {}
        return {"hoif_builtin": self.features("scorer", images, entries)[:][:, 0]}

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
        assert isinstance(clip, Embeddings) and isinstance(clip.encoder, ClipEncoder)
        keys = {text: digest_of([clip.identity, "text", text]) for text in dict.fromkeys(texts)}
        new = sorted(text for text, key in keys.items() if key not in self.cache)
        for start in range(0, len(new), self.batch_size):
            batch = new[start : start + self.batch_size]
            self._keep(map(keys.__getitem__, batch), clip.encoder.texts(batch).numpy(force=True), "clip")
        return Stored(self.cache, [keys[text] for text in texts])
