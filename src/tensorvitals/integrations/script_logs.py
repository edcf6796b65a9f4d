"""Copies the metrics that a script logs through other libraries into its run."""

import contextlib
import functools
import numbers
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tensorvitals.core import interrupts
from tensorvitals.core.errors import UsageError
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.core.utils.console import info
from tensorvitals.integrations.imports import around_import
from tensorvitals.integrations.loggers import LOGGING_METHODS, LoggingMethod
from tensorvitals.integrations.patch import Patch

if TYPE_CHECKING:
    from tensorvitals.session.run import Run

_MAX_EARLY_CALLS = 100_000
_MAX_DEPTH = 8
_OUR_PREFIXES = ("optimizer/", "system/")


class _OuterCall(threading.local):
    """The names that a logging method further up this thread's stack was given."""

    names: tuple[str, ...] = ()


class ScriptLogs:
    """Wraps the logging methods of each library as the script imports it.

    Attributes:
        run: The run that gets the metrics, at its open step.
    """

    def __init__(self) -> None:
        self.run: Run | None = None
        self._is_active = False
        self._pid = os.getpid()
        self._undo: list[Callable[[], None]] = []
        self._failed: set[str] = set()
        self._outer = _OuterCall()
        self._lock = threading.RLock()
        # What was logged up to the end of the first step, by which time the run is settled.
        self._early: deque[dict[str, Any]] = deque(maxlen=_MAX_EARLY_CALLS)
        self._first_step = 0
        self._step = 0
        self._libraries: dict[str, str] = {}  # which logged each name first in `_step`

    def install(self) -> None:
        self._is_active = True
        for module in dict.fromkeys(method.module for method in LOGGING_METHODS):
            self._undo.append(around_import(module, functools.partial(self._importing, module)))

    def remove(self) -> None:
        if not self._is_active:
            return
        self._is_active = False
        self.run = None
        self._early.clear()
        while self._undo:
            self._undo.pop()()
        # `wandb.init` has bound the wrapper to its run.
        wandb = getattr(sys.modules.get("wandb"), "__dict__", {})
        if getattr(wandb.get("log"), "__self__", False) is wandb.get("run"):
            wandb["log"] = wandb["run"].log

    def run_begins(self, run: "Run", replaces_last: bool) -> None:
        """Log to `run` from now on. With `replaces_last`, the last run's records are discarded."""
        with self._lock:
            if self.run is not None and not replaces_last:
                self._early.clear()
            self.run = run
            self._first_step = run.step
            for values in self._early:
                run.log(values)

    @contextlib.contextmanager
    def _importing(self, module: str) -> Iterator[None]:
        yield
        for method in LOGGING_METHODS:
            if method.module == module and self._is_active:
                try:
                    owner = getattr(sys.modules[module], method.owner)
                    patch = Patch(owner, method.name, functools.partial(self._wrap, method))
                    patch.install()
                    self._undo.append(patch.remove)
                except AttributeError as error:
                    self._report_failure(method, error)

    def _wrap(self, method: LoggingMethod, original: Callable[..., Any]) -> Callable[..., Any]:
        def log(*args: Any, **kwargs: Any) -> Any:
            if not self._is_from_script():
                return original(*args, **kwargs)
            outer = self._outer.names
            failure = None
            try:
                try:  # first, since a logger may clear or change the values
                    values = dict(_scalars(method.read(*args, **kwargs)))
                    self._outer.names += tuple(map(_own_name, values))
                    self._record(method.library, values, outer)
                except Exception as error:
                    interrupts.reraise_interrupt(error)
                    failure = error
                result = original(*args, **kwargs)
            finally:
                self._outer.names = outer
            if failure is not None:  # and the library had no complaint, so the call was right
                self._report_failure(method, failure)
            return result

        return log

    def _is_from_script(self) -> bool:
        """Return whether a call comes from the script, and not from a fork, replay or writer."""
        return (
            self._is_active
            and os.getpid() == self._pid
            and not is_replaying()
            and not threading.current_thread().name.startswith("tensorvitals-")
        )

    def _record(self, library: str, values: dict[str, Any], outer: tuple[str, ...]) -> None:
        with self._lock:
            run = self.run
            if run is not None and run.step != self._step:
                self._step = run.step
                self._libraries.clear()
            new = {
                f"logged/{name}" if name.startswith(_OUR_PREFIXES) else name: value
                for name, value in values.items()
                # A trainer passes "eval_loss" on to its loggers as "eval/loss".
                if not f"_{name}".replace("/", "_").replace("-", "_").endswith(outer)
                and self._libraries.setdefault(name, library) == library
            }
            if new and (run is None or run.step == self._first_step):
                self._early.append({name: _copied(value) for name, value in new.items()})
        if new and run is not None:
            with contextlib.suppress(UsageError):  # the run has been closed
                run.log(new)

    def _report_failure(self, method: LoggingMethod, error: Exception) -> None:
        if method.library not in self._failed:
            self._failed.add(method.library)
            info(
                f"cannot collect all that the script logs through {method.library} "
                f"({type(error).__name__}: {error}). Its own logging and the training continue."
            )


def _scalars(metrics: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the single numbers. Tensors stay tensors, so that nothing waits for a device."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    for key, value in metrics.items():
        if not (name := f"{prefix}{key}"):
            continue
        if isinstance(value, numbers.Real):
            yield name, float(value)
        elif isinstance(value, tensor):
            if value.numel() == 1 and not value.is_complex():
                yield name, value
        elif isinstance(value, Mapping):
            if prefix.count("/") < _MAX_DEPTH:
                yield from _scalars(value, f"{name}/")
        elif _is_numeric_array(value) and value.size == 1:
            yield name, float(value.item())


def _is_numeric_array(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", None) in ("b", "i", "u", "f")


def _own_name(name: str) -> str:
    """Return how a name ends however a logger spells it, without a prefix that marks validation."""
    stage, _, rest = name.partition("/")
    own = rest if rest and stage in ("val", "eval", "test") else name
    return f"_{own}".replace("/", "_").replace("-", "_")


def _copied(value: Any) -> Any:
    if isinstance(value, float):
        return value
    return value.item() if value.is_cpu else value.detach().clone()
