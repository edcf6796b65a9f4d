"""Images, histograms, curves, embeddings, text and tensors, logged and read back."""

import errno
import itertools
import subprocess
import sys
import threading
import time

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.metrics import precision_score, recall_score

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.core.media.histograms import HistogramAccumulator
from tensorvitals.core.utils import atomic_io
from tensorvitals.store.format import media as media_files

RANDOM = np.random.default_rng(0)


def round_trip(value):
    with vitals.start() as run:
        run.log(item=value)
    [media] = vitals.load(run.path).media()
    return media


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("layout", ["HWC", "CHW", "NHWC", "NCHW"])
@pytest.mark.parametrize(
    "convert",
    [lambda x: x, lambda x: x / 255, lambda x: torch.tensor(x).float()],
    ids=["bytes", "0-1", "0-255"],
)
def test_every_layout_and_range_gives_the_same_pixels(layout, channels, convert):
    pixels = RANDOM.integers(256, size=(2 if "N" in layout else 1, 6, 7, channels), dtype=np.uint8)
    image = np.einsum(f"NHWC->{layout}", pixels)
    media = round_trip(vitals.Image(convert(image), caption="<b>"))
    assert (media.kind, media.data["caption"]) == ("image", "<b>")
    np.testing.assert_array_equal(media.data["pixels"], pixels, strict=True)


@pytest.mark.parametrize(
    ("shape", "layout", "stored"),
    [
        ((3, 4), None, (1, 3, 4, 1)),
        ((5, 6, 7), None, (5, 6, 7, 1)),
        ((3, 6, 7), "NHW", (3, 6, 7, 1)),
        ((3, 6, 4), "chw", (1, 6, 4, 3)),
        ((3, 6, 4), "HWC", (1, 3, 6, 4)),
    ],
)
def test_grey_images_and_layouts_that_are_given(shape, layout, stored):
    assert round_trip(vitals.Image(np.zeros(shape), layout=layout)).data["pixels"].shape == stored


@pytest.mark.parametrize(
    ("values", "limits", "pixels"),
    [
        ([-0.02, 0.5, 1.03], None, [0, 128, 255]),
        ([-1, 0, 1], None, [0, 128, 255]),
        ([0, 2000, 4000], None, [0, 128, 255]),
        ([np.nan, np.inf, 0.2], None, [0, 255, 51]),
        ([0, 0.5, 1], (-1, 1), [128, 191, 255]),
        ([False, True, True], None, [0, 255, 255]),
    ],
)
def test_no_value_in_an_image_is_an_error(values, limits, pixels):
    media = round_trip(vitals.Image([values], range=limits))
    assert media.data["pixels"].ravel().tolist() == pixels


def stored_pixels(batch, directory):
    """Return a batch of grey images as `log` stores it, and as `log_samples` does."""
    with vitals.start(dir=directory) as run:
        run.log(item=vitals.Image(batch, layout="NHW"))
        run.log_samples("rows", image=vitals.Image(batch, layout="NHW"))
    recording = vitals.load(run.path)
    rows = np.stack([np.asarray(row["image"]) for row in recording.samples("rows")])
    return recording.media()[0].data["pixels"][..., 0], rows


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda x: x, id="0 to 16"),
        pytest.param(lambda x: torch.tensor(x).long(), id="integers"),
        pytest.param(lambda x: torch.tensor((x / 16 - 0.1307) / 0.3081).float(), id="MNIST"),
        pytest.param(lambda x: (x / 16 - 0.485) / 0.229, id="ImageNet"),
        pytest.param(lambda x: x / 8 - 1, id="-1 to 1"),
        pytest.param(lambda x: x / 16, id="0 to 1"),
        pytest.param(lambda x: x * 255 / 16, id="0 to 255"),
        pytest.param(lambda x: x + 280, id="kelvins"),
        pytest.param(lambda x: x * 4 - 90, id="decibels"),
        pytest.param(lambda x: [PIL.Image.fromarray(i.astype("f4")) for i in x], id="PIL floats"),
    ],
)
def test_images_of_any_range_are_visible_and_a_batch_has_one_scale(tmp_path, convert):
    digits = load_digits().images[:6].copy()
    digits[0] //= 4  # which must stay fainter than the others
    for pixels in stored_pixels(convert(digits), tmp_path):
        np.testing.assert_allclose(pixels, digits * 255 / 16, atol=0.51)


