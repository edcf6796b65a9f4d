"""Logs of other people's runs, which are kept outside the project. Figures are their own notes'."""

import math
from collections import Counter
from pathlib import Path

import pytest

import tensorvitals as vitals
from tensorvitals.analysis.report import build_report
from tensorvitals.core.utils import tfrecords

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the samples are not here")

ALARMS = {
    "tensorboard/tf1_keras": [],
    "tensorboard/tf1_estimator_restarts": [],
    "tensorboard/tf2_keras_overfit": [("overfitting", 1)],
    "tensorboard/lightning_spike": [("loss_spike", 87599), ("loss_spike", 158399)],
    "tensorboard/lightning_healthy": [],
    "tensorboard/lightning_images_hparams": [],
    "tensorboard/gan_histograms": [],
    "lightning_csv/blowup_nan": [("nonfinite", 0)],
    "lightning_csv/gan_finite": [],
    "hf_trainer/healthy": [],
    "hf_trainer/overfit_multi_eval": [("overfitting", 401)],
    "keras_csv/negative_loss": [],
    "ultralytics/healthy": [],
}
# The sample, a metric, its count of points, and its value at some steps.
CURVES = [
    ("tensorboard/tf1_keras", "loss", 20, {0: 0.247365, 19: 0.019036}),
    ("tensorboard/tf1_estimator_restarts", "loss", 30, {1: 0.693147, 2901: 0.000587}),
    ("tensorboard/tf2_keras_overfit", "train/epoch_loss", 6, {0: 0.549825, 5: 0.042502}),
    ("tensorboard/tf2_keras_overfit", "validation/epoch_loss", 6, {0: 0.379447, 5: 0.651453}),
    ("tensorboard/lightning_spike", "val_loss", 200, {157199: 1.0562, 158399: 34.509869}),
    ("tensorboard/lightning_spike", "val_loss", 200, {159599: 0.7247}),
    ("tensorboard/lightning_spike", "train_loss", 4800, {}),
    ("tensorboard/lightning_healthy", "train_loss", 300, {49: 1.316659, 14999: 0.188496}),
    ("tensorboard/lightning_healthy", "val_loss", 200, {14999: 0.650703}),
    ("tensorboard/lightning_images_hparams", "loss", 561, {49: -0.114160}),
    ("tensorboard/gan_histograms", "progression/batch_size", 1, {0: 64}),
    ("lightning_csv/blowup_nan", "train_disc_loss", 320, {0: 1.6226933508321501e24}),
    ("lightning_csv/blowup_nan", "train_disc_loss", 320, dict.fromkeys(range(1, 320), math.nan)),
    ("lightning_csv/blowup_nan", "train_gen_loss", 320, dict.fromkeys(range(320), math.nan)),
    ("lightning_csv/gan_finite", "train_gen_loss", 320, {0: -0.1848, 17: 0.785507, 319: -0.072181}),
    ("hf_trainer/healthy", "loss", 700, {10: 25.5062, 7000: 2.2437}),
    ("hf_trainer/healthy", "eval_loss", 70, {7000: 2.065277}),
    ("hf_trainer/overfit_multi_eval", "loss", 30, {401: 1.1074, 12030: 0.0549}),
    ("hf_trainer/overfit_multi_eval", "eval_g1_loss", 31, {401: 1.615233, 12030: 4.100432}),
    ("hf_trainer/overfit_multi_eval", "grad_norm", 30, {}),
    ("keras_csv/negative_loss", "loss", 250, {0: -0.461922, 249: -0.901872}),
    ("keras_csv/negative_loss", "val_loss", 250, {249: -0.752829}),
    ("ultralytics/healthy", "train/box_loss", 55, {1: 1.85087, 55: 0.92421}),
]


@pytest.mark.parametrize("sample", ALARMS)
@pytest.mark.one_in(2)
def test_faults_are_found_and_healthy_runs_raise_no_alarm(sample):
    findings = vitals.load(SAMPLES / sample).findings
    assert [(f.kind, f.step) for f in findings if f.is_alarm] == ALARMS[sample]
    assert vitals.check(SAMPLES / sample) == build_report(SAMPLES / sample).findings == findings


@pytest.mark.parametrize(("sample", "name", "count", "expected"), CURVES)
def test_values_are_as_noted(sample, name, count, expected):
    table = vitals.load(SAMPLES / sample).metrics(name)
    values = dict(zip(table["step"].to_pylist(), table["value"].to_pylist(), strict=True))
    assert table.num_rows == count
    # Three are noted to four decimals, and the others to six.
    margin = 5e-5 if name == "val_loss" and "spike" in sample else 5e-7
    found = {step: values[step] for step in expected}
    assert found == pytest.approx(expected, abs=margin, nan_ok=True)


@pytest.mark.parametrize(
    ("sample", "records", "scalars", "media"),
    [
        ("tf1_keras", 83, 80, {}),
        ("tf1_estimator_restarts", 71, 58, {}),
        ("tf2_keras_overfit/train", 148, 18, {"histogram": (126, 21)}),
        ("tf2_keras_overfit/validation", 19, 18, {}),
        ("lightning_spike", 15_201, 15_200, {}),
        ("lightning_healthy", 1701, 1700, {}),
        ("lightning_images_hparams", 3779, 3667, {"image": (108, 9)}),
        ("gan_histograms", 785, 747, {"histogram": (36, 3)}),
    ],
)
def test_every_record_of_an_event_file_is_read(sample, records, scalars, media):
    (file,) = (SAMPLES / "tensorboard" / sample).iterdir()
    assert len(list(tfrecords.scan(file, pytest.fail))) == records
    recording = vitals.load(file)
    assert recording.metrics().num_rows == scalars
    items = recording.media()
    tags = len({item.name for item in items})
    assert {kind: (n, tags) for kind, n in Counter(item.kind for item in items).items()} == media
    for data in (item.data for item in items):
        if "pixels" in data:
            assert data["pixels"].ndim == 4
        else:
            assert len(data["edges"]) == len(data["counts"]) + 1
            assert data["counts"].sum() == data["count"]


def test_names_times_and_epochs_are_as_noted():
    def load(sample):
        return vitals.load(SAMPLES / sample)

    assert len(load("tensorboard/gan_histograms").metrics()["name"].unique()) == 47
    assert len(load("hf_trainer/overfit_multi_eval").metrics("eval_*_loss")["name"].unique()) == 6
    assert load("hf_trainer/overfit_multi_eval").epochs[::29] == [(1, 401), (30, 12030)]
    assert load("keras_csv/negative_loss").epochs[::249] == [(1, 0), (250, 249)]
    assert load("ultralytics/healthy").metrics()["time"][0].as_py() == 18.1322
    assert load("tensorboard/lightning_images_hparams").config
