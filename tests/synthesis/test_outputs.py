import json
import re
from collections import Counter
from typing import get_args

import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from hoifast.data.hico import read_hico
from hoifast.synthesis.ledger import Verdict
from hoifast.synthesis.summary import REJECTIONS
from tests.support.browser import page  # noqa: F401
from tests.synthesis.stand_ins import ledger, run

# By object: HICO-DET's category, the verb's number among its 117, and the object's in COCO.
IDS = {"bicycle": (19, 77, 2), "horse": (140, 77, 19), "sports_ball": (496, 45, 37)}


def test_the_ppdm_file_is_where_and_what_qpic_and_gen_vlkt_read(source, out):
    """They open images/train2015/NAME, look a pair's boxes up by position, and drop a box with no area."""
    run(source, out, 60, sampling="uniform", vary_layout=False)
    entries = json.loads((out / "annotations/trainval_hico.json").read_text())
    accepted = [record for record in ledger(out) if record["verdict"] == "accepted"]
    assert [entry["synthesis"] for entry in entries] == [
        {key: record[key] for key in ("source", "seed", "prompt", "scores")} for record in accepted
    ]
    checked = set()
    for entry in entries:
        assert Image.open(out / "images" / "train2015" / entry["file_name"]).size == (48, 32)
        if "cup" in entry["synthesis"]["prompt"]:
            continue
        name = entry["synthesis"]["source"]
        hoi, verb, thing = IDS[name.partition("-")[0]]
        # The painter's boxes, not the source's, counted from 1 and inclusive.
        boxes = [{"bbox": [4, 4, 11, 29], "category_id": 1}, {"bbox": [16, 12, 25, 27], "category_id": thing}]
        links = [{"subject_id": 0, "object_id": 1, "category_id": verb, "hoi_category_id": hoi}]
        if name == "bicycle-0.png":  # its bystander holds a cup
            boxes += [
                {"bbox": [31, 3, 38, 30], "category_id": 1},
                {"bbox": [41, 21, 46, 26], "category_id": 47},
            ]
            links += [{"subject_id": 2, "object_id": 3, "category_id": 37, "hoi_category_id": 298}]
        assert (entry["annotations"], entry["hoi_annotation"]) == (boxes, links)
        checked.add((hoi, len(links)))
    assert checked == {(19, 1), (19, 2), (140, 1), (496, 1)}


def test_pycocotools_gives_full_marks_to_the_boxes_that_were_painted(source, out):
    (source / "pairs.json").write_text(json.dumps(json.loads((source / "pairs.json").read_text())[1:]))
    run(source, out, 10)
    truth, found = COCO(out / "annotations/coco_instances.json"), []
    for image in truth.imgs.values():
        picture = Image.open(out / "images/train2015" / image["file_name"])
        assert picture.size == (image["width"], image["height"])
        name = image["synthesis"]["source"].partition("-")[0].replace("_", " ")
        for channel, label in ("R", "person"), ("B", name):
            x1, y1, x2, y2 = picture.getchannel(channel).getbbox()
            (category,) = truth.getCatIds(catNms=[label])
            box = [x1, y1, x2 - x1, y2 - y1]
            found.append({"image_id": image["id"], "category_id": category, "bbox": box, "score": 1})
    scores = COCOeval(truth, truth.loadRes(found), "bbox")
    scores.evaluate(), scores.accumulate(), scores.summarize()
    assert (len(truth.imgs), len(truth.anns), scores.stats[0]) == (10, 20, pytest.approx(1))


