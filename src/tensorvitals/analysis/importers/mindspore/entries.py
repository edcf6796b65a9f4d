"""Lists the tensors of one iteration of one graph. No array is opened."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tensorvitals.analysis.importers.mindspore import arrays, layout, statistics
from tensorvitals.analysis.importers.mindspore.program import Program, op_in
from tensorvitals.analysis.importers.text import read_text
from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError
from tensorvitals.core.saved_tensor import SavedTensor
from tensorvitals.stats.moments import Moments

_CONSTANT = re.compile(r"(Default[/_])?(data-|cst)\d+")
_ONLY_STATISTICS = "only its statistics were dumped"
_RAW = "raw files of an asynchronous dump; convert them to .npy with msaccucmp.py"
_UNKNOWN = "not named as a dumped tensor is, nor listed in mapping.csv"


@dataclass(eq=False)
class DumpEntry:
    """One dumped tensor: an array file, or a row of statistic.csv."""

    name: str
    op: str  # or "parameter", "constant" or "input"
    signal: str
    slot: int
    time: float = 0
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    file: Path | None = None
    statistics_row: statistics.StatisticsRow | None = None

    @property
    def series(self) -> tuple[str, str, int]:
        return self.name, self.signal, self.slot

    @functools.cached_property
    def moments(self) -> Moments | None:
        return self.statistics_row.moments if self.statistics_row else arrays.measure(self._read())

    @property
    def squares(self) -> float:
        return (
            self.statistics_row.squares
            if self.statistics_row
            else (self.moments or Moments()).squares
        )

    def saved(self, step: int, rank: int, call: int) -> SavedTensor:
        return SavedTensor(
            name=self.name,
            signal=self.signal,
            step=step,
            rank=rank,
            slot=self.slot,
            call=call,
            dtype=self.dtype,
            shape=self.shape,
            missing=None if self.file else _ONLY_STATISTICS,
            _load=self._read if self.file else None,
        )

    def with_dtype_and_shape(self, tensor: SavedTensor) -> SavedTensor:
        """Fill in the dtype and shape from the file's header, if its name did not give them."""
        if self.shape is None and self.file and (spec := arrays.read_npy_spec(self.file)):
            return dataclasses.replace(tensor, dtype=self.dtype or spec.dtype, shape=spec.shape)
        return tensor

    def _read(self) -> NDArray[Any]:
        assert self.file is not None
        if self.dtype is None or self.shape is None:
            return arrays.read_npy(self.file)
        return arrays.read_bin(self.file, arrays.ArraySpec(self.dtype, self.shape))


def entries_of(
    iteration: layout.GraphIteration, program: Program, remark: Callable[[str, str], None]
) -> list[DumpEntry]:
    """Return an iteration's tensors in execution order. `remark` gets what is left out, and why."""
    try:
        is_table = iteration.path.is_file()
        entries = [] if is_table else list(_files(iteration.path, remark))
        table = iteration.path if is_table else iteration.path / layout.STATISTICS
        rows = statistics.read(table, remark) if table.is_file() else []
    except OSError as error:
        raise ReadError(f"Cannot read {error.filename}: {error.strerror}.") from error
    from_table = [
        DumpEntry(r.name, r.op, r.io, r.slot, r.time, r.dtype, r.shape, statistics_row=r)
        for r in rows
    ]
    for entry in (*entries, *from_table):
        _identify(entry, program, iteration)
    entries.sort(key=lambda entry: (_number(entry.name), entry.series))
    with_values = {entry.series for entry in entries}
    entries += [entry for entry in from_table if entry.series not in with_values]

    places = program.places
    by_program = sorted(entries, key=lambda entry: places.get(entry.name, len(places)))
    is_known = all(e.name in places or e.op in ("parameter", "constant") for e in entries)
    if is_known and len({entry.series for entry in entries}) == len(entries):
        return by_program
    # Only timestamps can order unknown ops, and the repetitions of an op in a loop.
    return sorted(by_program, key=lambda entry: entry.time)


def _files(folder: Path, remark: Callable[[str, str], None]) -> Iterator[DumpEntry]:
    long_names = _long_names(folder / layout.MAPPING)
    for file in folder.iterdir():
        name = long_names.get(file.name, file.name)
        if found := layout.NPY.fullmatch(name):
            dtype = found["dtype"] and found["dtype"].lower()
            place = found["io"], int(found["slot"])
            yield DumpEntry(
                found["name"], found["op"], *place, int(found["time"]), dtype, file=file
            )
        elif found := layout.BIN.fullmatch(name):
            shape = tuple(map(int, found["shape"].split("_")[1:]))
            if shape == (0,) and file.stat().st_size:
                shape = ()  # a scalar's shape is written as 0
            place = found["io"], int(found["slot"])
            yield DumpEntry(found["name"], "", *place, 0, found["dtype"].lower(), shape, file)
        elif layout.RAW.fullmatch(name):
            remark(file.name, _RAW)
        elif file.suffix in (".npy", ".bin"):
            remark(file.name, _UNKNOWN)


def _long_names(path: Path) -> dict[str, str]:
    lines = read_text(path).split("\n") if path.is_file() else []
    if max(map(len, lines), default=0) > read_limits.NAME.most:
        raise ReadError(f"Cannot read {path}: {read_limits.NAME.excess}.")
    pairs = (line.partition(",") for line in lines)
    return {short.strip(' "'): name.strip(' ",') for short, _, name in pairs}


def _identify(entry: DumpEntry, program: Program, iteration: layout.GraphIteration) -> None:
    entry.name = program.full_name(entry.name)
    known = program.ops.get(entry.name)
    if not entry.op:  # the oldest file names have no op type
        entry.op = op_in(entry.name) if _number(entry.name) >= 0 else "Parameter"
    if iteration.step is None or (entry.op == "Parameter" and _CONSTANT.fullmatch(entry.name)):
        entry.op = "constant"
    elif entry.op == "Parameter" and known and known.op == "input":
        entry.op = "input"
        entry.signal = "input"
    elif entry.op == "Parameter":
        entry.op = "parameter"
        entry.signal = "weight"


def _number(name: str) -> int:
    return int(found[1]) if (found := re.search(r"-op(\d{1,18})$", name)) else -1
