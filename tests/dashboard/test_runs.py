"""The Runs view: ranking a sweep, its plot, its settings, and choosing among its runs."""

import itertools
import math
import shutil
import sys

import pytest
from dashboard.browsing import settle, state_of
from playwright.sync_api import expect
from recorded import finding, start

from tensorvitals.analysis.importers.search import logs_in
from tensorvitals.analysis.listing import list_runs
from tensorvitals.analysis.scores import scores_of
from tensorvitals.core.records import MetricsRecord
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.dashboard.api import runs as api
from tensorvitals.dashboard.request import ApiRequest
from tensorvitals.dashboard.run_registry import RunRegistry
from tensorvitals.store import RunReader

RATES = (1e-5, 1e-4, 1.5e-4, 1e-2)
OPTIMIZERS = ("adam", "lion", "sgd")
GRID = list(itertools.product(RATES, OPTIMIZERS))
# The best validation loss of each run. Run 4 is the best, and overfits most.
BEST = [0.9, 0.8, 0.85, 0.5, 0.2, 0.4, 0.3, 0.6, 0.7, 0.95, 0.55, 0.45]
LAST = [best + (1 if at == 4 else 0.01) for at, best in enumerate(BEST)]
NAMES = [f"{'a-long-prefix-' * 8}{at}" if at == 9 else f"day{at % 2}/run{at}" for at in range(12)]


def write(path, config=None, state="finished", **metrics):
    writer = start(path.parent, path.name, world_size=1, config=config)
    for name, values in metrics.items():
        for step, value in enumerate(values):
            writer.add_metrics(MetricsRecord(step, 1000.0 + step, (name,), (value,)))
    writer.close(state, last_step=max(map(len, metrics.values())) - 1)
    return writer.path


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for at, (lr, optimizer) in enumerate(GRID):
        config = {"seed": at, "lr": lr, "optimizer": optimizer}
        losses = {"loss": [2, 1, 0.1 + at / 100], "val_loss": [2, BEST[at], LAST[at]]}
        write(folder / NAMES[at], config, **losses, novelty=[0, at, math.nan if at == 3 else at])
    return folder


def in_order(values):
    return [name for _, name in sorted(zip(values, NAMES, strict=True))]


def test_a_sweep_is_ranked_by_validation_or_by_what_the_user_chooses(visit, sweep):
    page = visit(sweep, view="runs")
    names = page.locator(".run-name")
    expect(names).to_have_text(in_order(BEST))
    expect(page.locator("tbody tr").first).to_contain_text("10.21.2")  # place, best and last
    page.get_by_label("Value", exact=True).select_option("last")
    expect(names).to_have_text(in_order(LAST))
    page.get_by_label("Rank by").select_option("novelty")
    page.get_by_label("Better").select_option("higher")
    expect(names).to_have_text([*(n for n in NAMES[::-1] if n != NAMES[3]), NAMES[3]])
    expect(page.locator(".point.nan")).to_have_count(1)
    expect(page.get_by_role("link", name="started")).to_be_in_viewport()

    page.get_by_role("searchbox").fill("lr=1e-4")
    expect(names).to_have_text(NAMES[5:2:-1])
    page.get_by_role("searchbox").fill("lr=0.00001")
    expect(names).to_have_text(NAMES[2::-1])
    page.get_by_role("searchbox").fill("lr=1e-4 optimizer=lion")
    expect(names).to_have_text([NAMES[4]])
    page.get_by_role("searchbox").fill("day1 lr = 1e-4, finished")
    expect(names).to_have_text([NAMES[5], NAMES[3]])


@pytest.mark.slow
def test_one_lucky_episode_does_not_rank_a_run_first(visit, tmp_path):
    write(tmp_path / "steady", episode_reward=[0] * 45 + [90, 110, 100, 120, 80])
    write(tmp_path / "lucky", episode_reward=[0] * 49 + [200])
    page = visit(tmp_path, view="runs")
    expect(page.locator(".run-name")).to_have_text(["steady", "lucky"])
    expect(page.locator("tbody strong")).to_have_text(["100", "40"])
    page.get_by_label("Value", exact=True).select_option("last")
    expect(page.locator(".run-name")).to_have_text(["lucky", "steady"])


@pytest.mark.slow
def test_the_plot_has_a_log_axis_for_rates_and_a_place_for_each_category(visit, sweep):
    page = visit(sweep, view="runs")
    expect(page.locator(".sweep")).to_contain_text("lr on a log scale")
    boxes = [page.locator(f".point[aria-label^='{name},']") for name in NAMES]
    x = [box.bounding_box()["x"] for box in boxes]
    y = [box.bounding_box()["y"] for box in boxes]
    assert x[9] - x[3] == pytest.approx(2 * (x[3] - x[0]), abs=2)
    assert in_order([-one for one in y]) == in_order(BEST)
    page.get_by_label("against", exact=True).select_option("optimizer")
    expect(page.locator(".curve-x")).to_have_text(list(OPTIMIZERS))
    page.locator(".point.best").click()
    expect(page.locator(".chip .name")).to_have_text(NAMES[4])


@pytest.mark.slow
def test_the_plot_offers_only_settings_of_the_ranked_runs(visit, tmp_path):
    for at, lr in enumerate((1, 2, 2)):
        write(tmp_path / f"classifier{at}", {"lr": lr}, val_acc=[0.5, 0.6 + at / 10])
    for at in range(4):
        write(tmp_path / f"unrelated{at}", {"width": 2**at}, loss=[2, 1])
    page = visit(tmp_path, view="runs")
    against = page.get_by_label("against", exact=True)
    expect(against.locator("option")).to_have_text(["lr"])
    expect(page.locator(".point")).to_have_count(3)
    page.get_by_label("Rank by").select_option("loss")
    expect(against).to_have_value("width")
    expect(page.locator(".point")).to_have_count(4)


