"""Wraps every private torch API that tensorvitals uses. A test pins each one."""

import contextlib
import ctypes
import functools
import operator
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, count, repeat
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

from tensorvitals.core import interrupts

_C: Any = torch._C  # its type stubs omit some of these functions

# Not -1 while autograd runs, which is when checkpointing repeats a forward.
backward_id: Callable[[], int] = torch._C._current_graph_task_id
jit_tracer: Callable[[], object] = torch._C._get_tracing_state
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
is_func_wrapper: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
outside_func_transforms: Callable[[], Any] = torch._C._DisableFuncTorch


def is_inside_function() -> bool:
    """Whether the forward of a torch.autograd.Function is running. It turns forward-mode AD off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def hook_gradient(tensor: Tensor, node: Any, hooks: dict[int, Any]) -> None:
    """Have autograd call `hooks` with the gradient of `tensor`, whose grad_fn is `node`.

    This is `register_hook` at a third of the cost. The node keeps the hooks and the tensor does
    not, so it pickles and copies as before, and emptying `hooks` disables it in every graph.
    """
    users_hooks = tensor._backward_hooks
    tensor._backward_hooks = hooks
    node._register_hook_dict(tensor)
    tensor._backward_hooks = users_hooks


def has_gradient_hooks(tensor: Tensor) -> bool:
    return tensor._backward_hooks is not None


def hook_tables(module: nn.Module) -> list[OrderedDict[int, Any]]:
    """Return the dicts of a module's forward pre-hooks and hooks, then those of their options."""
    return [vars(module)[name] for name in _HOOK_TABLES]


FORWARD_PRE_HOOKS = "_forward_pre_hooks"
_HOOK_TABLES = (
    FORWARD_PRE_HOOKS,
    "_forward_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def silences_hook_errors(caller: FrameType) -> bool:
    """Whether a forward hook runs after the forward raised. Torch then only warns."""
    return caller.f_code is nn.Module._call_impl.__code__


def hooks_of(model: nn.Module) -> Iterator[Callable[..., Any]]:
    """Yield the forward and backward hooks of a model's modules and weights, and global ones."""
    namespaces = [vars(nn.modules.module), *map(vars, model.modules())]
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    tables = [
        namespace.get(prefix + n)
        for namespace in namespaces
        for n in names
        for prefix in ("", "_global")
    ]
    for table in (*tables, *(weight._backward_hooks for weight in model.parameters())):
        yield from (hook for _, hook in (table or {}).items())


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's live table, which shows a parameter that is replaced later."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the module's live table of buffers."""
    return module._buffers


# A module's live tables of children, parameters and buffers.
MEMBER_TABLES = ("_modules", "_parameters", "_buffers")
member_tables: Callable[[nn.Module], Any] = operator.attrgetter(*MEMBER_TABLES)


def hooked_after_accumulation(weights: Sequence[Tensor | None]) -> list[int]:
    """Return the weights' indices where a hook gets the finished gradient, as an optimizer may."""
    hooked: set[int] = set()
    for name in ("_post_accumulate_grad_hooks", "_in_backward_optimizers"):
        hooked.update(compress(count(), map(getattr, weights, repeat(name), repeat(None))))
    return [index for index in sorted(hooked) if getattr(weights[index], "requires_grad", False)]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """Return what a DDP, FSDP, compile or checkpoint wrapper holds, or None for other modules."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        inner: nn.Module = module.module
        return inner
    children = dict(module.named_children())
    return next((children[name] for name in _WRAPPED_NAMES if name in children), None)


_WRAPPED_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def loss_scale(scaler: torch.amp.GradScaler) -> Tensor | None:
    return scaler._scale


def release_pinned_memory() -> None:
    """Free the pinned host memory that torch has cached, where this version of torch can."""
    if (release := getattr(_C, "_host_emptyCache", None)) is not None:
        release()


def registered_children(value: object) -> list[Any] | None:
    """Return the parts of a container that a library has registered with torch, else None."""
    node = _pytree.SUPPORTED_NODES.get(type(value))
    return node.flatten_fn(value)[0] if node else None


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, and any other tensor as it is."""
    shard: Any = getattr(tensor, "_local_tensor", tensor)
    # Tensor parallelism returns an output whose all-reduce may still be under way.
    ready: Tensor = shard.trigger_wait() if hasattr(shard, "trigger_wait") else shard
    return ready


def jagged_values(tensor: Any) -> Tensor:
    values: Tensor = tensor._values
    return values


def ragged_dim(tensor: Any) -> int:
    return int(tensor._ragged_idx)


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether the tensor is a subclass with `__torch_dispatch__`, such as DTensor."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def is_lazy_zero(tensor: Tensor) -> bool:
    return bool(tensor._is_zerotensor())


class unobserved:
    """Run our own torch ops where no mode, subclass or autograd sees them.

    Selective checkpointing counts the ops that it sees, and gives wrong gradients if ours are
    among them. This is a class because it runs at every step, where a generator's cost would show.
    """

    __slots__ = ("_dispatch", "_function", "_had_grad")

    def __init__(self) -> None:
        self._had_grad = torch.is_grad_enabled()
        self._dispatch: Any = None
        self._function: Any = None

    def __enter__(self) -> None:
        # A nested one changes nothing, so it does not matter when `restore_after` leaves it.
        is_nested = _C._is_torch_function_all_disabled() and (
            _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python)
        )
        if not is_nested:
            self._dispatch = _C._DisableTorchDispatch()  # it may take effect as soon as it is made
            self._dispatch.__enter__()
            self._function = _C.DisableTorchFunction()
            self._function.__enter__()
        _C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        if self._had_grad:
            _C._set_grad_enabled(True)
        if self._function is not None:
            self._function.__exit__(None, None, None)
        if self._dispatch is not None:
            self._dispatch.__exit__(None, None, None)

    @classmethod
    def restore_after(cls, error: BaseException) -> None:
        """Restore torch's modes if `error` cut `__enter__` or `__exit__` short."""
        codes = cls.__enter__.__code__, cls.__exit__.__code__
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code in codes:
                guard = frame.f_locals["self"]
                guard.__exit__()
                guard._function = None  # a later call may be outside the modes that it would set


