import functools

import numpy as np
import pytest
import torch
from crossing import slow
from dashboard.browsing import settle
from playwright.sync_api import expect
from recorded import quick_rows, start
from torch import nn

import tensorvitals as vitals
from tensorvitals.analysis.diff.pairing import Pairing
from tensorvitals.dashboard.api import all_routes, compare
from tensorvitals.dashboard.request import ApiRequest
from tensorvitals.dashboard.run_registry import RunRegistry

HOSTILE = "<img src=x onerror=alert(1)>"
LAYERS, CULPRIT, PARTING = 30, 26, 7


class Gain(nn.Module):
    gain = 1.0

    def forward(self, x):
        return x * self.gain


def record(folder, name, gain=1.0, steps=10):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4))
    for at in range(1, LAYERS):
        model.add_module(HOSTILE if at == CULPRIT else str(at), Gain())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with vitals.watch(model, optimizer, dir=folder, name=name, config={HOSTILE: gain}) as run:
        for step in range(steps):
            model[CULPRIT].gain = gain if step >= PARTING else 1.0
            optimizer.zero_grad()
            (loss := model(torch.randn(8, 4)).square().mean()).backward()
            optimizer.step()
            run.log(loss=loss)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    record(folder, "base")
    record(folder, "again")
    record(folder, "nudged", gain=1.01)
    return folder


library_of = functools.cache(RunRegistry)


def ask(folder, route, **asked):
    return all_routes()[route](
        ApiRequest(library_of(folder), [(k, str(v)) for k, v in asked.items()])
    )


@pytest.mark.slow
def test_the_map_differs_exactly_where_the_fingerprints_do(runs):
    gaps = ask(runs, "compare/map", a="base", b="nudged", signal="output")
    a, b = (vitals.load(runs / name).stats(signal="output") for name in ("base", "nudged"))
    differs = (a["fingerprint"].to_numpy() != b["fingerprint"].to_numpy()).reshape(10, -1).T
    assert [row["name"] for row in gaps["rows"]] == a["name"].to_pylist()[: len(differs)]
    np.testing.assert_array_equal(gaps["cells"] >= 0, differs)
    assert (gaps["cells"][~differs] == -1).all()
    assert gaps["cells"][CULPRIT, PARTING] == pytest.approx(0.01 / 1.01, rel=1e-3)


def test_a_long_run_shares_columns_without_losing_a_difference(runs, monkeypatch):
    monkeypatch.setattr(compare, "_COLUMNS", 4)
    gaps = ask(runs, "compare/map", a="again", b="nudged", signal="output", rtol=0)
    assert gaps["width"] == 3
    assert (gaps["cells"][CULPRIT] >= 0).tolist() == [False, False, True, True]
    assert (gaps["cells"][0] >= 0).tolist() == [False, False, True, True]  # from step 8
    assert (gaps["cells"][:, :2] == -1).all()


def test_the_map_covers_the_zoom_at_its_own_resolution(runs, monkeypatch):
    monkeypatch.setattr(compare, "_COLUMNS", 4)
    asked = {"a": "base", "b": "nudged", "signal": "output"}
    gaps = ask(runs, "compare/map", **asked, **{"from": 5, "to": 7})
    assert (gaps["first_step"], gaps["last_step"], gaps["width"]) == (5, 7, 1)
    assert (gaps["cells"][CULPRIT] >= 0).tolist() == [False, False, True]
    assert (gaps["cells"][0] == -1).all()  # it differs from step 8
    assert ask(runs, "compare/map", **asked, **{"from": 50, "to": 60})["rows"] == []


