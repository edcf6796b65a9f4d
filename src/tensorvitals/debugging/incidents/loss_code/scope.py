"""The variables of one function call that is evaluated again, and those that the real call had."""

import ast
import collections
from collections.abc import Iterable
from types import CodeType
from typing import Any

from tensorvitals.debugging.incidents.loss_code import syntax
from tensorvitals.debugging.incidents.loss_code.frames import UNKNOWN, FrameRecord
from tensorvitals.debugging.incidents.loss_code.syntax import Definition, Position, Write


class Scope:
    """One call of a function, or the top level of a script.

    Args:
        code: The function's code.
        node: Its syntax tree.
        namespace: Its globals.
        records: What the real call's frame held at a few positions.

    Attributes:
        variables: The values computed so far. They are copies, and may be changed.
        cells: The real values of the function's closure.
        parent: The scope around a function that was defined during the evaluation.
        line: The line that is being evaluated.
        call: The call that is being made.
        loop: The outermost loop that is being evaluated.
    """

    def __init__(
        self,
        code: CodeType,
        node: Definition,
        namespace: dict[str, Any],
        records: Iterable[FrameRecord] = (),
    ) -> None:
        self.code = code
        self.node = node
        self.globals = namespace
        self.variables: dict[str, Any] = {}
        self.cells: dict[str, Any] = {}
        self.parent: Scope | None = None
        self.line = code.co_firstlineno
        self.call: ast.Call | None = None
        self.loop: ast.AST | None = None
        self.records = sorted(((syntax.position_of(r), r) for r in records), key=lambda p: p[0])
        self.body: list[Any] = node.body if isinstance(node.body, list) else [node.body]
        self._restored: dict[tuple[FrameRecord, str], Any] = {}
        self._writes: dict[str, list[Write]] = collections.defaultdict(list)
        for statement in self.body:
            for write in syntax.writes(statement):
                self._writes[write.name].append(write)
        self.parameters = set() if isinstance(node, ast.Module) else _parameter_names(node.args)

    def is_local(self, name: str) -> bool:
        """Return whether the name is this scope's own, and not a global that it only reads."""
        if name in self.parameters or name not in self._writes:
            return name in self.parameters
        is_nested_or_top = self.parent is not None or isinstance(self.node, ast.Module)
        return is_nested_or_top or name in self.code.co_varnames + self.code.co_cellvars

    def observed(self, name: str, position: Position) -> Any:
        """Return the value that a variable really had at `position`, or `UNKNOWN`.

        That is its recorded value at another position, if nothing in between writes to it.
        """
        span = (syntax.start(self.loop), syntax.end(self.loop)) if self.loop else (position,)
        for recorded_at, record in self.records:
            # A frame is recorded during its call, before the call's result is assigned.
            during_call = recorded_at[0], recorded_at[1] - 1
            first = min(during_call, *span)
            last = max(during_call, *span)
            is_written = any(first < write.position <= last for write in self._writes.get(name, ()))
            if not is_written and (value := self._recorded(record, name)) is not UNKNOWN:
                return value
        return UNKNOWN

    def _recorded(self, record: FrameRecord, name: str) -> Any:
        """Restore a variable only once, so that changes to a container's copy are seen later."""
        if (record, name) not in self._restored:
            self._restored[record, name] = record.value(name)
        return self._restored[record, name]

    def last_assignment(self, name: str, position: Position) -> int | None:
        """Return the line of the statement that computed a variable, if one clearly did."""
        earlier = [write for write in self._writes.get(name, ()) if write.position <= position]
        statement: Any = earlier[-1].statement if earlier else None
        if not isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr):
            return None
        return statement.lineno


def _parameter_names(arguments: ast.arguments) -> set[str]:
    named = (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
    return {one.arg for one in (*named, arguments.vararg, arguments.kwarg) if one is not None}
