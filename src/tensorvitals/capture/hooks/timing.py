"""Marks the time at which DDP begins to broadcast buffers."""

from typing import Any

from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from tensorvitals import torch_internals
from tensorvitals.capture import parallel
from tensorvitals.capture.backends import is_capturing
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.hooks.hidden import HiddenHook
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
        self._ddp_hooks: list[HiddenHook] = []
        self._drivers = config.model_index.drivers

    def remove(self) -> None:
        for hook in self._ddp_hooks:
            hook.remove()
        self._ddp_hooks.clear()

    def after_backward(self, step: Step) -> None:
        """Hook DDP once it is known. If `watch` was given the inner model, a forward finds it."""
        model_index = self._config.model_index
        if model_index.drivers is not self._drivers:
            self.remove()
            table = torch_internals.FORWARD_PRE_HOOKS
            for ddp in parallel.ddps(model_index):
                hook = HiddenHook(ddp, table, self._before_ddp_forward)
                self._ddp_hooks.append(hook)  # first, so that an interrupt leaves no unlisted hook
                hook.install()
            self._drivers = model_index.drivers

    @never_compiled
    def _before_ddp_forward(self, ddp: DistributedDataParallel, args: Any) -> None:
        if not (is_compiling() or is_replaying() or is_capturing()):
            self._steps.recorder.run_guarded(self._steps.ddp_forward_begins, ddp)
