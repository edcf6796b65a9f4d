"""Emits facts about the model that no statistic shows, for the rules to use."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from tensorvitals.capture import model_summary, parallel
from tensorvitals.capture.autograd import layer_roles
from tensorvitals.capture.autograd.walk import root_nodes
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer, ShardedTensorRefs
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.stale_gradients import ZeroGradCheck
from tensorvitals.capture.step import Step
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.console import info
from tensorvitals.torch_internals import distributed

_STATE_PERIOD = 8  # steps
_TRACED_STEPS = 2  # only the first few, since walking a whole graph is slow
_MAX_GRAPHS_A_STEP = 4
_MAX_CHANGES = 256  # of one kind, for a loop that changes something at every step


class ModelFactCollector(StepListener):
    """Describes module types and modes, parameters and placement, in recorded steps."""

    def __init__(
        self, config: WatchConfig, optimizers: list[OptimizerHook], recorder: Recorder
    ) -> None:
        self._model_index = config.model_index
        self._optimizers = optimizers
        self._recorder = recorder
        labels = [label for label, _ in config.labelled_optimizers()]
        self._labelled = list(zip(labels, optimizers, strict=True))
        self._zero_grad_checks = {
            hook: ZeroGradCheck(hook, recorder, config.model_index.parameters)
            for hook in optimizers
        }
        self._roles = layer_roles.LayerRoles()
        self._traces_left = _TRACED_STEPS
        self._is_tracing = False  # in this step
        self._modes = model_summary.EvalModeFinder(config.model_index)
        self._steps = 0
        self._graphs = 0
        self._state_is_due = False
        self._next_state = 0  # the step in which it is due
        self._validated_at: int | None = None
        self._was_training = False
        self._parameters_signature: object = None
        self._last_emitted: dict[str, dict[str, Any]] = {}
        self._changes: dict[str, int] = {}
        self._has_ddp = False
        self._is_reduced = False
        self._is_local_sgd = False
        self._has_own_steps = False

    def on_model_change(self) -> None:
        self._modes = model_summary.EvalModeFinder(self._model_index)
        self._state_is_due = True
        if not self._steps:
            return
        types = model_summary.module_types(self._model_index)
        if types != self._last_emitted.get("modules", {}).get("types"):
            # What a layer feeds may have changed too. The next steps with histograms trace it.
            self._roles = layer_roles.LayerRoles()
            self._traces_left = _TRACED_STEPS
            self._emit("modules", {"types": types})
            self._emit("wiring", self._roles.describe())
        self._emit_parameters()
        if "placement" in self._last_emitted:
            self._emit_placement()

    def on_step_begin(self, step: Step) -> None:
        if step.records_gradients and (self._steps < 2 or step.number >= self._next_state):
            self._state_is_due = True
            self._next_state = (step.number // _STATE_PERIOD + 1) * _STATE_PERIOD
        if not step.recorded:
            return
        if not self._steps:
            self._emit("modules", {"types": model_summary.module_types(self._model_index)})
            self._emit_parameters()
            self._inspect_parallelism()
        self._steps += 1
        self._is_tracing = self._traces_left > 0 and self._recorder.details is not None
        self._traces_left -= self._is_tracing
        self._graphs = 0
        self._is_reduced = False

    def saw_output(self, layer: Layer, tensor: Tensor) -> None:
        """Note a layer's first output. This is called only in steps that take histograms."""
        self._roles.saw_output(layer.name, tensor, mark=self._is_tracing)

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if not (step.recorded or torch.is_grad_enabled()):  # else its rows show it
            self._validated_at = step.number

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        if step.recorded:
            self._inspect_backward(roots)

    def on_input_backward(self, step: Step, roots: Any) -> None:
        if step.recorded or step.next_is_recorded:  # it adds to the weights' gradients as well
            self._inspect_backward(roots)

    def before_update(self, step: Step, optimizer: OptimizerHook) -> None:
        if not step.recorded:
            if step.records_gradients:
                self._emit_state_if_due()
            return
        self._zero_grad_checks[optimizer].update_begins()
        if self._has_ddp and not (self._is_reduced or self._is_local_sgd or optimizer.has_closure):
            self._is_local_sgd = True  # the whole step ran under no_sync
            self._emit_placement()
        if self._has_ddp and not self._has_own_steps and parallel.has_own_steps(self._model_index):
            self._has_own_steps = True
            self._emit_placement()
        placement = self._last_emitted.get("placement")
        if placement and len(placement["partial_gradients"]) < len(
            self._model_index.partial_gradients
        ):
            self._emit_placement()
        # Not sooner: an adversarial attack runs a backward of its own in eval mode.
        self._emit_state_if_due()

    def _inspect_backward(self, roots: Any) -> None:
        for check in self._zero_grad_checks.values():
            check.backward_begins()
        if self._has_ddp:
            ddps = parallel.ddps(self._model_index)
            self._is_reduced |= any(ddp.require_forward_param_sync for ddp in ddps)
        if self._recorder.details is not None and self._graphs < _MAX_GRAPHS_A_STEP:
            self._graphs += 1
            self._read_graph(roots)
        if not self._optimizers:
            self._emit_state_if_due()

    def _emit_state_if_due(self) -> None:
        is_training = self._model_index.model.training
        if self._state_is_due or is_training != self._was_training:
            self._state_is_due = False
            self._was_training = is_training
            self._emit_parameters()
            self._emit("modes", {"parts": self._modes.parts_in_eval()})

    def _inspect_parallelism(self) -> None:
        parameters = self._model_index.parameters
        if not isinstance(parameters, ShardedTensorRefs):
            return
        parameters.records()
        parameters.is_final = True
        if not distributed.is_initialized():
            return
        parallel.find_drivers(self._model_index)
        self._has_ddp = bool(parallel.ddps(self._model_index))
        self._emit_placement()
        if torch.distributed.get_rank() == 0:
            for limit in parallel.limits(self._model_index):
                info(f"{limit}.")

    def _emit_placement(self) -> None:
        if torch.distributed.get_world_size() > 1:
            placement = parallel.placement(self._model_index, self._is_local_sgd)
            self._emit("placement", dataclasses.asdict(placement))

    def _emit_parameters(self) -> None:
        signature = model_summary.parameters_signature(self._model_index, self._optimizers)
        if signature != self._parameters_signature:
            self._parameters_signature = signature
            self._emit("parameters", model_summary.parameters(self._model_index, self._labelled))

    def _read_graph(self, roots: Any) -> None:
        if self._is_tracing:
            self._roles.trace(root_nodes(roots))
        self._emit("wiring", self._roles.describe())

    def _emit(self, kind: str, data: dict[str, Any]) -> None:
        """Emit a fact if it has changed. At the limit, the modes are reset to "none known"."""
        if data != self._last_emitted.get(kind) and self._changes.get(kind, 0) < _MAX_CHANGES:
            self._last_emitted[kind] = data
            self._changes[kind] = self._changes.get(kind, 0) + 1
            is_last = kind == "modes" and self._changes[kind] == _MAX_CHANGES
            if kind == "modes" and self._validated_at is not None:
                data = data | {"validated_at": self._validated_at}
            self._add(kind, {"parts": []} if is_last else data)

    def _add(self, kind: str, data: dict[str, Any]) -> None:
        sink = self._recorder.sink
        sink.add_fact(Fact(kind, sink.step, data))
