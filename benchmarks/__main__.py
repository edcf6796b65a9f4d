"""Prints each benchmark as a Markdown table, and exits with 1 if a limit is passed."""

import argparse
import functools
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

from benchmarks import (
    buckets,
    cuda,
    ddp,
    first_chart,
    floor,
    fusion,
    import_time,
    kernel,
    loggers,
    many_modules,
    memory,
    occlusion,
    sample_pages,
    scale,
    snapshots,
    step_time,
)
from benchmarks.tables import heading, row
from benchmarks.tools import TOOLS
from benchmarks.workloads import PRETRAINED, WORKLOADS, Workload

CUDA_LIMIT, STACK_LIMIT, BYTES_LIMIT = 1.03, 1.08, 12


def alone(function: Callable[..., Any], *args: Any) -> Any:
    """Run in a new process, so that no tool leaves threads or memory for the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def steps(options: argparse.Namespace) -> Iterator[str]:
    workloads = {name: WORKLOADS[name] for name in options.models}
    yield from _step_times(workloads, options.tools)


def pretrained(name: str, options: argparse.Namespace) -> Iterator[str]:
    yield from _step_times({name: PRETRAINED[name]}, ["tensorvitals"])


def _step_times(workloads: dict[str, Workload], tools: list[str]) -> Iterator[str]:
    heading("step time ÷ bare (95% interval)", *workloads)
    for tool in tools:
        results = [alone(step_time.measure, workload, tool) for workload in workloads.values()]
        row(tool, *(result.ratio for result in results))
        if tool == "tensorvitals":
            row("(as `report` gives it)", *(f"{one.reported_ratio:.3f}" for one in results))
            row("(a bare step, ms)", *(f"{one.bare_seconds * 1e3:.1f}" for one in results))
            for (name, workload), result in zip(workloads.items(), results, strict=True):
                if result.ratio.value > workload.limit:
                    yield f"step time on {name}: {result.ratio} > {workload.limit}"


def floors(options: argparse.Namespace) -> Iterator[str]:
    speed = alone(floor.bytes_a_second)
    columns = "MB read a step", f"their share at {speed / 1e9:.0f} GB/s", "empty hooks", "floor"
    heading("model", *columns)
    for name in options.models:
        size = alone(floor.bytes_a_step, WORKLOADS[name])
        hooks, bare, _ = alone(step_time.measure, WORKLOADS[name], "empty_hooks")
        share = size / speed / bare
        row(name, f"{size / 1e6:.1f}", f"{share:.3f}", hooks, f"{max(hooks.value, 1) + share:.3f}")
    yield from ()


def modules(options: argparse.Namespace) -> Iterator[str]:
    heading("CPU time for each module (median of 3)", *many_modules.COLUMNS)
    rounds = [[alone(many_modules.measure, size) for size in many_modules.SIZES] for _ in range(3)]
    few, many = medians = np.median(rounds, axis=0)
    for size, figures in zip(many_modules.SIZES, medians, strict=True):
        row(f"{size:,} modules", *(f"{figure:.0f}" for figure in figures))
    for column, ratio in zip(many_modules.COLUMNS, many / few, strict=True):
        if ratio > many_modules.LIMIT:
            yield f"modules, {column}: {ratio:.2f} times as much for each in the large model"


def stacks(options: argparse.Namespace) -> Iterator[str]:
    heading("stack", "step time ÷ bare (95% interval)", "a bare step, ms")
    cases = {
        "GPT, compiled": (step_time.measure_compiled, STACK_LIMIT),
        "GPT, 2-rank DDP": (ddp.measure, STACK_LIMIT),
    }
    if torch.cuda.is_available():
        cases["GPT-2 on CUDA, bfloat16"] = cuda.measure, CUDA_LIMIT
    for name, (measure, limit) in cases.items():
        ratio, bare = alone(measure)
        row(name, ratio, f"{bare * 1e3:.1f}")
        if ratio.value > limit:
            yield f"step time on {name}: {ratio} > {limit}"


def logging(options: argparse.Namespace) -> Iterator[str]:
    columns = ("µs at the call", "with the flush", "bytes", "µs to read back")
    heading("for each value (median of 3)", *columns)
    rounds = [[alone(loggers.measure, name) for name in loggers.LOGGERS] for _ in range(3)]
    ours, *peers = medians = np.median(rounds, axis=0)
    for name, figures in zip(loggers.LOGGERS, medians, strict=True):
        row(name, *(f"{figure:.3g}" for figure in figures))
    leads = np.min(peers, axis=0) / ours
    row("the best peer ÷ ours", *(f"{lead:.1f}" for lead in leads))
    for column, lead, least in zip(columns, leads, (5, 5, 0, 3), strict=True):
        if lead < least:
            yield f"logging, {column}: {lead:.1f} times as fast as the best peer, not {least}"
    if ours[2] > BYTES_LIMIT:
        yield f"logging: {ours[2]:.1f} bytes a value > {BYTES_LIMIT}"
    loading = alone(loggers.event_loading)
    print(f"\nLoading an event file, EventAccumulator ÷ ours: {loading}")
    if loading.value < 3:
        yield f"event files: {loading} times as fast as EventAccumulator, not 3"


def kernels(options: argparse.Namespace) -> Iterator[str]:
    heading("kernel time (95% interval)", *kernel.SIZES)
    comparisons = [
        (dtype, "torch.sum", kernel.against_sum, kernel.LIMIT) for dtype in kernel.DTYPES
    ]
    comparisons += [(dtype, "float32", kernel.against_float32, 1) for dtype in kernel.DTYPES[1:]]
    for dtype, base, compare, limit in comparisons:
        ratios = {label: compare(size, dtype) for label, size in kernel.SIZES.items()}
        row(f"{dtype} ÷ {base}", *ratios.values())
        for label, ratio in ratios.items():
            if ratio.value > limit:
                yield f"kernel on {label} {dtype} ÷ {base}: {ratio} > {limit}"


def peaks(options: argparse.Namespace) -> Iterator[str]:
    heading("peak memory, MB (median of 3)", "bare", "watched", "added")
    for name in options.models:
        bare, watched = (
            statistics.median(alone(memory.peak_megabytes, name, tool) for _ in range(3))
            for tool in ("bare", "tensorvitals")
        )
        row(name, *(round(value) for value in (bare, watched, watched - bare)))
        if watched - bare > memory.LIMIT_MB:
            yield f"memory on {name}: {watched - bare:.0f} MB > {memory.LIMIT_MB}"


def charts(options: argparse.Namespace) -> Iterator[str]:
    columns = ("s to any chart", "to the whole series", "TensorBoard's ÷ it", "shows the spike")
    heading("a million points, from a cold start (median of 3)", *columns)
    timings = alone(first_chart.measure)
    medians = {case: np.median(rounds, axis=0)[:2] for case, rounds in timings.items()}
    for case, seconds in medians.items():
        leads = medians[first_chart.TENSORBOARD] / seconds
        has_spike = all(timing.has_spike for timing in timings[case])
        ratios = " and ".join(f"{lead:.1f}" for lead in leads)
        row(case, *(f"{one:.2f}" for one in seconds), ratios, "yes" if has_spike else "no")
        if case == first_chart.OURS and leads[0] < first_chart.LIMIT:
            yield f"first chart: {leads[0]:.1f} times as soon, not {first_chart.LIMIT}"
        if case != first_chart.TENSORBOARD and not has_spike:
            yield f"first chart: {case} does not show the spike"


def bucket_caps(options: argparse.Namespace) -> Iterator[str]:
    heading(*buckets.COLUMNS)
    for cells in buckets.measure():
        row(*cells)
    yield from ()


def fusions(options: argparse.Namespace) -> Iterator[str]:
    heading("model", "ops", "phase", "ms saved a step: estimated", "measured", "eager ÷ compiled")
    for name, workload in fusion.MODELS.items():
        for group in alone(fusion.measure, workload):
            trial, ops = group.trial, ", ".join(group.ops)
            if trial.failure:
                yield f"fusion on {name}: {trial.failure}"
                continue
            saved = (f"{one.saved_seconds * 1e3:.2f}" for one in (group, trial))
            ratio = trial.eager_seconds / trial.compiled_seconds
            ops = ops if len(group.ops) < 5 else f"{len(group.ops)} ops from {group.ops[0]}"
            row(name, ops, group.phase, *saved, f"{ratio:.2f}")


def snapshot_costs(options: argparse.Namespace) -> Iterator[str]:
    heading("model", "snapshots in", "MB", "every", "ms each", "a bare step, ms", "of the time")
    for name in options.models:
        for place in ("memory", "files"):
            cost = alone(snapshots.measure, WORKLOADS[name], place == "files")
            times = (f"{seconds * 1e3:.1f}" for seconds in (cost.seconds, cost.bare_seconds))
            row(
                name, place, f"{cost.size / 1e6:.1f}", cost.interval, *times, f"{cost.fraction:.2%}"
            )
            if cost.fraction > snapshots.LIMIT:
                yield f"snapshots of {name} in {place}: {cost.fraction:.1%} > {snapshots.LIMIT:.0%}"


def imports(options: argparse.Namespace) -> Iterator[str]:
    ratio, seconds = import_time.measure()
    print(f"\n`import tensorvitals` ÷ `import torch` ({seconds:.2f} s): {ratio}")
    if ratio.value > import_time.LIMIT:
        yield f"import: {ratio} > {import_time.LIMIT}"


def samples(options: argparse.Namespace) -> Iterator[str]:
    ratio, seconds = alone(sample_pages.measure)
    sizes = f"{sample_pages.LARGE:,} samples ÷ {sample_pages.SMALL:,}"
    print(f"\nA category's page, {sizes} ({seconds * 1e3:.1f} ms): {ratio}")
    if ratio.value > sample_pages.LIMIT:
        yield f"a page of samples: {ratio} > {sample_pages.LIMIT}"
    share = alone(occlusion.measure)
    print(f"An explanation's time in the model: {share:.1%}")
    if share < occlusion.LIMIT:
        yield f"an explanation: {share:.1%} in the model, not {occlusion.LIMIT:.0%}"


PARTS = {
    "kernel": kernels,
    "steps": steps,
    "floor": floors,
    **{name: functools.partial(pretrained, name) for name in PRETRAINED},
    "stacks": stacks,
    "modules": modules,
    "import": imports,
    "logging": logging,
    "memory": peaks,
    "snapshots": snapshot_costs,
    "first-chart": charts,
    "fusion": fusions,
    "buckets": bucket_caps,
    "samples": samples,
    "scale": lambda options: scale.measure(),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for flag, choices in {"--parts": PARTS, "--models": WORKLOADS, "--tools": TOOLS}.items():
        parser.add_argument(flag, nargs="+", choices=list(choices), default=list(choices))
    options = parser.parse_args()
    misses = [miss for part in options.parts for miss in PARTS[part](options)]
    print("", *(f"Over the limit: {miss}" for miss in misses), sep="\n")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