@pytest.mark.slow
def test_compare_judges_the_pair_that_was_ticked(visit, sweep):
    page = visit(sweep, view="runs", rows=5)
    expect(page.locator("input:checked")).to_have_count(0)
    page.get_by_role("link", name="Show more").click()
    page.get_by_role("link", name="last step").click()
    assert "rows" not in state_of(page)
    for name in NAMES[:2]:
        page.get_by_label(f"Overlay {name}", exact=True).check()
        settle(page)
    expect(page.locator("input:checked")).to_have_count(2)
    page.get_by_role("link", name=f"Compare {NAMES[0]} with {NAMES[1]}").click()
    expect(page.get_by_label("Run A")).to_have_value(NAMES[0])
    expect(page.get_by_label("Run B")).to_have_value(NAMES[1])
    assert page.get_by_label("Run B").bounding_box()["width"] > 5 * len(NAMES[9])  # none is cut


@pytest.mark.slow
def test_the_plot_marks_runs_that_broke_off_or_diverged(visit, tmp_path):
    write(tmp_path / "good", {"lr": 1}, val_acc=[0.5, 0.8])
    write(tmp_path / "short", {"lr": 2}, "interrupted", val_acc=[0.5])
    write(tmp_path / "diverged", {"lr": 3}, val_acc=[0.9, math.nan])
    write(tmp_path / "broken", {"lr": 4}, val_acc=[math.nan])
    page = visit(tmp_path, view="runs")
    expect(page.locator(".point.unfinished")).to_contain_text("interrupted at step 0")
    expect(page.locator(".point.best.nan")).to_contain_text("ends in NaN")
    short, broken = (page.locator(".point", has_text=name) for name in ("short", "broken"))
    assert broken.bounding_box()["y"] >= short.bounding_box()["y"]  # not where the best are


@pytest.mark.slow
def test_a_run_that_is_gone_is_unticked_and_namesakes_are_told_apart(visit, tmp_path):
    names = ["a/run", "b/run", "c/run"]
    for name in names:
        write(tmp_path / name, loss=[1])
    page = visit(tmp_path, view="runs", run=names)
    shutil.rmtree(tmp_path / "a")
    expect(page.get_by_role("link", name="Compare b/run with c/run")).to_be_visible()
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("h1")).to_have_text("b/run")
    settle(page)
    (tmp_path / "b").rename(tmp_path / "d")
    expect(page.locator("main .notice").first).to_contain_text("b/run has been deleted or renamed")


@pytest.mark.parametrize(
    ("names", "measure", "is_training_loss"),
    [
        (["loss"], ("loss", -1), True),
        (["loss", "val_loss", "val_acc"], ("val_acc", 1), False),
        (["train/value_loss", "rollout/ep_rew_mean"], ("rollout/ep_rew_mean", 1), False),
    ],
)
def test_the_default_metric_is_validation_or_reward(tmp_path, names, measure, is_training_loss):
    path = write(tmp_path / "run", **{name: [2, 1, math.inf, 3, 2.5] for name in names})
    scores = scores_of(RunReader(path))
    assert (scores.measure, scores.is_training_loss) == (measure, is_training_loss)
    assert scores.by_metric[names[0]] == ((2.5, 4), (2.5, 4), (1, 1), (3, 3))


def test_a_run_with_no_config_shows_its_options_without_secrets(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--lr", "1e-4", "--api-key", "hunter2hunter2"])
    write(tmp_path / "run", loss=[1])
    (row,) = api.table(ApiRequest(RunRegistry(tmp_path), []))
    assert row["config"] == {"lr": 1e-4, "api_key": "***"}


def test_the_headers_alarm_is_an_error_though_a_warning_came_first(tmp_path):
    writer = start(tmp_path, world_size=1)
    writer.add_finding(finding(kind="label_shift", severity="warning", step=0))
    writer.add_finding(finding())
    writer.close(last_step=3)
    pulse = api.pulse(ApiRequest(RunRegistry(tmp_path), [("run", "run")]))["run"]
    assert [alarm["severity"] for alarm in pulse["alarms"]] == ["error", "warning"]


def write_log(path, **_):
    path.mkdir(parents=True)
    (path / "metrics.csv").write_text("step,loss\n0,2\n1,1\n")


@pytest.mark.parametrize("write", [write, write_log])
def test_runs_in_subfolders_are_listed_once_and_a_search_cut_short_says_so(tmp_path, capsys, write):
    names = ["top", "a/one", "a/b/c/d/e/deepest"]
    for name in names:
        write(tmp_path / name, loss=[1])
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert sorted(run.name for run in list_runs(tmp_path)) == sorted(names)
    assert not capsys.readouterr().err
    write(tmp_path / "a/b/c/d/e/f/beyond", loss=[1])
    assert sorted(run.name for run in list_runs(tmp_path)) == sorted(names)
    assert "did not go into 1 of the folders" in capsys.readouterr().err


@pytest.mark.slow
def test_a_folder_with_too_many_logs_says_that_some_are_left_out(tmp_path):
    for at in range(201):
        (tmp_path / f"{at}.csv").write_text("step,loss\n0,2\n1,1\n")
    with pytest.warns(VitalsWarning, match="only the first 200 logs"):
        assert len(logs_in(tmp_path)) == 200
