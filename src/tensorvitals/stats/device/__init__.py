"""Measures tensors on their device, and copies a step's results to the host at once."""

from tensorvitals.stats.device.reader import DeviceReader
from tensorvitals.stats.device.transfer import PendingTransfer

__all__ = ["DeviceReader", "PendingTransfer"]
