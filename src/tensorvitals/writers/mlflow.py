"""The writer for MLflow, and through its tracking URI for Azure ML and Databricks."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from time import monotonic
from time import time as now
from typing import TYPE_CHECKING, Any

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import PRIVATE_MEDIA_KINDS, Media
from tensorvitals.core.utils.console import info
from tensorvitals.writers.base import RunInfo
from tensorvitals.writers.common import FailureReporter, flatten, rank_suffix
from tensorvitals.writers.media_files import as_files, checksum, safe_name
from tensorvitals.writers.tracker_base import SavedRunId, TrackerWriter, check_texts, require

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tensorvitals.writers.base import WriterOptions

EPOCH = "vitals/epoch"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_BATCH_SECONDS = 2.0
_BATCH_METRICS = 1000
_DATABASE = "mlflow.db"
_NAME_CHARACTERS = 250
_VALUE_CHARACTERS = 500  # Azure ML's limit


class MLflow(TrackerWriter):
    """Logs metrics, media, findings and the config to an MLflow run.

    Install `tensorvitals[mlflow]`. With neither `run` nor `experiment`, the writer uses the run
    that is active where the writer is created, or else the one in `MLFLOW_RUN_ID` (as in an Azure
    ML job), or else creates one in the current or `Default` experiment. A run that it creates is
    ended with the run's state, and is continued by `resume=True`.

    Metrics are sent every 2 s. A name that MLflow forbids has its characters replaced and a
    checksum added. Parameters are cut at 500 characters.

    Args:
        run: An existing MLflow run or its id. It is left open.
        experiment: The name of the experiment in which to create a run.
        tracking_uri: The server or store. None uses MLflow's current one. A folder gets `mlflow.db`
            and `artifacts/`, unless MLflow still accepts its old file store there.
        **options: The options of `Writer`.

    Raises:
        vitals.Error: `mlflow` is not installed, or an argument is invalid.

    Example:
        ```python
        vitals.writers.MLflow(experiment="gpt", tracking_uri="http://localhost:5000")
        ```
    """

    def __init__(
        self,
        run: Any = None,
        *,
        experiment: str | None = None,
        tracking_uri: str | os.PathLike[str] | None = None,
        **options: Unpack[WriterOptions],
    ) -> None:
        super().__init__(**options)
        mlflow = require("mlflow", "mlflow")
        if isinstance(tracking_uri, os.PathLike):
            tracking_uri = Path(tracking_uri).expanduser().absolute().as_uri()
        check_texts(experiment=experiment, tracking_uri=tracking_uri)
        if not isinstance(run, str | mlflow.entities.Run | None):
            raise UsageError(f"MLflow takes a run or its id, but got a {type(run).__name__}.")
        if run is not None and experiment is not None:
            raise UsageError("experiment is for a new run only.")
        self._given: str | None = run if isinstance(run, str | None) else run.info.run_id
        self._experiment = experiment
        self._uri = tracking_uri
        # MLflow's active run is thread-local, so the writer's thread could not look it up.
        self._active: str | None = None
        if experiment is None and tracking_uri in (None, mlflow.get_tracking_uri()):
            active = mlflow.active_run()
            self._active = active.info.run_id if active else None
        self._client: Any = None

    def open(self, run: RunInfo) -> None:
        self._failures = FailureReporter(self)
        self._is_own = False
        self._batch: list[Any] = []
        self._sent_at = monotonic()
        self._connect()
        user_run = self._find_user_run()
        stored = user_run or self._create_run(run)
        self._id = stored.info.run_id
        self._is_own = user_run is None
        self._artifact_uri: str = stored.info.artifact_uri
        self._keys = _MetricKeys(stored.data.metrics, _is_folder(self._client.tracking_uri))
        self._write_config(run.config, stored.data.params)

    def write_metrics(self, step: int, values: dict[str, float], time: float) -> None:
        from mlflow.entities import Metric

        at = int(time * 1000)
        self._batch += [Metric(self._keys[name], x, at, step) for name, x in values.items()]
        if len(self._batch) >= _BATCH_METRICS:
            self.flush()

    def write_finding(self, finding: Finding) -> None:
        name = safe_name(f"{finding.kind}/{finding.where}".rstrip("/"))
        text = f"{finding.severity}: {finding}"
        self._client.set_tag(self._id, f"finding.{name}.step{finding.step}", text[:5000])

    def end_epoch(self, epoch: int, step: int) -> None:
        self.write_metrics(step, {EPOCH: float(epoch)}, now())

    def idle(self) -> None:
        if monotonic() - self._sent_at > _BATCH_SECONDS:
            self.flush()

    def flush(self) -> None:
        batch = self._batch
        self._batch = []
        self._sent_at = monotonic()
        if batch:
            self._client.log_batch(self._id, metrics=batch, synchronous=True)

    def close(self, state: str) -> None:
        if self._client is None:
            return
        try:
            self.flush()
        finally:
            client = self._client
            self._client = None
            if self._is_own:
                client.set_terminated(self._id, _STATUSES[state])
        self._failures.warn_of_total()

    def _connect(self) -> None:
        """Make the client. A folder gets a database if MLflow refuses its old file store."""
        import mlflow
        from mlflow.exceptions import MlflowException
        from mlflow.utils.file_utils import local_file_uri_to_path

        uri = self._uri or mlflow.get_tracking_uri()
        self._artifacts: Path | None = None
        try:
            self._client = mlflow.MlflowClient(uri)
        except MlflowException:
            if not _is_folder(uri):
                raise
            folder = Path(local_file_uri_to_path(uri)).absolute()
            self._artifacts = folder / "artifacts"
            uri = _create_database(folder / _DATABASE, self._artifacts)
            self._client = mlflow.MlflowClient(uri)
            info(f"MLflow logs to {uri}")

    def _find_user_run(self) -> Any:
        # Azure ML names its job's run in this variable.
        of_job = os.environ.get("MLFLOW_RUN_ID") if self._experiment is None else None
        if self._given is None and self._active is not None:
            active = self._client.get_run(self._active)
            if active.info.status == "RUNNING":
                return active
        return self._client.get_run(known) if (known := self._given or of_job) else None

    def _create_run(self, run: RunInfo) -> Any:
        client = self._client
        saved_id = SavedRunId(self, run, f"mlflow-{checksum(self._experiment or '')}")
        if (earlier := self._find_earlier(saved_id.read())) is not None:
            client.update_run(earlier.info.run_id, status="RUNNING")
            return earlier
        made = client.create_run(self._experiment_id(), run_name=run.name + rank_suffix(self, run))
        saved_id.write(made.info.run_id)
        return made

    def _find_earlier(self, run_id: str | None) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            earlier = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return earlier if earlier and earlier.info.lifecycle_stage == "active" else None

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if name is None and (known := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return known
        name = name or "Default"
        if (found := self._client.get_experiment_by_name(name)) is None:
            location = self._artifacts.as_uri() if self._artifacts else None
            try:
                return str(self._client.create_experiment(name, location))
            except MlflowException:  # another process may just have made it
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(found.experiment_id)

    def _write_config(self, config: dict[str, Any], stored: dict[str, str]) -> None:
        """Log the config as parameters. Those are immutable, so a changed value becomes a tag."""
        from mlflow.entities import Param, RunTag

        texts = {
            _allowed(name.replace("/", ".")): str(value)[:_VALUE_CHARACTERS]
            for name, value in flatten(config)
        }
        params = [Param(key, text) for key, text in texts.items() if key not in stored]
        changed = {key: text for key, text in texts.items() if stored.get(key, text) != text}
        tags = [RunTag(_allowed(f"config.{key}"), text) for key, text in changed.items()]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def _write_media(self, media: Media) -> None:
        from mlflow.utils.file_utils import local_file_uri_to_path

        if media.kind in PRIVATE_MEDIA_KINDS and _is_folder(self._artifact_uri):
            target = Path(local_file_uri_to_path(self._artifact_uri), media.kind)
            target.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in as_files(media).items():
                Path(folder, name).write_bytes(content)
            self._client.log_artifacts(self._id, folder, media.kind)


class _MetricKeys(dict[str, str]):
    """Maps metric names to MLflow keys. In a file store keys are paths, so `a` and `a/b` clash."""

    def __init__(self, stored: dict[str, float], is_folder: bool) -> None:
        self._is_folder = is_folder
        self._files = set(stored)
        self._folders = {parent for key in stored for parent in _parents(key)}

    def __missing__(self, name: str) -> str:
        key = _allowed(name)
        if self._is_folder and (key in self._folders or not self._files.isdisjoint(_parents(key))):
            key = _allowed(key.replace("/", ".") + "_" * (key in self._folders))
        self._files.add(key)
        self._folders.update(_parents(key))
        self[name] = key
        return key


def _is_folder(uri: str) -> bool:
    return not re.match(r"(?!file:)[\w+-]{2,}:|databricks$", uri)


def _create_database(path: Path, artifacts: Path) -> str:
    """Return the URI of a SQLite store, which is made if it does not exist."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    from sqlalchemy import URL

    path.parent.mkdir(parents=True, exist_ok=True)
    uri = URL.create("sqlite", database=path.as_posix()).render_as_string()
    # A client would put the default experiment's artifacts under the working directory.
    SqlAlchemyStore(uri, artifacts.as_uri())
    return uri


def _parents(key: str) -> list[str]:
    return [key[:at] for at, character in enumerate(key) if character == "/"]


def _allowed(name: str) -> str:
    """Return a key that MLflow accepts. A checksum keeps sanitised names distinct."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    key = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)
    if key == name and len(key.encode()) <= _NAME_CHARACTERS:
        return key
    return f"{key.encode()[: _NAME_CHARACTERS - 9].decode(errors='ignore')}-{checksum(name)}"
