"""Looks at what no statistic shows, and tells the rules of it as facts."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from tensorvitals.capture import model_summary, parallel
from tensorvitals.capture.autograd import layer_roles, loss_misuse
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.model_index import Layer, ShardedTensorRefs
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.stale_gradients import ZeroGradCheck
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.console import info
from tensorvitals.torch_internals import distributed

_SURVEY_PERIOD = 8  # recorded steps
_WIRING_STEPS = 2  # the first so many; walking a whole graph is slow
_MAX_GRAPHS_A_STEP = 4
_MAX_CHANGES = 256  # of one kind, for a loop that changes something at every step


class ModelFactCollector:
    """The watcher calls this in recorded steps only, and catches what it raises."""

    def __init__(
        self, plan: WatchConfig, optimizers: list[OptimizerHook], recorder: Recorder
    ) -> None:
        self._model_index = plan.model_index
        self._optimizers = optimizers
        self._recorder = recorder
        labels = [label for label, _ in plan.labelled_optimizers()]
        self._labelled = list(zip(labels, optimizers, strict=True))
        self._clearing = {
            tap: ZeroGradCheck(tap, recorder, plan.model_index.parameters) for tap in optimizers
        }
        self._wiring = layer_roles.LayerRoles()
        self._traces_left = _WIRING_STEPS
        self._is_tracing = False  # in this step
        self._modes = model_summary.Modes(plan.model_index)
        self._steps = 0
        self._graphs = 0
        self._survey_is_due = False
        self._was_training = False
        self._parameters_signature: object = None
        self._last_told: dict[str, dict[str, Any]] = {}
        self._changes: dict[str, int] = {}
        self._misuses: set[str] = set()
        self._has_ddp = False
        self._is_reduced = False
        self._is_local_sgd = False
        self._has_own_steps = False

    def model_changed(self) -> None:
        self._modes = model_summary.Modes(self._model_index)
        self._survey_is_due = True
        if not self._steps:
            return
        types = model_summary.module_types(self._model_index)
        if types != self._last_told.get("modules", {}).get("types"):
            # What a layer feeds may have changed too. The next steps with histograms trace it.
            self._wiring = layer_roles.LayerRoles()
            self._traces_left = _WIRING_STEPS
            self._tell("modules", {"types": types})
            self._tell("wiring", self._wiring.describe())
        self._survey_parameters()
        if "placement" in self._last_told:
            self._tell_placement()

    def step_begins(self) -> None:
        """The step's first training forward is about to run."""
        if not self._steps:
            self._tell("modules", {"types": model_summary.module_types(self._model_index)})
            self._survey_parameters()
            self._survey_ranks()
        self._survey_is_due |= self._steps < 2 or self._steps % _SURVEY_PERIOD == 0
        self._steps += 1
        self._is_tracing = self._traces_left > 0 and self._recorder.details is not None
        self._traces_left -= self._is_tracing
        self._graphs = 0
        self._is_reduced = False

    def saw_output(self, layer: Layer, tensor: Tensor) -> None:
        """Each layer's first output, only in the steps that take histograms."""
        self._wiring.saw_output(layer.name, tensor, mark=self._is_tracing)

    def backward_begins(self, roots: Any) -> None:
        """`roots` is what backward was given."""
        for check in self._clearing.values():
            check.backward_begins()
        if self._has_ddp:
            ddps = parallel.ddps(self._model_index)
            self._is_reduced |= any(ddp.require_forward_param_sync for ddp in ddps)
        if self._recorder.details is not None and self._graphs < _MAX_GRAPHS_A_STEP:
            self._graphs += 1
            self._read_graph(roots)
        if not self._optimizers:
            self._survey()

    def update_begins(self, optimizer: OptimizerHook) -> None:
        """The optimizer is about to step. With a closure, its gradients are not yet made."""
        self._clearing[optimizer].update_begins()
        if self._has_ddp and not (self._is_reduced or self._is_local_sgd or optimizer.has_closure):
            self._is_local_sgd = True  # the whole step ran under no_sync
            self._tell_placement()
        if self._has_ddp and not self._has_own_steps and parallel.has_own_steps(self._model_index):
            self._has_own_steps = True
            self._tell_placement()
        placement = self._last_told.get("placement")
        if placement and len(placement["partial_gradients"]) < len(
            self._model_index.partial_gradients
        ):
            self._tell_placement()
        # Not sooner: an adversarial attack runs a backward of its own in eval mode.
        self._survey()

    def _survey(self) -> None:
        is_training = self._model_index.model.training
        if self._survey_is_due or is_training != self._was_training:
            self._survey_is_due = False
            self._was_training = is_training
            self._survey_parameters()
            self._tell("modes", {"parts": self._modes.parts_in_eval()})

    def _survey_ranks(self) -> None:
        parameters = self._model_index.parameters
        if not isinstance(parameters, ShardedTensorRefs):
            return
        parameters.records()
        parameters.is_settled = True
        if not distributed.is_initialized():
            return
        parallel.find_drivers(self._model_index)
        self._has_ddp = bool(parallel.ddps(self._model_index))
        self._tell_placement()
        for limit in (
            parallel.limits(self._model_index) if torch.distributed.get_rank() == 0 else ()
        ):
            info(f"{limit}.")

    def _tell_placement(self) -> None:
        if torch.distributed.get_world_size() > 1:
            placement = parallel.placement(self._model_index, self._is_local_sgd)
            self._tell("placement", dataclasses.asdict(placement))

    def _survey_parameters(self) -> None:
        signature = model_summary.parameters_signature(self._model_index, self._optimizers)
        if signature != self._parameters_signature:
            self._parameters_signature = signature
            self._tell("parameters", model_summary.parameters(self._model_index, self._labelled))

    def _read_graph(self, roots: Any) -> None:
        tensors = roots if isinstance(roots, tuple | list) else [roots]
        nodes = [t.grad_fn for t in tensors if isinstance(t, torch.Tensor) and t.grad_fn]
        if self._is_tracing:
            self._wiring.trace(nodes)
        self._tell("wiring", self._wiring.describe())
        for misuse in loss_misuse.misuses(nodes):
            if misuse["problem"] not in self._misuses:
                self._misuses.add(misuse["problem"])
                self._add("loss_graph", misuse)

    def _tell(self, kind: str, data: dict[str, Any]) -> None:
        """Send a fact if it has changed. Past the limit, a last one says that we lost track."""
        if data != self._last_told.get(kind) and self._changes.get(kind, 0) < _MAX_CHANGES:
            self._last_told[kind] = data
            self._changes[kind] = self._changes.get(kind, 0) + 1
            is_last = kind == "modes" and self._changes[kind] == _MAX_CHANGES
            self._add(kind, {"parts": []} if is_last else data)

    def _add(self, kind: str, data: dict[str, Any]) -> None:
        sink = self._recorder.sink
        sink.add_fact(Fact(kind, sink.step, data))
