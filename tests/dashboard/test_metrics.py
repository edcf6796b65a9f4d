import csv
import math
import re

import pytest
from dashboard.browsing import settle, state_of
from playwright.sync_api import expect
from tensorboardX import SummaryWriter

import tensorvitals as vitals
from tensorvitals.analysis.series import MetricSeries
from tensorvitals.core.errors import UsageError
from tensorvitals.dashboard import static_report
from tensorvitals.dashboard.api import all_routes
from tensorvitals.dashboard.request import ApiRequest
from tensorvitals.dashboard.run_registry import RunRegistry

HOSTILE = ["<img src=x onerror=alert(1)>", '<a href="//x.invalid">y</a>', "%{x}", "=cmd|'a'!A1"]


def start(folder, name="a", **options):
    return vitals.start(dir=folder, name=name, rules=(), system=False, **options)


def record(folder, name, rows, **options):
    with start(folder, name, **options) as run:
        for step, row in rows:
            run.log(row, step=step)


def ask(library, route="metrics/series", **asked):
    library = library if isinstance(library, RunRegistry) else RunRegistry(library)
    asked = {"run": "a", "name": "loss", **asked}
    return all_routes()[route](
        ApiRequest(library, [(key, str(value)) for key, value in asked.items()])
    )


def card(page, name):
    return page.get_by_role("article", name=name, exact=True)


def vertices(line):
    return len(re.findall("[ML]", line.get_attribute("d")))


