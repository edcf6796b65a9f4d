"""Calls a function in a confined, forked child process, and returns its result."""

import contextlib
import contextvars
import ctypes
import io
import math
import os
import pickle
import select
import signal
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

import psutil
import torch
from torch import Tensor

from tensorvitals.core.errors import ReplayError
from tensorvitals.core.interrupts import reraise_interrupt, suppress
from tensorvitals.debugging.tracing import confinement
from tensorvitals.debugging.tracing.limits import IdleTimer, Limits, out_of_memory, waits_outside

try:
    from tensorvitals.debugging.tracing import _fork
except ImportError:  # installed without a compiler
    _fork = None  # type: ignore[assignment]

T = TypeVar("T")

_POLL_MILLISECONDS = 50
_SECONDS_FOR_OTHER_THREADS = 5.0
# A child that is running ops stops by itself at the deadline, and sends what it has found.
_GRACE_SECONDS = 0.25
# These threads of ours call no BLAS routine and none of the user's code.
_HARMLESS_THREADS = {
    f"tensorvitals-{name}" for name in ("writer", "blobs", "samples", "stalls", "system", "sigterm")
}
_LENGTH = struct.Struct("Q")


class ForkError(Exception):
    """The child could not be started or confined. None of the user's code has run."""


def call_in_child(
    function: Callable[[], T],
    thread_locals: list[threading.local],
    limits: Limits,
    max_bytes: float,
) -> T:
    """Return `function()`, computed in a child that has ended by the time this returns.

    A thread of our own forks and supervises the child, while the caller only waits. Python runs
    signal handlers on the main thread, and would swallow what one raises inside a fork hook. The
    new thread also has no OpenMP pool, which would hang in the child. It gets the caller's
    context variables, and its values of `thread_locals`.

    Raises:
        ForkError: No child could be started.
        ReplayError: The child crashed, or was killed for passing `limits` or `max_bytes`.
    """
    child = _Child(function, limits, max_bytes)
    result: Future[T] = Future()
    context = contextvars.copy_context()
    values = [(local, dict(_thread_values(local))) for local in thread_locals]

    def supervise() -> None:
        try:
            for local, attributes in values:
                _thread_values(local).update(attributes)
            result.set_result(context.run(child.run))
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=supervise, name="tensorvitals-sandbox", daemon=True)
    try:
        try:
            thread.start()
        except RuntimeError as error:  # the interpreter is exiting, or has too many threads
            reraise_interrupt(error)
            raise ForkError(str(error)) from None
        return result.result()
    finally:
        child.is_cancelled = True
        if thread.is_alive():
            thread.join()


def _fork_safely(caller: int, seconds: float) -> int:
    """Fork while no other thread is inside a NumPy product, which the fork would hang.

    Raises:
        OSError: The threads stayed busy or, without the C module, there are threads that may be.
    """
    if _fork is None:
        # Python cannot hold the GIL from a check until the fork, so no thread may be able to begin.
        harmless = {t.ident for t in threading.enumerate() if t.name in _HARMLESS_THREADS}
        if sys._current_frames().keys() - harmless - {caller, threading.get_ident()}:
            raise OSError("other threads are running, and the C modules are not installed")
        return os.fork()
    own = threading.get_native_id()
    others = [t.native_id for t in threading.enumerate() if t.native_id and t.native_id != own]
    return _fork.fork_when_idle(others, seconds)


def _thread_state_dict() -> object:
    """Return the dict in which C extensions keep their values for the current thread."""
    get_dict = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))
    return ctypes.cast(get_dict(), ctypes.py_object).value


def _thread_values(local: threading.local) -> dict[str, Any]:
    # A subclass runs its `__init__` at each thread's first access, which may fail.
    with suppress(Exception):
        return vars(local)
    return {}


