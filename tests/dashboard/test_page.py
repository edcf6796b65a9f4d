"""The frame of the page, the table of runs and the overview, in a real browser."""

import re
import shutil
import subprocess
import sys

import pytest
from dashboard.browsing import settle, state_of
from playwright.sync_api import expect
from recorded import finding, record, start

import tensorvitals as vitals
from tensorvitals.analysis.evidence import evidence_for
from tensorvitals.store import RunReader

MARKUP = "</script><img src=x onerror=alert(1)><!--"


def log_run(folder, name, losses, **config):
    with vitals.start(dir=folder, name=name, config=config) as run:
        for loss in losses:
            run.log(loss=loss)


@pytest.fixture
def sweep(tmp_path):
    log_run(tmp_path, "slow", [3, 2.5], lr=0.001, model={"depth": 2}, seed=1)
    log_run(tmp_path, "wild", [3, 10], lr=0.1, model={"depth": 2}, seed=1)
    log_run(tmp_path, "best", [3, 0.5], lr=0.01, model={"depth": 4}, seed=1)
    return tmp_path


@pytest.fixture
def marked_up(tmp_path):
    writer = start(tmp_path, "<b>run", world_size=1, config={MARKUP: MARKUP})
    record(writer, range(6))
    writer.add_finding(finding(message=f"{MARKUP}\n{MARKUP}", advice=MARKUP, where=MARKUP))
    writer.close("failed", last_step=5, error=MARKUP)
    log_run(tmp_path, "plain", [1], other=1)
    return writer.path


def names(page):
    return page.locator("tbody tr td:nth-child(2)")


def test_it_opens_on_the_alarm_which_leads_to_its_layer_and_source_line(visit, demo):
    (alarm,) = (one for one in vitals.load(demo).findings if one.is_alarm)
    page = visit(demo)
    card = page.locator(".finding").first
    expect(card.locator("h2")).to_have_text(alarm.message.split("\n")[0])
    expect(card.locator(".source")).to_contain_text("scores.softmax")
    expect(card.locator("figure .nan")).to_have_count(1)

    card.get_by_role("link", name=f"Show {alarm.where} at step {alarm.step}").click()
    expect(page.locator(".view.layers")).to_contain_text("scores.softmax")
    expect(page).to_have_url(re.compile(f"layer={alarm.where}&step={alarm.step}"))
    page.reload()
    expect(page.locator(".view.layers")).to_contain_text("scores.softmax")
    page.go_back()
    expect(page.locator(".finding .source")).to_be_visible()


def test_the_evidence_is_the_tensor_that_went_wrong(demo):
    recording = vitals.load(demo)
    alarm = recording.findings[0]
    (evidence,) = evidence_for(RunReader(recording.path), alarm).series
    rows = recording.stats(alarm.where, signal="output", steps=evidence.steps[:-1].tolist())
    assert (evidence.label, evidence.steps[-1]) == (f"{alarm.where} output: rms", alarm.step)
    assert evidence.values == pytest.approx([*rows["rms"].to_pylist(), float("nan")], nan_ok=True)


def test_the_table_sorts_filters_and_shows_only_settings_that_differ(visit, sweep):
    page = visit(sweep, view="runs")
    expect(names(page)).to_have_text(["best", "slow", "wild"])  # ranked by the training loss
    assert page.locator("th").all_inner_texts()[-4:] == [
        "lr",
        "model.depth",
        "last step",
        "started",
    ]
    page.get_by_role("link", name="last loss").click()
    expect(names(page)).to_have_text(["best", "slow", "wild"])
    page.keyboard.press("Enter")
    expect(names(page)).to_have_text(["wild", "slow", "best"])
    page.keyboard.press("/")
    page.keyboard.type("depth=2")
    expect(names(page)).to_have_text(["wild", "slow"])
    page.reload()
    expect(names(page)).to_have_text(["wild", "slow"])
    expect(page.locator("th").nth(-3)).to_have_text("lr")


