import base64
import io

import numpy as np
import PIL.Image
import pytest
from crossing import slow
from dashboard.browsing import state_of
from playwright.sync_api import expect
from tensorboardX import SummaryWriter

import tensorvitals as vitals
from tensorvitals.dashboard import static_report
from tensorvitals.dashboard.api import all_routes
from tensorvitals.dashboard.request import ApiRequest
from tensorvitals.dashboard.run_registry import RunRegistry

HOSTILE = ["<img src=x onerror=alert(1)>", '<a href="//x">y', "%{x}"]


def start(folder):
    return vitals.start(dir=folder, name="a", rules=(), system=False)


def card(page, name):
    return page.get_by_role("article", name=name, exact=True)


def first_item(folder, name, kind):
    asked = [("run", "a"), ("name", name), ("kind", kind)]
    return all_routes()["media/at"](ApiRequest(RunRegistry(folder), asked))["items"][0]


def pixels_of(source):
    return np.array(PIL.Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))


@pytest.mark.slow
def test_slider_moves_by_keyboard_and_follows_the_latest_step_unless_moved(visit, tmp_path):
    with start(tmp_path) as run:

        def log(step):
            grey = np.full((5, 6), step, np.uint8)
            run.log(note=f"text {step}", picture=vitals.Image(grey), step=step)
            run.flush()

        for step in (0, 10, 20):
            log(step)
        page = visit(tmp_path, view="metrics", run="a")
        note, picture = card(page, "note"), card(page, "picture")
        note.get_by_role("slider").press("ArrowLeft")
        expect(note.locator("pre")).to_have_text("text 10")
        log(30)
        expect(picture.locator("output")).to_have_text("step 30")
        expect(note.locator("pre")).to_have_text("text 10")
    page.reload()
    expect(note.locator("pre")).to_have_text("text 10")
    assert pixels_of(picture.locator("img").get_attribute("src")).tolist() == [[30] * 6] * 5
    note.get_by_role("slider").press("End")
    expect(note.locator("pre")).to_have_text("text 30")
    assert "note" not in str(state_of(page))


@pytest.mark.parametrize("is_report", [False, slow(True)])
def test_every_kind_is_drawn_and_its_text_stays_text(visit, page, tmp_path, is_report):
    vectors = np.random.default_rng(0).normal(size=(6, 4))
    with start(tmp_path / "runs") as run:
        run.log(
            text="\n".join(HOSTILE),
            image=vitals.Image(np.zeros((2, 3, 8, 8)), caption=HOSTILE[0]),
            points=vitals.Embedding(vectors[:3], HOSTILE),
            classes=vitals.Embedding(vectors, ["<b>x</b>", "%{x}"] * 3),
            pr=vitals.PRCurve([0, 1, 1], [0.1, 0.4, 0.9]),
            spread=vitals.Histogram([1, 2, 2, np.nan]),
            tensor=np.array([[1.0, 3.0], [np.inf, 2.0]]),
        )
    if is_report:
        (report := tmp_path / "a.html").write_text(static_report.render(run.path), encoding="utf-8")
        page.goto(f"{report.as_uri()}#view=metrics")
    else:
        visit(tmp_path / "runs", view="metrics", run="a")
    expect(card(page, "text").locator("pre")).to_have_text("\n".join(HOSTILE))
    expect(card(page, "image").locator("figcaption")).to_have_text(HOSTILE[0])
    expect(card(page, "points").locator(".plot-label")).to_have_text(HOSTILE)
    expect(card(page, "classes").locator(".plot-legend button")).to_have_text(["%{x}", "<b>x</b>"])
    expect(card(page, "pr").locator(".curve-line")).to_have_count(1)
    expect(card(page, "spread")).to_contain_text("NaN or Inf in 1 value")
    expect(card(page, "tensor")).to_contain_text("float64 [2 × 2] min 1 mean 2 max 3")
    expect(page.locator("main img")).to_have_count(2)
    expect(page.locator("main a")).to_have_count(0)


