"""What a model costs: on its own, and as a section of a deep profile."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.analysis.performance.costs import Costs, of_graph
from tensorvitals.capture.model_index import inner_module, named_layers
from tensorvitals.core.errors import UsageError
from tensorvitals.debugging.tracing.op_tracer import describe_call
from tensorvitals.debugging.tracing.snapshot import ForwardCall
from tensorvitals.profiling import ops, peaks
from tensorvitals.torch_internals.pytree import tensor_leaves, tree_map


def cost(model: nn.Module, /, *args: Any, **kwargs: Any) -> Costs:
    """Return the FLOPs, bytes moved and activations kept by each module for `model(*args)`.

    A copy runs forward and backward on shapes alone, so the model is untouched and may be on the
    meta device. Under `torch.no_grad()` there is no backward. Print the result for a table.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"cost() takes a torch.nn.Module and then its inputs, not a {type(model).__name__}."
        )
    calls = [(describe_call("", model, args, kwargs), 1.0)]
    return of_graph(ops.trace(model, calls, allow_in_process=True))


class CostSection:
    """Notes the calls of the profiled steps. All the work comes after, and is in no timing."""

    section = "cost"

    def __init__(self, model: nn.Module, allow_in_process: bool) -> None:
        self._model = model
        self._allow_in_process = allow_in_process
        self._names = {id(module): name for name, module in named_layers(model)}
        self._calls: dict[
            str, ForwardCall
        ] = {}  # the first of each module that is called from outside
        self._sizes: Counter[str] = Counter()
        self._steps = 0

    def step_begins(self) -> None:
        self._steps += 1

    def model_called(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        while (inner := inner_module(module)) is not None:
            module = inner
        name = self._names.get(id(module), "")
        self._sizes[name] += _size((args, kwargs))
        if name not in self._calls:
            call = self._calls[name] = describe_call(name, self._model, args, kwargs)
            with torch_internals.unobserved():
                call.inputs = tree_map(call.inputs, _without_graph)

    def step_ends(self) -> None:
        pass

    def result(self, events: list[dict[str, Any]]) -> dict[str, Any] | None:
        if not self._calls:
            return None
        # Micro-batches, and batches of other sizes, count in proportion to their inputs.
        calls = [
            (call, self._sizes[name] / _size(call.inputs) / max(self._steps, 1))
            for name, call in self._calls.items()
        ]
        try:
            graph = ops.trace(self._model, calls, self._allow_in_process)
        except UsageError as error:
            return {"not_traced": str(error)}
        with torch_internals.no_dispatch_modes():
            return graph | {"peaks": peaks.measure(torch.device(graph["device"]), _dtype(graph))}

    def close(self) -> None:
        self._calls.clear()


def _without_graph(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _size(inputs: Any) -> int:
    return max(sum(tensor.numel() for tensor in tensor_leaves(inputs)), 1)


def _dtype(graph: dict[str, Any]) -> torch.dtype:
    """Return the type in which most of the FLOPs are done."""
    flops: Counter[str] = Counter()
    for op in graph["ops"]:
        if op["flops"]:
            flops[graph["tensors"][op["inputs"][0]]["dtype"]] += op["flops"]
    name = max(flops, key=flops.__getitem__, default="")
    return getattr(torch, name) if name in ("float16", "bfloat16", "float64") else torch.float32