@pytest.mark.slow
def test_ticked_runs_are_overlaid_in_their_own_colours(visit, sweep):
    page = visit(sweep, view="runs")
    page.get_by_label("Overlay best").check()
    page.get_by_label("Overlay wild").check()
    expect(page.locator(".chip .name")).to_have_text(["best", "wild"])
    page.keyboard.press("2")
    expect(page.locator(".overview .curve-line")).to_have_count(2)
    settle(page)
    colours = "(all, property) => all.map((one) => getComputedStyle(one)[property])"
    dots = page.locator(".chip .dot").evaluate_all(colours, "backgroundColor")
    assert len(set(dots)) == 2
    assert set(page.locator(".curve-line").evaluate_all(colours, "stroke")) == set(dots)


@pytest.mark.slow
def test_a_click_counts_though_a_refresh_falls_between_press_and_release(visit, sweep):
    page = visit(sweep, view="runs")
    page.get_by_role("link", name="Metrics").hover()
    page.mouse.down()
    page.wait_for_event("requestfinished", lambda request: "runs/pulse" in request.url)
    page.wait_for_timeout(200)
    page.mouse.up()
    expect(page).to_have_url(re.compile("view=metrics"))

    # Both in one task, so the key comes before the link's `hashchange` event.
    page.evaluate("""() => {
      location.hash = "view=metrics&run=slow";
      dispatchEvent(new KeyboardEvent("keydown", { key: "2" }));
    }""")
    assert state_of(page) == {"view": "overview", "run": "slow"}


def test_a_live_runs_alarm_appears_by_itself(visit, tmp_path):
    writer = start(tmp_path, world_size=1)
    record(writer, range(3))
    writer.flush()
    page = visit(tmp_path)
    expect(page.locator(".clear")).to_have_text("No alarm so far.")
    record(writer, range(3, 6))
    writer.add_finding(finding())
    writer.close(last_step=5)
    expect(page.locator(".finding h2")).to_have_text("NaN in stem")
    expect(page.locator(".title")).to_contain_text("finishedsteps 0–5")


@pytest.mark.slow
def test_an_empty_folder_says_so_and_then_shows_its_first_run(visit, tmp_path):
    page = visit(tmp_path)
    expect(page.locator(".notice")).to_contain_text("no runs in this folder")
    log_run(tmp_path, "first", [1])
    expect(page.locator(".chip .name")).to_have_text(["first"])
    expect(page.locator(".overview .curve-line")).to_be_attached()


@pytest.mark.slow
def test_a_run_that_is_gone_is_an_error_on_the_page(visit, sweep):
    page = visit(sweep, run="absent")
    expect(page.get_by_role("alert")).to_contain_text("There is no run named 'absent'")
    page.errors[:] = [error for error in page.errors if "404" not in error]
    page.get_by_role("link", name="Runs").click()
    expect(names(page)).to_have_count(3)


@pytest.mark.slow
def test_a_damaged_run_is_not_passed_off_as_empty_and_leaves_the_others_shown(visit, sweep):
    (file,) = (sweep / "wild").rglob("metrics/*.parquet")
    whole = file.read_bytes()
    file.write_bytes(whole[:100])
    page = visit(sweep, view="metrics", run="wild", metric="^loss$")
    expect(page.locator("main .notice")).to_contain_text("In what can be read")
    page.keyboard.press("1")
    page.get_by_label("Overlay wild").check()
    page.get_by_label("Overlay best").check()
    page.keyboard.press("4")
    expect(page.locator(".curve-line")).to_have_count(1)
    expect(page.locator(".damage")).to_contain_text("wild has 1 damaged file")
    file.write_bytes(whole)
    expect(page.locator(".curve-line")).to_have_count(2)
    expect(page.locator(".damage")).to_be_empty()


