"""Shows an observer the calls of a few aten ops in one thread, and changes nothing about them.

A torch function mode would take `MultiheadAttention` off its fast path, and a dispatch mode changes
how ops decompose. Both run Python for every op. Instead, these few ops get a kernel under a
dispatch key that torch leaves unused, and the key is active only while a thread is observed.
"""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch

from tensorvitals.core.interrupts import reraise_interrupt, suppress
from tensorvitals.core.utils.weak import WeakValueDict
from tensorvitals.torch_internals import backward_id, jit_tracer

_C: Any = torch._C
_KEY_NAME = "TESTING_ONLY_GenericMode"  # above autograd and autocast, so ops are seen as called
_OPS = ("scaled_dot_product_attention", "bmm", "baddbmm", "_softmax", "amax", "max.dim")


class OpObserver(Protocol):
    """Receives the ops of the thread that has called `start`."""

    def saw_op(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        """An op has returned. Trailing arguments that have their default are left out."""

    def set_compiled(self, is_inside: bool) -> None:
        """A call of compiled code begins or ends. No op is seen within it."""


class _Thread(threading.local):
    """The observers of one thread, and its outermost running call of compiled code."""

    def __init__(self) -> None:
        self.observers: list[OpObserver] = []
        self.compiled_call: FrameType | None = None
        self.has_entered = False


_thread = _Thread()
_lock = threading.RLock()  # a signal handler may close the run
_observed_threads: set[int] = set()
_users = WeakValueDict[int, OpObserver]()
_libraries: list[torch.library.Library] = []  # while the kernels are registered
_originals: dict[str, Callable[..., Any]] = {}  # of dynamo's functions, while they are wrapped


def acquire(observer: OpObserver) -> bool:
    """Register the kernels until `release`. Return False if this torch lacks a private name."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is not None and not all(hasattr(frames, name) for name in _DYNAMO_WRAPPERS):
        return False
    with _lock:
        _users[id(observer)] = observer
        return bool(_libraries) or _register_kernels()


def release(observer: OpObserver) -> None:
    """Remove the kernels if no other observer needs them.

    A thread reaches them only while it has the key, so the others may go on running ops. They stay
    if a thread still has it, or if a signal handler has called this from within a kernel. They also
    stay within inference mode or a backward, whose end brings back the keys of its beginning.
    """
    with _lock:
        _users.pop(id(observer))
        frames = (frame for frame, _ in traceback.walk_stack(None))
        is_in_kernel = any(
            f.f_globals is globals() and f.f_code.co_name == "kernel" for f in frames
        )
        may_regain_key = torch.is_inference_mode_enabled() or backward_id() != -1
        if not (_users or _observed_threads or is_in_kernel or may_regain_key):
            _remove_kernels()


def start(observer: OpObserver) -> bool:
    """Observe this thread until `stop`. Return False, and do nothing, inside compiled code."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is not None and _is_inside_compiled_call(frames):
        return False
    if observer not in _thread.observers:  # first, so that `stop` undoes an interrupted start
        _thread.observers.append(observer)
    with _lock:
        if frames is not None and not _originals:
            for name, wrap in _DYNAMO_WRAPPERS.items():
                _originals[name] = getattr(frames, name)
                setattr(frames, name, functools.partial(wrap, _originals[name]))
        _observed_threads.add(threading.get_ident())
    _set_active(True)
    return True


def stop(observer: OpObserver) -> None:
    """Stop observing, if this thread is."""
    if observer not in _thread.observers:
        return
    if _thread.observers == [observer]:
        _set_active(False)
        _thread.compiled_call = None
        with _lock:
            _observed_threads.discard(threading.get_ident())
            if _originals and not _observed_threads:
                vars(sys.modules["torch._dynamo.eval_frame"]).update(_originals)
                _originals.clear()
    _thread.observers.remove(observer)


def _set_active(is_active: bool) -> None:
    _C._dispatch_tls_set_dispatch_key_included(_C._dispatch_key_parse(_KEY_NAME), is_active)


def _register_kernels() -> bool:
    try:
        key = _C._dispatch_key_parse(_KEY_NAME)
        _set_active(False)
        kernels = {name: _kernel(name, _C.DispatchKeySet(key)) for name in _OPS}
        _libraries.extend(torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))
        others, aten = _libraries
        # These ops dispatch in Python, and raise on a key that they do not know. Some are defined
        # only at their first use.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
        for op in list(torch._ops._higher_order_ops.values()):
            op.fallthrough(key)
        others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
        for name, kernel in kernels.items():
            aten.impl(name, kernel, _KEY_NAME)
    except BaseException as error:
        _remove_kernels()
        reraise_interrupt(error)
        return False
    return True


def _remove_kernels() -> None:
    if not _libraries:
        return
    while _libraries:
        _libraries.pop()._destroy()
    with suppress(AttributeError, ValueError):  # the registration failed before this part
        key = _C._dispatch_key_parse(_KEY_NAME)
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.remove(key)
        for op in list(torch._ops._higher_order_ops.values()):
            op.non_fallthrough_keys = op.non_fallthrough_keys.add(key)


def _kernel(name: str, keys: Any) -> Callable[..., Any]:
    # Looked up here, so that a missing name cannot raise in the user's forward.
    packet, _, overload = name.partition(".")
    handle = getattr(getattr(torch.ops.aten, packet), overload or "default")._handle
    excluding = _C._ExcludeDispatchKeyGuard
    call_boxed = _C._dispatch_call_boxed
    active_transform = _C._functorch.peek_interpreter_stack

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with excluding(keys):
            output = call_boxed(handle, *args, **kwargs)
            # Under vmap or grad an op comes here again, with ordinary tensors. A trace would take
            # in the observer's ops.
            if active_transform() is None and not jit_tracer():
                for observer in _thread.observers:
                    observer.saw_op(name, args, kwargs, output)
        return output

    return kernel


# Dynamo's guards compare the active keys, so compiled code must run without ours, or it would be
# compiled again. Dynamo has no hook for a call, but its wrapper calls these two functions.


def _before_compiled_call(original: Callable[[], Any]) -> Any:
    if _thread.observers and _thread.compiled_call is None:
        _thread.compiled_call = sys._getframe(1)
        _thread.has_entered = False
        _set_compiled(True)
    return original()


def _around_compiled_call(original: Callable[[Any], Any], callback: Any) -> Any:
    if _thread.compiled_call is sys._getframe(1):
        if _thread.has_entered:
            _thread.compiled_call = None
            _set_compiled(False)
        _thread.has_entered = True
    return original(callback)


_DYNAMO_WRAPPERS: dict[str, Callable[..., Any]] = {
    "_is_skip_guard_eval_unsafe_stance": _before_compiled_call,
    "_maybe_set_eval_frame": _around_compiled_call,
}


def _set_compiled(is_inside: bool) -> None:
    _set_active(not is_inside)
    for observer in _thread.observers:
        observer.set_compiled(is_inside)


def _is_inside_compiled_call(frames: Any) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(frames) and set(_DYNAMO_WRAPPERS) <= set(frame.f_code.co_names):
            return True
        frame = frame.f_back
    return False
