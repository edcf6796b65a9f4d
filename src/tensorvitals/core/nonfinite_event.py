"""Everything that is known about one NaN or Inf, from its detection to its replay."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tensorvitals.core.records import Fact

KIND = "nonfinite"

Phase = Literal["input", "forward", "backward", "optimizer"]
# "tensors" is for imported dumps, which do not say what the tensors were used for.
Reached = Literal["loss", "gradient", "buffer", "weight", "output", "metric", "scale", "tensors"]
Claim = Literal["own", "unsure", "received"]


def _stored_as(key: str, default: Any = None) -> Any:
    """Declare a field that has another name in the run folder."""
    return dataclasses.field(default=default, metadata={"key": key})


@dataclass(frozen=True, kw_only=True)
class NonFiniteEvent:
    """The data of a `nonfinite` fact. Capture creates it, and later stages amend copies of it."""

    # Where it began.
    phase: Phase | None  # None: in a step or signal that was not recorded
    where: str  # a module or parameter; "" is the model's own code, its input or the loss
    flags: int  # NAN, POSITIVE_INF and NEGATIVE_INF
    mode: str = "train"
    micro_batch: int | None = None
    in_loss: bool = _stored_as("outside", False)  # in code outside the model
    nonfinite_state: str | None = _stored_as("bad_state")  # a weight or buffer that already had it
    has_no_labels: bool = False  # every label of the batch was ignored
    input_slot: int | str | None = _stored_as("slot")

    # The first tensor that showed it.
    seen_in: str | None = None
    signal: str | None = None
    count: int | None = _stored_as("bad")  # None: only a logged number showed it
    count_is_lower_bound: bool = False  # an imported dump did not count the values
    size: int | None = None
    is_builtin_layer: bool = _stored_as("builtin", False)
    may_be_mask: bool = _stored_as("may_be_masking", True)
    had_masked_input: bool = _stored_as("fed_mask", False)

    # What it did. `reached` is None if it was removed before it did any harm.
    reached: Reached | None = dataclasses.field(default=None, metadata={"key": "harm"})
    buffer: str | None = _stored_as("victim")  # the one that it reached
    metric: str | None = None  # likewise
    overflowed: bool = False  # gradients were non-finite under a loss scale
    scale: float | None = None  # the loss scale that collapsed, and its peak
    peak_scale: float | None = _stored_as("peak")

    # What capture could not see.
    layers_unrecorded: bool = _stored_as("unseen", False)
    layers_compiled: bool = _stored_as("opaque", False)
    is_late: bool = False  # it was read after its step had ended

    # Among several ranks.
    rank: int | None = None
    claim: Claim | None = None  # whether it began on this rank
    arrival: str | None = _stored_as("way")  # how it came from another rank, in words
    position: list[int] | None = None  # in the step, comparable between ranks

    # Why a replay gave no answer.
    not_replayed: str | None = None  # the reason, in words
    postponed: bool = False  # a replay in another process could give one
    collective_in: str | None = None  # the module whose collective stopped the replay
    mismatch_at: str | None = _stored_as("parted_at")  # the first layer that differed

    # What a replay showed.
    reproduced: bool | None = _stored_as("recurs")
    is_exact: bool = False  # the replay had all the state that the step had
    op: str | None = None
    source: str | None = None
    code: str = ""
    library_source: str | None = None  # the line in a library that `source` called
    library_code: str = ""
    method: str | None = None  # of the model, other than `forward`, that has the line
    backward_source: str | None = None  # the call of `backward`, if the op's line is not known
    call: int | None = None  # which call of the model, if its micro-batch had several
    explanation: str | None = _stored_as("operands")  # what was wrong with the operands, in words
    has_nonfinite_operand: bool = False
    resurfaced: bool = False  # the forward discarded it, and backward brought it back
    on_purpose: bool | None = None  # whether the code that removed it was meant to

    # What the experiments showed.
    passes_in: str | None = None  # a wider dtype
    previous_passes: bool | None = None  # the previous batch, with the same weights
    samples: list[int] | None = None
    sample_ids: list[int | str] | None = None
    may_be_more: bool = False  # the search for samples was cut short
    skipped: dict[str, str] | None = None  # the reason, by experiment

    def replace(self, **changes: Any) -> "NonFiniteEvent":
        return dataclasses.replace(self, **changes)

    def to_fact(self, step: int) -> Fact:
        return Fact(KIND, step, self.to_data())

    def to_data(self) -> dict[str, Any]:
        """Return the stored form, which leaves out most fields that have their default."""
        return {
            key: getattr(self, field.name)
            for key, field in _FIELDS.items()
            if key in _ALWAYS_STORED or getattr(self, field.name) != field.default
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "NonFiniteEvent":
        """Read the stored form. Unknown keys are ignored."""
        fields = {_FIELDS[key].name: value for key, value in data.items() if key in _FIELDS}
        # The first runs of format 1 have this only in the explanation's wording.
        fields.setdefault("has_nonfinite_operand", "not finite" in (data.get("operands") or ""))
        return cls(**fields)


_FIELDS = {one.metadata.get("key", one.name): one for one in dataclasses.fields(NonFiniteEvent)}
_ALWAYS_STORED = ("mode", "harm", "has_nonfinite_operand")