@pytest.mark.slow
def test_what_another_view_left_in_the_url_hides_nothing(visit, demo):
    left = {"mode": "eval", "layers": "no such", "from": 900, "to": 950}
    page = visit(demo, **left)
    page.get_by_role("button", name="All steps").click()
    expect(page.locator(".overview .curve-line")).to_have_count(1)
    page.go_back()
    for view, link in (("Overview", "Show blocks.0.attn"), ("Graph", "Open in Layers")):
        page.get_by_role("link", name=view, exact=True).click()
        page.get_by_role("link", name=link).click()
        expect(page.locator(".branch [aria-current]")).to_have_text("attn")
        page.go_back()


@pytest.mark.slow
def test_every_view_fits_a_narrow_window(visit, demo, tmp_path):
    for name in ("a", "b"):
        shutil.copytree(demo / "demo", tmp_path / name)
    page = visit(tmp_path, run=["a", "b"])
    page.set_viewport_size({"width": 1024, "height": 700})
    for tab in page.locator("nav a").all():
        tab.click()
        expect(tab).to_have_attribute("aria-current", "page")
        settle(page)
        right = "all => Math.max(0, ...all.map((one) => one.getBoundingClientRect().right))"
        assert page.locator("select, button, .card").evaluate_all(right) <= 1024 - 8


@pytest.mark.slow
def test_the_theme_follows_the_system_until_one_is_chosen(visit, sweep):
    page = visit(sweep, view="runs")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.get_by_label("Use the light theme").click()
    expect(page.locator("html")).to_have_attribute("data-theme", "light")


def test_a_runs_text_stays_text(visit, marked_up):
    page = visit(marked_up.parent, run=marked_up.name)
    expect(page.locator(".finding h2")).to_have_text(MARKUP)
    page.keyboard.press("1")
    expect(page.locator(".setting", has_text=MARKUP)).to_have_count(1)
    assert page.locator("img, table b").count() == 0


def html_report(run, file):
    command = [sys.executable, "-m", "tensorvitals", "report", run, "--html", file]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_html_report_needs_nothing_but_itself(page, demo, tmp_path):
    copy = shutil.copytree(demo / "demo", tmp_path / "demo")
    assert html_report(copy, tmp_path / "report.html").returncode == 0
    shutil.rmtree(copy)
    page.context.set_offline(True)
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("nav a")).to_have_text(["Overview", "Layers", "Metrics"])
    expect(page.locator(".overview .curve-line")).to_have_count(1)
    page.get_by_role("link", name="Show blocks.0.attn").click()
    expect(page.locator(".view.layers")).to_contain_text("scores.softmax")
    expect(page.locator(".view.layers canvas").first).to_be_visible()
    page.get_by_role("link", name="Metrics").click()
    expect(page.locator(".view.metrics .curve-line").first).to_be_attached()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_the_html_report_keeps_text_as_text(page, marked_up, tmp_path):
    assert html_report(marked_up, tmp_path / "report.html").returncode == 0
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".finding h2")).to_have_text(MARKUP)
    assert page.locator("img").count() == 0


def test_the_html_report_replaces_no_other_kind_of_file(sweep):
    (log := sweep / "metrics.csv").write_text("step,loss\n1,2\n")
    process = html_report(sweep, log)
    assert (process.returncode, log.read_text()) == (2, "step,loss\n1,2\n")
    assert "left alone" in process.stderr


@pytest.mark.slow
def test_a_notebook_shows_a_recording_and_the_dashboard(page, marked_up):
    page.set_content(vitals.load(marked_up)._repr_html_())
    expect(page.locator("pre")).to_contain_text(f"error: {MARKUP}")
    assert (page.locator("img").count(), page.locator("svg path").count()) == (0, 1)

    dashboard = vitals.ui(marked_up, port=0)
    try:
        page.set_content(dashboard._repr_html_())
        expect(page.frame_locator("iframe").locator(".finding h2")).to_have_text(MARKUP)
        page.goto("about:blank")
    finally:
        dashboard.close()