@pytest.mark.parametrize(
    ("peak", "convert"),
    [(12, lambda x: x), (12, lambda x: x / 255), (90, lambda x: x.astype(np.float32))],
    ids=["bytes", "0-1", "0-255"],
)
def test_a_dark_photo_stays_dark(tmp_path, peak, convert):
    photos = RANDOM.integers(2, peak, size=(2, 6, 7), dtype=np.uint8)
    for pixels in stored_pixels(convert(photos), tmp_path):
        np.testing.assert_array_equal(pixels, photos)


def test_figures_and_pil_images_need_no_wrapper():
    figure = Figure((2, 1), dpi=50, facecolor="red")
    assert round_trip(figure).data["pixels"].tolist() == [[[[255, 0, 0, 255]] * 100] * 50]
    image = PIL.Image.new("RGB", (3, 2), (0, 0, 255)).convert("P")
    assert round_trip(image).data["pixels"].tolist() == [[[[0, 0, 255]] * 3] * 2]


def test_a_histogram_is_numpys_and_counts_what_is_not_finite_apart():
    values = RANDOM.normal(size=1000)
    data = round_trip(vitals.Histogram([*values, np.nan, np.inf], bins=20)).data
    counts, edges = np.histogram(values, 20)
    assert data["counts"].tolist() == counts.tolist()
    assert data["edges"] == pytest.approx(edges)
    summary = [data[name] for name in ("count", "not_finite", "min", "max", "sum", "sum_squares")]
    assert summary == pytest.approx(
        [1000, 2, values.min(), values.max(), values.sum(), values @ values]
    )


@pytest.mark.parametrize(
    "values", [[], [np.nan], [3.0, 3.0], [1e308, -1e308], [1, 1 + 2e-16], [1e20]]
)
def test_a_histogram_of_awkward_values_counts_each_once(values):
    data = round_trip(vitals.Histogram(values)).data
    assert data["counts"].sum() == np.isfinite(values).sum()
    assert (np.diff(data["edges"] / 2) > 0).all()


@given(
    st.lists(st.lists(st.floats(-1e300, 1e300), max_size=6), min_size=1, max_size=5),
    st.integers(2, 70),
)
def test_a_histogram_built_in_parts_is_exact_for_its_edges(parts, bins):
    tally = HistogramAccumulator(bins)
    for part in parts:
        tally.add(np.array(part, np.float64))
    data, values = tally.to_data(), np.concatenate(parts)
    edges = data["edges"]
    assert len(edges) <= bins + 1
    assert data["counts"].tolist() == [
        ((values >= low) & (values < high)).sum() for low, high in itertools.pairwise(edges)
    ]
    assert data["counts"].sum() == len(values)


def test_histograms_are_extended_over_a_step_or_an_epoch():
    with vitals.start() as run:
        for step in range(4):
            for value in range(3):
                run.log(
                    of_step=vitals.Histogram([value], over="step"),
                    of_epoch=vitals.Histogram(torch.tensor([step]), bins=[0, 1, 9], over="epoch"),
                    step=step,
                )
            if step == 2:
                run.end_epoch()
    recording = vitals.load(run.path)
    assert [(m.step, m.data["count"]) for m in recording.media("of_step")] == [
        (s, 3) for s in range(4)
    ]
    by_epoch = [(m.step, m.data["counts"].tolist()) for m in recording.media("of_epoch")]
    assert by_epoch == [(2, [3, 6]), (3, [0, 3])]


def test_a_pr_curve_agrees_with_scikit_learn():
    labels = RANDOM.integers(2, size=200)
    scores = (0.3 * labels + 0.7 * RANDOM.random(200)).round(1)
    data = round_trip(vitals.PRCurve(torch.tensor(labels).bool(), scores, thresholds=11)).data
    for name, score in (("precision", precision_score), ("recall", recall_score)):
        expected = [score(labels, scores >= cut, zero_division=0) for cut in data["thresholds"]]
        assert data[name] == pytest.approx(expected)


