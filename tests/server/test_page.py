"""The page, in headless Chromium."""

import os
import re

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from hoifast import read_settings
from tests.server.support import KEY, as_file, eventually, image_of, let_any_repair_succeed
from tests.support.browser import CHROMIUM, open_page
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT

expect.set_options(timeout=60_000)
DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 760}
TOP, BOTTOM = ((0.25, 0.25), (0.75, 0.25)), ((0.25, 0.75), (0.75, 0.75))
TOP_PIXELS = (
    (21, 31),
    (39, 129),
)  # (y, x). In `photo` it runs from x = 40 to 120 at y = 30, and is 19 px wide.


@pytest.fixture(scope="module")
def tab():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on the PATH")
    with open_page(has_touch=True) as opened:
        yield opened


@pytest.fixture
def page(tab, api):
    """Freshly loaded, with quick settings."""
    tab.set_viewport_size(DESKTOP)
    tab.unroute_all()
    tab.goto(api.url)
    fill(tab, prompt=PROMPT, steps=2, rounds=0)
    return tab


def fill(page, **options):
    expect(page.locator("#studio")).to_be_visible()
    page.locator("#form details").evaluate("details => details.open = true")
    for name, value in options.items():
        page.locator(f"[name={name}]").fill(str(value))


def finished(page):
    expect(page.get_by_role("status")).to_have_text("Done.")
    with page.expect_download() as download:
        page.get_by_text("Download").press("Enter")
    image = Image.open(download.value.path())
    image.name = download.value.suggested_filename
    return image


def run(page):
    page.locator("#go").click()
    return finished(page)


def complaint(page):
    page.locator("#go").click()
    expect(page.locator("#error")).to_be_visible()
    return page.locator("#error").text_content()


def upload(page, task, content):
    page.get_by_role("radiogroup", name="Task").get_by_text(task).click()
    fill(page, steps=2)
    page.locator("#file").set_input_files({"name": "photo", "mimeType": "image/x-any", "buffer": content})


def open_photo(page, task, photo, *format, **options):
    upload(page, task, as_file(photo, *format, **options)[1])
    page.locator("#photo").scroll_into_view_if_needed()


def on_photo(page, x, y):
    """From shares of the photo's sides."""
    box = page.locator("#photo").bounding_box()
    return {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}


def drag(page, start, end):
    page.locator("#photo").scroll_into_view_if_needed()
    for point, press in (start, page.mouse.down), (end, page.mouse.up):
        page.mouse.move(**on_photo(page, *point), steps=3)
        press()


def assert_changed(edited, photo, corners):
    changed = np.argwhere((np.asarray(edited) != np.asarray(photo)).any(2))
    np.testing.assert_allclose([changed.min(0), changed.max(0)], corners, atol=3)


def test_the_page_gives_the_apis_picture_and_loads_nothing_from_elsewhere(page, api):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    page.reload()
    prompt = "a person <b>x</b> riding a horse"
    fill(page, prompt=prompt, steps=2, seed=7, rounds=1)
    assert pixel_gap(run(page), image_of(api.generate(prompt=prompt, seed=7, rounds=1))) == 0
    expect(page.locator("#result dd").first).to_have_text(prompt)
    assert page.locator("#explanation").evaluate("image => image.naturalWidth") > 0
    assert all(address.removeprefix("blob:").startswith(f"{api.url}/") for address in addresses)


def test_progress_shows_and_cancelling_reaches_the_server(page, api, gate):
    before = api.metric("hoifast_images_total", outcome="cancelled")
    fill(page, rounds=1)
    with gate.shut():
        page.locator("#go").click()
        expect(page.get_by_role("status")).to_contain_text("draft: step")
        page.get_by_role("button", name="Cancel").click()
        eventually(lambda: api.metric("hoifast_images_total", outcome="cancelled") == before + 1)
    expect(page.get_by_role("status")).to_have_text("Cancelled.")
    expect(page.locator("#go")).to_be_focused()
    expect(page.locator("#error")).to_be_hidden()


def test_a_refinement_says_what_it_repaired_or_that_nothing_was(page, photo, monkeypatch):
    open_photo(page, "Refine", photo)
    fill(page, prompt="", rounds=1, candidates=1, seed=0)
    assert pixel_gap(run(page), photo) == 0
    expect(page.locator("#summary")).to_have_text("Nothing was repaired.")
    expect(page.locator("#other")).to_be_hidden()

    let_any_repair_succeed(monkeypatch)
    assert pixel_gap(run(page), photo) > 0
    expect(page.locator("#summary")).to_have_text(re.compile(r"^Repaired the (left|right) (arm|leg)"))
    expect(page.locator("#pair figcaption")).to_have_text(["Before", "After: 2. Refine"])


