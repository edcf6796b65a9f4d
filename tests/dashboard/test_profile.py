import json
import shutil

import profiled
import pytest
from crossing import slow
from dashboard.browsing import state_of
from playwright.sync_api import expect
from recorded import start

import tensorvitals as vitals
from tensorvitals.core.records import pack_timing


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
    expect(card(page, "A step, on average").locator("tbody tr")).to_have_count(1)
    first = card(page, "Layers").get_by_role("link").first
    expect(first).to_have_text(profiled.SLOW_LAYER)
    page.get_by_placeholder("Filter layers").fill("linear")
    expect(card(page, "Layers").locator("tbody tr")).to_have_count(4)
    first.press("Enter")
    page.wait_for_url("**view=layers**")


def test_a_stall_of_one_step_is_read_at_its_step_at_any_zoom(visit, tmp_path):
    writer = start(tmp_path, world_size=1)
    for step in range(4001):
        data = 2.0 if step == 2010 else 0.003 + step % 7 / 1e4
        memory = [2**20 * (100 + step % 50), float("nan")]
        writer.add_timing(pack_timing(step, step, [data, 0, 0, 0.01, 0.02, 0.001, 0], memory))
    writer.close(last_step=4000)
    page = visit(tmp_path, view="profile", run="run")
    times, memory = (card(page, title) for title in ("Parts of a step, ms", "Memory, MiB"))
    box = times.locator(".curve-area").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 2009 / 3999, box["y"] + 5)
    stall = ["step 2,010", "2000 msdata", "10 msforward", "20 msbackward", "1 mstail"]
    expect(times.locator(".curve-readout > *")).to_have_text(stall)

    page.mouse.move(0, 0)
    page.evaluate("location.hash += '&from=2009&to=2030'")
    expect(memory.locator(".curve-x").last).to_have_text("2,030")
    times.locator(".curve-area").press("Home")
    expect(times.locator(".curve-readout")).to_contain_text("3 msdata")
    page.keyboard.press("ArrowRight")
    expect(times.locator(".curve-readout > *")).to_have_text(stall)
    expect(memory.locator(".curve-readout b")).to_have_text("110 MiB")
    page.get_by_role("button", name="All steps").click()
    expect(times.locator(".curve-x").last).to_have_text("4,000")
    assert "from" not in state_of(page)


@pytest.mark.slow
def test_new_steps_keep_the_focus_and_a_layers_link_clears_an_old_filter(visit, runs, tmp_path):
    shutil.copytree(runs / "slow", tmp_path / "slow")
    writer = start(tmp_path, "slow", series=[], resume=True, world_size=1)
    page = visit(tmp_path, view="profile", run="slow", layers="^no such layer", scroll=0)
    times = card(page, "Parts of a step, ms")
    link = card(page, "Layers").get_by_role("link").first
    kept = [times.locator(".curve-area"), page.get_by_text("Timeline for Perfetto"), link]
    for step, element in zip((100, 200, 400), kept, strict=True):
        element.focus()
        writer.add_timing(pack_timing(step, step, [0.04, 0, 0, 0.01, 0.02, 0.001, 0], [1, 1]))
        writer.flush()
        expect(times.locator(".curve-x").last).to_have_text(str(step))
        expect(element).to_be_focused()
    writer.close(last_step=400)
    page.keyboard.press("Enter")
    expect(page.locator(".map [aria-current]")).to_have_text(profiled.SLOW_LAYER)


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
