"""Computes a model's cost, for `vitals.profiling.cost` and as a section of a deep profile."""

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
    """Count each module's FLOPs, bytes moved and saved activations in one forward and backward.

    This needs no run. A copy of the model runs on shapes alone, so the model is left unchanged and
    may be on the meta device. If its control flow depends on values, the copy runs for real, which
    needs real weights of at most 1 GiB. Where the sandbox cannot fork, the Python code of the
    forward runs in this process.

    Backward starts from the scalar outputs, or from all outputs if none is a scalar. Under
    `torch.no_grad()` there is no backward. FLOPs count matrix products, convolutions, LSTMs and
    attention, with a multiply-add as two.

    Args:
        model: The module to measure.
        *args: The positional arguments of the forward.
        **kwargs: The keyword arguments of the forward.

    Returns:
        The costs by module name, where `""` is the whole model. Print them for a table. Each has
        `parameters`, `forward_flops`, `backward_flops`, `forward_bytes`, `backward_bytes` and
        `activation_bytes`, and includes its submodules.

    Raises:
        Error: The forward fails, or has sharded weights, TorchScript, collectives, uninitialized
            lazy layers or more than 100,000 ops.

    Example:
        ```python
        costs = vitals.profiling.cost(model, tokens, labels=tokens)
        print(costs)
        costs["model.layers.0.mlp"].forward_flops
        ```
    """
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"cost() takes a torch.nn.Module and then its inputs, not a {type(model).__name__}."
        )
    calls = [(describe_call("", model, args, kwargs), 1.0)]
    return of_graph(ops.trace(model, calls, allow_in_process=True))


class CostSection:
    """The profile's section "cost": the model's op graph, and the machine's peak rates.

    It only notes the calls of the profiled steps. The trace runs afterwards, and is not timed.
    """

    section = "cost"

    def __init__(self, model: nn.Module, allow_in_process: bool) -> None:
        self._model = model
        self._allow_in_process = allow_in_process
        self._names = {id(module): name for name, module in named_layers(model)}
        # The first call of each module that is called from outside the model.
        self._calls: dict[str, ForwardCall] = {}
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
            call = describe_call(name, self._model, args, kwargs)
            self._calls[name] = call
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
