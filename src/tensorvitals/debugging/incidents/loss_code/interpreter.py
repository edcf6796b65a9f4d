"""Evaluates Python source again, without its side effects.

Only what `access` allows is really called. Any other Python function is evaluated from its source
in the same way. Assignments to attributes go to a table, and never to the object. A statement that
cannot be evaluated, such as `next(loader)`, leaves its variables unknown, unless a record of the
real frame has them.
"""

import ast
import builtins
import contextlib
import copy
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tensorvitals.core.errors import ReplayError
from tensorvitals.core.utils.float_errors import ignore_float_errors
from tensorvitals.debugging.incidents.loss_code import access, syntax
from tensorvitals.debugging.incidents.loss_code.access import OwnIterator
from tensorvitals.debugging.incidents.loss_code.frames import UNKNOWN
from tensorvitals.debugging.incidents.loss_code.runtime import Runtime
from tensorvitals.debugging.incidents.loss_code.scope import Scope
from tensorvitals.debugging.incidents.loss_code.syntax import Position, Sources
from tensorvitals.debugging.incidents.loss_code.tracer import UnknownValueError
from tensorvitals.debugging.tracing.library_code import first_custom_module
from tensorvitals.debugging.tracing.op_tracer import CollectiveError
from tensorvitals.debugging.tracing.user_code import Owner, owner_of
from tensorvitals.torch_internals import dynamo, wrapped_module
from tensorvitals.torch_internals.pytree import is_namedtuple, tensor_leaves

Arguments = tuple[list[Any], dict[str, Any]]

_MAX_DEPTH = 16
_MAX_STATEMENTS = 20_000  # in all, for one statement of a recorded frame
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Pow: "pow",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.MatMult: "matmul",
    ast.BitXor: "xor",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_NOT_A_FUNCTION = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Jump(BaseException):
    """A `return`, `break` or `continue`, with the returned value."""

    def __init__(self, statement: ast.stmt, value: Any = None) -> None:
        self.statement = statement
        self.value = value


@dataclass
class _NestedFunction:
    """A function or lambda that the evaluated code defines."""

    node: ast.FunctionDef | ast.Lambda
    parent: Scope


@dataclass
class _Super:
    instance: Any
    bases: tuple[type, ...]


