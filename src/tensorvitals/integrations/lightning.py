"""The callback for Lightning, under either of its package names."""

import importlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from tensorvitals.integrations.loggers import as_validation
from tensorvitals.integrations.optimizer_order import OptimizerOrder
from tensorvitals.integrations.trainers import TrainerRun, missing_library
from tensorvitals.session.run import Run

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TRAIN = "train"


def _base() -> type:
    """Return the base class of the imported package. Each accepts only its own callbacks."""
    in_use = [name for name in _PACKAGES if sys.modules.get(name)]
    installed = (name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0]))
    if not (names := in_use or list(installed)[:1]):
        raise missing_library("lightning")
    return type("Callback", tuple(importlib.import_module(name).Callback for name in names), {})


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = _base()


class VitalsCallback(Callback):
    """A Lightning callback that watches the model and records its logged metrics.

    Steps are numbered like `global_step`, with one round of several optimizers as one step.
    Training that resumes from a checkpoint continues in the same run.

    Args:
        **watch_options: The options of `tensorvitals.watch`, except `step` and `epoch`.

    Example:
        ```python
        Trainer(callbacks=[VitalsCallback(name="baseline")]).fit(module, loader)
        ```
    """

    def __init__(self, **watch_options: Any) -> None:
        self._trainer_run = TrainerRun(watch_options)
        self._optimizer_order: OptimizerOrder | None = None
        self._loaded: dict[str, Any] = {}
        self._next_step = 0
        self._epoch_has_ended = False
        self._seen: dict[str, dict[str, Tensor]] = defaultdict(dict)

    @property
    def run(self) -> Run | None:
        """The run of the latest training, or None before the first."""
        return self._trainer_run.run

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_optimizer_order": None, "_seen": defaultdict(dict)}

    def state_dict(self) -> dict[str, Any]:
        bookmark = self._trainer_run.bookmark()
        return {"run": bookmark, "next_step": self._next_step} if bookmark else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._loaded = {}
        self._seen.clear()

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        # After the sanity check, and after a checkpoint has been restored.
        state = (self._loaded or self.state_dict()) if trainer.global_step else {}
        optimizers = list(trainer.optimizers)
        self._next_step = trainer.global_step
        if len(optimizers) > 1:  # `global_step` counts the step of each
            self._next_step = state.get("next_step", trainer.global_step // len(optimizers))
        model = trainer.model or pl_module
        config = _config(trainer, pl_module)
        place = self._next_step, trainer.current_epoch
        run = self._trainer_run.begin(model, optimizers, *place, config, state.get("run"))
        self._optimizer_order = OptimizerOrder(run, optimizers)

    def on_before_optimizer_step(
        self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Optimizer
    ) -> None:
        if self._optimizer_order is not None and self.run is not None:
            self._optimizer_order.update_begins(optimizer)
            self._next_step = self.run.step + 1

    def on_train_batch_end(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        self._log_new_metrics(trainer)
        if len(trainer.optimizers) > 1:
            self._trainer_run.log({"trainer/global_step": trainer.global_step})

    # The module's hooks run after ours. What they log is fetched at the next of these.

    def on_train_batch_start(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        self._log_new_metrics(trainer)

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._log_new_metrics(trainer)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._epoch_has_ended = True

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._log_new_metrics(trainer)

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._evaluation_ends(trainer, "val")

    def on_test_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._evaluation_ends(trainer, "test")

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._log_new_metrics(trainer)
        self._end(None)

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        self._end(exception)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._end(None)  # a tuner leaves the loop without ending it

    def _end(self, error: BaseException | None) -> None:
        self._optimizer_order = None
        self._trainer_run.end(error)

    def _log_new_metrics(self, trainer: "Trainer") -> None:
        if self._trainer_run.is_open:
            self._trainer_run.log(self._fresh(trainer, _TRAIN))
            if self._epoch_has_ended:
                self._trainer_run.end_epoch()
        self._epoch_has_ended = False

    def _evaluation_ends(self, trainer: "Trainer", stage: str) -> None:
        if trainer.sanity_checking:
            return
        metrics = as_validation(self._fresh(trainer, stage), stage)
        if self._trainer_run.is_open:
            self._trainer_run.log(metrics)
        elif state := self._loaded or self.state_dict():
            self._trainer_run.log_afterwards(metrics, max(state["next_step"] - 1, 0), state["run"])

    def _fresh(self, trainer: "Trainer", stage: str) -> dict[str, Tensor]:
        """Return the newly logged metrics. Lightning keeps old values, at their old addresses."""
        fresh = {}
        for name, value in _logged_metrics(trainer).items():
            seen = self._seen[name]
            if isinstance(value, Tensor) and all(
                value.data_ptr() != other.data_ptr() for other in seen.values()
            ):
                fresh[name] = seen[stage] = value
        return fresh


def _logged_metrics(trainer: "Trainer") -> Mapping[str, Any]:
    """Return `logged_metrics`, which would call `item()` on each metric of the progress bar."""
    results = getattr(trainer, "_results", None) or {}
    shown = [result.meta for result in results.values() if result.meta.prog_bar]
    try:
        for meta in shown:
            meta.prog_bar = False
        return trainer.logged_metrics
    finally:
        for meta in shown:
            meta.prog_bar = True


def _config(trainer: "Trainer", module: "LightningModule") -> dict[str, Any]:
    settings = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val")
    config = {**module.hparams, "trainer": {name: getattr(trainer, name) for name in settings}}
    config["trainer"] |= {"precision": trainer.precision}
    if data := getattr(getattr(trainer, "datamodule", None), "hparams", None):
        config["data"] = dict(data)
    return config
