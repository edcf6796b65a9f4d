"""Nested tensors are measured without their padding."""

import math

import pytest
import torch
from exact import assert_stats_match, exact_stats
from torch import nn
from training import Net, column

import tensorvitals as vitals

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def with_holes(buffer):
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 3])
    return torch.nested.narrow(buffer.view(2, 5, 4), 1, starts, lengths, layout=torch.jagged)


def with_unused_ends(buffer):
    return torch.nested.nested_tensor_from_jagged(buffer, torch.tensor([1, 3, 6]))


def transposed(buffer):
    return with_holes(buffer).transpose(1, 2)


def strided(buffer):
    return torch.nested.as_nested_tensor(buffer.view(2, 5, 4)).chunk(2, -1)[1]


def components(nested):
    if nested.layout == torch.jagged and nested.lengths() is None:  # which unbind() refuses
        return [nested.values()[1:3], nested.values()[3:6]]
    return nested.unbind()


def padded_with_nan(make):
    """Return a nested tensor whose buffer is NaN outside its components, and the components."""
    nested = make(torch.full((10, 4), math.nan))
    for part in components(nested):
        part.copy_(torch.randn(part.shape))
    return nested, [part.clone() for part in components(nested)]


@pytest.mark.parametrize("make", [with_holes, with_unused_ends, transposed, strided])
def test_padding_is_left_out_of_rows_and_histograms(make, any_reader):
    nested, parts = padded_with_nan(make)
    model = Net(lambda m, x: m.fc(components(m.same(x))[0].sum()[None]), same=nn.Identity())
    model.fc = nn.Linear(1, 1)
    with vitals.watch(model) as run:
        model(nested).backward()
    recording = vitals.load(run.path)
    for name, signal in [("", "input"), ("same", "output")]:
        (row,) = recording.stats(name, signal=signal).to_pylist()
        assert_stats_match(row, exact_stats(*parts))
        assert sum(column(recording.histograms(name, signal=signal), "count")) == row["count"]
    assert recording.findings == []


@pytest.mark.parametrize("make", [with_holes, with_unused_ends])
def test_padding_is_left_out_of_gradients_and_dumps(make, any_reader):
    def forward(m, x):
        return m.nest(m.fc(x)).values().square().sum()

    model = Net(forward, fc=nn.Linear(4, 4), nest=Net(lambda m, hidden: make(hidden)))
    x = torch.randn(10, 4)
    values = torch.cat(components(make(model.fc(x).detach())))
    with vitals.watch(model, dump="0") as run:
        model(x).backward()
    recording = vitals.load(run.path)
    for signal, expected in [("output", values), ("output_grad", 2 * values)]:
        (row,) = recording.stats("nest", signal=signal).to_pylist()
        assert_stats_match(row, exact_stats(expected))
        (dumped,) = recording.tensors("nest", signal=signal)
        assert dumped.value().tolist() == expected.tolist()
