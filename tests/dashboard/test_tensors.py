import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from dashboard.browsing import settle
from playwright.sync_api import expect
from recorded import finding, start
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis import slicing
from tensorvitals.core.utils import strict_json
from tensorvitals.dashboard.api import all_routes
from tensorvitals.dashboard.request import ApiRequest
from tensorvitals.dashboard.run_registry import RunRegistry

HOSTILE = "<img src=x onerror=alert(1)>"
MINDSPORE = Path(__file__).parents[3] / "shared/samples/mindspore_dump"
CUBE = np.random.default_rng(0).normal(size=(3, 300, 700)).astype(np.float32)
CUBE[2, 211, 555], CUBE[1, 17, 301], CUBE[0, 5, 5] = np.nan, 99, -np.inf
OUTPUTS = {
    "cube": CUBE,
    "scalar": np.array(2.5),
    "flags": np.array([True, False, True]),
    "ids": np.array([[2**62 + 1, -3]]),
    "waves": np.array([3 + 4j, 1j], np.complex64),
    "nothing": np.zeros((0, 4), np.float32),
    HOSTILE: np.array([7.0]),
}


class Gives(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = torch.tensor(values)

    def forward(self, x):
        return self.values


def record(folder, name, dump):
    model = nn.Sequential()
    for key, values in OUTPUTS.items():
        model.add_module(key, Gives(values))
    with vitals.watch(model, dump=dump, dir=folder, name=name, rules=[]):
        for step in range(3):
            model.cube.values = torch.tensor(CUBE) + step
            model(torch.ones(1))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    record(folder, "dumped", "0,2")
    record(folder, "plain", None)
    with pytest.warns(Warning, match="max_bytes"):
        record(folder, "tight", vitals.Dump(steps=0, max_bytes=1000))
    return folder


def ask(folder, route, **asked):
    question = ApiRequest(RunRegistry(folder), [(key, str(value)) for key, value in asked.items()])
    return json.loads(strict_json.dumps(all_routes()[route](question)))


def chosen_value(page):
    return page.locator(".values [aria-current]")


def test_summary_agrees_with_numpy_across_chunks(monkeypatch):
    monkeypatch.setattr(slicing, "_CHUNK", 50_001)
    finite = CUBE[np.isfinite(CUBE)].astype(np.float64)
    summary = slicing.summary(CUBE)
    for name in ("min", "max", "mean", "std"):
        assert summary[name] == pytest.approx(getattr(finite, name)(), rel=1e-9)
    assert (summary["nans"], summary["infs"]) == (1, 1)
    places = summary["places"]
    assert (places["nan"], places["inf"], places["max"]) == ([2, 211, 555], [0, 5, 5], [1, 17, 301])
    assert CUBE[tuple(places["min"])] == finite.min()


def test_each_cell_of_a_shrunk_plane_is_its_blocks_worst_value():
    plane = np.random.default_rng(1).normal(100, size=(23, 31))
    plane[0, 0], plane[1, 1], plane[22, 30], plane[9, 9], plane[12, 20] = (
        np.inf,
        np.nan,
        -np.inf,
        0,
        200,
    )
    mean, cells = plane[np.isfinite(plane)].mean(), slicing.downsample_plane(plane, 4, 5)
    assert cells.shape == (6, 7)
    for row, column in np.ndindex(cells.shape):
        block = plane[4 * row : 4 * row + 4, 5 * column : 5 * column + 5].ravel()
        np.testing.assert_equal(cells[row, column], block[np.abs(block - mean).argmax()])


def test_any_two_axes_give_numpys_slice(runs):
    tensor = {"run": "dumped", "name": "cube", "signal": "output", "step": 0}
    plane = ask(runs, "tensors/plane", **tensor, rows=2, columns=0, at="0,40,0", top=10, bottom=90)
    np.testing.assert_array_equal(plane["cells"], CUBE[:, 40, 10:90].T)
    np.testing.assert_array_equal(np.array(plane["table"], np.float32), CUBE[:, 40, :7].T)


@pytest.mark.parametrize(
    "wrong", [{"at": "9,0,0"}, {"at": "1"}, {"at": "x"}, {"rows": 3}, {"rows": 1, "columns": 1}]
)
def test_a_wrong_slice_is_refused_with_the_shape(runs, wrong):
    with pytest.raises(vitals.Error, match=r"\[3, 300, 700\]"):
        ask(runs, "tensors/plane", run="dumped", name="cube", signal="output", step=0, **wrong)


@pytest.mark.slow
def test_a_slice_is_chosen_zoomed_and_kept_through_steps_and_a_reload(visit, runs):
    page = visit(runs, view="tensors", run="dumped", layer="cube")
    expect(chosen_value(page)).to_have_text("NaN")
    page.get_by_role("button", name="First Inf").click()
    expect(chosen_value(page)).to_have_text("-Inf")
    page.get_by_role("button", name="First NaN").click()
    expect(chosen_value(page)).to_have_text("NaN")
    expect(page.get_by_label("Index of axis 0")).to_have_value("2")
    page.get_by_role("button", name="Largest").click()
    expect(chosen_value(page)).to_have_text("99.0")

    expect(page.locator(".moves")).to_contain_text("3 × 3 values")
    page.get_by_role("button", name="Zoom in").click()
    expect(page.locator(".moves")).not_to_contain_text("values")
    settle(page)
    mark = page.locator(".heatmap .mark").bounding_box()
    page.mouse.move(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2 + 0.5)
    expect(page.locator(".heatmap .tip")).to_contain_text("[1, 17, 301] 99")

    page.get_by_label("Rows", exact=True).select_option("0")
    expect(page.locator(".values tbody tr")).to_have_count(3)
    settle(page)
    page.get_by_label("Index of axis 1").fill("40")
    page.keyboard.press("Enter")
    expect(chosen_value(page)).to_have_text(str(CUBE[1, 40, 301]))
    page.get_by_label("Next step").click()
    expect(chosen_value(page)).to_have_text(str(CUBE[1, 40, 301] + np.float32(2)))
    page.reload()
    expect(chosen_value(page)).to_have_text(str(CUBE[1, 40, 301] + np.float32(2)))


@pytest.mark.slow
def test_the_picture_follows_an_index_outside_the_zoom(visit, runs):
    zoom = {"tensors.window": "0,10,0,10", "tensors.at": "0,1,1"}
    page = visit(runs, view="tensors", run="dumped", layer="cube", **zoom)
    page.get_by_label("Index of axis 2").fill("600")
    page.keyboard.press("Enter")
    expect(chosen_value(page)).to_have_text(str(CUBE[0, 1, 600]))
    expect(page.locator(".heatmap .ticks")).to_contain_text("600")
    expect(page.locator(".heatmap .mark")).to_have_count(1)


@pytest.mark.slow
def test_title_and_picture_change_together_however_late_a_response_is(visit, runs):
    page = visit(runs, view="tensors", run="dumped", layer="scalar")
    held = []
    page.route("**/tensors/plane?*name=flags*", lambda route: held.append(route))
    with page.expect_request("**/tensors/plane?*"):
        page.get_by_role("listbox").get_by_text("flags").click()
    expect(page.locator(".inspector h2")).to_contain_text("scalar")
    page.get_by_role("listbox").get_by_text("waves").click()
    held[0].continue_()
    settle(page)
    expect(page.locator(".inspector h2")).to_contain_text("waves")
    expect(page.locator(".values td")).to_have_text(["3+4j", "1j"])


@pytest.mark.slow
def test_a_signal_changes_the_picture_and_a_refresh_keeps_a_typed_index(visit, tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 20))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    x = torch.ones(2, 3)
    expected = model(x).detach().numpy()
    options = {"dump": "0,2", "rules": [], "audit": False, "system": False}
    with vitals.watch(model, optimizer, dir=tmp_path, name="a", **options) as run:

        def train():
            for _ in range(2):
                (7 * model(x)).sum().backward()
                optimizer.step()
            run.flush()

        train()
        page = visit(tmp_path, view="tensors", run="a", layer="1", signal="output")
        for signal, value in {
            "output_grad": "7.0",
            "weight": str(model[1].weight.detach().numpy()[0, 0]),
            "output": str(expected[0, 0]),
        }.items():
            page.get_by_label("Signal").select_option(signal)
            expect(page.locator(".inspector h2 .badge")).to_have_text(signal)
            expect(chosen_value(page)).to_have_text(value)

        index = page.get_by_label("Index of axis 1")
        index.select_text()
        page.keyboard.type("1")
        train()
        expect(page.get_by_label("Step", exact=True).locator("option")).to_have_count(2)
    expect(page.locator(".badge.running")).to_have_count(0)
    page.keyboard.type("7\n")
    expect(index).to_have_value("17")
    expect(chosen_value(page)).to_have_text(str(expected[0, 17]))


