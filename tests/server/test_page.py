"""The page, in headless Chromium."""

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.server.support import KEY, as_file, eventually, image_of
from tests.support.compare import pixel_gap
from tests.support.pipelines import PROMPT

expect.set_options(timeout=60_000)


def fill(page, **options):
    page.locator("details").evaluate("details => details.open = true")
    for name, value in options.items():
        page.locator(f"[name={name}]").fill(str(value))


def downloaded(page):
    expect(page.get_by_role("status")).to_have_text("Done.")
    with page.expect_download() as download:
        page.get_by_text("Download").click()
    return Image.open(download.value.path())


def drag(page, start, end):
    """From and to shares of the photo's sides."""
    page.locator("#photo").scroll_into_view_if_needed()
    box = page.locator("#photo").bounding_box()
    for (x, y), press in (start, page.mouse.down), (end, page.mouse.up):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=3)
        press()


def test_a_visit(page, serve, gate, photo):
    client, addresses = serve(KEY), []
    page.on("request", lambda request: addresses.append(request.url))
    go, alert = page.locator("#go"), page.locator("#error")
    page.goto(client.url)

    for key in "wrong", KEY:
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Connect").click()
        expect(alert).to_have_text("" if key == KEY else "That is not this server's key.")

    # Progress shows, and cancelling reaches the server.
    fill(page, prompt=PROMPT, steps=2, seed=7, rounds=1)
    with gate.shut():
        go.click()
        expect(page.get_by_role("status")).to_contain_text("draft: step")
        page.get_by_role("button", name="Cancel").click()
        eventually(lambda: client.metric("hoifast_images_total", outcome="cancelled") == 1)

    fill(page, size="100x100")
    go.click()
    expect(alert).to_contain_text("multiple of 8")

    # What was cut from a prompt comes back in a warning, as text.
    prompt = "a person riding a horse " * 8 + "<b>x</b>"
    fill(page, prompt=prompt, size="")
    go.click()
    assert pixel_gap(downloaded(page), image_of(client.generate(prompt=prompt, seed=7, rounds=1))) == 0
    expect(page.locator("#warnings")).to_contain_text("<")
    assert page.locator("#warnings b").count() == 0
    result, explanation = (page.locator(name).bounding_box() for name in ("#result", "#explanation"))
    assert explanation["y"] == result["y"] and explanation["x"] > result["x"] + result["width"]
    assert page.locator("#explanation").evaluate("image => image.naturalWidth") > 0

    page.get_by_role("button", name="Refine this").click()
    expect(page.locator("#photo")).to_be_visible()
    go.click()
    assert '"task":"refine"' in downloaded(page).info["hoifast"]

    page.get_by_role("radiogroup", name="Task").get_by_text("Edit").click()
    page.locator("#file").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": as_file(photo)[1]}
    )
    expect(page.locator("#mask")).to_have_attribute("width", "160")
    go.click()
    expect(alert).to_contain_text("Paint over")
    drag(page, (0.25, 0.25), (0.75, 0.25))
    drag(page, (0.25, 0.75), (0.75, 0.75))
    page.get_by_text("Erase").click()
    page.get_by_label("Brush width").fill("20")
    drag(page, (0.25, 0.75), (0.75, 0.75))
    go.click()
    changed = np.argwhere((np.asarray(downloaded(page)) != np.asarray(photo)).any(2))
    # The one stroke that is left runs from (40, 30) to (120, 30), and is 19 px wide.
    np.testing.assert_allclose([changed.min(0), changed.max(0)], [(21, 31), (39, 129)], atol=3)

    page.goto(f"{client.url}/docs")
    expect(page.get_by_role("row", name="control_scale")).to_be_visible()
    assert all(address.removeprefix("blob:").startswith(f"{client.url}/") for address in addresses)
