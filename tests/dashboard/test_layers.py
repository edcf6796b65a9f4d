"""The Layers view, in a real browser."""

import re
import subprocess
import sys

import numpy as np
import pytest
from dashboard.browsing import settle, state_of
from playwright.sync_api import expect
from recorded import finding, quick_rows, rows_of, start

from tensorvitals.core.records import ROW, HistogramRecord, SeriesKey, UnitActivity

HOSTILE = "<img src=x onerror=alert(1)>%{x}"
NAMES = ["stem", "block.attn", "block.mlp", "block", HOSTILE]
SERIES = [
    *(SeriesKey(name, "output", 0, "train") for name in NAMES),
    SeriesKey("stem.weight", "weight", 0, "train"),
    SeriesKey(f"{HOSTILE}.{HOSTILE}", "weight", 0, "train"),
    SeriesKey(f"{HOSTILE}.bias", "weight", 0, "train"),
]
LINES = ["stem", "block", "attn", "mlp", HOSTILE]
STEPS, NAN_STEP, SPIKE_STEP = 3000, 1501, 701
NAN_COLOR, SPIKE_COLOR = [242, 86, 13], [77, 16, 128]

# For each line, the x of the canvas's pixels that have a colour, as a share of its width.
PIXELS = """([color, lines]) => {
  const canvas = document.querySelector(".map canvas");
  return Array.from({ length: lines }, (_, line) => {
    const y = Math.floor(((line + 0.2) * canvas.height) / lines);
    const { data } = canvas.getContext("2d").getImageData(0, y, canvas.width, 1);
    const xs = [...Array(canvas.width).keys()];
    return xs.filter((x) => color.every((c, i) => data[4 * x + i] === c))
      .map((x) => x / canvas.width);
  });
}"""


def rows(steps, series=SERIES):
    one = np.frombuffer(rows_of(0, [[-1.0, 2.0]] * len(series)), ROW)
    block = np.tile(one, (len(steps), 1))
    block["step"] = np.array(steps)[:, None]
    return block


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    block = rows(range(STEPS))
    block["nans"][NAN_STEP, 1] = 1
    block["rms"][SPIKE_STEP, 2] *= 100
    writer = start(folder, series=SERIES, world_size=1)
    writer.add_rows(block.tobytes())
    writer.add_detail(HistogramRecord(0, 1, np.array([508, 1532], np.int16), np.array([5, 6])))
    active = np.array([0, 0.5, 1], np.float32)
    writer.add_detail(UnitActivity(0, 1, 32, active, active))
    message = "NaN in block.attn\nmodel.py:31   weights = scores.softmax(-1)"
    writer.add_finding(finding(step=NAN_STEP, where="block.attn", message=message))
    writer.add_finding(finding(step=NAN_STEP + 9, where=HOSTILE, message=HOSTILE, advice=HOSTILE))
    writer.close("finished", last_step=None)
    return folder


def labels(page):
    return page.locator(".map .labels a")


def test_one_step_events_show_in_their_row_and_in_the_row_that_folds_it(visit, runs):
    page = visit(runs, view="layers")
    expect(labels(page)).to_have_text(LINES)
    nans, spikes = (page.evaluate(PIXELS, [color, 5]) for color in (NAN_COLOR, SPIKE_COLOR))
    assert [len(xs) >= 4 for xs in nans] == [False, False, True, False, False]
    assert [len(xs) >= 2 for xs in spikes] == [False, False, False, True, False]
    assert np.mean(nans[2]) == pytest.approx(NAN_STEP / STEPS, abs=0.005)
    assert np.mean(spikes[3]) == pytest.approx(SPIKE_STEP / STEPS, abs=0.005)

    page.get_by_label("Parts of block").click()
    expect(labels(page)).to_have_text(["stem", "block", HOSTILE])
    assert not any(page.evaluate(PIXELS, [SPIKE_COLOR, 3]))
    assert page.evaluate(PIXELS, [NAN_COLOR, 3])[1]
    page.get_by_label("Folded").select_option("unusual")
    page.reload()
    settle(page)
    expect(labels(page)).to_have_text(["stem", "block", HOSTILE])
    for color in (NAN_COLOR, SPIKE_COLOR):
        assert [bool(xs) for xs in page.evaluate(PIXELS, [color, 3])] == [False, True, False]

    page.get_by_label("Filter layers").fill("^st|xyz")
    expect(labels(page)).to_have_text(["stem"])
    page.get_by_label("Filter layers").fill("xyz")
    expect(page.get_by_text("No layer's name matches")).to_be_visible()