class Interpreter:
    """Evaluates statements and expressions in the innermost of `runtime.scopes`."""

    def __init__(self, runtime: Runtime, sources: Sources) -> None:
        # Gives the value of a global or a cell variable, which a caller may compute again.
        self.load_outer: Callable[[Scope, str, Any], Any] = lambda scope, name, value: UNKNOWN
        self._runtime = runtime
        self._sources = sources
        self._attributes: dict[tuple[int, str], tuple[Any, Any]] = {}  # the owner and the value
        self._statements = 0

    @property
    def _scope(self) -> Scope:
        return self._runtime.scopes[-1]

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, or `UNKNOWN` if it fails without ending the experiment."""
        try:
            return function(*args)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if isinstance(error, ReplayError) and type(error) not in (ReplayError, CollectiveError):
                raise
            return UNKNOWN

    def run_function(self, scope: Scope) -> Any:
        """Evaluate the body of a function whose arguments are in `scope`, and return its result."""
        if len(self._runtime.scopes) > _MAX_DEPTH:
            raise UnknownValueError
        with self._runtime.entered(scope):
            self.reconcile(scope.parameters, syntax.start(scope.body[0]))
            if isinstance(scope.node, ast.Lambda):
                return self.evaluate(scope.node.body)
            try:
                self._run_block(scope.body)
            except _Jump as jump:
                return jump.value
        return None

    def run_before_call(self, statement: ast.stmt) -> None:
        """Evaluate a statement after which the real code is known to have continued."""
        self._statements = 0
        with contextlib.suppress(_Jump):
            self.run(statement)

    # Statements

    def run(self, statement: ast.stmt) -> None:
        self._statements += 1
        if self._statements > _MAX_STATEMENTS:
            raise UnknownValueError
        names = syntax.written_names(statement)
        if self.attempt(self._execute, statement) is UNKNOWN:
            self._scope.variables.update(dict.fromkeys(names, UNKNOWN))
            for node in syntax.own_nodes(statement):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    self.attempt(self._assign, node, UNKNOWN)
                elif isinstance(node, ast.Return):  # it may have been reached
                    raise _Jump(node, UNKNOWN)
        self.reconcile(names, syntax.end(statement))

    def reconcile(self, names: Iterable[str], position: Position) -> None:
        """Replace the values that differ from what the real variables had at `position`."""
        scope = self._scope
        for name in names if scope.records else ():
            real = scope.observed(name, position)
            computed = scope.variables.get(name, UNKNOWN)
            if real is not UNKNOWN and not self._runtime.agrees(computed, real):
                scope.variables[name] = self._copy_variable(name, real, position)

    def _run_block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.run(statement)

    def _execute(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets=targets, value=value):
                result = self.evaluate(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self.evaluate(value))
            case ast.AugAssign(target=target, op=op, value=value):
                operands = self.evaluate(target), self.evaluate(value)
                self._assign(target, self._operate(statement, op, *operands, in_place=True))
            case ast.Expr(value=value) if syntax.is_collective(value):
                raise UnknownValueError
            case ast.Expr(value=value) if syntax.mutated_by(value) or self._calls_helper(value):
                self.evaluate(value)
            case ast.If(test=test, body=body, orelse=orelse):
                self._run_block(body if self._is_true(self.evaluate(test)) else orelse)
            case ast.For() | ast.While():
                self._run_loop(statement)
            case ast.With(items=items, body=body):
                with self._runtime.block() as stack:
                    for item in items:
                        self.enter(item, stack)
                    self._run_block(body)
            case ast.Try(body=body, orelse=orelse, finalbody=finalbody):
                self._run_block([*body, *orelse, *finalbody])
            case ast.FunctionDef(name=name, decorator_list=[]):
                self._scope.variables[name] = _NestedFunction(statement, self._scope)
            case ast.Return(value=value):
                raise _Jump(statement, value and self.attempt(self.evaluate, value))
            case ast.Break() | ast.Continue():
                raise _Jump(statement)
            case ast.Raise():
                raise _Jump(ast.Return(), UNKNOWN)
            case ast.Expr() | ast.Pass() | ast.Assert() | ast.AnnAssign():
                pass
            case _:
                raise UnknownValueError

    def _calls_helper(self, node: ast.expr) -> bool:
        """Return whether a node passes arguments to a user's function, which may change them."""
        if not (isinstance(node, ast.Call) and node.args and syntax.is_dotted_name(node.func)):
            return False
        function = self.attempt(self.evaluate, node.func)
        if type(function) is types.MethodType:
            function = function.__func__
        if type(function) is types.FunctionType:
            return owner_of(function.__code__.co_filename) is Owner.USER
        return type(function) is _NestedFunction

    def _run_loop(self, loop: ast.For | ast.While) -> None:
        scope = self._scope
        if isinstance(loop, ast.For):
            items = self._iterate(self.evaluate(loop.iter))
        else:
            items = iter(lambda: self._is_true(self.evaluate(loop.test)), False)
        outer = scope.loop
        # Records do not tell the value of a variable in one iteration, so it is read beforehand.
        for name in syntax.written_names(loop) - scope.variables.keys():
            self.reconcile([name], syntax.start(loop))
        scope.loop = outer or loop
        try:
            for item in items:
                if isinstance(loop, ast.For):
                    self._assign(loop.target, item)
                try:
                    self._run_block(loop.body)
                except _Jump as jump:
                    if isinstance(jump.statement, ast.Return):
                        raise
                    if isinstance(jump.statement, ast.Break):
                        return
            self._run_block(loop.orelse)
        finally:
            scope.loop = outer

    def enter(self, item: ast.withitem, stack: contextlib.ExitStack) -> None:
        """Enter a `with` item if it sets autograd's mode or autocast, and ignore any other."""
        node = item.context_expr
        manager = self.attempt(self.evaluate, node.func if isinstance(node, ast.Call) else node)
        if isinstance(node, ast.Call):
            manager = self.attempt(self.evaluate, node) if access.is_pure(manager) else UNKNOWN
        if isinstance(manager, (torch.autocast, *access.GRAD_MODES)) and access.is_plain(manager):
            stack.enter_context(copy.copy(manager))
        if item.optional_vars is not None:
            self._assign(item.optional_vars, UNKNOWN)

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(id=name):
                self._scope.variables[name] = value
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                items = list(self._iterate(value))
                for at, one in enumerate(targets):
                    if isinstance(one, ast.Starred):
                        stop = len(items) - len(targets) + at + 1
                        items[at:stop] = [items[at:stop]]
                for one, item in zip(targets, items, strict=True):
                    self._assign(one.value if isinstance(one, ast.Starred) else one, item)
            case ast.Attribute(value=owner, attr=name):
                instance = self.evaluate(owner)
                self._attributes[id(instance), name] = instance, value
            case ast.Subscript(value=owner, slice=index):
                container = self.evaluate(owner)
                key = self.evaluate(index)
                self._scope.line = target.lineno
                if access.is_container(container) and access.is_plain(key):
                    container[key] = value
                else:
                    self._call_pure(operator.setitem, [container, key, value], {})

    # Expressions

    def evaluate(self, node: ast.expr) -> Any:
        value = self._evaluate(node)
        if value is UNKNOWN:
            raise UnknownValueError
        return value

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name():
                return self._load(node)
            case ast.Attribute(value=owner, attr=name):
                return self._attribute(self.evaluate(owner), name, node)
            case ast.Subscript(value=owner, slice=index):
                return self._item(self.evaluate(owner), self.evaluate(index), node)
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(part and self.evaluate(part) for part in (lower, upper, step)))
            case ast.Call(func=func):
                return self._call_at(node, self.evaluate(func), *self.arguments(node))
            case ast.BinOp(left=left, op=op, right=right):
                return self._operate(node, op, self.evaluate(left), self.evaluate(right))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return not self._is_true(self.evaluate(operand))
            case ast.UnaryOp(op=op, operand=operand):
                return self._operate(node, op, self.evaluate(operand))
            case ast.BoolOp(op=op, values=[*first, last]):
                for value in map(self.evaluate, first):
                    if self._is_true(value) == isinstance(op, ast.Or):
                        return value
                return self.evaluate(last)
            case ast.Compare():
                return self._compare(node)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return self.evaluate(body if self._is_true(self.evaluate(test)) else orelse)
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, self.evaluate(value))
                return self._load(target)
            case ast.Tuple(elts=elements):
                return tuple(self._elements(elements))
            case ast.List(elts=elements):
                return self._elements(elements)
            case ast.Dict(keys=keys, values=values):
                return self._mapping(zip(keys, values, strict=True))
            case ast.ListComp(elt=element):
                return self._comprehension(node.generators, element)
            case ast.GeneratorExp(elt=element):
                return OwnIterator(self._comprehension(node.generators, element))
            case ast.DictComp(key=key, value=value):
                return dict(self._comprehension(node.generators, ast.Tuple([key, value])))
            case ast.Lambda():
                return _NestedFunction(node, self._scope)
        return UNKNOWN

    def _load(self, node: ast.Name) -> Any:
        name = node.id
        position = syntax.start(node)
        scope = self._scope
        while name not in scope.variables and scope.parent and not scope.is_local(name):
            scope = scope.parent
            position = syntax.start(scope.call) if scope.call else position
        if (value := scope.variables.get(name, UNKNOWN)) is not UNKNOWN:
            return value
        real = scope.observed(name, position)
        if not scope.is_local(name) and name not in scope.variables:
            if real is UNKNOWN and name in scope.code.co_freevars:
                real = scope.cells.get(name, UNKNOWN)
            elif real is UNKNOWN:
                real = scope.globals.get(name, vars(builtins).get(name, UNKNOWN))
            if (computed := self.load_outer(scope, name, real)) is not UNKNOWN:
                return computed
        return self._copy_variable(name, real, position, scope)

    def _copy_variable(
        self, name: str, real: Any, position: Position, scope: Scope | None = None
    ) -> Any:
        scope = scope or self._scope
        line = scope.last_assignment(name, position)
        return self._runtime.copy_of(
            real, name, f"{scope.code.co_filename}:{line}" if line else None
        )

    def _attribute(self, owner: Any, name: str, node: ast.expr) -> Any:
        if (id(owner), name) in self._attributes:
            return self._attributes[id(owner), name][1]
        if isinstance(owner, _Super):
            member = next(vars(base)[name] for base in owner.bases if name in vars(base))
            return self._bind(member, owner.instance, node)
        # A namedtuple can have the user's properties.
        if access.is_plain(owner) and not (isinstance(owner, dict) or is_namedtuple(type(owner))):
            self._scope.line = node.lineno
            return getattr(owner, name)
        try:
            member = access.static_attribute(owner, name)
        except AttributeError:
            if isinstance(owner, nn.Module) and type(owner).__getattr__ is nn.Module.__getattr__:
                raise
            if isinstance(owner, types.ModuleType):
                raise UnknownValueError from None
            return self._call(self._special_method(owner, "__getattr__", node), [name], {})
        is_inherited = any(vars(base).get(name) is member for base in type(owner).__mro__)
        if isinstance(owner, type) and not is_inherited:
            is_method = isinstance(member, classmethod | staticmethod)
            return member.__get__(None, owner) if is_method else self._runtime.copy_of(member, node)
        return (
            self._bind(member, owner, node) if is_inherited else self._runtime.copy_of(member, node)
        )

    def _bind(self, member: Any, owner: Any, node: ast.expr) -> Any:
        """Return a class's member as an attribute of its instance `owner`."""
        if isinstance(member, property):
            return self._call(member.fget, [owner], {})
        if isinstance(member, types.FunctionType | types.MethodDescriptorType | classmethod):
            return member.__get__(owner, type(owner))
        if isinstance(member, staticmethod):
            return member.__func__
        if type(member).__module__ in ("builtins", "_collections", "collections"):
            if hasattr(member, "__get__"):  # a slot, or a namedtuple's field
                member = member.__get__(owner, type(owner))
        elif hasattr(type(member), "__get__"):
            raise UnknownValueError
        return self._runtime.copy_of(member, node)

    def _special_method(self, owner: Any, name: str, node: ast.expr) -> Any:
        for base in type(owner).__mro__:
            if name in vars(base):
                return self._bind(vars(base)[name], owner, node)
        raise AttributeError(name)

    def _item(self, owner: Any, key: Any, node: ast.expr) -> Any:
        self._scope.line = node.lineno
        if not access.is_plain(key):
            raise UnknownValueError
        if (items := access.items_of(owner)) is not None and len(items) <= access.MAX_ITEMS:
            # The outputs of transformers are dicts that can be indexed like tuples.
            is_by_position = type(owner) is not dict and isinstance(key, int) and key not in items
            return list(items.values())[key] if is_by_position else items[key]
        if access.is_container(owner) or access.is_plain(owner):
            return owner[key]
        if type(owner) in access.MODULE_CONTAINERS:
            return owner[key]
        return self._call(self._special_method(owner, "__getitem__", node), [key], {})

    def _operate(self, node: Any, op: ast.AST, *operands: Any, in_place: bool = False) -> Any:
        self._scope.line = node.lineno
        function = getattr(operator, f"__{'i' * in_place}{_OPERATORS[type(op)]}__")
        return self._call_pure(function, list(operands), {})

    def _compare(self, node: ast.Compare) -> Any:
        left = self.evaluate(node.left)
        result: Any = True
        for op, operand in zip(node.ops, node.comparators, strict=True):
            if not self._is_true(result):
                break
            right = self.evaluate(operand)
            if isinstance(op, ast.Is | ast.IsNot):
                result = (left is right) == isinstance(op, ast.Is)
            elif isinstance(op, ast.In | ast.NotIn):
                keys = right if (items := access.items_of(right)) is None else list(items)
                result = self._call_pure(operator.contains, [keys, left], {})
                result = result == isinstance(op, ast.In)
            else:
                result = self._operate(node, op, left, right)
            left = right
        return result

    def _is_true(self, value: Any) -> bool:
        has_own_test = hasattr(type(value), "__bool__") or hasattr(type(value), "__len__")
        if has_own_test and not access.is_container(value) and not access.is_plain(value):
            raise UnknownValueError
        return bool(value)

    def _iterate(self, value: Any) -> Iterator[Any]:
        is_own = type(value) in (OwnIterator, *access.MODULE_CONTAINERS)
        if not (is_own or access.is_container(value) or access.is_plain(value)):
            raise UnknownValueError
        yield from value

    def _elements(self, nodes: list[ast.expr]) -> list[Any]:
        """Evaluate the items of a list or the arguments of a call. Some may be unknown."""
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self._iterate(self.evaluate(node.value))
            else:
                items.append(self.attempt(self.evaluate, node))
        return items

    def _mapping(self, pairs: Iterable[tuple[Any, ast.expr]]) -> dict[Any, Any]:
        """Evaluate keys and values. A key is a node, a keyword's name, or None for `**value`."""
        mapping: dict[Any, Any] = {}
        for key, node in pairs:
            if key is not None:
                name = key if isinstance(key, str) else self.evaluate(key)
                mapping[name] = self.attempt(self.evaluate, node)
            elif (items := access.items_of(self.evaluate(node))) is not None:
                mapping |= items
            else:
                raise UnknownValueError
        return mapping

    def _comprehension(self, clauses: list[ast.comprehension], element: ast.expr) -> list[Any]:
        scope = self._scope
        clause = clauses[0]
        names = {one.id for one in ast.walk(clause.target) if isinstance(one, ast.Name)}
        hidden = {name: scope.variables[name] for name in names if name in scope.variables}
        results = []
        try:
            for item in self._iterate(self.evaluate(clause.iter)):
                if item is UNKNOWN:  # or its name would be looked up in the records
                    raise UnknownValueError
                self._assign(clause.target, item)
                if all(self._is_true(self.evaluate(test)) for test in clause.ifs):
                    rest = clauses[1:]
                    results += (
                        self._comprehension(rest, element) if rest else [self.evaluate(element)]
                    )
        finally:
            scope.variables = {k: v for k, v in scope.variables.items() if k not in names} | hidden
        return results

    # Calls

    def arguments(self, call: ast.Call) -> Arguments:
        """Evaluate a call's arguments. If even their number is unknown, give one unknown one."""
        args = self.attempt(self._elements, call.args)
        kwargs = self.attempt(self._mapping, ((one.arg, one.value) for one in call.keywords))
        return ([], {"*": UNKNOWN}) if args is UNKNOWN or kwargs is UNKNOWN else (args, kwargs)

    def _call_at(self, node: ast.Call, function: Any, args: list[Any], kwargs: Any) -> Any:
        scope = self._scope
        scope.line = syntax.line_of(node)
        scope.call = node
        if function is getattr or function is hasattr:
            return self._attribute_by_name(node, function, *args)
        if function is super:
            names = "__class__", scope.code.co_varnames[0]
            kind, instance = args or [
                self._load(ast.copy_location(ast.Name(n), node)) for n in names
            ]
            bases = type(instance).__mro__
            return _Super(instance, bases[bases.index(kind) + 1 :])
        return self._call(function, args, kwargs)

    def _attribute_by_name(
        self, node: ast.Call, function: Any, owner: Any, name: str, *default: Any
    ) -> Any:
        if owner is UNKNOWN:
            raise UnknownValueError
        try:
            value = self._attribute(owner, name, node)
        except AttributeError:
            return False if function is hasattr else default[0]
        return True if function is hasattr else value

    def _call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, _NestedFunction):
            parent = function.parent
            scope = Scope(parent.code, function.node, parent.globals)
            scope.parent = parent
            defaults = functools.partial(self.attempt, self.evaluate)
            scope.variables = _bind_arguments(function.node.args, args, kwargs, defaults)
            return self.run_function(scope)
        if isinstance(function, nn.Module):
            return self._call_module(function, args, kwargs)
        if type(function) is functools.partial:
            first, keywords = self._runtime.copy_of((function.args, function.keywords), "a partial")
            inner = self._runtime.copy_of(function.func, "a partial")
            return self._call(inner, [*first, *args], keywords | kwargs)
        if function is isinstance and args[0] is not UNKNOWN:
            return issubclass(type(args[0]), args[1])
        if access.is_container_method(function) or (
            any(function is one for one in (len, zip, enumerate, list, tuple, reversed))
            and all(access.is_container(arg) or type(arg) is OwnIterator for arg in args)
        ):
            result = function(*args, **kwargs)
            return _owned(result) if isinstance(function, type) else result
        if access.is_pure(function):
            return self._call_pure(function, args, kwargs)
        if type(function) is types.MethodType:
            if isinstance(function.__self__, torch.amp.GradScaler):  # only unscaled faults count
                return args[0] if function.__name__ == "scale" else UNKNOWN
            if not isinstance(function.__self__, type):
                owner = self._runtime.copy_of(function.__self__, "self")
                return self._call_source(function.__func__, [owner, *args], kwargs)
        elif not isinstance(function, type | types.FunctionType | types.BuiltinFunctionType):
            method = self._special_method(function, "__call__", self._scope.call)  # type: ignore[arg-type]
            return self._call(method, args, kwargs) if type(method) is types.MethodType else UNKNOWN
        result = self.attempt(self._call_source, function, args, kwargs)
        return self._call_in_child(function, args, kwargs) if result is UNKNOWN else result

    @ignore_float_errors
    def _call_pure(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not access.is_plain((args, kwargs)):
            raise UnknownValueError
        return _owned(function(*args, **kwargs))

    def _call_in_child(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Really call a function of tensors, if this is a child that side effects cannot leave."""
        if not self._runtime.is_child or not tensor_leaves((args, kwargs)):
            raise UnknownValueError
        return self._call_pure(function, args, kwargs)

    def _call_module(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        module = wrapped_module(module) or module
        if self._runtime.is_watched(module):
            return self._runtime.call_model(module, args, kwargs)
        if first_custom_module(module) is None:
            return self._call_pure(module, args, kwargs)
        forward = self._attribute(module, "forward", self._scope.call)  # type: ignore[arg-type]
        result = self.attempt(self._call, forward, args, kwargs)
        return self._call_in_child(module, args, kwargs) if result is UNKNOWN else result

    def _call_source(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if type(function) is types.MethodType:  # of a class
            return self._call_source(function.__func__, [function.__self__, *args], kwargs)
        function = dynamo.uncompiled(function) if type(function) is types.FunctionType else None
        if type(function) is not types.FunctionType or function.__code__.co_flags & _NOT_A_FUNCTION:
            raise UnknownValueError
        code = function.__code__
        node = self._sources.definition(code, function.__globals__)
        if not isinstance(node, ast.FunctionDef | ast.Lambda):
            raise UnknownValueError
        scope = Scope(code, node, function.__globals__, self._runtime.records_of_callee(code))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            scope.cells[name] = self.attempt(getattr, cell, "cell_contents")
        scope.variables = self.bind(function, node, args, kwargs)
        return self.run_function(scope)

    def bind(
        self, function: Any, node: ast.FunctionDef | ast.Lambda, args: list[Any], kwargs: Any
    ) -> dict[str, Any]:
        """Return the parameters of a call of a real function, by name."""
        signature = node.args
        defaults = dict(zip(signature.defaults, function.__defaults__ or (), strict=True))
        for name, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True):
            if default is not None:
                defaults[default] = function.__kwdefaults__[name.arg]
        return _bind_arguments(
            signature, args, kwargs, lambda n: self._runtime.copy_of(defaults[n], n)
        )


def _bind_arguments(
    signature: ast.arguments,
    args: list[Any],
    kwargs: dict[str, Any],
    default_of: Callable[[ast.expr], Any],
) -> dict[str, Any]:
    names = [one.arg for one in (*signature.posonlyargs, *signature.args)]
    bound = dict(zip(names, args, strict=False))
    if "*" in kwargs:  # only `self`, if anything, is known
        return bound
    keywords = [one.arg for one in signature.kwonlyargs]
    bound |= {name: value for name, value in kwargs.items() if name in (*names, *keywords)}
    for name, default in (
        *zip(reversed(names), reversed(signature.defaults), strict=False),
        *zip(keywords, signature.kw_defaults, strict=True),
    ):
        if name not in bound and default is not None:
            bound[name] = default_of(default)
    if signature.vararg:
        bound[signature.vararg.arg] = tuple(args[len(names) :])
    if signature.kwarg:
        bound[signature.kwarg.arg] = {
            k: v for k, v in kwargs.items() if k not in (*names, *keywords)
        }
    return bound


def _owned(result: Any) -> Any:
    """Mark an iterator over plain values as one that may be consumed."""
    return OwnIterator(result) if isinstance(result, Iterator) else result