def test_an_embedding_keeps_its_labels_as_text():
    vectors = torch.randn(3, 5, requires_grad=True)
    data = round_trip(vitals.Embedding(vectors, ["a\tb", torch.tensor(7), "é"])).data
    assert data["labels"] == ["a\tb", "7", "é"]
    np.testing.assert_array_equal(data["vectors"], vectors.detach())


def test_text_stays_text():
    text = "<script>\n=1+1 \udc80 猫"
    assert dict(round_trip(text).data) == {"text": text}


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.int64, torch.bool]
)
def test_a_tensor_is_stored_exactly(dtype):
    tensor = (torch.randn(3, 4) * 9).to(dtype).T
    data = round_trip(tensor).data
    assert data["dtype"] == str(dtype).removeprefix("torch.")
    assert data["values"].tolist() == tensor.tolist()


def test_what_is_logged_is_a_copy_and_the_original_can_still_be_resized():
    array, tensor = np.zeros((2, 2), np.uint8), torch.zeros(3)
    with vitals.start() as run:
        run.log(array=array, image=vitals.Image(array), tensor=tensor)
        array += 1
        tensor.add_(1).resize_(100)
    assert not any(next(iter(m.data.values())).any() for m in vitals.load(run.path).media())


def test_media_are_selected_and_superseded_like_metrics():
    with vitals.start(name="run") as run:
        for step in range(4):
            run.log({"a/text": str(step), "a/tensor": [step, step]})
    with vitals.start(name="run", resume=True, step=3) as run:
        run.log({"a/text": "again"})
    recording = vitals.load(run.path)
    assert [m.data["text"] for m in recording.media("a/text")] == ["0", "1", "2", "again"]
    assert [m.step for m in recording.media("a/*", kind="tensor", steps="1-3")] == [1, 2]


def test_a_damaged_file_is_named_and_the_others_still_read():
    with vitals.start() as run:
        run.log(first=np.ones(3), second=vitals.Image(np.ones((2, 2))))
    [file] = run.path.rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    first, second = vitals.load(run.path).media()
    with pytest.raises(vitals.Error, match=f"{file.name} is damaged"):
        first.data["values"]
    assert second.data["pixels"].min() == 255


def test_logging_arrays_imports_no_torch():
    code = """
import sys, numpy, tensorvitals as vitals
with vitals.start() as run:
    run.log(a=vitals.Image(numpy.ones((2, 2))), b=numpy.ones(2), c=vitals.Histogram([1]))
assert len([dict(m.data) for m in vitals.load().media()]) == 3 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_slow_compression_holds_up_no_other_record_and_is_waited_for(monkeypatch):
    released, pack = threading.Event(), media_files.pack
    monkeypatch.setattr(media_files, "pack", lambda item: released.wait() and pack(item))
    monkeypatch.setattr("tensorvitals.store.write.writer.STALL_SECONDS", 0.5)
    with vitals.start() as run:
        run.log(image=vitals.Image(np.ones((2, 2))), loss=np.nan)
        run.end_epoch()
        recording, deadline = vitals.load(run.path), time.monotonic() + 60
        while not (recording.findings and recording.epochs) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert (len(recording.findings), recording.epochs, recording.media()) == (1, [(1, 0)], [])
        threading.Timer(1, released.set).start()
    assert (recording.state, len(recording.media())) == ("finished", 1)


def test_a_file_that_cannot_be_written_keeps_out_no_other(monkeypatch, recwarn):
    def replace(path, *parts, _replace=atomic_io.replace, **options):
        if path.suffix == ".safetensors":
            raise OSError(errno.EFBIG, "File too large")
        _replace(path, *parts, **options)

    monkeypatch.setattr(atomic_io, "replace", replace)
    with vitals.start() as run:
        run.log(large=np.ones(9))
        run.log(small="text")
    assert [item.name for item in vitals.load(run.path).media()] == ["small"]
    assert [(gap.what, gap.step, gap.last_step) for gap in build_report(run.path).gaps] == [
        ("media", 0, 0)
    ]
    assert ["File too large" in str(caught.message) for caught in recwarn] == [True]


def test_a_faint_image_is_not_stored_black():
    saliency = np.linspace(0, 0.003, 12).reshape(3, 4)
    pixels = vitals.Image(saliency).to_data()["pixels"]
    assert pixels.ravel().tolist() == np.linspace(0, 255, 12).round().tolist()
