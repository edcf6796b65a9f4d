"""The line chart and the colours that all views share."""

import itertools
import re

import numpy as np
import pytest
from crossing import slow
from dashboard.browsing import settle, state_of
from dashboard.test_metrics import ask, card, record, start
from playwright.sync_api import expect

import tensorvitals as vitals

FIRST, LAST, SPIKE = 1000, 5999, 3333
SWEEP = [f"lr-{n}" for n in range(12)]
# Machado, Oliveira and Fernandes (2009): no protan, deutan or tritan cones, on linear RGB.
COLOR_BLINDNESS = [
    [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("charts")
    rows = [
        (step, {"loss": 50 if step == SPIKE else 2, "gain": step % 5 - 1})
        for step in range(FIRST, LAST + 1)
    ]
    sampled = [(step, {"probe": step}) for step in range(FIRST, LAST, 125)]
    record(folder, "a", sorted(rows + sampled, key=lambda row: row[0]))
    for name in SWEEP:
        record(folder, name, [(step, {"loss": step}) for step in range(3)])
    return folder


def point_at(page, chart, across, down=0.5):
    box = chart.locator(".curve-area").bounding_box()
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])


def test_a_chart_says_what_it_smoothed_sampled_and_left_out(visit, runs):
    page = visit(runs, view="metrics", run="a", smoothing=0.5, metric_log=1)
    loss, gain, probe = (card(page, name) for name in ("loss", "gain", "probe"))
    point_at(page, loss, (SPIKE - FIRST) / (LAST - FIRST), down=0.05)
    expect(loss.locator(".curve-readout > *")).to_have_text(["step 3,333", "raw50smoothed26"])
    expect(probe.locator(".curve-readout")).to_contain_text("at step 3,375")
    expect(probe.locator("g:not(.raw) > .curve-samples")).to_have_attribute(
        "d", re.compile("^(M[^M]*){40}$")
    )
    expect(loss.locator(".curve-samples, .omitted")).to_have_count(0)
    expect(gain.locator(".omitted")).to_have_text("The log scale leaves out 2,000 values ≤ 0")
    expect(gain.locator(".last")).to_have_text("3")


def test_values_that_a_log_scale_drops_are_counted_within_the_zoom(runs):
    assert ask(runs, name="gain", width=3, **{"from": 2001, "to": 2099})["not_positive"] == 39


@pytest.mark.slow
def test_keys_never_zoom_or_move_past_the_run(visit, runs):
    page = visit(runs, view="metrics", run="a", metric="loss", **{"from": 1100, "to": 2100})
    area = page.locator(".curve-area")

    def zoom_after(*keys):
        for key in keys:
            area.press(key)
            settle(page)
        return [state_of(page).get(end) for end in ("from", "to")]

    assert zoom_after("Shift+ArrowLeft") == ["1000", "2000"]
    assert zoom_after("-") == ["1000", "3000"]
    assert zoom_after("-", "-") == zoom_after("-") == [None, None]
    assert None not in zoom_after("+")
    assert zoom_after("0") == [None, None]


@pytest.mark.slow
def test_a_live_refresh_keeps_the_readout_and_the_focus(visit, tmp_path):
    with start(tmp_path) as run:

        def log(steps, *others):
            for step in steps:
                run.log(dict.fromkeys(["loss", *others], step), step=step)
            run.flush()

        log(range(11))
        page = visit(tmp_path, view="metrics", run="a")
        loss = card(page, "loss")
        heading = loss.locator(".curve-readout > .faint")
        point_at(page, loss, 0.5)
        expect(heading).to_have_text("step 5")
        log(range(11, 21))
        expect(heading).to_have_text("step 10")
        expect(heading).to_be_visible()

        page.mouse.move(0, 0)
        loss.locator(".curve-area").press("End")
        log(range(21, 31), "a_loss", "new/section")
        expect(card(page, "a_loss").locator(".curve-line")).to_have_count(1)
        expect(loss.locator(".curve-area")).to_be_focused()
        expect(heading).to_have_text("step 20")
        expect(heading).to_be_visible()


def lab(color, vision):
    encoded = np.array(list(bytes.fromhex(color[1:]))) / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    to_xyz = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])
    x, y, z = np.cbrt(to_xyz @ np.clip(np.array(vision) @ linear, 0, 1))
    return np.array([116 * y, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("theme", ["light", slow("dark")])
def test_twelve_runs_can_be_told_apart_and_keep_their_styles(visit, runs, theme):
    page = visit(runs, view="metrics", run=SWEEP[:7], theme=theme)

    def styles(names):
        fragment = "".join(f"&run={name}" for name in names)
        page.evaluate(f"location.hash = 'view=metrics&theme={theme}{fragment}'")
        expect(page.locator(".curve-line")).to_have_count(len(names))
        read = """(all) => all.map((one) => [one.parentNode.dataset.name,
            [one.getAttribute('stroke'), one.getAttribute('stroke-dasharray')]])"""
        return dict(page.locator(".curve-line").evaluate_all(read))

    before = styles(SWEEP[:7])
    after = styles(SWEEP[::-1])
    assert before.items() <= after.items()
    expect(page.locator(".run-legend > span")).to_have_text(SWEEP[::-1])
    for (one, dash), (other, other_dash) in itertools.combinations(after.values(), 2):
        visions = [np.eye(3), *(COLOR_BLINDNESS if dash == other_dash else [])]
        assert min(np.linalg.norm(lab(one, v) - lab(other, v)) for v in visions) > 14


@pytest.mark.slow
def test_a_few_runs_never_have_two_blues(visit, runs):
    page = visit(runs, view="metrics", run=SWEEP[:6], theme="light")
    read = "(all) => all.map((one) => [one.getAttribute('stroke'), one.parentNode.dataset.name])"
    blues = ("#0b62c4", "#4fb3e8")
    names = dict(page.locator(".curve-line").evaluate_all(read))
    for chosen in ([names[blue] for blue in blues], SWEEP[7:]):
        page.evaluate("(runs) => location.hash = 'view=metrics&run=' + runs.join('&run=')", chosen)
        expect(page.locator(".curve-line")).to_have_count(len(chosen))
        assert blues[1] not in dict(page.locator(".curve-line").evaluate_all(read))


@pytest.mark.slow
def test_a_reload_keeps_the_colours_of_runs_that_were_reordered(visit, runs):
    page = visit(runs, view="metrics", run=SWEEP[:7])
    page.evaluate(
        "(runs) => location.hash = 'view=metrics&run=' + runs.join('&run=')", SWEEP[6::-1]
    )
    legend = page.locator(".run-legend")
    expect(legend.locator("span")).to_have_text(SWEEP[6::-1])
    before = legend.inner_html()
    page.reload()
    settle(page)
    assert legend.inner_html() == before


@pytest.mark.slow
def test_each_of_twenty_classes_of_an_embedding_has_its_own_look(visit, tmp_path):
    with start(tmp_path) as run:
        vectors = np.random.default_rng(0).normal(size=(200, 4))
        run.log(points=vitals.Embedding(vectors, list(range(20)) * 10))
    page = visit(tmp_path, view="metrics", run="a")
    expect(page.locator(".plot-legend button")).to_have_count(20)
    read = "(all) => all.map((one) => one.getAttribute('stroke') + one.parentNode.classList)"
    assert len(set(page.locator(".curve-dots").evaluate_all(read))) == 20
