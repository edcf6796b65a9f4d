"""Infers from the autograd graph what each layer outputs and feeds, even in functional calls."""

from typing import Any

import torch
from torch import Tensor

from tensorvitals.capture.autograd.walk import RESHAPING, Node, op, operands, walk

_MARK = "tensorvitals.layer"
_MAX_NODES = 20_000
_NEARBY = 32  # nodes
_SQUASHING = {"Tanh": "tanh", "Sigmoid": "sigmoid"}
# A router picks some of its gates, and may normalise them.
_SELECTING = RESHAPING | {"Topk", "Max", "Gather", "Scatter", "Div"}
_SCORING = RESHAPING | {"Add", "Cat", "Div", "MaskedFill", "Mul", "Neg", "Where"}


class LayerRoles:
    """Finds the layers that end in, or feed, a tanh, a sigmoid, a gate or attention scores."""

    def __init__(self) -> None:
        self._float16: set[str] = set()
        self._gives: dict[str, str] = {}
        self._feeds: dict[str, str] = {}
        self._gates: set[str] = set()

    def saw_output(self, name: str, tensor: Tensor, mark: bool) -> None:
        if tensor.dtype == torch.float16:
            self._float16.add(name)
        # The name goes on the node, since holding the node would keep its graph alive.
        node: Node = tensor.grad_fn if mark else None
        if node is not None and _MARK not in node.metadata:
            node.metadata[_MARK] = name
            if op(node) in _SQUASHING:
                self._gives[name] = _SQUASHING[op(node)]

    def trace(self, roots: list[Node]) -> None:
        for node in walk(roots, _MAX_NODES):
            name = op(node)
            if name in _SQUASHING:
                layer = _layer(operands(node)[0])
                if layer is not None and self._gives.get(_layer(node) or "") is None:
                    self._feeds[layer] = _SQUASHING[name]
            elif name == "Mul":
                self._trace_gates(operands(node))
            elif name.startswith("ScaledDotProduct"):
                self._trace_attention([child for child, _ in node.next_functions[:2] if child])
            elif name in ("Softmax", "SafeSoftmax"):
                for scores in walk(operands(node), _NEARBY, lambda node: op(node) in _SCORING):
                    if op(scores) in ("Bmm", "Baddbmm"):
                        self._trace_attention(operands(scores))

    def describe(self) -> dict[str, Any]:
        gives = dict(self._gives)
        feeds = dict(self._feeds)
        gates = sorted(self._gates)
        return {"float16": sorted(self._float16), "gives": gives, "feeds": feeds, "gates": gates}

    def _trace_gates(self, factors: list[Node]) -> None:
        for node in walk(factors, _NEARBY, lambda node: op(node) in _SELECTING):
            if op(node) == "Sigmoid":
                self._gates.update(filter(None, map(_layer, [node, *operands(node)])))

    def _trace_attention(self, queries_and_keys: list[Node]) -> None:
        def enters(node: Node) -> bool:
            return op(node) in _SCORING and _layer(node) is None

        for node in walk(queries_and_keys, _NEARBY, enters):
            if (layer := _layer(node)) is not None:
                self._feeds[layer] = "attention"


def _layer(node: Node) -> str | None:
    name: str | None = node.metadata.get(_MARK)
    return name
