"""Finds the calls in a script's source that load weights, since most run before `watch`."""

import ast
import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType
from typing import NamedTuple

from torch import nn

from tensorvitals.core.metric_roles import words_of

_LOADERS = ("load_state_dict", "from_pretrained", "load_from_checkpoint")
_INSTALLED = {"site-packages", "dist-packages"}
_GENERIC = {"dict", "load", "model", "module", "net", "self", "state"}
_MAX_FILES = 16


class LoadCall(NamedTuple):
    """A call that loads weights.

    Attributes:
        source: Its line, as "path:number".
        is_lenient: Whether keys that do not match raise no error.
        words: The words in the name of what it loads into.
    """

    source: str
    is_lenient: bool
    words: set[str]


def find_load_calls(modules: Iterable[nn.Module]) -> list[LoadCall]:
    """Search the user's files that are running, or that define one of the modules."""
    codes: list[CodeType | None] = [
        frame.f_code
        for frame, _ in traceback.walk_stack(sys._getframe())
        if not str(frame.f_globals.get("__name__")).startswith("tensorvitals.")
    ]
    codes += [getattr(type(module).forward, "__code__", None) for module in modules]
    files = dict.fromkeys(code.co_filename for code in codes if code is not None)
    own = [file for file in files if _INSTALLED.isdisjoint(PurePath(file).parts)]
    return [call for file in own[:_MAX_FILES] for call in _calls_in(file)]


def call_for(part: str, calls: list[LoadCall]) -> str | None:
    """Return the line of a call that names the part, or that may have skipped it silently."""
    named = [call for call in calls if call.words & words_of(part) - _GENERIC]
    return next((call.source for call in named or calls if named or call.is_lenient), None)


def _calls_in(file: str) -> Iterator[LoadCall]:
    text = "".join(linecache.getlines(file))
    if not any(loader in text for loader in _LOADERS):
        return
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:  # the file has changed, or is a notebook's cell
        return
    assigned = {node.value: node.targets[0] for node in nodes if isinstance(node, ast.Assign)}
    # A checkpoint that is merged into the model's own state_dict passes even a strict load.
    merged = {
        ast.unparse(node.value)
        for node in nodes
        if (isinstance(node, ast.Attribute) and node.attr == "update")
        or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
    }
    merged &= {ast.unparse(to) for value, to in assigned.items() if _method(value) == "state_dict"}
    for node in nodes:
        if isinstance(node, ast.Call) and _method(node) in _LOADERS:
            given = [*node.args[1:2], *(one.value for one in node.keywords if one.arg == "strict")]
            is_lenient = "False" in map(ast.unparse, given)
            is_lenient |= not merged.isdisjoint(map(ast.unparse, node.args))
            name = ast.unparse(node.func).rpartition(".")[0]
            name += " " + ast.unparse(assigned[node]) if node in assigned else ""
            yield LoadCall(f"{file}:{node.lineno}", is_lenient, words_of(name))


def _method(node: ast.AST) -> str | None:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr
    return None
