"""A real server, and a real browser in which a console error or outside request fails the test."""

import os
import shutil
import threading
from urllib.parse import urlencode

import pytest
from dashboard.browsing import settle
from playwright.sync_api import expect, sync_playwright

from tensorvitals.dashboard.server import Server

LAPTOP = {"width": 1366, "height": 768}
NO_BACKGROUND_TRAFFIC = ["--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    names = [os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    with sync_playwright() as playwright:
        # With no path, Playwright uses its own download, which `make test` has then installed.
        launched = playwright.chromium.launch(executable_path=path, args=NO_BACKGROUND_TRAFFIC)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """A test that expects a console error takes it out of `page.errors`."""
    context = browser.new_context(viewport=LAPTOP)
    page = context.new_page()
    page.errors = errors = []
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: (errors.append(f"dialog: {dialog.message}"), dialog.dismiss()))
    local = ("http://127.0.0.1:", "file:", "data:", "blob:")
    page.on("request", lambda sent: sent.url.startswith(local) or errors.append(f"to {sent.url}"))
    yield page
    context.close()
    assert errors == []


@pytest.fixture
def serve():
    """Return a function from a folder to its running server."""
    running = []

    def start(folder, **options):
        server = Server(folder, port=0, **options)
        thread = threading.Thread(target=server.serve)
        thread.start()
        running.append((server, thread))
        return server

    yield start
    for server, _ in running:
        server.stop()
    for _, thread in running:
        thread.join()


@pytest.fixture
def visit(serve, page):
    """Return a function that opens a folder at some state, such as view="layers", run=["a"]."""

    def go(folder, **state):
        page.goto(f"{serve(folder).url}#{urlencode(state, doseq=True)}")
        settle(page)
        return page

    return go


@pytest.fixture
def demo(demo_command):
    """A folder that holds the run "demo". Tests must not change it."""
    return demo_command[0]