@pytest.mark.slow
def test_a_drag_zooms_to_single_steps_and_the_keys_reach_every_cell(visit, runs):
    page = visit(runs, view="layers")
    cells = page.locator(".map .cells")
    box = cells.bounding_box()
    page.mouse.move(box["x"] + 0.45 * box["width"], box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.55 * box["width"], box["y"] + 5, steps=3)
    page.mouse.up()
    expect(page).to_have_url(re.compile("from="))
    first, last = (int(state_of(page)[key]) for key in ("from", "to"))
    assert (first, last) == pytest.approx((1350, 1650), abs=12)
    settle(page)

    tens, ones = divmod(NAN_STEP - first, 10)
    for key in ["Home", "ArrowDown", "ArrowDown", *["Shift+ArrowRight"] * tens]:
        page.keyboard.press(key)
    for _ in range(ones):
        page.keyboard.press("ArrowRight")
    expect(page.locator(".map .readout")).to_contain_text("block.attn, step 1,501\nholds NaN")
    page.keyboard.press("Enter")
    expect(page.locator(".panel h2")).to_have_text("block.attn")
    page.keyboard.press("+")
    assert int(state_of(page)["to"]) - NAN_STEP == pytest.approx((last - first) / 4, abs=1)
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Space")
    expect(labels(page)).to_have_text(["stem", "block", HOSTILE])
    page.keyboard.press("0")
    assert "from" not in state_of(page)


@pytest.mark.slow
def test_keys_that_come_before_the_server_answers_all_count(visit, runs):
    page = visit(runs, view="layers", **{"from": 1000, "to": 1399})
    held = []
    page.route("**/layers/map?*", lambda route: held.append(route))
    page.locator(".map .cells").focus()
    for key in ("End", "+", "+"):
        page.keyboard.press(key)
    assert [state_of(page)[key] for key in ("from", "to")] == ["1349", "1449"]
    for key in ("ArrowDown", "Space", "0"):
        page.keyboard.press(key)
    assert "from" not in state_of(page)
    page.unroute_all()
    expect(labels(page)).to_have_text(["stem", "block", HOSTILE])
    expect(page.locator(".map .cells")).to_be_focused()


def test_a_findings_link_opens_its_layer_with_the_source_line(visit, runs):
    link = {"layer": "block.attn", "step": NAN_STEP, "signal": "weight", "seek": 1}
    page = visit(runs, view="layers", **link)
    panel = page.locator(".panel")
    expect(panel.locator("pre")).to_contain_text("model.py:31")
    expect(page.get_by_label("Signal")).to_have_value("output")
    expect(page.locator(".map [aria-current]")).to_have_text("attn")
    expect(panel.locator(".units")).to_contain_text("1 of 3 silent")
    for part in (".map .rule", ".map .chosen", ".panel .curve", ".histograms canvas"):
        expect(page.locator(part)).to_be_in_viewport()
    page.get_by_label("Close the layer").click()
    expect(panel).to_be_hidden()


@pytest.mark.slow
def test_a_link_keeps_its_signal_and_folding_with_a_layer_open(visit, runs):
    page = visit(runs, view="layers", layer="block.attn", signal="weight")
    expect(page.locator(".panel h2")).to_have_text("block.attn")
    expect(page.get_by_label("Signal")).to_have_value("weight")
    for folding in ({"fold": "block"}, {"levels": 1}):
        page = visit(runs, view="layers", layer="block.attn", **folding)
        expect(labels(page)).to_have_text(["stem", "block", HOSTILE])


@pytest.mark.slow
def test_minus_stays_within_the_run_and_a_double_click_only_resets(visit, runs):
    page = visit(runs, view="layers", **{"from": 2000, "to": 2999})
    cells = page.locator(".map .cells")
    cells.press("End")
    cells.press("-")
    assert [state_of(page)[key] for key in ("from", "to")] == ["999", "2999"]
    cells.press("-")
    assert "to" not in state_of(page)
    settle(page)

    page.clock.install()
    for zoom in ("+", "0"):
        cells.press(zoom)
        settle(page)
        cells.dblclick()
        page.clock.run_for(1000)
        assert not {"to", "layer"} & set(state_of(page))
    cells.click()
    page.clock.run_for(1000)
    assert "layer" in state_of(page)


@pytest.mark.slow
@pytest.mark.parametrize("across", [0.1, 0.95])  # the opened panel covers the second
def test_a_slow_double_click_closes_the_layer_that_it_opened(visit, runs, across):
    page = visit(runs, view="layers", **{"from": 2000, "to": 2999})
    box = page.locator(".map .cells").bounding_box()
    page.mouse.click(box["x"] + across * box["width"], box["y"] + 60)
    expect(page.locator(".panel")).to_be_visible()
    settle(page)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.locator(".panel")).to_be_hidden()
    assert not {"to", "layer", "step"} & set(state_of(page))


