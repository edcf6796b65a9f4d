import ctypes
import math
import mmap

import numpy as np
import pytest
import torch
from exact import assert_stats_match, exact_stats
from hypothesis import given
from hypothesis import strategies as st

from tensorvitals.core.records import ROW, bin_edges
from tensorvitals.stats import native, reference
from tensorvitals.stats.moments import MomentsBatch

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
pytestmark = pytest.mark.usefixtures("instruction_set")


def kernel_moments(tensor):
    packed, _, _, missed = native.kernel().measure_all((tensor,), 1.0)
    assert not missed
    return MomentsBatch(packed)[0]


def noise(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@st.composite
def tensors(draw):
    edges = [2**power + off for power in (4, 5, 11, 12, 14, 17) for off in (-1, 0, 1)]
    count = draw(st.integers(1, 300) | st.sampled_from(edges) | st.integers(1, 200_000))
    offset = draw(st.integers(0, 3))
    values = noise(count + offset, draw(st.integers(0, 99)))
    values += draw(st.sampled_from([0, 0, 3, -9, 1000]))
    values *= 10.0 ** draw(st.sampled_from([0, 0, 0, -3, 2, -16, -30, -42, 19, 30]))
    if draw(st.booleans()):
        values = values.relu()
    specials = st.sampled_from([0.0, -0.0, math.nan, math.inf, -math.inf, 1e-45, 3e38])
    for special in draw(st.lists(specials, max_size=3)):
        values[draw(st.integers(0, count + offset - 1))] = special
    return values.to(draw(st.sampled_from(FLOATS)))[offset:]


@given(tensors())
def test_kernel_and_reference_agree_with_float64(row_of, tensor):
    assert_stats_match(row_of(tensor), exact_stats(tensor))
    ours, theirs = kernel_moments(tensor), reference.measure(tensor)
    assert (ours[:8], ours.fingerprint) == (theirs[:8], theirs.fingerprint)
    assert ours.squares == pytest.approx(theirs.squares, rel=1e-4, abs=0)
    assert ours.m2 == pytest.approx(theirs.m2, rel=2e-3, abs=1e-24 * theirs.squares)
    assert ours.abs_sum == pytest.approx(theirs.abs_sum, rel=1e-4, abs=0)


@given(tensors(), st.sampled_from([1.0, 65536.0]))
def test_histogram_counts_the_values_between_each_pair_of_edges(tensor, scale):
    counts = np.frombuffer(native.kernel().histogram(tensor, scale), np.int64)
    np.testing.assert_array_equal(counts, reference.histogram(tensor, scale))
    values = (tensor.double() / scale).float().double().numpy()
    values = values[np.isfinite(values) & (values != 0)]
    assert counts.sum() == len(values)
    bins = np.flatnonzero(counts)[::7]
    for count, low, high in zip(counts[bins], *bin_edges(bins), strict=True):
        inside = (
            (low <= values) & (values < high) if high > 0 else (low < values) & (values <= high)
        )
        assert count == inside.sum()


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("count", [1, 77, 9001])
def test_integers_are_read_natively(row_of, dtype, count):
    tensor = (noise(count) * 40).long().to(dtype)
    assert_stats_match(row_of(tensor), exact_stats(tensor))
    assert kernel_moments(tensor).fingerprint == reference.fingerprint(tensor)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_pattern_is_widened_exactly(row_of, dtype):
    patterns = torch.arange(-(2**15), 2**15).short().view(dtype)
    for part in (patterns, *patterns.split(512)):
        assert_stats_match(row_of(part), exact_stats(part))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("exponent", range(-30, 31, 5))
@pytest.mark.parametrize("mean", [0, 9, 1000])
def test_accuracy_holds_at_any_size_and_far_from_zero(row_of, dtype, exponent, mean):
    tensor = ((noise(70_001) + mean) * 10.0**exponent).to(dtype)
    assert_stats_match(row_of(tensor), exact_stats(tensor))


def test_long_run_of_one_value_does_not_drift(row_of):
    tensor = torch.full((3_000_000,), 0.1)
    tensor[::1000] = -0.7
    assert_stats_match(row_of(tensor), exact_stats(tensor))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8])
def test_fingerprint_changes_with_any_one_bit(dtype):
    tensor = (noise(8300 // dtype.itemsize + 1) * 9).to(dtype)
    data = tensor.view(torch.uint8).numpy()
    original = kernel_moments(tensor).fingerprint
    for index in [*range(160), *range(160, 8100, 37), *range(8100, len(data))]:
        for bit in range(8):
            data[index] ^= 1 << bit
            assert kernel_moments(tensor).fingerprint != original
            data[index] ^= 1 << bit


@pytest.mark.parametrize("dtype", FLOATS)
def test_fingerprint_depends_on_order_sign_and_length(dtype):
    base = torch.ones(20_000, dtype=dtype)
    variants = [base, -base, base[:-1], torch.cat([base, base.new_zeros(1)])]
    for position in (0, 1, 2, 16, 32, 1024, 2048, 4096, 8192, 19_999):
        variants.append(base.index_fill(0, torch.tensor(position), -1))
    assert len({kernel_moments(variant).fingerprint for variant in variants}) == len(variants)


def test_thread_count_changes_no_count_extreme_or_fingerprint():
    tensor, threads = noise(1_000_003).float().relu(), torch.get_num_threads()
    results = set()
    try:
        for count in (1, 2, 3, 7):
            torch.set_num_threads(count)
            moments = kernel_moments(tensor)
            bins = native.kernel().histogram(tensor, 1.0)
            results.add((*moments[:8], moments.fingerprint, bins))
    finally:
        torch.set_num_threads(threads)
    assert len(results) == 1


@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8])
def test_nothing_is_read_beyond_either_end(dtype):
    """The tensor lies against pages that may not be read, so one stray load ends the process."""
    page, usable = mmap.PAGESIZE, 8 * mmap.PAGESIZE
    memory = mmap.mmap(-1, usable + 2 * page)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    for start in (0, page + usable):
        guard = ctypes.c_void_p(whole.data_ptr() + start)
        assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(page), 0) == 0
    values = whole[page : page + usable].view(dtype).fill_(3)
    values[::2] = 0
    kernel, buffer = native.kernel(), bytearray()
    for count in [*range(1, 140), 2047, 2049, 4095, len(values) - 1, len(values)]:
        for tensor in (values[:count], values[-count:]):
            assert kernel_moments(tensor).zeros == int((tensor == 0).sum())
            assert kernel.Ledger().add(0, tensor, 1.0) == 0
            assert kernel.histogram(tensor, 1.0)
            assert not kernel.sample_all((tensor,), buffer)


def test_flushing_subnormals_neither_hides_them_nor_is_undone(row_of):
    tensor = torch.tensor([1e-42, -2e-42] * 40)
    expected = exact_stats(tensor)
    assert torch.set_flush_denormal(True)
    try:
        row, doubled = row_of(tensor), tensor * 2
    finally:
        torch.set_flush_denormal(False)
    assert_stats_match(row, expected)
    assert not doubled.any()


@pytest.mark.parametrize(
    "change", [lambda t: None, lambda t: t[4321:4322].zero_(), lambda t: t.data.sign_()]
)
def test_a_tensor_that_comes_twice_is_read_again_if_it_changed(change):
    accumulator, tensor = native.kernel().Ledger(), noise(10_000).float()
    accumulator.add(0, tensor, 1.0)
    change(tensor)
    accumulator.add(1, tensor, 1.0)
    assert_stats_match(np.frombuffer(accumulator.rows(), ROW)[1], exact_stats(tensor))
