"""The `trainer_state.json` that transformers' Trainer saves with each checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorvitals.analysis.importers import json_logs
from tensorvitals.analysis.importers.log import Log

_SETTINGS = (
    "max_steps",
    "num_train_epochs",
    "train_batch_size",
    "logging_steps",
    "eval_steps",
    "save_steps",
    "trial_name",
    "trial_params",
)


def matches(contents: Any) -> bool:
    return isinstance(contents, dict) and isinstance(contents.get("log_history"), list)


def read(path: Path, state: dict[str, Any], on_damage: Callable[[str], None]) -> Log:
    log = json_logs.table_of(path, state["log_history"], on_damage).to_log(has_fixed_schema=True)
    log.config = {name: state[name] for name in _SETTINGS if state.get(name) is not None}
    if "loss" in log.names:
        log.remarks["loss"] = "the Trainer hides NaN in it, unless logging_nan_inf_filter=False"
    return log
