"""Finds the number of epochs that the running script means to train for."""

import ast
import linecache
import re
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType, ModuleType
from typing import Any

from torch.optim import Optimizer

from tensorvitals.core.utils.caller_locals import callers, is_a, variables_of

# Not `epoch`, `warmup_epochs` or `steps_per_epoch`.
_TOTAL = re.compile(
    r"_?(epochs|((n|nb|num|max|total|train|training)_?)+epochs?|epochs?_?(num|count))",
    re.IGNORECASE,
)
_STEP = re.compile(r"step|iter|batch", re.IGNORECASE)
_INSTALLED = {"site-packages", "dist-packages"}
_DEPTH = 2  # as in `self.args.epochs`
_MAX_MEMBERS = 512


def find_epoch_counts() -> list[int]:
    """Return the settings that are named as a number of epochs, and the outer loops' bounds.

    Call it within an optimizer's step. It runs none of the script's code.
    """
    counts: set[int] = set()
    loops: list[list[Any]] = []  # the bounds of each, innermost first
    seen: set[int] = set()
    scopes: list[dict[Any, Any]] = []
    for frame in callers():
        scope = variables_of(frame)
        if _INSTALLED.isdisjoint(PurePath(frame.f_code.co_filename).parts):
            scope = frame.f_globals | scope
            for loop in _running_loops(frame):
                target = loop.target if isinstance(loop, ast.For) else ast.Constant(None)
                if _STEP.search(ast.unparse(target)):
                    loops.append([])
                elif not is_a(_value(target, scope), Optimizer):  # that loop is within a step
                    loops.append(list(_bounds(loop, scope)))
        scopes.append(scope)
    for depth in range(_DEPTH + 1):
        items = [item for scope in scopes for item in list(scope.items())]
        counts.update(v for name, v in items if type(v) is int and _is_total(name))
        holders = {id(value): value for _, value in items if id(value) not in seen}
        seen.update(holders)
        scopes = list(map(_members, holders.values())) if depth < _DEPTH else []
    # The innermost loop counts steps.
    counts.update(bound for bounds in loops[1:] for bound in bounds if type(bound) is int)
    return sorted(counts)


def _is_total(name: Any) -> bool:
    return type(name) is str and _TOTAL.fullmatch(name) is not None


def _members(value: Any) -> dict[Any, Any]:
    """Return the items of a dict or the attributes of an object, if it may hold settings."""
    if is_a(value, ModuleType):
        return {}
    try:
        members = value if is_a(value, dict) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    if not is_a(members, dict) or dict.__len__(members) > _MAX_MEMBERS:
        return {}
    return dict(dict.items(members))  # not a subclass's own methods


def _running_loops(frame: FrameType) -> list[ast.For | ast.While]:
    """Return the loops of the frame's function that are around its line, innermost first."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:  # the file has changed, or is a notebook's cell
        return []
    first = frame.f_code.co_firstlineno
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.For | ast.While)
        and first <= node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
    ][::-1]


def _bounds(loop: ast.For | ast.While, scope: dict[str, Any]) -> Iterator[Any]:
    """Yield the values at which the ranges in a loop's header stop."""
    for node in ast.walk(loop.iter) if isinstance(loop, ast.For) else ():
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith("range"):
            stop = node.args[:2][-1]
            if isinstance(stop, ast.BinOp) and isinstance(stop.op, ast.Add):
                stop = stop.left  # as in `range(1, epochs + 1)`
            yield _value(stop, scope)


def _value(node: ast.expr, scope: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return scope.get(name)
        case ast.Attribute(holder, key) | ast.Subscript(holder, ast.Constant(key)):
            return _members(_value(holder, scope)).get(key)
    return None
