"""Reads a graph's .ir file: its ops, the edges between them, and their source lines."""

import re
from dataclasses import dataclass, field

from tensorvitals.core import read_limits

_PARAMETER = re.compile(r"(%para\d+_([^\s:,]+))\s*:(.*)")
_CALL = re.compile(r"(%\d+)(?:\(.*?\))? = (?:PrimFunc_)?([^\s(]+)\((.*)")
_NAME = re.compile(r"(?:#\s*(?:fullname.with.scope:\s*)?|:\s*)\(([^<>()]*-op\d+)\)", re.IGNORECASE)
_FRAME = re.compile(r"# In file (.+?)(?::(\d+)(?:[~, ][\d~, ]*)?|\((\d+)\))/(.*?)/?")
_REFERENCE = re.compile(r"%(?:para\d+_[^\s,()]+|\d+)")
_LIBRARY = re.compile(r"(site|dist)-packages[/\\]|(^|[/\\])mindspore[/\\](nn|ops|common|train)\b")
# These ops run no kernel. Each forwards this many leading operands; None means all.
_PASS_THROUGH = {
    **dict.fromkeys(("Load", "Depend", "TupleGetItem", "tuple_getitem"), 1),
    **dict.fromkeys(("MakeTuple", "make_tuple")),
    "UpdateState": 0,
}


@dataclass
class IrOp:
    """An op, parameter or input of a MindSpore graph."""

    name: str
    op: str
    inputs: list["IrOp"] = field(default_factory=list)
    frames: list[tuple[str, str]] = field(
        default_factory=list
    )  # ("file:line", code), outermost first

    def user_frame(self) -> tuple[str, str] | None:
        """Return the innermost frame outside any library, or else the innermost frame."""
        own = [frame for frame in self.frames if not _LIBRARY.search(frame[0])]
        return (own or self.frames)[-1] if self.frames else None


def parse(text: str) -> list[IrOp]:
    ops: list[IrOp] = []
    values: dict[str, list[IrOp]] = {}  # the ops that each %name stands for
    current: IrOp | None = None
    edges = 0
    for line in map(str.strip, text.split("\n")):
        if found := _PARAMETER.match(line):
            is_input = re.search(r"IsWeight:\s*false", found[3])
            values[found[1]] = [IrOp(found[2], "input" if is_input else "parameter")]
            ops += values[found[1]]
        elif found := _CALL.match(line):
            operands = _operands(found[3])[: _PASS_THROUGH.get(found[2])]
            names = _REFERENCE.findall(",".join(operands))
            # Tuples of tuples can double the number of edges with each line.
            read_limits.EDGES.check(
                edges := edges + sum(len(values.get(name, [])) for name in names)
            )
            inputs = [op for name in names for op in values.get(name, [])]
            current = None if found[2] in _PASS_THROUGH else IrOp("", found[2], inputs)
            values[found[1]] = inputs if current is None else [current]
            ops += [] if current is None else [current]
        elif line.startswith(("Return(", "return(", "}")):
            current = None
        elif current and (found := _NAME.fullmatch(line)):
            current.name = found[1]
        elif current and (found := _FRAME.fullmatch(line)):
            frame = f"{found[1]}:{found[2] or found[3]}", found[4].strip()
            # Where line numbers stand in brackets, the innermost frame comes first.
            current.frames.insert(0 if found[3] else len(current.frames), frame)
    return [op for op in ops if op.name]


def _operands(text: str) -> list[str]:
    """Split what follows a call's opening bracket, up to its closing one."""
    operands = []
    depth = 0
    start = 0
    for mark in re.finditer(r"[()\[\],]", text):
        depth += (mark[0] in "([") - (mark[0] in ")]")
        if depth < 0 or (depth == 0 and mark[0] == ","):
            operands.append(text[start : mark.start()])
            start = mark.end()
        if depth < 0:
            break
    return operands
