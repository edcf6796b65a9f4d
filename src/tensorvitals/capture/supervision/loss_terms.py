"""Finds the cross-entropy terms in the autograd graph of a loss, and reads their targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from tensorvitals.capture.autograd.walk import (
    RESHAPING,
    Node,
    is_builtin,
    op,
    operands,
    source_of,
    walk,
)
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
_MIN_PEAK = 0.6  # the fraction of a smoothed one-hot target that is on its class


class TermValues(NamedTuple):
    """The target, weight and loss of each row of a term, as flat arrays."""

    targets: Array
    weights: Array | None
    losses: Array | None


class LossTerm(ABC):
    """One part of a loss that has a target for each row. It holds none of the graph's nodes.

    It reads the gradient that backward gives it. The values arrive with the backend's next sync.
    """

    def __init__(self, origins: RowOrigins, head: Head, recorder: Recorder, axis: int) -> None:
        self.origins = origins
        self.head = head
        self._recorder = recorder
        self._axis = axis
        self._gradient: Callable[[], Array] | None = None
        self._handle: RemovableHandle | None = None

    def hook(self, node: Node) -> None:
        self._handle = node.register_prehook(self._on_gradient)

    def unhook(self) -> None:
        if self._handle is not None:
            self._handle.remove()

    @abstractmethod
    def values(self, loss_scale: float) -> TermValues | None:
        """Return None if it is not known which rows have a target."""

    @abstractmethod
    def _reduce(self, gradient: Tensor) -> Tensor:
        """Return what `values` needs of the gradient."""

    def _unscaled(self, weights: Array, is_given: Array, loss_scale: float) -> Array | None:
        if (sign := self.origins.sign) is None:
            return None
        unscaled = np.where(is_given, weights * sign / loss_scale, 0).astype(np.float32)
        return unscaled if np.isfinite(unscaled).all() else None

    @never_compiled
    def _on_gradient(self, gradients: Any) -> None:
        if not is_compiling() and type(gradients[0]) is Tensor:
            self._gradient = self._recorder.run_guarded(self._read, gradients[0])

    def _read(self, gradient: Tensor) -> Callable[[], Array]:
        with unobserved():
            return self._recorder.backend.array(self._reduce(gradient.detach()))


class _IndexTerm(LossTerm):
    """An `nll_loss`, or a `gather` from log-probabilities. Its targets are read before backward."""

    def __init__(
        self,
        node: Node,
        targets: Tensor,
        origins: RowOrigins,
        head: Head,
        recorder: Recorder,
        is_smoothed: bool,
    ) -> None:
        super().__init__(origins, head, recorder, _class_axis(node))
        self._is_nll = op(node) in NLL_LOSSES
        self._is_smoothed = is_smoothed
        read = recorder.backend.array
        self._targets = read(targets)
        self._ignored = saved_setting(node, "ignore_index") if self._is_nll else IGNORED
        self._reduction = saved_setting(node, "reduction") if self._is_nll else NO_REDUCTION
        class_weights = saved_tensor(node, "weight") if self._is_nll else None
        self._class_weights = None if class_weights is None else read(class_weights)
        self._log_probabilities = self._read_log_probabilities(node, targets)
        # With label smoothing a second branch leaves the log-softmax, and has part of the weight.
        self.hook(operands(node)[0] if is_smoothed else node)

    def values(self, loss_scale: float) -> TermValues | None:
        targets = self._targets().reshape(-1)
        is_given = targets != self._ignored
        class_weights = is_given.astype(np.float32)
        if self._class_weights is not None:
            class_weights *= self._class_weights()[np.where(is_given, targets, 0)]
            is_given &= class_weights != 0
        weights = self._weights(class_weights)
        if self._reduction == NO_REDUCTION:  # a product may mask it, which only the weights show
            if weights is None or np.isnan(weights).any():
                return None
            is_given &= weights != 0
        weights = None if weights is None else self._unscaled(weights, is_given, loss_scale)
        losses = None if self._log_probabilities is None else -self._log_probabilities().reshape(-1)
        return TermValues(np.where(is_given, targets, IGNORED), weights, losses)

    def _reduce(self, gradient: Tensor) -> Tensor:
        return gradient.sum(self._axis) if self._is_smoothed else gradient

    def _weights(self, class_weights: Array) -> Array | None:
        if self._gradient is None:
            return None
        gradient = self._gradient().reshape(-1)
        if self._is_smoothed or not self._is_nll:
            return -gradient
        total = class_weights.sum() if self._reduction == MEAN else 1.0
        weights: Array = gradient * class_weights / (total or 1.0)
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


class _OneHotTerm(LossTerm):
    """A softmax that is used in any other way, as with one-hot targets or `logp[rows, targets]`.

    It has targets if its gradient is one-hot, with the same smoothing in every row. A teacher's
    probabilities are not.
    """

    def values(self, loss_scale: float) -> TermValues | None:
        if self._gradient is None:
            return None
        total, low, high, at_low, at_high = self._gradient().reshape(5, -1)
        is_given = (low != 0) | (high != 0)
        peaks = (np.where(total < 0, low, high) / total)[is_given]
        if not (len(peaks) and max(_MIN_PEAK, 0.98 * peaks.max()) <= peaks.min() <= 1.02):
            return None
        targets = np.where(total < 0, at_low, at_high).astype(np.int64)
        weights = self._unscaled(-total, is_given, loss_scale)
        return TermValues(np.where(is_given, targets, IGNORED), weights, None)

    def _reduce(self, gradient: Tensor) -> Tensor:
        low = gradient.min(self._axis)
        high = gradient.max(self._axis)
        parts = gradient.sum(self._axis), low.values, high.values, low.indices, high.indices
        return torch.stack([part.float() for part in parts])


def find_terms(roots: list[Node], heads: HeadFinder, recorder: Recorder) -> list[LossTerm]:
    """Return the terms of the loss, hooked for the backward that is about to run."""
    nodes = nodes_of_loss(roots)
    picks = [node for node in nodes if op(node) in _PICKS]
    softmaxes = _other_softmaxes(nodes)
    if len(picks) + len(softmaxes) > _MAX_TERMS:
        return []  # part of the terms would give wrong counts
    has_logsumexp = any(op(node) == "Logsumexp" for node in nodes)
    summed = {child for node in nodes if op(node) == "Sum" for child in operands(node)}
    read = recorder.backend.array
    terms: list[LossTerm] = []
    with unobserved():
        for node, targets in _with_targets(picks):
            if (traced := trace_rows(node.next_functions[0], _class_axis(node), read)) is None:
                continue
            origins, product = traced
            if op(node) == "Gather" and not (origins.is_normalized or has_logsumexp):
                continue  # as of Q-values
            is_smoothed = operands(node)[0] in summed and origins.is_normalized
            head = heads.find(product, origins)
            terms.append(_IndexTerm(node, targets, origins, head, recorder, is_smoothed))
        known = {term.origins.key for term in terms}
        for node in softmaxes:
            axis = _class_axis(node)
            if (traced := trace_rows((node, 0), axis, read)) and traced[0].key not in known:
                origins, product = traced
                terms.append(_OneHotTerm(origins, heads.find(product, origins), recorder, axis))
                terms[-1].hook(node)
    return terms


def has_other_loss(roots: list[Node]) -> bool:
    """Return whether a loss has a fused or soft-target term beside one whose targets it shows."""
    nodes = nodes_of_loss(roots)
    picks = [node for node in nodes if op(node) in _PICKS]
    shown = len(list(_with_targets(picks)))
    has_fused = any(map(_is_fused_loss, nodes))
    return shown > 0 and (has_fused or shown < len(picks) or bool(_other_softmaxes(nodes)))


def has_terms(roots: list[Node]) -> bool:
    """Return whether the graph of a loss shows any targets."""
    return any(_with_targets([node for node in nodes_of_loss(roots) if op(node) in _PICKS]))


def nodes_of_loss(roots: list[Node], limit: int = _MAX_NODES) -> list[Node]:
    """Return the nodes from the roots down to where the model's logits come in."""
    return list(walk(roots, limit, lambda node: op(node) not in _ENDS))


def _is_fused_loss(node: Node) -> bool:
    """Return whether a custom function reduces its input. DDP's and FSDP's only pass theirs on."""
    if is_builtin(node):
        return False
    given = [result_shape(*edge) for edge in node.next_functions if edge[0] is not None]
    shape = result_shape(node)
    return shape is not None and shape not in given and len(shape) < 3


def _other_softmaxes(nodes: list[Node]) -> list[Node]:
    """Return the softmaxes that give log-probabilities, other than to `nll_loss` or `gather`."""
    picks = [child for node in nodes if op(node) in _PICKS for child in operands(node)]
    picked = {source_of(child, RESHAPING | {"Neg"}) for child in picks}
    logs = [child for node in nodes if op(node) == "Log" for child in operands(node)]
    logged = {source_of(child, RESHAPING | {"Add", "Clamp", "ClampMin"}) for child in logs}
    return [
        node
        for node in filter(is_builtin, nodes)
        if node not in picked
        and (op(node) == "LogSoftmax" or (op(node) == "Softmax" and node in logged))
    ]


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
    return 1 if op(node) in NLL_LOSSES else int(saved_setting(node, "dim"))
