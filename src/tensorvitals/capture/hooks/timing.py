"""Hooks that only mark time: a save of the model, and DDP's broadcast of buffers."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from tensorvitals import torch_internals
from tensorvitals.capture import parallel
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.hooks.hidden import HiddenHook
from tensorvitals.capture.hooks.torch_patches import is_capturing
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.step import Step
from tensorvitals.capture.step_machine import StepMachine
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.torch_internals.dynamo import never_compiled


class TimingHooks(StepListener):
    """Reports to the step machine what would otherwise count as waiting for data."""

    def __init__(self, config: WatchConfig, steps: StepMachine) -> None:
        self._config = config
        self._steps = steps
        self._state_dict_hooks: list[HiddenHook] = []
        self._ddp_hooks: list[HiddenHook] = []
        self._drivers = config.model_index.drivers

    def attach(self) -> None:
        """Hook every module, since a script may save only a part of the model."""
        _remove_all(self._state_dict_hooks)
        table = torch_internals.STATE_DICT_PRE_HOOKS
        for layer in self._config.hooked_layers():
            before = functools.partial(self._before_state_dict, "." not in layer.name)
            _add(self._state_dict_hooks, HiddenHook(layer.module, table, before))

    def remove(self) -> None:
        _remove_all(self._state_dict_hooks)
        _remove_all(self._ddp_hooks)

    def on_model_change(self) -> None:
        self.attach()

    def after_backward(self, step: Step) -> None:
        """Hook DDP once it is known. If `watch` was given the inner model, a forward finds it."""
        model_index = self._config.model_index
        if model_index.drivers is not self._drivers:
            _remove_all(self._ddp_hooks)
            table = torch_internals.FORWARD_PRE_HOOKS
            for ddp in parallel.ddps(model_index):
                _add(self._ddp_hooks, HiddenHook(ddp, table, self._before_ddp_forward))
            self._drivers = model_index.drivers

    @never_compiled
    def _before_state_dict(
        self, is_near_root: bool, module: nn.Module, prefix: str, keep_vars: bool
    ) -> None:
        # Deeper down, a prefix means that a parent has reported this call.
        if not is_compiling() and (is_near_root or not prefix):
            self._report(self._steps.state_dict_called)

    @never_compiled
    def _before_ddp_forward(self, ddp: DistributedDataParallel, args: Any) -> None:
        if not is_compiling():
            self._report(self._steps.ddp_forward_begins, ddp)

    def _report(self, method: Callable[..., None], *args: Any) -> None:
        if not (is_replaying() or is_capturing()):
            self._steps.recorder.run_guarded(method, *args)


def _add(hooks: list[HiddenHook], hook: HiddenHook) -> None:
    hooks.append(hook)  # first, so that an interrupt leaves no hook that is not listed
    hook.install()


def _remove_all(hooks: list[HiddenHook]) -> None:
    for hook in hooks:
        hook.remove()
    hooks.clear()
