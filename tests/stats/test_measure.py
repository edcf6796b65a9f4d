import warnings

import numpy as np
import pytest
import torch
from exact import assert_stats_match, exact_stats
from torch._subclasses import FakeTensorMode

from tensorvitals.stats import native
from tensorvitals.stats.measure import histogram, measure_all
from tensorvitals.stats.units import unit_sums
from tensorvitals.stats.updates import FullUpdateMeter, UpdateMeter


class Tagged(torch.Tensor):
    pass


def cube():
    return torch.randn(6, 5, 8, 4, generator=torch.Generator().manual_seed(0)).relu()


def complex_values():
    return torch.complex(cube(), cube() - 1)


AWKWARD = {
    "transposed": lambda: (cube().permute(2, 0, 3, 1),) * 2,
    "channels last": lambda: (cube().to(memory_format=torch.channels_last),) * 2,
    "sliced": lambda: (cube()[1:, :, ::3],) * 2,
    "lone strided value": lambda: (cube().flatten()[::7][3:4].to(torch.float8_e5m2),) * 2,
    "expanded": lambda: (torch.tensor(2.5).expand(30, 40),) * 2,
    "overlapping": lambda: (cube().flatten().unfold(0, 5, 2),) * 2,
    "scalar": lambda: (torch.tensor(-3.0),) * 2,
    "empty": lambda: (torch.empty(0, 4),) * 2,
    "float8": lambda: (cube().to(torch.float8_e4m3fn),) * 2,
    "uint16": lambda: ((cube() * 999).to(torch.uint16),) * 2,
    "subclass": lambda: (cube().as_subclass(Tagged), cube()),
    "complex": lambda: (complex_values(), torch.view_as_real(complex_values())),
    "negated view": lambda: (torch._neg_view(cube()), -cube()),
    "lazy zeros": lambda: (torch._efficientzerotensor(7), torch.zeros(7)),
    "sparse": lambda: (cube().to_sparse(), cube()),
    "uncoalesced": lambda: (torch.sparse_coo_tensor([[1, 1, 3]], [2.0, 3.0, 4.0], (9,)),) * 2,
    "compressed rows": lambda: (cube()[0, 0].to_sparse_csr(), cube()[0, 0]),
    "nested": lambda: (
        torch.nested.nested_tensor([cube()[0], cube()[1, :2]]),
        cube().flatten()[:224],
    ),
    "jagged": lambda: (
        torch.nested.nested_tensor([cube()[0], cube()[1, :2]], layout=torch.jagged),
        cube().flatten()[:224],
    ),
}


@pytest.mark.usefixtures("either_engine")
@pytest.mark.parametrize("kind", AWKWARD)
def test_every_layout_gives_the_statistics_of_its_values(row_of, kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls some of these layouts prototypes
        tensor, values = AWKWARD[kind]()
    expected = exact_stats(values)
    assert_stats_match(row_of(tensor), expected)
    assert histogram(tensor).sum() == expected["count"] - expected["zeros"]


@pytest.mark.usefixtures("either_engine")
def test_fingerprint_follows_memory_order(row_of):
    tensor = cube()
    fingerprint = row_of(tensor)["fingerprint"]
    assert row_of(tensor.permute(3, 1, 0, 2))["fingerprint"] == fingerprint
    assert row_of(tensor.permute(3, 1, 0, 2).contiguous())["fingerprint"] != fingerprint


@pytest.mark.usefixtures("either_engine")
def test_calls_merge_as_if_concatenated_and_their_order_counts(row_of):
    parts = cube() + 100, torch.tensor([float("nan")]), cube()[0].half(), torch.empty(0)
    row = row_of(*parts, scale=4.0)
    assert row["calls"] == 4
    assert_stats_match(row, exact_stats(*(part.double() / 4 for part in parts)))
    assert row_of(*reversed(parts))["fingerprint"] != row["fingerprint"]


def test_both_accumulators_give_merged_calls_one_fingerprint(row_of, monkeypatch):
    parts = cube(), cube()[1:].bfloat16(), cube().to_sparse()
    fingerprint = row_of(*parts)["fingerprint"]
    monkeypatch.setattr(native, "kernel", lambda: None)
    assert row_of(*parts)["fingerprint"] == fingerprint


@pytest.mark.usefixtures("either_engine")
def test_tensors_with_no_memory_to_read_are_refused_with_a_reason():
    freed, shrunk = torch.ones(100_000)[50_000:], torch.ones(100_000)
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(64)
    with FakeTensorMode():
        fake = torch.ones(3)
    failures = measure_all((freed, shrunk, torch.ones(3, device="meta"), fake, None)).failures
    torch.vmap(lambda row: failures.update({4: measure_all((row,)).failures[0]}) or row)(cube())
    reasons = ["freed", "freed", "meta", "FakeTensor", "torch.func"]
    assert [reason in str(failures[i]) for i, reason in enumerate(reasons)] == [True] * 5


def moved(weight, change):
    meter = UpdateMeter()
    meter.before((None, weight))
    weight += change
    return meter.after((None, weight))[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(7,), (64, 64), (4097,), (300, 256), (1111, 777)])
