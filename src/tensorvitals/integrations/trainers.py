"""The logic that all trainers' callbacks share: options, resuming and late metrics."""

import contextlib
import inspect
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from tensorvitals.capture.probes.listener import check_probes, signals_of
from tensorvitals.capture.settings import check_settings
from tensorvitals.core.errors import Error, UsageError
from tensorvitals.core.progress import parse_request
from tensorvitals.core.records import SIGNALS
from tensorvitals.core.utils.console import warn
from tensorvitals.debugging.dumps.options import check_dump
from tensorvitals.debugging.incidents.options import check_actions, check_audit, check_incidents
from tensorvitals.pipeline.system_metrics.sampler import check_system
from tensorvitals.pipeline.user_log.config import as_config
from tensorvitals.rules import defaults
from tensorvitals.rules.engine.runner import check_rules
from tensorvitals.rules.watchpoints.base import check_watchpoint_signals
from tensorvitals.session.api import start, watch
from tensorvitals.session.run import Run
from tensorvitals.store.write import open_run
from tensorvitals.writers.base import check_writers

_KEPT_OPTIONS = ("rules", "progress", "disk_budget", "writers")  # for an evaluation after training


class TrainerRun:
    """The run of a callback, over the trainings and evaluations that the callback sees.

    A bookmark is a dict of plain values that locates the run. Checkpoints store it.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = _checked(options)
        self.run: Run | None = None
        self.is_open = False
        self.has_failed = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options, and leaves the run to the original."""
        return vars(self) | {"run": None, "is_open": False}

    def bookmark(self) -> dict[str, Any]:
        if self.run is None:
            return {}
        path = self.run.path
        return {"dir": str(path.parent), "name": path.name, "asked": self._options.get("name")}

    def begin(
        self,
        model: nn.Module,
        optimizers: Any,
        step: int,
        epoch: int,
        config: dict[str, Any],
        bookmark: Mapping[str, Any] | None,
    ) -> Run:
        self.end(None)
        config = config | (as_config(self._options.get("config")) or {})
        options: dict[str, Any] = self._options | {"step": step, "epoch": epoch, "config": config}
        if place := self._place(bookmark):
            place["resume"] = True
            try:
                self.run = watch(model, optimizers, **options | place)
            except Error as error:
                # The user did not ask to resume this run, so a failure must not stop training.
                self.run = watch(model, optimizers, **options)
                warn(f"{error} This training is recorded in {self.run.path}.")
        else:
            self.run = watch(model, optimizers, **options)
        self.run.__enter__()  # `end` leaves it
        self.is_open = True
        self.has_failed = False
        return self.run

    def end(self, error: BaseException | None) -> None:
        if self.run is not None and self.is_open:
            self.is_open = False
            self.has_failed = error is not None
            self.run.__exit__(None if error is None else type(error), error, None)

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self.run is not None and self.is_open and (values := _numbers(metrics)):
            with contextlib.suppress(UsageError):  # the user has closed the run
                self.run.log(values, step=step)

    def end_epoch(self) -> None:
        if self.run is not None and self.is_open:
            with contextlib.suppress(UsageError):
                self.run.end_epoch()

    def log_afterwards(
        self, metrics: Mapping[str, Any], step: int, bookmark: Mapping[str, Any]
    ) -> None:
        """Add the results of an evaluation to a run that has ended, unless by an error."""
        values = _numbers(metrics)
        place = self._place(bookmark, must_exist=True)
        if not values or not place or self.has_failed:
            return
        kept = {key: self._options[key] for key in _KEPT_OPTIONS if key in self._options}
        try:
            with start(**place, **kept, resume=True, system=False) as run:
                run.log(values, step=step)
        except Error as error:
            warn(f"{error} The results of this evaluation are not recorded.")

    def _place(
        self, bookmark: Mapping[str, Any] | None, must_exist: bool = False
    ) -> dict[str, Any]:
        """Return where the bookmarked run is, unless the user has asked for another since."""
        if not bookmark or self._options.get("name") not in (None, *bookmark.values()):
            return {}
        if self._options.get("resume") is False and not must_exist:
            return {}
        name = bookmark["name"]
        # The checkpoint may have come to another machine, with or without its run.
        folders = [self._options["dir"]] if "dir" in self._options else [bookmark["dir"], "vitals"]
        found = [folder for folder in folders if (Path(folder).expanduser() / name).is_dir()]
        if must_exist and not found:
            return {}
        return {"dir": (found or folders[-1:])[0], "name": name}


def missing_library(library: str) -> ImportError:
    return ImportError(
        f"This callback needs {library}, which is not installed. "
        f"Install it with: pip install 'tensorvitals[{library}]'"
    )


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scalar metrics. Trainers also log text, lists and tables."""
    return {
        name: value
        for name, value in metrics.items()
        if isinstance(name, str)
        and name
        and (isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,)))
    }


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Validate the options that need no model, since the model may take minutes to load."""
    known = {
        name: parameter.default
        for function in (watch, start)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in ("step", "epoch")
    }
    if unknown := sorted(options.keys() - known.keys()):
        raise UsageError(
            f"VitalsCallback has no option {unknown[0]!r}. The model, optimizer and step come from "
            f"the trainer, and the options are: {', '.join(known)}."
        )
    given = known | options
    check_settings(**{key: given[key] for key in inspect.signature(check_settings).parameters})
    rules = check_rules(defaults() if given["rules"] is None else given["rules"])
    check_actions(given["on_fault"], True, {rule.kind for rule in rules})
    probes = check_probes(given["probes"])
    check_watchpoint_signals(rules, (*SIGNALS, *signals_of(probes)))
    check_audit(given["audit"], check_incidents(given["incidents"]))
    open_run.checked_folder(given["dir"])
    open_run.check_name(given["name"])
    as_config(given["config"])
    check_system(given["system"])
    parse_request(given["progress"])
    options = options | {"dump": check_dump(given["dump"]), "probes": probes}
    options = options | {"writers": check_writers(given["writers"])}
    return options | ({} if given["rules"] is None else {"rules": rules})
