"""Finds weights that the main loss reaches only through a constant, and routers that it skips."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorvitals.capture.autograd import loss_terms
from tensorvitals.capture.autograd.saved_values import saved
from tensorvitals.capture.autograd.walk import (
    RESHAPING,
    Node,
    builtin_op,
    first_operand,
    is_builtin,
    operands,
    source_of,
    walk,
)
from tensorvitals.capture.backends import Backend, Number
from tensorvitals.torch_internals import result_shape
from tensorvitals.torch_internals.saved import saved_setting

_MAX_NODES = 50_000
_MAX_TERMS = 256
_STEPWISE = frozenset({"Ceil", "Floor", "Round", "Sign", "Trunc"})
_SELECTING = frozenset({"Gather", "IndexPut", "MaskedFill", "Max", "Scatter", "Topk", "Where"})
_SUMMING = frozenset({"LinalgVectorNorm", "Logsumexp", "Norm", "Sum"})
_CONVERTING = frozenset({"Alias", "Clone", "Expand", "Squeeze", "ToCopy", "Unsqueeze", "View"})
_ADDING_EPS = _CONVERTING | {"Add", "Clamp", "ClampMin"}
_BALANCING = frozenset({"Dot", "MseLoss", "Mul", "Pow", "Std", "Sub", "Var"})


@dataclass
class Paths:
    """A graph reduced to numbers, so that it can be judged after backward has freed it."""

    children: list[list[int]]
    weights: dict[int, tuple[str, int]]  # the name and size at each leaf that is a weight matrix
    terms: list[int]
    blocks: dict[int, tuple[str, Number]]  # the cause at each suspect node, and whether it holds
    balancing: set[int]  # the nodes by which a balancing loss or a z-loss reads a router

    def blocked(self) -> dict[str, Any] | None:
        """Return the data of a `blocked_path` fact, if any. Call this through `after_sync`."""
        closed = {node: cause for node, (cause, holds) in self.blocks.items() if float(holds)}
        if not (closed or self.balancing):
            return None
        # The main loss is the term that depends on most of the model.
        sizes = {term: self._size(self._reach([term], ())) for term in self.terms}
        largest = max(sizes.values())
        main = [term for term in sizes if sizes[term] == largest]
        live = self._reach(main, closed)
        starved = self._reach(main, ()).intersection(self.weights) - live
        if live.isdisjoint(self.weights):
            return None
        if not starved:
            return self._only_balanced(main)
        first = min(starved)  # nearest to the loss
        cause = next(closed[n] for n in closed if n in live and first in self._reach([n], ()))
        others = self._reach([term for term in self.terms if term not in main], closed)
        return {
            "cause": cause,
            "weights": [self.weights[leaf][0] for leaf in sorted(starved)],
            "has_auxiliary": first in others,
        }

    def _only_balanced(self, main: list[int]) -> dict[str, Any] | None:
        """Find a router behind an argmax. A value head or a probe has a loss for each sample."""
        trained = self._reach(main, ()) | self._reach(self.terms, self.balancing)
        if not (starved := self._reach(self.terms, ()).intersection(self.weights) - trained):
            return None
        names = [self.weights[leaf][0] for leaf in sorted(starved)]
        return {"cause": "balanced", "weights": names, "has_auxiliary": True}

    def _size(self, nodes: set[int]) -> int:
        return sum(size for leaf, (_, size) in self.weights.items() if leaf in nodes)

    def _reach(self, starts: list[int], closed: Iterable[int]) -> set[int]:
        stops = set(closed)
        reached = set(starts)
        pending = list(starts)
        while pending:
            if (node := pending.pop()) not in stops:
                pending += (fresh := set(self.children[node]) - reached)
                reached |= fresh
        return reached


def trace(roots: list[Node], names: Mapping[int, str], backend: Backend) -> Paths | None:
    """Return the graph's paths, or None if it is too large. Run this under `unobserved()`.

    `names` has the name of each parameter, by its id.
    """
    nodes = list(walk(roots, _MAX_NODES))
    terms = loss_terms.terms(roots)
    if len(nodes) == _MAX_NODES or not terms:
        return None
    number = {node: at for at, node in enumerate(nodes)}
    paths = Paths([], {}, [], {}, set())
    for at, node in enumerate(nodes):
        children = operands(node)
        if not is_builtin(node):
            # MoE libraries attach the balancing loss to a layer's output with a custom function.
            attached = [c for c in children[1:] if operands(c) and loss_terms.is_scalar(c)]
            if not loss_terms.is_scalar(node):
                terms += attached
                children = [child for child in children if child not in attached]
        paths.children.append([number[child] for child in children])
        if builtin_op(node) == "AccumulateGrad":
            if id(weight := node.variable) in names and weight.dim() > 1:
                paths.weights[at] = names[id(weight)], weight.numel()
        elif block := _block(node):
            paths.blocks[at] = block[0], backend.number(block[1])
        if builtin_op(node) in _BALANCING:
            pooled = (source_of(child) for child in children)
            paths.balancing.update(number[one] for one in pooled if _reads_router(one, node))
    paths.terms = [number[term] for term in terms]
    return paths if len(terms) <= _MAX_TERMS else None


def _reads_router(node: Node, user: Node) -> bool:
    """Detect probabilities that are averaged over the samples, or a squared logsumexp."""
    if builtin_op(node) == "Logsumexp":
        return builtin_op(user) == "Pow"
    if builtin_op(node) not in ("Mean", "Sum"):
        return False
    source = source_of(first_operand(node), RESHAPING | {"Cat", "Div"})
    if builtin_op(source) not in ("Sigmoid", "Softmax"):
        return False
    before = result_shape(source) or ()
    after = result_shape(node) or ()
    # One value is left for each expert, in the batch or in each of its sequences.
    is_pooled = before[-1:] == after[-1:] != (1,) and math.prod(after) < math.prod(before)
    return is_pooled and (math.prod(after[:-1]) == 1 or builtin_op(user) == "Mul")


def _block(node: Node) -> tuple[str, Tensor | float] | None:
    """Return why a node may pass no gradient, and a number that is 1 if it passes none."""
    name = builtin_op(node)
    if name in _STEPWISE:
        return "rounded", 1.0
    if name in ("Softmax", "LogSoftmax"):
        return _softmax_of_one(node)
    if name not in ("Add", "Div", "Sub") or len(pair := operands(node)) != 2:
        return None
    if name == "Add":
        return ("cancelled", 1.0) if _cancels(node, *pair) or _cancels(node, *pair[::-1]) else None
    return _normalized_alone(node, *pair)


def _cancels(total: Node, value: Node, other: Node) -> bool:
    """Detect `x + (q - x)`, with a q that needs no gradient."""
    return (
        builtin_op(other) == "Sub"
        and other.next_functions == ((None, 0), (value, 0))
        and (value, 0) in total.next_functions
        and saved_setting(total, "alpha") == saved_setting(other, "alpha") == 1
    )


def _softmax_of_one(node: Node) -> tuple[str, Tensor | float] | None:
    # Attention over a single key is legitimate, so only a selection of scores counts.
    shape = result_shape(node)
    if not shape or builtin_op(source_of(first_operand(node))) not in _SELECTING:
        return None
    if builtin_op(source_of(first_operand(node), RESHAPING | _SELECTING | {"Div", "Mul"})) == "Bmm":
        return None
    size = shape[saved_setting(node, "dim")]
    if size == 1:
        return "softmax", 1.0
    if (
        builtin_op(node) == "Softmax"
        and len(shape) <= 3
        and (result := saved(node, "result")) is not None
    ):
        return "softmax", (result.count_nonzero() == result.numel() // size).float()
    return None


def _normalized_alone(node: Node, value: Node, total: Node) -> tuple[str, Tensor | float] | None:
    """Detect `w / w.sum()`, or its logarithm, where each sum has a single term."""
    while builtin_op(total) in _ADDING_EPS and len(operands(total)) == 1:
        total = operands(total)[0]
    if builtin_op(total) not in _SUMMING or (builtin_op(total) == "Logsumexp") != (
        builtin_op(node) == "Sub"
    ):
        return None
    if source_of(first_operand(total), _CONVERTING) is not source_of(value, _CONVERTING):
        return None
    numerator = saved(node, "self")
    denominator = saved(node, "other")
    if numerator is None or denominator is None:
        before = result_shape(*total.next_functions[0])
        after = result_shape(total)
        if before is None or after is None:
            return None
        return "normalized", float(math.prod(before) == math.prod(after))
    if numerator.numel() > 2**24:
        return None  # activations, and not routing weights
    is_alone = numerator.count_nonzero() == denominator.numel()
    # The denominator may have a constant that is more than an epsilon, as in `w / (1 + w.sum())`.
    ratio = numerator.abs().sum(dtype=torch.float32) / denominator.abs().sum(dtype=torch.float32)
    return "normalized", (is_alone & ((ratio - 1).abs() < 1e-3)).float()