def test_a_refinements_candidates_can_be_chosen_and_downloaded(page, photo):
    open_photo(page, "Refine", photo)
    fill(page, rounds=1, candidates=2, seed=0)
    drag(page, *TOP)
    first = run(page)
    tiles = page.locator(".tiles button")
    own = [tile.get_attribute("aria-pressed") for tile in tiles.all()].index("true")
    images = {}
    for number in 0, 3 - own, own:
        page.keyboard.press(str(number))
        expect(page.locator("#download")).to_have_attribute("href", re.compile("blob:"))
        images[number] = finished(page)
    assert (
        pixel_gap(images[0], photo) == pixel_gap(images[own], first) == 0 < pixel_gap(images[3 - own], first)
    )
    assert_changed(images[3 - own], photo, TOP_PIXELS)


def test_the_history_keeps_every_picture_and_compares_any_two(page):
    first = run(page)
    page.get_by_role("button", name="Reuse seed").click()
    again = run(page)
    fill(page, seed=5, steps=3)
    other = run(page)
    assert pixel_gap(first, again) == 0 < pixel_gap(first, other)
    assert len({first.name, again.name, other.name}) == 3

    page.get_by_role("button", name="1. Generate").click()
    assert pixel_gap(finished(page), first) == 0
    page.get_by_label("Compare with").select_option("3. Generate")
    expect(page.locator("#pair figcaption")).to_have_text(["3. Generate", "1. Generate"])
    expect(page.locator("#pair dt:text-is('Steps') + dd")).to_have_text(["3", "2"])


def test_the_history_outlasts_a_look_at_the_api(page):
    run(page)
    with page.expect_popup() as reference:
        page.get_by_role("link", name="API").click()
    reference.value.close()
    expect(page.get_by_role("button", name="1. Generate")).to_be_visible()


def test_each_task_has_its_own_options_and_a_seed_is_reused_with_all_of_its_form(page, photo):
    page.get_by_role("radiogroup", name="Task").get_by_text("Edit").click()
    expect(page.get_by_label("Steps")).to_have_value("")
    open_photo(page, "Edit", photo)
    fill(page, steps=3, negative_prompt="blur")
    drag(page, *TOP)
    edited = run(page)
    page.get_by_role("button", name="Clear").click()
    fill(page, negative_prompt="", strength=0.5)
    page.get_by_role("radiogroup", name="Task").get_by_text("Generate").click()
    expect(page.get_by_label("Steps")).to_have_value("2")
    expect(page.locator("#options-set")).to_have_text("(2 set)")
    fill(page, prompt="another prompt")

    page.get_by_role("button", name="Reuse seed").click()
    expect(page.locator("#painting")).to_be_visible()
    again = run(page)
    assert read_settings(again.fp).request == read_settings(edited.fp).request
    assert pixel_gap(again, edited) == 0


def test_a_photo_that_was_saved_again_is_asked_for_again(page, photo, tmp_path):
    photo.save(path := tmp_path / "photo.png")
    page.get_by_role("radiogroup", name="Task").get_by_text("Edit").click()
    page.locator("#file").set_input_files(path)
    expect(page.locator("#painting")).to_be_visible()
    photo.resize((80, 60)).save(path)
    os.utime(path, (0, 1))
    assert complaint(page).endswith("choose the photo again.")
    page.locator("#file").set_input_files(path)
    expect(page.locator("#canvas")).to_have_attribute("width", "80")


def test_a_lora_set_is_offered_only_where_the_server_has_some(page):
    def add_a_set(route):
        models = route.fetch().json()
        models["data"][0]["lora_sets"] = ["ink"]
        route.fulfill(json=models)

    expect(page.get_by_label("LoRA set")).to_be_hidden()
    page.route("**/models", add_a_set)
    page.reload()
    fill(page, prompt=PROMPT)
    page.get_by_label("LoRA set").select_option("ink")
    assert "'ink'" in complaint(page)  # which this server does not have


def test_a_long_seed_is_shown_and_reused_whole(page):
    seed = 1234567890123456789
    fill(page, seed=seed)
    assert read_settings(run(page).fp).request.seed == seed
    fill(page, seed="")
    page.get_by_role("button", name=f"Reuse seed {seed}").click()
    expect(page.get_by_label("Seed")).to_have_value(str(seed))


def test_a_bad_option_is_shown_even_if_options_is_closed(page):
    fill(page, steps=500)
    page.get_by_text("Options").click()
    assert re.fullmatch(r"“Steps”: .*100\.", complaint(page))
    expect(page.get_by_label("Steps")).to_be_focused()


def test_an_edit_lands_where_it_was_painted_on_a_turned_webp(page, photo):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    open_photo(page, "Edit", photo.transpose(Image.Transpose.ROTATE_90), "WEBP", exif=exif, lossless=True)
    drag(page, *TOP)
    assert_changed(run(page), photo, TOP_PIXELS)


def test_a_second_finger_paints_nothing(page, photo):
    open_photo(page, "Edit", photo)
    touch = page.context.new_cdp_session(page)
    start, end = (
        [on_photo(page, *first) | {"id": 0}, on_photo(page, *second) | {"id": 1}]
        for first, second in zip(TOP, BOTTOM, strict=True)
    )
    page.locator("#canvas").evaluate("canvas => canvas.style.touchAction = 'none'")  # or it may be a pinch
    for kind, points in ("Start", start[:1]), ("Start", start), ("Move", end), ("End", []):
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    assert_changed(run(page), photo, TOP_PIXELS)


