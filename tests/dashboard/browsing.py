"""Reads a page's state without a race."""

from urllib.parse import parse_qs

from playwright.sync_api import expect


def state_of(page):
    """Return the keys of the URL's fragment. `page.url` is a copy, which lags behind the page."""
    fragment = page.evaluate("location.hash").removeprefix("#")
    return {key: values[0] for key, values in parse_qs(fragment).items()}


def settle(page):
    """Wait until the user's last action is drawn. This does not wait for a live run's new steps."""
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
