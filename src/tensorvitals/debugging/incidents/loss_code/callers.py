"""Evaluates a frame's statements up to the call that it was making, such as `loss.backward()`.

Only those are evaluated that the call's operands depend on. A variable whose recorded value is
finite, and has no gradient, is taken as it is. Any other is followed back to its assignment, and
from a parameter or a global to the function's callers.
"""

import ast
import contextlib
import types
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributions import Distribution

from tensorvitals import torch_internals
from tensorvitals.debugging.incidents.loss_code import access, syntax
from tensorvitals.debugging.incidents.loss_code.frames import UNKNOWN, FrameRecord
from tensorvitals.debugging.incidents.loss_code.interpreter import Interpreter
from tensorvitals.debugging.incidents.loss_code.runtime import Runtime
from tensorvitals.debugging.incidents.loss_code.scope import Scope
from tensorvitals.debugging.incidents.loss_code.syntax import Position, Sources
from tensorvitals.debugging.incidents.loss_code.tracer import UnknownValueError
from tensorvitals.stats.nonfinite import nonfinite_flags


class Callers:
    """Evaluates the code of recorded frames. `running` are the frames that have not returned."""

    def __init__(self, runtime: Runtime, sources: Sources, running: list[FrameRecord]) -> None:
        self._runtime = runtime
        self._sources = sources
        self._running = running
        self._outer_values: dict[tuple[int, str], Any] = {}
        self.interpreter = Interpreter(runtime, sources)
        self.interpreter.load_outer = self._load_outer

    def close(self) -> None:
        """Break the cycle with the interpreter, so that the tensors are freed at once."""
        vars(self.interpreter).clear()

    def operands_of_call(self, record: FrameRecord) -> list[Any]:
        """Return the receiver and the arguments of the call that a frame was making."""
        scope = self._scope_of(record)
        call = _call_at(scope, record)
        with self._runtime.entered(scope), self._runtime.block():
            self._run_up_to(scope, record, syntax.reads(call))
            receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
            first = receiver and self.interpreter.attempt(self.interpreter.evaluate, receiver)
            args, kwargs = self.interpreter.arguments(call)
        return [first, *args, *kwargs.values()]

    def result_of(self, record: FrameRecord) -> Any:
        """Return the result of the function in which a frame was recorded."""
        with self._runtime.block():
            return self.interpreter.run_function(self._scope_of(record))

    def _scope_of(self, record: FrameRecord) -> Scope:
        node = self._sources.definition(record.code, record.globals)
        if node is None:
            raise UnknownValueError
        # Within a loop, a record tells nothing about the variables outside it, or the reverse.
        loops = _loops_around(node, syntax.position_of(record))
        others = {
            other.instruction: other
            for other in self._runtime.records
            if (other.code, other.frame_id) == (record.code, record.frame_id)
            and _loops_around(node, syntax.position_of(other)) == loops
            and (not loops or syntax.position_of(other) < syntax.position_of(record))
        }
        records = (others | {record.instruction: record}).values()
        return Scope(record.code, node, record.globals, records)

    def _run_up_to(self, scope: Scope, record: FrameRecord, needed: set[str]) -> None:
        position = syntax.position_of(record)
        path = _statements_before(scope.body, position)
        # All that follows the model's first call is evaluated, to draw the same random numbers.
        calls = [r for r in self._runtime.records if r.code is scope.code and r is not record]
        first_call = min((syntax.position_of(r) for r in calls), default=position)
        chosen = set()
        for statement in reversed(path):
            written = syntax.written_names(statement)
            if syntax.contains(statement, position):
                if isinstance(statement, syntax.LOOPS):  # an earlier iteration assigned them
                    needed = needed - written
                continue
            after = syntax.end(statement)
            suspects = {
                name
                for name in needed & written
                if not _is_finite_constant(scope.observed(name, after))
            }
            needed = needed - (written - suspects)
            if suspects or after >= first_call:
                chosen.add(statement)
                is_replaced = isinstance(statement, ast.Assign)
                needed = (needed - written if is_replaced else needed) | syntax.reads(statement)
        entry = syntax.start(scope.body[0])
        if not all(
            _is_finite_constant(scope.observed(name, entry)) for name in needed & scope.parameters
        ):
            self.interpreter.attempt(self._pass_arguments, scope, record)
        for statement in path:
            if statement in chosen:
                self.interpreter.run_before_call(statement)
            elif isinstance(statement, syntax.LOOPS) or not syntax.contains(statement, position):
                for name in syntax.written_names(statement):
                    scope.variables.pop(name, None)
            elif isinstance(statement, ast.With):
                for item in statement.items:
                    self.interpreter.enter(item, self._runtime.innermost_block)

    def _pass_arguments(self, scope: Scope, record: FrameRecord) -> None:
        """Compute the arguments of a function again, in its caller."""
        caller = record.caller or next(
            (
                r.caller
                for r in self._running
                if (r.code, r.frame_id) == (record.code, record.frame_id)
            ),
            None,
        )
        if caller is None or isinstance(scope.node, ast.Module):
            return
        outer = self._scope_of(caller)
        call = _call_at(outer, caller)
        with self._as_outermost(outer):
            self._run_up_to(outer, caller, syntax.reads(call))
            function = self.interpreter.evaluate(call.func)
            args, kwargs = self.interpreter.arguments(call)
        if type(function) is types.MethodType:
            args.insert(0, function.__self__)
            function = function.__func__
        if type(function) is types.FunctionType and function.__code__ is scope.code:
            scope.variables = self.interpreter.bind(function, scope.node, args, kwargs)
            self.interpreter.reconcile(scope.parameters, syntax.start(scope.body[0]))

    def _load_outer(self, scope: Scope, name: str, real: Any) -> Any:
        """Compute a non-finite global or cell variable again, in the frame that assigned it."""
        if not _has_nonfinite(real):
            return UNKNOWN
        if (id(real), name) not in self._outer_values:
            self._outer_values[id(real), name] = UNKNOWN
            computed = self.interpreter.attempt(self._compute_outer, scope, name)
            if self._runtime.agrees(computed, real):
                self._outer_values[id(real), name] = computed
        return self._outer_values[id(real), name]

    def _compute_outer(self, scope: Scope, name: str) -> Any:
        for record in self._running:
            if name in scope.code.co_freevars:
                is_owner = name in record.code.co_cellvars
            else:
                is_owner = record.code.co_name == "<module>" and record.globals is scope.globals
            if is_owner:
                outer = self._scope_of(record)
                with self._as_outermost(outer):
                    self._run_up_to(outer, record, {name})
                return outer.variables.get(name, UNKNOWN)
        return UNKNOWN

    @contextlib.contextmanager
    def _as_outermost(self, scope: Scope) -> Iterator[None]:
        """Evaluate a caller's code while its callee's scope is open."""
        scopes = self._runtime.scopes
        inner = scopes[:]
        scopes[:] = [scope]
        try:
            yield
        finally:
            scopes[:] = inner


