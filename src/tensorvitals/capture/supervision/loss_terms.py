"""Finds the cross-entropy terms in the autograd graph of a loss, and reads their targets."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from tensorvitals.capture.autograd.walk import Node, is_builtin, op, operands, walk
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.supervision.heads import Head, HeadFinder
from tensorvitals.capture.supervision.row_origins import (
    MATMULS,
    SOFTMAXES,
    Array,
    RowOrigins,
    trace_rows,
)
from tensorvitals.capture.supervision.targets import IGNORED
from tensorvitals.torch_internals import result_shape, unobserved
from tensorvitals.torch_internals.dynamo import never_compiled
from tensorvitals.torch_internals.saved import saved_setting, saved_tensor

NLL_LOSSES = frozenset({"NllLoss", "NllLoss2D"})
# The values of `reduction` in ATen.
NO_REDUCTION = 0
MEAN = 1

_PICKS = NLL_LOSSES | {"Gather"}
# The search for terms ends at these: what lies below them is the model.
_ENDS = _PICKS | MATMULS | SOFTMAXES | {"Bmm", "Convolution", "Logsumexp"}
_MAX_NODES = 1024
_MAX_TERMS = 64


class TermValues(NamedTuple):
    """The target, weight and loss of each row of a term, as flat arrays."""

    targets: Array
    weights: Array | None
    losses: Array | None


class LossTerm:
    """One `nll_loss`, or one `gather` from log-probabilities. It holds none of the graph's nodes.

    The targets are read before backward frees them, and the weights from the gradient that
    backward gives to the term. The values arrive with the backend's next sync.
    """

    def __init__(
        self, node: Node, targets: Tensor, origins: RowOrigins, head: Head, recorder: Recorder
    ) -> None:
        self.origins = origins
        self.head = head
        self._recorder = recorder
        self._axis = _class_axis(node)
        self._is_nll = op(node) in NLL_LOSSES
        read = recorder.backend.array
        self._targets = read(targets)
        self._ignored = saved_setting(node, "ignore_index") if self._is_nll else IGNORED
        reduction = saved_setting(node, "reduction") if self._is_nll else NO_REDUCTION
        self._is_mean = reduction == MEAN
        self._is_reduced = reduction != NO_REDUCTION
        class_weights = saved_tensor(node, "weight") if self._is_nll else None
        self._class_weights = None if class_weights is None else read(class_weights)
        self._log_probabilities = self._read_log_probabilities(node, targets)
        self._gradient: Callable[[], Array] | None = None
        self._row_sums: Callable[[], Array] | None = None
        self._handle: RemovableHandle | None = None

    def hook(self, node: Node, is_smoothed: bool) -> None:
        """Have backward pass on the gradient from which the weights follow."""
        # With label smoothing a second branch leaves the log-softmax, and has part of the weight.
        if is_smoothed:
            self._handle = operands(node)[0].register_prehook(self._on_smoothed_gradient)
        else:
            self._handle = node.register_prehook(self._on_gradient)

    def unhook(self) -> None:
        if self._handle is not None:
            self._handle.remove()

    def values(self, loss_scale: float) -> TermValues:
        targets = self._targets().reshape(-1)
        is_given = targets != self._ignored
        with np.errstate(all="ignore"):  # the gradient may be NaN or Inf
            weights = self._weights(np.where(is_given, targets, 0), is_given)
        if weights is not None:
            sign = self.origins.sign
            weights = np.where(is_given, weights * (sign or 1) / loss_scale, 0).astype(np.float32)
            if not self._is_reduced:
                is_given &= weights != 0  # masked by a product
            weights = weights if sign and np.isfinite(weights).all() else None
        losses = None if self._log_probabilities is None else -self._log_probabilities().reshape(-1)
        return TermValues(np.where(is_given, targets, IGNORED), weights, losses)

    def _weights(self, targets: Array, is_given: Array) -> Array | None:
        if self._row_sums is not None:
            return -self._row_sums().reshape(-1)
        if self._gradient is None:
            return None
        gradient = self._gradient().reshape(-1)
        if not self._is_nll:
            return -gradient
        shares = is_given * (1.0 if self._class_weights is None else self._class_weights()[targets])
        total = shares.sum() if self._is_mean else 1.0
        weights: Array = gradient * shares / (total or 1.0)
        return weights

    def _read_log_probabilities(self, node: Node, targets: Tensor) -> Callable[[], Array] | None:
        scores = saved_tensor(node, "self")
        if scores is None or not (self._is_nll or op(operands(node)[0]) == "LogSoftmax"):
            return None
        index = targets.unsqueeze(self._axis) if self._is_nll else targets
        if index.ndim != scores.ndim:
            return None
        index = index.long().clamp(0, scores.shape[self._axis] - 1)
        return self._recorder.backend.array(scores.gather(self._axis, index))

    @never_compiled
    def _on_gradient(self, gradients: Any) -> None:
        if not is_compiling() and type(gradients[0]) is Tensor:
            self._gradient = self._recorder.run_guarded(self._recorder.backend.array, gradients[0])

    @never_compiled
    def _on_smoothed_gradient(self, gradients: Any) -> None:
        if not is_compiling() and type(gradients[0]) is Tensor:
            self._row_sums = self._recorder.run_guarded(self._read_row_sums, gradients[0])

    def _read_row_sums(self, gradient: Tensor) -> Callable[[], Array]:
        with unobserved():
            return self._recorder.backend.array(gradient.sum(self._axis))


def find_terms(roots: list[Node], heads: HeadFinder, recorder: Recorder) -> list[LossTerm]:
    """Return the terms of the loss, hooked for the backward that is about to run."""
    nodes = nodes_of_loss(roots)
    candidates = [node for node in nodes if op(node) in _PICKS]
    if len(candidates) > _MAX_TERMS:
        return []  # part of the terms would give wrong counts
    has_logsumexp = any(op(node) == "Logsumexp" for node in nodes)
    summed = {child for node in nodes if op(node) == "Sum" for child in operands(node)}
    terms = []
    with unobserved():
        for node, targets in _with_targets(candidates):
            if (traced := trace_rows(node, _class_axis(node), recorder.backend.array)) is None:
                continue
            origins, product = traced
            if op(node) == "Gather" and not (origins.is_normalized or has_logsumexp):
                continue  # as of Q-values
            term = LossTerm(node, targets, origins, heads.find(product, origins), recorder)
            term.hook(node, operands(node)[0] in summed and origins.is_normalized)
            terms.append(term)
    return terms


def has_terms(roots: list[Node]) -> bool:
    """Return whether the graph of a loss shows any targets."""
    return any(_with_targets([node for node in nodes_of_loss(roots) if op(node) in _PICKS]))


def nodes_of_loss(roots: list[Node], limit: int = _MAX_NODES) -> list[Node]:
    """Return the nodes from the roots down to where the model's logits come in."""
    return list(walk(roots, limit, lambda node: op(node) not in _ENDS))


def _with_targets(nodes: list[Node]) -> Iterator[tuple[Node, Tensor]]:
    """Yield the nodes that pick one class for each sample or each position of a sequence."""
    for node in filter(is_builtin, nodes):
        targets = saved_tensor(node, "index" if op(node) == "Gather" else "target")
        shape = result_shape(*node.next_functions[0])
        if targets is None or shape is None or len(shape) < 2 or not targets.numel():
            continue
        is_image = sum(size > 1 for size in targets.shape) > 2
        if not is_image and targets.numel() * shape[_class_axis(node)] == np.prod(shape):
            yield node, targets


def _class_axis(node: Node) -> int:
    return int(saved_setting(node, "dim")) if op(node) == "Gather" else 1
