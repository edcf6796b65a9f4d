import json

import profiled
import pytest
from crossing import slow
from playwright.sync_api import expect

import tensorvitals as vitals


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiled")
    profiled.record(folder)
    profiled.record(folder, "plain", is_profiled=False)
    with vitals.start(dir=folder, name="logged") as run:
        run.log(loss=1.0)
    return folder


def card(page, title):
    return page.locator("section.card", has=page.get_by_role("heading", name=title, exact=True))


def test_the_slow_layer_is_advised_listed_first_and_leads_to_the_layer_map(visit, runs):
    page = visit(runs, view="profile", run="slow")
    expect(card(page, "Advice")).to_contain_text(profiled.SLOW_LAYER)
    expect(card(page, "A step").locator("tbody tr")).to_have_count(1)
    first = card(page, "Layers").get_by_role("link").first
    expect(first).to_have_text(profiled.SLOW_LAYER)
    page.get_by_placeholder("Filter layers").fill("linear")
    expect(card(page, "Layers").locator("tbody tr")).to_have_count(4)
    first.press("Enter")
    page.wait_for_url("**view=layers**")


@pytest.mark.slow
def test_the_timeline_downloads(visit, runs):
    page = visit(runs, view="profile", run="slow")
    with page.expect_download() as download:
        page.get_by_text("Timeline for Perfetto").click()
    events = json.loads(download.value.path().read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::addmm" for event in events) == 3 * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "hint"), [("plain", "run.profile()"), slow("logged", "No step has")]
)
def test_what_is_missing_says_how_to_get_it(visit, runs, run, hint):
    expect(visit(runs, view="profile", run=run).locator("main")).to_contain_text(hint)
