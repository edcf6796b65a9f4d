"""Evaluates a step's loss again in the sandbox, and adds the op, line and samples to its event."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.core.errors import ReplayError
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.core.records import flags_of_number
from tensorvitals.debugging.incidents.diagnose import (
    Diagnosis,
    with_explanation,
    with_lines,
    with_sample_ids,
)
from tensorvitals.debugging.incidents.loss_code.callers import Callers
from tensorvitals.debugging.incidents.loss_code.frames import FrameRecord, MicroBatch, StepFrames
from tensorvitals.debugging.incidents.loss_code.runtime import NonFiniteVariable, Runtime
from tensorvitals.debugging.incidents.loss_code.syntax import Sources
from tensorvitals.debugging.incidents.nonfinite_tracer import OpOrigin, OpSite
from tensorvitals.debugging.incidents.operand_capture import CapturedOp, OpCapture, decode
from tensorvitals.debugging.incidents.operands import OperandExplanation
from tensorvitals.debugging.incidents.replay_step import (
    ModelWithWeights,
    fault_in_backward,
)
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.op_tracer import without_saved_tensors
from tensorvitals.debugging.tracing.sandbox import Isolation
from tensorvitals.debugging.tracing.snapshot import ForwardCall, StepSnapshot
from tensorvitals.debugging.tracing.user_code import lines_among, running_locations
from tensorvitals.torch_internals.pytree import tensor_leaves

_MAX_MICRO_BATCHES = 4  # that are tried, if it is not known which one failed
# Copying a container or calling a distribution can run a method of the user's.
_OTHER_CODE = "the code around the model"
_IMPORT = "lift_fresh"  # the op that brings in values from Python or NumPy


@dataclass
class _Fault:
    """What an evaluation found. `site` is the first op that used `variable`, if there is one."""

    site: OpSite
    in_backward: bool = False
    variable: NonFiniteVariable | None = None
    samples: list[int] | None = None
    forward: int = 0  # the call that the samples belong to


class _InputReachedError(ReplayError):
    """Ends the evaluation at the call of the model whose input was not finite."""


def investigate_loss(
    target: ModelWithWeights, frames: StepFrames, event: NonFiniteEvent, snapshot: StepSnapshot
) -> Diagnosis | None:
    """Look in the code around the model's calls for a fault that the model does not explain.

    Return None unless the evaluation reproduces the fault there.
    """
    if event.phase != "input":
        if event.reproduced or event.nonfinite_state:
            return None
        if event.reached not in ("loss", "gradient") and event.phase != "backward":
            return None
        event = event.replace(phase="forward" if event.reached == "loss" else "backward")
    running = frames.running()
    if event.mode == "eval":  # the call is still running, and its operands are the input
        suspects = [(0, MicroBatch(backward=running))]
    else:
        suspects = _suspects(frames, event)
    for index, micro_batch in suspects:
        # Saved tensors take memory, but code that takes gradients itself needs them.
        for keeps_graph in (True,) if event.phase == "backward" else (False, True):
            evaluation = _Evaluation(
                target.model, micro_batch, running, event, snapshot.batch_dim, keeps_graph
            )
            try:
                fault = target.sandbox.run(evaluation.find_fault, _OTHER_CODE)
            except ReplayError:
                return None
            if fault is not None:
                return _diagnose(target, evaluation, fault, event.replace(micro_batch=index))
    return None


def with_output_gradients(
    target: ModelWithWeights, frames: StepFrames, event: NonFiniteEvent, snapshot: StepSnapshot
) -> list[ForwardCall]:
    """Return the step's calls, with the output gradients that are not held computed again.

    That is done only for the event's micro-batch, by evaluating its loss and differentiating that.
    """
    micro_batch = frames.micro_batches().get(event.micro_batch or 0, MicroBatch())
    calls = [forward for forward, _ in micro_batch.calls]
    is_held = [gradient is not None for call in calls for gradient in call.gradients.values()]
    if (is_held and all(is_held)) or micro_batch.backward is None or snapshot.gap is not None:
        return snapshot.forwards
    event = event.replace(phase="backward")
    running = frames.running()
    evaluation = _Evaluation(target.model, micro_batch, running, event, snapshot.batch_dim, True)
    try:
        found = target.sandbox.run(evaluation.output_gradients)
    except ReplayError:
        return snapshot.forwards
    filled = {call: dataclasses.replace(call, gradients=dict(call.gradients)) for call in calls}
    for (index, slot), gradient in found.items():
        filled[calls[index]].gradients[slot] = gradient
    return [filled.get(forward, forward) for forward in snapshot.forwards]


def _diagnose(
    target: ModelWithWeights, evaluation: "_Evaluation", fault: _Fault, event: NonFiniteEvent
) -> Diagnosis:
    event = _with_fault(event, fault, target.model)
    if event.phase == "forward" and evaluation.loss is not None:
        event = event.replace(flags=flags_of_number(evaluation.loss) or event.flags)
    if fault.samples and event.phase != "input":
        calls = [forward for forward, _ in evaluation.micro_batch.calls]
        call = fault.forward if len(calls) > 1 else None
        event = with_sample_ids(event.replace(samples=fault.samples, call=call), calls[call or 0])
    captured = CapturedOp()
    if event.explanation is None:
        with contextlib.suppress(ReplayError):  # the op and its line are still known
            capture = functools.partial(evaluation.capture, fault)
            captured = decode(target.sandbox.run(capture, _OTHER_CODE))
    if captured.explanation is not None:
        event = with_explanation(event, captured.explanation)
    return Diagnosis(event, captured.op)


def _suspects(frames: StepFrames, event: NonFiniteEvent) -> list[tuple[int, MicroBatch]]:
    """Return the micro-batches that may have the fault, the likeliest first."""
    suspects = [
        (index, micro_batch)
        for index, micro_batch in frames.micro_batches().items()
        if micro_batch.loss is None
        or (micro_batch.backward is not None and _may_have(event, micro_batch.loss))
    ]
    return sorted(suspects, key=lambda pair: pair[0] != event.micro_batch)[:_MAX_MICRO_BATCHES]


def _may_have(event: NonFiniteEvent, loss: SupportsFloat) -> bool:
    return event.phase == "input" or math.isfinite(loss) == (event.phase == "backward")


def _with_fault(event: NonFiniteEvent, fault: _Fault, model: nn.Module) -> NonFiniteEvent:
    site = fault.site
    caller = lines_among(running_locations()).user  # of a library that has the whole loop
    event = with_lines(event.replace(op=site.op), site.source or caller, site.library_source)
    if event.phase != "input" or event.where:
        event = event.replace(
            phase="backward" if event.phase == "backward" else "forward",
            where="",
            in_loss=True,
            method=_method_at(event.source, model),
            samples=None,
            sample_ids=None,
            layers_unrecorded=False,
            layers_compiled=False,
            resurfaced=event.phase == "backward" and not fault.in_backward,
        )
    event = event.replace(reproduced=True, not_replayed=None, mismatch_at=None, postponed=False)
    if site.op == _IMPORT:
        text = "This line made a tensor from numbers that were already not finite."
        return with_explanation(event.replace(op=None), OperandExplanation(text, True))
    if (variable := fault.variable) is None:
        return event
    counts = f"{variable.count:,} of {variable.size:,} values that are not finite"
    if variable.assigned_at is None:
        text = f"`{variable.name}` already had {counts}, and {site.op} passed them on."
    else:
        event = with_lines(event.replace(op=None), variable.assigned_at, None)
        text = (
            f"After this line, `{variable.name}` has {counts}. The op that made them is not known."
        )
    return with_explanation(event, OperandExplanation(text, has_nonfinite_operand=True))


def _method_at(source: str | None, model: nn.Module) -> str | None:
    """Return the method of one of the model's classes that has this line, as "Class.method"."""
    file, _, line = (source or ":0").rpartition(":")
    for kind in {base for module in model.modules() for base in type(module).__mro__}:
        for name, member in vars(kind).items():
            code = getattr(member, "__code__", None) if callable(member) else None
            if code and code.co_filename == file and int(line) in {n for *_, n in code.co_lines()}:
                return f"{kind.__name__}.{name}"
    return None


