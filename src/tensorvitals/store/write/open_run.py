"""Starts a new run, or resumes an existing one."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorvitals.core.errors import ReadError, UsageError
from tensorvitals.core.records import SYSTEM
from tensorvitals.core.secrets.redact import redact_config, remember_secrets
from tensorvitals.core.utils import console
from tensorvitals.core.validation import whole_number
from tensorvitals.store.format import jsonl, layout, status
from tensorvitals.store.format.jsonl import Document
from tensorvitals.store.read import catalog
from tensorvitals.store.read.reader import RunReader
from tensorvitals.store.read.step_set import StepSet
from tensorvitals.store.write import job_identity, job_token, liveness, provenance
from tensorvitals.store.write.run_dir import RunDirectory
from tensorvitals.store.write.writer import RunWriter

_MAX_NAME_BYTES = 200


class RunStart(NamedTuple):
    """The name, attempt and first step that a job's first rank chose, for the others to follow."""

    name: str
    attempt_number: int
    first_step: int


def open_run(
    dir: Path,
    name: str | None,
    *,
    config: Mapping[str, Any] | None,
    resume: bool,
    step: int | None,
    rank: int,
    world_size: int,
    disk_budget: int = 2**30,
    job: str | None = None,
    agreed: RunStart | None = None,
    model: Document | None = None,
) -> RunWriter:
    """Return the writer of one rank. A wrong argument raises; a disk failure only warns.

    Ranks that give the same `job` share a folder, and resume from the same step. `model` is from
    `job_identity.describe_model`.
    """
    folder = checked_folder(dir)
    check_name(name)
    step = None if step is None else whole_number("step", step, 0)
    world_size = whole_number("world_size", world_size, 1)
    rank = whole_number("rank", rank, 0, world_size - 1)
    disk_budget = whole_number("disk_budget", disk_budget, 1)

    requested_name = name if agreed is None else agreed.name
    if (
        requested_name is None
        and job is not None
        and (begun := job_token.find_new_run(job, folder, rank))
    ):
        requested_name = begun.name
    settings = jsonl.plain(config or {})
    remember_secrets(settings)
    origin = {"world_size": world_size, **({"job": job} if job else {}), **provenance.describe()}
    manifest: Document = {
        "format": layout.FORMAT,
        "format_version": layout.FORMAT_VERSION,
        "name": requested_name or f"{time.strftime('%m%d-%H%M')}-{provenance.script_stem()}",
        "created": time.time(),
        "config": redact_config(settings),
        **origin,
    }
    process = {**status.of_this_process(), **origin, "config": manifest["config"]}
    process |= job_identity.describe_job(folder, model)
    destination = RunDirectory(
        path=folder / manifest["name"],
        is_claimed=False,
        rank=rank,
        attempt_number=0,
        first_step=step or 0,
        disk_budget=disk_budget,
        process=process,
        world_size=world_size,
        job=job,
    )
    alarm_steps = set()
    epochs = []
    beginning = agreed
    resumes = resume and (agreed is None or agreed.attempt_number > 0)
    earlier = _run_to_resume(folder, requested_name, process, rank, step) if resumes else None
    resumed_manifest = None
    is_in_use = False
    if earlier and requested_name and agreed is None and _is_running_elsewhere(earlier, rank):
        is_in_use = True
        destination.first_step = (
            _resume_point(earlier, rank, job).first_step if step is None else step
        )
    elif earlier:
        destination.path = earlier.path
        destination.is_claimed = True
        beginning = agreed or _resume_point(earlier, rank, job)
        # Checked after the attempts were counted, or one that began meanwhile would be superseded.
        _refuse_if_running(earlier, rank)
        # A process that was still running at the count may have recorded more, and ended, since.
        while job is None and (later := _resume_point(earlier, rank, job)) != beginning:
            beginning = later
            _refuse_if_running(earlier, rank)
        new_config = {} if config is None else {"config": manifest["config"]}
        resumed_manifest = earlier.manifest()
        manifest = {**manifest, **resumed_manifest, **new_config}
        alarm_steps = {f.step for f in earlier.findings() if f.is_alarm}
        epochs = earlier.epochs()
    if beginning is not None:
        destination.attempt_number = beginning.attempt_number
        destination.first_step = beginning.first_step if step is None else step

    resumed = destination.path if destination.is_claimed else None
    writer = RunWriter(destination, manifest, alarm_steps)
    ended = (epoch.number for epoch in epochs if epoch.step < destination.first_step)
    writer.first_epoch = max(ended, default=0)
    writer.resumed_manifest = resumed_manifest if resumed == writer.path else None
    if is_in_use:
        console.info(
            f"A process on another host still records to {folder / manifest['name']}, "
            f"so this run is {writer.path.name}."
        )
    elif resumed not in (None, writer.path):
        console.info(
            f"Another process has just taken {resumed}, so this run is {writer.path.name}."
        )
    elif agreed is not None and writer.path.name != agreed.name:
        console.info(
            f"{folder / agreed.name} is another job's, so rank {rank} records in "
            f"{writer.path.name}. To read the run whole, copy that into the other hosts' folder."
        )
    elif name is not None and writer.path.name != name and not (job and rank):
        console.info(
            f"{folder / name} exists already, so this run is {writer.path.name}. "
            "Pass resume=True to continue the earlier one."
        )
    elif resume and requested_name is None and earlier is None and len(_runs_in(folder)) > 1:
        console.info(
            f"No stopped run in {folder} has this script, model and settings, so this is a new "
            f"run, {writer.path.name}. To resume another, pass its name."
        )
    return writer


