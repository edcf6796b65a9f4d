import base64
import io
import json

import numpy as np
import PIL.Image
import pytest
import torch
from dashboard.browsing import settle
from playwright.sync_api import expect

import tensorvitals as vitals
from tensorvitals.dashboard.api import samples
from tensorvitals.dashboard.request import ApiRequest
from tensorvitals.dashboard.run_registry import RunRegistry

HOSTILE = "<img src=x onerror=alert(1)>"
COUNT = 60
IMAGES = np.random.default_rng(0).integers(256, size=(COUNT, 3, 20, 40), dtype=np.uint8)
LAYERS = [
    {"probability": 0.9, "boxes": [[0, 0, 20, 20]]},
    {"probability": 0.6, "boxes": [[10, 5, 10, 5], [0, 0, 4, 4]]},
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    with vitals.start(dir=folder, name="kept") as run:
        labels = [HOSTILE if at % 3 == 0 else "dog" for at in range(COUNT)]
        fields = {"image": IMAGES, "label": labels, "prediction": ["dog"] * COUNT}
        run.log_samples("a", fields, loss=np.arange(COUNT) + 100.0, step=1)
        run.log_samples("a", fields, loss=np.arange(COUNT) + 0.0, step=2)
        saved = {"label": 0, "label_name": HOSTILE, "mode": "keep", "reason": None}
        texts = [json.dumps(saved | {"layers": LAYERS}), "not one of ours"]
        run.log_samples("why", image=torch.from_numpy(IMAGES[:2]).bfloat16(), explanation=texts)
    vitals.start(dir=folder, name="none").close()
    return folder


def losses(page):
    return page.locator("figure .sorted dd")


def test_the_worst_of_the_last_step_come_first_with_their_own_pictures(visit, runs):
    page = visit(runs, view="samples", run="kept")
    expect(losses(page)).to_have_text([str(loss) for loss in range(59, 11, -1)])
    source = page.locator("figure img").first.get_attribute("src")
    picture = PIL.Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))
    assert np.array_equal(picture, IMAGES[59].transpose(1, 2, 0))
    page.get_by_role("button", name="Next").press("Enter")
    expect(losses(page)).to_have_text([str(loss) for loss in range(11, -1, -1)])


@pytest.mark.slow
def test_a_category_is_picked_and_restored_from_the_url(visit, runs):
    page = visit(runs, view="samples", run="kept")
    page.get_by_role("link", name=f"{HOSTILE} 20").click()
    expect(page.locator(".wrong")).to_have_count(20)
    settle(page)
    page.get_by_label("Step").select_option("1")
    for _ in range(2):
        expect(losses(page)).to_have_text([str(loss) for loss in range(157, 99, -3)])
        expect(page.locator(".wrong")).to_have_count(20)
        page.reload()


@pytest.mark.slow
def test_boxes_lie_over_their_pixels(visit, runs):
    page = visit(runs, view="samples", run="kept", **{"samples.name": "why"})
    expect(page.locator("figcaption")).to_have_text(f"{HOSTILE}: probability 0.6 from these alone")
    expect(page.locator("figure").last).to_contain_text("not one of ours")
    frame = page.locator(".frame").first.bounding_box()
    box = page.locator(".boxes rect").first.bounding_box()
    scale = frame["width"] / 40  # the picture is half as high as its frame, and centred in it
    middle = [box["x"] + box["width"] / 2 - frame["x"], box["y"] + box["height"] / 2 - frame["y"]]
    assert middle == pytest.approx([15 * scale, (10 + 7.5) * scale], abs=1)
    page.get_by_label("Boxes", exact=True).select_option("layer 1")
    expect(page.locator(".boxes rect")).to_have_count(1)
    numeric = """import("./static/views/samples/tile.js").then(
      ({ verdict }) => verdict({ name: "1", mode: "keep" }, { probability: 1 }).textContent)"""
    assert page.evaluate(numeric) == "class 1: probability 1 from these alone"


def test_a_run_with_none_says_how_to_keep_some(visit, runs):
    expect(visit(runs, view="samples", run="none").locator("main")).to_contain_text("log_samples")


