"""Event files for TensorBoard."""

from tensorvitals.writers.tensorboard.writer import TensorBoard

__all__ = ["TensorBoard"]
