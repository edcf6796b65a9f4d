"""Saves and loads an incident's folder of JSON and safetensors files. Saving is atomic."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tensorvitals.core.errors import ReadError, ReplayError
from tensorvitals.core.nonfinite_event import KIND, NonFiniteEvent
from tensorvitals.core.records import SeriesKey
from tensorvitals.core.secrets.redact import redact_config, redact_strings
from tensorvitals.core.utils import atomic_io
from tensorvitals.core.utils.permissions import permission_message
from tensorvitals.debugging.incidents.tensor_files import save_file
from tensorvitals.debugging.tracing.serialization import from_json, to_json
from tensorvitals.debugging.tracing.snapshot import ForwardCall, SavedOp, StepSnapshot
from tensorvitals.store.format import jsonl
from tensorvitals.store.format.incidents import (
    INDEX,
    check_tensor_file,
    read_index,
    tensor_file_path,
    write_index,
)
from tensorvitals.store.format.jsonl import CorruptFileError

FORMAT_VERSION = 1
_PLAIN_FIELDS = ("kind", "step", "rank", "message", "left_out")


class ShardPlacement(NamedTuple):
    """Where a saved tensor lies in the whole weight, and the dtype that the step used that in."""

    shape: list[int]
    offset: list[int]
    dtype: str


@dataclass
class Incident:
    """A saved faulty step: its finding, its inputs and state, the weights, and the faulty op."""

    kind: str
    step: int
    rank: int
    message: str
    where: str
    event: NonFiniteEvent | None  # None for a loss spike
    snapshot: StepSnapshot
    weights: dict[str, Tensor] = field(default_factory=dict)
    op: SavedOp | None = None
    left_out: str | None = None  # what was not saved, and why
    placements: dict[str, ShardPlacement] = field(default_factory=dict)  # of sharded weights
    attempt: int = 0  # of the run


def is_incident(path: Path) -> bool:
    try:
        return (path / INDEX).is_file()
    except PermissionError:
        raise ReadError(permission_message(path)) from None


def save(
    incident: Incident,
    folder: Path,
    rows: NDArray[np.void],
    series: list[SeriesKey],
    deadline: float = math.inf,
) -> Path:
    """Write into a new folder under `folder`, named after the step, and return it.

    Only the owner can read the new folder, since it holds training data.

    Raises:
        OutOfTimeError: The weights were not written by `deadline`.
    """
    step = dict[str, Tensor]()
    operands = dict[str, Tensor]()
    snapshot = incident.snapshot
    op = incident.op
    event = incident.event
    index = {
        "format_version": FORMAT_VERSION,
        "torch": torch.__version__,
        **{name: getattr(incident, name) for name in _PLAIN_FIELDS},
        "seen": _encode(event.to_data() if event else {"where": incident.where}, step),
        "forwards": [_encode_forward(forward, step) for forward in snapshot.forwards],
        "previous": [_encode_forward(forward, step) for forward in snapshot.previous],
        "batch_dim": snapshot.batch_dim,
        "gap": snapshot.gap,
        "op": op and _encode(vars(op), operands),
        "series": series,
        "placements": list(incident.placements.items()),
        "attempt": incident.attempt,
    }
    statistics = {name: torch.from_numpy(rows[name].copy()) for name in rows.dtype.names or ()}
    files = {"weights": incident.weights, "step": step, "operands": operands, "stats": statistics}

    folder.mkdir(exist_ok=True)
    stem = f"{incident.step}-rank{incident.rank}" if incident.rank else str(incident.step)
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    path = next(folder / name for name in names if not (folder / name).exists())
    with atomic_io.staged(path) as draft:
        draft.mkdir(mode=0o700)
        for name, tensors in files.items():
            save_file(
                tensors, tensor_file_path(draft, name), deadline if name == "weights" else math.inf
            )
        write_index(draft, redact_strings(index))
    return path


def load(path: Path) -> Incident:
    """Read an incident's folder. Raises `ReadError` if it is missing, damaged or too new."""
    file = path / INDEX
    if not is_incident(path):
        raise ReadError(f"{path} is not an incident. Give a folder such as RUN/incidents/412.")
    try:
        jsonl.refuse_newer_format(file, file.read_bytes(), FORMAT_VERSION)
        index = read_index(path)
        parts = ("weights", "step", "operands")
        weights, step, operands = (_tensors(path, part, index) for part in parts)
        op = SavedOp(**from_json(index["op"], operands)) if index["op"] else None
        fields = {name: index[name] for name in _PLAIN_FIELDS}
        seen = from_json(index["seen"], step)
        event = NonFiniteEvent.from_data(seen) if index["kind"] == KIND else None
        return Incident(
            **fields,
            where=seen["where"],
            event=event,
            snapshot=_decode_snapshot(index, step),
            weights=weights,
            op=op,
            placements={name: ShardPlacement(*data) for name, data in index.get("placements", ())},
            attempt=index.get("attempt", 0),
        )
    except CorruptFileError as error:
        raise ReadError(f"{file} is damaged: {error}. Restore it from a copy.") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ReadError(f"{file} is damaged ({error!r}). Restore it from a copy.") from None


def _decode_snapshot(index: dict[str, Any], tensors: Mapping[str, Tensor]) -> StepSnapshot:
    try:
        now, before = (
            [ForwardCall(**from_json(data, tensors)) for data in index[part]]
            for part in ("forwards", "previous")
        )
    except ReplayError as error:
        return StepSnapshot([], [], index["batch_dim"], str(error))
    return StepSnapshot(now, before, index["batch_dim"], index["gap"])


def _tensors(path: Path, part: str, index: dict[str, Any]) -> dict[str, Tensor]:
    file = tensor_file_path(path, part)
    try:
        check_tensor_file(path, part, index)
        return load_file(file)
    except (OSError, CorruptFileError, SafetensorError) as error:
        raise ReadError(f"{file} cannot be read ({error}). Restore it from a copy.") from None


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    def store(tensor: Tensor) -> str:
        key = str(len(tensors))
        tensors[key] = tensor
        return key

    return to_json(value, store)


def _encode_forward(forward: ForwardCall, tensors: dict[str, Tensor]) -> Any:
    """Encode a call without secrets. An attribute with one is left out: a replay keeps its own."""
    state = {name: value for name, value in forward.state.items() if not _has_secret(name, value)}
    fields = _encode(vars(forward) | {"state": state}, tensors)["dict"]
    return {"dict": [[key, _redacted(data) if key == "inputs" else data] for key, data in fields]}


def _has_secret(name: str, value: Any) -> bool:
    data = _encode(value, {})
    return bool(_redacted(data, (name.rpartition(".")[2],)) != data)


def _redacted(data: Any, names: tuple[str, ...] = ("",)) -> Any:
    """Mask the strings in the output of `to_json` by the keys and field names around them."""
    if isinstance(data, str):
        for name in names:
            data = redact_config(data, name)
        return data
    if isinstance(data, list):
        return [_redacted(item, names) for item in data]
    if not isinstance(data, dict):
        return data
    if "dict" in data:
        return {"dict": [[key, _redacted(item, (*names, str(key)))] for key, item in data["dict"]]}
    containers = data.keys() & {"tuple", "namedtuple", "record"}
    return data | {key: _redacted(data[key], names) for key in containers}
