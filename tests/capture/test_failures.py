"""A failure of ours costs one warning, and never the training."""

import warnings

import pytest
import torch
from torch import nn
from training import Net, assert_untouched, column

from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.state import StateReader
from tensorvitals.capture.weight_gradients import WeightGradients
from tensorvitals.rules import Rule


def fail(*args, **kwargs):
    raise RuntimeError("made to fail")


@pytest.mark.parametrize("filter", ["always", "error"])
@pytest.mark.parametrize(
    ("owner", "method", "survivor"),
    [
        (Recorder, "add", "weight"),
        (StateReader, "read_weights", "update"),
        (StateReader, "before_update", "output"),
        (StateReader, "after_update", "output"),
        (StateReader, "read_buffers", "output"),
        (WeightGradients, "read", "output"),
        (WeightGradients, "enter", "output"),
    ],
)
def test_a_failure_costs_one_warning_and_the_rest_is_recorded(
    owner, method, survivor, filter, monkeypatch, capsys
):
    monkeypatch.setattr(owner, method, fail)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(filter)
        recording = assert_untouched()
    told = "".join(str(warning.message) for warning in caught) + capsys.readouterr().err
    assert told.count("made to fail") == 1
    assert any("made to fail" in gap["reason"] for gap in recording.coverage)
    assert set(column(recording.stats(signal=survivor), "step")) == {0, 1, 2}


def test_a_tensor_that_cannot_be_read_costs_one_warning_and_is_listed():
    def model():
        odd = Net(lambda m, x: (x * 2, torch.empty(3, device="meta")))
        return nn.Sequential(nn.Linear(4, 2), odd)

    with pytest.warns(UserWarning, match="cannot read") as caught:
        recording = assert_untouched(model=model)
    assert len(caught) == 1
    assert {(gap["name"], gap["signal"]) for gap in recording.coverage} == {
        ("1", "output"),
        ("", "output"),
    }
    assert column(recording.stats("1", signal="output"), "slot") == [0, 0, 0]


def test_a_rule_that_raises_costs_one_warning():
    class Broken(Rule):
        kind = "broken"
        notice = check = fail

    with pytest.warns(UserWarning, match="broken") as caught:
        recording = assert_untouched(options={"rules": [Broken()]})
    assert len(caught) == 1
    assert len(recording.stats("0", signal="output")) == 3
