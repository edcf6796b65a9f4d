"""Traces a forward and a backward on a copy of the model, into a profile's op graph."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.core.errors import ReplayError, UsageError
from tensorvitals.debugging.tracing import rng_autocast
from tensorvitals.debugging.tracing.dataflow import DataFlow, Port
from tensorvitals.debugging.tracing.limits import Limits
from tensorvitals.debugging.tracing.op_tracer import OpTracer, copied_inputs
from tensorvitals.debugging.tracing.sandbox import Isolation, ModelError, NotIsolatedError, Sandbox
from tensorvitals.debugging.tracing.serialization import to_json
from tensorvitals.debugging.tracing.snapshot import ForwardCall
from tensorvitals.profiling import op_costs
from tensorvitals.profiling.fake_model import FakeTensorCopy, RealTensorCopy
from tensorvitals.torch_internals import fakes
from tensorvitals.torch_internals.pytree import tensor_leaves

_MAX_OPS = 100_000
# A run with values needs room for a second set of gradients.
_MAX_REAL_WEIGHT_BYTES = 1 << 30


def trace(
    model: nn.Module, calls: list[tuple[ForwardCall, float]], allow_in_process: bool
) -> dict[str, Any]:
    """Return the op graph of `calls`, each paired with how often it runs in a step.

    The trace uses fake tensors. If the model fails on those, it runs again with real ones.

    Raises:
        UsageError: The model cannot be traced.
    """
    held = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, held)):
        raise UsageError("The model has lazy layers with no weights yet. Call it once first.")
    held += tensor_leaves([call.inputs for call, _ in calls])
    devices = rng_autocast.accelerators(held)
    device = devices[0] if devices else torch.device("cpu")

    sandbox = Sandbox(model, held, Limits.for_request(), allow_in_process=allow_in_process)

    def experiment(has_values: bool, isolation: Isolation) -> dict[str, Any]:
        copy = (
            RealTensorCopy(model, isolation)
            if has_values
            else FakeTensorCopy(model, isolation, device)
        )
        with fakes.unlogged(), copy:
            tracer = _CostTracer(copy)
            for call, runs in calls:
                tracer.run(call, runs, devices)
            return tracer.graph() | {"device": str(device), "from_shapes": not has_values}

    try:
        return sandbox.run(functools.partial(experiment, False))
    except ModelError as error:
        failure = _explained(error)
    except NotIsolatedError as error:
        raise UsageError(
            f"{_explained(error)} Call vitals.profiling.cost(model, *inputs) yourself, or watch "
            "with incidents=vitals.Incidents(replay=True)."
        ) from error
    except ReplayError as error:
        raise UsageError(f"{_explained(error)} Pass a part of it, or a plain copy.") from error
    if any(tensor.is_meta for tensor in held):
        raise UsageError(
            f"{failure} If its path depends on values, meta tensors have none: "
            "pass a part of it, or a small copy with real weights."
        )
    if sum(weight.nbytes for weight in model.parameters()) > _MAX_REAL_WEIGHT_BYTES:
        raise UsageError(f"{failure} It is too large to run again with values: pass a part of it.")
    try:
        return sandbox.run(functools.partial(experiment, True))
    except ReplayError as error:
        raise UsageError(_explained(error)) from error


def _explained(error: ReplayError) -> str:
    if not isinstance(error, ModelError):
        return f"The model cannot be traced, because {error}."
    first_line = error.args[0].partition("\n")[0].rstrip(".")
    return f"With these inputs the model raised {first_line}."


class _CostTracer(OpTracer):
    """Records each op with its FLOPs and bytes moved, and the activations that autograd saves."""

    _model_copy: RealTensorCopy

    def __init__(self, model_copy: RealTensorCopy) -> None:
        super().__init__(model_copy)
        self._flow = DataFlow()
        self._ops: list[dict[str, Any]] = []
        self._tensors: list[dict[str, Any]] = []
        self._node_locations: dict[
            int, tuple[str, str | None]
        ] = {}  # by the number of an autograd node
        self._activation_bytes: Counter[str] = Counter()
        self._counted: set[int | None] = set()  # storages of state, or counted already
        self._phase = "forward"
        self._runs = 1.0
        self._is_packing = False

    def run(self, call: ForwardCall, runs: float, devices: list[torch.device]) -> None:
        model_copy = self._model_copy
        args, kwargs = copied_inputs(model_copy, call)
        state = (*model_copy.weights.values(), *model_copy.buffers().values())
        self._counted = set(map(torch_internals.storage_id, state))
        self._phase = "forward"
        self._runs = runs
        for tensor in tensor_leaves((args, kwargs)):
            self._tensors[self._index(tensor)]["is_input"] = True
        with self.module_hooks():
            with (
                torch.set_grad_enabled(call.grad_enabled),
                rng_autocast.autocast(call.autocast, devices),
                torch.autograd.graph.saved_tensors_hooks(self._pack_saved, lambda tensor: tensor),
                self,
            ):
                result = model_copy.modules[call.layer](*args, **kwargs)
            for tensor in tensor_leaves(result):
                self._tensors[self._index(tensor)]["is_result"] = True
            roots = [tensor for tensor in tensor_leaves(result) if tensor.requires_grad]
            # A model that returns its loss is trained on that alone.
            roots = [tensor for tensor in roots if tensor.dim() == 0] or roots
            if roots and call.grad_enabled:
                gradients = [torch.ones_like(tensor) for tensor in roots]
                self._phase = "backward"
                with self:
                    torch.autograd.backward(roots, gradients)
        for weight in model_copy.weights.values():
            weight.grad = None

    def graph(self) -> dict[str, Any]:
        weights: Counter[str] = Counter()
        for name, weight in self._model_copy.weights.items():
            weights[name.rpartition(".")[0]] += weight.numel()
        modules = [
            {
                "name": name,
                "type": type(module).__name__,
                "parameters": weights[name],
                "activation_bytes": self._activation_bytes[name],
            }
            for name, module in self._model_copy.modules.items()
        ]
        return {"modules": modules, "ops": self._ops, "tensors": self._tensors}

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op.namespace in ("prim", "profiler") or self._is_packing:
            return op(*args, **(kwargs or {}))
        if len(self._ops) >= _MAX_OPS:
            raise ReplayError(f"it runs more than {_MAX_OPS:,} ops")
        return super().__torch_dispatch__(op, types, args, kwargs)

    def run_op(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        written: list[Tensor],
    ) -> Any:
        module, source = self._location()
        read = {id(tensor): self._index(tensor) for tensor in inputs}
        writers = {self._tensors[int(at)]["op"] for t in inputs for at, _ in self._flow.sources(t)}
        result = self._model_copy.run(op, args, kwargs, written)
        outputs = tensor_leaves(result)
        self._counted -= self.claim_outputs(op, inputs, outputs)
        record: dict[str, Any] = {
            "op": str(op),
            "module": module,
            "phase": self._phase,
            "source": source,
            "pattern": op_costs.pattern_of(op, inputs, outputs),
            "runs": self._runs,
            "flops": op_costs.flops_of(op, args, kwargs, result),
            "bytes": op_costs.bytes_moved(op, inputs, outputs),
            "args": [_plain(value, read) for value in args],
            "kwargs": {name: _plain(value, read) for name, value in kwargs.items()},
            "inputs": list(read.values()),
            "after": sorted(writers - {None}),
            "outputs": [self._add(tensor, len(self._ops)) for tensor in outputs],
        }
        changed = set() if torch.Tag.inplace_view in op.tags else set(map(id, written))
        for tensor, index in zip(outputs, record["outputs"], strict=True):
            self._flow.define(tensor, _port(index), is_write=id(tensor) in changed)
        self._ops.append(record)
        return result

    def _index(self, tensor: Tensor) -> int:
        if not self._flow.knows(tensor):
            storage = torch_internals.storage_id(tensor)
            model_copy = self._model_copy
            belongs_to_copy = storage in model_copy.storages or storage in model_copy.owned
            if tensor.requires_grad and not belongs_to_copy:  # backward would reach the training
                raise ReplayError("it reaches a tensor in training through a closure or a global")
            self._flow.define(tensor, _port(self._add(tensor, None)))
        index = int(self._flow.sources(tensor)[0][0])
        known = self._tensors[index]
        # Some aliases are made by no op.
        return index if known["shape"] == [*tensor.shape] else self._add(tensor, known["op"])

    def _add(self, tensor: Tensor, op: int | None) -> int:
        self._tensors.append(
            {
                "op": op,
                "shape": [*tensor.shape],
                "strides": op_costs.strides_of(tensor),
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "bytes": op_costs.bytes_of(tensor),
            }
        )
        return len(self._tensors) - 1

    def _location(self) -> tuple[str, str | None]:
        """Return the current op's module and line. A backward op gets its forward op's."""
        node = torch_internals.running_node()
        if node is not None and not self._module_stack:
            last = (self._ops[-1]["module"], self._ops[-1]["source"]) if self._ops else ("", None)
            location = self._node_locations.get(torch_internals.node_number(node), last)
        else:
            location = self.current_module, self.current_source()
        if node is None or torch.is_grad_enabled():
            # Autograd has made this op's node already, if it gets one.
            self._node_locations.setdefault(torch_internals.next_node_number() - 1, location)
        return location

    def _pack_saved(self, tensor: Tensor) -> Tensor:
        """Count a tensor that autograd saves, for the first module that saves its storage."""
        storage = torch_internals.storage_id(tensor)
        if storage is not None and storage not in self._counted:
            self._counted.add(storage)
            self._activation_bytes[self.current_module] += tensor.untyped_storage().nbytes()
        self._is_packing = True
        try:
            detached = tensor.detach()  # or an output and its node would hold each other
        finally:
            self._is_packing = False
        if self._flow.knows(tensor):
            self._flow.define(detached, self._flow.sources(tensor)[0])
        return detached


def _port(index: int) -> Port:
    return str(index), 0


def _plain(value: Any, indices: dict[int, int]) -> Any:
    if isinstance(value, Tensor):
        return {"tensor": indices[id(value)]}
    if isinstance(value, list | tuple):
        return [_plain(item, indices) for item in value]
    return to_json(value, str)