def test_names_stay_text(visit, runs):
    page = visit(runs, view="layers", layer=HOSTILE)
    expect(page.locator(".panel h2")).to_have_text(HOSTILE)
    expect(page.locator(".panel .curve-notes").last).to_contain_text(HOSTILE)
    page.locator(".map .chosen").hover(force=True)
    expect(page.locator(".map .tip")).to_contain_text(HOSTILE)
    expect(page.locator("img")).to_have_count(0)


@pytest.mark.slow
def test_a_large_model_opens_folded_and_scrolls_to_a_linked_layer(visit, tmp_path):
    names = [f"h.{block}.part{part}" for block in range(200) for part in range(10)]
    series = [SeriesKey(name, "output", 0, "train") for name in names]
    writer = start(tmp_path, series=series, world_size=1)
    writer.add_rows(rows(range(4), series).tobytes())
    writer.close("finished", last_step=None)
    page = visit(tmp_path, view="layers", layer="h.170.part3")

    expect(page.locator(".map [aria-current]")).to_be_in_viewport()
    expect(page.get_by_label("Parts of h.171")).to_have_attribute("aria-expanded", "false")
    assert labels(page).count() < 60

    page.get_by_label("Parts of h.170", exact=True).click()
    page.locator(".map .scroller").evaluate("(one) => one.scrollTo(0, 13 * 40)")
    page.wait_for_function("() => location.hash.includes('scroll=40')")
    page.reload()
    expect(labels(page).first).to_have_text("39")  # the first line is "h"
    assert state_of(page)["fold"] == "h.170"


@pytest.mark.slow
def test_a_live_update_keeps_the_zoom_and_a_rank_can_be_picked(visit, tmp_path):
    writers = [start(tmp_path, series=SERIES, rank=rank, world_size=2, job="a") for rank in (0, 1)]
    for writer in writers:
        writer.add_rows(rows(range(20)).tobytes())
        writer.flush()
    page = visit(tmp_path, view="layers", **{"from": 10, "to": 39})
    for rank, writer in enumerate(writers):
        block = rows(range(20, 60))
        block["nans"][19, 0] = rank
        writer.add_rows(block.tobytes())
        writer.close("finished", last_step=None)

    expect(page.locator(".map .ticks span").last).to_have_text(re.compile(r"^3\d$"))
    page.wait_for_function(f"(given) => ({PIXELS})(given)[0].length", arg=[NAN_COLOR, 5])
    assert min(page.evaluate(PIXELS, [NAN_COLOR, 5])[0]) == pytest.approx(29 / 30, abs=0.005)
    page.get_by_label("Rank", exact=True).select_option("0")
    settle(page)
    assert not any(page.evaluate(PIXELS, [NAN_COLOR, 5]))


@pytest.mark.slow
def test_what_is_missing_is_explained(visit, tmp_path):
    (tmp_path / "log.csv").write_text("step,loss\n0,1.0\n1,0.5\n")
    writer = start(tmp_path, world_size=1)
    writer.add_rows(quick_rows(0))
    gap = {"name": "", "signal": "update", "reason": "watch() was given no optimizer"}
    writer.add_event("coverage", {"gaps": [gap]})
    writer.close("finished", last_step=None)

    page = visit(tmp_path, view="layers", run="run", signal="update")
    expect(page.locator(".notice")).to_contain_text("watch() was given no optimizer")
    page = visit(tmp_path, view="layers", run="log.csv")
    expect(page.locator(".notice")).to_contain_text("has no layers")


@pytest.mark.slow
def test_the_html_report_folds_filters_and_opens_a_findings_layer(page, runs, tmp_path):
    file = tmp_path / "report.html"
    command = [sys.executable, "-m", "tensorvitals", "report", runs, "--html", file]
    subprocess.run(command, check=True, capture_output=True)
    page.goto(f"{file.as_uri()}#view=layers&layer=block.attn&from=1490&to=1510")

    expect(page.locator(".panel .units")).to_contain_text("1 of 3 silent")
    expect(page.get_by_label("Statistic")).to_be_hidden()
    assert page.evaluate(PIXELS, [NAN_COLOR, 5])[2]
    page.get_by_label("Parts of block").click()
    expect(labels(page)).to_have_text(["stem", "block", HOSTILE])
    labels(page).first.click()
    expect(page.locator(".panel")).to_contain_text("This file does not hold that")
    page.get_by_label("Signal").select_option("weight")
    page.get_by_label("Filter layers").fill("stem")
    expect(labels(page)).to_have_text(["stem.weight"])
