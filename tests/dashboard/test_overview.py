"""The audit's checklist and pictures, and the findings of a live run, in a real browser."""

import stat
import sys

import forked
import pytest
from dashboard.browsing import settle, state_of
from dashboard.test_page import MARKUP, html_report
from playwright.sync_api import expect
from recorded import finding, record, rows_of, start

from tensorvitals.analysis.report import build_report
from tensorvitals.core.records import Media, MetricsRecord, SeriesKey
from tensorvitals.dashboard import static_report


@pytest.fixture(scope="module")
def silent_demo(tmp_path_factory):
    home = tmp_path_factory.mktemp("silent")
    process = forked.run([sys.executable, "-m", "tensorvitals", "demo", "--silent"], cwd=home)
    assert process.returncode == 0, process.stderr
    return home / "vitals"


def test_the_html_report_of_the_demo_is_small(demo):
    assert len(static_report.render(demo).encode()) < 1_500_000


@pytest.mark.slow
def test_the_html_report_holds_the_audit_and_is_small(page, silent_demo, tmp_path):
    file = tmp_path / "report.html"
    assert html_report(silent_demo, file).returncode == 0
    assert file.stat().st_size < 1_500_000
    assert stat.S_IMODE(file.stat().st_mode) == 0o600  # it has the example's text
    page.goto(file.as_uri())
    settle(page)
    rows = [row.split("\t") for row in page.locator(".checklist tr").all_inner_texts()]
    checks = build_report(silent_demo).checks
    expected = [[c.status, c.kind, "; ".join(c.details).replace("`", "")] for c in checks]
    assert sorted(rows) == sorted(expected)
    assert rows[0][:2] == ["failed", "future_leak"]
    expect(page.locator(".leak-map rect.leak").first).to_be_visible()
    tokens = page.locator(".tokens b").all_inner_texts()
    assert page.locator(".tokens .label").all_inner_texts()[:5] == tokens[1:6]
    assert "#1" not in tokens


def add_fact(writer, kind, step, /, **data):
    writer.add_event("fact", {"kind": kind, "step": step, "data": data})


def test_a_leak_is_a_map_and_an_example_shows_each_token(visit, tmp_path):
    writer = start(tmp_path, world_size=1)
    record(writer, range(4))
    writer.add_finding(finding(kind="future_leak", severity="warning"))
    moved = [[1, 1, 1], [0.25, 1, 1], [0, 0, 1]]
    leak = {"unit": "position", "edges": [0, 1, 2, 3], "forbidden": ["000", "100", "110"]}
    add_fact(writer, "leak_map", 3, kind="future_leak", where="stem", moved=moved, **leak)
    add_fact(writer, "check", 3, kind="padding_leak", method="", applies=False, detail="no padding")
    example = {"first": 0, "length": 3, "offset": 1, "states": "msp", "labelled": "100"}
    add_fact(writer, "example", 3, losses=[2.5, None, None], **example)
    writer.flush()
    page = visit(tmp_path)
    expect(page.locator(".checklist tr", has_text="padding_leak")).to_have_text(
        "not applicablepadding_leakno padding"
    )
    expect(page.locator(".leak-map rect.leak")).to_have_count(1)
    readout = page.locator(".leak-map .readout")
    expect(readout).to_have_text(
        "Changing position 1 moves the output at position 0 by 0.25. It must not."
    )
    page.locator(".leak-map svg").press("ArrowRight")
    moved_on = "Changing position 2 does not move the output at position 0."
    expect(readout).to_have_text(moved_on)
    expect(page.locator(".tokens li")).to_have_text(["#0#12.50", "#1––", "#2––"])
    expect(page.locator(".tokens .state-p")).to_have_text("#2")

    text = {"text": "", "pieces": ["a ", MARKUP, "_"], "labels": ["b", "", ""]}
    writer.add_media(Media(3, 0.0, "audit/example", "text", text))
    writer.close(last_step=3)
    expect(page.locator(".tokens b")).to_have_text(["a␣", MARKUP.replace(" ", "␣"), "_"])
    expect(page.locator(".example")).not_to_contain_text("--keep-example")
    expect(readout).to_have_text(moved_on)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["label_shift", "unlearnable_token"])
