"""Reads the op graph and the machine's peak rates from a deep profile's "cost" section."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorvitals.core.errors import ReadError
from tensorvitals.store.format.profiles import StoredProfile

Op = dict[str, Any]
Section = dict[str, Any]

# The profiler attributes the time of these ops to the op that each one calls.
_DONE_BY = {"to_copy": "copy", "clone": "copy", "zero": "fill", "zeros_like": "fill"}
_DONE_BY |= {"ones_like": "fill", "mean": "sum", "relu": "clamp_min", "rsub": "sub"}


@dataclass(frozen=True, kw_only=True)
class Peaks:
    """The measured peak rates of the profiled device."""

    device: str
    dtype: str
    flops_per_second: float
    bytes_per_second: float
    launch_seconds: float  # what the smallest op takes
    workers: int  # threads, or a GPU's multiprocessors
    grain: int  # the elements that it takes to occupy one of them

    def compute_seconds(self, op: Op) -> float:
        return float(op["flops"] / self.flops_per_second)

    def memory_seconds(self, op: Op) -> float:
        return float(op["bytes"] / self.bytes_per_second)

    def least_seconds(self, op: Op) -> float:
        return max(self.compute_seconds(op), self.memory_seconds(op))


def runs_kernel(op: Op) -> bool:
    return bool(op["bytes"] or op["flops"])


def short_name(op: Op) -> str:
    """Return an op's bare name: "softmax" for `aten._softmax.default`."""
    return _bare(op["op"].split(".")[1])


def _bare(name: str) -> str:
    return name.strip("_").removeprefix("native_")


def sections(profiles: list[StoredProfile]) -> tuple[Section | None, Section | None]:
    """Return "cost" and "times" of the first rank that has a graph."""
    found = ((one.section("cost"), one.section("times")) for one in profiles)
    return next((pair for pair in found if pair[0] is not None), (None, None))


def module_seconds(times: Section | None) -> dict[str, float]:
    rows = times["modules"] if times else []
    return {row["name"]: row["forward_seconds"] + row["backward_seconds"] for row in rows}


def op_seconds(ops: list[Op], peaks: Peaks, times: Section | None) -> list[float]:
    """Return the time of one run of each op.

    The time measured under an op name is divided among its ops by their size, so ops that a
    compiler has already fused get none. Opaque ops, and all ops without `times`, get an estimate
    from the peak rates.
    """
    modelled = [runs_kernel(op) * (peaks.launch_seconds + peaks.least_seconds(op)) for op in ops]
    if times is None:
        return modelled
    measured: dict[tuple[str, str], float] = defaultdict(float)
    for row in times["ops"]:
        name = _bare(row["name"].removeprefix("aten::"))
        for phase in ("forward", "backward"):
            measured[_DONE_BY.get(name, name), phase] += row[f"{phase}_seconds"]
    keys = [(_DONE_BY.get(short_name(op), short_name(op)), op["phase"]) for op in ops]
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for op, key, seconds in zip(ops, keys, modelled, strict=True):
        totals[key] += seconds * op["runs"]
    return [
        seconds * measured[key] / totals[key] if seconds and op["pattern"] != "opaque" else seconds
        for op, key, seconds in zip(ops, keys, modelled, strict=True)
    ]


@contextlib.contextmanager
def damage_as_read_error() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ReadError(
            f"The profile's op graph is damaged ({type(error).__name__}: {error}). "
            "Take a new profile."
        ) from error
