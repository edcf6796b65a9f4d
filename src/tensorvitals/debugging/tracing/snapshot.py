"""The data that is needed, besides the weights, to run a step again."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(eq=False)
class ForwardCall:
    """One outermost call of the model or of a submodule. Its tensors are detached."""

    layer: str
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    state: dict[str, Any]  # buffers and modules' own attributes, by name, at the start of the call
    in_eval_mode: list[str]
    random: dict[str, Any]
    autocast: dict[str, Any]  # the dtype, by device type
    call_site: str | None
    micro_batch: int = 0
    grad_enabled: bool = True
    sample_ids: list[Any] | None = None
    # The states of generators that the modules hold, by their paths from the model.
    generators: dict[Any, Any] = field(default_factory=dict)
    # The outputs' gradients by slot, without the loss scale. None: too large to hold.
    gradients: dict[int, Tensor | None] = field(default_factory=dict)


@dataclass
class StepSnapshot:
    """The forward calls of one step, and those of the previous step for comparison."""

    forwards: list[ForwardCall]
    previous: list[ForwardCall]  # of the step before
    batch_dim: int
    gap: str | None = None  # why the step cannot be replayed, if it cannot


class GatheredWeights(dict[str, Tensor]):
    """Whole weights of a sharded model. A replay keeps their dtypes, which FSDP may have chosen."""


@dataclass
class SavedOp:
    """The op at fault, with its operands as they were before it ran."""

    name: str  # as in torch.ops: "aten.div.Tensor"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool  # the non-finite values are in the op's gradient, and not in its result
