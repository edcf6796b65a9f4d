"""What capture hands to the rules and the store."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SIGNALS = (
    "input",
    "output",
    "output_grad",
    "input_grad",
    "weight",
    "weight_grad",
    "update",
    "buffer",
    "attribute",
)
PARAMETER_SIGNALS = ("weight", "weight_grad", "update")
MODES = ("train", "eval")
MEDIA_KINDS = ("image", "histogram", "pr_curve", "embedding", "text", "tensor", "graph")
# These may hold training data. The others are statistics, or describe the model.
PRIVATE_MEDIA_KINDS = ("image", "embedding", "text", "tensor")

# Flags for the kinds of non-finite value that a tensor holds.
NAN = 1
POSITIVE_INF = 2
NEGATIVE_INF = 4


def flags_of_number(value: float) -> int:
    return (
        NAN if value != value else {math.inf: POSITIVE_INF, -math.inf: NEGATIVE_INF}.get(value, 0)
    )


# Metrics that watching logs by itself.
GRAD_NORM = "optimizer/grad_norm"
SHARD_GRAD_NORM = "optimizer/shard_grad_norm"  # in place of GRAD_NORM, where weights are sharded
GRAD_SCALE = "optimizer/grad_scale"
OBJECTIVE = "optimizer/objective"
SKIPPED = "optimizer/skipped"
LEARNING_RATE = "optimizer/lr"
SYSTEM = "system/"  # and those of the sampler begin so


class SeriesKey(NamedTuple):
    """One tensor, followed from step to step. Records refer to it by its index in a list."""

    name: str
    signal: str
    slot: int
    mode: str


# The statistics of one series in one step; `Row` in stats/csrc/ledger.h has the same layout.
# The floats are over the finite values, and NaN where there are none.
ROW = np.dtype(
    [
        ("step", "i8"),
        ("series", "i4"),
        ("calls", "i4"),
        ("count", "i8"),
        ("zeros", "i8"),
        ("nans", "i8"),
        ("infs", "i8"),
        ("min", "f8"),
        ("max", "f8"),
        ("mean", "f8"),
        ("std", "f8"),
        ("rms", "f8"),
        ("abs_mean", "f8"),
        ("fingerprint", "u8"),
    ]
)

# One step's seconds. `total` is the sum of the parts, and `pause` is what followed it and was no
# training, such as validation. Memory is in bytes as the step ends, and NaN where it was not read.
STEP_PHASES = ("data", "forward", "backward", "tail")
_OF_A_TIMING = ("time", "total", *STEP_PHASES, "pause", "memory", "device_memory")
TIMING = np.dtype([("step", "i8"), *((name, "f8") for name in _OF_A_TIMING)])
_pack_timing = struct.Struct(f"q{len(_OF_A_TIMING)}d").pack


def pack_timing(step: int, time: float, spent: Sequence[float], memory: Sequence[float]) -> bytes:
    """Return one `TIMING`. `spent` has the parts, and then the pause."""
    return _pack_timing(step, time, sum(spent[:-1]), *spent, *memory)


# A value's bin is its float32 sign, exponent and first two mantissa bits: four bins an octave.
HISTOGRAM_BINS = 2048
HISTOGRAM_SHIFT = 21


@dataclass(frozen=True)
class HistogramRecord:
    """The occupied bins of one series in one step. Zeros, NaNs and Infs are in no bin."""

    step: int
    series: int
    bins: NDArray[np.int16]
    counts: NDArray[np.int64]


def bin_edges(bins: NDArray[np.integer]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the lower and upper edge of each bin. A bin holds the edge that is nearer zero."""
    bits = bins.astype(np.uint32) << HISTOGRAM_SHIFT
    inner = bits.view(np.float32).astype(np.float64)
    outer = (bits + (1 << HISTOGRAM_SHIFT)).astype(np.uint32).view(np.float32).astype(np.float64)
    return np.minimum(inner, outer), np.maximum(inner, outer)


@dataclass(frozen=True)
class UnitActivity:
    """How each unit (feature or channel) of one output behaved in one step."""

    step: int
    series: int
    samples: int  # values seen of each unit
    active: NDArray[np.float32]  # the share of them that is not zero
    abs_mean: NDArray[np.float32]


class MetricsRecord(NamedTuple):
    """The numbers of one call of `log`."""

    step: int
    time: float
    names: tuple[str, ...]
    values: tuple[float, ...]


@dataclass(frozen=True)
class Media:
    """Something logged that is no single number. docs/logging.md lists each kind's `data`."""

    step: int
    time: float
    name: str
    kind: str
    data: Mapping[str, Any]  # arrays, and what JSON can hold
    rank: int = 0


class Epoch(NamedTuple):
    """An epoch, numbered from 1, that ended with `step`."""

    number: int
    step: int


class TensorDump(NamedTuple):
    """One whole tensor on its way to disk: the `call`-th of its series in this step."""

    step: int
    series: SeriesKey
    call: int
    dtype: str  # as torch names it
    shape: tuple[int, ...]
    data: memoryview | None  # in row-major order
    missing: str | None = None  # why there is none


def size_of_media(media: Media) -> int:
    """Return about how many bytes it holds."""
    parts = media.data.values()
    return 512 + sum(p.nbytes if isinstance(p, np.ndarray) else len(str(p)) for p in parts)


class Fact(NamedTuple):
    """Something that capture saw and no statistic shows. `data` is what JSON can hold."""

    kind: str
    step: int
    data: dict[str, Any]


@dataclass(frozen=True)
class Placement:
    """What one rank holds of the model and of the data: the `placement` fact.

    A group of ranks goes by the lowest among them.
    """

    rank: int
    batch: int  # the ranks that work on one batch, by tensor parallelism
    data_peers: int | None = None  # those that should each get another batch, where it is known
    stage: int | None = None  # of a pipeline
    # Which shard of a parameter this is, as "1/4" or "0/2,1/2". A whole one is not listed.
    shards: dict[str, str] = field(default_factory=dict)
    # The ranks that should hold the same bits of a parameter: most, and the exceptions by name.
    replicas: int | None = None
    replicas_of: dict[str, int | None] = field(default_factory=dict)
    is_local_sgd: bool = False  # replicas are left to part between one averaging and the next
    has_own_steps: bool = False  # ranks may take different numbers of them
    # Parameters of whose gradient each rank holds a term, as under sequence parallelism.
    partial_gradients: list[str] = field(default_factory=list)

    def copies(self, name: str) -> int | None:
        return self.replicas_of.get(name, self.replicas)
