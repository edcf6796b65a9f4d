"""The handle of a run, which the training script holds."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from tensorvitals.core import interrupts
from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.core.findings import Finding, ranked
from tensorvitals.core.replay_flag import is_replaying, shared_with_replays
from tensorvitals.core.secrets.redact import redact_name
from tensorvitals.core.utils.console import info, warn
from tensorvitals.core.validation import whole_number
from tensorvitals.pipeline.user_log.entries import as_ids
from tensorvitals.session import lifecycle

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from tensorvitals.analysis.selection import StepChoice
    from tensorvitals.capture.probes import Probe
    from tensorvitals.capture.recorder import Recorder
    from tensorvitals.capture.watcher import Watcher
    from tensorvitals.debugging.dumps.options import Dump
    from tensorvitals.debugging.incidents.options import Action, Incidents, Recovery
    from tensorvitals.samples.batch import Batch
    from tensorvitals.samples.retention import Worst
    from tensorvitals.session.watch_plan import WatchPlan

    Optimizers = Optimizer | Iterable[Optimizer] | None
    Dumps = Dump | bool | StepChoice | Mapping[str, Any]
    Selectors = str | type[nn.Module] | Iterable[str | type[nn.Module]] | None


@shared_with_replays
class Run:
    """A run that is being recorded. Get one from `watch` or `start`."""

    def __init__(self, run_lifecycle: lifecycle.RunLifecycle) -> None:
        self._lifecycle = run_lifecycle
        self._dispatcher = run_lifecycle.dispatcher
        self._watcher: Watcher | None = run_lifecycle.watcher()  # else only the model holds it

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._dispatcher.writer.path

    @property
    def step(self) -> int:
        """The step now open. It lasts until the next training forward begins."""
        return self._dispatcher.step

    @property
    def epoch(self) -> int:
        """How many epochs have ended."""
        return self._lifecycle.user_logger.epoch

    @property
    def findings(self) -> list[Finding]:
        """What this process has found so far, the likeliest root cause first."""
        return ranked(list(self._dispatcher.findings.values()))

    def watch(
        self,
        model: nn.Module,
        optimizer: Optimizers = None,
        *,
        layers: Selectors = None,
        exclude: Selectors = None,
        signals: str | Iterable[str] | None = None,
        attributes: str | Iterable[str] = (),
        probes: Probe | Iterable[Probe] | None = None,
        every: int | Literal["auto"] = "auto",
        budget: float = 0.02,
        batch_dim: int = 0,
        on_fault: Action | Mapping[str, Action] | Recovery = "warn",
        dump: Dumps = None,
        incidents: Incidents | bool = True,
        audit: bool | Literal["auto"] = "auto",
        inside_compiled: bool = False,
        defer: bool = False,
    ) -> Run:
        """Record `model` in this run, and return the run.

        The arguments are those of `tensorvitals.watch`.

        Raises:
            UsageError: The run is closed or already watches a model, or an argument is wrong.
        """
        from tensorvitals.capture.config import WatchConfig
        from tensorvitals.session.watch_plan import WatchPlan

        self._require_open("watch")
        if self._lifecycle.watcher() is not None:
            raise UsageError(
                "This run already watches a model. To watch several, put them in an nn.ModuleDict."
            )
        options = {"layers": layers, "exclude": exclude, "signals": signals, "every": every}
        options |= {"inside_compiled": inside_compiled, "defer": defer}
        watch_config = WatchConfig(
            model,
            optimizer,
            probes,
            attributes=attributes,
            batch_dim=batch_dim,
            budget=budget,
            **options,
        )
        plan = WatchPlan(
            watch_config,
            self._dispatcher.rules,
            on_fault=on_fault,
            incidents=incidents,
            dump=dump,
            audit=audit,
        )
        close_earlier_runs(model)
        self._confirm_resume(plan.describe_model())
        return self._attach(plan)

    def set_sample_ids(self, ids: Iterable[int | str]) -> None:
        """Name the samples of the next batch, so that a finding can refer to them.

        Args:
            ids: A number or string for each sample. They apply to every forward until the next
                backward.
        """
        names = as_ids(ids)
        if (watcher := self._lifecycle.watcher()) is not None:
            from tensorvitals.debugging.incidents.handler import IncidentHandler

            watcher.listeners.find(IncidentHandler).step_buffer.sample_ids = names

    def dump_next(
        self,
        names: str | Iterable[str] | None = None,
        *,
        signals: str | Iterable[str] | None = None,
    ) -> None:
        """Save the whole tensors of the next step.

        Args:
            names: Patterns of layer and parameter names, as in `Dump`. The default is all.
            signals: Which of their tensors, as in `Dump`.
        """
        if not self._may_log("dump"):
            return
        if (watcher := self._lifecycle.watcher()) is None:
            raise UsageError("dump_next needs a model. Call run.watch(model, optimizer) first.")
        from tensorvitals.debugging.dumps.dumper import Dumper

        watcher.listeners.find(Dumper).ask({"names": names, "signals": signals})

    def profile(self, steps: int | range | str = 3) -> None:
        """Take a deep profile, which `tensorvitals profile` shows. Profiled steps run slower.

        Args:
            steps: How many of the next steps, or which steps, as a range or as "10-12".
        """
        if not self._may_log("profile"):
            return
        if (watcher := self._lifecycle.watcher()) is None:
            raise UsageError("profile needs a model. Call run.watch(model, optimizer) first.")
        from tensorvitals.profiling.profiler import Profiler

        watcher.listeners.find(Profiler).ask(steps)

    def log(
        self, values: Mapping[str, Any] | None = None, /, step: int | None = None, **more: Any
    ) -> None:
        """Record metrics and media. Any thread may call this.

        Args:
            values: Values by name: numbers, dicts of values, text, arrays, tensors, figures, and
                `Image`, `Histogram`, `PRCurve`, `Embedding`, `Graph` and `Average`.
            step: The step that they belong to. The default is the open step. In a run without a
                model, each call that gives none is the next step.
            **more: More values by name.

        Raises:
            UsageError: The run is closed, or a value cannot be logged. Then none is.

        Example:
            ```python
            run.log({"val/loss": 0.3}, accuracy=0.9)
            ```
        """
        run_lifecycle = self._lifecycle
        if (not run_lifecycle.is_open or is_replaying()) and not self._may_log("log"):
            return
        if values is not None and type(values) is not dict and not isinstance(values, Mapping):
            raise UsageError(
                f'log takes names with values, as in log(loss=0.3) or log({{"loss": 0.3}}), '
                f"but got a {type(values).__name__}."
            )
        given = more if values is None else {**values, **more} if more else values
        if step is not None and not (type(step) is int and 0 <= step < 2**62):
            step = whole_number("step", step, 0)
        watcher = run_lifecycle.watcher()
        run_lifecycle.user_logger.log(given, step, watcher and watcher.recorder)
        if (writer_pool := run_lifecycle.dispatcher.writer_pool).are_open:
            writer_pool.raise_failures()

    def log_samples(
        self,
        name: str,
        mapping: Mapping[str, Any] | Batch | None = None,
        /,
        *,
        keep: Worst | float | None = None,
        step: int | None = None,
        **fields: Any,
    ) -> None:
        """Store individual examples. The rows are copied, and a call that raises stores none.

        Args:
            name: The name of the set that the rows are added to.
            mapping: Fields by name. Each has a number, text, bytes, array or image for every row.
            keep: None for all rows, a random fraction such as 0.01, or `vitals.samples.Worst`.
            step: The step that the rows belong to. The default is the open step.
            **fields: More fields by name.

        Example:
            ```python
            run.log_samples("val", image=x, label=y, loss=losses, keep=vitals.samples.Worst(100))
            ```
        """
        if self._may_log("log samples"):
            logger = self._lifecycle.user_logger
            has_model = self._recorder() is not None
            step = None if step is None else whole_number("step", step, 0)
            logger.samples.log(
                name, mapping, fields, keep=keep, step=step, epoch=logger.epoch, has_model=has_model
            )

    def end_epoch(self) -> None:
        """End an epoch with the open step: log the epoch's averages, and notify the writers."""
        if self._may_log("end an epoch"):
            self._lifecycle.user_logger.end_epoch(self._recorder())
            self._dispatcher.writer_pool.raise_failures()

    def latest(self, name: str) -> float | None:
        """Return the last value that this rank has logged for a metric, or None.

        Args:
            name: The metric's name.
        """
        self._collect()
        # A forked child may have inherited the lock in use, and has no other thread.
        with nullcontext() if self._lifecycle.is_forked else self._dispatcher.lock:
            known = self._dispatcher.latest.get(redact_name(name))
        if known is None and self._dispatcher.writer.attempt_number:
            return next((value for _, value in self.history(name)[-1:]), None)
        return known

    def history(self, name: str) -> list[tuple[int, float]]:
        """Return this rank's (step, value) pairs of a metric, including those before a resume.

        Args:
            name: The metric's name.
        """
        self._collect()
        return self._lifecycle.user_logger.history(name)

    def flush(self) -> None:
        """Return once everything recorded so far can be read from the run folder."""
        if self._lifecycle.is_open:
            self._collect()
            self._dispatcher.writer.flush()
            self._dispatcher.writer_pool.flush()
            self._dispatcher.writer_pool.raise_failures()

    def close(self) -> None:
        """Write the remaining records and remove every hook. This also happens at exit."""
        self._end(None)

    def __enter__(self) -> Run:
        self._lifecycle.is_scoped = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(error)

    def __repr__(self) -> str:
        return f"<tensorvitals.Run {str(self.path)!r} at step {self.step}>"

    def __deepcopy__(self, memo: object) -> Run:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A model that holds its run must still save, and load without tensorvitals.
        return type(None), ()

    def _confirm_resume(self, model: dict[str, Any]) -> None:
        """Leave a run that `start` resumed without a name, if it is another model's."""
        old = self._lifecycle
        writer = self._dispatcher.writer
        reopen = old.reopen
        old.reopen = None
        if reopen is None or not writer.sync() or writer.is_run_of(model):
            writer.set_model(model)
            self._dispatcher.writer_pool.confirm()
            return
        from tensorvitals.pipeline.user_log import transfer

        self._dispatcher.writer_pool.discard()
        old.end(None)
        old.is_replaced = True
        try:
            logged = transfer.withdraw(writer)
        except (OSError, ReadError) as error:
            interrupts.reraise_interrupt(error)
            logged = None
            warn(f"what was logged before watch() stays in {writer.path} ({error}).")
        self._lifecycle = reopen(model)
        self._lifecycle.is_scoped = old.is_scoped
        self._dispatcher = self._lifecycle.dispatcher
        if logged is not None:
            transfer.log_again(logged, self._dispatcher, self._lifecycle.user_logger)

    def _attach(self, plan: WatchPlan) -> Run:
        self._watcher = plan.attach(self._dispatcher)
        self._lifecycle.watcher = weakref.ref(self._watcher)
        self._lifecycle.model = weakref.ref(plan.model)
        return self

    def _recorder(self) -> Recorder | None:
        watcher: Watcher | None = self._lifecycle.watcher()
        return None if watcher is None else watcher.recorder

    def _collect(self) -> None:
        if self._lifecycle.is_open and (recorder := self._recorder()) is not None:
            recorder.sync(everything=True)

    def _may_log(self, action: str) -> bool:
        if self._lifecycle.is_forked:
            self._lifecycle.warn_forked_once()
            return False
        if is_replaying():  # the model logs, and is being replayed
            return False
        if self._lifecycle.is_replaced:
            self._lifecycle.warn_replaced_once()
            return False
        self._require_open(action)
        return True

    def _end(self, error: BaseException | None) -> None:
        watcher = self._lifecycle.watcher() if self._lifecycle.is_open else None
        self._lifecycle.end(error)
        self._watcher = None
        if watcher is not None:
            watcher.listeners.after_close()
        if error is None and not self._lifecycle.is_forked:
            self._dispatcher.writer_pool.raise_failures()

    def _require_open(self, action: str) -> None:
        if not self._lifecycle.is_open:
            raise UsageError(
                f"Cannot {action}: the run {self.path.name!r} is closed. To resume it, call "
                f"start(name={self.path.name!r}, resume=True)."
            )


def close_earlier_runs(model: nn.Module) -> None:
    """Close the runs that still watch this model, as when a notebook's cell is run again."""
    from tensorvitals.capture.model_identity import includes_model

    for run_lifecycle in lifecycle.all_open():
        watched = run_lifecycle.model()
        if watched is not None and not run_lifecycle.is_scoped and includes_model(model, watched):
            run_lifecycle.is_replaced = True
            run = Run(run_lifecycle)
            run.close()
            info(f"closed the run {run.path.name}, since its model is watched again.")
