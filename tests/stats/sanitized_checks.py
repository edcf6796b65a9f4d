"""Drives a kernel that was built with sanitizers. test_sanitized.py runs this in a child."""

import contextlib
import ctypes
import importlib.util
import itertools
import json
import math
import os
import sys
import tempfile

import numpy as np
import torch

from tensorvitals.core.records import ROW

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32]
DTYPES += [torch.int16, torch.int8, torch.uint8, torch.bool]
# Around a vector, a tile, a block, the sample, a span, and the size at which threads join in.
COUNTS = [*range(1, 70), *(2**power + off for power in range(7, 15) for off in (-1, 0, 1)), 70_001]

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def load(path):
    spec = importlib.util.spec_from_file_location("tensorvitals.stats._kernel", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    from tensorvitals.stats import native

    assert native.kernel() is module
    return module


@contextlib.contextmanager
def fenced(values, offset=0, missing=0):
    """Give a copy that ends with its allocation, or `missing` bytes after it."""
    address = libc.malloc(offset + values.nbytes - missing)
    ctypes.memmove(address + offset, values.data_ptr(), values.nbytes - missing)
    memory = (ctypes.c_char * values.nbytes).from_address(address + offset)
    yield torch.frombuffer(memory, dtype=values.dtype)
    libc.free(ctypes.c_void_p(address))


def noise(count, dtype, special=None):
    values = (torch.randn(count, generator=torch.Generator().manual_seed(count)) * 9).relu()
    if special is not None:
        values[count // 2] = special
    return values.to(dtype)


def read_in_every_way(tensor):
    from tensorvitals.stats.accumulator import new_accumulator
    from tensorvitals.stats.measure import histogram, measure_all
    from tensorvitals.stats.updates import UpdateMeter

    accumulator, meter, batch = new_accumulator(), UpdateMeter(), measure_all((None, tensor), 2.0)
    assert not batch.failures
    assert batch[1].size == tensor.numel()
    accumulator.merge([-1, tensor.numel()], batch.packed)
    accumulator.add(0, tensor, 1.0)
    accumulator.add_output((0, None, None), tensor)
    accumulator.add_gradient(0, tensor, 2.0)
    assert np.frombuffer(accumulator.turn(1), ROW)["count"][0] == tensor.numel()
    assert histogram(tensor).sum() == tensor.numel() - sum(batch[1][2:5])
    meter.before((None, tensor))
    assert not meter.after((None, tensor)).failures


def odd_lengths_and_offsets():
    for dtype, count in itertools.product(DTYPES, COUNTS):
        specials = [None, math.nan, -math.inf] if dtype.is_floating_point else [None, None]
        for special, offset in zip(specials, (0, count % 7, 1), strict=False):
            with fenced(noise(count, dtype, special), offset) as tensor:
                read_in_every_way(tensor)


def odd_strides():
    for dtype, side in itertools.product(DTYPES, (1, 3, 17, 67)):
        with fenced(noise(side * 5 * 7, dtype)) as flat:
            cube = flat.view(side, 5, 7)
            views = [cube.permute(2, 0, 1), cube[:, 1:], cube[..., ::3], cube[-1], cube[:0]]
            views += [flat[-1], flat[-1:].expand(99), flat.unfold(0, 5, 2), flat[1::2]]
            for view in [*views, flat[-7:].as_strided((1, 7, 1), (2**40, 1, 0))]:
                read_in_every_way(view)


def weights_that_change_between_sample_and_update(kernel):
    sizes = [(1, torch.uint8), (4097, torch.float16), (4095, torch.float64), (9001, torch.float32)]
    for before, after in itertools.product(sizes, sizes):
        with fenced(noise(*before)) as old, fenced(noise(*after)) as new:
            kernel.sample_all((old, old), buffer := bytearray())
            for kept in (len(buffer), len(buffer) - 1, 30, 0):
                kernel.measure_changes((new, new, new), buffer[:kept])
            kernel.copy_all((old, None, old), buffer := bytearray())
            for kept in (len(buffer), len(buffer) - 1, 30, 0):
                kernel.measure_differences((new, new, new, new), buffer[:kept])


def storage_that_has_shrunk(kernel):
    for kept in (0, 4, 39_996):
        (tensor := torch.ones(10_000)).untyped_storage().resize_(kept)
        assert kernel.measure_all((tensor,), 1.0)[3] == [0]
        assert kernel.Ledger().add(0, tensor, 1.0) < 0


def an_accumulator_that_grows(kernel):
    accumulator, tensor = kernel.Ledger(), torch.ones(3)
    for step in range(3):
        for series in (*range(300), 70_000 * step, 5):
            accumulator.add(series, tensor, 1.0)
        assert len(np.frombuffer(accumulator.turn(step), ROW)) == 300 + bool(step)


def report_of_overread(call, count):
    """Return what a fork prints when its tensor claims one value more than there is."""
    with tempfile.TemporaryFile("w+") as printed:
        if not (child := os.fork()):
            try:
                os.dup2(printed.fileno(), 2)
                with fenced(noise(count, torch.float32), missing=4) as tensor:
                    call(tensor)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        printed.seek(0)
        return printed.read()


def main(path):
    kernel = load(path)
    names = [name for name in ("portable", "avx2", "avx512") if kernel.use_instruction_set(name)]
    reports = {}
    torch.set_num_threads(1)  # threads do not survive a fork
    for name, count in itertools.product(names, (37, 2048)):  # in the tail, and in a whole vector
        kernel.use_instruction_set(name)
        report = report_of_overread(lambda tensor: kernel.measure_all((tensor,), 1.0), count)
        reports[f"{name}, {count}"] = report
    torch.set_num_threads(2)
    for name in names:
        kernel.use_instruction_set(name)
        odd_lengths_and_offsets()
        odd_strides()
        weights_that_change_between_sample_and_update(kernel)
    storage_that_has_shrunk(kernel)
    an_accumulator_that_grows(kernel)
    print(json.dumps(reports))


if __name__ == "__main__":
    main(sys.argv[1])
