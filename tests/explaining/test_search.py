"""The boxes are the right ones, and give the probabilities that are reported."""

import json
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from torch import nn

import tensorvitals as vitals


class Patches(nn.Module):
    """Label i + 1 is on when patch i, as (x, y, side), has more than `needs` of its brightness."""

    def __init__(self, *patches, needs=0.99, finish=lambda logits: logits):
        super().__init__()
        self.patches, self.needs, self.finish, self.batches = patches, needs, finish, []

    def forward(self, images):
        self.batches.append(len(images))
        means = [images[:, :, y : y + n, x : x + n].mean((1, 2, 3)) for x, y, n in self.patches]
        logits = [500 * (mean - self.needs) for mean in means]
        return self.finish(torch.stack([torch.zeros(len(images)), *logits], 1))


def covered(boxes, height, width):
    pixels = np.zeros((height, width), bool)
    for x, y, w, h in boxes:
        assert 0 <= x < x + w <= width
        assert 0 <= y < y + h <= height
        pixels[y : y + h, x : x + w] = True
    return pixels


def reapplied(saved, image, layer):
    """From the JSON alone, with SciPy's blur."""
    sigma = float(saved["mask"].removeprefix("gaussian:"))
    blurred = gaussian_filter(image, (0, sigma, sigma), mode="nearest")
    inside = covered(layer["boxes"], *image.shape[1:])
    return torch.from_numpy(np.where(inside == (saved["mode"] == "keep"), image, blurred))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["keep", "remove"])
@settings(max_examples=12)
@given(x=st.integers(0, 42), y=st.integers(0, 34), side=st.integers(2, 6))
def test_boxes_cover_the_patch_among_more_than_64_windows(mode, x, y, side):
    model = Patches((x, y, side), needs=0.99 if mode == "keep" else 0.01)
    options = {"mode": mode, "mask": 0, "windows": (16, 8), "strides": (2, 1)}
    (found,) = vitals.explain(model, torch.ones(1, 40, 48), **options)
    assert model.batches[1:5] == [64, 64, 64, 17 * 13 - 192]
    assert [len(layer.boxes) for layer in found.layers] == [1, 1]
    for layer in found.layers:
        assert covered(layer.boxes, 40, 48)[y : y + side, x : x + side].all()


@pytest.mark.parametrize("mode", ["keep", "remove"])
@pytest.mark.parametrize("seed", range(3))
def test_each_layer_gives_its_probability_and_reaches_the_threshold(mode, seed):
    torch.manual_seed(seed)
    image = torch.rand(3, 32, 40, dtype=torch.float64)
    detail = image - torch.from_numpy(gaussian_filter(image, (0, 2, 2), mode="nearest"))
    model = nn.Sequential(nn.Flatten(), nn.Linear(image.numel(), 3, dtype=torch.float64))
    with torch.no_grad():
        model[1].weight[2] = detail.flatten() * (torch.rand(image.numel()) - 0.2) / 12
        model[1].bias[2] -= model(image[None])[0, 2] - 4
    (found,) = vitals.explain(model, image, mode=mode, threshold=0.6, strides=(4, 4, 2))
    saved = json.loads(found.to_json())
    assert len(saved["layers"]) >= 2
    assert saved["probability"] == pytest.approx(model(image[None]).softmax(1)[0, 2].item())
    areas = []
    for index, layer in enumerate(saved["layers"]):
        applied = reapplied(saved, image.numpy(), layer)
        probability = model(applied[None]).softmax(1)[0, 2].item()
        assert layer["probability"] == pytest.approx(probability, abs=1e-9)
        assert probability >= 0.6 if mode == "keep" else probability <= 0.6
        torch.testing.assert_close(found.apply(index), applied)
        areas.append(covered(layer["boxes"], 32, 40).sum())
    assert (np.diff(areas) < 0).all()

    def leaves(region):
        for child in region.children:
            assert (covered([child.box], 32, 40) <= covered([region.box], 32, 40)).all()
        return [box for child in region.children for box in leaves(child)] or [region.box]

    assert tuple(box for region in found.tree for box in leaves(region)) == found.boxes


def test_two_corners_that_help_only_together_are_found_without_spare_boxes():
    class Both(nn.Module):
        def forward(self, x):
            return 10 * x[:, 0, 0, -1] * x[:, 0, -1, 0] - 5

    (found,) = vitals.explain(Both(), torch.ones(1, 32, 32), mask=0)
    assert sorted(found.boxes) == [(0, 28, 4, 4), (28, 0, 4, 4)]