def call_outside_modes(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function without autograd, autocast, and torch's dispatch and function modes.

    Unlike `unobserved`, this leaves subclasses their dispatch, so ops on a DTensor still work.
    """
    had_grad = torch.is_grad_enabled()
    has_modes = _C._len_torch_dispatch_stack()
    modes = _python_dispatch._disable_current_modes() if has_modes else contextlib.nullcontext()
    try:
        _C._set_grad_enabled(False)
        with _C.DisableTorchFunction(), _C._DisableAutocast(), modes:
            try:
                return function(*args)
            except BaseException as error:
                unobserved.restore_after(error)  # before the modes that enclose it are left
                raise
    finally:
        _C._set_grad_enabled(had_grad)


@functools.cache
def c_library() -> ctypes.CDLL:
    """Return the handle through which torch's stable C functions are found."""
    return ctypes.CDLL(torch._C.__file__)


def storage_bytes(tensor: Tensor) -> int:
    """Return the size of a strided tensor's storage, if possible without becoming an owner.

    Autograd accumulates in place only into a gradient whose storage has no other owner, and the
    object that `untyped_storage()` makes remains an owner.
    """
    get_size = getattr(c_library(), "aoti_torch_get_storage_size", None)
    handle = ctypes.c_void_p(tensor._cdata)
    size = ctypes.c_int64()
    if get_size is None or get_size(ctypes.byref(handle), ctypes.byref(size)):
        return tensor.untyped_storage().nbytes()
    return size.value


def current_cuda_stream(index: int) -> int:
    """Return the handle of a device's current stream, much faster than `current_stream` does."""
    handle: int = _C._cuda_getCurrentRawStream(index)
    return handle


def foreach_norm(tensors: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    """Return each tensor's L2 norm, in `dtype` or its own. On CUDA many share a launch."""
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def concatenate(vectors: list[Tensor]) -> Tensor:
    """Return the values of vectors of one dtype and device in a new one."""
    with _C._DisableAutocast():  # on a CPU, autocast changes or refuses the dtypes of `cat`
        return torch.cat(vectors)


def version_of(tensor: Tensor) -> int:
    """Return the count of in-place changes, or 0 for an inference tensor, which keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def deref(reference: "weakref.ref[Any]") -> Any:
    """Return a weak reference's object. That of a tensor may have only autograd as its owner."""
    value: Any = reference()
    if issubclass(type(value), Tensor):
        value._fix_weakref()
    return value


def is_op_binding(function: Any) -> bool:
    """Whether a builtin is the Python binding of a tensor op, such as `torch.log`."""
    name = function.__name__
    tables = (_C._VariableFunctions, _C._nn, _C._linalg, _C._special, _C._fft)
    is_binding = any(getattr(table, name, None) is function for table in tables)
    return is_binding and name not in ("from_file", "_print")


def storage_id(tensor: Tensor) -> int | None:
    """Return a number that all views of one storage share, or None if there is no storage."""
    return _C._storage_address(tensor) if _C._has_storage(tensor) else None


# Autograd numbers its nodes in the order that it makes them, in each thread.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
running_node: Callable[[], Any] = torch._C._current_autograd_node
no_function_modes = _C.DisableTorchFunction
no_dispatch_modes = _python_dispatch._disable_current_modes


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A `TorchDispatchMode` that does not import dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, since True imports dynamo, which takes 140 MB.

        Our modes run with compilation off, so there is nothing to skip.
        """
        return False


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def result_shape(node: Any, index: int = 0) -> tuple[int, ...] | None:
    """Return the shape of an output of the node's forward op, if autograd recorded it."""
    try:
        return tuple(node._input_metadata[index].shape)
    except (AttributeError, IndexError, RuntimeError) as error:
        # a custom function, or a nested tensor
        interrupts.reraise_interrupt(error)
        return None


def saved_by(node: Any) -> dict[str, Any]:
    """Return what an autograd node has kept for backward, by the names of its op's arguments."""
    saved = {}
    for attribute in dir(node):
        if attribute.startswith("_saved_"):
            with interrupts.suppress(RuntimeError):  # freed already, or changed in place since
                saved[attribute.removeprefix("_saved_")] = getattr(node, attribute)
    return saved


def arguments_of(op: Any) -> list[Any]:
    return list(op._schema.arguments)


def is_module_bookkeeping(attribute: str) -> bool:
    """Whether nn.Module keeps this attribute for itself."""
    return attribute in _MODULE_ATTRIBUTES


def is_hook_table(attribute: str) -> bool:
    return attribute in _MODULE_ATTRIBUTES and "_hooks" in attribute


COMPILED_CALL = "_compiled_call_impl"
_MODULE_ATTRIBUTES = {*vars(nn.Module()), COMPILED_CALL}


@contextlib.contextmanager
def global_module_hooks(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Replace all global module hooks by `before` and `after` within the context."""
    tables = [
        table
        for name, table in vars(nn.modules.module).items()
        if name.startswith(("_global_forward", "_global_backward"))
    ]
    users = [table.copy() for table in tables]
    for table in tables:
        table.clear()
    try:
        nn.modules.module.register_module_forward_pre_hook(before)
        nn.modules.module.register_module_forward_hook(after, always_call=True)
        yield
    finally:
        for table, kept in zip(tables, users, strict=True):
            table.clear()
            table.update(kept)


def generator_id(generator: Any) -> int:
    """Return a stable id. A generator gets a new Python object each time an op receives it."""
    return int(generator._cdata)
