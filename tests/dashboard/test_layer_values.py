"""What Layers says of probes, sampled steps, folded blocks and rankings, in a real browser."""

import numpy as np
import pytest
from dashboard.browsing import settle, state_of
from playwright.sync_api import expect
from recorded import rows_of, start

from tensorvitals.core.records import PROBES, RECOVERY, SeriesKey

GRADIENTS = {"block.attn": 0.159, "block.mlp": 3e-9, "block": 2e-7, "heads.0": 1, "heads.1": 2}
GRADIENTS["heads.2"] = 9
SERIES = [
    *(SeriesKey(name, "output_grad", 0, "train") for name in GRADIENTS),
    *(SeriesKey("block.mlp", "expert_load", slot, "train") for slot in range(3)),
]
STEPS = [*range(5, 645, 16), *range(645, 1300, 64)]
SPIKE_STEP, RECOVERY_STEP = 325, 1000

# The x of each painted pixel in the first line, as a share of the canvas's width.
PAINTED = """() => {
  const canvas = document.querySelector(".map canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 3, canvas.width, 1);
  const xs = [...Array(canvas.width).keys()];
  return xs.filter((x) => data[4 * x + 3]).map((x) => x / canvas.width);
}"""


def record(writer, steps):
    for step in steps:
        gradients = [[size] for size in GRADIENTS.values()]
        gradients[3] = [100 if step == SPIKE_STEP else 1]
        loads = [[0.5, 0], [0.125], [step / 1000]]
        writer.add_rows(rows_of(step, gradients + loads))
    writer.flush()


def begin(folder, steps):
    writer = start(folder, series=SERIES, world_size=1)
    writer.add_event("fact", {"kind": PROBES, "step": 0, "data": {"signals": ["expert_load"]}})
    record(writer, steps)
    return writer


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    writer = begin(folder, STEPS)
    writer.add_event("fact", {"kind": RECOVERY, "step": RECOVERY_STEP, "data": {"action": "skip"}})
    writer.close("finished", last_step=STEPS[-1])
    return folder


def read(page, *keys):
    """Move the map's cursor from its top left, and return the tooltip."""
    settle(page)
    for key in ("PageUp", "Home", *keys):
        page.locator(".map .cells").press(key)
    return page.locator(".map .tip")


def test_experts_are_drawn_only_at_the_steps_that_were_read(visit, runs):
    page = visit(runs, view="layers", signal="expert_load", layer="block.mlp", slot=2)
    names = ["block.mlp", "expert 0", "expert 1", "expert 2"]
    expect(page.locator(".map .labels a")).to_have_text(names)
    expect(page.locator(".map [aria-current]")).to_have_text("expert 2")
    expect(read(page, "ArrowDown", "ArrowRight")).to_have_text(
        "block.mlp, expert 0, step 21 value 0.25"
    )
    expect(page.locator(".map .note")).to_have_text(
        "Read in 51 of 1,286 steps: one in 16 from step 5, one in 64 from step 645"
    )
    chart = page.locator(".panel .curve").first
    chart.locator(".curve-area").press("End")
    expect(chart.locator(".curve-readout")).to_contain_text("step 1,285")
    expect(chart.locator(".curve-readout")).to_contain_text("1.285expert 2")
    expect(chart.locator(".curve-mark.recovery")).to_have_count(1)

    page.get_by_label("Parts of block.mlp").click()
    expect(read(page, "End")).to_contain_text("1.285 the greatest of its 3: block.mlp, expert 2")
    painted = np.array(page.evaluate(PAINTED)) * 1286
    distances = np.abs(painted[:, None] - STEPS)
    assert distances.min(0).max() < 2
    assert (distances.min(1) < np.where(painted < 650, 8, 18)).all()
    cells = page.locator(".map .cells").bounding_box()
    mark = page.locator(".map .cells .recovery").bounding_box()
    assert (mark["x"] - cells["x"]) / cells["width"] * 1286 == pytest.approx(RECOVERY_STEP, abs=3)


def test_a_folded_block_has_its_own_value_and_the_table_ranks_them_all(visit, runs):
    page = visit(runs, view="layers", levels=1)
    expect(read(page)).to_contain_text("block, step 5 rms 2e-7 (×1 its median) its own value")
    expect(read(page, "ArrowDown")).to_contain_text("the median of its 3: heads.1")
    expect(page.locator(".map .branch span")).to_have_text(["own", "median of 3"])
    for folded, value in [("least", "3e-9"), ("greatest", "0.159")]:
        page.get_by_label("Folded").select_option(folded)
        expect(read(page)).to_contain_text(f"rms {value} ")

    page.get_by_label("Show").select_option("table")
    first = page.locator(".ranking tbody tr").first
    expect(first.locator("td")).to_have_text(["1", "heads.0", "", "100", f"step {SPIKE_STEP}"])
    page.get_by_label("Over", exact=True).select_option("step")
    page.get_by_label("Step", exact=True).fill("340")
    page.keyboard.press("Enter")
    expect(page.locator(".ranking > p")).to_contain_text("in step 341Step 340 was not read")
    expect(first.locator("td")).to_have_text(["1", "heads.2", "", "9", "step 341"])
    page.get_by_label("Order").select_option("least")
    first.get_by_text("block.mlp").click()
    expect(page.locator(".panel h2")).to_have_text("block.mlp")