def expect_vertices(line, count):
    expect(line).to_have_attribute("d", re.compile(f"^([ML][^ML]*){{{count}}}$"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    special = {7777: 50, 15_000: math.nan, 16_000: math.inf}
    rows = [(s, {"loss": special.get(s, 1 + s % 2), "opt/lr": s}) for s in range(20_001)]
    record(folder, "a", [*rows, (20_000, {"once": 3, "system/cpu": 1, "zeta/x": 1})])
    record(folder, "b", [(s, {"loss": 4}) for s in range(100)])
    return folder


def test_smoothing_comes_before_the_zoom_and_the_buckets(runs):
    zoomed = ask(runs, smoothing=0.5, **{"from": 7779, "to": 7781})
    assert zoomed["x"] == [7778, 7779, 7780, 7781, 7782]
    assert zoomed["raw"] == [1, 2, 1, 2, 1]
    assert zoomed["y"][0] == pytest.approx(4 / 3 + 48 / 4)
    coarse = ask(runs, smoothing=0.5, width=10)
    assert coarse["y"][coarse["x"].index(7777)] == pytest.approx(5 / 3 + 48 / 2)
    with pytest.raises(UsageError, match="smoothing takes"):
        ask(runs, smoothing=1)


@pytest.mark.parametrize(("step", "y"), [(2, [0, 0, None, 1, 1]), (4, [0, 0, 0, 0, 1, 1])])
def test_line_breaks_only_where_a_resumed_run_went_back(tmp_path, step, y):
    record(tmp_path, "a", [(s, {"loss": 0}) for s in range(4)])
    record(tmp_path, "a", [(step + s, {"loss": 1}) for s in range(2)], resume=True, step=step)
    assert ask(tmp_path)["y"] == y


def write_events(folder, points):
    with SummaryWriter(str(folder)) as writer:
        for step, value, time in points:
            writer.add_scalar("loss", value, step, walltime=time)


def test_imported_log_that_goes_back_is_drawn_as_written(tmp_path):
    write_events(tmp_path / "a", [(0, 9, 100), (1, 8, 102), (2, 7, 104), (1, 6, 110), (2, 5, 112)])
    assert ask(tmp_path / "a") == {"x": [0, 1, 2, 2, 1, 2], "y": [9, 8, 7, None, 6, 5]}
    assert ask(tmp_path / "a", axis="time")["x"] == [0, 2, 4, 4, 10, 12]


def test_ranks_are_averaged_or_picked_and_both_values_of_a_step_stay(tmp_path):
    write_events(tmp_path / "a/rank0", [(0, 1, 1), (0, 3, 2), (1, 5, 3)])
    write_events(tmp_path / "a/rank1", [(0, 11, 1), (0, 13, 2), (1, 15, 3), (2, 7, 4)])
    assert ask(tmp_path / "a") == {"x": [0, 0, 1, 2], "y": [6, 8, 10, 7], "mean_of": 2}
    assert ask(tmp_path / "a", rank=0) == {"x": [0, 0, 1], "y": [1, 3, 5]}
    assert ask(tmp_path / "a", rank=9) == {"x": [], "y": []}


@pytest.mark.slow
def test_an_overlaid_run_without_the_chosen_rank_is_named(visit, tmp_path):
    for folder in ("one", "two/rank0", "two/rank1"):
        write_events(tmp_path / folder, [(0, 1, 1), (1, 5, 3)])
    page = visit(tmp_path, view="metrics", run=["one", "two"], rank=1)
    expect(page.locator(".curve-notes .problem")).to_have_text("one: no values from rank 1")


def test_charts_of_a_live_run_share_one_reading(tmp_path):
    with start(tmp_path) as run:
        library = RunRegistry(tmp_path)
        run.log(loss=1)
        run.flush()
        stamp = ask(library, "metrics/names")["stamp"]
        run.log(loss=2)
        run.flush()
        assert ask(library, stamp=stamp)["y"] == [1]
        assert ask(library)["y"] == [1, 2]


def test_runs_are_overlaid_in_sections_with_faults_marked(visit, runs):
    page = visit(runs, view="metrics", run=["a", "b", "gone"])
    expect(page.locator("summary h2")).to_have_text(
        ["Losses", "Ungrouped", "opt", "zeta", "system"]
    )
    loss = card(page, "loss")
    expect(loss.locator(".curve-line")).to_have_count(2)
    strokes = {line.get_attribute("stroke") for line in loss.locator(".curve-line").all()}
    assert len(strokes) == 2
    assert loss.locator("[data-name=a] .curve-line").get_attribute("d").count("M") == 3
    expect(loss.locator(".curve-fault.nan")).to_have_attribute("style", "left:75.0%")
    expect(loss.locator(".curve-fault.inf")).to_have_attribute("style", "left:80.0%")
    expect(card(page, "once").locator(".curve-dots")).to_have_count(1)
    expect(page.get_by_role("alert")).to_contain_text("no run named 'gone'")
    page.errors[:] = [error for error in page.errors if "404" not in error]


@pytest.mark.slow
def test_each_action_of_a_recovery_is_marked_on_the_loss(visit, tmp_path):
    import torch

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    options = {"name": "a", "on_fault": "recover", "audit": False, "incidents": False}
    with vitals.watch(model, optimizer, dir=tmp_path, **options) as run:
        for step in range(12):
            model.bias.data += math.nan if step == 9 else 0
            optimizer.zero_grad()
            (loss := model(torch.ones(2)).sum() * (math.nan if step in (2, 3, 6) else 1)).backward()
            optimizer.step()
            run.log(loss=loss)
    marks = card(visit(tmp_path, view="metrics", run="a"), "loss").locator(".curve-mark.recovery")
    expect(marks).to_have_count(3)
    for title in ("skip, step 2", "skip, step 6", "restore, step 9"):
        expect(marks.get_by_title(f"recovery: {title}")).to_be_visible()
    for state in (
        {"view": "overview"},
        {"view": "metrics", "axis": "time"},
        {"view": "layers", "layer": "weight"},
        {"view": "profile"},
    ):
        chart = visit(tmp_path, run="a", **state).locator(".curve:visible").first
        expect(chart.locator(".curve-mark.recovery")).to_have_count(3)


@pytest.mark.slow
def test_chips_and_the_readout_keep_the_parts_of_long_names_that_differ(visit, tmp_path):
    names = [f"w{n}_mlp_baseline_lr1e-{n}_adam_seed0" for n in (3, 4)]
    labels = ["w3…lr1e-3…", "w4…lr1e-4…"]
    for name in names:
        record(tmp_path, name, [(0, {"loss": 1})])
    page = visit(tmp_path, view="metrics", run=names)
    expect(page.locator(".chip .name")).to_have_text(labels)
    card(page, "loss").locator(".curve-area").press("End")
    expect(page.locator(".curve-readout .name")).to_have_text(labels)
    expect(page.locator(".curve-readout .name").first).to_have_attribute("title", names[0])

    shorten = "(all) => import('./static/format.js').then((format) => format.distinctParts(all))"
    for given, wanted in [
        (["baseline_shift_-1_000", "baseline_shift_-2_000"], ["…shift_-1_000", "…shift_-2_000"]),
        (["baseline_experiment", "baseline_big_experiment"], ["…experiment", "…big_experiment"]),
    ]:
        assert page.evaluate(shorten, given) == wanted


def test_dragging_zooms_every_chart_and_fetches_every_step(visit, runs):
    page = visit(runs, view="metrics", run="a")
    loss, rate = card(page, "loss"), card(page, "opt/lr")
    expect(loss.locator(".curve-y").last).to_have_text("50")
    assert vertices(loss.locator(".curve-line")) < 3000
    box = loss.locator(".curve-area").bounding_box()
    page.mouse.move(box["x"] + 0.1 * box["width"], box["y"] + 80)
    expect(rate.locator(".curve-hair")).to_be_visible()
    page.mouse.down()
    page.mouse.move(box["x"] + 0.12 * box["width"], box["y"] + 80)
    page.mouse.up()
    settle(page)
    first, last = (int(state_of(page)[key]) for key in ("from", "to"))
    assert (first, last) == pytest.approx((2000, 2400), abs=20)
    for chart in (loss, rate):
        expect_vertices(chart.locator(".curve-line"), last - first + 1)
    expect(loss.locator(".curve-y").last).to_have_text("2")
    loss.locator(".curve-area").dblclick()
    expect(loss.locator(".curve-y").last).to_have_text("50")


@pytest.mark.slow
def test_keyboard_reads_values_zooms_and_resets(visit, runs):
    page = visit(runs, view="metrics", run="a", metric="lr", **{"from": 100, "to": 140})
    area = page.locator(".curve-area")
    for key in ("Home", "ArrowRight"):
        area.press(key)
    expect(page.locator(".curve-readout > *")).to_have_text(["step 101", "101"])
    area.press("Shift+ArrowRight")
    expect(page).to_have_url(re.compile("from=110&to=150"))
    area.press("+")
    expect(page).to_have_url(re.compile("from=120&to=140"))
    area.press("Escape")
    expect(page.locator(".curve-x").last).to_have_text("20k")


@pytest.mark.slow
def test_url_restores_the_filter_smoothing_scale_axis_and_folds(visit, runs):
    page = visit(runs, view="metrics", run="a")
    page.get_by_label("Smoothing").press("End")
    page.get_by_label("Log scale").check()
    page.get_by_label("Axis").select_option("time")
    page.get_by_role("heading", name="Losses").click()
    page.get_by_label("Filter").fill("^(loss|opt)")
    expect(page.locator("article")).to_have_count(2)
    page.reload()
    rate = card(page, "opt/lr")
    expect(rate.locator(".curve-line")).to_have_count(2)
    expect(rate.locator(".raw")).to_have_count(1)
    expect(rate.locator(".curve-y")).to_contain_text(["100", "1000", "10,000"])
    expect(rate.locator(".curve-x").first).to_have_text("0 s")
    expect(page.locator("article:visible")).to_have_count(1)


@pytest.mark.slow
def test_live_run_is_followed_within_the_zoom(visit, tmp_path):
    with start(tmp_path) as run:
        run.log(loss=1, step=11)
        run.flush()
        page = visit(tmp_path, view="metrics", run="a", **{"from": 10, "to": 20})
        for step in range(12, 40):
            run.log(loss=step, later=1, step=step)
        run.flush()
        expect(card(page, "later").locator(".curve-line")).to_have_count(1)
        expect_vertices(card(page, "loss").locator(".curve-line"), 10)
        expect(card(page, "loss").locator(".curve-x").last).to_have_text("20")


@pytest.mark.slow
def test_of_hundreds_of_series_only_those_on_screen_are_drawn(visit, tmp_path, monkeypatch):
    record(tmp_path, "a", [(s, {f"m{n}": n for n in range(300)}) for s in range(3)])
    readings, read = [], MetricSeries.__init__
    monkeypatch.setattr(MetricSeries, "__init__", lambda *given: readings.append(read(*given)))
    page = visit(tmp_path, view="metrics", run="a")
    assert 6 <= page.locator(".curve-line").count() <= 15
    card(page, "m299").scroll_into_view_if_needed()
    expect(card(page, "m299").locator(".last")).to_have_text("299")
    assert len(readings) == 1


def test_hostile_names_stay_text_on_the_page_and_in_the_csv(visit, tmp_path):
    rows = [(s, dict.fromkeys(HOSTILE, value)) for s, value in enumerate([0.1 + 0.2, math.nan])]
    for name in ("a", "b"):
        record(tmp_path, name, rows)
    (tmp_path / "b").rename(tmp_path / HOSTILE[0])
    page = visit(tmp_path, view="metrics", run=["a", HOSTILE[0]], smoothing=0.9)
    assert sorted(page.locator("article h3").all_inner_texts()) == sorted(HOSTILE)
    formula = card(page, HOSTILE[3])
    formula.locator(".curve-area").press("Home")
    expect(formula.locator(".curve-readout .name")).to_have_text(["a", HOSTILE[0]])
    expect(page.locator("main img, main a[href*='//x.invalid']")).to_have_count(0)
    with page.expect_download() as download:
        formula.get_by_role("link", name="CSV").click()
    table = csv.DictReader(download.value.path().read_text().splitlines())
    assert [(row["run"], row["name"], row["step"], row["value"]) for row in table] == [
        (run, f"'{HOSTILE[3]}", step, value)
        for run in ("a", HOSTILE[0])
        for step, value in (("0", "0.30000000000000004"), ("1", "nan"))
    ]


@pytest.mark.slow
def test_html_report_zooms_and_hides_what_needs_a_server(page, runs, tmp_path):
    (report := tmp_path / "report.html").write_text(
        static_report.render(runs / "a"), encoding="utf-8"
    )
    page.goto(f"{report.as_uri()}#view=metrics")
    expect(card(page, "loss").locator(".curve-y").last).to_have_text("50")
    page.goto(f"{report.as_uri()}#view=metrics&run=a&from=100&to=900")
    expect(card(page, "loss").locator(".curve-y").last).to_have_text("2")
    expect(page.get_by_label("Smoothing")).to_be_hidden()
    expect(page.get_by_role("link", name="CSV")).to_have_count(0)
