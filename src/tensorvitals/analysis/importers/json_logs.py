"""Reads JSON Lines, and JSON files that hold a list of rows or a list for each metric."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorvitals.analysis.importers.log import Log
from tensorvitals.analysis.importers.tabular import TabularLog
from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils import strict_json

LINES_SUFFIXES = (".jsonl", ".ndjson")

_TRAINER_SETTINGS = (
    "max_steps",
    "num_train_epochs",
    "train_batch_size",
    "logging_steps",
    "eval_steps",
    "save_steps",
    "trial_name",
    "trial_params",
)
# Python prints nan and inf in lower case, which `json` rejects. The first branch skips strings.
_BARE = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|-?\b(?:nan|inf)\b')
_SPELLED = {"nan": "NaN", "-nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def is_lines(text: str) -> bool:
    """Return whether the text has several objects, each on a line of its own."""
    first, _, rest = text.strip().partition("\n")
    if not first.startswith("{") or not rest:
        return False
    for line in (first, rest.lstrip().partition("\n")[0]):  # the first may be damaged
        with suppress(ValueError):
            return isinstance(_parse(line), dict)
    return False


def read_lines(path: Path, text: str, on_damage: Callable[[str], None]) -> TabularLog:
    table = TabularLog(path, on_damage)
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith(("#", "//")):
            continue
        try:
            row = _parse(line.rstrip(", \t"))
        except read_limits.LimitError as error:
            on_damage(f"in line {number:,}, {error}")
            continue
        except ValueError:
            row = None
        if isinstance(row, dict):
            table.add(number, flatten(row))
        elif number < len(lines):  # a last line with no end may still be being written
            on_damage(f"line {number:,} is not a JSON object")
    return table


def read_document(path: Path, text: str, on_damage: Callable[[str], None]) -> tuple[str, Log]:
    """Return the format's name and the log, for a file that is one JSON document."""
    contents = _document(path, text)
    if isinstance(contents, dict) and isinstance(contents.get("log_history"), list):
        return "trainer_state.json", _trainer_state(path, contents, on_damage)
    first = contents[0] if isinstance(contents, list) and contents else None
    if isinstance(first, dict) and "epoch_num" in first:  # Tensorpack's format
        return "stats.json", _table_of(path, contents, on_damage).to_log(has_fixed_schema=True)
    name = "JSON Lines" if path.suffix.lower() in LINES_SUFFIXES else "JSON"
    return name, _table_of(path, _entries_of(path, contents), on_damage).to_log()


def _trainer_state(path: Path, state: dict[str, Any], on_damage: Callable[[str], None]) -> Log:
    """Read the state that transformers' Trainer saves with each checkpoint."""
    log = _table_of(path, state["log_history"], on_damage).to_log(has_fixed_schema=True)
    log.config = {name: state[name] for name in _TRAINER_SETTINGS if state.get(name) is not None}
    if "loss" in log.names:
        log.remarks["loss"] = "the Trainer hides NaN in it, unless logging_nan_inf_filter=False"
    return log


def _document(path: Path, text: str) -> Any:
    """Parse the text as one JSON document, or raise a `ReadError` that says how to fix it."""
    try:
        return _parse(text)
    except json.JSONDecodeError as error:
        if not text.rstrip().endswith(("]", "}")) or error.pos >= len(text.rstrip()):
            raise ReadError(
                f"{path} ends in the middle, at line {error.lineno:,}. If it is being written, try "
                "again; or else cut it after its last whole entry, and close the brackets."
            ) from None
        raise ReadError(
            f"{path}, line {error.lineno:,}, column {error.colno:,}: this is not JSON "
            f"({error.msg}). Correct it there: JSON has double quotes, no comments and no last "
            "comma, and JSON Lines has each object on one line."
        ) from None
    except ValueError as error:
        raise ReadError(f"Cannot read {path} as JSON: {error}. Give a log instead.") from None


def _table_of(path: Path, entries: Iterable[Any], on_damage: Callable[[str], None]) -> TabularLog:
    table = TabularLog(path, on_damage, unit="entry")
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, dict):
            table.add(number, flatten(entry))
        else:
            on_damage(f"entry {number:,} is not a JSON object")
    return table


def _entries_of(path: Path, contents: Any) -> list[Any]:
    """Return the rows of a list, of Keras' history, or of JSON Lines with only one line so far."""
    if isinstance(contents, list) and (not contents or any(isinstance(e, dict) for e in contents)):
        return contents
    if isinstance(contents, dict):
        lists = {name: items for name, items in contents.items() if isinstance(items, list)}
        if len(lists) == 1 and all(isinstance(e, dict) for e in next(iter(lists.values()))):
            return next(iter(lists.values()))
        if len(lists) == len(contents) and len(set(map(len, lists.values()))) == 1:
            return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        if not lists or path.suffix.lower() != ".json":
            return [contents]
    raise ReadError(
        f'{path} is JSON, but no log. Give a list of objects such as {{"step": 0, "loss": 2.3}}, '
        "one such object on each line, or lists of one length under the metrics' names."
    )


def _parse(text: str) -> Any:
    try:
        return strict_json.loads(text)
    except json.JSONDecodeError:
        return strict_json.loads(_BARE.sub(lambda match: _SPELLED.get(match[0], match[0]), text))


def flatten(row: dict[str, Any], separator: str = "/") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested dicts, under their joined keys."""
    pending = [("", row)]
    for prefix, cells in pending:
        for name, cell in cells.items():
            if isinstance(cell, dict):
                # Every nested key repeats the prefix.
                read_limits.NAME.check(len(prefix) + len(name))
                pending.append((f"{prefix}{name}{separator}", cell))
            else:
                yield prefix + name, cell