@pytest.mark.slow
def test_a_new_alarm_leaves_the_view_and_a_new_visit_goes_near_it(visit, runs, tmp_path):
    shutil.copytree(runs / "dumped", tmp_path / "dumped")
    writer = start(tmp_path, "dumped", series=[], resume=True, world_size=1)
    page = visit(tmp_path, view="tensors", run="dumped")
    title = page.locator(".inspector h2")
    before = title.inner_text()
    assert "step 0" in before
    writer.add_finding(finding(step=5, where="flags"))
    with page.expect_response("**/tensors/about*"):
        writer.close("failed", last_step=5)
    expect(page.locator(".chip .badge")).to_have_text(["failed", "new alarm"])
    page.get_by_label("Filter tensors").fill(".")  # a user's action can be waited for
    page.wait_for_url("**tensors.filter*")
    settle(page)
    assert title.inner_text() == before
    page.reload()
    expect(title).to_have_text("flags output bool[3], step 2")
    expect(page.locator("main .bar").first).to_contain_text("Step 5, of the alarm, was not dumped")


def test_every_kind_of_tensor_is_shown_exactly_and_names_stay_text(visit, runs):
    page = visit(runs, view="tensors", run="dumped", layer="cube")
    page.get_by_role("listbox").press("ArrowDown")
    expect(page.locator(".values td")).to_have_text(["2.5"])
    for name, values in {
        "flags": ["True", "False", "True"],
        "ids": [str(2**62 + 1), "-3"],
        "waves": ["3+4j", "1j"],
        HOSTILE: ["7.0"],
    }.items():
        page.get_by_role("listbox").get_by_text(name).click()
        expect(page.locator(".values td")).to_have_text(values)
    expect(page.locator(".inspector h2")).to_contain_text(HOSTILE)
    expect(page.locator("main img")).to_have_count(0)
    page.get_by_label("Filter tensors").fill("^noth")
    expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(1)
    page.get_by_role("listbox").get_by_role("option").click()
    expect(page.locator(".inspector .notice")).to_have_text("It is empty.")