def _is_finite_constant(value: Any) -> bool:
    """Return whether a recorded value is known and finite, and has no autograd graph."""
    if value is UNKNOWN or isinstance(value, Distribution):
        return False
    has_graph = any(
        t.requires_grad and not isinstance(t, nn.Parameter) for t in access.tensors_in(value)
    )
    return not has_graph and not _has_nonfinite(value)


def _has_nonfinite(value: Any) -> bool:
    with torch_internals.unobserved():
        return any(map(nonfinite_flags, access.tensors_in(value)))


def _call_at(scope: Scope, record: FrameRecord) -> ast.Call:
    nodes = (node for statement in scope.body for node in syntax.own_nodes(statement))
    for node in nodes:
        if isinstance(node, ast.Call) and syntax.is_at(record, node):
            return node
    raise UnknownValueError  # the file has been edited


def _loops_around(node: ast.AST, position: Position) -> list[ast.AST]:
    loops = (one for one in ast.walk(node) if isinstance(one, syntax.LOOPS))
    return [loop for loop in loops if syntax.contains(loop, position)]


def _statements_before(block: list[Any], position: Position) -> list[ast.stmt]:
    """Return the statements that precede a position in each block around it, and those blocks."""
    path: list[ast.stmt] = []
    for statement in block:
        if not isinstance(statement, ast.stmt):
            break
        if syntax.contains(statement, position):
            blocks = (getattr(statement, name, []) for name in ("body", "orelse", "finalbody"))
            for inner in blocks:
                if any(syntax.contains(one, position) for one in inner):
                    return [*path, statement, *_statements_before(inner, position)]
            break
        path.append(statement)
    return path
