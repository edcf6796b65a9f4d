"""Recognises a mixture of experts from its structure, and finds the routing in one of its calls."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tensorvitals.capture.autograd.saved_values import constant_factor, saved
from tensorvitals.capture.autograd.walk import Node, builtin_op, operands, source_of, walk
from tensorvitals.capture.probes.base import MAX_SLOTS
from tensorvitals.torch_internals import own_parameters, result_shape
from tensorvitals.torch_internals.saved import saved_setting, saved_tensors

_COUNTS = ("num_experts", "n_experts", "num_local_experts", "n_routed_experts")
_MAX_SHARED = 2  # experts at either end of a list, which the router does not score
_MAX_ROUTER_MODULES = 16
_MAX_NODES = 512  # between the mixture's output and its router
_MAX_ROUTER_NODES = 32  # between the choice and the router's weight
_PRODUCTS = ("Mm", "Addmm", "Bmm")


@dataclass
class Mixture:
    """A module that may be a mixture of experts. Only a call can confirm it.

    Attributes:
        routers: The possible routers by their names in the module, each with its number of experts.
            A router is a child, or a parameter of the module itself.
        experts: The experts, if they are a list of modules.
        is_only_a_list: Whether nothing but that list suggests that it has experts.
    """

    routers: dict[str, int]
    experts: list[nn.Module]
    is_only_a_list: bool


@dataclass
class Call:
    """What a router and the experts have returned so far, in one call of a mixture."""

    router: str
    outputs: dict[str, list[Tensor]] = field(default_factory=dict)  # by the router's modules
    rows: dict[int, int] = field(default_factory=dict)  # of each expert's input


class Choice(NamedTuple):
    """The chosen experts, as `indices` of shape (tokens, k) or as a mask of (tokens, experts)."""

    tensor: Tensor
    is_mask: bool = False


def find_mixture(module: nn.Module) -> Mixture | None:
    """Look for several experts, and beside them a weight that gives a score for each."""
    if isinstance(module, nn.Sequential | nn.ModuleList):
        return None
    children = dict(module.named_children())
    if not children and len(own_parameters(module)) < 2:
        return None
    experts = max(_expert_lists(module), key=len, default=[])
    holders = [module, *children.values()]
    stated = {
        *(count for holder in holders for count in _stack_heights(holder)),
        *(n for holder in holders for key in _COUNTS if type(n := vars(holder).get(key)) is int),
    }
    listed = range(len(experts) - _MAX_SHARED, len(experts) + 1)
    if not (counts := {count for count in (*stated, *listed) if 2 <= count <= MAX_SLOTS}):
        return None
    routers: dict[str, int] = {}
    for name, child in children.items():
        parts = list(islice(child.modules(), _MAX_ROUTER_MODULES + 1))
        if len(parts) <= _MAX_ROUTER_MODULES and not any(map(_holds_experts, parts)):
            widths = [width for part in parts for width in score_widths(part) if width in counts]
            routers |= {name: widths[-1]} if widths else {}
    if not routers and (experts or any(map(_stack_heights, holders))):
        for name, weight in own_parameters(module).items():
            is_matrix = weight is not None and not is_lazy(weight) and weight.ndim == 2
            if is_matrix and (widths := list(counts.intersection(weight.shape))):
                routers[name] = min(widths)
    return Mixture(routers, experts, not stated) if routers else None


def score_widths(module: nn.Module) -> list[int]:
    """Return how many scores the module's own weights could give."""
    if isinstance(module, nn.Linear):  # its weight may be flattened or quantized
        return [module.out_features]
    if isinstance(module, nn.Embedding):
        return [module.embedding_dim]
    matrices = [weight for weight in _weights(module) if weight.ndim == 2]
    return [size for weight in matrices for size in sorted(weight.shape, reverse=True)]


def _weights(module: nn.Module) -> list[Tensor]:
    return [w for w in module.parameters(recurse=False) if not is_lazy(w)]


def _stack_heights(module: nn.Module) -> list[int]:
    """Return the number of matrices in each weight that is a stack of them."""
    weights = [] if "kernel_size" in vars(module) else _weights(module)
    return [len(weight) for weight in weights if weight.ndim == 3 and min(weight.shape) > 1]


def _holds_experts(module: nn.Module) -> bool:
    return bool(_stack_heights(module)) or isinstance(module, nn.ModuleList)