def test_the_table_ranks_the_last_step_of_the_zoom_and_gives_a_weight_its_modules_type(visit, demo):
    zoom = {"from": 40, "to": 60}
    page = visit(demo, view="layers", show="table", over="step", signal="weight", **zoom)
    expect(page.locator(".ranking > p")).to_contain_text("in step 60")
    types = page.locator(".ranking td:nth-child(3)").all_inner_texts()
    assert "Linear" in types
    assert all(types)


@pytest.mark.slow
def test_a_column_of_many_steps_names_the_one_whose_value_it_shows(visit, tmp_path):
    begin(tmp_path, range(1, 3000, 2)).close("finished", last_step=None)
    page = visit(tmp_path, view="layers", layers="heads.0")
    tip = read(page, *["Shift+ArrowRight"] * 4)
    expect(tip).to_contain_text(f"heads.0, step {SPIKE_STEP} rms 100 ")
    expect(tip).to_contain_text("covers steps 321–327")
    page.keyboard.press("Enter")
    assert state_of(page)["step"] == str(SPIKE_STEP)


@pytest.mark.slow
def test_new_steps_keep_the_readout_under_the_pointer_and_a_typed_step(visit, tmp_path):
    writer = begin(tmp_path, range(11))
    page = visit(tmp_path, view="layers")
    page.locator(".map .cells").hover()
    expect(page.locator(".map .tip")).to_contain_text("step 5 ")
    record(writer, range(11, 41))
    expect(page.locator(".map .tip")).to_contain_text("step 20 ")
    expect(page.locator(".map .tip")).to_be_visible()

    page.get_by_label("Show").select_option("table")
    page.get_by_label("Over", exact=True).select_option("step")
    page.get_by_label("Step", exact=True).press("1")
    record(writer, range(41, 50))
    writer.close("finished", last_step=None)
    expect(page.locator(".ranking > p")).to_contain_text("in step 49")
    page.keyboard.type("2\n")
    expect(page.locator(".ranking > p")).to_contain_text("in step 12")


@pytest.mark.slow
def test_one_step_of_two_ranks_says_whose_value_it_is_and_shows_a_collapsed_head(visit, tmp_path):
    series = [SERIES[0], *(SeriesKey("attn", "attention_entropy", at, "train") for at in (0, 1))]
    writers = [start(tmp_path, series=series, rank=rank, world_size=2, job="a") for rank in (0, 1)]
    for writer, size in zip(writers, (1, 7), strict=True):
        data = {"signals": ["attention_entropy"]}
        writer.add_event("fact", {"kind": PROBES, "step": 0, "data": data})
        writer.add_rows(rows_of(0, [[size], [3], [0.01]]))
        writer.close("finished", last_step=0)
    page = visit(tmp_path, view="layers", layer="block.attn")
    expect(read(page)).to_contain_text("rms 7 (×1 its median) most extreme of 2 ranks")
    expect(page.get_by_label("Colour")).to_have_value("absolute")
    expect(page.locator(".panel h3").first).to_have_text("output_grad most extreme of 2 ranks")
    expect(page.locator(".panel .curve-x")).to_have_text(["0", "1"])
    page.get_by_label("Rank", exact=True).select_option("0")
    expect(read(page)).to_have_text("block.attn, step 0 rms 1 (×1 its median)")

    page.get_by_label("Signal").select_option("attention_entropy")
    page.get_by_label("Parts of attn").click()
    expect(read(page)).to_contain_text("value 0.01 the least of its 2")


@pytest.mark.slow
def test_a_slight_spread_of_a_probe_does_not_fill_the_colour_scale(visit, tmp_path):
    series = [SeriesKey("attn", "attention_entropy", at, "train") for at in (0, 1)]
    writer = start(tmp_path, series=series, world_size=1)
    writer.add_event("fact", {"kind": PROBES, "step": 0, "data": {"signals": [series[0].signal]}})
    for step in range(3):
        writer.add_rows(rows_of(step, [[2.39 + step / 1000], [2.4]]))
    writer.close("finished", last_step=2)
    page = visit(tmp_path, view="layers", signal="attention_entropy")
    ends = page.locator(".map .legend span:has(.bar)")
    expect(ends).to_have_text("1.22.4")
    page.get_by_label("Colour").select_option("relative")
    expect(ends).to_have_text("-0.50.5")
    close = "import('./static/format.js').then((format) => format.ends(2.301, 2.312, 2))"
    assert page.evaluate(close) == ["2.301", "2.312"]


@pytest.mark.slow
def test_choosing_a_folded_member_leaves_the_sections_of_metrics_folded(visit, runs):
    page = visit(runs, view="layers", folded="system")
    page.get_by_label("Folded").select_option("least")
    assert state_of(page)["folded"] == "system"
