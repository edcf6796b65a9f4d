"""Wraps the torch functions for which there is no hook, while any model is watched.

`_targets` lists them, each with the reason that it needs a process-wide wrapper.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from operator import attrgetter
from time import perf_counter
from typing import Any, Protocol

import torch
from torch import nn
from torch.amp import GradScaler
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from tensorvitals.capture.backends import is_capturing
from tensorvitals.capture.hooks.hidden import has_users_hooks
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.state import load_log
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.core.utils.weak import WeakSet
from tensorvitals.torch_internals import (
    COMPILED_CALL,
    backward_id,
    distributed,
    dynamo,
    loaders,
    optimizers,
)
from tensorvitals.torch_internals.dynamo import never_compiled, not_compiled_itself


class PatchTarget(Protocol):
    """A `Watcher`. The wrappers call its methods by their dotted names."""

    recorder: Recorder


# Weak, so that a run that nobody closes does not keep its model in memory.
_watchers: list[weakref.ref[PatchTarget]] = []
_compiled_in_place = WeakSet[nn.Module]()
_installed: dict[tuple[Any, str], tuple[Any, Any]] = {}


def listen(watcher: PatchTarget, model: nn.Module) -> None:
    _watchers.append(weakref.ref(watcher))
    install()
    for module in model.modules():
        _wrap_if_compiled_in_place(module)
    dynamo.skip_optimizer_wrapper(True)


def install() -> None:
    """Install the missing wrappers. Call this again if torch.compile may have been loaded since."""
    for owner, name, wrap in _targets():
        if (owner, name) not in _installed:
            original = getattr(owner, name)
            wrapper = functools.wraps(original)(not_compiled_itself(wrap(original)))
            _installed[owner, name] = original, wrapper
            setattr(owner, name, wrapper)


def stop_listening(watcher: PatchTarget) -> None:
    _watchers[:] = [ref for ref in _watchers if ref() not in (None, watcher)]
    if _watchers:
        return
    dynamo.skip_optimizer_wrapper(False)
    for module in _compiled_in_place:
        attributes = vars(module)
        if _is_wrapped(attributes.get(COMPILED_CALL)):
            attributes[COMPILED_CALL] = attributes[COMPILED_CALL].args[1]
    _compiled_in_place.clear()
    for (owner, name), (original, wrapper) in list(_installed.items()):
        # If other code has wrapped the wrapper, it has to stay. With no watcher it does nothing.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)
        if getattr(owner, name) is original:
            del _installed[owner, name]


@never_compiled
def _notify(method: str, *args: Any) -> None:
    if not (is_compiling() or is_replaying() or is_capturing()):
        for ref in _watchers.copy():
            if (watcher := ref()) is not None:
                watcher.recorder.run_guarded(attrgetter(method)(watcher), *args)


def _wrap_backward(original: Callable[..., None]) -> Callable[..., None]:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if is_compiling() or backward_id() != -1:  # reentrant checkpointing nests a backward
            return original(tensors, *args, **kwargs)
        _notify("steps.backward_begins", tensors)
        try:
            original(tensors, *args, **kwargs)
        except BaseException:
            _notify("listeners.on_backward_error", tensors)
            raise
        return _notify("steps.backward_ends")

    return backward


def _wrap_state_dict(original: Callable[..., Any]) -> Callable[..., Any]:
    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and not kwargs.get("prefix"):  # a child is given its name
            _notify("steps.state_dict_called")
        return original(self, *args, **kwargs)

    return state_dict


def _wrap_getstate(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def getstate(self: nn.Module) -> Any:
        _notify("listeners.before_state_access")
        return original(self)

    return getstate


def _wrap_load(original: Callable[..., Any]) -> Callable[..., Any]:
    load = load_log.logged(original)

    def load_state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        _notify("listeners.before_state_access")
        _notify("resumes.load_begins")
        result = load(self, *args, **kwargs)
        _notify("loads.module_loaded")
        _notify("loop_signs.module_loaded", self, args[0] if args else kwargs.get("state_dict"))
        return result

    return load_state_dict


def _wrap_optimizer_load(original: Callable[..., None]) -> Callable[..., None]:
    def load_state_dict(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        _notify("listeners.before_state_access")
        _notify("resumes.load_begins")
        original(self, *args, **kwargs)
        _notify("loads.optimizer_loaded", self)

    return load_state_dict


def _wrap_new_pass(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def new_pass(self: Any) -> Any:
        started = perf_counter()
        iterator = original(self)
        _notify("passes.began", perf_counter() - started)
        return iterator

    return new_pass


def _wrap_next_batch(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def next_batch(self: Any) -> Any:
        started = perf_counter()
        try:
            batch = original(self)
        except StopIteration:
            _notify("passes.exhausted", self, perf_counter() - started)
            raise
        _notify("passes.fetched", self, perf_counter() - started)
        return batch

    return next_batch


def _wrap_gradient_division(original: Callable[..., None]) -> Callable[..., None]:
    def scale_grads(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _notify("gradients_divided")

    return scale_grads


def _wrap_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self.is_enabled():
            _notify("loss.scaled", self, outputs)
        return scaled

    return scale


def _wrap_step(original: Callable[..., Any]) -> Callable[..., Any]:
    def step(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, optimizer, *args, **kwargs)
        if self.is_enabled():
            _notify("steps.scaler_stepped", optimizer)
        return result

    return step


def _wrap_update(original: Callable[..., None]) -> Callable[..., None]:
    def update(self: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.is_enabled():
            _notify("loss.unscaled")

    return update


def _wrap_add_param_group(original: Callable[..., None]) -> Callable[..., None]:
    def add_param_group(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _notify("param_group_added", self)

    return add_param_group


def _wrap_grouping(original: Callable[..., Any]) -> Callable[..., Any]:
    def group(tensor_lists: Any, *args: Any, **kwargs: Any) -> Any:
        groups = original(tensor_lists, *args, **kwargs)
        for ref in _watchers.copy():
            if (watcher := ref()) is not None and watcher.recorder.is_deferred:
                _notify("steps.update_wait.update_launches", tensor_lists[0])
                break
        return groups

    return group


def _wrap_graphing(original: Callable[..., Any]) -> Callable[..., Any]:
    def make_graphed_callables(*args: Any, **kwargs: Any) -> Any:
        try:
            _notify("graphs.graphing_begins")
            return original(*args, **kwargs)
        finally:
            _notify("graphs.graphing_ends")

    return make_graphed_callables


def _wrap_graph_replay(original: Callable[..., None]) -> Callable[..., None]:
    def replay(self: torch.cuda.CUDAGraph) -> None:
        if is_replaying():
            raise RuntimeError("a CUDA graph would overwrite the memory of the training")
        _notify("graphs.replay_begins", self)
        original(self)
        _notify("graphs.replay_ends", self)

    return replay


@not_compiled_itself
def call_compiled(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling():
        return call(*args, **kwargs)
    output = None
    try:
        _notify("compiled_call_begins", sys._getframe(), module, (args, kwargs))
        output = call(*args, **kwargs)
    finally:
        _notify("compiled.ends", sys._getframe(), (args, kwargs), output)
    return output


def _wrap_compiled_module(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call_compiled(self, functools.partial(original, self), *args, **kwargs)

    return call


def _wrap_compile(original: Callable[..., None]) -> Callable[..., None]:
    def compile(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _wrap_if_compiled_in_place(self)

    return compile


def _wrap_if_compiled_in_place(module: nn.Module) -> None:
    call = vars(module).get(COMPILED_CALL)
    if _watchers and call is not None and not _is_wrapped(call):
        vars(module)[COMPILED_CALL] = functools.partial(call_compiled, module, call)
        _compiled_in_place.add(module)


def _wrap_hook_check(original: Callable[..., bool]) -> Callable[..., bool]:
    def has_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> bool:
        if not args and kwargs == {"check_forward_hooks": True}:
            return has_users_hooks(module)
        return original(module, *args, **kwargs)

    return has_hooks


def _is_wrapped(call: Any) -> bool:
    return isinstance(call, functools.partial) and call.func is call_compiled


def _targets() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    # No hook sees the loss before backward, or the end of backward before gradients are clipped.
    yield torch.autograd, "backward", _wrap_backward
    # Module hooks must be suspended from outside a module that is compiled in place.
    yield nn.Module, "compile", _wrap_compile
    # No hook sees the save of an unwatched model, such as an averaged copy, which is no data wait.
    yield nn.Module, "state_dict", _wrap_state_dict
    # No hook sees a module being pickled or copied whole.
    yield nn.Module, "__getstate__", _wrap_getstate
    # A load hook is not told which module was asked to load, and would be pickled with the model.
    yield nn.Module, "load_state_dict", _wrap_load
    yield Optimizer, "load_state_dict", _wrap_optimizer_load
    # A loader has no hooks, and `watch` is not given it.
    yield DataLoader, "__iter__", _wrap_new_pass
    yield loaders.Iterator, "__next__", _wrap_next_batch
    # An optimizer that is created later may replace the watched one.
    yield Optimizer, "add_param_group", _wrap_add_param_group
    # No hook runs between an optimizer's preparation and its first launch.
    if (grouping := optimizers.grouping()) is not None:
        yield *grouping, _wrap_grouping
    # GradScaler has no hooks, and after an overflow it does not call the optimizer.
    yield GradScaler, "scale", _wrap_scale
    yield GradScaler, "step", _wrap_step
    yield GradScaler, "update", _wrap_update
    if torch.backends.cuda.is_built():
        # No hook runs in a CUDA graph, and torch refuses to graph a module that has hooks.
        yield torch.cuda.CUDAGraph, "replay", _wrap_graph_replay
        yield torch.cuda, "make_graphed_callables", _wrap_graphing
        yield torch.cuda.graphs, "make_graphed_callables", _wrap_graphing
    # A pipeline's schedule divides the gradients by the number of micro-batches, after backward.
    if (stage := distributed.pipeline_stage_type()) is not None:
        yield stage, "scale_grads", _wrap_gradient_division
    # As for `Module.compile`. Dynamo must also not compile a layer differently for these hooks.
    if (compiled := dynamo.compiled_module_type()) is not None:
        yield compiled, "__call__", _wrap_compiled_module
    if (check := dynamo.hook_check()) is not None:
        yield *check, _wrap_hook_check
