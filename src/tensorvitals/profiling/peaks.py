"""Measures the machine's peak FLOP rate, bandwidth and launch time, in a fraction of a second."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

_SECONDS_EACH = 0.05
_LONG_ENOUGH = 0.004  # for one product: the next size takes eight times as long
_CPU_GRAIN = 32_768  # torch gives a thread no fewer elements than this
_CUDA_GRAIN = 8_192  # 2,048 threads on a multiprocessor, with four elements each


def measure(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Return the best of several tries, with torch's current threads and a private generator."""
    is_cuda = device.type == "cuda"
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        source = torch.ones(1 << (26 if is_cuda else 24), dtype=torch.float32, device=device)
        target = torch.zeros_like(source)
        small = source[:8]
        stream = _best(functools.partial(torch.neg, source, out=target), device)
        launch = _best(lambda: [small + small for _ in range(100)], device, _SECONDS_EACH / 8) / 100
        moved = 2 * source.nbytes
        flops = _matmul_rate(device, dtype)
        if not is_cuda and dtype == torch.float32:
            flops = max(flops, _convolution_rate(device))
    return {
        "device": str(device),
        "dtype": str(dtype).removeprefix("torch."),
        "flops_per_second": flops,
        "bytes_per_second": moved / stream,
        "launch_seconds": launch,
        "workers": (
            torch.cuda.get_device_properties(device).multi_processor_count
            if is_cuda
            else torch.get_num_threads()
        ),
        "grain": _CUDA_GRAIN if is_cuda else _CPU_GRAIN,
    }


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    # A GPU multiplies equal values faster than real ones.
    tile = torch.randn(64, 64, generator=torch.Generator().manual_seed(0), device="cpu")
    rates = []
    for size in (128, 256, 512, 1024, 2048, 4096):
        matrix = tile.to(device, dtype).repeat(size // 64, size // 64)
        product = functools.partial(torch.mm, matrix, matrix.T, out=torch.empty_like(matrix))
        seconds = _best(product, device, 0)
        rates.append(2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH:
            break
    return max(*rates, 2 * size**3 / _best(product, device))


def _convolution_rate(device: torch.device) -> float:
    """Return a convolution's FLOP rate. On a CPU its library can far outrun matmul's."""
    images = torch.ones(8, 128, 16, 16, dtype=torch.float32, device=device)
    weight = images.new_ones(128, 128, 3, 3)
    seconds = _best(functools.partial(torch.conv2d, images, weight, padding=1), device)
    return 2 * 8 * 16 * 16 * weight.numel() / seconds


def _best(
    action: Callable[[], object], device: torch.device, budget: float = _SECONDS_EACH
) -> float:
    taken: list[float] = []
    while len(taken) < 2 or sum(taken) < budget:
        taken.append(seconds_of(action, device))
    return min(taken)


def seconds_of(action: Callable[[], object], device: torch.device) -> float:
    _wait_for(device)
    started = time.perf_counter()
    action()
    _wait_for(device)
    return time.perf_counter() - started


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
