"""The base class of every tracer that follows a model copy op by op."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.model_index import named_layers
from tensorvitals.core.errors import ReplayError
from tensorvitals.debugging.tracing import rng_autocast
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.sandbox import SharedWriteError
from tensorvitals.debugging.tracing.snapshot import ForwardCall
from tensorvitals.torch_internals.pytree import tensor_leaves, tree_map

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")


class CollectiveError(ReplayError):
    """A replay reached a collective. The only argument is the name of the module that calls it."""

    def __str__(self) -> str:
        return "it communicates with other ranks" + (f", in {self.args[0]}" if self.args[0] else "")


class GraphNeededError(RuntimeError):
    """Backward asked for a tensor that `without_saved_tensors` had dropped."""


class OpTracer(torch_internals.DispatchMode):
    """A dispatch mode that checks each op of a model copy, and then passes it to `run_op`.

    It raises `ReplayError` before any op or module call that could affect the training, and when
    the experiment passes its limits. A subclass implements `run_op` to record what it needs. Run
    the copy inside both `with tracer.module_hooks()` and `with tracer`.
    """

    def __init__(self, model_copy: ModelCopy) -> None:
        super().__init__()
        self.module_names = {id(module): name for name, module in model_copy.modules.items()}
        self._model_copy = model_copy
        self._module_stack: list[str] = []  # the modules now running, outermost first
        self._generators: dict[int, torch.Generator] = {}
        self._thread = threading.get_ident()

    @property
    def current_module(self) -> str:
        """The name of the innermost running module, or "" if none is running."""
        return self._module_stack[-1] if self._module_stack else ""

    def current_source(self) -> str | None:
        """Return the "file:line" of the user's code that runs the current op."""
        return rng_autocast.source_of(rng_autocast.users_frame())

    @contextlib.contextmanager
    def module_hooks(self, on_output: Callable[[str, Any], None] | None = None) -> Iterator[None]:
        """Track the running modules, and call `on_output(name, output)` as each one returns."""

        def before(module: nn.Module, args: Any) -> None:
            if id(module) in self.module_names:
                self._module_stack.append(self.module_names[id(module)])
            elif id(module) in self._model_copy.originals and threading.get_ident() == self._thread:
                raise ReplayError("it calls a module in training through a closure or a global")

        def after(module: nn.Module, args: Any, output: Any) -> None:
            if id(module) in self.module_names:
                self._module_stack.pop()
                if on_output is not None:
                    on_output(self.module_names[id(module)], output)

        with torch_internals.global_module_hooks(before, after):
            yield

    def run_op(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        written: list[Tensor],
    ) -> Any:
        """Run an op that has passed the checks, record it, and return its result.

        `inputs` has all tensors among the arguments, and `written` those that the op mutates. The
        storages that the op allocates must be added to the copy's `owned`, as `claim_outputs`
        does, or a later write to them is refused.
        """
        raise NotImplementedError

    def claim_outputs(
        self, op: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> set[int | None]:
        """Mark the storages that an op allocated as writable, and return their ids."""
        allocated = set(map(torch_internals.storage_id, outputs))
        # `torch.tensor` passes its new tensor through `lift_fresh`. So does `torch.from_numpy`,
        # whose memory belongs to an array that the training may use.
        if op_name(op) != "lift_fresh" or not owns_memory(outputs[0]):
            allocated -= set(map(torch_internals.storage_id, inputs))
        self._model_copy.owned |= allocated
        return allocated

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args = tuple(map(self._with_private_generator, args))
        kwargs = {key: self._with_private_generator(value) for key, value in (kwargs or {}).items()}
        inputs = tensor_leaves((args, kwargs))
        written = _written_tensors(op, args, kwargs)
        self._check_op(op, inputs, written)
        return self.run_op(op, args, kwargs, inputs, written)

    def _check_op(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        """Raise if the experiment is past its limits, or the op could affect the training."""
        isolation = self._model_copy.isolation
        isolation.before_op(op, inputs)
        if op.namespace in _COLLECTIVES:
            raise CollectiveError(self.current_module)
        if any(id(tensor) in self._model_copy.originals for tensor in inputs):
            raise ReplayError("it reaches the weights in training through a closure or a global")
        for tensor in () if isolation.is_child else written:
            storage = torch_internals.storage_id(tensor)
            if storage is not None and storage not in self._model_copy.owned:
                raise SharedWriteError("it writes to a tensor that the training also uses")

    def _with_private_generator(self, argument: Any) -> Any:
        """Replace a generator that does not belong to the model copy by a clone."""
        if not isinstance(argument, torch.Generator):
            return argument
        key = torch_internals.generator_id(argument)
        if key in self._model_copy.generator_ids:
            return argument
        return self._generators.setdefault(key, argument.clone_state())


def describe_call(layer: str, model: nn.Module, args: Any, kwargs: Any) -> ForwardCall:
    """Describe a call of `model`'s module `layer` in the current eval, grad and autocast modes."""
    in_eval_mode = [name for name, module in named_layers(model) if not module.training]
    autocast = rng_autocast.autocast_state(rng_autocast.accelerators(model.parameters()))
    call = ForwardCall(layer, (args, kwargs), {}, in_eval_mode, {}, autocast, call_site=None)
    call.grad_enabled = torch.is_grad_enabled()
    return call


def copied_inputs(model_copy: ModelCopy, call: ForwardCall) -> Any:
    """Prepare the model copy for `call`, and return a copy of the call's `(args, kwargs)`."""
    copies = model_copy.prepare(call, is_first=True)
    # A tensor that is passed twice gets one copy, because attention tests `query is key`.
    first: dict[int, Tensor] = {}
    pairs = zip(tensor_leaves(call.inputs), tensor_leaves(copies), strict=False)
    same = {id(copy): first.setdefault(id(given), copy) for given, copy in pairs}
    return tree_map(copies, lambda copy: same.get(id(copy), copy))


def without_saved_tensors() -> torch.autograd.graph.saved_tensors_hooks:
    """Free activations at once. This is not `no_grad`, under which modules take other paths."""

    def unpack(nothing: None) -> NoReturn:
        raise GraphNeededError("the tensors that backward needs were not kept")

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, unpack)


@functools.cache
def op_name(op: Any) -> str:
    """Return the name that users know: "softmax" for `aten._softmax`, "div" for `aten.div_`."""
    return str(op.overloadpacket.__name__).strip("_").removeprefix("native_")


def named_operands(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return an op's arguments by their names in its schema."""
    names = [argument.name for argument in torch_internals.arguments_of(op)]
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def owns_memory(tensor: Tensor) -> bool:
    """Return whether torch allocated a tensor's memory, and not NumPy or another library."""
    return tensor.layout != torch.strided or tensor.untyped_storage().resizable()


def _written_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    given = [
        args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(op)
    ]
    return tensor_leaves(given)


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that the op mutates."""
    # Batch norm updates its running statistics, although its schema does not say so.
    is_norm = "batch_norm" in op_name(op) and "backward" not in op_name(op)
    return [
        (position, argument.name)
        for position, argument in enumerate(torch_internals.arguments_of(op))
        if (argument.alias_info and argument.alias_info.is_write)
        or (is_norm and argument.name.startswith("running_"))
    ]
