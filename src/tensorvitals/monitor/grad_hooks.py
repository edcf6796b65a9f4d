"""Computes the arguments of a full backward hook from hooks on the autograd graph's nodes.

A full backward hook wraps a module's inputs and outputs, which forbids in-place ops on them and
changes the order in which gradients are summed. Here an input's gradient is instead the sum of what
the nodes created during the call send to it.
"""

import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from tensorvitals.capture.autograd.walk import Node, op, operands, walk
from tensorvitals.monitor.hooks import Hook
from tensorvitals.monitor.ordering import BackwardCollector, CallGradients, MonitoredCall
from tensorvitals.monitor.views import ViewGeometry
from tensorvitals.torch_internals import (
    base_of,
    is_func_wrapper,
    is_hook_table,
    next_node_number,
    node_number,
    version_of,
)
from tensorvitals.torch_internals.monitoring import split_history
from tensorvitals.torch_internals.pytree import tensor_leaves

Edge = tuple[Node, int]  # a node, and which of its op's results

_clock = itertools.count()
_LEAF = 2**64  # above every node's number


class _Input:
    """An argument as it was before the forward, which may change it in place."""

    def __init__(self, position: int, tensor: Tensor) -> None:
        self.position = position
        self.tensor = tensor
        self.edge = _edge(tensor)
        self._version = version_of(tensor)
        base = base_of(tensor)
        self.base = tensor if base is None else base
        self._base_edge = _edge(self.base)
        device = tensor.device.type
        self._has_cached_cast = (
            tensor.is_leaf
            and torch.amp.is_autocast_available(device)
            and torch.is_autocast_enabled(device)
        )

    def is_at(self, edge: Edge) -> bool:
        if self.edge[0] is None:
            return getattr(edge[0], "variable", None) is self.tensor
        return edge == self.edge

    def is_cast_by(self, node: Node) -> bool:
        """Return whether `node` may be the cast of this input that autocast caches and reuses."""
        return self._has_cached_cast and op(node) == "ToCopy" and self.is_at((operands(node)[0], 0))

    def is_behind(self, edge: Edge) -> bool:
        """Return whether `edge` leads to this view's base, where in-place ops send its gradient."""
        return edge == self._base_edge and version_of(self.tensor) != self._version


