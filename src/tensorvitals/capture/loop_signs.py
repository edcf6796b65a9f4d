"""Looks for signs that the loop is reinforcement learning or a GAN, even if it logs nothing."""

from collections import Counter
from collections.abc import Mapping
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals.capture.autograd import rl_losses
from tensorvitals.capture.autograd.walk import Node, root_nodes
from tensorvitals.capture.backends import Number
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer, TensorRefs
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.core.progress import LOOP_SIGN, WEIGHTS_COPIED
from tensorvitals.core.records import Fact
from tensorvitals.torch_internals import unobserved
from tensorvitals.torch_internals.pytree import tensor_leaves

_MAX_GRAPHS_A_STEP = 8
_MAX_READS = 8  # of a loss's constants, which cost a few kernels
_MAX_LOADS = 512
_EPISODE = 8  # calls on one observation, or terms of a loss
_MAX_OBSERVATIONS = 16  # rows in a call that acts, and such calls in a step
_BATCH_TO_OBSERVATIONS = 8
_MAX_SCORES = 2  # that a discriminator gives a sample or a patch
_ACTING_STEPS = 16
_MAX_ACTING_PERIOD = 4  # steps


class LoopSigns(StepListener):
    """Emits each sign of `core/progress.py` once, and each copy of the weights to another module.

    The loss and the order of calls are read only in the steps that take histograms.
    """

    only_inspects = True

    def __init__(
        self,
        parameters: TensorRefs,
        optimizers: list[OptimizerHook],
        recorder: Recorder,
        batch_dim: int,
    ) -> None:
        self._optimizers = optimizers
        self._parameters = parameters
        self._recorder = recorder
        self._batch_dim = batch_dim
        self._emitted: set[str] = set()
        self._reads = 0
        self._loads = 0
        self._batch_size = 0
        self._has_regression = False
        self._value_turns: set[int] = set()  # the turns of a step whose loss fits varied values
        # Of the inspected step `_step`.
        self._step = -1
        self._graphs = 0
        self._called: list[str] = []  # since the last update
        self._is_wide: dict[str, bool] = {}  # the layer returns more than a score for each sample
        self._turns: dict[int, list[str]] = {}  # the layers called for each optimizer, by its id
        # The recent steps with calls that may act, and how many each had.
        self._acting: dict[int, int] = {}

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if self._inspects(step):
            self._called.append(layer.name)
            self._batch_size = self._rows(inputs)

    def on_forward_end(self, step: Step, output: Any) -> None:
        if len(self._optimizers) > 1 and self._inspects(step) and self._called:
            self._is_wide[self._called[-1]] = all(map(_is_wide, tensor_leaves(output)))

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if not self._inspects(step) or self._emitted or self._graphs >= _MAX_GRAPHS_A_STEP:
            return
        self._graphs += 1
        nodes = root_nodes(roots)
        with unobserved():
            self._read_products(rl_losses.products(nodes))
            self._read_regressions(rl_losses.regressions(nodes))

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        if not self._inspects(step) or not self._called:
            return
        self._turns[id(optimizer)] = self._called
        self._called = []
        for (first, a), (second, b) in permutations(enumerate(self._turns.values()), 2):
            # A shared trunk is called in both turns too, but is not the last to be called.
            head = a[-1]
            # Nor is a classifier or a decoder a discriminator, unless one turn calls it more often.
            is_alike = self._is_wide.get(head) and a.count(head) == b.count(head)
            if head in b and len({*a, *b}) > 1 and not is_alike:
                self._recorder.after_sync(self._name_shared_head, first, second)

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        """Count calls on a few observations, in most steps. Validation is rarer, or larger."""
        if not self._has_regression or self._emitted:
            return
        limit = min(_MAX_OBSERVATIONS, self._batch_size / _BATCH_TO_OBSERVATIONS)
        if not 0 < self._rows(inputs) <= limit:
            return
        acting = self._acting
        if step.number not in acting and len(acting) == _ACTING_STEPS:
            is_frequent = step.number - min(acting) <= _ACTING_STEPS * _MAX_ACTING_PERIOD
            if is_frequent and max(acting.values()) <= _MAX_OBSERVATIONS:
                self._emit("acting")
            acting.clear()
        acting[step.number] = acting.get(step.number, 0) + 1

    def module_loaded(self, module: nn.Module, state: Any) -> None:
        """Detect `target.load_state_dict(model.state_dict())`."""
        self._loads += 1
        name, own = next(module.named_parameters(), ("", None))
        if self._loads > _MAX_LOADS or not isinstance(state, Mapping):
            return
        source = _address(state.get(name))
        if source not in (0, _address(own)) and source in map(_address, self._parameters.tensors()):
            sink = self._recorder.sink
            sink.add_fact(Fact(WEIGHTS_COPIED, sink.step, {}))

    def _inspects(self, step: Step) -> bool:
        if self._recorder.details is None:
            return False
        if step.number != self._step:
            self._step = step.number
            self._graphs = 0
            self._called = []
            self._turns = {}
        return True

    def _read_products(self, products: list[Node]) -> None:
        if any(map(rl_losses.is_clipped_ratio, products)):
            self._emit("policy_gradient")
            return
        weights = [w for w in map(rl_losses.log_prob_weight, products) if w is not None]
        # Single numbers only scale the terms of a loss, unless each term has its own call.
        calls = max(Counter(self._called).values(), default=0)
        if min(len(weights), calls) < _EPISODE:
            weights = [w for w in weights if w.numel() > 1 and w.is_floating_point()][:1]
        if not weights or self._reads >= _MAX_READS:
            return
        self._reads += 1
        values = torch.cat([w.flatten().float() for w in weights if w.device == weights[0].device])
        low, high = values.aminmax()
        # Masks and sample weights are never negative. Returns without a baseline may not be either.
        is_policy = (low < 0) & (high > 0)
        if self._batch_size == 1 and calls >= _EPISODE:
            is_policy |= _is_varied(values)
        self._recorder.after_sync(self._confirm_policy, self._recorder.backend.number(is_policy))

    def _read_regressions(self, regressions: list[Node]) -> None:
        self._has_regression |= bool(regressions)
        if len(regressions) <= 2 and any(map(rl_losses.fits_chosen_actions, regressions)):
            self._emit("q_learning")
        # A least-squares GAN fits the labels 0 and 1, and a critic fits returns.
        if len(self._optimizers) < 2 or not regressions or self._reads >= _MAX_READS:
            return
        if (targets := rl_losses.scalar_targets(regressions[0])) is not None:
            self._reads += 1
            is_varied = self._recorder.backend.number(_is_varied(targets))
            self._recorder.after_sync(self._confirm_values, len(self._turns), is_varied)

    def _confirm_policy(self, is_policy: Number) -> None:
        if float(is_policy):
            self._emit("policy_gradient")

    def _confirm_values(self, turn: int, is_varied: Number) -> None:
        if float(is_varied):
            self._value_turns.add(turn)

    def _name_shared_head(self, *turns: int) -> None:
        if not self._value_turns.issuperset(turns):  # or both only fit their labels
            self._emit("critic" if self._value_turns else "discriminator")

    def _rows(self, inputs: Any) -> int:
        """Return the batch size. A vector is taken for a single observation."""
        first = next((t for t in tensor_leaves(inputs) if not t.is_nested), None)
        if first is None:
            return 0
        return first.shape[self._batch_dim] if first.dim() > max(self._batch_dim, 1) else 1

    def _emit(self, sign: str) -> None:
        if sign not in self._emitted:
            self._emitted.add(sign)
            sink = self._recorder.sink
            sink.add_fact(Fact(LOOP_SIGN, sink.step, {"sign": sign}))


def _is_varied(values: Tensor) -> Tensor:
    """Return whether there are more than two distinct values."""
    low, high = values.aminmax()
    return ((values > low) & (values < high)).any()


def _is_wide(output: Tensor) -> bool:
    return not output.is_nested and output.dim() > 1 and min(output.shape[1:]) > _MAX_SCORES


def _address(tensor: Any) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return int(tensor.data_ptr()) if is_plain else 0