@pytest.mark.slow
def test_a_sample_opens_large_with_its_fields_and_every_layer_of_its_explanation(visit, runs):
    page = visit(runs, view="samples", run="kept", **{"samples.name": "why"})
    dialog = page.get_by_role("dialog")
    page.locator(".gallery figure").first.click()
    captions = [f"{HOSTILE}: probability {one['probability']} from these alone" for one in LAYERS]
    expect(dialog.locator("figcaption")).to_have_text(["image 40×20", *captions])
    page.keyboard.press("ArrowRight")
    expect(dialog).to_contain_text("not one of ours")
    assert dialog.locator(".frame").bounding_box()["width"] > 500
    page.keyboard.press("Escape")
    expect(page.get_by_label("Open sample 2")).to_be_focused()
    page.keyboard.press("Enter")
    expect(dialog.locator("h2")).to_have_text("Sample 2 of 2")
    page.reload()
    expect(dialog.locator("h2")).to_have_text("Sample 2 of 2")


@pytest.mark.slow
def test_turning_the_order_returns_to_the_first_page(visit, runs):
    page = visit(runs, view="samples", run="kept", **{"samples.page": 1})
    page.get_by_label("Lowest first").check()
    expect(losses(page)).to_have_text([str(loss) for loss in range(48)])


def first_page(folder):
    return samples.page(ApiRequest(RunRegistry(folder), [("run", "run"), ("name", "val")]))


TRUE = [0, 1, 1]
GUESSED = [0, 1, 0]
TRUE_NAMES = ["cat", "dog", "dog"]
GUESSED_NAMES = ["cat", "dog", "cat"]


@pytest.mark.parametrize(
    ("fields", "wrong"),
    [
        ({"label_name": TRUE_NAMES, "label": TRUE, "prediction": GUESSED}, "prediction"),
        ({"label": TRUE, "label_name": TRUE_NAMES, "predicted": GUESSED_NAMES}, "predicted"),
        (
            {"target_length": [7, 8, 9], "y_true": TRUE, "pred_ok": [1, 1, 0], "y_hat": GUESSED},
            "y_hat",
        ),
        ({"coarse_label": [5, 5, 5], "fine_label": TRUE, "fine_pred": GUESSED}, "fine_pred"),
        ({"category": [4, 5, 6], "labels": [False, True, True], "preds": GUESSED}, "preds"),
        ({"label_name": TRUE_NAMES, "prediction": GUESSED}, None),
        ({"label": TRUE_NAMES, "prediction": ["0", "1", "0"]}, None),
    ],
)
def test_a_prediction_is_compared_only_with_a_label_of_its_own_kind(tmp_path, fields, wrong):
    with vitals.start(dir=tmp_path, name="run", system=False) as run:
        run.log_samples("val", fields)
    assert [row["wrong"] for row in first_page(tmp_path)["rows"]] == [None, None, wrong]


@pytest.mark.parametrize(
    ("k", "has_epochs", "step"), [(50, 0, "all"), (300, 0, "all"), (50, 1, "6")]
)
def test_the_worst_of_several_steps_open_as_one_set(tmp_path, k, has_epochs, step):
    losses = np.random.default_rng(0).random((7, 64))
    with vitals.start(dir=tmp_path, name="run", system=False) as run:
        for at, loss in enumerate(losses):
            run.log_samples("val", loss=loss, step=at, keep=vitals.samples.Worst(k))
            if has_epochs:
                run.end_epoch()
    found = first_page(tmp_path)
    assert (found["chosen"]["step"], found["count"]) == (step, k)


def test_each_epochs_worst_are_one_choice_and_the_latest_opens(visit, tmp_path):
    with vitals.start(dir=tmp_path, name="run", system=False) as run:
        for first, k in ((0, 3), (100, 6)):
            for step in range(first, first + 3):
                run.log_samples("val", loss=[0.0, 1.0], step=step, keep=vitals.samples.Worst(k))
            run.end_epoch()
    page = visit(tmp_path, view="samples")
    choice = page.get_by_label("Step", exact=True)
    expect(choice.locator("option")).to_have_text(["100-102", "0-2", "all"])
    expect(page.locator(".gallery > *")).to_have_count(6)
    choice.select_option("0-2")
    expect(page.locator(".gallery > *")).to_have_count(3)
