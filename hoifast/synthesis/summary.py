"""The data set's HTML page: the distribution before and after, the rejections, and a contact sheet."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise, zip_longest
from typing import Any

from PIL import Image, ImageDraw

from hoifast.boxes import Box, area
from hoifast.data.categories import CATEGORIES, Category
from hoifast.errors import InputError
from hoifast.files import write_file
from hoifast.imaging.reading import read_image
from hoifast.reports import data_uri, render, thumbnail
from hoifast.synthesis.folder import DatasetFolder
from hoifast.synthesis.labels import MAX_IOU, MIN_INSIDE, MIN_REPAINTED
from hoifast.synthesis.ledger import Record, Verdict
from hoifast.synthesis.tally import Tally

SUMMARY = "summary.html"
MAX_SHOWN, PREVIEW_SIDE = 48, 288
PERSON_COLOUR, OBJECT_COLOUR = "#0072b2", "#e69f00"
BANDS = (0, 1, 10, 50, 200, 1000, math.inf)  # of pairs in the source. HICO-DET calls those under 10 rare
REJECTIONS: dict[Verdict, str] = {
    "no person": "The detector found no person anywhere in the picture.",
    "person outside the mask": f"No person is over {MIN_INSIDE:.0%} inside the mask's bounding box and over "
    f"{MIN_REPAINTED:.0%} repainted.",
    "only a bystander": f"The only person in the repainted area has an IoU over {MAX_IOU} with a bystander.",
    "no object": "The detector did not find the object in the repainted area.",
    "wrong action": "The person and the object are there, but the scorer does not see the action.",
    "object unknown to the detector": "The detector has no class for this object, so nothing was painted.",
    "verb unknown to the scorer": "The scorer cannot judge this verb, so the label could not be confirmed.",
    "flagged by the safety checker": "The safety checker withheld the picture, and no copy of it is kept.",
    "not finite": "Sampling gave NaN or infinity, as extreme settings or half precision can make it do.",
}
Figure = tuple[Record, str]  # with its picture as a data URI


def write_summary(folder: DatasetFolder, tally: Tally, count: int) -> None:
    before, images_of = tally.order.before, Counter[str]()
    made, kept = Counter[Category](), Counter[Category]()
    for record in folder.present():  # as in the annotations, an image that the user removed does not count
        images_of[record.source] += 1
        for total, pairs in (made, record.made), (kept, record.kept):
            total.update(CATEGORIES[id - 1] for _, _, id in pairs)
    rejected: dict[Verdict, list[Figure]] = defaultdict(list)
    for record in folder.ledger:
        if record.has_preview and (path := folder.preview(record)).is_file():
            rejected[record.verdict].append((record, data_uri(path.read_bytes())))
    after = before + made + kept
    ranked = sorted({*after, *tally.rows}, key=lambda category: (-before[category], category.id))
    page = render(
        "synthesis/summary.html",
        name=folder.path.name,
        settings=folder.settings,
        count=count,
        tally=tally,
        images_of=images_of,
        made=made,
        kept=kept,
        before=before,
        after=after,
        ranked=ranked,
        decades=len(str(max(after.values()))),
        log=math.log10,
        bands=_bands(ranked, before, after),
        verdicts=sum((row.verdicts for row in tally.rows.values()), Counter[str]()),
        explanations=REJECTIONS,
        rejected=rejected,
        sheet=_sheet(folder, tally),
    )
    write_file(folder.path / SUMMARY, page.encode(errors="replace"))


def _bands(
    categories: list[Category], before: Counter[Category], after: Counter[Category]
) -> list[dict[str, Any]]:
    bands = []
    for low, high in pairwise(BANDS):
        if members := [category for category in categories if low <= before[category] < high]:
            name = "None" if high == 1 else f"{low:,} or more" if high == math.inf else f"{low} to {high - 1}"
            then, now = (sum(pairs[category] for category in members) for pairs in (before, after))
            bands.append({"name": name, "categories": len(members), "before": then, "after": now})
    return bands


def _sheet(folder: DatasetFolder, tally: Tally) -> list[Figure]:
    """The first image of each category, from the rarest, then the second of each, and so on."""
    by_category: dict[Category, list[Record]] = defaultdict(list)
    with_images = [category for category, row in tally.rows.items() if row.used][:MAX_SHOWN]
    for record in folder.present():
        if record.category in with_images and len(by_category[record.category]) < MAX_SHOWN:
            by_category[record.category].append(record)
    turns = zip_longest(*(by_category[category] for category in with_images))
    sheet = []
    for record in [record for turn in turns for record in turn if record][:MAX_SHOWN]:
        people, objects, _ = zip(*record.made, strict=True)
        with suppress(InputError):  # an image that has been damaged since
            image = read_image(folder.images / record.labelled.name)
            sheet.append((record, data_uri(preview(image, people, objects))))
    return sheet


def preview(image: Image.Image, people: Iterable[Box], objects: Iterable[Box]) -> bytes:
    """A small WebP file, with the boxes drawn in."""
    pen, width = ImageDraw.Draw(marked := image.copy()), math.ceil(1.5 * max(image.size) / PREVIEW_SIDE)
    for boxes, colour in (people, PERSON_COLOUR), (objects, OBJECT_COLOUR):
        for x1, y1, x2, y2 in filter(area, boxes):
            pen.rectangle((x1, y1, x2 - 1, y2 - 1), outline=colour, width=width)
    return thumbnail(marked, PREVIEW_SIDE)