def test_a_probability_that_rounds_to_one_still_guides_the_search():
    model = Patches((21, 19, 10), needs=0.01)
    (found,) = vitals.explain(model, torch.ones(1, 32, 32), mode="remove", mask=0, windows=12)
    assert found.probability == 1
    assert len(found.boxes) == 1


@pytest.mark.parametrize(
    ("finish", "activation"),
    [
        (lambda z: z - 1, "sigmoid"),
        (lambda z: (z - 1).sigmoid(), "none"),
        (lambda z: (z - 1).sigmoid(), "auto"),
    ],
)
def test_every_label_above_the_threshold_gets_its_own_boxes(finish, activation):
    model = Patches((1, 1, 2), (28, 28, 2), finish=finish)
    found = vitals.explain(model, torch.ones(1, 32, 32), mask=0, activation=activation)
    assert [one.label for one in found] == [1, 2]
    for one, (x, y, side) in zip(found, model.patches, strict=True):
        assert one.probability == pytest.approx(1 / (1 + np.exp(-4)), abs=1e-4)
        assert covered(one.boxes, 32, 32)[y : y + side, x : x + side].all()
        assert len(one.boxes) == 1


@pytest.mark.parametrize(
    "finish",
    [
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: SimpleNamespace(logits=z),
        lambda z: {"logits": z},
        lambda z: (z, None),
        lambda z: z[:, :, None, None],
        lambda z: z[:, 1],
        lambda z: nn.Sigmoid()(z[:, 1]),
        lambda z: z.sigmoid().zero_().add_(z),
        lambda z: z.squeeze(),
        lambda z: z[:, 1].squeeze(),
    ],
)
def test_every_kind_of_output_gives_the_same_probability(finish):
    model = Patches((9, 3, 2), finish=finish)
    (found,) = vitals.explain(model, torch.ones(1, 16, 16), mask=0, batch_size=8)
    assert 1 in model.batches
    assert found.probability == pytest.approx(1 / (1 + np.exp(-5)), abs=1e-5)
    assert covered(found.boxes, 16, 16)[3:5, 9:11].all()


def test_a_broken_first_image_does_not_decide_how_outputs_are_read():
    images = torch.tensor([torch.nan, 1]).view(2, 1, 1, 1).expand(2, 1, 16, 16)
    _, good = vitals.explain(Patches((9, 3, 2), finish=lambda z: z.softmax(1)), images)
    assert good.probability == pytest.approx(1 / (1 + np.exp(-5)), abs=1e-5)


def test_images_without_an_answer_say_why_and_the_others_go_on():
    images = torch.tensor([0, torch.nan, 1]).view(3, 1, 1, 1).expand(3, 1, 16, 16)
    dark, broken, good = vitals.explain(Patches((4, 4, 2)), images, labels=1, mask=0)
    assert "not above the threshold" in dark.reason
    assert "not finite" in broken.reason
    assert (good.sample, good.reason) == (2, None)
    assert good.boxes
    for one in dark, broken:
        assert one.reason in repr(one)
        assert json.loads(one.to_json())["layers"] == []
        assert one.draw().width > 448
        with pytest.raises(vitals.Error, match="no layer"):
            one.apply()


@pytest.mark.parametrize("mode", ["keep", "remove"])
def test_a_mask_that_hides_nothing_is_named_without_a_search(mode):
    model = Patches((4, 4, 2))
    (found,) = vitals.explain(model, torch.ones(1, 32, 32), mode=mode)
    assert "masked by gaussian:2" in found.reason
    assert model.batches == [2]


@pytest.mark.parametrize(("budget", "layers"), [(60, 0), (400, 1)])
def test_a_search_stays_within_its_budget_and_keeps_what_it_has(budget, layers):
    model = Patches((0, 0, 32))
    (found,) = vitals.explain(model, torch.ones(1, 32, 32), mask=0, max_evaluations=budget)
    assert sum(model.batches[1:]) == found.evaluations <= budget
    assert len(found.layers) == layers
    assert "max_evaluations" in repr(found)


def test_labels_are_chosen_for_each_image_by_number_or_name():
    model, images = Patches((4, 4, 2)), [torch.ones(1, 8, 8), torch.ones(1, 12, 9)]
    found = vitals.explain(model, images, labels=["on", [0, 1]], label_names=["off", "on"], mask=0)
    pairs = [(one.sample, one.label_name, bool(one.boxes)) for one in found]
    assert pairs == [(0, "on", True), (1, "off", False), (1, "on", True)]


