"""What DeviceReader promises on every device and engine. A test class inherits these."""

import math
import weakref

import numpy as np
import pytest
import torch
from exact import assert_stats_match, exact_stats

from tensorvitals.core.records import ROW
from tensorvitals.stats.accumulator import new_accumulator
from tensorvitals.stats.measure import histogram, measure_all
from tensorvitals.stats.units import unit_sums
from tensorvitals.stats.updates import UpdateMeter

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
BITWISE = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
BITWISE += [torch.float8_e4m3fn, torch.float8_e5m2]


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def arrived(reader, *readings):
    transfer = reader.send()
    transfer.wait()
    assert transfer.has_arrived()
    return [reading() for reading in readings]


def assert_measured(batch, tensors):
    tensors = tuple(tensor.cpu() for tensor in tensors)
    wanted, accumulator = measure_all(tensors), new_accumulator()
    assert not batch.failures
    assert batch.flags == wanted.flags
    assert batch.squares == pytest.approx(wanted.squares, rel=1e-4)
    accumulator.merge(list(range(len(tensors))), batch.packed)
    for index, row in enumerate(np.frombuffer(accumulator.rows(), ROW)):
        values = tensors[index]
        values = torch.view_as_real(values) if values.is_complex() else values
        assert_stats_match(row, exact_stats(values), f"tensor {index}")
        assert batch[index][:6] == wanted[index][:6]
        assert batch[index].fingerprint == wanted[index].fingerprint


def take_every_reading(reader, tensor, scale):
    reader.sample((tensor, tensor[0]))
    return (
        reader.moments((tensor, tensor[1:, ::2], tensor[0], tensor[1], tensor > 0)),
        reader.histogram(tensor, scale),
        reader.histogram(tensor, 4.0),
        reader.unit_sums(tensor, -1),
        reader.number(scale),
        reader.changes((tensor, tensor[0])),
    )


