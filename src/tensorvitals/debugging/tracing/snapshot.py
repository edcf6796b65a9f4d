"""All that it takes, beside the weights, to run a step again."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(eq=False)
class ForwardCall:
    """One outermost call. Its tensors are detached."""

    layer: str
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    state: dict[str, Any]  # buffers and modules' own attributes, by name, as the call found them
    in_eval_mode: list[str]
    random: dict[str, Any]
    autocast: dict[str, Any]  # the dtype, by device type
    call_site: str | None
    micro_batch: int = 0
    grad_enabled: bool = True
    sample_ids: list[Any] | None = None
    # The states of generators that the modules hold, by their paths from the model.
    generators: dict[Any, Any] = field(default_factory=dict)
    # Of the outputs, by slot, without the loss scale. None: there was one, too large to hold.
    gradients: dict[int, Tensor | None] = field(default_factory=dict)


@dataclass
class StepSnapshot:
    forwards: list[ForwardCall]
    previous: list[ForwardCall]  # of the step before
    batch_dim: int
    gap: str | None = None  # why some forward is missing


@dataclass
class SavedOp:
    """The op at fault, with its operands as they were before it ran."""

    name: str  # as in torch.ops: "aten.div.Tensor"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool  # it is the op's gradient that is not finite