@pytest.mark.parametrize("budget", [10**9, slow(20_000)])
def test_a_zoom_reads_only_its_steps_and_agrees_with_the_whole(tmp_path, monkeypatch, budget):
    for name, options, period in (("a", {"disk_budget": budget}, 200), ("b", {}, 170)):
        writer = start(tmp_path, name, world_size=1, **options)
        for step in range(1500):
            writer.add_rows(quick_rows(step))
            if step % period == 0:
                writer.flush()
        writer.close(last_step=1499)
    monkeypatch.setattr(compare, "_COLUMNS", 1500)
    asked = {"a": "a", "b": "b", "signal": "output"}
    whole = ask(tmp_path, "compare/map", **asked)["cells"]
    read, real = [], Pairing._read
    monkeypatch.setattr(Pairing, "_read", lambda *given: read.append(given[-2:]) or real(*given))
    zoomed = ask(tmp_path, "compare/map", **asked, **{"from": 371, "to": 380})["cells"]
    np.testing.assert_array_equal(zoomed, whole[:, 371:381])
    assert (zoomed != -2).all()
    assert budget < 10**9 or sum(last - first for first, last in read) < 200


@pytest.mark.slow
def test_the_map_follows_the_zoom(visit, runs):
    page = visit(runs, view="compare", run=["base", "nudged"], **{"from": 2, "to": 5})
    page.locator(".heatmap .cells").press("Home")
    expect(page.locator(".heatmap .tip")).to_contain_text("step 2")
    expect(page.locator(".heatmap .mark")).to_have_count(0)
    page.get_by_role("button", name="All steps").click()
    expect(page.locator(".heatmap .mark")).to_have_count(1)


def test_runs_are_compared_again_only_once_their_files_change(tmp_path, monkeypatch):
    calls, real = [], compare.compare
    monkeypatch.setattr(compare, "compare", lambda *given: calls.append(1) or real(*given))
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("step,loss\n0,2\n1,1\n")
    a, b = sorted(entry.name for entry in RunRegistry(tmp_path).entries())
    for _ in range(2):
        assert ask(tmp_path, "compare/diff", a=a, b=b)["verdict"] == "identical"
    assert len(calls) == 1
    (tmp_path / "b.csv").write_text("step,loss\n0,2\n1,1.5\n")
    assert ask(tmp_path, "compare/diff", a=a, b=b)["first"].step == 1


def test_a_planted_divergence_is_named_marked_and_scrolled_to(visit, runs):
    page = visit(runs, view="compare", run="base")
    expect(page.locator("main .notice")).to_contain_text("Choose a run B")
    page.get_by_label("Run B").select_option("nudged")
    expect(page.locator(".verdict h2")).to_contain_text(f"diverge at step 7, in {HOSTILE} output")
    expect(page.locator(".verdict")).to_contain_text("Cause forward")
    expect(page.get_by_label("Metrics that differ")).to_contain_text("loss7")
    mark = page.locator(".heatmap .mark")
    expect(mark).to_be_in_viewport()
    settle(page)
    box = mark.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x, y)
    expect(page.locator(".heatmap .tip")).to_contain_text(f"{HOSTILE} output step 7: differs")
    page.mouse.move(x, y - 16)
    expect(page.locator(".heatmap .tip")).to_contain_text("25 output step 7: identical")
    expect(page.locator(".curve-line")).to_have_count(2)
    expect(page.locator("main img")).to_have_count(0)

    setting = page.get_by_label("Settings that differ").locator("td")
    expect(setting).to_have_text([f"config.{HOSTILE}", "1", "1.01"])
    page.get_by_role("button", name="Swap").click()
    expect(setting).to_have_text([f"config.{HOSTILE}", "1.01", "1"])
    settle(page)
    page.get_by_label("rtol").fill("0.5")
    page.keyboard.press("Enter")
    expect(page.locator(".verdict .badge")).to_have_text("close")
    expect(mark).to_have_count(0)


@pytest.mark.slow
def test_two_logs_of_other_tools_compare_by_their_metrics(visit, tmp_path):
    (tmp_path / "a.csv").write_text("step,loss\n0,3\n1,2\n2,1\n")
    (tmp_path / "b.csv").write_text("step,loss\n0,3\n1,2\n2,1.5\n")
    page = visit(tmp_path, view="compare", run=[e.name for e in RunRegistry(tmp_path).entries()])
    expect(page.locator(".verdict h2")).to_contain_text("diverge at step 2, in loss")
    expect(page.get_by_label("What was compared")).to_contain_text("Only metrics")
    expect(page.locator(".heatmap")).to_be_hidden()
