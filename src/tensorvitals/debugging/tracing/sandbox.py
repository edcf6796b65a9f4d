"""The one place where the user's code runs a second time.

Where the process can fork safely, each experiment runs in a confined child. Elsewhere it runs in
the training process, but only if the caller allows that or the model is all library code.
"""

import contextlib
import functools
import math
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.core import replay_flag
from tensorvitals.core.errors import ReplayError
from tensorvitals.core.utils.heap import thread_locals
from tensorvitals.debugging.tracing import confinement, rng_autocast
from tensorvitals.debugging.tracing.child_process import ForkError, call_in_child
from tensorvitals.debugging.tracing.library_code import first_custom_module
from tensorvitals.debugging.tracing.limits import (
    CPU,
    Limits,
    MemoryBudget,
    out_of_memory,
    result_bytes,
    waits_outside,
)
from tensorvitals.debugging.tracing.random_streams import private_random_streams
from tensorvitals.debugging.tracing.signal_deferral import SignalDeferral, SignalledError

T = TypeVar("T")

_MAX_RETRIES = 4
_BYTES_BETWEEN_CHECKS = 1 << 20
_LEAST_OP_BYTES = 1 << 16


class NotIsolatedError(ReplayError):
    """The model's code was not run, because the training could have noticed."""


class ModelError(ReplayError):
    """The model's code raised. The only argument is that exception's type and message."""

    def __str__(self) -> str:
        return f"it raised {self.args[0]}"


class SharedWriteError(ReplayError):
    """An op was about to write to a tensor that the training also uses."""


class Isolation:
    """An experiment's view of the sandbox: where it runs, and which limits apply.

    Attributes:
        memory: What the experiment may allocate.
        is_child: Whether it runs in a forked child, where writes cannot reach the training.
        copies_large_tensors: Whether the model copy must clone the tensors that it usually shares.
    """

    def __init__(
        self,
        memory: MemoryBudget,
        check_time: Callable[[], None],
        is_child: bool,
        copies_large_tensors: bool = False,
    ) -> None:
        self.memory = memory
        self.is_child = is_child
        self.copies_large_tensors = copies_large_tensors
        self._check_time = check_time
        self._unchecked_bytes = 0
        memory.start()

    def before_op(self, op: Any, inputs: list[Tensor]) -> None:
        """Raise if the experiment must stop."""
        self._check_time()
        if not op.is_view:
            size = result_bytes(op, inputs)
            self._unchecked_bytes += max(size, _LEAST_OP_BYTES)
            # Reading the memory in use takes longer than a small op does.
            if self._unchecked_bytes >= _BYTES_BETWEEN_CHECKS or not self.is_child:
                self._unchecked_bytes = 0
                self.memory.require(size)


class _Result(NamedTuple):
    """What an experiment returned, or the error that ended it."""

    value: Any = None
    error: ReplayError | None = None