def test_a_finding_about_labels_leads_to_the_examples_first_label(visit, page, tmp_path, kind):
    writer = start(tmp_path, world_size=1)
    record(writer, range(4))
    writer.add_finding(finding(kind=kind, severity="warning", where=""))
    prompt = 400
    example = {"first": 0, "length": prompt + 4, "offset": 1, "states": "m" * prompt + "mspp"}
    losses = [None] * prompt + [2.5, None, None, None]
    add_fact(writer, "example", 3, labelled="0" * prompt + "1000", losses=losses, **example)
    writer.close(last_step=3)
    page.set_viewport_size({"width": 900, "height": 560})
    visit(tmp_path)
    label = page.locator(".tokens .loss", has_text="2.50")
    expect(label).not_to_be_in_viewport()
    page.get_by_role("button", name="Show the example").press("Enter")
    expect(page.locator(".example")).to_be_focused()
    expect(label).to_be_in_viewport()
    expect(page.get_by_text("tensorvitals audit --keep-example SCRIPT")).to_be_in_viewport()


@pytest.mark.slow
def test_the_first_chart_of_an_rl_run_is_its_reward(page, tmp_path):
    (tmp_path / "ppo.csv").write_text("step,train/loss,rollout/ep_rew_mean\n0,1,-9\n1,2,-5\n")
    (file := tmp_path / "report.html").write_text(static_report.render(tmp_path / "ppo.csv"))
    page.goto(file.as_uri())
    charts = page.locator("section:has(.curve-line) h2")
    expect(charts).to_have_text(["rollout/ep_rew_mean", "train/loss"])


def test_a_new_error_opens_and_a_refresh_keeps_what_the_user_chose(visit, tmp_path):
    writer = start(tmp_path, world_size=1)
    record(writer, range(3))
    early = {"kind": "dead_units", "severity": "warning", "step": 0}
    later = {"kind": "saturated", "severity": "warning", "step": 1}
    writer.add_finding(finding(**early, message="early"))
    writer.add_finding(finding(**later, message="later"))
    writer.flush()
    page = visit(tmp_path)
    opened = page.locator(".finding[open] h2")
    expect(opened).to_have_text(["early"])
    for title in ("early", "later"):
        page.get_by_role("heading", name=title).click()
    record(writer, range(3, 6))
    writer.add_finding(finding(**early, message="early, amended"))
    writer.add_finding(finding(**later, message="later, amended"))
    writer.add_finding(finding())
    writer.close(last_step=5)
    expect(opened).to_have_text(["NaN in stem", "later, amended"])
    page.reload()
    expect(opened).to_have_text(["early, amended", "NaN in stem"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "signal"),
    [("attention_logits", "attention_max_logit"), ("expert_collapse", "expert_load")],
)
def test_a_probes_finding_leads_to_that_probe(visit, tmp_path, kind, signal):
    series = [SeriesKey("mix", "output", 0, "train")]
    series += [SeriesKey("mix", signal, slot, "train") for slot in range(2)]
    writer = start(tmp_path, series=series, world_size=1)
    add_fact(writer, "probes", 0, signals=[signal])
    for step in range(5):
        writer.add_rows(rows_of(step, [[1.0], [0.1], [float("nan") if step == 2 else 0.9]]))
        writer.add_metrics(MetricsRecord(step, 1.0 + step, ("loss",), (1.0,)))
    writer.add_finding(finding(kind=kind, where="mix", severity="warning", slot=1))
    add_fact(writer, "recovery", 2, action="lower_rate")
    writer.close(last_step=4)
    page = visit(tmp_path)
    chart = page.locator(".series").first
    expect(chart.locator(".nan")).to_have_count(1)
    chart.locator(".recovery rect").hover()  # which fails if the bar covers it
    expect(page.locator(".overview .curve-mark.recovery")).to_have_count(1)
    page.get_by_role("link", name="Show mix at step 3").click()
    expect(page.locator(".view.layers canvas").first).to_be_visible()
    settle(page)
    assert {"signal": signal, "layer": "mix", "slot": "1"}.items() <= state_of(page).items()
