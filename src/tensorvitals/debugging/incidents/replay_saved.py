"""Runs a saved incident again, in any process."""

import dataclasses
import os
import pdb
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from tensorvitals.core.errors import ReplayError, UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.nonfinite_event import NonFiniteEvent
from tensorvitals.debugging.incidents import io
from tensorvitals.debugging.incidents.diagnose import diagnose, failure_in, with_explanation
from tensorvitals.debugging.incidents.io import Incident
from tensorvitals.debugging.incidents.operands import explain
from tensorvitals.debugging.incidents.replay_step import ModelWithWeights, Replay, rerun, trace
from tensorvitals.debugging.incidents.shards import joined_weights
from tensorvitals.debugging.incidents.spikes import replay_spike
from tensorvitals.debugging.tracing.limits import Limits
from tensorvitals.debugging.tracing.model_copy import named_weights
from tensorvitals.debugging.tracing.op_tracer import named_operands
from tensorvitals.debugging.tracing.sandbox import Sandbox
from tensorvitals.rules.nonfinite import finding_of
from tensorvitals.stats.measure import measure_all
from tensorvitals.torch_internals.pytree import tensor_leaves, tree_map


def replay(
    incident: str | os.PathLike[str], model: nn.Module | None = None, *, debug: bool = False
) -> Finding | None:
    """Run a saved incident's step again, to reproduce the fault or to check a fix.

    Backward runs too, so a fix that only hides the NaN from the forward still fails. A loss spike
    is compared with the batch before it, and always gives a finding, because the loss is not rerun.

    Args:
        incident: The incident's folder, such as `finding.incident` or `RUN/incidents/412`.
        model: The model to run, which is not changed: a copy gets the saved weights, buffers and
            state by name. Constant attributes and non-persistent buffers, such as an `eps` or a
            mask, keep this model's values. With None, the saved op runs on its saved operands.
        debug: Whether to open pdb at the faulty line. This needs `model`.

    Returns:
        The finding, or None if the step no longer fails.

    Raises:
        ReplayError: The step cannot be run again, as when the fault was in the optimizer or the
            loss, or the batch was not saved.
        Error: The folder is not a readable incident, or an argument is wrong.

    Example:
        ```python
        assert vitals.replay("vitals/run/incidents/412", fixed_model) is None
        ```
    """
    return replay_incident(incident, model, debug=debug, allow_fork=not debug)


def replay_incident(
    incident: str | os.PathLike[str], model: nn.Module | None, *, debug: bool, allow_fork: bool
) -> Finding | None:
    """Like `replay`. Without `allow_fork` the model runs in this process, and can print."""
    if model is not None and not isinstance(model, nn.Module):
        raise UsageError(f"replay takes a torch.nn.Module, but got a {type(model).__name__}.")
    if debug and model is None:
        raise UsageError("The debugger stops in the model's code, so give the model too.")
    path = Path(incident).absolute()
    saved = io.load(path)
    try:
        if model is None:
            finding = _replay_op(saved)
        else:
            inputs = tensor_leaves([forward.inputs for forward in saved.snapshot.forwards])
            sandbox = Sandbox(model, inputs, Limits(), allow_in_process=True, allow_fork=allow_fork)
            is_sharded = saved.placements and saved.snapshot.gap is None
            weights = joined_weights(path, saved) if is_sharded else saved.weights
            finding = _replay_step(saved, ModelWithWeights(model, sandbox, weights), debug)
    except ReplayError as error:
        raise ReplayError(f"Cannot replay {incident}: {error}.") from error
    return finding and dataclasses.replace(finding, rank=saved.rank, incident=str(path))


