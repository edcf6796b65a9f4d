"""Reads a graph's ops in execution order, with the full names that the dump's files shorten."""

import re
from collections import defaultdict
from pathlib import Path

from tensorvitals.analysis.importers.mindspore import ir
from tensorvitals.analysis.importers.text import read_text
from tensorvitals.core import read_limits
from tensorvitals.core.errors import ReadError


class Program:
    """The ops of one graph on one rank. It is empty without an .ir file or an execution order."""

    def __init__(self, rank_folder: Path | None, graph: int) -> None:
        described = _described(rank_folder, f"graphs/ms_output_trace_code_graph_{graph}.ir")
        order = _column(
            _text(rank_folder, f"execution_order/ms_execution_order_graph_{graph}.csv")
        )[1:]
        ran = _column(
            _text(rank_folder, f"execution_order/ms_global_execution_order_graph_{graph}.csv")
        )
        self.steps = {int(cell) for cell in ran if re.fullmatch(r"[0-9]{1,18}", cell)}
        self.has_edges = bool(described)
        known = {op.name: op for op in described}
        self.ops = {op.name: op for op in described if op.op in ("input", "parameter")}
        self.ops |= {name: known.get(name) or ir.IrOp(name, op_in(name)) for name in order} | known
        self.places = {name: place for place, name in enumerate(self.ops)}
        self._meanings: dict[str, set[str]] = defaultdict(set)
        for name in self.ops:
            for short in (name, name.rpartition("/")[2]):
                self._meanings[_flat(short)].add(name)

    def full_name(self, written: str) -> str:
        """Return an op's full name. A name that matches no op, or several, is not expanded."""
        name = written.replace("--", "/")
        if name in self.ops:
            return name
        bare = re.sub(r"^Default[/_]", "", name)  # some versions put parameters in that scope
        meanings = self._meanings.get(_flat(name)) or self._meanings.get(_flat(bare), set())
        return next(iter(meanings)) if len(meanings) == 1 else name


def op_in(name: str) -> str:
    return re.sub(r"-op\d+$", "", name.rpartition("/")[2])


def _described(rank_folder: Path | None, name: str) -> list[ir.IrOp]:
    try:
        return ir.parse(_text(rank_folder, name))
    except read_limits.LimitError as error:
        raise ReadError(
            f"Cannot read {rank_folder}/{name}: {error}. "
            "Move it away to read the dump without a graph."
        ) from None


def _flat(name: str) -> str:
    return re.sub(r"[./\\ ]", "_", name)


def _column(text: str) -> list[str]:
    return [cell for line in text.split("\n") if (cell := line.strip(' ,"'))]


def _text(rank_folder: Path | None, name: str) -> str:
    try:
        return "" if rank_folder is None else read_text(rank_folder / name)
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ReadError(f"Cannot read {error.filename}: {error.strerror}.") from error
