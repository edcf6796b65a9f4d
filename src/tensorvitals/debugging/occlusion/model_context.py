"""Puts a model in eval mode for the search, and restores it and the random streams afterwards."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.hooks.module import ModuleHook
from tensorvitals.capture.model_index import inner_module
from tensorvitals.core.errors import UsageError
from tensorvitals.debugging.tracing import rng_autocast
from tensorvitals.debugging.tracing.random_streams import private_random_streams
from tensorvitals.debugging.tracing.sandbox import neutral_modes
from tensorvitals.torch_internals.distributed import flat_shard


def unwrapped_model(model: object) -> nn.Module:
    """Return the model without wrappers: DDP's forward would wait for the other ranks."""
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"model must be a torch.nn.Module, not a {type(model).__name__}. "
            "To change its input first, pass preprocess=."
        )
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise UsageError("The model has lazy layers with no weights yet. Call it once first.")
    if any(hasattr(p, "full_tensor") or flat_shard(p) is not None for p in model.parameters()):
        raise UsageError(
            "The model's weights are sharded over ranks, whose searches would not keep in step. "
            "Load its full weights into an unsharded copy, and explain that."
        )
    module: nn.Module = model
    while (inner := inner_module(module)) is not None:
        module = inner
    return module


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the model in eval mode, unrecorded and without gradients, then restore its state."""
    devices = rng_autocast.accelerators(model.parameters())
    users_autocast = rng_autocast.autocast_state(devices)
    # A run counts the time after `state_dict` as a pause, and not as waiting for the data loader.
    nn.Module().state_dict()
    with contextlib.ExitStack() as stack:
        stack.enter_context(neutral_modes(devices))
        stack.enter_context(private_random_streams(devices))
        stack.enter_context(rng_autocast.autocast(users_autocast, devices))
        stack.enter_context(torch.no_grad())
        copies: dict[int, Tensor] = {}
        for module in model.modules():
            _swap_in_copies(vars(module), copies, stack)
            _swap_in_copies(torch_internals.own_buffers(module), copies, stack)
            _set_eval_mode(module, stack)
            _suspend_watcher_hooks(module, stack)
        yield


def _set_eval_mode(module: nn.Module, stack: contextlib.ExitStack) -> None:
    # Not `eval()`: some modules merge weights there, which `train()` does not undo exactly.
    if getattr(module, "training", False):
        stack.callback(setattr, module, "training", True)
        module.training = False


def _swap_in_copies(
    table: dict[str, Any], copies: dict[int, Tensor], stack: contextlib.ExitStack
) -> None:
    """Swap a table's tensors for copies: observers, counters and caches write even in eval mode."""
    before = dict(table.items())

    @stack.callback
    def restore() -> None:
        for name in set(table.keys()) - set(before):
            del table[name]
        for name, value in before.items():
            table[name] = value

    for name, value in before.items():
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            if id(value) not in copies:
                copies[id(value)] = value.clone()
            table[name] = copies[id(value)]


def _suspend_watcher_hooks(module: nn.Module, stack: contextlib.ExitStack) -> None:
    """Remove the watcher's hooks, which would record the search as validation.

    The user's own hooks stay, in their order.
    """

    def restore(table: dict[int, object], hooks: dict[int, object]) -> None:
        table.clear()
        table.update(hooks)

    for table in torch_internals.hook_tables(module)[:2]:
        keys = [
            k for k, hook in table.items() if isinstance(getattr(hook, "__self__", 0), ModuleHook)
        ]
        if keys:
            stack.callback(restore, table, dict(table.items()))
            for key in keys:
                del table[key]
