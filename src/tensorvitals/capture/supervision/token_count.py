"""Records the number of supervised tokens in a step, and notices a batch that has none."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from tensorvitals.capture.autograd.walk import RESHAPING, Node, is_builtin, op, operands, walk
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.supervision.batch import find_labels, named_tensors
from tensorvitals.capture.supervision.loss_terms import NLL_LOSSES, nodes_of_loss
from tensorvitals.capture.supervision.row_origins import Array
from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.core.label_facts import NO_LABELS
from tensorvitals.core.records import SUPERVISED_TOKENS, Fact
from tensorvitals.torch_internals import distributed, unobserved
from tensorvitals.torch_internals.pytree import tensor_leaves
from tensorvitals.torch_internals.saved import saved_setting, saved_tensor

_NEAR_THE_ROOT = 16  # nodes
_MAX_SCALINGS = 6  # ops between `nll_loss` and the root
_MAX_NAN_CHECKS = 8


class _Labels(NamedTuple):
    """Targets and their `ignore_index`, or a factor of the losses and 0."""

    targets: Tensor
    ignored: int
    is_factor: bool = False
    read: Callable[[], Array] | None = None  # if they were read with the loss


class TokenCounter(StepListener):
    """Logs the count in inspected steps, and in the others if the loss has it ready on the CPU.

    A batch is checked for labels only if its loss is NaN or exactly 0. `on_empty_nan` is called for
    a NaN loss whose labels are all ignored.
    """

    def __init__(self, recorder: Recorder, on_empty_nan: Callable[[], None]) -> None:
        self._recorder = recorder
        self._on_empty_nan = on_empty_nan
        self._has_labels = False  # in the latest backward that was searched for them
        self._is_hidden = False  # only the call's labels show the targets
        self._has_masking = False  # some inspected step had a position without a label
        self._is_count_saved = False  # by `nll_loss`, which divides by it
        self._saved_count: float | None = 0.0  # in this step
        self._call: tuple[Layer, Any] | None = None
        self._last_step: int | None = None
        self._nan_checks = 0
        self._batches = 0
        self._empty_batches = 0
        self._first_empty_step = 0
        self._batches_before = 0  # the first that was empty

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if self._is_hidden:
            self._call = layer, inputs

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        self._batches += 1
        call = self._call
        self._call = None
        loss = step.loss
        if loss is None:
            return
        if isinstance(loss, float):
            if step.inspects_loss or (self._is_count_saved and step.recorded):
                self._add_saved_count(roots)
            is_due = loss == 0 or math.isnan(loss)
        else:  # the loss is read after backward has freed the graph, so the labels are held
            is_due = self._has_labels or self._is_hidden or step.inspects_loss
        if is_due:
            labels = _labels_in_graph(roots) or _labels_of_call(call)
            self._has_labels = bool(labels)
            if labels:
                if self._recorder.backend.lags and (self._has_masking or step.inspects_loss):
                    # To read them once the loss is known to be NaN would wait for the device.
                    array = self._recorder.backend.array
                    labels = [one._replace(read=array(one.targets)) for one in labels]
                self._recorder.after_sync(self._check, step.number, self._batches, loss, labels)

    def on_release_memory(self) -> None:
        self._call = None

    def on_step_end(self, step: Step) -> None:
        if step.number == self._last_step:
            return
        self._last_step = step.number
        saved = self._saved_count
        self._saved_count = 0.0
        self._call = None
        if step.inspects_loss and step.backwards:
            self._recorder.after_sync(self._count_inspected, step, saved)
        elif self._is_count_saved and saved is not None and step.recorded and step.backwards:
            self._recorder.sink.add_metric(step.number, SUPERVISED_TOKENS, saved)

    def _add_saved_count(self, roots: Any) -> None:
        node = _first_nll_loss(roots)
        count = None if node is None else saved_tensor(node, "total_weight")
        # In 16 bits the count is rounded.
        if count is None or count.itemsize < 4 or not count.is_cpu or self._saved_count is None:
            self._saved_count = None
        else:
            with unobserved():
                self._saved_count += count.item()

    def _count_inspected(self, step: Step, saved: float | None) -> None:
        seen = step.supervision
        self._is_hidden = any(one.classes is None for one in seen)
        by_head: dict[tuple[int, str | None, torch.Size], Array] = {}
        for one in filter(_is_token_level, seen):
            is_given = one.targets.numpy() != IGNORED
            self._has_masking |= not is_given[:, :-1].all()
            key = one.call, one.head, one.targets.shape
            by_head[key] = is_given | by_head.get(key, False)  # each loss may mask other positions
        counts: dict[int, int] = {}  # by call, of the head that has the most
        for (call, _, _), is_given in by_head.items():
            counts[call] = max(counts.get(call, 0), int(np.count_nonzero(is_given)))
        total = sum(counts.values())
        self._is_count_saved = total > 0 and saved == total
        if counts and all(one.is_paired for one in seen):
            self._recorder.sink.add_metric(step.number, SUPERVISED_TOKENS, total)

    def _check(self, step: int, batches: int, loss: SupportsFloat, labels: list[_Labels]) -> None:
        if math.isnan(float(loss)) and self._nan_checks < _MAX_NAN_CHECKS:
            self._nan_checks += 1
            if any(map(self._is_empty, labels)):
                self._on_empty_nan()
        elif float(loss) == 0:
            # A factor of 0 may be an advantage, which is not a missing label.
            array = self._recorder.backend.array
            read = [(array(one.targets), one.ignored) for one in labels if not one.is_factor]
            if read:
                self._recorder.after_sync(self._count_if_empty, step, batches, read)

    def _is_empty(self, labels: _Labels) -> bool:
        if labels.read is not None:
            return bool((labels.read() == labels.ignored).all())
        if self._recorder.backend.lags and not labels.targets.is_cpu:
            return False
        with unobserved():
            return bool((labels.targets == labels.ignored).all())

    def _count_if_empty(
        self, step: int, batches: int, labels: list[tuple[Callable[[], Array], int]]
    ) -> None:
        if not all((read() == ignored).all() for read, ignored in labels):
            return
        if not self._empty_batches:
            self._first_empty_step = step
            self._batches_before = batches - 1
        self._empty_batches += 1
        if self._empty_batches.bit_count() == 1:
            data = {
                "count": self._empty_batches,
                "batches": batches - self._batches_before,
                "since": self._first_empty_step,
                "is_distributed": distributed.is_initialized(),
            }
            self._recorder.sink.add_fact(Fact(NO_LABELS, step, data))


def _is_token_level(supervision: Supervision) -> bool:
    """Return False for a classifier, even if it scores every position and picks one."""
    is_given = supervision.targets.numpy() != IGNORED
    return is_given.ndim == 2 and (supervision.offset is not None or (is_given.sum(1) != 1).any())


def _first_nll_loss(roots: Any) -> Node | None:
    """Follow only first operands, since this runs at every step."""
    node = roots.grad_fn if isinstance(roots, Tensor) else None
    for _ in range(_MAX_SCALINGS):
        if node is None or op(node) in NLL_LOSSES:
            return node
        node = node.next_functions[0][0] if node.next_functions else None
    return None


def _near(roots: Any) -> list[Node]:
    nodes = [root.grad_fn for root in tensor_leaves(roots) if root.grad_fn is not None]
    return nodes_of_loss(nodes, _NEAR_THE_ROOT)


def _labels_in_graph(roots: Any) -> list[_Labels]:
    found = []
    for node in filter(is_builtin, _near(roots)):
        name = op(node)
        if name in NLL_LOSSES and (targets := saved_tensor(node, "target")) is not None:
            found.append(_Labels(targets, saved_setting(node, "ignore_index")))
        elif name == "Mul" and (mask := _mask_of(node)) is not None:
            found.append(_Labels(mask, 0, is_factor=True))
    return found


def _mask_of(product: Node) -> Tensor | None:
    """Return the constant by which a product multiplies the loss of each token."""
    if len(operands(product)) != 1:
        return None
    sources = walk(operands(product), 4, lambda node: op(node) in RESHAPING or op(node) == "Neg")
    if not any(op(node) in NLL_LOSSES or op(node) == "Gather" for node in sources):
        return None
    mask = saved_tensor(product, "self" if product.next_functions[0][0] is None else "other")
    return mask if mask is not None and mask.ndim else None


def _labels_of_call(call: tuple[Layer, Any] | None) -> list[_Labels]:
    labels = call and find_labels(named_tensors(call[0].module, call[1]))
    return [_Labels(labels.tensor, IGNORED)] if labels and labels.tensor.dtype == torch.long else []
