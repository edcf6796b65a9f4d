"""Looks at what no statistic shows, and tells the rules of it as facts."""

from typing import Any

from torch import Tensor

from tensorvitals.capture.inventory import Layer
from tensorvitals.capture.optimizers import OptimizerTap
from tensorvitals.capture.plan import Plan
from tensorvitals.capture.recorder import Recorder


class Inspector:
    """The watcher calls this in recorded steps only, and catches what it raises."""

    def __init__(self, plan: Plan, optimizers: list[OptimizerTap], recorder: Recorder) -> None:
        self._plan, self._optimizers, self._recorder = plan, optimizers, recorder

    def step_begins(self) -> None:
        """The step's first training forward is about to run."""

    def saw_output(self, layer: Layer, tensor: Tensor) -> None:
        """Each layer's first output, only in the steps that take histograms."""

    def backward_begins(self, roots: Any, is_first: bool) -> None:
        """`roots` is what backward was given. `is_first` is whether it is the step's first."""

    def update_begins(self, optimizer: OptimizerTap) -> None:
        """The optimizer is about to step. With a closure, its gradients are not yet made."""