def _resume_point(earlier: RunReader, rank: int, job: str | None) -> RunStart:
    """Return the attempt number and the step at which to resume `earlier`."""
    ranks = [rank] if job is None else None
    attempts = layout.latest_attempts(earlier.attempts(ranks))
    last_step = earlier.last_step(ranks)
    # Checked last, since the steps just counted may already include those of a faster rank.
    if job is not None and (begun := job_token.attempt_to_join(job, earlier.path, rank)):
        return RunStart(earlier.path.name, begun.number, begun.first_step)
    if last_step is not None and _has_only_system_metrics(earlier, last_step, ranks):
        last_step -= 1
    steps = [0 if last_step is None else last_step + 1, *(a.first_step for a in attempts)]
    return RunStart(earlier.path.name, attempts[0].number + 1 if attempts else 0, max(steps))


def _has_only_system_metrics(run: RunReader, step: int, ranks: list[int] | None) -> bool:
    """Whether a step has only system metrics, which are also sampled before training begins."""
    if step not in [attempt.first_step for attempt in run.attempts(ranks)]:
        return False
    steps = StepSet.between(step, step)
    names = run.rows("metrics", steps, ranks)["name"].to_pylist()
    is_system = bool(names) and all(name.startswith(SYSTEM) for name in names)
    has_media = any(item.step == step for item in run.media(ranks))
    return is_system and not has_media and not run.rows("stats", steps, ranks).num_rows


def _run_to_resume(
    folder: Path, name: str | None, process: Document, rank: int, step: int | None
) -> RunReader | None:
    """Return the run of that name, or else this job's latest run that is not being recorded."""
    if name is not None or layout.is_run(folder):
        path = folder if name is None else folder / name
        return RunReader(path) if layout.is_run(path) else None
    with_other_settings = []
    for path in reversed(_runs_in(folder)):
        run = RunReader(path, warn=False)
        if job_identity.is_same_job(run, process, rank):
            if _is_stopped(run, rank):
                return RunReader(path)
        elif step is not None and job_identity.is_same_job(run, process, rank, any_settings=True):
            with_other_settings.append(run)
    # A job that starts just where a run stopped has loaded its checkpoint, and supersedes nothing.
    for run in with_other_settings:
        last_step = run.last_step() or 0
        has_trained = last_step > 1  # a trainer that has loaded nothing starts at step 0 or 1
        if has_trained and step in (last_step, last_step + 1) and _is_stopped(run, rank):
            return RunReader(run.path)
    return None


def _runs_in(folder: Path) -> list[Path]:
    try:
        return catalog.list_runs(folder)
    except ReadError:
        return []


def _is_stopped(run: RunReader, rank: int) -> bool:
    return _running_here(run, rank) is None and not _is_running_elsewhere(run, rank)


def _running_here(run: RunReader, rank: int) -> Document | None:
    """Return the status of a live process of this host that records the rank."""
    processes = map(run.status, run.attempts([rank]))
    running = (process for process in processes if process["state"] == "running")
    return next(filter(status.is_on_this_host, running), None)


def _is_running_elsewhere(run: RunReader, rank: int) -> bool:
    for attempt in run.attempts([rank])[-1:]:
        process = run.status(attempt)
        if process["state"] == "running" and not status.is_on_this_host(process):
            # Its response may have been its final status.
            return liveness.responds_to_probe(attempt) and run.status(attempt)["state"] == "running"
    return False


def _refuse_if_running(run: RunReader, rank: int) -> None:
    if (process := _running_here(run, rank)) is not None:
        raise UsageError(
            f"Cannot resume {run.path}: process {process['pid']} on {process['host']} is still "
            "recording to it. Close that run or stop its process first, or use another name."
        )


def checked_folder(dir: Any) -> Path:
    if not isinstance(dir, str | os.PathLike) or "\0" in str(dir):
        raise UsageError(f"dir must be the path of a folder, such as 'vitals', not {dir!r}.")
    folder = Path(os.path.abspath(os.path.expanduser(dir)))  # noqa: PTH100, PTH111 (never raise)
    for path in (folder, *folder.parents):
        if os.path.isfile(path):  # noqa: PTH113 (never raises)
            raise UsageError(f"dir={str(dir)!r} cannot hold runs: {path} is a file. Name a folder.")
    return folder


def check_name(name: Any) -> None:
    if name is None:
        return
    if (
        not isinstance(name, str)
        or name.strip() in ("", ".", "..")
        or not name.isprintable()
        or not {"/", "\\"}.isdisjoint(name)
        or len(name.encode()) > _MAX_NAME_BYTES
    ):
        raise UsageError(
            f"name={name!r} cannot name a folder. Use printable text of at most {_MAX_NAME_BYTES} "
            "bytes with no path separator, and put any parent folders in `dir`."
        )
