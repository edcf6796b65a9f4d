"""Runs one forward on a copy of the model, and records a graph node for each op."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals.core.errors import ReplayError
from tensorvitals.debugging.tracing import rng_autocast
from tensorvitals.debugging.tracing.dataflow import DataFlow, Port
from tensorvitals.debugging.tracing.limits import Limits
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.op_tracer import (
    OpTracer,
    copied_inputs,
    describe_call,
    named_operands,
    op_name,
)
from tensorvitals.debugging.tracing.sandbox import Isolation, ModelError, Sandbox
from tensorvitals.debugging.tracing.snapshot import ForwardCall
from tensorvitals.torch_internals.pytree import child_items, tensor_leaves

Node = dict[str, Any]


def trace(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Node]:
    """Return the nodes of `model(*args, **kwargs)`. Raises ValueError if it cannot be traced."""
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"a Graph takes a torch.nn.Module and then its inputs, not a {type(model).__name__}"
        )
    return trace_calls(model, [describe_call("", model, args, kwargs)])


def trace_calls(model: nn.Module, calls: list[ForwardCall]) -> list[Node]:
    """Trace calls of the model or of its submodules, one after the other, into one graph."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy layers with no weights yet. Call it once first")
    devices = rng_autocast.accelerators(model.parameters())

    def experiment(isolation: Isolation) -> list[Node]:
        with ModelCopy(model, isolation) as model_copy:
            tracer = _GraphTracer(model_copy)
            for call in calls:
                args, kwargs = copied_inputs(model_copy, call)
                autocast = rng_autocast.autocast(call.autocast, devices)
                with torch.set_grad_enabled(call.grad_enabled), autocast:
                    tracer.run(call.layer, args, kwargs)
            return tracer.nodes()

    inputs = tensor_leaves([call.inputs for call in calls])
    try:
        # The user asked for the graph, so custom code may run in this process.
        return Sandbox(model, inputs, Limits.for_request(), allow_in_process=True).run(experiment)
    except ModelError as error:
        raise ValueError(f"with these inputs the model raised {error.args[0]}") from error
    except ReplayError as error:
        raise ValueError(
            f"the model cannot be traced apart from the training, because {error}. "
            "Pass a part of it, or a plain copy"
        ) from error


class _GraphTracer(OpTracer):
    """Records a node for each input, weight, buffer, op and output, and the edges between them."""

    def __init__(self, model_copy: ModelCopy) -> None:
        super().__init__(model_copy)
        self._flow = DataFlow()
        self._nodes: dict[str, Node] = {}
        self._uses: Counter[str] = Counter()

    def run(self, layer: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        model_copy = self._model_copy
        suffix = f"/{layer}" if layer else ""
        model = model_copy.modules[layer]
        for name, tensor in _labelled(_by_name(model, args) | kwargs, f"input{suffix}"):
            self._add_leaf(name, "input", "", tensor)
        for op, tensors in (("parameter", model_copy.weights), ("buffer", model_copy.buffers())):
            for name, tensor in tensors.items():
                if name not in self._nodes:
                    self._add_leaf(name, op, name.rpartition(".")[0], tensor)
        with self.module_hooks(), self:
            result = model(*args, **kwargs)
        for name, tensor in _labelled(result, f"output{suffix}"):
            self._add(name, "output", "", self._sources([tensor]), [tensor], None)

    def nodes(self) -> list[Node]:
        return _without_unused_detaches(list(self._nodes.values()))

    def run_op(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        written: list[Tensor],
    ) -> Any:
        name = op_name(op)
        operands = inputs
        if name == "lift_fresh":  # of torch.tensor(...), which has no input
            name = "constant"
            operands = []
        if "batch_norm" in name and not _updates_statistics(op, args):
            written = []
        sources = self._sources(operands)
        result = op(*args, **kwargs)
        outputs = tensor_leaves(result)
        if not operands and not outputs:
            return result
        self.claim_outputs(op, inputs, outputs)
        if op.is_view and len(operands) == 1 and outputs:
            sources = self._flow.sources(operands[0], outputs)
        outputs += [tensor for tensor in written if not any(tensor is out for out in outputs)]
        layer = self.current_module
        node = self._add(
            self._qualified(name), name, layer, sources, outputs, self.current_source()
        )
        changed = set() if torch.Tag.inplace_view in op.tags else set(map(id, written))
        for slot, tensor in enumerate(outputs):
            self._flow.define(tensor, (node, slot), is_write=id(tensor) in changed)
        return result

    def _sources(self, tensors: list[Tensor]) -> list[Port]:
        layer = self.current_module
        for tensor in tensors:
            self._add_leaf(self._qualified("constant"), "constant", layer, tensor)
        return [port for tensor in tensors for port in self._flow.sources(tensor)]

    def _add_leaf(self, name: str, op: str, module: str, tensor: Tensor) -> None:
        # Weights are not copied, and several may be views of one storage.
        if op == "parameter" or not self._flow.knows(tensor):
            self._flow.define(tensor, (self._add(name, op, module, [], [tensor], None), 0))

    def _add(
        self,
        stem: str,
        op: str,
        module: str,
        inputs: list[Port],
        outputs: list[Tensor],
        source: str | None,
    ) -> str:
        """Add a node named `stem`, or `stem_N` if that is taken, and return its name."""
        name = stem
        while name in self._nodes:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._nodes[name] = {
            "name": name,
            "op": op,
            "module": module,
            "inputs": [list(port) for port in inputs],
            "shapes": [_shape(tensor) for tensor in outputs],
            "source": source,
        }
        return name

    def _qualified(self, name: str) -> str:
        return f"{self.current_module}/{name}" if self.current_module else name


def _by_name(model: nn.Module, args: tuple[Any, ...]) -> dict[str, Any]:
    declared = inspect.signature(model.forward).parameters.values()
    names = [one.name for one in declared if one.kind <= one.POSITIONAL_OR_KEYWORD]
    return {names[at] if at < len(names) else str(at): value for at, value in enumerate(args)}


def _labelled(value: Any, label: str) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in `value` with a path of keys or slots, such as "output/logits"."""
    if isinstance(value, Tensor):
        yield label, value
    elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        for key, item in child_items(value):
            yield from _labelled(item, f"{label}/{key}")
    else:
        yield from ((f"{label}/{at}", tensor) for at, tensor in enumerate(tensor_leaves(value)))


def _updates_statistics(op: Any, args: tuple[Any, ...]) -> bool:
    return bool(named_operands(op, args, {}).get("training", "_no_" not in op_name(op)))


def _shape(tensor: Tensor) -> list[int]:
    return [tensor.size(0), *[-1] * (tensor.dim() - 1)] if tensor.is_nested else [*tensor.shape]


def _without_unused_detaches(nodes: list[Node]) -> list[Node]:
    """Drop unused `detach` nodes, which autograd adds when it saves a tensor."""
    kept: list[Node] = []
    used: set[str] = set()
    for node in reversed(nodes):
        if node["op"] != "detach" or node["name"] in used:
            kept.append(node)
            used.update(name for name, _ in node["inputs"])
    return kept[::-1]
