"""The runs of one script: one for each model, or set of models, that it trains."""

import weakref
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

import tensorvitals as vitals
from tensorvitals.capture.state.resumes import PendingLoad
from tensorvitals.core import interrupts
from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import OBJECTIVE
from tensorvitals.core.secrets.redact import remember_secrets
from tensorvitals.core.utils.console import info
from tensorvitals.core.utils.formatting import short_path
from tensorvitals.distributed.rendezvous import rank_and_world_size
from tensorvitals.integrations.models import joined, unwrapped, weights_of
from tensorvitals.integrations.optimizer_order import OptimizerOrder
from tensorvitals.integrations.script_config import describe_script
from tensorvitals.rules import defaults
from tensorvitals.session import lifecycle
from tensorvitals.session.run import Run

_START_OPTIONS = ("dir", "name", "resume", "step", "rules", "progress")


class WatchedModel:
    """Models that train together. Once their run is closed, nothing here keeps them in memory."""

    def __init__(self, models: dict[str, nn.Module]) -> None:
        self._models = {name: weakref.ref(model) for name, model in models.items()}
        self.run: Run | None = None
        self.optimizer_order: OptimizerOrder | None = None
        self.optimizers: list[Optimizer] = []
        self.path: Path | None = None
        self.first_step = 0
        self._rank = 0
        self._load = PendingLoad(None, False)
        self.has_stepped = False
        self.stays_open = False  # it kept training after another model had begun

    def models(self) -> dict[str, nn.Module]:
        alive = {name: ref() for name, ref in self._models.items()}
        return {name: model for name, model in alive.items() if model is not None}

    def includes(self, models: dict[str, nn.Module]) -> bool:
        parts = {id(part) for model in self.models().values() for part in model.modules()}
        return all(id(unwrapped(model)) in parts for model in models.values())

    def weights(self) -> set[int]:
        return weights_of(*self.models().values())

    def has_trained(self) -> bool:
        """Return whether a step has run. Without an optimizer, only the recording shows that."""
        if not self.has_stepped and self.path is not None:
            losses = vitals.load(self.path).metrics(OBJECTIVE).to_pylist()
            self.has_stepped = any(
                loss["rank"] == self._rank and loss["step"] >= self.first_step for loss in losses
            )
        return self.has_stepped

    def open(self, optimizers: list[Optimizer], options: dict[str, Any]) -> Run:
        is_new = self.path is None
        if "rules" in options:
            options = options | {"rules": defaults(**options["rules"])}
        if self.path is not None:
            options = options | {"name": self.path.name, "resume": True}
        model = joined(self.models())
        try:
            run = vitals.watch(model, optimizers, **options)
        except UsageError as error:
            # The script may have run for hours before this could be known.
            if not options.keys() - _START_OPTIONS:
                raise
            kept = {key: value for key, value in options.items() if key in _START_OPTIONS}
            run = vitals.watch(model, optimizers, **kept)
            info(f"{error} This model is watched with the default settings.")
        run.__enter__()  # `close` ends it, also if the script turns out to watch the model itself
        if not is_new and run._watcher is not None:  # the script has made another optimizer
            run._watcher.resumes.begin_new_stage(self._load)
        # Not given to `watch`, where a default such as a random seed would prevent a resume.
        with interrupts.suppress(Exception):  # the manifest has the command and optimizers anyway
            remember_secrets(config := describe_script(optimizers))
            run._dispatcher.writer.update_manifest(config=config)
        self.run = run
        self.path = run.path
        self._rank = rank_and_world_size()[0]
        self.first_step = run.step
        self.optimizers = optimizers
        self.optimizer_order = OptimizerOrder(run, optimizers)
        if is_new and self._rank == 0:
            info(f"watching {self._describe()}. The run is {short_path(run.path)}")
        return run

    def close(self, error: BaseException | None = None) -> None:
        run = self.run
        self.run = None
        self.optimizer_order = None
        self.optimizers = []
        if run is not None:
            if run._watcher is not None:
                self._load = run._watcher.resumes.pending_load()
            run.__exit__(None if error is None else type(error), error, None)

    def _describe(self) -> str:
        kinds = (type(unwrapped(model)).__name__ for model in self.models().values())
        optimizers = (type(optimizer).__name__ for optimizer in self.optimizers)
        return f"{' and '.join(kinds)} with {' and '.join(optimizers) or 'no optimizer'}"


def script_watches(watched_models: list[WatchedModel]) -> bool:
    """Whether a model is being watched in a run that is none of these."""
    ours = {watched.run._lifecycle for watched in watched_models if watched.run is not None}
    return any(other.watcher() is not None and other not in ours for other in lifecycle.all_open())
