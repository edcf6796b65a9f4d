"""Writers forward a run's metrics, media and findings to other tools and services."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorvitals.writers.base import RunInfo, Writer

if TYPE_CHECKING:
    from tensorvitals.writers.comet import Comet
    from tensorvitals.writers.command import Command
    from tensorvitals.writers.mlflow import MLflow
    from tensorvitals.writers.stats_json import StatsJson
    from tensorvitals.writers.tensorboard import TensorBoard
    from tensorvitals.writers.terminal import Terminal
    from tensorvitals.writers.wandb import Wandb
    from tensorvitals.writers.webhook import Webhook

__all__ = [
    "Comet",
    "Command",
    "MLflow",
    "RunInfo",
    "StatsJson",
    "TensorBoard",
    "Terminal",
    "Wandb",
    "Webhook",
    "Writer",
]

# Each writer is imported on first use, since it has dependencies of its own.
_MODULES = {
    "Comet": "comet",
    "Command": "command",
    "MLflow": "mlflow",
    "StatsJson": "stats_json",
    "TensorBoard": "tensorboard",
    "Terminal": "terminal",
    "Wandb": "wandb",
    "Webhook": "webhook",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
