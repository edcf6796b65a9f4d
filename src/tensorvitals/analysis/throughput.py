"""Computes samples and tokens a second, and estimates the model FLOPs utilization (MFU)."""

import re
import statistics
from dataclasses import dataclass

from tensorvitals.analysis.performance.steps import StepBreakdown
from tensorvitals.core.records import WORKLOAD
from tensorvitals.distributed.placements import Placements
from tensorvitals.store import RunSource

# The makers' figures for dense 16-bit matrix products, in TFLOP/s, by a pattern of the name.
# torchtitan's `get_peak_flops` and Lightning's `throughput.py` link to most data sheets.
_PEAKS = {
    r"MIG|Laptop": None,
    r"H[12]00 NVL": 835,
    r"H100 PCIe": 756,
    r"\b(H100|G?H200)\b": 989,
    r"\bH20\b": 148,
    r"\bGB[23]00\b": 2500,
    r"\bB[23]00\b": 2250,
    r"\bA100\b": 312,
    r"\bL40S\b": 362,
    r"\bL40\b": 181,
    r"\bL4\b": 121,
    r"\bA10\b": 125,
    r"V100-SXM": 125,
    r"V100-PCIE": 112,
    r"\bT4\b": 65,
    r"MI3(00|25)X": 1300,
    r"MI350X": 2300,
    r"MI355X": 2500,
}


@dataclass(frozen=True)
class Throughput:
    """One rank's rates over its mean step, without pauses. What is not known is None.

    Attributes:
        steps_per_second: The inverse of the mean step time.
        samples_per_second: Of the rows of the model's first input.
        tokens_per_second: Of its token ids, with padding.
        is_estimate: Whether the batches that were counted differ in size.
        mfu: The estimated FLOPs of the weights' products, as a fraction of the 16-bit peak.
        no_mfu_reason: Why `mfu` is None.
    """

    steps_per_second: float
    samples_per_second: float | None
    tokens_per_second: float | None
    is_estimate: bool
    mfu: float | None
    no_mfu_reason: str | None

    def __str__(self) -> str:
        about = "about " * self.is_estimate
        parts = [f"{_rate(self.steps_per_second)} steps/s"]
        for rate, unit in (self.samples_per_second, "samples"), (self.tokens_per_second, "tokens"):
            parts += [] if rate is None else [f"{about}{_rate(rate)} {unit}/s"]
        parts += [] if self.mfu is None else [f"estimated MFU {self.mfu:.1%}"]
        return " · ".join(parts)


def throughput(reader: RunSource, step_time: StepBreakdown | None) -> Throughput | None:
    if step_time is None or not step_time.mean > 0:
        return None
    seconds = step_time.mean
    facts = reader.events("fact", [step_time.rank])
    steps = [fact["data"] for fact in facts if fact["kind"] == WORKLOAD]
    steps = steps[1:] or steps  # as for the time, since the first step may be shorter

    def rate(key: str) -> float | None:
        counts = [step[key] for step in steps]
        return statistics.fmean(counts) / seconds if counts and all(counts) else None

    flops = rate("flops")
    peak = _peak(steps[-1]["device"] or "") if steps else None
    reason = None
    if peak is None:
        reason = "the device's peak is not known"
    elif any(placement.batch != placement.rank for placement in Placements(reader).at(0)):
        reason = "the layers are split among ranks"
    elif flops is None or flops > peak:
        reason = "the FLOPs of some layer could not be counted"
    return Throughput(
        steps_per_second=1 / seconds,
        samples_per_second=rate("samples"),
        tokens_per_second=rate("tokens"),
        is_estimate=len({(step["samples"], step["tokens"]) for step in steps}) > 1,
        mfu=flops / peak if flops and peak and reason is None else None,
        no_mfu_reason=reason,
    )


def _peak(device: str) -> float | None:
    found = next((peak for pattern, peak in _PEAKS.items() if re.search(pattern, device)), None)
    return None if found is None else found * 1e12


def _rate(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"
