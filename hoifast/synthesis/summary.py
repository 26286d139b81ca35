"""The data set's HTML page: the distribution before and after, acceptance, and a contact sheet."""

import math
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise, zip_longest
from typing import Any

from PIL import ImageDraw

from hoifast.data.categories import CATEGORIES, Category
from hoifast.errors import InputError
from hoifast.imaging.reading import read_image
from hoifast.reports import data_uri, render
from hoifast.synthesis.records import Record
from hoifast.synthesis.store import Store
from hoifast.synthesis.tally import Tally
from hoifast_engines.storage import atomic_write

SUMMARY = "summary.html"
SHEET, THUMBNAIL = 48, 288
BANDS = (1, 10, 50, 200, 1000, math.inf)  # of pairs in the source. HICO-DET calls the first one rare
PERSON_COLOUR, OBJECT_COLOUR = "#0072b2", "#e69f00"


def write_summary(store: Store, tally: Tally, count: int) -> None:
    before, made, kept, images = tally.plan.before, Counter[Category](), Counter[Category](), 0
    for record in store.present():  # as in the annotations, an image that the user deleted does not count
        images += 1
        for total, pairs in (made, record.made), (kept, record.kept):
            total.update(CATEGORIES[id - 1] for _, _, id in pairs)
    after = before + made + kept
    ranked = sorted(before, key=lambda category: (-before[category], category.id))
    page = render(
        "synthesis/summary.html",
        name=store.folder.name,
        settings=store.settings,
        count=count,
        tally=tally,
        images=images,
        made=made,
        kept=kept,
        before=before,
        after=after,
        ranked=ranked,
        decades=len(str(max(after.values()))),
        log=math.log10,
        bands=_bands(before, after),
        verdicts=sum((row.verdicts for row in tally.rows.values()), Counter[str]()),
        sheet=_sheet(store, tally),
    )
    with atomic_write(store.folder / SUMMARY) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def _bands(before: Counter[Category], after: Counter[Category]) -> list[dict[str, Any]]:
    bands = []
    for low, high in pairwise(BANDS):
        if members := [category for category, pairs in before.items() if low <= pairs < high]:
            name = f"{low:,} or more" if high == math.inf else f"{low} to {high - 1}"
            then, now = (sum(pairs[category] for category in members) for pairs in (before, after))
            bands.append({"name": name, "categories": len(members), "before": then, "after": now})
    return bands


def _sheet(store: Store, tally: Tally) -> list[tuple[Record, str]]:
    """The first image of each category, from the rarest, then the second of each, and so on."""
    by_category: dict[Category, list[Record]] = defaultdict(list)
    with_images = [category for category, row in tally.rows.items() if row.verdicts["accepted"]][:SHEET]
    for record in store.present():
        if record.category in with_images and len(by_category[record.category]) < SHEET:
            by_category[record.category].append(record)
    turns = zip_longest(*(by_category[category] for category in with_images))
    sheet = []
    for record in [record for turn in turns for record in turn if record][:SHEET]:
        with suppress(InputError):  # an image that has been damaged since
            sheet.append((record, _thumbnail(store, record)))
    return sheet


def _thumbnail(store: Store, record: Record) -> str:
    image = read_image(store.images / record.labelled.name)
    pen, width = ImageDraw.Draw(image), math.ceil(1.5 * max(image.size) / THUMBNAIL)
    for person, thing, _ in record.made:
        for (x1, y1, x2, y2), colour in (person, PERSON_COLOUR), (thing, OBJECT_COLOUR):
            pen.rectangle((x1, y1, x2 - 1, y2 - 1), outline=colour, width=width)
    return data_uri(image, THUMBNAIL)