class Checks:
    device = "cpu"

    def check(self, reader, *tensors):
        assert_measured(*arrived(reader, reader.moments(tensors)), tensors)

    @pytest.mark.parametrize("dtype", FLOATS)
    @pytest.mark.parametrize("start", [0, 1])
    def test_random_tensors_match_float64_and_the_c_kernel(self, reader, dtype, start):
        random, tensors = np.random.default_rng(start), []
        reach = 3 if dtype == torch.float16 else 30
        for seed, size in enumerate([1, 7, 7, 2048, 4095, 4096, 4097, 16384, 16385, 40_001]):
            values = noise(size + start, seed=seed) * 10 ** random.uniform(-reach, reach)
            for special in random.choice([0, -0.0, math.nan, math.inf, -math.inf], seed % 4):
                values[random.integers(size, size=3)] = float(special)
            tensors.append(values.to(self.device, dtype)[start:])
        self.check(reader, *tensors)
        self.check(reader, tensors[-2])

    def test_hard_values_keep_their_accuracy(self, reader):
        x = noise(9000).to(self.device)
        scaled = [x * scale for scale in (1e-42, 1e-30, 1e-20, 1e-15, 1e18, 1e30, 0)]
        constant = [torch.full_like(x, value) for value in (0.1, math.nan, -math.inf)]
        self.check(reader, *scaled, *constant, x + 1000, x + 9, x.relu(), -x.abs() - 1)

    def test_float64_keeps_values_that_float32_would_lose(self, reader):
        x = noise(3000).double().relu().to(self.device)
        tensors = x * 1e-60, x * 1e60, x.log(), x * 0, (x - 1).sqrt()
        (batch,) = arrived(reader, reader.moments(tensors))
        wanted = measure_all(tuple(tensor.cpu() for tensor in tensors))
        for index in range(len(tensors)):
            assert batch[index].fingerprint == wanted[index].fingerprint
            assert batch[index][:-1] == pytest.approx(wanted[index][:-1], rel=1e-9, abs=0)

    def test_awkward_tensors_give_the_statistics_of_their_values(self, reader):
        x = noise(30, 40).to(self.device)
        others = (torch.float64, torch.int64, torch.int8, torch.bool, torch.float8_e5m2)
        converted = [(x * 9).to(dtype).flatten()[1:] for dtype in others]
        layouts = x.T, x[:0], x[0, 0], x[0, 0].expand(9, 9), x[:, ::3], x.relu().to_sparse()
        self.check(reader, *converted, *layouts, torch.complex(x, -x), noise(5))

    @pytest.mark.parametrize("dtype", BITWISE, ids=str)
    def test_any_bits_of_an_integer_or_float8_are_read(self, reader, dtype):
        generator = torch.Generator().manual_seed(0)
        limit = 2 if dtype == torch.bool else 256
        data = torch.randint(limit, [9000 * dtype.itemsize], generator=generator).byte()
        x = data.view(dtype)
        there = x.to(self.device)
        self.check(reader, there, there[1:8])
        if dtype.is_floating_point:  # without NaN and Inf, which take another path
            self.check(reader, (data & 0xF7 & 0xBF).view(dtype).to(self.device))
        np.testing.assert_array_equal(*arrived(reader, reader.histogram(there)), histogram(x))

    def test_a_list_is_read_again_when_its_tensors_move_or_change_shape(self, reader):
        images = noise(2, 3, 4, 5).to(self.device, memory_format=torch.channels_last)
        x = noise(60).to(self.device)
        for others in ([x], [x * 2], [x[:30]], [x[:1].expand(60)], [torch._neg_view(x)]):
            self.check(reader, images, *others)

    def test_norms_give_the_squares_and_flags_but_no_rows(self, reader):
        x = noise(9000).to(self.device)
        tensors = x * 1e25, None, x.half() * 1000, x.bfloat16()[::2], x * 0, x / 0, x.log()
        (batch,) = arrived(reader, reader.norms(tensors))
        for index in (0, 2, 3, 4):
            wanted = tensors[index].double().square().sum().item()
            assert batch[index].squares == pytest.approx(wanted, rel=1e-6)
        assert (batch.flagged(), batch[5].nans, batch[6].nans) == ([5, 6], 0, 1)
        assert [batch[index].calls for index in range(7)] == [0, 0, 0, 1, 0, 0, 0]  # 3 has gaps

    def test_unreadable_tensors_fail_alone(self, reader):
        freed, shrunk, fine = (torch.ones(9000, device=self.device) for _ in range(3))
        freed.untyped_storage().resize_(0)
        shrunk.untyped_storage().resize_(64)
        (batch,) = arrived(reader, reader.moments((freed, shrunk, fine.to("meta"), None, fine)))
        assert list(batch.failures) == [0, 1, 2]
        assert [batch[index].calls for index in range(5)] == [0, 0, 0, 0, 1]
        for unreadable in (freed, shrunk):
            (batch,) = arrived(reader, reader.moments((fine, unreadable)))
            assert list(batch.failures) == [1]

    @pytest.mark.parametrize("dtype", FLOATS)
    def test_histograms_units_and_numbers_match_the_host(self, reader, dtype):
        x = noise(90, 211).to(dtype)
        x[0, :3] = torch.tensor([0, math.inf, math.nan])
        there, scale = x.to(self.device), torch.tensor([3.0], device=self.device)
        readings = [reader.histogram(there, each) for each in (1.0, 3.0, scale)]
        readings += reader.unit_sums(there[1:], 0), reader.number(scale)
        scale += 1
        *counts, units, number = arrived(reader, *readings)
        np.testing.assert_array_equal(counts, [histogram(x, each) for each in (1.0, 3.0, 3.0)])
        np.testing.assert_allclose(units, unit_sums(x[1:], 0), rtol=1e-5)
        assert number == 3

    @pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
    def test_changes_are_those_of_the_same_sample(self, reader, dtype):
        sizes = (7, 7, 4096, 4097, 77_777, 5000, 0)
        before = [noise(size, seed=seed).to(dtype) for seed, size in enumerate(sizes)]
        after = [weight * 1.1 for weight in before]
        after[0], after[5] = None, after[5][1:]
        meter = UpdateMeter()
        meter.before(tuple(before))
        reader.sample(tuple(torch.nn.Parameter(weight.to(self.device)) for weight in before))
        moved = tuple(None if weight is None else weight.to(self.device) for weight in after)
        (ours,), wanted = arrived(reader, reader.changes(moved)), meter.after(tuple(after))
        for index in range(len(sizes)):
            assert ours[index].fingerprint == wanted[index].fingerprint
            assert ours[index][:-1] == pytest.approx(wanted[index][:-1], rel=1e-4, abs=1e-7)

    def test_later_work_leaves_an_unread_shipment_alone(self, reader):
        x = noise(50).to(self.device)
        before, first = x.clone(), reader.moments((x,))
        with pytest.raises(RuntimeError, match="has not arrived"):
            first()
        for _ in range(20):  # which makes the block grow
            reader.histogram(x.double())
        transfer = reader.send()
        self.check(reader, x.add_(1))
        transfer.wait()
        assert_measured(first(), (before,))

    def test_modes_change_nothing_and_no_tensor_is_kept(self, reader):
        x, scale = noise(70, 70).half().to(self.device), torch.ones((), device=self.device)
        random_state = torch.get_rng_state()
        torch.use_deterministic_algorithms(True)
        try:
            with torch.inference_mode(), torch.autocast(self.device, torch.bfloat16):
                inside = take_every_reading(reader, x, scale)
        finally:
            torch.use_deterministic_algorithms(False)
        outside, measured = take_every_reading(reader, x, scale), weakref.ref(x)
        del x
        assert measured() is None
        assert torch.equal(random_state, torch.get_rng_state())
        for a, b in zip(arrived(reader, *inside), arrived(reader, *outside), strict=True):
            assert not getattr(a, "failures", None)
            np.testing.assert_array_equal(getattr(a, "packed", a), getattr(b, "packed", b))