def _replay_step(incident: Incident, target: ModelWithWeights, debug: bool) -> Finding | None:
    _require_replayable(incident, has_model=True)
    snapshot = incident.snapshot
    if snapshot.gap is not None:
        raise ReplayError(snapshot.gap)
    names = {name for name, _ in named_weights(target.model)}
    if incident.weights and names.isdisjoint(incident.weights):
        raise ReplayError(
            f"this model has none of the saved weights, such as {min(incident.weights)}"
        )
    if (saved := incident.event) is None:
        return replay_spike(incident, target)

    # Keep only the captured fields. The rest came from the first replay, and is found again.
    event = NonFiniteEvent(
        phase="forward" if saved.phase == "input" else saved.phase,  # a fixed model may cope
        where=saved.where,
        flags=saved.flags,
        mode=saved.mode,
        micro_batch=saved.micro_batch,
        count=saved.count,
        size=saved.size,
        reached=saved.reached,
        buffer=saved.buffer,
        layers_unrecorded=saved.layers_unrecorded,
    )
    # A fix must hold in backward too: nan_to_num after a softmax leaves its gradient NaN.
    outcome = rerun(target, Replay(snapshot.forwards, backward=True))
    origin = failure_in(outcome, event) or outcome.in_gradient or outcome.in_output
    if origin is None:
        gradients = tensor_leaves([forward.gradients for forward in snapshot.forwards])
        may_be_in_loss = event.phase == "forward" or measure_all(tuple(gradients)).flags
        if saved.layers_unrecorded and may_be_in_loss:
            raise ReplayError("this model is finite. Either it is fixed, or the loss had the fault")
        if event.phase == "backward" and saved.reproduced is False:
            raise ReplayError("it does not come from the model's outputs, even before any fix")
        return None
    if origin is outcome.in_gradient and not outcome.in_output:
        event = event.replace(reached=event.reached and "gradient")
    diagnosis = diagnose(target, snapshot, event, origin)
    if debug and origin.held_by is None:
        micro_batch = snapshot.forwards[origin.site.forward].micro_batch
        to_op = Replay(snapshot.forwards, True, micro_batch, keeps_graph=True)
        stop = origin.site.index, _debug
        target.sandbox.run(lambda isolation: trace(target, to_op, isolation, stop))
    harmless = "note" if diagnosis.event.on_purpose else "warning"
    return finding_of(incident.step, "error" if event.reached else harmless, diagnosis.event)


def _replay_op(incident: Incident) -> Finding | None:
    _require_replayable(incident, has_model=False)
    event = incident.event
    if event is not None and event.phase == "input" and event.samples:
        if incident.snapshot.gap is not None:
            raise ReplayError(incident.snapshot.gap)
        inputs = tensor_leaves([forward.inputs for forward in incident.snapshot.forwards])
        is_bad = measure_all(tuple(inputs)).flags
        return finding_of(incident.step, "error", event) if is_bad else None
    if (saved := incident.op) is None or event is None or event.op is None:
        reason = incident.left_out or "no single op was found at fault"
        raise ReplayError(f"{reason}. Give the model, to run the whole step")
    namespace, name, overload = saved.name.split(".")
    # The file chooses the op, so it may choose only among those that compute on its own operands.
    if namespace != "aten" or "file" in name or "print" in name:
        raise ReplayError(f"{saved.name} is not one of torch's own ops. Give the model")
    try:
        op = getattr(getattr(torch.ops.aten, name), overload)
        with torch.enable_grad():
            args, kwargs = tree_map((saved.args, saved.kwargs), torch.clone)
            results = tensor_leaves(op(*args, **kwargs))
            # Batch norm leaves its fault in an operand.
            results += [
                t for t in tensor_leaves(args) if "running_var" in named_operands(op, args, {})
            ]
            if saved.backward:
                leaves = [t for t in tensor_leaves((saved.args, saved.kwargs)) if t.requires_grad]
                results = list(torch.autograd.grad(results[0].sum(), leaves, allow_unused=True))
    except (RuntimeError, AttributeError, ValueError) as error:
        raise ReplayError(f"{saved.name} raised {error}. Give the model") from error
    if not measure_all(tuple(results)).flags:
        if saved.backward:
            raise ReplayError("the op fails only on the gradient that it was given. Give the model")
        return None
    operands = named_operands(op, saved.args, saved.kwargs)
    event = with_explanation(event, explain(event.op, operands, saved.backward))
    return finding_of(incident.step, "error" if event.reached else "warning", event)


def _require_replayable(incident: Incident, has_model: bool) -> None:
    if incident.event is None:
        return
    if incident.event.phase in ("optimizer", None):
        raise ReplayError("it originated in an update, and the earlier weights were not kept")
    is_in_loss = incident.event.in_loss and not incident.event.layers_unrecorded
    if is_in_loss and (has_model or incident.op is None):
        only_op = ". Without the model, its op can be replayed" if incident.op else ""
        raise ReplayError(
            f"it originated in the loss, whose code is outside the model's forward{only_op}"
        )


def _debug(op: Any, args: Any, kwargs: Any, frame: FrameType | None) -> None:
    if frame is None:
        raise ReplayError("the op has no line of your code to stop at")
    debugger = pdb.Pdb(nosigint=True, readrc=False)
    debugger.reset()
    debugger.message(f"Stopped before {op}. Type c to continue.")
    debugger.interaction(frame, None)
