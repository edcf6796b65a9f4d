"""The methods through which other libraries log, and how to read the metrics of a call.

Each reader takes the method's arguments. Importing this loads neither torch nor NumPy.
"""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

Metrics = Mapping[str, Any]


class LoggingMethod(NamedTuple):
    """A method that logs metrics. `library` is its name in messages."""

    library: str
    module: str
    owner: str
    name: str
    read: Callable[..., Metrics]


def as_validation(metrics: Metrics, prefix: str) -> dict[str, Any]:
    """Prefix the names that do not mark a validation metric, since rules go by the name."""
    from tensorvitals.core.metric_roles import is_validation

    return {
        name if is_validation(name) else f"{prefix}/{name}": value
        for name, value in metrics.items()
    }


def trainer_metrics(logs: Metrics) -> dict[str, Any]:
    """Return the logs of transformers' `Trainer`, with an evaluation's results marked as such."""
    # An evaluation's names have a prefix of the user's choice, which its runtime shows.
    timed = (name.removesuffix("runtime") for name in logs if name.endswith("_runtime"))
    prefixes = tuple(prefix for prefix in timed if prefix != "train_")
    results = {name: value for name, value in logs.items() if name.startswith(prefixes)}
    others = {name: value for name, value in logs.items() if name not in results}
    return others | as_validation(results, "eval")


def _trainer_log(_: Any, args: Any, state: Any, control: Any, logs: Metrics, **__: Any) -> Metrics:
    return trainer_metrics(logs)


def _trainer_predict(
    _: Any, args: Any, state: Any, control: Any, metrics: Metrics | None, **__: Any
) -> Metrics:
    return as_validation(metrics or {}, "test")


def _lightning(connector: Any, metrics: Metrics, *_: Any, **__: Any) -> Metrics:
    trainer = connector.trainer
    if trainer.sanity_checking:
        return {}
    # "step" is how a module chooses its loggers' x axis.
    metrics = {name: value for name, value in metrics.items() if name != "step"}
    if trainer.evaluating:
        return as_validation(metrics, "test" if trainer.testing else "val")
    return metrics


def _fabric(_: Any, metrics: Metrics, *__: Any, **___: Any) -> Metrics:
    return metrics


def _stable_baselines(logger: Any, *_: Any, **__: Any) -> Metrics:
    return dict(logger.name_to_value)


def _wandb(_: Any, data: Metrics, *__: Any, **___: Any) -> Metrics:
    return data


def _scalar(writer: Any, tag: str, scalar_value: Any, *_: Any, **__: Any) -> Metrics:
    metrics = {tag: scalar_value}
    folder = getattr(writer, "log_dir", None) or getattr(writer, "logdir", None)
    if folder and (split := _validation_split(str(folder))):
        return as_validation(metrics, split)
    return metrics


def _scalars(_: Any, main_tag: str, tag_scalar_dict: Metrics, *__: Any, **___: Any) -> Metrics:
    return {main_tag: tag_scalar_dict}


@functools.lru_cache(maxsize=256)
def _validation_split(folder: str) -> str | None:
    """Return "val" for `logs/val` beside `logs/train`. Two such writers use the same tags."""
    pattern = r"(?<![a-z])(val|valid|validation|eval|evaluation|test)$"
    if not (match := re.search(pattern, Path(folder).name)):
        return None
    stem = Path(folder).name[: match.start()]
    partners = (Path(folder).with_name(stem + word) for word in ("train", "training"))
    return match[0] if any(partner.is_dir() for partner in partners) else None


_CALLBACKS = "transformers.trainer_callback", "CallbackHandler"
_CONNECTOR = "trainer.connectors.logger_connector.logger_connector"
_SB3_LOGGER = "stable_baselines3.common.logger", "Logger"

LOGGING_METHODS = (
    LoggingMethod("transformers", *_CALLBACKS, "on_log", _trainer_log),
    LoggingMethod("transformers", *_CALLBACKS, "on_predict", _trainer_predict),
    LoggingMethod("Stable-Baselines3", *_SB3_LOGGER, "dump", _stable_baselines),
    LoggingMethod("wandb", "wandb.sdk.wandb_run", "Run", "log", _wandb),
    LoggingMethod("wandb", "wandb.sdk.lib.noop_run", "NoopRun", "log", _wandb),  # when disabled
    *(
        LoggingMethod("Lightning", module, "_LoggerConnector", "log_metrics", _lightning)
        for module in (f"lightning.pytorch.{_CONNECTOR}", f"pytorch_lightning.{_CONNECTOR}")
    ),
    *(
        LoggingMethod("Lightning", module, "Fabric", "log_dict", _fabric)
        for module in ("lightning.fabric.fabric", "lightning_fabric.fabric")
    ),
    *(
        LoggingMethod(library, f"{library}.writer", "SummaryWriter", name, read)
        for library in ("torch.utils.tensorboard", "tensorboardX")
        for name, read in (("add_scalar", _scalar), ("add_scalars", _scalars))
    ),
)