class _Child:
    """One forked child, with the parent's side of its pipe and its supervision."""

    def __init__(self, function: Callable[[], Any], limits: Limits, max_bytes: float) -> None:
        self.is_cancelled = False
        self._function = function
        self._limits = limits
        self._max_bytes = max_bytes
        self._caller = threading.get_ident()  # which only waits
        self._threads = torch.get_num_threads()
        # A child clears the states of all other threads. What extensions keep in the caller's, such
        # as DTensor's cache with its process groups, would crash it if it were destroyed there.
        self._callers_state = _thread_state_dict()
        self._exit_code: int | None = None

    def run(self) -> Any:
        # The child inherits the mask, so none of the user's handlers ever runs in it.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.ExitStack() as stack:
            try:
                self._read_fd, write_fd = os.pipe()
                stack.callback(os.close, self._read_fd)
                try:
                    seconds = min(_SECONDS_FOR_OTHER_THREADS, self._limits.seconds)
                    self._pid = _fork_safely(self._caller, seconds)
                    if self._pid == 0:
                        self._serve(write_fd)
                finally:
                    os.close(write_fd)
            except (OSError, RuntimeError) as error:
                raise ForkError(str(error)) from None
            stack.callback(self._kill)
            self._idle = IdleTimer(self._limits.idle_seconds)
            if isinstance(result := self._receive(), ForkError):
                raise result
            return result

    def _serve(self, fd: int) -> NoReturn:
        try:
            try:
                confinement.confine(fd)
            except OSError as error:
                _send(fd, ForkError(str(error)))
            else:
                torch.set_num_threads(self._threads)
                _send(fd, self._function())
        finally:
            os._exit(0)

    def _receive(self) -> Any:
        # Only our own child writes to this pipe, and nothing from it is stored as a pickle.
        length = bytearray(_LENGTH.size)
        self._read_into(memoryview(length))
        message = bytearray(_LENGTH.unpack(length)[0])
        self._read_into(memoryview(message))
        unpickler = _Unpickler(io.BytesIO(message))
        result = unpickler.load()
        for tensor in unpickler.tensors:
            self._read_into(_bytes_of(tensor))
        return result

    def _read_into(self, buffer: memoryview) -> None:
        pipe = select.poll()
        pipe.register(self._read_fd, select.POLLIN)
        while buffer:
            if self.is_cancelled:
                raise ReplayError("it was interrupted")
            # Checked first: a child that had ended before an empty poll has nothing more to send.
            has_ended = self._has_ended()
            if not pipe.poll(_POLL_MILLISECONDS):
                self._check_limits()
            elif count := os.readv(self._read_fd, [buffer]):
                buffer = buffer[count:]
                continue
            if has_ended:
                raise ReplayError(f"it crashed in the sandbox ({_describe(self._exit_code)})")

    def _check_limits(self) -> None:
        self._limits.check_time(_GRACE_SECONDS)
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            # The tracer counts tensors. This also counts inherited pages that were written to.
            if self._max_bytes < math.inf and process.memory_full_info().uss > self._max_bytes:
                raise out_of_memory()
            is_runnable = process.status() != psutil.STATUS_SLEEPING
            if self._idle.has_expired(sum(process.cpu_times()[:2]), is_runnable):
                raise waits_outside()

    def _has_ended(self, wait: bool = False) -> bool:
        if self._exit_code is None:
            try:
                pid, status = os.waitpid(self._pid, 0 if wait else os.WNOHANG)
                self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the program reaps children itself, or ignores SIGCHLD
                self._exit_code = 0
        return self._exit_code is not None

    def _kill(self) -> None:
        if not self._has_ended():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._has_ended(wait=True)


class _Pickler(pickle.Pickler):
    """Leaves out the data of tensors, which then goes through the pipe without a copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value)
        return value.shape, value.dtype


class _Unpickler(pickle.Unpickler):
    """Allocates an empty tensor for each one that `_Pickler` left out, to be filled later."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_load(self, description: Any) -> Tensor:
        shape, dtype = description
        self.tensors.append(torch.empty(shape, dtype=dtype))
        return self.tensors[-1]


def _send(fd: int, result: Any) -> None:
    message = io.BytesIO()
    pickler = _Pickler(message)
    pickler.dump(result)
    with os.fdopen(fd, "wb") as pipe:
        pipe.write(_LENGTH.pack(message.tell()) + message.getvalue())
        for tensor in pickler.tensors:
            dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
            pipe.write(_bytes_of(dense))


def _bytes_of(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous tensor, which the caller must keep alive."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _describe(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return "it exited without a result"
    return signal.strsignal(-exit_code) or f"signal {-exit_code}"
