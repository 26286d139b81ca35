"""Reads and writes HICO-DET's annotations, in fredzzhang's layout and in that of PPDM, QPIC and GEN-VLKT.

Both keep HICO-DET's own coordinates, which count from 1 and include x2 and y2.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from hoifast.boxes import Box, area, iou, overlap
from hoifast.data.categories import CATEGORIES, COCO_IDS, OBJECTS, VERBS, Category, find
from hoifast.data.checks import Omissions, Unusable, checked_box, image_size
from hoifast.errors import InputError
from hoifast.files import load_json
from hoifast.imaging.reading import read_image

log = logging.getLogger(__name__)

Json = dict[str, Any]
OBJECT_NAMES = {number: name for name, number in COCO_IDS.items()}
_VERB_NAMES = dict(enumerate(VERBS, start=1))


@dataclass(frozen=True, slots=True)
class Pair:
    person: Box
    object: Box
    category: Category


@dataclass(frozen=True, slots=True)
class Labelled:
    name: str
    pairs: tuple[Pair, ...]
    size: tuple[int, int] | None = None  # (width, height), which PPDM's files need not state

    @property
    def boxes(self) -> list[tuple[Box, str]]:
        """Each with the name of what it holds. One that several pairs share comes once."""
        ends = (((pair.person, "person"), (pair.object, pair.category.object)) for pair in self.pairs)
        return list(dict.fromkeys(chain(*ends)))

    def read_photo(self, source: Path | bytes) -> Image.Image:
        """Raises `Unusable` if it was scaled or turned since it was labelled, as its boxes would be wrong."""
        try:
            photo = read_image(source, may_turn=self.size is not None)
        except InputError as error:
            raise Unusable("it cannot be read", str(error)) from None
        size = f"{photo.width}×{photo.height}"
        if self.size and self.size != photo.size:
            raise Unusable("it has another size", "{}, but labelled at {}×{}".format(size, *self.size))
        if any(overlap(box, (0, 0, *photo.size)) < area(box) / 2 for box, _ in self.boxes):
            raise Unusable("one of its boxes lies mostly outside it", f"it is {size}")
        return photo


def read_hico(path: str | Path) -> list[Labelled]:
    """Pairs that cannot be used are left out and logged. A file with many of them is refused."""
    return parse_hico(load_json(path), path)


def parse_hico(content: Any, path: str | Path) -> list[Labelled]:
    """As `read_hico`, of the file at `path` whose JSON is `content`."""
    if isinstance(content, list):
        entries: Iterator[_Entry] = map(_from_ppdm, content)
    elif isinstance(content, dict) and "filenames" in content:
        entries = _from_fredzzhang(content)
    else:
        wanted = "a file laid out as instances_train2015.json or trainval_hico.json is"
        raise InputError(f"{path} holds no HICO-DET annotations: give {wanted}")
    images: dict[str, Labelled] = {}
    omissions, done, total, renumbered = Omissions(path, "pairs"), 0, 0, 0
    try:
        for name, stated_size, links in entries:
            if not isinstance(name, str):
                raise TypeError(f"the file name {name!r} is no text")
            pairs, size = [], image_size(*stated_size or (None, None))
            for link in links:
                total += 1
                with omissions.at(name):
                    if name in images:
                        raise Unusable("the image is listed a second time")
                    pairs.append(pair := _pair(link, size))
                    renumbered += link.hoi_id not in (None, pair.category.id)
            images.setdefault(name, Labelled(name, tuple(pairs), size))
            done += 1
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"image {done + 1} of {path} is not laid out as HICO-DET's are ({cause}): correct it"
        ) from None
    omissions.report(total)
    if renumbered:
        log.warning(
            f"{renumbered:,} pairs in {path} have an interaction id that is not HICO-DET's for their verb "
            "and object. The verb and the object decide."
        )
    return list(images.values())


class _Link(NamedTuple):
    """A pair as a file states it, in either layout. None is what the file does not say."""

    person: Sequence[float] | None  # None: the pair points at a box that is not there
    thing: Sequence[float] | None
    subject: str
    verb: str | None
    object: str | None
    hoi_id: int | None  # from 1


_Entry = tuple[str, Sequence[Any] | None, Iterable[_Link]]  # an image's name, size and pairs


def _from_fredzzhang(content: Json) -> Iterator[_Entry]:
    verbs, objects = (
        dict(enumerate(content.get(key) or usual)) for key, usual in (("verbs", VERBS), ("objects", OBJECTS))
    )
    for name, size, entry in zip(content["filenames"], content["size"], content["annotation"], strict=True):
        absent = [None] * len(entry["boxes_h"])
        ids = (entry.get(key) or absent for key in ("verb", "object", "hoi"))
        links = [
            _Link(person, thing, "person", _name(verbs, verb), _name(objects, object), _number(hoi, plus=1))
            for person, thing, verb, object, hoi in zip(entry["boxes_h"], entry["boxes_o"], *ids, strict=True)
        ]
        yield name, size, links


def _from_ppdm(entry: Json) -> _Entry:
    boxes, links = dict(enumerate(entry["annotations"])), []
    for link in entry["hoi_annotation"]:
        person, thing = (boxes.get(int(link[end]), {"bbox": None}) for end in ("subject_id", "object_id"))
        subject, object = (_name(OBJECT_NAMES, each.get("category_id")) for each in (person, thing))
        verb, hoi_id = _name(_VERB_NAMES, link.get("category_id")), _number(link.get("hoi_category_id"))
        links.append(_Link(person["bbox"], thing["bbox"], subject or "person", verb, object, hoi_id))
    return entry["file_name"], (entry.get("width"), entry.get("height")), links


def _number(value: Any, plus: int = 0) -> int | None:
    return None if value is None else int(value) + plus


def _name(names: Mapping[int, str], number: Any) -> str | None:
    return None if number is None else names.get(int(number), f"number {number}")


def _pair(link: _Link, size: tuple[int, int] | None) -> Pair:
    if link.person is None or link.thing is None:
        raise Unusable("subject_id or object_id, which count from 0, names no box")
    if link.subject != "person":
        raise Unusable("the subject is not a person, whose category_id is 1")
    return Pair(_box(link.person, size), _box(link.thing, size), _category(link))


def _category(link: _Link) -> Category:
    """The verb and the object decide, since data sets in this layout number their interactions anew."""
    numbered = CATEGORIES[link.hoi_id - 1] if link.hoi_id and 0 < link.hoi_id <= len(CATEGORIES) else None
    verb = link.verb or (numbered and numbered.verb)
    object = link.object or (numbered and numbered.object)
    if not (verb and object):
        raise Unusable("it has neither a verb and an object nor one of HICO-DET's interaction ids")
    if (named := find(verb, object)) is None:
        raise Unusable("the verb and the object are none of HICO-DET's categories", f"{verb} {object}")
    if numbered and numbered != named and (numbered.object == named.object or not link.verb):
        raise Unusable("the interaction id contradicts the verb or the object, as if one were off by one")
    return named


def _box(numbers: Sequence[float], size: tuple[int, int] | None) -> Box:
    x1, y1, x2, y2 = map(float, numbers)
    if x2 < x1 or y2 < y1:
        raise Unusable("a box ends before it starts, so it is not x1, y1, x2, y2")
    return checked_box((max(x1 - 1, 0), max(y1 - 1, 0), x2, y2), size, "x1, y1, x2, y2")


def _corners(box: Box) -> list[float]:
    return [int(value) if value % 1 == 0 else value for value in (box[0] + 1, box[1] + 1, *box[2:])]


def to_ppdm(image: Labelled) -> Json:
    """One entry of the file's list. Pairs that share a box share its entry."""
    boxes = image.boxes
    links = [
        {
            "subject_id": boxes.index((pair.person, "person")),
            "object_id": boxes.index((pair.object, pair.category.object)),
            "category_id": VERBS.index(pair.category.verb) + 1,
            "hoi_category_id": pair.category.id,
        }
        for pair in image.pairs
    ]
    return {
        "file_name": image.name,
        **(dict(zip(("width", "height"), image.size, strict=True)) if image.size else {}),
        "annotations": [{"bbox": _corners(box), "category_id": COCO_IDS[name]} for box, name in boxes],
        "hoi_annotation": links,
    }


