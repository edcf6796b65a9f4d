"""Finds the syntax tree of running code, and the variables that its statements read and write."""

import ast
import dis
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
_COLLECTIVES = {
    *("all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "all_to_all_single"),
    *("broadcast", "recv", "reduce_scatter", "reduce_scatter_tensor"),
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
        self._compiled: dict[str, CodeType] = {}
        self._definitions: dict[tuple[str, CodeType], Definition | None] = {}

    def definition(self, code: CodeType, namespace: dict[str, Any]) -> Definition | None:
        """Return the node that `code` was compiled from, if its source is there and unchanged."""
        file = code.co_filename
        if file not in self._trees:
            try:
                lines = linecache.getlines(file, namespace)
                parsed = ast.parse("".join(lines))
                flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
                self._compiled[file] = compile(parsed, file, "exec", flags, dont_inherit=True)
                self._trees[file] = parsed if lines else None
            except (SyntaxError, ValueError):
                self._trees[file] = None
        if (file, code) not in self._definitions:
            tree = self._trees[file]
            node = tree and _find_definition(tree, code)
            is_current = node is not None and not _was_edited(node, code, self._compiled[file])
            self._definitions[file, code] = node if is_current else None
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


def mutated_by(node: ast.AST) -> ast.expr | None:
    """Return what a call changes in place, such as `x` in `x.div_(2)` or `torch.log(y, out=x)`."""
    if not isinstance(node, ast.Call):
        return None
    keywords = {one.arg: one.value for one in node.keywords}
    if "out" in keywords:
        return keywords["out"]
    name = _callee_name(node)
    is_in_place = name.endswith("_") and not name.endswith("__")
    owner = node.func.value if isinstance(node.func, ast.Attribute) else None
    is_function = owner is None or getattr(owner, "id", None) in ("torch", "F")
    if is_collective(node) or "inplace" in keywords or (is_in_place and is_function):
        return next(iter(node.args), None)
    return owner if is_in_place or name in _MUTATORS else None


def is_collective(node: ast.AST) -> bool:
    """Return whether a node is a call that fills its first argument from other ranks."""
    return isinstance(node, ast.Call) and _callee_name(node) in _COLLECTIVES


def is_dotted_name(node: ast.expr) -> bool:
    return is_dotted_name(node.value) if isinstance(node, ast.Attribute) else type(node) is ast.Name


def _callee_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _written_name(node: Any) -> str | None:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.alias):
        return (node.asname or node.name).partition(".")[0]
    if (mutated := mutated_by(node)) is not None:
        node = mutated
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
    if isinstance(node, ast.FunctionDef):
        return True
    # One line may hold several lambdas.
    words = {getattr(one, "attr", None) or getattr(one, "id", None) for one in ast.walk(node)}
    return {name for name in code.co_names if not name.startswith("_")} <= words


def _was_edited(node: Definition, running: CodeType, file: CodeType) -> bool:
    """Return whether running code has a name, number or operator that its line no longer has.

    The bytecode may differ in other ways: pytest rewrites asserts, and IPython splits a cell.
    """
    current: set[tuple[int, str]] = set()
    pending = [file]
    while pending:
        code = pending.pop()
        pending += [one for one in code.co_consts if isinstance(one, CodeType)]
        if code.co_name == running.co_name:
            current |= _tokens(code)
    asserts = [one for one in ast.walk(node) if isinstance(one, ast.Assert)]
    return any(
        not any(start(one)[0] <= line <= end(one)[0] for one in asserts)
        for line, _ in _tokens(running) - current
    )


def _tokens(code: CodeType) -> set[tuple[int, str]]:
    """Return the names, numbers and operators in a code object, each with its line."""
    lines = {at: line for first, stop, line in code.co_lines() for at in range(first, stop)}
    named = {*dis.hasname, *dis.haslocal, *dis.hascompare}
    return {
        (line, one.argrepr if one.opname == "BINARY_OP" else str(one.argval))
        for one in dis.get_instructions(code)
        if (line := lines.get(one.offset))
        and not str(one.argval).startswith("@")  # pytest's variables
        and (
            one.opcode in named
            or one.opname == "BINARY_OP"
            or (one.opcode in dis.hasconst and type(one.argval) in (int, float))
        )
    }
