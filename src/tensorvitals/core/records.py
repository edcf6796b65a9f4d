"""The records that capture emits, and that the rules, the store and the writers consume."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The built-in signals. A run may have more, which its `PROBES` fact lists.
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
UPDATE_SAMPLE_VALUES = 4096  # the `count` of an update that was measured on a sample
UPDATE_EXTREMES = "min and max of updates"  # the name in the coverage of what a sample lacks
PROBES = "probes"  # the kind of the fact that lists the probes' signals, under "signals"
ATTENTION_MAX_LOGIT = "attention_max_logit"  # signals, with a slot for each head
ATTENTION_ENTROPY = "attention_entropy"
CADENCE = "cadence"  # the kind of the fact that gives the "period" at which layers are read
EXTRA_READ = "extra_read"  # the kind of the fact that a rank read layers outside that period
SAMPLED_LAYERS = "layers, weights and updates"  # the name in the coverage of what the period omits
FIRST_STEPS = "first_steps"  # the kind of the fact with which a later resume is compared
RECOVERY = "recovery"  # the kind of the facts and findings that tell what a recovery did
WORST_OF_STEPS = "worst_of_steps"  # an event: one choice of the worst samples spans steps
OBJECTIVE_PART = "objective_part"  # the kind of the fact that gives a loss series' "module"
LOSS_WEIGHT = "loss_weight"  # the kind of the fact that a "term"'s weight went "from" and "to"
WORKLOAD = "workload"  # the kind of the fact with a step's "samples", "tokens" and "flops"
RESTARTING_ACTIONS = ("restore", "lower_rate", "accept")  # they outdate the baselines of rules
MODES = ("train", "eval")
MEDIA_KINDS = ("image", "histogram", "pr_curve", "embedding", "text", "tensor", "graph")
# These may hold training data. The others are statistics, or describe the model.
PRIVATE_MEDIA_KINDS = ("image", "embedding", "text", "tensor")

# Flags for the kinds of non-finite value that a tensor holds.
NAN = 1
POSITIVE_INF = 2
NEGATIVE_INF = 4


def flags_of_number(value: float) -> int:
    """Return the non-finite flag of one number, or 0 if it is finite."""
    return (
        NAN if value != value else {math.inf: POSITIVE_INF, -math.inf: NEGATIVE_INF}.get(value, 0)
    )


# The signals of built-in probes.
EXPERT_LOAD = "expert_load"
ROUTER_ENTROPY = "router_entropy"
ADAM_RATIO = "adam_ratio"
CLIPPED = "clipped"
NOISE_SCALE = "noise_scale"
LOG_Z = "log_z"
EMBEDDING_RANK = "embedding_rank"
EMBEDDING_SIMILARITY = "embedding_similarity"

# Metrics that `watch` logs by itself.
GRAD_NORM = "optimizer/grad_norm"
SHARD_GRAD_NORM = "optimizer/shard_grad_norm"  # in place of GRAD_NORM, where weights are sharded
# Where a rank's weights are sharded in several ways, each way's part of SHARD_GRAD_NORM.
PART_GRAD_NORM = "optimizer/part_grad_norm"
GRAD_SCALE = "optimizer/grad_scale"
OBJECTIVE = "optimizer/objective"  # a later optimizer with a loss of its own adds "/1", and so on
SKIPPED = "optimizer/skipped"
RATE_FACTOR = "optimizer/rate_factor"
SUPERVISED_TOKENS = "optimizer/supervised_tokens"
LEARNING_RATE = "optimizer/lr"
SYSTEM = "system/"  # the prefix of the CPU, memory and GPU metrics


class SeriesKey(NamedTuple):
    """Identifies one tensor across steps. Records refer to a key by its index in the run's list.

    `slot` is the tensor's position among a module's inputs or outputs. In a probe's signal it is
    the index of a head or an expert.
    """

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

# One step's timing, in seconds. `total` is the sum of the phases, and `pause` is the time after the
# step spent outside training, such as validation. Memory is in bytes at the end of the step, and
# NaN where it was not read.
STEP_PHASES = ("data", "between", "rollout", "forward", "backward", "tail")
# Not in every run. In one from before these were added, they are NaN and `data` includes them.
OPTIONAL_PHASES = ("between", "rollout")
_TIMING_FIELDS = ("time", "total", *STEP_PHASES, "pause", "memory", "device_memory")
TIMING = np.dtype([("step", "i8"), *((name, "f8") for name in _TIMING_FIELDS)])
_pack_timing = struct.Struct(f"q{len(_TIMING_FIELDS)}d").pack


def pack_timing(step: int, time: float, spent: Sequence[float], memory: Sequence[float]) -> bytes:
    """Pack one `TIMING` record. `spent` has the seconds of each phase, and then of the pause."""
    return _pack_timing(step, time, sum(spent[:-1]), *spent, *memory)


# A value's bin is its float32 sign, exponent and first two mantissa bits: four bins an octave.
HISTOGRAM_BINS = 2048
HISTOGRAM_SHIFT = 21


@dataclass(frozen=True)
class HistogramRecord:
    """The non-empty bins of one series in one step. Zeros, NaNs and Infs are in no bin."""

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
    samples: int  # the number of values seen for each unit
    active: NDArray[np.float32]  # the fraction of those values that is not zero
    abs_mean: NDArray[np.float32]


class MetricsRecord(NamedTuple):
    """The numbers of one call of `log`."""

    step: int
    time: float
    names: tuple[str, ...]
    values: tuple[float, ...]


@dataclass(frozen=True)
class Media:
    """A logged value other than a scalar, as `Recording.media` and `Writer.write_media` give it.

    Attributes:
        step: The step that it was logged for.
        time: When it was logged, in seconds since the epoch.
        name: The name that it was logged under.
        kind: "image", "histogram", "pr_curve", "embedding", "text", "tensor" or "graph".
        data: NumPy arrays and JSON values, under keys that depend on the kind: for example
            "pixels" for an image, "text" for text and "values" for a tensor.
        rank: The rank that logged it.
    """

    step: int
    time: float
    name: str
    kind: str
    data: Mapping[str, Any]
    rank: int = 0


class Epoch(NamedTuple):
    """An epoch, numbered from 1, that ended with `step`."""

    number: int
    step: int


class TensorDump(NamedTuple):
    """One whole tensor to be saved: the `call`-th of its series in this step."""

    step: int
    series: SeriesKey
    call: int
    dtype: str  # as torch names it
    shape: tuple[int, ...]
    data: memoryview | None  # in row-major order
    missing: str | None = None  # why `data` is None


def size_of_media(media: Media) -> int:
    """Estimate the bytes of memory that a media record holds."""
    parts = media.data.values()
    return 512 + sum(p.nbytes if isinstance(p, np.ndarray) else len(str(p)) for p in parts)


class Fact(NamedTuple):
    """An observation that no statistic shows, such as the module types. `data` is JSON."""

    kind: str
    step: int
    data: dict[str, Any]


@dataclass(frozen=True)
class Placement:
    """What one rank holds of the model and of the data: the `placement` fact.

    A group of ranks is identified by its lowest rank.
    """

    rank: int
    batch: int  # the tensor-parallel group, whose ranks work on the same batch
    data_peers: int | None = None  # the data-parallel group, if known: each gets its own batch
    stage: int | None = None  # of a pipeline
    # Which shard of a parameter this is, as "1/4" or "0/2,1/2". Unsharded ones are not listed.
    shards: dict[str, str] = field(default_factory=dict)
    # The group that should hold bit-identical parameters: the default, and exceptions by name.
    replicas: int | None = None
    replicas_of: dict[str, int | None] = field(default_factory=dict)
    is_local_sgd: bool = False  # replicas may diverge between one averaging and the next
    has_own_steps: bool = False  # ranks may take different numbers of steps
    # Parameters whose gradient is a partial sum on each rank, as under sequence parallelism.
    partial_gradients: list[str] = field(default_factory=list)

    def copies(self, name: str) -> int | None:
        """Return the group of ranks that hold replicas of a parameter, or None."""
        return self.replicas_of.get(name, self.replicas)


def part_grad_norm(shard: str) -> str:
    """Return the metric for the gradients that are the shard `shard`, or unsharded if it is ""."""
    return f"{PART_GRAD_NORM}/{shard.replace('/', 'of') or 'whole'}"
