"""The private parts of torch's optimizers."""

import sys
from typing import Any

from torch.optim import SGD, Adam, AdamW, Optimizer

# With `foreach` or `fused`, these group their tensors just before they first change anything.
GROUPING_TYPES = (SGD, Adam, AdamW)


def grouping() -> tuple[Any, str] | None:
    """Return the owner and name of the function that groups them, which compiled code skips."""
    module = sys.modules[Optimizer.__module__]
    name = "_group_tensors_by_device_and_dtype"
    return (module, name) if hasattr(module, name) else None


def last_pre_hook(optimizer: Optimizer) -> object:
    return next(reversed(optimizer._optimizer_step_pre_hooks.values()), None)
