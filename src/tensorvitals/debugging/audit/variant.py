"""Describes a variant of a call, and the result of running it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

HALF_TYPES = (torch.float16, torch.bfloat16)

Mode = Literal["train", "fixed_norms", "eval"]
Randomness = Literal["dropout", "other"] | None
Key = tuple[str, int, str | None, int]  # a module, its call, an op, and that op's count in the call
Select = Callable[[Tensor, bool], Tensor | None]


@dataclass(frozen=True)
class Variant:
    """How a run differs from the real call. Dropout always passes on its expected value.

    Attributes:
        inputs: Tensors that replace those of the call, by id.
        embedded: Ids, and the ids that an embedding looks up in their place. Masks and positions
            that the model derives from the ids then stay the same.
        first_lookup: How many lookups come before the first that `embedded` applies to.
        mode: "train" is the real call's mode, and "fixed_norms" has only batch norms in eval mode.
        state: Buffers and attributes that replace those that the call began with, by name.
        has_grad: Whether gradients are enabled.
        in_float32: Whether every op computes in at least float32.
        choices: The `Result.choices` of another run, which this one then makes too.
    """

    inputs: Mapping[int, Tensor] = field(default_factory=dict)
    embedded: tuple[Tensor, Tensor] | None = None
    first_lookup: int = 0
    mode: Mode = "train"
    state: Mapping[str, Any] = field(default_factory=dict)
    has_grad: bool = True
    in_float32: bool = False
    choices: Mapping[Key, Tensor] = field(default_factory=dict)


class Event(NamedTuple):
    """An op, or with `op` None the return of a module. `key` is the same in comparable runs."""

    key: Key
    module: str
    op: str | None
    source: str | None  # of random ops, and of all ops in a run that keeps `values`
    values: Tensor | None  # a sample of its result, if the run was asked for one
    shape: tuple[int, ...]
    randomness: Randomness
    is_view: bool
    is_float: bool
    number: float | None  # its first operand that is a Python number

    @property
    def is_vectors(self) -> bool:
        """Whether the result has at most one vector for each row, and so no positions."""
        return sum(size > 1 for size in self.shape) <= 2


@dataclass
class Result:
    """What one run computed. Wide tensors keep only some of their last dimension.

    Attributes:
        outputs: The tensors that the call returned.
        logit_slots: Which of `outputs` have a score for each class of the loss.
        layers: The first few outputs of the supervised head, and then those of the last layers
            that have weights, the latest first.
        head_calls: How many of `layers` are the head's.
        events: Every op and module return, in order.
        embedded: The ids that embeddings looked up.
        integers: The first few integer results that have the shape of the tokens.
        choices: What each sort, maximum or comparison of floats chose, and what each random op
            drew, if the run keeps `values`.
        half_type: The 16-bit type that some op computed in.
    """

    outputs: list[Tensor] = field(default_factory=list)
    logit_slots: list[int] = field(default_factory=list)
    layers: list[Tensor] = field(default_factory=list)
    head_calls: int = 0
    events: list[Event] = field(default_factory=list)
    embedded: list[Tensor] = field(default_factory=list)
    integers: list[Tensor] = field(default_factory=list)
    choices: dict[Key, Tensor] = field(default_factory=dict)
    half_type: torch.dtype | None = None