class Sandbox:
    """Runs experiments on `model`, all within the same `limits`.

    Args:
        model: The model whose code the experiments run.
        inputs: The tensors that they give it.
        limits: The deadline and memory ceiling.
        allow_in_process: Whether custom code may run in this process if a fork is not safe. Pass
            True if the user asked for the experiment, or the step has already failed.
        allow_fork: False if the user needs the model's output or a debugger.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Iterable[Tensor],
        limits: Limits,
        *,
        allow_in_process: bool,
        allow_fork: bool = True,
    ) -> None:
        self.limits = limits
        self._model = model
        self._devices = rng_autocast.accelerators([*model.parameters(), *model.buffers(), *inputs])
        self._allow_in_process = allow_in_process
        self._forks = allow_fork and not self._devices and can_fork()
        self._why_no_fork = ""
        self._copies_large_tensors = False
        self._child: Isolation | None = None  # set only in the child

    @functools.cached_property
    def _thread_locals(self) -> list[threading.local]:
        """All thread-local objects, which the forking thread needs for the model."""
        return thread_locals()

    @functools.cached_property
    def _custom_module(self) -> str | None:
        return first_custom_module(self._model)

    def run(self, experiment: Callable[[Isolation], T], other_code: str | None = None) -> T:
        """Return `experiment(isolation)`. The result must be picklable, and hold no user objects.

        `other_code` names the user's code outside the model, if the experiment can reach any.

        Raises:
            ReplayError: The experiment was refused, failed or passed a limit.
        """
        self.limits.check_time()
        if self._child is not None:
            return _unwrap(_catching(experiment, self._child))  # type: ignore[no-any-return]
        result = self._run_in_child(experiment) or self._run_in_process(experiment, other_code)
        return _unwrap(result)  # type: ignore[no-any-return]

    def run_together(self, function: Callable[[], T]) -> T:
        """Return `function()`, whose calls of `run` share one child, since forking takes time."""
        self.limits.check_time()
        result = self._run_in_child(lambda isolation: function())
        return function() if result is None else _unwrap(result)

    def _run_in_child(self, experiment: Callable[[Isolation], Any]) -> _Result | None:
        if not self._forks:
            return None
        memory = self.limits.memory_budget()

        def run() -> _Result:
            self._child = Isolation(memory, self.limits.check_time, is_child=True)
            with neutral_modes([]):
                return _catching(experiment, self._child)

        try:
            return call_in_child(
                run, self._thread_locals, self.limits, memory.free.get(CPU, math.inf)
            )
        except ForkError as error:
            self._forks = False
            self._why_no_fork = f" ({error})"
            return None

    def _run_in_process(
        self, experiment: Callable[[Isolation], Any], custom: str | None
    ) -> _Result:
        if not self._allow_in_process and (custom := custom or self._custom_module) is not None:
            raise NotIsolatedError(
                f"this process cannot fork safely{self._why_no_fork}, and running {custom} again "
                "inside it could change the training"
            )
        for _ in range(_MAX_RETRIES):
            result = self._try_in_process(experiment)
            if isinstance(result.error, SharedWriteError) and not self._copies_large_tensors:
                self._copies_large_tensors = True
            elif not isinstance(result.error, SignalledError):
                break
        return result

    def _try_in_process(self, experiment: Callable[[Isolation], Any]) -> _Result:
        memory = self.limits.memory_budget()
        with (
            SignalDeferral(self.limits) as signals,
            _bounded_waits(signals.check, self.limits.idle_seconds),
            neutral_modes(self._devices),
            private_random_streams(self._devices),
        ):
            isolation = Isolation(memory, signals.check, False, self._copies_large_tensors)
            result = _catching(lambda _: signals.run(lambda: experiment(isolation)), isolation)
            self.limits.experiment_ended()
            return result


def can_fork() -> bool:
    """Return whether a forked child can run a forward and a backward of a model on the CPU."""
    if not confinement.is_supported():
        return False
    # Autograd starts a thread for each accelerator, used or not, and then refuses to run in a fork.
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is None or not torch.get_device_module(accelerator).device_count()


@contextlib.contextmanager
def neutral_modes(devices: Iterable[torch.device]) -> Iterator[None]:
    """Switch off the modes that the training has entered, and the recording of this thread."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_internals.no_dispatch_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(rng_autocast.autocast({}, devices))
        stack.enter_context(warnings.catch_warnings())
        # The real step has emitted the model's warnings. Filters are process-wide, so exempt ours.
        warnings.filterwarnings("ignore", message="(?!tensorvitals: )")
        stack.enter_context(replay_flag.replaying())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextlib.contextmanager
def _bounded_waits(check: Callable[[], None], seconds: float) -> Iterator[None]:
    """Limit this thread's waits for a queue, an event or a future, where no signal can end them."""
    thread = threading.get_ident()
    real_wait = threading.Condition.wait

    def wait(condition: threading.Condition, timeout: float | None = None) -> bool:
        if threading.get_ident() != thread or (timeout is not None and timeout <= seconds):
            return real_wait(condition, timeout)
        check()
        if not real_wait(condition, None if math.isinf(seconds) else seconds):
            raise waits_outside()
        return True

    setattr(threading.Condition, "wait", wait)  # noqa: B010 (mypy forbids the assignment)
    try:
        yield
    finally:
        setattr(threading.Condition, "wait", real_wait)  # noqa: B010


def _unwrap(result: _Result) -> Any:
    if result.error is not None:
        # A new exception, because the frame that holds the old one would form a cycle with it.
        raise type(result.error)(*result.error.args)
    return result.value


@rng_autocast.experiment_root
def _catching(experiment: Callable[[Isolation], Any], isolation: Isolation) -> _Result:
    """Run the experiment. An error comes back without its frames, which hold the activations."""
    try:
        return _Result(value=experiment(isolation))
    except (Exception, SystemExit) as error:
        if isinstance(error, ReplayError):
            failure = type(error)(*error.args)
        elif isinstance(error, MemoryError | torch.OutOfMemoryError):
            failure = out_of_memory()
        else:
            failure = ModelError(f"{type(error).__name__}: {error}")
        traceback.clear_frames(error.__traceback__)
        return _Result(error=failure)
