"""Detects a file's format from its contents, and calls that format's reader."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tensorvitals.analysis.importers import csv_logs, json_logs, mlflow_stores, wandb_runs
from tensorvitals.analysis.importers.console import reader as console_output
from tensorvitals.analysis.importers.log import Log
from tensorvitals.analysis.importers.tabular import has_training_column, is_axis
from tensorvitals.analysis.importers.text import FORMATS, read_text
from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils import tfrecords

CONSOLE_SUFFIXES = (".log", ".out", ".txt")

_JSON = re.compile(r'(\s*(#|//).*\n)*\s*(\{|\[\s*[\[\]{"\d/])')
_KEY = re.compile(r'"([^"\n]+)"\s*:')
_TRAINING_WORD = re.compile(r"loss|epoch|step|iter|reward", re.IGNORECASE)
_MOST = 0.6
_PEEK_BYTES = 2**15
_CONSOLE_PEEK_BYTES = 2**18  # a config, or the script itself, may come first


def is_event_file(path: Path) -> bool:
    # TensorFlow's profiler leaves an empty event file beside the real one.
    return "tfevents" in path.name and not path.name.endswith((".profile-empty", ".csv", ".json"))


def looks_like_log(path: Path) -> bool:
    """Return whether a text file has steps, epochs or a loss, unlike a data set."""
    try:
        status = path.stat()
    except OSError:
        return False
    return _looks_like_log(path, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=4096)  # the dashboard searches its folder again and again
def _looks_like_log(path: Path, size: int, changed: int) -> bool:
    try:
        if _is_training_table(path, read_text(path, _PEEK_BYTES)):
            return True
        if path.suffix.lower() not in CONSOLE_SUFFIXES:
            return False
        text = read_text(path, _CONSOLE_PEEK_BYTES)
    except (OSError, ReadError):
        return False
    return bool(_TRAINING_WORD.search(text)) and console_output.read(text) is not None


def _is_training_table(path: Path, text: str) -> bool:
    if _JSON.match(text):
        is_rows = text.lstrip().startswith("[") or json_logs.is_lines(text)
        is_rows |= path.suffix.lower() in json_logs.LINES_SUFFIXES
        return is_rows and has_training_column(_KEY.findall(text))
    header = csv_logs.find_header(text)
    return header is not None and has_training_column(header.names)


def read(
    root: Path,
    files: Sequence[Path],
    on_damage: Callable[[Path, str], None],
    stored_run: mlflow_stores.StoredRun | None = None,
) -> tuple[str, Log]:
    """Return the format's name, and the log. `stored_run` is the run to read in a database."""
    path = files[0]
    if is_event_file(path) or _begins_with_record(path):
        from tensorvitals.analysis.importers import tensorboard

        return "TensorBoard", tensorboard.read(root, files, on_damage)
    if stored_run is not None:
        return "MLflow", mlflow_stores.read_database(path, stored_run)
    if path.name == mlflow_stores.META and mlflow_stores.is_run_folder(path.parent):
        return "MLflow", mlflow_stores.read_folder(files, on_damage)
    try:
        if path.suffix == wandb_runs.SUFFIX:
            return "W&B", wandb_runs.read(path, functools.partial(on_damage, path))
        if not (text := read_text(path)).strip():
            raise ReadError(f"{path} is empty. If it is being written, try again later.")
        name, log = _read_text(path, text, functools.partial(on_damage, path))
    except read_limits.LimitError as error:
        raise ReadError(f"Cannot read {path}: {error}. Give {FORMATS}.") from None
    if not log.names and log.remarks:
        raise ReadError(f"{path} has no column of numbers to take for a metric. Give {FORMATS}.")
    return name, log


def _read_text(path: Path, text: str, on_damage: Callable[[str], None]) -> tuple[str, Log]:
    """Read a table if the text plainly is one, and else console output if it has any series."""
    start = _JSON.match(text)
    suffix = path.suffix.lower()
    lines = text[:_CONSOLE_PEEK_BYTES].strip().split("\n")
    objects = [line for line in map(str.strip, lines) if line[:2] == '{"' and line[-1] == "}"]
    if len(objects) > _MOST * sum(map(bool, lines)):
        is_table = True
        if not start:  # a title or a message comes first
            return "JSON Lines", json_logs.read_lines(path, text, on_damage).to_log()
    elif start:
        is_table = suffix in (".json", *json_logs.LINES_SUFFIXES)
    else:
        # A script may print a table of its own, or begin with a line that resembles a header.
        header = None if suffix in CONSOLE_SUFFIXES else csv_logs.find_header(text)
        is_table = header is not None and any(map(is_axis, header.names))
    if not is_table and (log := console_output.read(text)) is not None:
        return "console output", log
    if not start:
        return "CSV", csv_logs.read(path, text, on_damage)
    if json_logs.is_lines(text[start.start(3) :]):
        return "JSON Lines", json_logs.read_lines(path, text, on_damage).to_log()
    return json_logs.read_document(path, text, on_damage)


def _begins_with_record(path: Path) -> bool:
    with path.open("rb") as file:
        return tfrecords.begins_with_record(file.read(tfrecords.HEADER))
