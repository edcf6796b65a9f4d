"""Finds the syntax tree of running code, and the variables that its statements read and write."""

import ast
import itertools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from tensorvitals.debugging.incidents.loss_code.frames import FrameRecord

Position = tuple[int, int]  # a line and a column
Definition = ast.Module | ast.FunctionDef | ast.Lambda

LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_MUTATORS = {
    *("append", "appendleft", "clear", "extend", "insert", "pop", "popleft", "remove", "reverse"),
    *("setdefault", "update"),
}


class Write(NamedTuple):
    """A variable that is assigned, or changed in place, at `position` in `statement`."""

    name: str
    position: Position
    statement: ast.AST


class Sources:
    """Parses each file once. Notebooks have their cells in `linecache` too."""

    def __init__(self) -> None:
        self._trees: dict[str, ast.Module | None] = {}
        self._definitions: dict[tuple[str, CodeType], Definition | None] = {}

    def definition(self, code: CodeType, namespace: dict[str, Any]) -> Definition | None:
        """Return the node that `code` was compiled from, if its source is there and unchanged."""
        file = code.co_filename
        if file not in self._trees:
            try:
                lines = linecache.getlines(file, namespace)
                self._trees[file] = ast.parse("".join(lines)) if lines else None
            except (SyntaxError, ValueError):
                self._trees[file] = None
        if (file, code) not in self._definitions:
            tree = self._trees[file]
            self._definitions[file, code] = tree and _find_definition(tree, code)
        return self._definitions[file, code]


def start(node: Any) -> Position:
    return node.lineno, node.col_offset


def end(node: Any) -> Position:
    return node.end_lineno, node.end_col_offset


def contains(node: ast.AST, position: Position) -> bool:
    if sys.version_info < (3, 11):
        return start(node)[0] <= position[0] <= end(node)[0]
    return start(node) < position <= end(node)


def position_of(record: FrameRecord) -> Position:
    """Return where the call that a frame was making ends. Python 3.10 knows only its line."""
    if sys.version_info >= (3, 11):
        spans = itertools.islice(record.code.co_positions(), record.instruction // 2, None)
        _, line, _, column = next(spans)
        if line is not None and column is not None:
            return line, column
    return record.line, 0


def is_at(record: FrameRecord, call: ast.Call) -> bool:
    """Return whether the frame was making this call."""
    line, column = position_of(record)
    return end(call) == (line, column) if column else call.lineno <= line <= end(call)[0]


def line_of(node: Any) -> int:
    """Return the line that a traceback shows, which in a chain of methods is the method's own."""
    is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return end(node.func)[0] if is_method else start(node)[0]


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and its descendants, without the bodies of nested functions and classes."""
    yield node
    for child in () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node):
        yield from own_nodes(child)


def reads(node: ast.AST) -> set[str]:
    """Return the names that occur in a node. `x += 1` reads `x` too."""
    updated = {id(one.target) for one in ast.walk(node) if isinstance(one, ast.AugAssign)}
    return {
        one.id
        for one in ast.walk(node)
        if isinstance(one, ast.Name) and (isinstance(one.ctx, ast.Load) or id(one) in updated)
    }


def writes(node: ast.AST, statement: ast.AST | None = None) -> Iterator[Write]:
    """Yield each write to a variable in a statement."""
    statement = node if statement is None or isinstance(node, ast.stmt) else statement
    if (name := _written_name(node)) is not None:
        # An assignment takes effect after its right-hand side has been evaluated.
        if isinstance(statement, ast.For):
            yield Write(name, end(statement.iter), statement)
        else:
            is_compound = isinstance(statement, ast.If | ast.While | ast.With)
            yield Write(name, end(node if is_compound else statement), statement)
    if not isinstance(node, _SCOPES):
        is_own_scope = isinstance(node, ast.comprehension)
        for child in [node.iter] if is_own_scope else ast.iter_child_nodes(node):  # type: ignore[attr-defined]
            yield from writes(child, statement)


def written_names(node: ast.AST) -> set[str]:
    return {write.name for write in writes(node)}


def is_mutation(node: ast.AST) -> bool:
    """Return whether a node calls a method that changes its object, such as `x.div_(2)`."""
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return False
    name = node.func.attr
    return name in _MUTATORS or (name.endswith("_") and not name.endswith("__"))


def _written_name(node: Any) -> str | None:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.alias):
        return (node.asname or node.name).partition(".")[0]
    if is_mutation(node):
        node = node.func.value
    elif not isinstance(node, ast.Name | ast.Subscript) or isinstance(node.ctx, ast.Load):
        return None
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _find_definition(tree: ast.Module, code: CodeType) -> Definition | None:
    if code.co_name == "<module>":
        return tree
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda) and _was_compiled_to(node, code)
    ]
    return found[0] if len(found) == 1 else None


def _was_compiled_to(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    first_line = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
    if first_line != code.co_firstlineno or getattr(node, "name", "<lambda>") != code.co_name:
        return False
    # The file may have been edited since, and one line may hold several lambdas.
    attributes = {name for name in code.co_names if not name.startswith(("@", "_"))}
    words = {getattr(one, "attr", None) or getattr(one, "id", None) for one in ast.walk(node)}
    has_others = any(isinstance(one, ast.alias | ast.Assert | ast.Global) for one in ast.walk(node))
    return has_others or attributes <= words
