"""Converts a run's config from a dict, namespace or dataclass to nested dicts and lists."""

import argparse
import dataclasses
import enum
import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from tensorvitals.core.errors import UsageError

_MAX_DEPTH = 16


def as_config(config: Any) -> dict[Any, Any] | None:
    if config is None:
        return None
    if not isinstance(opened := _to_containers(config, _MAX_DEPTH), dict):
        raise UsageError(
            "config takes a dict, an argparse namespace or a dataclass, "
            f"but got a {type(config).__name__}."
        )
    return opened


def _to_containers(value: Any, depth: int, within: tuple[int, ...] = ()) -> Any:
    if id(value) in within or not depth:
        return "..."
    within = (*within, id(value))
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Not `asdict`, which would deep-copy any model or dataset in it.
        value = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _to_containers(item, depth - 1, within) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return [_to_containers(item, depth - 1, within) for item in value]
    if isinstance(value, enum.Enum):
        return value.name
    return os.fspath(value) if isinstance(value, os.PathLike) else value
