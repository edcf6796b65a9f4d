"""Runs that change, or were changed by their disk budget, under a page that is in use."""

import subprocess
import sys

import pytest
from crossing import slow
from dashboard.browsing import state_of
from playwright.sync_api import expect
from recorded import quick_rows, record, start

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
    expect(page.locator(".map .tip")).to_contain_text(f"over {last + 1:,.0f} steps")
    expect(page.locator(".map .legend")).to_contain_text("old steps merged")