class GradHookInstaller:
    """Calls `hook(module, grad_input, grad_output)` for each call of one module."""

    def __init__(self, hook: Hook, collector: BackwardCollector, with_inputs: bool) -> None:
        self._hook = hook
        self._collector = collector
        self._with_inputs = with_inputs
        self._entered: dict[int, list[tuple[int, list[_Input], int]]] = {}  # by thread

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        inputs = [_Input(position, tensor) for position, tensor in _requiring_grad(args)]
        entry = next(_clock), inputs, next_node_number()
        self._entered.setdefault(threading.get_ident(), []).append(entry)

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        entered = self._entered.get(threading.get_ident())
        if not entered:  # an earlier pre-hook raised
            return
        priority, inputs, first_node = entered.pop()
        results = output if isinstance(output, tuple) else tuple(tensor_leaves(output))
        outputs = _requiring_grad(results)
        if not outputs:
            return
        last_node = next_node_number() - 1
        for _, tensor in outputs:
            # The module may have used its own output, as a neuron's reset uses its spikes.
            node = tensor.grad_fn
            if node and base_of(tensor) is None and first_node <= node_number(node) < last_node:
                split_history(tensor)
        inputs_wanted = inputs if self._with_inputs else []
        report = self._reporter(module, args, len(results), bool(inputs_wanted))
        # With no gradient to wait for, a full backward hook fires as soon as the output's comes.
        call = MonitoredCall(priority if inputs else next(_clock), first_node, report)
        for position, tensor in outputs:
            self._hook_output(call, position, tensor, inputs_wanted)
        if inputs_wanted:
            self._hook_consumers(call, tensor_leaves(output) + _state(module), inputs_wanted)

    def _reporter(
        self, module: nn.Module, args: tuple[Any, ...], results: int, with_inputs: bool
    ) -> Hook:
        # A stateful module holds its graph, and the garbage collector cannot see cycles through a
        # graph.
        reference = weakref.ref(module)
        count = len(args)
        kinds = {
            position: (value.shape, value.dtype, value.device)
            for position, value in enumerate(args if with_inputs else ())
            if isinstance(value, Tensor) and not value.is_nested
        }

        def report(got: CallGradients) -> None:
            if not got.outputs or (with_inputs and not got.inputs):
                return
            for position, (shape, dtype, device) in kinds.items():
                if position not in got.inputs:
                    got.inputs[position] = torch.zeros(shape, dtype=dtype, device=device)
            grad_input = tuple(map(got.inputs.get, range(count)))
            self._hook(reference(), grad_input, tuple(map(got.outputs.get, range(results))))

        return report

    def _hook_output(
        self, call: MonitoredCall, position: int, tensor: Tensor, inputs: list[_Input]
    ) -> None:
        edge = _edge(tensor)
        node, index = edge
        passed = [one.position for one in inputs if one.tensor is tensor and one.edge == edge]
        number = node_number(node) if node else _LEAF

        def arrived(gradient: Tensor | None) -> None:
            def store(got: CallGradients) -> None:
                got.hooks_fired += 1
                got.outputs[position] = gradient
                for same in passed:
                    got.add_input(same, gradient)

            self._collector.update(call, number, store)

        call.hooks += 1
        if node is None:
            _hook_leaf_once(tensor, arrived)
            return
        node.register_prehook(lambda gradients: arrived(gradients[index]))
        base = base_of(tensor)
        if base is not None and base.grad_fn is not None and ViewGeometry.fits(tensor, base):
            self._hook_base(call, position, tensor, base, inputs)

    def _hook_base(
        self, call: MonitoredCall, position: int, view: Tensor, base: Tensor, inputs: list[_Input]
    ) -> None:
        """Also hook a view's base, as a later in-place op drops the view's node from the graph."""
        node, index = _edge(base)
        number = node_number(node)
        geometry = ViewGeometry(view, base)
        is_older = number < call.first_node  # so no node of this call is left to run
        shared = [
            (i.position, ViewGeometry(i.tensor, base))
            for i in inputs
            if is_older and i.base is base
        ]
        call.hooks += 1

        def arrived(gradients: tuple[Tensor | None, ...]) -> None:
            def store(got: CallGradients) -> None:
                got.hooks_fired += 1
                gradient = gradients[index]
                if position in got.outputs or gradient is None or not geometry.was_modified():
                    return
                got.hooks_fired += 1
                got.outputs[position] = geometry.extract(gradient)
                for same, own in shared:
                    got.inputs[same] = own.extract(gradient)

            self._collector.update(call, number, store)

        node.register_prehook(arrived)

    def _hook_consumers(
        self, call: MonitoredCall, results: list[Tensor], inputs: list[_Input]
    ) -> None:
        """Hook the call's nodes that send a gradient to one of its inputs."""
        roots = list(dict.fromkeys(t.grad_fn for t in results if t.grad_fn is not None))
        # Autocast casts a leaf once for all calls, so the cast's node has the gradient of them all.
        # This call's part is what its own nodes send to the cast. A cast that is itself a result
        # or an argument was made by the user's code, and is not cached.
        explicit = {*roots, *(one.edge[0] for one in inputs)}
        for node in _nodes_since(call.first_node, roots):
            if node in explicit or not any(one.is_cast_by(node) for one in inputs):
                self._hook_inputs(call, node, inputs, explicit)

    def _hook_inputs(
        self, call: MonitoredCall, node: Node, inputs: list[_Input], explicit: set[Node]
    ) -> None:
        # Each route: an operand's index, the argument's position, and how to convert the gradient.
        routes: list[tuple[int, int, Callable[[Tensor], Tensor] | None]] = []
        for index, edge in enumerate(node.next_functions):
            for one in inputs if edge[0] is not None else ():
                if one.is_at(edge):
                    routes.append((index, one.position, None))
                elif one.is_cast_by(edge[0]) and edge[0] not in explicit:
                    cast_back = methodcaller("to", one.tensor.device, one.tensor.dtype)
                    routes.append((index, one.position, cast_back))
                elif one.is_behind(edge) and ViewGeometry.fits(one.tensor, one.base):
                    routes.append((index, one.position, ViewGeometry(one.tensor, one.base).extract))
        if not routes:
            return
        number = node_number(node)

        def sent(gradients: tuple[Tensor | None, ...], _: object) -> None:
            def store(got: CallGradients) -> None:
                got.hooks_fired += 1
                for index, position, convert in routes:
                    if (gradient := gradients[index]) is not None:
                        got.add_input(position, convert(gradient) if convert else gradient)

            self._collector.update(call, number, store)

        call.hooks += 1
        node.register_hook(sent)


def _edge(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def _requiring_grad(values: tuple[Any, ...]) -> list[tuple[int, Tensor]]:
    return [
        (position, value)
        for position, value in enumerate(values if torch.is_grad_enabled() else ())
        if isinstance(value, Tensor) and value.requires_grad and not is_func_wrapper(value)
    ]


def _hook_leaf_once(leaf: Tensor, hook: Hook) -> None:
    """Hook a leaf for one backward only, since a leaf and its hooks outlive the graph."""

    def once(gradient: Tensor) -> None:
        handle.remove()
        hook(gradient)

    handle = leaf.register_hook(unserializable_hook(once))


def _state(module: nn.Module) -> list[Tensor]:
    """Return the tensors that a module keeps, through which an input can also reach the loss."""
    attributes = (item for inner in module.modules() for item in vars(inner).items())
    return tensor_leaves([value for name, value in attributes if not is_hook_table(name)])


def _nodes_since(first_node: int, roots: list[Node]) -> Iterator[Node]:
    def is_new(node: Node) -> bool:
        return node_number(node) >= first_node

    return filter(is_new, walk(roots, sys.maxsize, is_new))
