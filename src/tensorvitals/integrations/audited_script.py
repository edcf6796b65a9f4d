"""Runs a script for a few steps with every experiment allowed, and then ends the process."""

import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tensorvitals.capture.listener import StepListener
from tensorvitals.core.utils.console import info
from tensorvitals.integrations.checkpoint_guard import CheckpointGuard
from tensorvitals.integrations.imports import around_import
from tensorvitals.integrations.script import WRONG_CALL, Script
from tensorvitals.session import current

if TYPE_CHECKING:
    from tensorvitals.capture.hooks.optimizer import OptimizerHook
    from tensorvitals.capture.step import Step
    from tensorvitals.capture.supervision.example import ExampleToken

_WAIT_FOR_RANKS_SECONDS = 30.0
_CANNOT_AUDIT = (
    "which cannot be audited. Run it on one device, or with `torchrun -m tensorvitals audit`."
)


@dataclass(frozen=True)
class AuditResult:
    """What the command prints.

    Attributes:
        runs: The run of each model that the script trained.
        stopped: When the script was stopped, as in "after 10 steps", or None if it ended itself.
        example: One example as the loss saw it, for a language model.
    """

    runs: list[Path]
    stopped: str | None
    example: "list[ExampleToken] | None"


class AuditedScript(Script, StepListener):
    """A script under `tensorvitals audit`. It listens to every model that the process watches.

    The script is stopped by `os._exit`, since its `finally` blocks and exit handlers may save.

    Args:
        steps: The number of optimizer steps to run.
        show: Prints the result, and returns whether there was an alarm.
    """

    def __init__(
        self,
        target: str,
        arguments: list[str],
        is_module: bool,
        options: dict[str, Any],
        steps: int,
        show: Callable[[AuditResult], bool],
    ) -> None:
        super().__init__(target, arguments, is_module, options)
        self._steps = steps
        self._show = show
        self._steps_done = 0
        self._has_trained = False
        self._has_optimizer = True
        self._runs: list[Path] = []
        self._example: list[ExampleToken] | None = None
        self._guard = CheckpointGuard(self._end)

    def run(self) -> None:
        current.audit_listeners.append(self)
        self._guard.install()
        sys.addaudithook(self._on_event)
        around_import("torch", self._replacing_spawn)
        super().run()

    def on_step_begin(self, step: "Step") -> None:
        if not self._has_optimizer:
            self._count_step()
        if (path := current.current().path) is not None and path not in self._runs:
            self._runs.append(path)

    def before_step(self, step: "Step") -> None:
        step.inspects_loss = True

    def on_gradients_checked(self, step: "Step", optimizer: "OptimizerHook | None") -> None:
        from tensorvitals.capture.supervision.example import example_of

        if not self._has_trained:
            self._has_trained = True
            self._guard.training_begins()
        self._has_optimizer = optimizer is not None
        if self._example is None:
            self._example = next(filter(None, map(example_of, step.supervision)), None)

    def on_update_checked(self, step: "Step") -> None:
        if step.ended:
            self._count_step()

    @contextlib.contextmanager
    def _replacing_spawn(self) -> Iterator[None]:
        yield
        for name in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
            vars(sys.modules[name])["start_processes"] = self._refuse_ranks

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        environment = args[3] if event == "subprocess.Popen" else None
        if environment and environment.get("LOCAL_RANK") not in (None, os.getenv("LOCAL_RANK")):
            self._refuse_ranks()

    def _refuse_ranks(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Ranks that the script starts would train to the end, and save their checkpoints."""
        if not self._has_trained:
            info(f"stopped the script before it started other processes, {_CANNOT_AUDIT}")
            self._has_failed = True
        self._end("before it started other processes" if self._has_trained else None)

    def _count_step(self) -> None:
        self._steps_done += 1
        if self._steps_done >= self._steps:
            self._end(f"after {self._steps_done} steps")

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            self._end(None)

    def _end(self, stopped: str | None) -> NoReturn:
        self._guard.is_active = False
        status = WRONG_CALL
        try:
            if self._discovery is not None:
                self._discovery.close(None)
            while run := current.current():
                run.close()
            status = self._report(stopped)
        except Exception as error:
            info(f"the audit could not be completed: {error}")
        finally:
            for child in multiprocessing.active_children():  # the loader's workers
                child.kill()
            self._guard.close()
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            os._exit(status)

    def _report(self, stopped: str | None) -> int:
        """Print the result, and return the exit status."""
        if not self._has_trained:
            if self._guard.has_child_trained:
                info(f"the script trains in other processes, {_CANNOT_AUDIT}")
            elif stopped is not None:
                info(f"stopped the script {stopped}. Give it another output folder to audit it.")
            elif not self._has_failed:
                self._say_no_training()
            return WRONG_CALL
        if not _is_first_rank(self._runs[-1]):
            return 0  # a launcher ends every rank once one fails, so only the one that prints does
        has_alarm = self._show(AuditResult(self._runs, stopped, self._example))
        return 1 if has_alarm else WRONG_CALL if self._has_failed else 0


def _is_first_rank(run: Path) -> bool:
    """Wait until every rank has closed the run, and return whether this is its lowest rank."""
    from tensorvitals.distributed.rendezvous import rank_and_world_size
    from tensorvitals.store import RunReader

    rank, world_size = rank_and_world_size()
    deadline = time.monotonic() + _WAIT_FOR_RANKS_SECONDS
    while world_size > 1 and time.monotonic() < deadline:
        if RunReader(run, warn=False).run_status()["state"] != "running":
            break
        time.sleep(0.1)
    return rank == min(RunReader(run, warn=False).ranks(), default=rank)
