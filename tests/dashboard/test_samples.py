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
    expect(page.locator("figcaption")).to_have_text(f"{HOSTILE} 0.6 from these alone")
    expect(page.locator("figure").last).to_contain_text("not one of ours")
    frame = page.locator(".frame").first.bounding_box()
    box = page.locator(".boxes rect").first.bounding_box()
    scale = frame["width"] / 40  # the picture is half as high as its frame, and centred in it
    middle = [box["x"] + box["width"] / 2 - frame["x"], box["y"] + box["height"] / 2 - frame["y"]]
    assert middle == pytest.approx([15 * scale, (10 + 7.5) * scale], abs=1)
    page.get_by_label("Boxes", exact=True).select_option("layer 1")
    expect(page.locator(".boxes rect")).to_have_count(1)


def test_a_run_with_none_says_how_to_keep_some(visit, runs):
    expect(visit(runs, view="samples", run="none").locator("main")).to_contain_text("log_samples")
