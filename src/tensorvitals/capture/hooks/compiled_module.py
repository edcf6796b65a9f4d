"""Watches a compiled module from outside, so that it compiles as it would unwatched.

The module hooks are suspended during the call. The compiler then has no hook to trace or
guard on, and what is recorded does not depend on where the graph breaks.
"""

import threading
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorvitals import torch_internals
from tensorvitals.capture.coverage import is_callable
from tensorvitals.capture.hooks.call_stack import ModuleCallStack, is_running
from tensorvitals.capture.hooks.module import ModuleHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.core.utils.weak import WeakKeyDict
from tensorvitals.torch_internals import dynamo


class _CompiledCall(NamedTuple):
    """A running call, with the hook of the compiled module itself and all suspended hooks."""

    caller: FrameType
    own: ModuleHook | None
    suspended: list[ModuleHook]


class CompiledCalls(StepListener):
    """Suspends the hooks around each compiled call, and runs the outermost one by hand."""

    def __init__(
        self, module_hooks: list[ModuleHook], calls: ModuleCallStack, keeps_inner_hooks: bool
    ) -> None:
        self.hidden: set[str] = set()  # the layers whose hooks were suspended
        self._undo = None
        if keeps_inner_hooks:
            torch.compiler.reset()  # code that is compiled already ignores new hooks
            self._undo = dynamo.keep_graphs_whole()
        self._module_hooks = module_hooks
        self._hook_of = {id(hook.layer.module): hook for hook in module_hooks}
        self._calls = calls
        self._keeps_inner_hooks = keeps_inner_hooks
        self._known = WeakKeyDict[nn.Module, tuple[ModuleHook | None, list[ModuleHook]]]()
        self._running: dict[int, list[_CompiledCall]] = {}  # by thread

    def close(self) -> None:
        if self._undo is not None:
            self._undo()

    def on_model_change(self) -> None:
        self._hook_of = {id(hook.layer.module): hook for hook in self._module_hooks}
        self._known.clear()

    def has_compiled_layers(self, name: str) -> bool:
        """Return whether the module has layers, and none of them is seen when it runs."""
        prefix = f"{name}." if name else ""
        inner = [
            hook
            for hook in self._hook_of.values()
            if hook.layer.name.startswith(prefix) and hook.layer.name != name
            if is_callable(hook.layer.module) and not hook.layer.computes_a_weight
        ]
        # MultiheadAttention only borrows the weights of its out_proj.
        called = [hook for hook in inner if not hook.layer.name.endswith(".out_proj")]
        return bool(called) and all(t.layer.name in self.hidden or not t.ran for t in called)

    def begins(self, caller: FrameType, module: nn.Module, inputs: Any) -> None:
        running = self._running_calls(caller)
        own, affected = self._hooks_of(module)
        # Inside another compiled call, the hooks are already suspended.
        suspended = [hook for hook in affected if not hook.handle.are_suspended()]
        own = own if own in suspended else None
        running.append(_CompiledCall(caller, own, suspended))
        for hook in suspended:
            hook.handle.suspend()
        if own is not None:
            own.before(own.layer.module, *inputs)
            if len(self._calls.stack) == 1:
                self._calls.caller = caller

    def ends(self, caller: FrameType, inputs: Any, output: Any) -> None:
        running = self._running_calls(caller)
        if not running or running[-1].caller is not caller:
            return  # `watch` was called during this call
        own = running[-1].own
        _resume_innermost(running)
        if own is not None:
            self._calls.unwind_to(own.layer)
            args, kwargs = inputs
            own.after(own.layer.module, args, kwargs, output)

    def _running_calls(self, frame: FrameType) -> list[_CompiledCall]:
        """Return this thread's compiled calls, after dropping those cut short by an interrupt."""
        running = self._running.setdefault(threading.get_ident(), [])
        while running and not is_running(running[-1].caller, frame):
            _resume_innermost(running)
        return running

    def _hooks_of(self, module: nn.Module) -> tuple[ModuleHook | None, list[ModuleHook]]:
        """Return the compiled module's own hook, if it has one, and the hooks to suspend."""
        if (known := self._known.get(module)) is None:
            inner = module
            while (wrapped := torch_internals.wrapped_module(inner)) is not None:
                inner = wrapped
            own = self._hook_of.get(id(inner))
            parts = [inner] if self._keeps_inner_hooks else inner.modules()
            module_hooks = [self._hook_of[id(part)] for part in parts if id(part) in self._hook_of]
            self.hidden.update(
                hook.layer.name
                for hook in module_hooks
                if hook is not own and is_callable(hook.layer.module)
            )
            known = own, module_hooks
            self._known[module] = known
        return known


def _resume_innermost(running: list[_CompiledCall]) -> None:
    for hook in running[-1].suspended:
        hook.handle.resume()
    running.pop()
