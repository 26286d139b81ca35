"""The page on a folder, in headless Chromium."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops
from playwright.sync_api import expect

from hoifast import read_settings
from tests.review.test_review import reviewing
from tests.support.browser import page as page
from tests.support.stand_in import noise, refine


def choices(name):
    return read_settings(f"out/{name}-refined.png").choices


def press(page, *keys, until="Saved."):
    for key in keys:
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_contain_text(until)


def test_a_folder_is_reviewed_by_keyboard_and_on_a_phone(page, stand_in):
    for number, name in enumerate("abc"):
        noise(f"in/{name}.png", number, (4, 3))
        Image.open(f"in/{name}.png").resize((160, 120)).save(f"in/{name}.png")
    refine("in", "-o", "out", "--candidates", "2")
    with reviewing(stand_in) as (client, _):
        page.goto(client.url)
        title = page.locator("#pictures option:checked")
        expect(page.locator(".region b")).to_have_text(["right leg", "left arm"])
        press(page, "1", "ArrowDown", "2")
        assert choices("a") == (2, 1)
        read = "canvas => [...canvas.getContext('2d').getImageData(400, 380, 1, 1).data].slice(0, 3)"
        written = Image.open("out/a-refined.png").getpixel((62, 59))  # where the two regions overlap
        np.testing.assert_allclose(page.locator("#photo").evaluate(read), written, atol=8)

        tile = page.locator(".tiles canvas").first
        width = tile.bounding_box()["width"]
        page.keyboard.press("z")
        assert tile.bounding_box()["width"] > 2 * width
        page.keyboard.press("z")

        page.keyboard.press("ArrowRight")
        expect(page.get_by_role("status")).to_be_empty()
        expect(title).to_have_text("2 of 3 · b-refined.png · repaired")
        expect(page.locator("#review")).to_have_attribute("aria-busy", "false")
        press(page, "u")
        expect(title).to_have_text("1 of 3 · a-refined.png · chosen by eye")
        assert choices("a") == (0, 1) and len(stand_in.loads) == 1

        press(page, "m", until="New candidates")
        expect(page.locator("[aria-current=true] .tiles button")).to_have_count(5)
        before = Image.open("out/a-refined.png").copy()
        press(page, "p", *["ArrowUp"] * 18, *["Shift+ArrowRight"] * 10, "Enter", until="")
        expect(page.locator("[aria-current=true] b")).to_have_text("marked region")
        press(page, "1")
        changed = ImageChops.difference(Image.open("out/a-refined.png"), before).getbbox()
        np.testing.assert_allclose(changed, (70, 7, 122, 26), atol=3)

        page.set_viewport_size({"width": 390, "height": 760})
        box = page.locator("#photo").bounding_box()
        page.locator("#photo").drag_to(
            page.locator("#photo"),
            source_position={"x": box["width"] - 20, "y": 50},
            target_position={"x": 20, "y": 50},
        )
        expect(title).to_contain_text("2 of 3")
        page.reload()
        page.get_by_role("group", name="right leg").get_by_role("button", name="original").click()
        press(page)
        assert choices("b") == (0, 0) and page.evaluate("document.documentElement.scrollWidth") <= 390

        shutil.move(Path("out/b-refined.png"), "gone.png")
        page.keyboard.press("1")
        expect(page.locator("#error")).to_contain_text("Your choice for b-refined.png was not saved.")
        expect(page.get_by_role("button", pressed=True).first).to_contain_text("original")
