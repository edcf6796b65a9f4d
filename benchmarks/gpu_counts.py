"""Prints what default watching asks of the null GPU, and an estimate of its cost on an H100.

`make bench-cuda-sim` runs this. It exits with 1 if an estimate passes its limit.
"""

import argparse
import gc
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from null_gpu import counts, workloads

from benchmarks.tables import heading, row

BYTES_PER_SECOND = 2.7e12  # 80% of an H100's memory bandwidth
DEVICE_SECONDS_PER_LAUNCH = 2.5e-6
HOST_SECONDS_PER_LAUNCH = 4e-6  # in the real driver, which the null GPU does not spend
UPDATE_PASSES = 7  # fused AdamW reads a weight, its gradient and two moments, and writes three


class Model(NamedTuple):
    title: str
    build: Callable[[], workloads.Workload]
    bare_seconds: tuple[float, float]  # assumed, from slow to fast
    limit: float


MODELS = {
    "gpt2": Model("GPT-2", workloads.gpt2, (0.060, 0.035), 1.02),
    "resnet50": Model("ResNet-50", workloads.resnet50, (0.100, 0.080), 1.02),
    "lora": Model("8B LoRA", workloads.lora, (0.250, 0.200), 1.02),
    "llama": Model("8B", workloads.llama, (0.330, 0.280), 1.03),
}


def device_seconds(added: counts.Counts) -> float:
    return added.bytes_read / BYTES_PER_SECOND + added.launches * DEVICE_SECONDS_PER_LAUNCH


def idle_after_update(result: counts.Comparison) -> float:
    """Return by how long the host's work outlasts the update, now that it has lost its lead."""
    update = UPDATE_PASSES * result.trained_bytes / BYTES_PER_SECOND
    return max(result.watched.between_seconds - update, 0.0)


def estimate(result: counts.Comparison, bare_seconds: float, more_idle: float = 0.0) -> float:
    """Return watched ÷ bare step time. A step takes as long as the device or the host needs."""
    device = bare_seconds + device_seconds(result.added) + result.added.idle_seconds + more_idle
    host = result.watched.host_seconds + result.watched.launches * HOST_SECONDS_PER_LAUNCH
    return max(device, host) / bare_seconds


def cells(model: Model, result: counts.Comparison) -> dict[str, str]:
    bare = result.bare
    added = result.added
    host = (f"{each.host_seconds * 1e3:.1f}" for each in (bare, result.watched))
    between = (f"{each.between_seconds * 1e3:.1f}" for each in (bare, result.watched))
    slow, fast = model.bare_seconds
    return {
        "layers are read in one step of": f"{result.period:.3g}",
        "launches: bare; added": f"{bare.launches:,.0f}; {added.launches:.1f}",
        "added: event records; waits": f"{added.event_records:.1f}; {added.waits:.2f}",
        "GB read": f"{added.bytes_read / 1e9:.2f}",
        "peak memory added, MiB": f"{result.added_peak_bytes / 2**20:.0f}",
        "host ms: bare; watched": "; ".join(host),
        "host ms with the queue empty": f"{added.idle_seconds * 1e3:.2f}",
        "host ms from update to forward: bare; watched": "; ".join(between),
        "bare ms on an H100, assumed": f"{fast * 1e3:.0f}–{slow * 1e3:.0f}",
        "ratio from the counts alone": "–".join(
            f"{1 + device_seconds(added) / seconds:.3f}" for seconds in (slow, fast)
        ),
        "**estimated ratio**": f"{estimate(result, slow):.3f}–{estimate(result, fast):.3f}",
        "the same, with idle time after the update": "–".join(
            f"{estimate(result, seconds, idle_after_update(result)):.3f}"
            for seconds in (slow, fast)
        ),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    results = {}
    for name in parser.parse_args().models:
        results[MODELS[name]] = counts.compare(MODELS[name].build())
        gc.collect()
        torch.cuda.empty_cache()

    heading("mean of a step", *(model.title for model in results))
    columns = [cells(model, result) for model, result in results.items()]
    for label in columns[0]:
        row(label, *(column[label] for column in columns))
    misses = [
        f"{model.title}: {ratio:.3f} > {model.limit}"
        for model, result in results.items()
        if (ratio := estimate(result, min(model.bare_seconds))) > model.limit
    ]
    if misses:
        print("\nOver the limit:", "; ".join(misses))
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
