"""Follows a few gradients from each backward to the update, for the `gradient_misscaled` rule."""

import contextlib
import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.optim import ASGD, SGD

from tensorvitals.capture.autograd import loss_terms
from tensorvitals.capture.autograd.walk import op, root_nodes, walk
from tensorvitals.capture.backends import DeferredResult, Number, as_scale
from tensorvitals.capture.gradient_changes import common_factor, largest_growth, were_cleared
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer, ModelIndex, ShardedTensorRefs
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.core.checks import checked, not_applicable
from tensorvitals.core.records import Fact
from tensorvitals.stats.device.transfer import NotArrivedError
from tensorvitals.stats.moments import MomentsBatch
from tensorvitals.torch_internals import distributed, version_of
from tensorvitals.torch_internals.pytree import tensor_leaves

Reading = DeferredResult[MomentsBatch]

_KIND = "gradient_misscaled"
_SAMPLED_WEIGHTS = 4
_SAMPLED_INPUTS = 4
_MAX_BACKWARDS = 256  # in one step
_MAX_FACTS = 24
_STEPS_TO_JUDGE = 3
_FORM_NODES = 16
_SHARDED = "the gradients are sharded"


@dataclass
class _Backward:
    """One backward of a step, with the forwards that led to it."""

    layers: list[str] = field(default_factory=list)
    inputs: list[Reading] = field(default_factory=list)
    has_input_gradient: bool = False
    form: tuple[str, ...] = ()  # the ops nearest to the loss
    is_one_term: bool = False
    reduces_each_row: bool = False
    versions: int = 0
    weights: Reading | None = None
    before: Reading | None = None  # the sampled gradients
    after: Reading | None = None
    norm: float | None = None  # of all gradients afterwards, without the loss scale