def test_erasing_leaves_no_rim_and_undo_takes_back_a_stroke_or_a_clearing(page, photo):
    open_photo(page, "Edit", photo)
    drag(page, *TOP)
    for brush in "Object's place", "Erase":
        page.get_by_text(brush).click()
        drag(page, *BOTTOM)
    drag(page, *TOP)
    for button in "Undo", "Clear", "Undo":
        page.get_by_role("button", name=button).click()
    assert_changed(run(page), photo, TOP_PIXELS)


def test_an_edit_can_be_made_by_keyboard_alone(page, photo):
    page.get_by_label("Prompt", exact=True).press("Enter")
    finished(page)
    page.get_by_role("button", name="Edit this").press("Enter")
    expect(page.locator("#canvas")).to_have_attribute("width", "128")
    before = finished(page)
    fill(page, steps=2)
    page.locator("#file").press("Tab")
    for key in ["ArrowUp"] * 10 + ["Shift+ArrowRight"] * 10:
        page.keyboard.press(key)
    for _ in "brush", "width", "undo", "clear", "prompt":
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#summary")).to_have_text("Repainted the masked area.")
    assert_changed(finished(page), before, [(31, 56), (46, 97)])


def test_the_key_is_asked_for_again_after_a_401_and_the_work_is_kept(tab, serve):
    client = serve(KEY)
    tab.goto(client.url)

    def connect(key):
        tab.get_by_label("API key").fill(key)
        tab.get_by_role("button", name="Connect").click()

    connect("wrong")
    expect(tab.locator("#connection")).to_have_text("That is not this server's key.")
    tab.route("**/models", lambda route: route.fulfill(status=503, json={"error": {"code": "starting"}}))
    connect(KEY)
    expect(tab.locator("#model")).to_have_text("Waiting for the model…")
    expect(tab.locator("#connection")).to_be_hidden()
    tab.unroute("**/models")
    fill(tab, prompt=PROMPT, steps=2, rounds=0)
    # As if the server's key had changed.
    tab.route(
        "**/generations", lambda route: route.continue_(headers={"content-type": "application/json"}), times=1
    )
    tab.locator("#go").click()
    connect(KEY)
    expect(tab.locator("#login")).to_be_hidden()
    assert read_settings(run(tab).fp).request.prompt == PROMPT


def test_on_a_phone_the_result_comes_into_view_and_nothing_is_too_wide(page, api, photo):
    page.set_viewport_size(PHONE)
    open_photo(page, "Edit", photo.resize((60, 240)))
    for part in "#canvas", "#go":
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    open_photo(page, "Edit", photo)
    expect(page.locator("#canvas")).to_have_attribute("width", "160")
    page.locator("#go").click()
    for figure in "#other img", "#result img":
        expect(page.locator(figure)).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.goto(f"{api.url}/docs")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_errors_speak_of_what_is_on_the_screen(page, photo):
    fill(page, size="100x100")
    assert complaint(page) == "“Size” should be a multiple of 8, not 100."
    upload(page, "Edit", b"no picture")
    expect(page.locator("#error")).to_contain_text("not a picture")
    assert complaint(page) == "Choose a photo first."

    open_photo(page, "Edit", photo)
    fill(page, object="cup")
    assert complaint(page) == "“Prompt” does not mention “Object”: add it there, or clear “Object”."
    fill(page, object="  ")
    page.get_by_text("Object's place").click()
    drag(page, *TOP)
    assert complaint(page).startswith("“Object's place” needs “Object”")
    page.route("**/edits", lambda route: route.abort())
    assert complaint(page).startswith("The server cannot be reached.")


def test_a_flagged_picture_is_explained_and_not_shown(page, mini, monkeypatch):
    monkeypatch.setattr(mini.models.primary, "safety", lambda images: [True] * len(images))
    assert complaint(page).startswith("The safety checker flagged the picture")
    expect(page.locator("#outcome")).to_be_hidden()


def test_the_reference_shows_each_endpoints_own_defaults_and_all_answers(page, api):
    page.goto(f"{api.url}/docs")
    for name, method in ("generations", "pibg+resample"), ("refinements", "resample"):
        row = page.locator(f"[id='/v1/images/{name}'] tr", has=page.get_by_text("method", exact=True))
        expect(row.locator("td").nth(2)).to_have_text(f'"{method}"')
    assert all(page.locator("td:last-child").all_text_contents())
    targets = page.locator("a[href^='#']").evaluate_all("links => links.map(link => link.hash.slice(1))")
    assert {"Images", "Picture", "Completed", "Step", "ErrorBody"} <= set(targets)
    assert page.evaluate("ids => ids.every(id => document.getElementById(id))", targets)
