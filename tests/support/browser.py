"""A page in headless Chromium. A test file or its conftest imports the fixture `page` from here."""

import shutil
from contextlib import contextmanager

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def open_page(**options):
    """Yields a Playwright page, and fails afterwards if a script threw or the page's policy was broken.

    `options` are those of Playwright's `new_page`, such as `viewport` and `color_scheme`.
    """
    from playwright.sync_api import sync_playwright

    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        opened = browser.new_page(**{"viewport": {"width": 1280, "height": 900}} | options)
        opened.on("pageerror", faults.append)
        opened.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield opened
        browser.close()
    assert not faults


@pytest.fixture
def page():
    """For one test only: while Playwright runs, its event loop keeps `asyncio.run` off this thread."""
    if CHROMIUM is None:
        pytest.skip("needs Chromium on the PATH")
    with open_page() as opened:
        yield opened
