"""Custom ops that call module hooks inside a compiled graph, for `inside_compiled=True`."""

import functools
import itertools
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from tensorvitals.core.utils.weak import WeakValueDict
from tensorvitals.torch_internals.dynamo import base_of, keep_in_graph, never_compiled
from tensorvitals.torch_internals.pytree import tensor_leaves


class InGraphHook(Protocol):
    """The methods of `ModuleHook` that the ops call."""

    def enter_in_graph(self, inputs: list[Tensor]) -> None: ...
    def leave_in_graph(self, outputs: list[Tensor]) -> None: ...
    def gradient_in_graph(self, slot: int, gradient: Tensor) -> None: ...


_module_hooks = WeakValueDict[int, InGraphHook]()
_numbers = itertools.count()


def register(hook: InGraphHook) -> Tensor:
    """Return the hook's token. It is a tensor, since an int would recompile identical blocks."""
    _library()
    number = next(_numbers)
    _module_hooks[number] = hook
    return torch.tensor([number], device="cpu")


def unregister(token: Tensor) -> None:
    _module_hooks.pop(int(token))


def trace_entry(token: Tensor, args: Any, kwargs: Any) -> None:
    inputs = [tensor.detach() for tensor in tensor_leaves((args, kwargs))]
    torch.ops.tensorvitals.enter(token, inputs, torch.is_grad_enabled())


def trace_exit(token: Tensor, module: nn.Module, output: Any, with_gradients: bool) -> None:
    outputs = tensor_leaves(output)
    torch.ops.tensorvitals.leave(token, [tensor.detach() for tensor in outputs])
    for slot, tensor in enumerate(outputs):
        if with_gradients and tensor.requires_grad and not isinstance(tensor, nn.Parameter):
            # A batched Linear gives a view, whose hooks an in-place activation would drop.
            base = base_of(tensor) if isinstance(module, nn.Linear) else None
            _trace_gradient(token, slot, tensor if base is None else base)


def _trace_gradient(token: Tensor, slot: int, tensor: Tensor) -> None:
    tensor.register_hook(lambda gradient: torch.ops.tensorvitals.gradient(token, slot, gradient))


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("tensorvitals", "DEF")
    for name, arguments, implementation in (
        ("enter", "Tensor[] inputs, bool trains", _enter),
        ("leave", "Tensor[] outputs", _leave),
        ("gradient", "int slot, Tensor gradient", _gradient),
    ):
        library.define(f"{name}(Tensor token, {arguments}) -> ()")
        library.impl(name, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"tensorvitals::{name}", lambda *_: None, lib=library)
        keep_in_graph(name, library)
    return library


# Each op detaches its tensors, since the compiler overwrites them without changing their version.


@never_compiled
def _enter(token: Tensor, inputs: list[Tensor], trains: bool) -> None:
    if (hook := _module_hooks.get(int(token))) is not None:
        with torch.set_grad_enabled(trains):  # as it was around the module, not in the graph
            hook.enter_in_graph([tensor.detach() for tensor in inputs])


@never_compiled
def _leave(token: Tensor, outputs: list[Tensor]) -> None:
    if (hook := _module_hooks.get(int(token))) is not None:
        hook.leave_in_graph([tensor.detach() for tensor in outputs])


@never_compiled
def _gradient(token: Tensor, slot: int, gradient: Tensor) -> None:
    if (hook := _module_hooks.get(int(token))) is not None:
        hook.gradient_in_graph(slot, gradient.detach())
