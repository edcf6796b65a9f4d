"""Keep the tensors that pass through a network. Needs no run; the calls are SpikingJelly's."""

from tensorvitals.monitor.backward import GradInputMonitor, GradOutputMonitor
from tensorvitals.monitor.base import BaseMonitor
from tensorvitals.monitor.forward import AttributeMonitor, InputMonitor, OutputMonitor
from tensorvitals.monitor.gpu import GPUMonitor

__all__ = [
    "AttributeMonitor",
    "BaseMonitor",
    "GPUMonitor",
    "GradInputMonitor",
    "GradOutputMonitor",
    "InputMonitor",
    "OutputMonitor",
]
