"""Records the loss on the user's scale, and tracks the scale that a GradScaler applies to it."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorvitals import torch_internals
from tensorvitals.capture.autograd.cached_loss import detached_embeddings, is_surrogate
from tensorvitals.capture.autograd.loss_divisors import AccumulationScale, Scaling, find_scalings
from tensorvitals.capture.autograd.walk import op, root_nodes, walk
from tensorvitals.capture.backends import Number, OnDevice, as_scale
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.loss_weights import LossWeights
from tensorvitals.capture.model_index import TensorRefs
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.records import OBJECTIVE, OBJECTIVE_PART, Fact
from tensorvitals.stats.dense import plain

_MAX_HELD = 1024  # losses, in a step whose optimizer does not step
_MAX_NODES = 100_000
_FORM_NODES = 16


class _Reach(NamedTuple):
    """The optimizers whose weights a loss reaches, and the ops nearest to the loss."""

    optimizers: frozenset[OptimizerHook]
    form: tuple[str, ...]


# One backward: its loss, and the loss's scalings and reach if they were looked at.
_Backward = tuple[Number, list[Scaling] | None, _Reach | None]


class LossTracker(StepListener):
    """Keeps `recorder.scale` and `step.loss` current, and logs the loss and learning rates.

    A loss is held until its optimizer is about to step. Only then is it known whose it is, and
    whether it was divided by the number of micro-batches.
    """

    def __init__(
        self, recorder: Recorder, optimizers: list[OptimizerHook], parameters: TensorRefs
    ) -> None:
        self.accumulation = AccumulationScale()  # of the first series
        self.scaler: torch.amp.GradScaler | None = None  # the latest to scale a loss
        self.weights = LossWeights(recorder.sink)
        self._recorder = recorder
        self._optimizers = optimizers
        self._parameters = parameters
        self._before_scaling: Number | None = None
        self._node_before_scaling: Any = None
        self._held: list[_Backward] = []
        self._accumulates = False  # some update has had several backwards
        self._first: tuple[int, _Backward] | None = None  # the first step's, while in doubt
        self._names: dict[OptimizerHook | None, str] = {}
        self._names_by_reach: dict[_Reach, str] = {}
        self._scales = {OBJECTIVE: self.accumulation}
        self._owned: dict[tuple[OptimizerHook | None, int], list[bool]] = {}
        self._embeddings: list[Tensor] = []  # under GradCache
        self._cached_loss: Number | None = None
        self._is_cached_loss_held = False

    def scaled(self, scaler: torch.amp.GradScaler, loss: Any) -> None:
        recorder = self._recorder
        self.scaler = scaler
        scale = torch_internals.loss_scale(scaler)
        self._before_scaling = self._as_number(loss)
        self._node_before_scaling = getattr(loss, "grad_fn", None)
        number = 1.0 if scale is None else recorder.backend.number(scale)
        recorder.scale = number if recorder.is_deferred else as_scale(number)
        recorder.is_scaled = True

    def unscaled(self) -> None:
        self._recorder.scale = 1.0
        self._recorder.is_scaled = False
        self._node_before_scaling = None

    def has_cached_loss(self) -> bool:
        """Return whether a loss of detached embeddings has been computed since the last update."""
        return bool(self._embeddings)

    def on_other_backward(self, step: Step, roots: Any) -> None:
        self._node_before_scaling = None
        if self._optimizers and (embeddings := detached_embeddings(roots)):
            self._embeddings = embeddings
            is_scaled = self._recorder.is_scaled
            self._cached_loss = self._before_scaling if is_scaled else self._as_number(roots)
            self._is_cached_loss_held = False

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        recorder = self._recorder
        loss: Number | None
        if recorder.is_scaled:
            loss = self._before_scaling
        elif type(roots) is Tensor and not roots.ndim and roots.is_floating_point():
            loss = recorder.backend.number(roots, keep=False)  # the common case, in fewer calls
        else:
            loss = self._as_number(roots)
        node = self._node_before_scaling
        self._node_before_scaling = None
        step.loss = loss
        self.weights.follow(step.number, [node] if recorder.is_scaled else root_nodes(roots))
        if self._embeddings and is_surrogate(roots, self._embeddings):
            step.loss = self._cached_loss
            if step.loss is not None and not self._is_cached_loss_held:
                self._is_cached_loss_held = True
                self._held.append((step.loss, [], None))
        elif loss is None:
            return
        elif self._held or self._accumulates or step.inspects_loss:
            self._inspect(step, loss, roots, node)
        else:
            self._held.append((loss, None, None))

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        held = self._held
        name = self._names.get(optimizer)
        if len(held) == 1 and held[0][1] is None and name and self._first is None:
            self._held = []
            self._recorder.log(name, held[0][0], is_urgent=True)
        elif held:
            self._log_update(step, optimizer)

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        if self._embeddings:
            self._embeddings = []
        for name, rate in optimizer.learning_rates():
            self._recorder.log(name, self._recorder.backend.number(rate))

    def on_step_overdue(self, step: Step) -> None:
        self._log_update(step, None)

    def before_close(self, step: Step, error: BaseException | None) -> None:
        self._embeddings = []
        self._log_update(step, None)

    def _inspect(self, step: Step, loss: Number, roots: Any, unscaled_node: Any) -> None:
        nodes = root_nodes(roots)
        node = unscaled_node or next(iter(nodes), None)
        reach = None
        if step.inspects_loss and len(self._optimizers) > 1:
            reach = self._reach(nodes)
        self._held.append((loss, find_scalings(node, self._recorder.backend), reach))
        # A trained temperature makes the backward of a cached loss count as the model's.
        if step.inspects_loss and self._optimizers and not step.called:
            self._embeddings = detached_embeddings(roots)
            self._cached_loss = loss
            self._is_cached_loss_held = True
        if len(self._held) >= _MAX_HELD:
            self._log_update(step, None)

    def _reach(self, nodes: list[Any]) -> _Reach:
        ends = (node for node in walk(nodes, _MAX_NODES) if not node.next_functions)
        leaves = {id(getattr(node, "variable", None)) for node in ends}
        reached = (one for one in self._optimizers if not leaves.isdisjoint(map(id, one.held())))
        return _Reach(frozenset(reached), tuple(map(op, walk(nodes, _FORM_NODES))))

    def _log_update(self, step: Step, optimizer: OptimizerHook | None) -> None:
        """Log the losses of an optimizer, or with None all that are held."""
        backwards = self._take(optimizer)
        first = self._first
        self._first = None
        is_first = not self._names
        name = self._name(optimizer, backwards[-1][2]) if backwards else OBJECTIVE
        self._accumulates |= len(backwards) > 1
        # A loop that steps if `index % n == 0` has one micro-batch in its first update.
        may_be_short = is_first and len(backwards) == 1 and len(self._optimizers) == 1
        if may_be_short and optimizer is not None and _has_whole_divisor(backwards[0]):
            self._first = step.number, backwards[0]
            return
        values: list[float] = []
        self._recorder.backend.before_update(self._log, name, step.number, backwards, first, values)
        if backwards:  # so that later listeners see the scale that is recorded
            step.loss = values[-1] if values else OnDevice(None, lambda: values[-1])

    def _log(
        self,
        name: str,
        step: int,
        backwards: list[_Backward],
        first: tuple[int, _Backward] | None,
        values: list[float],
    ) -> None:
        scale = self._scales.setdefault(name, AccumulationScale())
        add_metric = self._recorder.sink.add_metric
        if backwards:
            last = backwards[-1][1] or []
            factor = scale.factor([last if own is None else own for _, own, _ in backwards])
            values += [float(loss) * factor for loss, _, _ in backwards]
        if first is not None:
            first_step, (loss, scalings, _) = first
            add_metric(first_step, name, float(loss) * scale.factor([scalings or []]))
        for value in values:
            add_metric(step, name, value)

    def _take(self, optimizer: OptimizerHook | None) -> list[_Backward]:
        """Return the held backwards, except for those that train only other optimizers' weights."""
        held = self._held
        self._held = []
        if optimizer is None or len(held) < 2 or optimizer is self._optimizers[-1]:
            return held
        reaches = [reach.optimizers for _, _, reach in held if reach is not None]
        if len(reaches) == len(held):
            self._owned[optimizer, len(held)] = [not one or optimizer in one for one in reaches]
        owned = self._owned.get((optimizer, len(held)), [])
        if not any(owned):
            return held
        self._held = [one for one, is_own in zip(held, owned, strict=True) if not is_own]
        return [one for one, is_own in zip(held, owned, strict=True) if is_own]

    def _name(self, optimizer: OptimizerHook | None, reach: _Reach | None) -> str:
        """Return an optimizer's series. The first to step has the plain name."""
        if optimizer not in self._names:
            name = OBJECTIVE
            if optimizer is not None and self._names:
                name = f"{OBJECTIVE}/{optimizer.label.rstrip('.')}".rstrip("/")
            if reach is not None:  # optimizers that share a loss need not all step every time
                name = self._names_by_reach.setdefault(reach, name)
            self._names[optimizer] = name
            if optimizer is not None and len(self._optimizers) > 1:
                self._describe(name, optimizer)
        return self._names[optimizer]

    def _describe(self, name: str, optimizer: OptimizerHook) -> None:
        refs = self._parameters.refs
        paths = [refs[index].name.split(".")[:-1] for index in optimizer.param_indices()]
        module = ".".join(os.path.commonprefix(paths))  # noqa: RUF071
        sink = self._recorder.sink
        sink.add_fact(Fact(OBJECTIVE_PART, sink.step, {"name": name, "module": module}))

    def _as_number(self, roots: Any) -> Number | None:
        """Return the value of the loss, if backward starts from one number."""
        if isinstance(roots, tuple | list) and len(roots) == 1:
            roots = roots[0]
        if type(roots) is not Tensor and isinstance(roots, Tensor):
            with torch_internals.unobserved():
                roots = plain(roots)
        is_number = isinstance(roots, Tensor) and roots.numel() == 1 and roots.is_floating_point()
        return self._recorder.backend.number(roots, keep=False) if is_number else None


def _has_whole_divisor(backward: _Backward) -> bool:
    return any(
        isinstance(one.constant, float) and one.constant > 1 and one.constant.is_integer()
        for one in backward[1] or ()
        if one.is_division and one.labels is None and one.shape is None
    )
