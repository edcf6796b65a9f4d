"""Takes the hooks off the inner modules while a call runs that reads no layers."""

import threading
from typing import Any

from tensorvitals import torch_internals
from tensorvitals.capture.hooks.hidden import HookGroup
from tensorvitals.capture.hooks.module import ModuleHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.step import Step
from tensorvitals.core.module_names import is_within
from tensorvitals.torch_internals import dynamo


class UnreadCalls(StepListener):
    """Suspends the hooks below the called module, so that torch takes its fast call path.

    Between calls every hook is in place, because the script may call any module next.
    """

    def __init__(self, module_hooks: list[ModuleHook]) -> None:
        self._module_hooks = module_hooks
        self._traces_at_start = dynamo.hook_traces()
        self._below: dict[str, HookGroup] = {}  # by the called layer's name
        self._suspended: HookGroup | None = None
        self._threads: set[int] = set()  # that have called the model
        self._recomputes = False  # activation checkpointing calls modules in backward

    def on_call_begin(self, inputs: Any) -> None:
        self._threads.add(threading.get_ident())
        self._resume()  # Ctrl-C in a forward runs no hook

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if not step.recorded:
            self._suspend(step, layer.name)

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        # A pending call may turn out to begin the next step.
        if not (step.recorded or step.reads_validation or step.next_is_recorded):
            self._suspend(step, layer.name)

    def on_call_end(self, output: Any) -> None:
        if torch_internals.backward_id() == -1:
            self._resume()
        else:
            self._recomputes = True

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if self._recomputes and not (step.recorded or self._suspended):
            self._suspend(step, "")

    def on_backward_end(self, step: Step) -> None:
        self._resume()

    def on_backward_error(self, roots: Any) -> None:
        self._resume()

    def on_step_end(self, step: Step) -> None:
        self._resume()

    def on_model_change(self) -> None:
        self._below.clear()

    def _suspend(self, step: Step, name: str) -> None:
        # Another thread may be inside a module. Code compiled with a hook recompiles without it.
        is_safe = len(self._threads) <= 1 and dynamo.hook_traces() == self._traces_at_start
        if step.is_profiled or not is_safe:
            return
        if name not in self._below:
            others = (hook for hook in self._module_hooks if hook.layer.name != name)
            below = [hook.handle for hook in others if is_within(hook.layer.name, name)]
            self._below[name] = HookGroup(below)
        self._resume()
        group = self._below[name]
        self._suspended = group
        group.suspend()

    def _resume(self) -> None:
        if (group := self._suspended) is not None:
            group.resume()
            self._suspended = None