class _Evaluation:
    """The experiments on one micro-batch. Each evaluates its loss from the start."""

    def __init__(
        self,
        model: nn.Module,
        micro_batch: MicroBatch,
        running: FrameRecord | None,
        event: NonFiniteEvent,
        batch_dim: int,
        keeps_graph: bool,
    ) -> None:
        self._model = model
        self.micro_batch = micro_batch
        self._running = running.with_callers() if running else []
        self._event = event
        self._batch_dim = batch_dim
        self._keeps_graph = keeps_graph
        self.loss = None if micro_batch.loss is None else float(micro_batch.loss)
        self._sources = Sources()

    def find_fault(self, isolation: Isolation, stop: Any = None) -> _Fault | None:
        with self._prepared(isolation) as (model_copy, runtime, callers):
            runtime.tracer.stop = stop
            origin = self._find_origin(model_copy, runtime, callers)
            return self._describe(origin, runtime) if origin else None

    def output_gradients(self, isolation: Isolation) -> dict[tuple[int, int], Tensor]:
        """Return the output gradients that are not held, by their call's index and their slot."""
        held = [forward.gradients for forward, _ in self.micro_batch.calls]
        with (
            self._prepared(isolation) as (_, runtime, callers),
            torch.enable_grad(),
            runtime.tracer,
        ):
            loss = self._evaluate_loss(runtime, callers)
            edges = {
                (i, slot): e for (i, slot), e in runtime.edges.items() if held[i].get(slot) is None
            }
            if loss is None or not edges or not self._is_real_loss(loss):
                return {}
            value = float(loss.detach())
            seed = torch.full_like(loss, self.loss / value if self.loss and value else 1)
            runtime.restart()  # frees the outputs
            gradients = torch.autograd.grad(loss, [*edges.values()], seed, allow_unused=True)
            return {key: g for key, g in zip(edges, gradients, strict=True) if g is not None}

    @contextlib.contextmanager
    def _prepared(self, isolation: Isolation) -> Iterator[tuple[ModelCopy, Runtime, Callers]]:
        with ModelCopy(self._model, isolation) as model_copy:
            runtime = Runtime(model_copy, self.micro_batch, self._batch_dim)
            callers = Callers(runtime, self._sources, self._running)
            try:
                with runtime.tracer.module_hooks():
                    yield model_copy, runtime, callers
            finally:
                callers.close()
                runtime.on_model_call = None

    def capture(self, fault: _Fault, isolation: Isolation) -> Any:
        """Evaluate the loss up to the faulty op, and return its operands."""
        capture = OpCapture(fault.site, fault.in_backward, isolation)
        return capture.run(lambda stop: self.find_fault(isolation, stop))

    def _find_origin(
        self, model_copy: ModelCopy, runtime: Runtime, callers: Callers
    ) -> OpOrigin | None:
        tracer = runtime.tracer
        in_inputs: list[OpOrigin] = []

        def check_inputs(layer: str, inputs: Any) -> None:
            with torch_internals.unobserved():
                origin = tracer.first_fault(tensor_leaves(inputs))
            if layer == self._event.where and origin is not None:
                in_inputs.append(origin)
                raise _InputReachedError

        if self._event.phase == "input":
            runtime.on_model_call = check_inputs
        saving = contextlib.nullcontext() if self._keeps_graph else without_saved_tensors()
        try:
            with torch.set_grad_enabled(self._event.mode == "train"), saving, tracer:
                if self._event.mode == "eval":
                    return self._fault_in_operands(runtime, callers)
                loss = self._evaluate_loss(runtime, callers)
        except _InputReachedError:
            return in_inputs[0]
        if loss is None or self._event.phase == "input" or not self._is_real_loss(loss):
            return None
        if self._event.phase == "forward":
            return tracer.first_fault([loss])
        for output, layout in runtime.outputs:
            if output.requires_grad:
                output.register_hook(functools.partial(tracer.note_gradient, layout))
        return fault_in_backward(model_copy, tracer, [loss], [torch.ones_like(loss)])

    def _fault_in_operands(self, runtime: Runtime, callers: Callers) -> OpOrigin | None:
        operands = callers.interpreter.attempt(callers.operands_of_call, self.micro_batch.backward)
        with torch_internals.unobserved():
            return runtime.tracer.first_fault(tensor_leaves(operands))

    def _evaluate_loss(self, runtime: Runtime, callers: Callers) -> Tensor | None:
        for evaluate in self._loss_candidates(callers):
            value = callers.interpreter.attempt(evaluate)
            if isinstance(value, dict):
                value = dict.get(value, "loss")
            for one in value if isinstance(value, list | tuple) else [value]:
                if isinstance(one, Tensor) and one.numel() == 1 and one.requires_grad:
                    return one
            runtime.restart()
        return None

    def _loss_candidates(self, callers: Callers) -> Iterator[Callable[[], Any]]:
        """Yield the operands of `backward`, then the results of functions that called the model.

        Under a trainer such as Lightning, the user's function returns before `backward` is called.
        """
        backward = self.micro_batch.backward
        running = backward.with_callers() if backward else []
        for record in running[:2]:
            yield functools.partial(callers.operands_of_call, record)
        for _, innermost in self.micro_batch.calls[-1:]:
            for record in reversed(innermost.with_callers() if innermost else []):
                if all(record.code is not other.code for other in (*running, *self._running)):
                    yield functools.partial(callers.result_of, record)

    def _is_real_loss(self, loss: Tensor) -> bool:
        """Return whether this is the real loss, which a trainer may have divided by a count."""
        value = float(loss.detach())
        if self.loss is None:
            return math.isfinite(value) == (self._event.phase == "backward")
        if not (math.isfinite(value) and math.isfinite(self.loss)):
            return flags_of_number(value) == flags_of_number(self.loss)
        count = max(round(value / self.loss), 1) if self.loss else 1
        return math.isclose(value, count * self.loss, rel_tol=1e-2, abs_tol=1e-6)

    def _describe(self, origin: OpOrigin, runtime: Runtime) -> _Fault | None:
        tracer = runtime.tracer
        fault = _Fault(origin.site, origin.in_backward)
        if origin.held_by is not None:
            variable = runtime.variables.get(origin)
            # The autograd graph tells more about a tensor that has one.
            if variable is None or variable.has_graph or self._event.phase == "input":
                return None
            if origin not in tracer.first_use:
                return None
            fault = _Fault(tracer.first_use[origin], variable=variable)
        is_imported_input = fault.site.op == _IMPORT and self._event.phase == "input"
        if fault.site.index in tracer.in_model or is_imported_input:
            return None
        if origin in tracer.samples:
            layout, samples = tracer.samples[origin]
            if len(samples) < layout.size:  # a fault in every sample does not come from them
                fault.samples = samples
                fault.forward = layout.forward
        return fault
