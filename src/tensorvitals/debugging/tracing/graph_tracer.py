"""Runs one forward on a shadow of the model, and makes a node of each op."""

import dataclasses
import inspect
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import named_layers
from tensorvitals.core.errors import ReplayError
from tensorvitals.debugging.incidents.nonfinite_tracer import NonFiniteTracer, op_name, written_by
from tensorvitals.debugging.tracing import rng_autocast
from tensorvitals.debugging.tracing.dataflow import DataFlow, Port
from tensorvitals.debugging.tracing.limits import Limits
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.sandbox import Isolation, ModelError, Sandbox
from tensorvitals.debugging.tracing.serialization import tree_map
from tensorvitals.debugging.tracing.snapshot import ForwardCall
from tensorvitals.torch_internals.pytree import tensor_leaves

Node = dict[str, Any]


def trace(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Node]:
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"a Graph takes a torch.nn.Module and then its inputs, not a {type(model).__name__}"
        )
    in_eval_mode = [name for name, layer in named_layers(model) if not layer.training]
    autocast = rng_autocast.autocast_state(rng_autocast.accelerators(model.parameters()))
    call = ForwardCall("", (args, kwargs), {}, in_eval_mode, {}, autocast, call_site=None)
    call.grad_enabled = torch.is_grad_enabled()
    return trace_calls(model, [call])


def trace_calls(model: nn.Module, calls: list[ForwardCall]) -> list[Node]:
    """Trace calls of the model or of its parts, one after the other."""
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
        # The user has asked for the graph.
        return Sandbox(model, inputs, Limits.for_request(), allow_in_process=True).run(experiment)
    except ModelError as error:
        raise ValueError(f"with these inputs the model raised {error.args[0]}") from error
    except ReplayError as error:
        raise ValueError(
            f"the model cannot be traced apart from the training, because {error}. "
            "Pass a part of it, or a plain copy"
        ) from error


def copied_inputs(model_copy: ModelCopy, call: ForwardCall) -> Any:
    inputs = call.inputs
    copies = model_copy.prepare(call, is_first=True)
    # A tensor that is passed twice stays one, as attention checks.
    first: dict[int, Tensor] = {}
    pairs = zip(tensor_leaves(inputs), tensor_leaves(copies), strict=False)
    same = {id(copy): first.setdefault(id(given), copy) for given, copy in pairs}
    return tree_map(copies, lambda copy: same.get(id(copy), copy))


class _GraphTracer(NonFiniteTracer):
    """Keeps a replay's guards against side effects, and measures nothing."""

    def __init__(self, model_copy: ModelCopy) -> None:
        super().__init__(model_copy)
        self._flow = DataFlow()
        self._nodes: dict[str, Node] = {}
        self._uses: Counter[str] = Counter()
        self._names = {id(module): name for name, module in model_copy.modules.items()}
        self._thread = threading.current_thread()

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
        with torch_internals.global_module_hooks(self._before, self._after), self:
            result = model(*args, **kwargs)
        for name, tensor in _labelled(result, f"output{suffix}"):
            self._add(name, "output", "", self._sources([tensor]), [tensor], None)

    def nodes(self) -> list[Node]:
        return _without_idle_detaches(list(self._nodes.values()))

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = self._with_own_generators(args, kwargs or {})
        name = op_name(op)
        inputs = tensor_leaves((args, kwargs))
        written = written_by(op, args, kwargs)
        self._check_op(op, inputs, written)
        if name == "lift_fresh":  # of torch.tensor(...), which has no input
            name = "constant"
            inputs = []
        if "batch_norm" in name and not _updates_statistics(op, args):
            written = []
        sources = self._sources(inputs)
        result = op(*args, **kwargs)
        outputs = tensor_leaves(result)
        if not inputs and not outputs:
            return result
        existing = set(map(torch_internals.storage_id, inputs))
        made = set(map(torch_internals.storage_id, outputs)) - existing
        # torch.from_numpy shares the memory of an array, which may be the training's.
        self._model_copy.owned |= made if name != "constant" or _owns_memory(outputs[0]) else set()
        if op.is_view and len(inputs) == 1 and outputs:
            sources = self._flow.sources(inputs[0], outputs)
        outputs += [tensor for tensor in written if not any(tensor is out for out in outputs)]
        layer = self.layers[-1] if self.layers else ""
        node = self._add(self._within(name), name, layer, sources, outputs, self._source())
        changed = set() if torch.Tag.inplace_view in op.tags else set(map(id, written))
        for slot, tensor in enumerate(outputs):
            self._flow.define(tensor, (node, slot), is_write=id(tensor) in changed)
        return result

    def _sources(self, tensors: list[Tensor]) -> list[Port]:
        layer = self.layers[-1] if self.layers else ""
        for tensor in tensors:
            self._add_leaf(self._within("constant"), "constant", layer, tensor)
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

    def _within(self, name: str) -> str:
        return f"{self.layers[-1]}/{name}" if self.layers and self.layers[-1] else name

    def _before(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._names:
            self.layers.append(self._names[id(module)])
        elif (
            threading.current_thread() is self._thread and id(module) in self._model_copy.originals
        ):
            raise ReplayError("it calls a module in training through a closure or a global")

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if id(module) in self._names:
            self.layers.pop()


def _by_name(model: nn.Module, args: tuple[Any, ...]) -> dict[str, Any]:
    declared = inspect.signature(model.forward).parameters.values()
    names = [one.name for one in declared if one.kind <= one.POSITIONAL_OR_KEYWORD]
    return {names[at] if at < len(names) else str(at): value for at, value in enumerate(args)}


def _labelled(value: Any, label: str) -> Iterator[tuple[str, Tensor]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, Tensor):
        yield label, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _labelled(item, f"{label}/{key}")
    else:
        yield from ((f"{label}/{at}", tensor) for at, tensor in enumerate(tensor_leaves(value)))


def _updates_statistics(op: Any, args: tuple[Any, ...]) -> bool:
    names = [argument.name for argument in torch_internals.arguments_of(op)]
    given = dict(zip(names, args, strict=False))
    return bool(given.get("training", "_no_" not in op_name(op)))


def _owns_memory(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided or tensor.untyped_storage().resizable()


def _shape(tensor: Tensor) -> list[int]:
    return [tensor.size(0), *[-1] * (tensor.dim() - 1)] if tensor.is_nested else [*tensor.shape]


def _without_idle_detaches(nodes: list[Node]) -> list[Node]:
    """Autograd detaches what it saves for backward, which is no part of the model."""
    kept: list[Node] = []
    used: set[str] = set()
    for node in reversed(nodes):
        if node["op"] != "detach" or node["name"] in used:
            kept.append(node)
            used.update(name for name, _ in node["inputs"])
    return kept[::-1]