@pytest.mark.slow
def test_what_was_not_saved_says_why_or_how_to_get_it(visit, runs):
    page = visit(runs, view="tensors", run="tight", layer="cube")
    expect(page.locator(".inspector .notice")).to_contain_text("listed, but not saved")
    page.evaluate("location.hash = 'view=tensors&run=plain'")
    expect(page.locator("main .notice").first).to_contain_text("tensorvitals dump")


@pytest.mark.skipif(not MINDSPORE.exists(), reason="needs the shared samples")
def test_a_mindspore_dump_gives_the_values_of_its_files(tmp_path):
    shutil.copytree(MINDSPORE, tmp_path / "dump")
    (file,) = tmp_path.glob("dump/rank_0/*/0/2/MatMul.*.output.0.*.npy")
    listing = ask(tmp_path, "tensors/list", run="dump", step=2)
    name = next(one["name"] for one in listing["tensors"] if "MatMul" in one["name"])
    tensor = {"run": "dump", "name": name, "signal": "output", "step": 2}
    cells = ask(tmp_path, "tensors/plane", **tensor, rows=0, columns=1)["cells"]
    np.testing.assert_array_equal(np.array(cells, float), np.load(file))
    assert ask(tmp_path, "tensors/about", **tensor)["node"]["op"] == "MatMul"