def to_fredzzhang(images: Sequence[Labelled]) -> Json:
    ids = {c: [c.id - 1, OBJECTS.index(c.object), VERBS.index(c.verb)] for c in CATEGORIES}

    def entry(pairs: Sequence[Pair]) -> Json:
        return {
            "boxes_h": [_corners(pair.person) for pair in pairs],
            "boxes_o": [_corners(pair.object) for pair in pairs],
            **{key: [ids[p.category][k] for p in pairs] for k, key in enumerate(("hoi", "object", "verb"))},
        }

    return {
        "filenames": [image.name for image in images],
        "size": [image.size for image in images],
        "annotation": [entry(image.pairs) for image in images],
        "empty": [index for index, image in enumerate(images) if not image.pairs],
        "objects": [name.replace(" ", "_") for name in OBJECTS],
        "verbs": list(VERBS),
        "correspondence": list(ids.values()),
        "rare": [c.id - 1 for c in CATEGORIES if c.train_pairs < 10],
        "non_rare": [c.id - 1 for c in CATEGORIES if c.train_pairs >= 10],
    }


def group_pairs(pairs: Iterable[Pair]) -> list[tuple[Pair, ...]]:
    """HICO-DET boxes a couple anew for each of its verbs. A group is the pairs that match its first one."""
    groups: list[list[Pair]] = []
    for pair in pairs:
        for group in groups:
            first = group[0]
            if first.category.object == pair.category.object and (
                min(iou(first.person, pair.person), iou(first.object, pair.object)) > 0.5
            ):
                group.append(pair)
                break
        else:
            groups.append([pair])
    return [tuple(group) for group in groups]
