"""The callback for the `Trainer` of transformers."""

from collections.abc import Callable, Mapping
from typing import Any

from tensorvitals.core.utils import caller_locals
from tensorvitals.integrations.loggers import as_validation, trainer_metrics
from tensorvitals.integrations.trainers import TrainerRun, missing_library
from tensorvitals.session.run import Run

try:
    from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise missing_library("transformers") from None

# Our entry among the callbacks' states in a checkpoint. As an ExportableState we would be replaced
# by a new callback without our options, and could not resume from a checkpoint made without us.
_STATE_KEY = "tensorvitals"


class VitalsCallback(TrainerCallback):
    """A callback for transformers' `Trainer` that watches the model and records its metrics.

    The k-th update is step k, as in the trainer's logs and checkpoints. Training that resumes from
    a checkpoint continues in the same run.

    Args:
        **watch_options: The options of `tensorvitals.watch`, except `step` and `epoch`.

    Example:
        ```python
        Trainer(model, args, train_dataset=dataset, callbacks=[VitalsCallback()]).train()
        ```
    """

    def __init__(self, **watch_options: Any) -> None:
        self._trainer_run = TrainerRun(watch_options)
        self._unwrap: Callable[[], object] | None = None
        self._epoch_has_ended = False

    @property
    def run(self) -> Run | None:
        """The run of the latest training, or None before the first."""
        return self._trainer_run.run

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unwrap": None}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        self._end(None)
        # Callbacks are not given the trainer, nor the model in its DDP or compile wrapper.
        trainer = next((owner for owner, _ in caller_locals.owners(Trainer)), None)
        model = parts["model"] if trainer is None else trainer.model_wrapped
        config = args.to_dict()
        if hasattr(model_config := getattr(parts["model"], "config", None), "to_dict"):
            config["model"] = model_config.to_dict()  # type: ignore[union-attr]
        states: Any = state.stateful_callbacks
        bookmark = states.get(_STATE_KEY) if state.global_step else None
        place = state.global_step + 1, int(state.epoch or 0)
        self._trainer_run.begin(model, parts["optimizer"], *place, config, bookmark)
        states[_STATE_KEY] = self._trainer_run.bookmark()
        if trainer is not None:
            self._catch_errors(trainer)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        self._end_epoch_if_due()
        self._end(None)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        self._epoch_has_ended = True  # but its logs and evaluation are still to come

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        self._end_epoch_if_due()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        self._log(trainer_metrics(parts.get("logs") or {}), state)

    def on_predict(
        self, args: TrainingArguments, state: TrainerState, control: Any, metrics: Any, **parts: Any
    ) -> None:
        self._log(as_validation(metrics or {}, "test"), state)

    def _end_epoch_if_due(self) -> None:
        if self._epoch_has_ended:
            self._epoch_has_ended = False
            self._trainer_run.end_epoch()

    def _log(self, metrics: Mapping[str, Any], state: TrainerState) -> None:
        if self._trainer_run.is_open:
            self._trainer_run.log(metrics, state.global_step)
        else:
            self._trainer_run.log_afterwards(
                metrics, state.global_step, self._trainer_run.bookmark()
            )

    def _catch_errors(self, trainer: Trainer) -> None:
        """Wrap the trainer's loop until training ends, since callbacks never see exceptions."""
        name = "_run_epoch" if hasattr(trainer, "_run_epoch") else "training_step"
        if name not in vars(trainer):
            vars(trainer)[name] = _EndRunOnError(self, trainer, name)
            self._unwrap = lambda: vars(trainer).pop(name, None)

    def _end(self, error: BaseException | None) -> None:
        unwrap = self._unwrap
        self._unwrap = None
        self._epoch_has_ended = False
        if unwrap is not None:
            unwrap()
        self._trainer_run.end(error)


class _EndRunOnError:
    """Calls a trainer's method, and ends the run if it raises. Unlike a closure, it pickles."""

    def __init__(self, callback: VitalsCallback, trainer: Trainer, method: str) -> None:
        self._callback = callback
        self._trainer = trainer
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(type(self._trainer), self._method)(self._trainer, *args, **kwargs)
        except BaseException as error:
            self._callback._end(error)
            raise