def _expert_lists(module: nn.Module) -> Iterator[list[nn.Module]]:
    """Yield the lists of modules, mostly of one class, that are children or all that one holds."""
    for child in module.children():
        inner = list(child.children())
        holder = inner[0] if len(inner) == 1 and not own_parameters(child) else child
        if isinstance(holder, nn.ModuleList | nn.ModuleDict):
            items = list(holder.children())
            kinds = [type(item) for item in items]
            is_uniform = len(items) > 1 and kinds.count(kinds[len(kinds) // 2]) > len(kinds) // 2
            if is_uniform and any(True for _ in holder.parameters()):
                yield items


def returned_choice(call: Call, experts: int) -> Choice | None:
    """Return the choice that the router returned, with a weight for each chosen expert."""
    for tensors in call.outputs.values():
        shapes = [tensor.shape for tensor in tensors if tensor.is_floating_point()]
        scored = [shape[:-1] for shape in shapes if shape[-1] == experts]
        choices = [t for t in tensors if not t.is_floating_point() and t.shape in shapes]
        if len(choices) != 1:
            continue
        (choice,) = choices
        if choice.shape in scored or choice.ndim == 1:
            return Choice(choice.reshape(-1, 1))
        if choice.dtype == torch.bool and choice.shape[-1] == experts:
            return Choice(choice, is_mask=True)
        if choice.shape[-1] < experts:  # with as many, it may be indices or a one-hot mask
            return Choice(choice)
    return None


def dispatched_rows(call: Call, listed: int, experts: int, tokens: int) -> list[int] | None:
    """Return how many tokens each routed expert of a list was called with, if that shows a choice.

    Experts that all get the same number of rows compute every token, or a padded buffer.
    """
    rows = [call.rows.get(index, 0) for index in range(listed)]
    if (shared := listed - experts) > 0:
        if rows[:shared] == [tokens] * shared:
            rows = rows[shared:]
        elif rows[experts:] == [tokens] * shared:
            rows = rows[:experts]
    is_choice = len(rows) == experts and len(set(rows)) > 1 and max(rows) <= tokens
    return rows if is_choice else None


class RoutingGraph:
    """The autograd nodes of one call of a mixture, from its outputs down to its inputs."""

    def __init__(
        self,
        inputs: list[Tensor],
        outputs: list[Tensor],
        weights: list[Tensor],
        logits: Tensor | None,
        experts: int,
    ) -> None:
        self._inputs = {tensor.grad_fn for tensor in inputs}
        self._roots = [t.grad_fn for t in outputs if t.ndim > 1 and t.grad_fn is not None]
        self._experts = experts
        self._weights = set(map(id, weights))  # the router's
        self._logits = None if logits is None else logits.grad_fn

    def choice(self) -> Choice | None:
        """Return the first choice among the router's scores that the output depends on."""
        shifts = set()
        for node in self._nodes():
            if builtin_op(node) == "Sub" and (shift := node.next_functions[1][0]) is not None:
                shifts.add(source_of(shift))  # a softmax by hand subtracts the largest logit
            elif node not in shifts and (choice := self._choice_at(node)) and self._scores(node):
                return choice
        return None

    def normalizer(self) -> Node | None:
        """Return the softmax or sigmoid that makes weights of the router's logits."""
        for node in self._nodes():
            if builtin_op(node) in ("Softmax", "Sigmoid") and self._scores(node):
                return node
        return None

    def _nodes(self) -> Iterator[Node]:
        return walk(self._roots, _MAX_NODES, lambda node: node not in self._inputs)

    def _scores(self, node: Node) -> bool:
        """Return whether the node's value comes from the router, with no other product between."""

        def enters(one: Node) -> bool:
            return one not in self._inputs and builtin_op(one) not in _PRODUCTS

        for one in walk(operands(node), _MAX_ROUTER_NODES, enters):
            factors = map(source_of, operands(one) if builtin_op(one) in _PRODUCTS else ())
            weights = {id(getattr(factor, "variable", None)) for factor in factors}
            if one is self._logits or not weights.isdisjoint(self._weights):
                return True
        return False

    def _choice_at(self, node: Node) -> Choice | None:
        kind = builtin_op(node)
        if kind not in ("Topk", "Max", "Gather", "Index", "MaskedFill", "Mul"):
            return None
        shape = result_shape(*next(edge for edge in node.next_functions if edge[0] is not None))
        if shape is None or len(shape) < 2 or shape[-1] != self._experts:
            return None
        tokens = math.prod(shape[:-1])
        if kind in ("MaskedFill", "Mul"):
            mask = constant_factor(node) if kind == "Mul" else saved(node, "mask")
            if mask is None or mask.shape != shape:
                return None
            return Choice(mask if kind == "Mul" else ~mask, is_mask=True)
        if kind == "Index":  # scores[torch.arange(tokens), chosen]
            indices = saved_tensors(node, "indices")
            index = indices[-1] if len(indices) == len(shape) else None
        else:
            index = saved(node, "index" if kind == "Gather" else "indices")
            if index is not None and saved_setting(node, "dim") % len(shape) != len(shape) - 1:
                return None  # the experts choose their tokens
        if index is None or index.dtype == torch.bool or not index.numel():
            return None
        return None if index.numel() % tokens else Choice(index.reshape(tokens, -1))


def find_logits(call: Call, experts: int) -> Tensor | None:
    """Return the router's scores as its last linear map gave them."""
    returned = list(call.outputs.values())
    for tensors in [*returned[-1:], *returned[:-1]]:  # the router itself is the last to return
        scores = [t for t in tensors if t.is_floating_point() and t.shape[-1] == experts]
        for tensor in scores:
            node = tensor.grad_fn
            if node is None or builtin_op(source_of(node)) in (*_PRODUCTS, "Add"):
                return tensor
    return None