@pytest.mark.slow
def test_an_embedding_names_the_pointed_vector_zooms_and_hides_a_class(visit, tmp_path):
    with start(tmp_path) as run:
        vectors = np.array([[0.0], [1], [2], [10]])
        run.log(points=vitals.Embedding(vectors, ["a", "b", "c", "d"]))
        run.log(classes=vitals.Embedding(vectors, ["a", "a", "b", "b"]))
    page = visit(tmp_path, view="metrics", run="a")
    area = card(page, "points").locator(".curve-area")
    labels = area.locator(".plot-label")
    box = area.bounding_box()
    middle = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + box["width"] - 10, middle)
    expect(area.locator(".curve-readout")).to_have_text("d")
    page.mouse.move(box["x"] + box["width"] / 2, middle)
    page.mouse.down()
    page.mouse.move(box["x"], middle)
    page.mouse.up()
    expect(labels).to_have_text(["a", "b", "c"])
    area.dblclick()
    expect(labels).to_have_text(["a", "b", "c", "d"])
    card(page, "classes").get_by_role("button", name="a", exact=True).click()
    expect(card(page, "classes").locator("g")).to_have_attribute("data-name", "b")


def test_tensorboard_images_are_exact_and_its_uneven_bins_are_evened(tmp_path):
    random = np.random.default_rng(0)
    pixels, values = random.integers(256, size=(3, 5, 7), dtype=np.uint8), random.random(50_000)
    with SummaryWriter(str(tmp_path / "a")) as writer:
        writer.add_image("picture", pixels, 3)
        writer.add_histogram("spread", values, 3)
    (source,) = first_item(tmp_path, "picture", "image")["sources"]
    np.testing.assert_array_equal(pixels_of(source), pixels.transpose(1, 2, 0))
    spread = first_item(tmp_path, "spread", "histogram")
    assert np.ptp(np.diff(spread["edges"])) < 1e-12
    assert spread["counts"].sum() == pytest.approx(len(values))
    np.testing.assert_allclose(
        spread["counts"], np.histogram(values, spread["edges"])[0], rtol=0.15
    )


def test_large_embedding_is_sampled_and_keeps_each_label_with_its_point(tmp_path):
    vectors = np.arange(5000.0)[:, None] * [3, 4]
    vectors[7] = np.nan
    with start(tmp_path) as run:
        run.log(e=vitals.Embedding(vectors, range(5000)))
    item = first_item(tmp_path, "e", "embedding")
    labels = np.array(item["labels"], float)
    assert len(labels) == 3000
    assert item["not_finite"] == 1
    np.testing.assert_allclose(item["x"], 5 * (labels - labels.mean()), atol=1e-6)


@pytest.mark.slow
def test_missing_file_is_named_and_the_rest_is_shown(visit, tmp_path):
    with start(tmp_path) as run:
        run.log(picture=vitals.Image(np.zeros((5, 5))), note="still here")
    next(run.path.rglob("*.png")).unlink()
    page = visit(tmp_path, view="metrics", run="a")
    expect(card(page, "picture").get_by_role("alert")).to_contain_text(".png")
    expect(card(page, "note")).to_contain_text("still here")


@pytest.mark.slow
def test_a_new_step_keeps_a_plots_zoom_hidden_classes_and_focus(visit, tmp_path):
    with start(tmp_path) as run:

        def log(step, names):
            vectors = np.array([[0.0], [1], [2], [10]])
            points = vitals.Embedding(vectors, list(names))
            run.log(points=points, classes=vitals.Embedding(vectors, list("xxyy")), step=step)
            run.flush()

        log(0, "abcd")
        page = visit(tmp_path, view="metrics", run="a")
        points, classes = card(page, "points"), card(page, "classes")
        classes.get_by_role("button", name="x", exact=True).click()
        points.locator(".curve-area").press("ArrowRight")
        expect(points.locator(".curve-readout")).to_have_text("a")
        page.keyboard.press("+")
        expect(points.locator(".plot-label")).to_have_text(list("abc"))
        log(1, "efgh")
        expect(points.locator(".plot-label")).to_have_text(list("efg"))
    expect(points.locator(".curve-area")).to_be_focused()
    expect(classes.locator("output")).to_have_text("step 1")
    expect(classes.locator("g")).to_have_attribute("data-name", "y")
    points.get_by_role("button", name="Show all").click()
    expect(points.locator(".plot-label")).to_have_text(list("efgh"))


@pytest.mark.slow
def test_a_zoomed_histogram_still_stands_on_zero(visit, tmp_path):
    with start(tmp_path) as run:
        run.log(spread=vitals.Histogram(np.linspace(0, 1, 10_000)))
    page = visit(tmp_path, view="metrics", run="a")
    page.locator(".curve-area").press("+")
    expect(page.get_by_role("button", name="Show all")).to_be_visible()
    expect(page.locator(".curve-y").first).to_have_text("0")
