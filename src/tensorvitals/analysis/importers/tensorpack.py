"""Tensorpack's `stats.json`: a list of objects, each with its `epoch_num` and `global_step`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorvitals.analysis.importers import json_logs
from tensorvitals.analysis.importers.log import Log


def matches(contents: Any) -> bool:
    first = contents[0] if isinstance(contents, list) and contents else None
    return isinstance(first, dict) and "epoch_num" in first


def read(path: Path, entries: list[Any], on_damage: Callable[[str], None]) -> Log:
    return json_logs.table_of(path, entries, on_damage).to_log(has_fixed_schema=True)
