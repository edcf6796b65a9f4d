"""Attaches a monitor's hooks so that copies, pickles and replays of the module do not get them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tensorvitals.capture.hooks import hidden
from tensorvitals.core.errors import UsageError
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.torch_internals import hook_tables
from tensorvitals.torch_internals.dynamo import never_compiled

Hook = Callable[..., Any]


def attach(
    module: nn.Module, before: Hook | None = None, after: Hook | None = None, always: bool = False
) -> hidden.HiddenHooks:
    """Add forward hooks that get no kwargs. With `always`, `after` runs even if forward raises."""
    if isinstance(module, torch.jit.ScriptModule):
        raise UsageError(
            "A TorchScript module takes no hooks. Monitor the module it was made from."
        )
    key = hidden.new_key()
    hidden.monitors.add(key)
    handle = hidden.HiddenHooks(module, key, _guarded(before), _guarded(after))
    for table, wanted in zip(
        hook_tables(module), (before, after, False, False, always), strict=True
    ):
        if not wanted:
            del table[key]
    return handle


def _guarded(hook: Any) -> Hook:
    @never_compiled
    def guarded(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            # A monitor needs real tensors, which costs a graph break.
            return torch.compiler.disable(guarded)(*arguments)
        return None if is_replaying() else hook(*arguments)

    return guarded
