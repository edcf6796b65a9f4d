"""The writer for Weights & Biases."""

from __future__ import annotations

import glob
import html
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.media.images import to_pil
from tensorvitals.core.records import PRIVATE_MEDIA_KINDS, Media
from tensorvitals.core.utils.permissions import make_folder_private
from tensorvitals.writers.base import RunInfo
from tensorvitals.writers.common import FailureReporter, rank_suffix
from tensorvitals.writers.media_files import as_files
from tensorvitals.writers.tracker_base import (
    SavedRunId,
    TrackerWriter,
    check_keywords,
    check_texts,
    command_has_secret,
    require,
)
from tensorvitals.writers.wandb_history import append_row

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tensorvitals.writers.base import WriterOptions

# W&B drops values for steps before its current one, so the step is logged as a column instead, and
# set as each chart's x axis.
STEP = "vitals/step"
EPOCH = "vitals/epoch"
_RESERVED = {STEP, "_step", "_runtime", "_timestamp", "_wandb"}
_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # W&B shows 255 as "killed"
_MAX_BINS = 512


class Wandb(TrackerWriter):
    """Logs metrics, media, findings and the config to a Weights & Biases run.

    Install `tensorvitals[wandb]` and log in before training. The step is logged as `vitals/step`,
    which is the x axis of these charts, and W&B's own step is left alone in a run of yours. A run
    that the writer creates has the run's name, is finished with the run's state, and is continued
    by `resume=True`.

    Args:
        run: What `wandb.init` returned. It is left open. None creates a run beside any of yours, or
            joins yours if `WANDB_RUN_ID` names it, as in a sweep.
        project: The project of a new run.
        init: More arguments for `wandb.init`.
        **options: The options of `Writer`.

    Raises:
        vitals.Error: `wandb` is not installed, or an argument is invalid.

    Example:
        ```python
        vitals.writers.Wandb(project="gpt", init={"entity": "lab"})
        ```
    """

    closes_with_main_thread = True

    def __init__(
        self,
        run: Any = None,
        *,
        project: str | None = None,
        init: Mapping[str, Any] | None = None,
        **options: Unpack[WriterOptions],
    ) -> None:
        super().__init__(**options)
        wandb = require("wandb", "wandb")
        check_texts(project=project)
        if run is not None and not hasattr(type(run), "define_metric"):
            raise UsageError(
                f"Wandb takes what wandb.init returns, but got a {type(run).__name__}. "
                'To make a run, pass project="name".'
            )
        if run is not None and (project or init):
            raise UsageError("project and init are for a new run only.")
        self._init = check_keywords("init", init, wandb.init)
        if project is not None:
            self._init["project"] = project
        self._given = run
        self._run = run
        self._is_own = False

    def open(self, run: RunInfo) -> None:
        self._failures = FailureReporter(self)
        self._defined: set[str] = set()
        self._run = self._given or self._find_user_run()
        self._is_own = self._run is None
        if self._is_own:
            self._create_run(run)
        self._run.config.update(run.config, allow_val_change=True)
        self._run.define_metric(STEP, hidden=True)

    def write_metrics(self, step: int, values: dict[str, float], time: float) -> None:
        self._log(step, values)

    def write_finding(self, finding: Finding) -> None:
        self._log(finding.step, {f"findings/{finding.kind}": _as_html(str(finding))})
        if finding.is_alarm:
            title = f"{finding.kind} at step {finding.step}"[:64]
            level = "ERROR" if finding.severity == "error" else "WARN"
            self._run.alert(title, str(finding)[:4096], level=level)

    def end_epoch(self, epoch: int, step: int) -> None:
        self._log(step, {EPOCH: epoch})

    def close(self, state: str) -> None:
        run = self._run
        self._run = self._given
        if self._is_own and run is not None:
            run.finish(exit_code=_EXIT_CODES[state])
        self._failures.warn_of_total()

    def _find_user_run(self) -> Any:
        """Return the user's W&B run if a new one would get the same id, as under a sweep agent."""
        import wandb

        wanted = self._init.get("id") or os.environ.get("WANDB_RUN_ID")
        return wandb.run if wandb.run is not None and wandb.run.id == wanted else None

    def _create_run(self, run: RunInfo) -> None:
        import wandb

        saved_id = SavedRunId(self, run, "wandb")
        init: dict[str, Any] = {"name": run.name + rank_suffix(self, run)}
        init["reinit"] = "create_new"  # otherwise `wandb.init` returns the user's active run
        init |= {"id": earlier, "resume": "allow"} if (earlier := saved_id.read()) else {}
        # Capturing the terminal can set a signal handler, which only the main thread may do.
        defaults: dict[str, Any] = {"console": "off"}
        if command_has_secret():
            defaults["x_disable_meta"] = True
        settings = self._init.get("settings") or {}
        if not isinstance(settings, Mapping):  # a `wandb.Settings`
            settings = {name: getattr(settings, name) for name in settings.model_fields_set}
        init |= {**self._init, "settings": {**defaults, **settings}}
        self._run = wandb.init(**init)
        # Otherwise the user's next `wandb.init()` would return this run, or finish it.
        wandb.setup().remove_active_run(self._run)
        saved_id.write(self._run.id)

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        row = {_key(name): value for name, value in values.items()}
        for key in row.keys() - self._defined:
            self._defined.add(key)
            self._run.define_metric(key, step_metric=STEP)
        row[STEP] = step
        if self._is_own:
            self._run.log(row)
        else:
            append_row(self._run, row)

    def _write_media(self, media: Media) -> None:
        if media.kind in PRIVATE_MEDIA_KINDS:
            make_folder_private(Path(self._run.settings.sync_dir))
        if (value := _as_value(media)) is not None:
            self._log(media.step, {media.name: value})
            return
        folder = Path(self._run.dir, f"{media.kind}s")
        folder.mkdir(exist_ok=True)
        for name, content in as_files(media).items():
            (folder / name).write_bytes(content)
            self._run.save(glob.escape(str(folder / name)), base_path=self._run.dir, policy="now")


def _key(name: str) -> str:
    """Return the W&B key for a name: never a reserved key, and with no `*`, which is a glob."""
    return f"{name}_" if name in _RESERVED or not name else name.replace("*", "×")


def _as_value(media: Media) -> Any:
    import wandb

    data = media.data
    if media.kind == "image":
        images = [wandb.Image(to_pil(x), caption=data["caption"]) for x in data["pixels"]]
        return images if len(images) > 1 else images[0]
    if media.kind == "text":
        return _as_html(data["text"])
    if media.kind == "histogram":
        starts = np.arange(0, len(data["counts"]), -(-len(data["counts"]) // _MAX_BINS))
        edges = np.append(data["edges"][starts], data["edges"][-1])
        return wandb.Histogram(np_histogram=(np.add.reduceat(data["counts"], starts), edges))
    if media.kind == "pr_curve":
        columns = ["recall", "precision", "thresholds"]
        table = wandb.Table(columns, np.column_stack([data[c] for c in columns]).tolist())
        return wandb.plot.line(table, "recall", "precision", title=media.name)
    if media.kind == "embedding":
        labels = data["labels"] or [""] * len(data["vectors"])
        rows = [list(row) for row in zip(labels, data["vectors"].tolist(), strict=True)]
        return wandb.Table(["label", "vector"], rows)
    return None


def _as_html(text: str) -> Any:
    import wandb

    return wandb.Html(f"<pre>{html.escape(text)}</pre>", inject=False)