def test_update_is_exact_on_small_weights_and_close_on_large(dtype, shape, monkeypatch):
    torch.manual_seed(0)
    weight = torch.randn(shape).to(dtype)
    change = (torch.randn(shape) * torch.linspace(0, 0.3, shape[-1])).to(dtype)
    true_rms = exact_stats((weight + change).double() - weight.double())["rms"]
    ours = moved(weight.clone(), change)
    assert ours.size == min(weight.numel(), 4096)
    tolerance = 1e-5 if ours.size == weight.numel() else 0.08
    assert (ours.squares / ours.size) ** 0.5 == pytest.approx(true_rms, rel=tolerance)
    monkeypatch.setattr(native, "kernel", lambda: None)
    assert moved(weight.clone(), change).fingerprint == ours.fingerprint


@pytest.mark.parametrize("has_kernel", [True, False])
def test_full_updates_match_float64_for_weights_of_mixed_types(has_kernel, monkeypatch):
    if not has_kernel:
        monkeypatch.setattr(native, "kernel", lambda: None)
    torch.manual_seed(0)
    kinds = [(300_001, torch.float32), (5000, torch.bfloat16), (4097, torch.float32)]
    weights = tuple(torch.nn.Parameter(torch.randn(size).to(dtype)) for size, dtype in kinds)
    meter = FullUpdateMeter()
    for _ in range(2):  # the second round reuses the buffer
        before = [weight.detach().double() for weight in weights]
        meter.before(weights)
        for weight in weights:
            weight.data[::7] += 0.5
        batch = meter.after(lambda tensors: lambda: measure_all(tensors))()
        for index, weight in enumerate(weights):
            exact = exact_stats(weight.detach().double() - before[index])
            ours = batch[index]
            assert (ours.size, ours.zeros) == (exact["count"], exact["zeros"])
            change = weight.detach().float() - before[index].float()
            assert ours.fingerprint == measure_all((change,))[0].fingerprint
            assert (ours.squares / ours.size) ** 0.5 == pytest.approx(exact["rms"], rel=1e-5)


def test_weight_that_changes_shape_during_the_step_gets_no_update():
    meter = UpdateMeter()
    meter.before((torch.ones(5),))
    assert meter.after((torch.ones(50_000), torch.ones(5)))[0].calls == 0


@pytest.mark.parametrize("axis", [1, -1])
def test_unit_sums_match_numpy(axis):
    tensor = torch.randn(40, 24, 30, 20, generator=torch.Generator().manual_seed(0)).relu()
    values = np.moveaxis(tensor.double().numpy(), axis, 0).reshape(tensor.size(axis), -1)
    active, sizes = unit_sums(tensor, axis)
    np.testing.assert_array_equal(active, (values != 0).sum(axis=1))
    np.testing.assert_allclose(sizes, values.sum(axis=1), rtol=1e-5)
