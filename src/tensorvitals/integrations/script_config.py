"""Describes a script's arguments and its optimizers' settings, as the config of its run."""

import argparse
import sys
from typing import Any

from torch.optim import Optimizer

from tensorvitals.core.secrets.redact import redact_command
from tensorvitals.core.secrets.shapes import MASK
from tensorvitals.core.utils import caller_locals
from tensorvitals.pipeline.user_log.config import as_config
from tensorvitals.store.write.job_identity import command_settings

_PLAIN = (str, int, float, type(None))


def describe_script(optimizers: list[Optimizer]) -> dict[str, Any]:
    """Return the arguments by name, and the optimizers' settings under "optimizer_settings"."""
    config = _parsed_by_script() or command_settings(redact_command(sys.argv))
    if settings := [_settings(optimizer) for optimizer in optimizers]:
        numbered = {str(index): one for index, one in enumerate(settings)}
        config["optimizer_settings"] = numbered if len(settings) > 1 else settings[0]
    return config


def _parsed_by_script() -> dict[str, Any]:
    """Return what argparse gave the script, which has the defaults too."""
    parsed: dict[str, Any] = {}
    for namespace in caller_locals.in_main(argparse.Namespace):
        parsed |= as_config(namespace) or {}
    # An option may say that its value is a secret where its `dest` does not.
    pairs = zip(sys.argv, redact_command(sys.argv), strict=True)
    secret = [given for given, masked in pairs if given != masked]
    hidden = {*secret, *(given.partition("=")[2] for given in secret)} - {""}
    return {
        name: MASK if hidden & set(map(str, _items(value))) else value
        for name, value in parsed.items()
        if all(isinstance(item, _PLAIN) for item in _items(value))
    }


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    """Return each setting, as a list where the groups differ. The rate is the unscheduled one."""
    groups = [
        group | {"lr": group["initial_lr"]} if "initial_lr" in group else group
        for group in optimizer.param_groups
    ]
    settings: dict[str, Any] = {"type": type(optimizer).__name__}
    for name in optimizer.defaults:
        values = [group.get(name) for group in groups]
        # A tensor is left out, since reading it would wait for its device.
        if values and all(isinstance(item, _PLAIN) for one in values for item in _items(one)):
            settings[name] = values[0] if values.count(values[0]) == len(values) else values
    return settings


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
