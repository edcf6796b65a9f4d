"""The writer for Comet."""

from __future__ import annotations

import io
import json
import sys
import tokenize
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorvitals.core.errors import UsageError, WriterError
from tensorvitals.core.findings import Finding
from tensorvitals.core.media.images import to_pil
from tensorvitals.core.records import Media
from tensorvitals.core.secrets.redact import redact_text
from tensorvitals.core.version import __version__
from tensorvitals.writers.base import RunInfo
from tensorvitals.writers.common import EpochCounter, FailureReporter, flatten, rank_suffix
from tensorvitals.writers.media_files import as_files, numbered
from tensorvitals.writers.tracker_base import (
    SavedRunId,
    TrackerWriter,
    check_keywords,
    check_texts,
    command_has_secret,
    require,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tensorvitals.writers.base import WriterOptions

# Comet would otherwise capture the terminal, log the loss a second time, and upload arguments and
# uncommitted changes whose secrets are not masked.
_QUIET = dict.fromkeys(
    (
        *("auto_output_logging", "auto_metric_logging", "auto_param_logging", "log_graph"),
        *("parse_args", "log_git_patch"),
    ),
    False,
)
# Comet throttles all of an experiment's metrics above 12,000 values a minute.
_LAYER_VALUES_PER_SECOND = 100


class Comet(TrackerWriter):
    """Logs metrics, media, findings and the config to a Comet experiment.

    Install `tensorvitals[comet]` and log in before training. An experiment that the writer creates
    has the run's name, is ended with the run, and is continued by `resume=True`.

    Args:
        experiment: An existing experiment, which is left open. None creates one. If an experiment
            is already running, pass it: the writer does not end it to create its own.
        project: The project of a new experiment.
        start: More arguments for `comet_ml.start`.
        settings: Arguments for `comet_ml.ExperimentConfig`. Comet's capture of output, arguments,
            metrics and the git patch is off unless enabled here. The main script is uploaded with
            its secrets masked, unless `log_code` is false.
        **options: The options of `Writer`.

    Raises:
        vitals.Error: `comet_ml` is not installed, or an argument is invalid.

    Example:
        ```python
        vitals.writers.Comet(project="gpt", start={"workspace": "lab"})
        ```
    """

    closes_with_main_thread = True

    def __init__(
        self,
        experiment: Any = None,
        *,
        project: str | None = None,
        start: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        **options: Unpack[WriterOptions],
    ) -> None:
        super().__init__(**options)
        comet_ml = require("comet_ml", "comet")
        check_texts(project=project)
        if experiment is not None and not hasattr(experiment, "log_epoch_end"):
            raise UsageError(
                f"Comet takes an experiment, but got a {type(experiment).__name__}. "
                'To make one, pass project="name".'
            )
        if experiment is not None and (project or start or settings):
            raise UsageError("project, start and settings are for a new experiment only.")
        self._start = check_keywords("start", start, comet_ml.start)
        self._settings = check_keywords("settings", settings, comet_ml.ExperimentConfig)
        if project is not None:
            self._start["project"] = project
        self._offline_type = comet_ml.OfflineExperiment
        self._given = experiment
        self._experiment = experiment

    def open(self, run: RunInfo) -> None:
        self._epochs = EpochCounter(run.epoch + 1)
        self._failures = FailureReporter(self)
        self._layers_due_at = 0.0
        if self._given is None:
            self._create_experiment(run)
        if not (self._experiment.alive or self._experiment.disabled):
            raise WriterError("the experiment has ended, or could not be started")
        self._experiment.log_parameters(dict(flatten(run.config)))
        self._experiment.log_dependency("tensorvitals", __version__)

    def write_metrics(self, step: int, values: dict[str, float], time: float) -> None:
        if self.layer_stats and not isinstance(self._experiment, self._offline_type):
            values = self._within_rate_limit(values, time)
        self._experiment.log_metrics(values, step=step, epoch=self._epochs.of(step))

    def write_finding(self, finding: Finding) -> None:
        about = {"kind": finding.kind, "severity": finding.severity, "where": finding.where}
        self._experiment.log_text(str(finding), step=finding.step, metadata=about)
        if finding.is_alarm:
            self._experiment.add_tag(finding.kind)

    def end_epoch(self, epoch: int, step: int) -> None:
        self._epochs.end(step)
        self._experiment.log_epoch_end(epoch, step=step)

    def close(self, state: str) -> None:
        experiment = self._experiment
        self._experiment = self._given
        if self._given is None and experiment is not None:
            experiment.log_other("state", state)  # Comet has no public way to mark a failure
            experiment.end()
        self._failures.warn_of_total()

    def _within_rate_limit(self, values: dict[str, float], time: float) -> dict[str, float]:
        """Leave out a step's layer statistics if they come too soon after the last ones."""
        others = {name: value for name, value in values.items() if not name.startswith("layers/")}
        count = len(values) - len(others)
        if not count or time < self._layers_due_at:
            return others
        self._layers_due_at = time + count / _LAYER_VALUES_PER_SECOND
        return values

    def _create_experiment(self, run: RunInfo) -> None:
        import comet_ml

        saved_id = SavedRunId(self, run, "comet")
        settings = {"name": run.name + rank_suffix(self, run), **_QUIET, **self._settings}
        if command_has_secret():
            settings.setdefault("log_env_details", False)
        # Comet would upload its caller's file as the user's code, and the caller is this module.
        logs_code = (
            settings.get("log_code", comet_ml.get_config("comet.auto_log.code")) is not False
        )
        start = {
            "experiment_key": saved_id.read(),
            "experiment_config": comet_ml.ExperimentConfig(**settings | {"log_code": False}),
            **self._start,
        }
        is_known = start["experiment_key"] or comet_ml.get_config("comet.experiment_key")
        start.setdefault("mode", "get_or_create" if is_known else "create")
        running = comet_ml.get_running_experiment()
        if running is not None and not running.ended:
            raise WriterError("starting an experiment would end the one that is running; pass it")
        self._experiment = comet_ml.start(**start)
        saved_id.write(self._experiment.get_key())
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        if logs_code and script and Path(script).is_file():
            with tokenize.open(script) as file:
                self._experiment.log_code(code=redact_text(file.read()), code_name=script)

    def _write_media(self, media: Media) -> None:
        experiment = self._experiment
        name = media.name
        step = media.step
        data = media.data
        if media.kind == "image":
            about = {"caption": data["caption"]} if data["caption"] else None
            for mark, image in numbered(data["pixels"]):
                title = f"{name}_step{step}{mark}"
                experiment.log_image(to_pil(image), name=title, step=step, metadata=about)
        elif media.kind == "text":
            experiment.log_text(data["text"], step=step, metadata={"name": name})
        elif media.kind == "pr_curve":
            experiment.log_curve(
                name, data["recall"].tolist(), data["precision"].tolist(), step=step
            )
        elif media.kind == "histogram":
            self._write_histogram(media)
        elif media.kind == "graph":
            experiment.set_model_graph(json.dumps(data["nodes"], indent=1), overwrite=True)
        else:
            # `log_embedding` draws from `random`, which from this thread would change training.
            for file_name, content in as_files(media).items():
                experiment.log_asset(io.BytesIO(content), file_name=file_name, step=step)

    def _write_histogram(self, media: Media) -> None:
        from comet_ml.data_structure import Histogram

        edges = media.data["edges"]
        counts = media.data["counts"]
        if counts.any():  # Comet has its own bins, so each count is added at its bin's midpoint
            histogram = Histogram()
            histogram.add((edges[:-1] / 2 + edges[1:] / 2).tolist(), counts.tolist())
            self._experiment.log_histogram_3d(histogram, name=media.name, step=media.step)