class GradientScaleListener(StepListener):
    """Emits how the gradients changed outside backward, and what each micro-batch weighed."""

    only_inspects = True

    def __init__(
        self,
        model_index: ModelIndex,
        optimizers: list[OptimizerHook],
        recorder: Recorder,
        gradients: DeferredResult[MomentsBatch | None],
    ) -> None:
        self._model_index = model_index
        self._optimizers = optimizers
        self._recorder = recorder
        self._gradients = gradients
        self._is_on = False
        self._sampled: list[Tensor] = []
        self._backwards: list[_Backward] = []
        self._next = _Backward()
        self._scale: Number = 1.0
        self._facts = 0
        self._steps_judged = 0

    def on_step_begin(self, step: Step) -> None:
        self._is_on = step.inspects_loss and bool(self._optimizers) and self._facts < _MAX_FACTS

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if self._is_on and len(self._next.layers) < _MAX_BACKWARDS:
            tensors = tensor_leaves(inputs)
            self._next.layers.append(layer.name)
            self._next.has_input_gradient |= any(tensor.requires_grad for tensor in tensors)
            if len(self._next.inputs) < _SAMPLED_INPUTS:
                self._next.inputs.append(self._measure(tensors[:_SAMPLED_INPUTS]))

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if not self._is_on:
            return
        nodes = root_nodes(roots)
        backward = self._next
        backward.form = tuple(map(op, walk(nodes, _FORM_NODES)))
        backward.is_one_term = len(loss_terms.terms(nodes)) == 1
        backward.reduces_each_row = loss_terms.reduces_each_row(nodes)
        if self._backwards:
            backward.before = self._measure([weight.grad for weight in self._sampled])

    def on_backward_end(self, step: Step) -> None:
        if not self._is_on:
            return
        if len(self._backwards) >= _MAX_BACKWARDS:
            self._stop()
            return
        if not self._backwards:
            self._sampled = self._choose()
        backward = self._next
        self._next = _Backward()
        self._backwards.append(backward)
        weights = self._model_index.parameters.tensors()
        backward.versions = sum(version_of(weight) for weight in weights if weight is not None)
        backward.weights = self._measure(self._sampled)
        backward.after = self._measure([weight.grad for weight in self._sampled])
        self._scale = self._recorder.scale
        self._recorder.after_sync(self._read_norm, backward)

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        if not self._is_on or optimizer is None or optimizer not in self._optimizers[:1]:
            return
        if self._backwards:
            backend = self._recorder.backend
            gradients = tuple(weight.grad for weight in self._sampled)
            applied = backend.measure(gradients, backend.number(optimizer.gradient_scale()))
            is_16_bit = any(g is not None and g.element_size() < 4 for g in gradients)
            data = {
                "optimizer": type(optimizer.optimizer).__name__,
                "follows_scale": isinstance(optimizer.optimizer, SGD | ASGD),
            }
            readings = self._backwards, applied, self._scale, 1e-2 if is_16_bit else 1e-4
            self._recorder.after_sync(self._judge_if_read, step, data, *readings)
        self._stop()

    def on_step_end(self, step: Step) -> None:
        if self._is_on:
            self._stop()

    def before_close(self, step: Step, error: BaseException | None) -> None:
        self._recorder.after_sync(self._explain_gap, step.number)

    def _stop(self) -> None:
        self._is_on = False
        self._sampled = []
        self._backwards = []
        self._next = _Backward()

    def _measure(self, tensors: list[Any]) -> Reading:
        return self._recorder.backend.measure(tuple(tensors))

    def _choose(self) -> list[Tensor]:
        """Return the smallest weight of each part of the model. Sharding moves gradients about."""
        parameters = self._model_index.parameters
        if isinstance(parameters, ShardedTensorRefs) and (parameters.flat or parameters.records()):
            return []
        held = [w for w in self._optimizers[0].held() if w.is_leaf]
        held = [w for w in held if w.grad is not None and w.grad.layout == torch.strided]
        length = -(-len(held) // _SAMPLED_WEIGHTS) or 1
        return [min(held[i : i + length], key=Tensor.numel) for i in range(0, len(held), length)]

    def _read_norm(self, backward: _Backward) -> None:
        batch = self._gradients()
        if batch is not None and not batch.flags and math.isfinite(batch.squares):
            backward.norm = math.sqrt(batch.squares)

    def _judge_if_read(self, *readings: Any) -> None:
        with contextlib.suppress(NotArrivedError):  # an interrupt cost a micro-batch its readings
            self._judge(*readings)

    def _judge(
        self,
        step: Step,
        data: dict[str, Any],
        backwards: list[_Backward],
        applied: Reading,
        loss_scale: Number,
        tolerance: float,
    ) -> None:
        last = backwards[-1]
        if last.after is None or not last.norm:
            return  # an overflow, or no signal
        scale = as_scale(loss_scale)
        unscaled = last.after().divided(scale)
        factor = common_factor(unscaled, applied(), tolerance)
        discarded = 0
        rescaled = []
        is_cleared = False
        for count, (earlier, later) in enumerate(pairwise(backwards), 1):
            if earlier.after is None or later.before is None:
                continue
            if were_cleared(earlier.after(), later.before()):
                is_cleared = True
                discarded = count if _are_micro_batches(earlier, later) else discarded
            shrunk = common_factor(earlier.after(), later.before(), tolerance)
            # Two different losses may each be clipped on purpose.
            if shrunk and shrunk < 0.98 and earlier.norm and earlier.form == later.form:
                rescaled.append([shrunk, shrunk * earlier.norm])
        # Several ranks, or several losses, may be combined by hand.
        is_combined = is_cleared or distributed.is_initialized()
        data |= {
            "backwards": len(backwards),
            "scale": scale,
            "norm": last.norm,
            "factor": factor,
            "growth": 0.0 if factor or is_combined else largest_growth(unscaled, applied()),
            "discarded": discarded if factor else 0,
            "is_divided": "Div" in last.form[:2],
            "rescaled": rescaled[:8],
            "labels": None if is_cleared or rescaled else _labels(step.supervision, backwards),
        }
        if len(backwards) > 1 or scale != 1 or data["growth"] > 1 or data["labels"]:
            self._facts += 1
            self._recorder.sink.add_fact(Fact("gradient_scale", step.number, data))
        self._steps_judged += 1
        if self._steps_judged == _STEPS_TO_JUDGE:
            self._recorder.sink.add_fact(_check(step.number, data, bool(len(unscaled))))

    def _explain_gap(self, step: int) -> None:
        if self._steps_judged < _STEPS_TO_JUDGE:
            reason = (
                f"fewer than {_STEPS_TO_JUDGE} updates had finite gradients that were not all zero"
                if self._optimizers
                else "no optimizer is watched"
            )
            self._recorder.sink.add_fact(not_applicable(_KIND, step, "gradients", reason))


def _check(step: int, data: dict[str, Any], is_followed: bool) -> Fact:
    done = []
    if is_followed and data["backwards"] > 1:
        done.append(f"looked for clearing or clipping between {data['backwards']} backwards")
    if is_followed and data["scale"] != 1:
        done.append("compared the applied gradients with the loss scale")
    if data["labels"] and data["backwards"] > 1:
        done.append("compared each micro-batch's weight with its number of labels")
    if done:
        return checked(_KIND, step, "gradients", "; ".join(done))
    reason = "each update has one backward, and no loss scale"
    return not_applicable(_KIND, step, "gradients", reason if is_followed else _SHARDED)


def _are_micro_batches(earlier: _Backward, later: _Backward) -> bool:
    """Return whether the two apply one loss and the same weights to different data.

    SAM, attacks, GANs and meta-learning also clear gradients within a step, but differ in these.
    """
    if earlier.has_input_gradient or earlier.weights is None or later.weights is None:
        return False
    return (
        (earlier.layers, earlier.form, earlier.versions)
        == (later.layers, later.form, later.versions)
        and _fingerprints([earlier.weights]) == _fingerprints([later.weights])
        and _fingerprints(earlier.inputs) != _fingerprints(later.inputs)
    )


def _fingerprints(readings: list[Reading]) -> list[int]:
    batches = [read() for read in readings]
    return [batch[at].fingerprint for batch in batches for at in range(len(batch))]


def _labels(supervision: list[Supervision], backwards: list[_Backward]) -> dict[str, Any] | None:
    """Return each micro-batch's count of labels and total weight, if its labels weigh the same."""
    first_head = [one for one in supervision if one.head == supervision[0].head]
    is_one_backward = len(backwards) == 1 and len(first_head) > 2
    if len(backwards) < 2 and not (is_one_backward or distributed.is_initialized()):
        return None
    # Only some of the losses may have been divided.
    forms = {tuple(name for name in one.form if name != "Div") for one in backwards}
    shortest = min(map(len, forms))
    if len({form[:shortest] for form in forms}) > 1:
        return None
    parts = len(first_head) if is_one_backward else len(backwards)
    if not len(first_head) == len({one.call for one in first_head}) == parts:
        return None
    counts = []
    totals = []
    for one in first_head:
        if one.weights is None:
            return None
        weights = one.weights.numpy()[one.targets.numpy() != IGNORED]
        if len(weights) and not 0 < weights.max() <= 1.02 * weights.min():
            return None  # weighted by class, by sequence or by advantage
        counts.append(len(weights))
        totals.append(float(weights.sum()))
    return {
        "counts": counts,
        "weights": totals,
        "are_tokens": first_head[0].targets.dim() > 1,
        "is_one_backward": is_one_backward,
        "is_by_row": backwards[0].reduces_each_row,
        "is_only_loss": backwards[0].is_one_term,
    }
