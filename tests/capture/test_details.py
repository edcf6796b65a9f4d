"""Histograms and per-unit activity."""

import pytest
import torch
from crossing import slow
from torch import nn
from training import Training, column, loss_of, rows_of, scaled_step

import tensorvitals as vitals

pytestmark = pytest.mark.usefixtures("any_reader")


@pytest.mark.parametrize(
    "any_reader", ["at once", slow("once a step"), slow("a step late")], indirect=True
)
def test_details_are_taken_on_the_first_steps_and_then_periodically_in_training_only():
    training = Training()
    with training.watch() as run:
        for _ in range(258):
            training.run()
            with torch.no_grad():
                training.loss()
    recording = vitals.load(run.path)
    for table in (recording.histograms(mode=None), recording.units(mode=None)):
        assert sorted(set(column(table, "step"))) == [0, 1, 2, 4, 8, 16, 32, 64, 128, 256]
        assert set(column(table, "mode")) == {"train"}


@pytest.mark.usefixtures("either_engine")
@pytest.mark.parametrize("arguments", [{}, {"step": scaled_step, "scale": 1024.0}])
def test_each_histogram_spans_the_values_of_its_row(arguments):
    recording = Training(**arguments).record(1)
    for (_, _, name, signal, _), row in rows_of(recording).items():
        if signal != "update":
            bins = recording.histograms(name, signal=signal)
            lower, upper = sorted(column(bins, "lower")), sorted(column(bins, "upper"))
            assert sum(column(bins, "count")) == row["count"] - row["zeros"]
            assert lower[0] <= row["min"] <= upper[0], (name, signal)
            assert lower[-1] <= row["max"] <= upper[-1], (name, signal)


@pytest.mark.usefixtures("either_engine")
@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (lambda: nn.Linear(4, 5), (6, 4), 1),
        (lambda: nn.Linear(4, 5), (2, 3, 6, 4), 3),
        (lambda: nn.Conv1d(2, 5, 3), (3, 2, 9), 1),
        (lambda: nn.Conv2d(2, 5, 3), (3, 2, 6, 6), 1),
    ],
)
def test_details_count_the_values_of_every_micro_batch(layer, shape, axis):
    outputs = []

    def step(t):
        for _ in range(2):
            outputs.append(t.model(torch.randn(shape)))
            loss_of(outputs[-1]).backward()
        t.optimizer.step()
        return torch.zeros(())

    recording = Training(lambda: nn.Sequential(layer(), nn.ReLU()), step).record(1)
    values = torch.cat(outputs).detach().double().movedim(axis, 0).flatten(1)

    units = recording.units("1")
    assert column(units, "unit") == list(range(5))
    assert set(column(units, "samples")) == {values.size(1)}
    assert column(units, "active") == pytest.approx((values > 0).double().mean(1).tolist())
    assert column(units, "abs_mean") == pytest.approx(values.mean(1).tolist(), rel=1e-5)

    bins = recording.histograms("1", signal="output").to_pylist()
    values = values[values != 0]  # the row counts the zeros
    assert sum(b["count"] for b in bins) == values.numel()
    for b in bins:
        assert b["count"] == ((values >= b["lower"]) & (values < b["upper"])).sum()
