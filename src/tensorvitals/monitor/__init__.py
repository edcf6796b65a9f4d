"""Monitors keep a network's tensors in memory. They need no run, and have SpikingJelly's API."""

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
