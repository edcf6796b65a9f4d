"""The handle of a run, which the training script holds."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from tensorvitals.core import interrupts
from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.core.findings import Finding, ranked
from tensorvitals.core.replay_flag import is_replaying
from tensorvitals.core.utils.console import info, warn
from tensorvitals.core.validation import whole_number
from tensorvitals.debugging.incidents.options import (
    Action,
    Incidents,
    check_actions,
    check_incidents,
)
from tensorvitals.pipeline.user_log.entries import as_ids
from tensorvitals.session import lifecycle
from tensorvitals.store.write import job_identity

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from tensorvitals.analysis.selection import StepChoice
    from tensorvitals.capture.config import WatchConfig
    from tensorvitals.capture.recorder import Recorder
    from tensorvitals.capture.watcher import Watcher
    from tensorvitals.debugging.dumps.options import Dump
    from tensorvitals.samples.batch import Batch
    from tensorvitals.samples.retention import Worst

    Optimizers = Optimizer | Iterable[Optimizer] | None
    Dumps = Dump | bool | StepChoice | Mapping[str, Any]
    Selectors = str | type[nn.Module] | Iterable[str | type[nn.Module]] | None


class Run:
    """A run that is being recorded. Get one from `watch` or `start`."""

    def __init__(self, life: lifecycle.RunLifecycle) -> None:
        self._lifetime = life
        self._dispatcher = life.dispatcher
        self._watcher: Watcher | None = life.watcher()  # which is otherwise held only by the model

    @property
    def path(self) -> Path:
        return self._dispatcher.writer.path

    @property
    def step(self) -> int:
        """The step now open. It lasts until the next training forward begins."""
        return self._dispatcher.step

    @property
    def epoch(self) -> int:
        """How many epochs have ended."""
        return self._lifetime.user_logger.epoch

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
        every: int = 1,
        batch_dim: int = 0,
        on_fault: Action | Mapping[str, Action] = "warn",
        dump: Dumps = None,
        incidents: Incidents | bool = True,
        inside_compiled: bool = False,
        defer: bool = False,
    ) -> Run:
        """Record `model` in this run, which is returned. See `tensorvitals.watch`."""
        from tensorvitals.capture.config import WatchConfig
        from tensorvitals.debugging.dumps.validation import check_dump_of

        self._require_open("watch")
        if self._lifetime.watcher() is not None:
            raise UsageError(
                "This run already watches a model. To watch several, put them in an nn.ModuleDict."
            )
        options = {"layers": layers, "exclude": exclude, "signals": signals, "every": every}
        options |= {"inside_compiled": inside_compiled, "defer": defer}
        plan = WatchConfig(model, optimizer, attributes=attributes, batch_dim=batch_dim, **options)
        actions = checked_actions(on_fault, plan, self._dispatcher.rule_kinds)
        limits = check_incidents(incidents)
        chosen = check_dump_of(plan, dump)
        close_earlier_runs(model)
        self._confirm_resume(describe_model(plan))
        return self._follow(plan, limits, actions, chosen)

    def set_sample_ids(self, ids: Iterable[int | str]) -> None:
        """Name the samples of the batch about to go in, so that a finding can give those names.

        They hold for every forward until the next backward.
        """
        names = as_ids(ids)
        if (watcher := self._lifetime.watcher()) is not None:
            watcher.incident_handler.step_buffer.sample_ids = names

    def dump_next(
        self,
        names: str | Iterable[str] | None = None,
        *,
        signals: str | Iterable[str] | None = None,
    ) -> None:
        """Save the whole tensors of the next step to begin: all, or those chosen as in `Dump`."""
        if not self._may_log("dump"):
            return
        if (watcher := self._lifetime.watcher()) is None:
            raise UsageError("dump_next needs a model. Call run.watch(model, optimizer) first.")
        watcher.dumper.ask({"names": names, "signals": signals})

    def profile(self, steps: int | range | str = 3) -> None:
        """Profile the next `steps` whole steps in depth, or those of a range or of "10-12".

        They run slower. `tensorvitals profile` shows the result.
        """
        if not self._may_log("profile"):
            return
        if (watcher := self._lifetime.watcher()) is None:
            raise UsageError("profile needs a model. Call run.watch(model, optimizer) first.")
        watcher.profiler.ask(steps)

    def log(
        self, values: Mapping[str, Any] | None = None, /, step: int | None = None, **more: Any
    ) -> None:
        """Record values, as `log({"val/loss": 0.3})` or `log(loss=loss)`, from any thread.

        It takes numbers, dicts of values, text, arrays and tensors, figures, and `Image`,
        `Histogram`, `PRCurve`, `Embedding`, `Graph` and `Average`. They belong to the open step
        unless `step` is given. If one cannot be logged, none is.
        """
        life = self._lifetime
        if (not life.is_open or is_replaying()) and not self._may_log("log"):
            return
        if values is not None and type(values) is not dict and not isinstance(values, Mapping):
            raise UsageError(
                f'log takes names with values, as in log(loss=0.3) or log({{"loss": 0.3}}), '
                f"but got a {type(values).__name__}."
            )
        given = more if values is None else {**values, **more} if more else values
        if step is not None and not (type(step) is int and 0 <= step < 2**62):
            step = whole_number("step", step, 0)
        watcher = life.watcher()
        life.user_logger.log(given, step, watcher and watcher.recorder)
        if (writer_pool := life.dispatcher.writer_pool).are_open:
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
        """Keep examples, as in `log_samples("val", image=x, label=y, loss=losses)`.

        Each field has a value for each row: a number, text, bytes, an array or an image. `keep` is
        None for all rows, a random share such as 0.01, or `vitals.samples.Worst(100)`. The rows are
        copied, and belong to the open step unless `step` is given. A call that raises keeps none.
        """
        if self._may_log("log samples"):
            book = self._lifetime.user_logger
            has_model = self._recorder() is not None
            step = None if step is None else whole_number("step", step, 0)
            book.samples.log(
                name, mapping, fields, keep=keep, step=step, epoch=book.epoch, has_model=has_model
            )

    def end_epoch(self) -> None:
        """End an epoch with the open step: log what was gathered over it, and tell the writers."""
        if self._may_log("end an epoch"):
            self._lifetime.user_logger.end_epoch(self._recorder())
            self._dispatcher.writer_pool.raise_failures()

    def latest(self, name: str) -> float | None:
        """Return the last value that this rank has logged under `name`, or else None."""
        self._collect()
        # A forked child may have inherited the lock in use, and has no other thread.
        with nullcontext() if self._lifetime.is_forked else self._dispatcher.lock:
            known = self._dispatcher.latest.get(name)
        if known is None and self._dispatcher.writer.attempt_number:
            return next((value for _, value in self.history(name)[-1:]), None)
        return known

    def history(self, name: str) -> list[tuple[int, float]]:
        """Return this rank's steps and values of a metric, from before a resume too."""
        self._collect()
        return self._lifetime.user_logger.history(name)

    def flush(self) -> None:
        """Return once everything recorded so far can be read from the run folder."""
        if self._lifetime.is_open:
            self._collect()
            self._dispatcher.writer.flush()
            self._dispatcher.writer_pool.flush()
            self._dispatcher.writer_pool.raise_failures()

    def close(self) -> None:
        """Write what is left, and remove every hook. It is also done when the process exits."""
        self._end(None)

    def __enter__(self) -> Run:
        self._lifetime.is_scoped = True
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
        # A model that holds its run must still save, and load where we are not installed.
        return type(None), ()

    def _confirm_resume(self, model: dict[str, Any]) -> None:
        """Leave a run that `start` resumed without a name, if it is another model's."""
        old = self._lifetime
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
        self._lifetime = reopen(model)
        self._lifetime.is_scoped = old.is_scoped
        self._dispatcher = self._lifetime.dispatcher
        if logged is not None:
            transfer.log_again(logged, self._dispatcher, self._lifetime.user_logger)

    def _follow(
        self, plan: WatchConfig, limits: Incidents, actions: dict[str, Action], dump: Dump | None
    ) -> Run:
        from tensorvitals.capture.watcher import Watcher
        from tensorvitals.debugging.dumps.dumper import Dumper
        from tensorvitals.debugging.incidents.handler import IncidentHandler
        from tensorvitals.profiling.profiler import Profiler

        incident_handler = IncidentHandler(plan, self._dispatcher, limits, actions)
        dumper = Dumper(plan, self._dispatcher, dump, incident_handler.step_buffer)
        profiler = Profiler(plan, self._dispatcher, allow_in_process=limits.replay is True)
        self._watcher = Watcher(plan, self._dispatcher, incident_handler, dumper, profiler)
        self._lifetime.watcher = weakref.ref(self._watcher)
        self._lifetime.model = weakref.ref(plan.model_index.model)
        return self

    def _recorder(self) -> Recorder | None:
        watcher: Watcher | None = self._lifetime.watcher()
        return None if watcher is None else watcher.recorder

    def _collect(self) -> None:
        if self._lifetime.is_open and (recorder := self._recorder()) is not None:
            recorder.sync(everything=True)

    def _may_log(self, action: str) -> bool:
        if self._lifetime.is_forked:
            self._lifetime.warn_forked_once()
            return False
        if is_replaying():  # the model logs, and is being replayed
            return False
        if self._lifetime.is_replaced:
            self._lifetime.warn_replaced_once()
            return False
        self._require_open(action)
        return True

    def _end(self, error: BaseException | None) -> None:
        watcher = self._lifetime.watcher() if self._lifetime.is_open else None
        self._lifetime.end(error)
        self._watcher = None
        if watcher is not None:
            watcher.incident_handler.close()
        if error is None and not self._lifetime.is_forked:
            self._dispatcher.writer_pool.raise_failures()

    def _require_open(self, action: str) -> None:
        if not self._lifetime.is_open:
            raise UsageError(
                f"Cannot {action}: the run {self.path.name!r} is closed. To go on with it, call "
                f"start(name={self.path.name!r}, resume=True)."
            )


def newest() -> Run | None:
    life = lifecycle.newest()
    return None if life is None else Run(life)


def close_earlier_runs(model: nn.Module) -> None:
    """Close the runs that still watch this model, as when a notebook's cell is run again."""
    from tensorvitals.capture.model_identity import is_same_model

    for life in lifecycle.all_open():
        watched = life.model()
        if watched is not None and not life.is_scoped and is_same_model(watched, model):
            life.is_replaced = True
            run = Run(life)
            run.close()
            info(f"closed the run {run.path.name}, since its model is watched again.")


def describe_model(plan: WatchConfig) -> dict[str, Any]:
    """Return what a restart of the job knows the model by."""
    from tensorvitals.capture.model_identity import initial_learning_rates

    return job_identity.describe_model(plan.model_index.describe(), initial_learning_rates(plan))


def checked_actions(on_fault: Any, plan: WatchConfig, kinds: set[str]) -> dict[str, Action]:
    actions = check_actions(on_fault, bool(plan.optimizers), kinds)
    if plan.settings.defer and "skip" in actions.values():
        raise UsageError(
            'on_fault="skip" must know of a fault before the update, and defer=True reads it a '
            "step later. Leave out one of the two."
        )
    return actions
