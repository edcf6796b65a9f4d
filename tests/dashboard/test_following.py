"""Runs that change, or were changed by their disk budget, under a page that is in use."""

import itertools
import shutil
import subprocess
import sys

import pytest
from crossing import slow
from dashboard.browsing import settle, state_of
from playwright.sync_api import expect
from recorded import finding, quick_rows, record, start

import tensorvitals as vitals


@pytest.mark.parametrize("view", ["layers", slow("compare")])
def test_new_steps_leave_the_focus_and_the_cursor_where_they_were(visit, tmp_path, view):
    writers = [start(tmp_path, name, world_size=1) for name in "ab"]
    for writer in writers:
        record(writer, range(10))
        writer.flush()
    page = visit(tmp_path, view=view, run=["a", "b"], layer="stem", **{"from": 0, "to": 50})
    heat_map = page.locator(".heatmap").first
    before = state_of(page)
    heat_map.locator(".cells").focus()
    for key in ("Home", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    for writer in writers:
        record(writer, range(10, 32))
        writer.close(last_step=31)
    expect(heat_map.locator(".ticks")).to_contain_text("30")
    page.keyboard.press("ArrowRight")
    expect(heat_map.locator(".tip")).to_contain_text("step 3")
    assert state_of(page) == before


def live(folder, name="run"):
    writer = start(folder, name, world_size=1)
    record(writer, range(10))
    writer.flush()
    return writer


def test_the_header_shows_a_new_alarm_and_the_ending_and_a_zoom_shows_as_paused(visit, tmp_path):
    writer = live(tmp_path)
    page = visit(tmp_path, view="metrics", **{"from": 2, "to": 5})
    expect(page.locator(".paused")).to_contain_text("nothing after step 5")
    page.get_by_role("button", name="Follow the run").click()
    expect(page.locator(".paused")).to_be_hidden()
    assert state_of(page) == {"view": "metrics", "run": "run"}
    page.go_back()
    expect(page.locator(".chip .badge")).to_have_text(["live"])
    writer.add_finding(finding())
    writer.close("failed", last_step=9)
    expect(page.locator(".chip .badge")).to_have_text(["failed", "new alarm"])
    expect(page.locator(".paused")).to_be_hidden()
    page.get_by_role("link", name="new alarm").click()
    expect(page.locator(".finding h2")).to_have_text("NaN in stem")
    expect(page.locator(".chip .badge")).to_have_text(["failed", "alarm"])


@pytest.mark.slow
def test_a_narrow_header_shows_the_news_of_every_run_without_overlap(visit, page, tmp_path):
    writers = [live(tmp_path, name) for name in ("first", "second", "third")]
    page.set_viewport_size({"width": 900, "height": 700})
    visit(tmp_path, view="metrics", run=["first", "second", "third"])
    for writer in writers[::2]:
        writer.add_finding(finding())
        writer.flush()
    expect(page.locator(".chips .badge")).to_have_text(["live", "new alarm", "+2: new alarm"])
    boxes = [link.bounding_box() for link in page.locator("header a").all()]
    assert all(a["x"] + a["width"] <= b["x"] + 1 for a, b in itertools.pairwise(boxes))
    page.get_by_role("link", name="+2: new alarm").click()
    expect(page.locator("h1")).to_have_text("third")
    for writer in writers:
        writer.close(last_step=9)


@pytest.mark.slow
def test_no_redraw_comes_between_a_press_and_its_release(visit, tmp_path):
    for name in "ab":
        live(tmp_path, name).close(last_step=9)
    page = visit(tmp_path, view="compare", run=["a", "b"])
    for target, expected in (
        (page.get_by_role("link", name="Metrics"), {"view": "metrics"}),
        (page.locator(".chip .name").last, {"run": "b"}),
    ):
        target.hover()
        page.mouse.down()
        page.evaluate("""() => new Promise((resolve) => {
          addEventListener("hashchange", () => setTimeout(resolve, 50));
          location.hash += "&unused=1";
        })""")
        page.mouse.up()
        assert state_of(page).items() >= expected.items()
        settle(page)


@pytest.mark.slow
def test_a_redraw_keeps_the_focus_on_a_link_that_has_no_key(visit, tmp_path):
    writers = [start(tmp_path, name, world_size=1) for name in "ab"]
    for rank, writer in enumerate(writers):
        record(writer, range(10), rank)
        writer.flush()
    page = visit(tmp_path, view="compare", run=["a", "b"])
    page.get_by_role("link", name="Open in Layers").focus()
    for writer in writers:
        record(writer, range(10, 20))
        writer.close(last_step=19)
    expect(page.get_by_label("What was compared")).to_contain_text("0–19")
    expect(page.get_by_role("link", name="Open in Layers")).to_be_focused()


@pytest.mark.slow
def test_a_new_run_is_offered_in_compare_and_a_deleted_one_is_called_deleted(visit, tmp_path):
    folder = tmp_path / "vitals"
    live(folder, "a").close(last_step=9)
    page = visit(folder, view="compare")
    expect(page.locator("main .notice")).to_contain_text("has only one")
    live(folder, "b").close(last_step=9)
    page.get_by_label("Run B").select_option("b")
    expect(page.locator(".verdict .badge")).to_have_text("identical")
    settle(page)
    shutil.rmtree(folder / "a")
    expect(page.locator("main .notice")).to_contain_text("The run a has been deleted")
    expect(page.locator(".damage")).to_be_empty()
    shutil.rmtree(folder)
    expect(page.locator(".chip .badge")).to_have_text(["deleted", "deleted"])


@pytest.mark.slow
def test_the_table_sees_a_kill_that_changes_no_file(visit, tmp_path):
    code = "import sys, tensorvitals as v; r = v.start(dir=sys.argv[1], system=False); input()"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE) as process:
        page = visit(tmp_path, view="runs")
        expect(page.locator("td .badge")).to_have_text("running")
        process.kill()
    expect(page.locator("td .badge")).to_have_text("killed")


@pytest.mark.slow
def test_a_zoom_into_merged_steps_says_so(visit, tmp_path):
    writer = start(tmp_path, world_size=1, disk_budget=20_000)
    for step in range(1500):
        writer.add_rows(quick_rows(step))
        if step % 200 == 0:
            writer.flush()
    writer.close(last_step=1499)
    page = visit(tmp_path, view="layers", layer="stem", **{"from": 101, "to": 102})
    page.locator(".map .cells").press("Home")
    (last,) = vitals.load(tmp_path).stats("stem", signal="output", steps=101)["max"].to_pylist()
    expect(page.locator(".map .tip")).to_contain_text(f"–{last:,.0f}\n")
    expect(page.locator(".map .legend")).to_contain_text("old steps merged")