def test_an_image_that_the_user_deletes_leaves_the_annotations_and_the_summary(source, out, caplog):
    run(source, out, 3)
    (out / "images/train2015/synth_0_00000002.png").unlink()
    with caplog.at_level("INFO", "hoifast"):
        tally = run(source, out, 3)
    assert "already has 2 images" in caplog.text
    entries = json.loads((out / "annotations/trainval_hico.json").read_text())
    assert [entry["file_name"] for entry in entries] == ["synth_0_00000001.png", "synth_0_00000003.png"]
    summary = (out / "summary.html").read_text()
    assert "<b>2</b>images, of 3 asked for; 1 deleted" in summary and "<b>2</b>new pairs" in summary
    assert (tally.deleted, tally.photos_used) == (1, {entry["synthesis"]["source"] for entry in entries})


def test_a_rejection_gives_the_threshold_that_it_missed(source, out):
    run(source, out, 6, object_score=0.35, verb_score=0.6)
    summary = (out / "summary.html").read_text()
    assert "The threshold: object score 0.35." in summary and "The threshold: verb score 0.6." in summary


def test_the_summary_in_a_browser(source, out, page):  # noqa: F811
    hostile = "<img src=x onerror=alert(1)>.png"
    (source / "pairs.json").write_text((source / "pairs.json").read_text().replace("horse-0.png", hostile))
    tally = run(source, out, 60, give_up=9)
    page.goto((out / "summary.html").as_uri())

    def rows(table):
        return [
            [cell.strip() for cell in row.split("\t")]
            for row in page.locator(f"#{table} tbody tr").all_inner_texts()
        ]

    assert page.locator(".cards b").all_inner_texts()[:2] == ["60", f"{60 / len(ledger(out)[1:]):.0%}"]
    kept = sum(len(record.get("kept", ())) for record in ledger(out))
    assert rows("bands") == [["1 to 9", "5", "16", str(76 + kept), f"{(76 + kept) / 16:.2f}×"]]
    umbrella = next(row for row in rows("categories") if row[0] == "hold umbrella")
    assert umbrella[1:7] == ["1", "0", "0", "0", "9", "0%"]
    assert "no object" in umbrella[7]
    assert "Given up: 9 rejected in a row" in umbrella[7]
    assert rows("skips") == [[hostile, tally.skipped[hostile]]]
    previews = sum("has_preview" in record for record in ledger(out))
    assert page.evaluate("[...document.images].map(each => each.naturalWidth)") == [48] * (48 + previews)
    missed = page.locator(".rejection", has_text="did not find the object")
    assert missed.locator("img").count() == 6 and "person\xa00.90" in missed.inner_text()
    assert page.locator(".rejection", has_text="withheld the picture").locator("img").count() == 0
    bars = page.evaluate("[...document.querySelectorAll('.tail rect')].map(each => each.y.baseVal.value)")
    assert all(after <= before for after, before in zip(bars[::2], bars[1::2], strict=True))
    assert len(bars) == 10


def test_every_kind_of_rejection_has_an_explanation():
    assert set(get_args(Verdict)) - {"accepted", "skipped"} == REJECTIONS.keys()


def test_the_summary_counts_every_pair_of_the_annotations_though_few_categories_are_drawn(source, out):
    run(source, out, 12, rare_below=2)
    written = Counter(
        f"{pair.category.verb} {pair.category.object}"
        for image in read_hico(out / "annotations/trainval_hico.json")
        for pair in image.pairs
    )
    table = (out / "summary.html").read_text().partition('id="categories"')[2]
    rows = re.findall(r"<th>([a-z ]+)<td>\d+<td>(\d+)<td>(\d+)", table)
    assert Counter({name: int(new) + int(kept) for name, new, kept in rows}) == written
    assert written["ride bicycle"] == 12  # kept, and never drawn


def test_jpeg_images_are_listed_under_their_own_names_and_resume(source, out):
    for count in 2, 3:
        run(source, out, count, image_format="jpeg")
    names = [image.name for image in read_hico(out / "annotations/trainval_hico.json")]
    assert names == [f"synth_0_0000000{number}.jpg" for number in (1, 2, 3)]
    assert {Image.open(out / "images/train2015" / name).format for name in names} == {"JPEG"}
