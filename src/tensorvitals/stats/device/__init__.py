"""Measures tensors where they are, and brings a step's results to the host in one copy."""

from tensorvitals.stats.device.reader import DeviceReader
from tensorvitals.stats.device.transfer import PendingTransfer

__all__ = ["DeviceReader", "PendingTransfer"]