@pytest.mark.parametrize(
    "mask",
    [(51, 102, 0), PIL.Image.new("RGB", (16, 12), (51, 102, 0)), np.array([51, 102, 0])],
)
def test_preprocess_is_for_the_model_alone_and_masks_are_in_the_images_units(mask):
    image = PIL.Image.new("RGB", (16, 12), "white")
    model = Patches((9, 3, 2), needs=9.99)
    (found,) = vitals.explain(model, image, mask=mask, preprocess=lambda x: x.mul_(10))
    inside = torch.from_numpy(covered(found.boxes, 12, 16))
    assert inside[3:5, 9:11].all()
    expected = torch.where(inside, 1, torch.tensor([0.2, 0.4, 0])[:, None, None])
    torch.testing.assert_close(found.apply(), expected)
    assert (51, 102, 0) in {colour for _, colour in found.draw().getcolors(1 << 20)}
    assert found._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("white", [1, 1.02, 16, 255])
def test_an_image_is_drawn_from_black_to_white_whatever_its_range(white):
    image = torch.tensor([0.0, white]).repeat_interleave(4).expand(1, 8, 8)
    picture = vitals.explain(Patches((0, 0, 2)), image)[0].draw()
    assert [picture.getpixel((x, 100)) for x in (50, 200)] == [(0, 0, 0), (255, 255, 255)]


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([], {}, r"no images.*\(N, C, H, W\)"),
        (torch.ones(0, 3, 8, 8), {}, r"empty.*\(N, C, H, W\)"),
        (torch.ones(8, 8), {}, r"shape \(8, 8\).*\(C, H, W\)"),
        (np.ones((8, 8, 3)), {}, r"\(8, 8, 3\).*Channels come first"),
        ([torch.ones(1, 8, 8), "cat.png"], {}, r"images\[1\] is a str"),
        (torch.ones(1, 8, 8).long(), {}, "int64"),
        (torch.ones(3, 8, 8), {}, r"failed on a batch of shape \(2, 3, 8, 8\)"),
        (torch.ones(2, 1, 8, 8), {"labels": [1, 0, 1]}, "3 entries for 2 images"),
        (None, {"labels": 2}, "0 to 1"),
        (None, {"labels": 0.5}, "whole number"),
        (None, {"labels": "cat"}, "No label is named"),
        (None, {"windows": (2, 4)}, "smaller than the one before"),
        (None, {"windows": 9}, "height 8 and width 8"),
        (None, {"windows": 2.5}, "whole numbers"),
        (None, {"windows": 4, "strides": 5}, "none larger"),
        (None, {"mask": "gaussian:nan"}, "no blur"),
        (None, {"mask": (1, 2)}, "grey value"),
        (None, {"mask": torch.ones(1, 4, 4)}, r"Expected the image's, \(1, 8, 8\)"),
        (None, {"threshold": 1}, "below 1"),
        (None, {"mode": "hide"}, "'keep', 'remove'"),
        (None, {"batch_size": 0}, "whole number from 1"),
        (None, {"activation": "none"}, "no probability"),
        (None, {"preprocess": lambda x: x[:1]}, r"shape \(2, labels\)"),
        (None, {"fields": {"id": [1]}}, "Pass run="),
    ],
)
def test_wrong_arguments_get_an_error_with_what_is_expected(images, options, message):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    nn.init.ones_(model[1].weight)
    with pytest.raises(vitals.Error, match=message):
        vitals.explain(model, torch.ones(1, 8, 8) if images is None else images, **options)


@pytest.mark.slow
def test_boxes_reproduce_resnet_50s_probabilities_on_photographs():
    import PIL.ImageOps
    import skimage.data
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    cases = [
        (skimage.data.chelsea(), "Egyptian cat", {"windows": (112, 56), "strides": (56, 56)}),
        (skimage.data.coffee(), "espresso", {"windows": 150, "strides": 74, "mode": "remove"}),
    ]
    for pixels, name, options in cases:
        photo = PIL.ImageOps.fit(PIL.Image.fromarray(pixels), (224, 224))
        (found,) = vitals.explain(model, photo, preprocess=lambda x: (x - mean) / std, **options)
        saved = json.loads(found.to_json())
        assert (saved["label_name"], saved["mask"], saved["reason"]) == (name, "gaussian:9", None)
        image = np.array(photo, np.float32).transpose(2, 0, 1) / 255
        inputs = [torch.from_numpy(image), *(reapplied(saved, image, x) for x in saved["layers"])]
        with torch.no_grad():
            logits = model((torch.stack(inputs) - mean) / std).logits
        reported = [one["probability"] for one in (saved, *saved["layers"])]
        assert reported == pytest.approx(logits.softmax(1)[:, found.label].tolist(), abs=1e-3)
