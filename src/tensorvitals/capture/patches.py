"""Wraps the calls that no hook sees: `backward`, and GradScaler's."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.amp import GradScaler
from torch.compiler import is_compiling

from tensorvitals.aside import is_aside
from tensorvitals.torch_internals import backward_id


class Listener(Protocol):
    def backward_begins(self, roots: Any) -> None: ...
    def backward_ends(self) -> None: ...
    def loss_scaled(self, scaler: GradScaler, loss: Any) -> None: ...
    def scaler_stepped(self, scaler: GradScaler, optimizer: Any) -> None: ...
    def scaler_updated(self) -> None: ...


# Weak, so that a run that nobody closes does not keep its model in memory.
_listeners: list[weakref.ref[Listener]] = []
_installed: dict[tuple[Any, str], tuple[Any, Any]] = {}


def listen(listener: Listener) -> None:
    _listeners.append(weakref.ref(listener))
    for (owner, name), wrap in _WRAPPERS.items():
        if (owner, name) not in _installed:
            original = getattr(owner, name)
            wrapper = functools.wraps(original)(wrap(original))
            _installed[owner, name] = original, wrapper
            setattr(owner, name, wrapper)


def stop_listening(listener: Listener) -> None:
    _listeners[:] = [ref for ref in _listeners if ref() not in (None, listener)]
    if _listeners:
        return
    for (owner, name), (original, wrapper) in list(_installed.items()):
        # If someone has wrapped ours in turn, it has to stay; with no listener it does nothing.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)
            del _installed[owner, name]


def _audience() -> list[Listener]:
    if is_compiling() or is_aside():
        return []
    return [listener for ref in _listeners if (listener := ref()) is not None]


def _wrap_backward(original: Callable[..., None]) -> Callable[..., None]:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        audience = _audience()
        if not audience or backward_id() != -1:  # reentrant checkpointing nests a backward
            return original(tensors, *args, **kwargs)
        for listener in audience:
            listener.backward_begins(tensors)
        original(tensors, *args, **kwargs)
        for listener in audience:
            listener.backward_ends()
        return None

    return backward


def _wrap_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = original(self, outputs)
        for listener in _audience() if self.is_enabled() else ():
            listener.loss_scaled(self, outputs)
        return scaled

    return scale


def _wrap_step(original: Callable[..., Any]) -> Callable[..., Any]:
    def step(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, optimizer, *args, **kwargs)
        for listener in _audience() if self.is_enabled() else ():
            listener.scaler_stepped(self, optimizer)
        return result

    return step


def _wrap_update(original: Callable[..., None]) -> Callable[..., None]:
    def update(self: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for listener in _audience() if self.is_enabled() else ():
            listener.scaler_updated()

    return update


_WRAPPERS = {
    (torch.autograd, "backward"): _wrap_backward,
    (GradScaler, "scale"): _wrap_scale,
    (GradScaler, "step"): _wrap_step,
    (GradScaler, "update"): _wrap_update,
}
