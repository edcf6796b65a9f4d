"""Claims a run's folder and an attempt in it, without ever taking over another run's."""

import contextlib
import itertools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensorvitals.core import interrupts
from tensorvitals.core.utils import atomic_io
from tensorvitals.store.format import jsonl, layout
from tensorvitals.store.format.jsonl import Document
from tensorvitals.store.format.layout import Attempt
from tensorvitals.store.write import job_token
from tensorvitals.store.write.attempt_files import AttemptFiles


@dataclass
class RunDirectory:
    """The folder that a process records to. `path` is tentative until the claim succeeds."""

    path: Path
    is_claimed: bool
    rank: int
    attempt_number: int
    first_step: int
    disk_budget: int
    process: Document
    world_size: int = 1
    job: str | None = None  # the token of the ranks that record to the same folder

    def create_attempt(self, manifest: Document) -> AttemptFiles:
        """Claim the folder and create the attempt. This may be called again after an OSError."""
        if not (self.is_claimed and self.path.is_dir()):
            self._claim(manifest)
        if not (self.path / layout.MANIFEST).exists():
            atomic_io.replace(self.path / layout.MANIFEST, _encode(manifest, self.path))
        attempt = layout.new_attempt(self.path, self.rank, self.attempt_number, self.first_step)
        try:
            files = AttemptFiles(attempt, self.process, self.disk_budget)
        except OSError as error:
            interrupts.reraise_interrupt(error)
            if not attempt.path.exists():
                raise
            # Another process has resumed the run in the same instant.
            self.is_claimed = False
            return self.create_attempt(manifest)
        # If the folder is deleted from now on, a folder found at that path belongs to another run.
        self.is_claimed = False
        return files

    def claim_new_run(self, manifest: Document) -> None:
        """Leave the present folder to another job, and claim the next free name."""
        self._claim(manifest)
        if not (self.path / layout.MANIFEST).exists():
            atomic_io.replace(self.path / layout.MANIFEST, _encode(manifest, self.path))
        self.is_claimed = False

    def _claim(self, manifest: Document) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            path = self.path.with_name(f"{self.path.name}-{number}") if number > 1 else self.path
            if self._try_claim(path, manifest):
                self.path = path
                self.is_claimed = True
                return

    def _try_claim(self, path: Path, manifest: Document) -> bool:
        if self.job is None:
            try:
                path.mkdir()
            except FileExistsError:
                return False
            return True
        # The manifest's token lets ranks find each other again after their old folder is deleted.
        job = manifest.get("job", self.job)
        began = manifest["created"]
        return _create_with_manifest(path, manifest) or job_token.is_new_run_of(
            job, path, self.rank, began
        )


def _create_with_manifest(path: Path, manifest: Document) -> bool:
    """Create the folder and its manifest atomically, so other ranks can tell whose it is."""
    if path.exists():
        return False
    try:
        with atomic_io.staged(path) as staging:
            staging.mkdir()
            atomic_io.write_file(staging / layout.MANIFEST, _encode(manifest, path))
    except OSError as error:
        interrupts.reraise_interrupt(error)
        if not path.exists():
            raise
        return False
    return True


def _encode(manifest: Document, run: Path) -> bytes:
    return jsonl.encode({**manifest, "name": run.name})


def copy_history(attempt: Attempt, run: Path, on_progress: Callable[[], None]) -> Attempt:
    """Copy a rank's attempts, up to `attempt`, into another run, and return the copy of `attempt`.

    This moves a live process out of a run that another process considered abandoned and resumed.
    """

    def copy_file(source: str, target: str) -> None:
        on_progress()
        with contextlib.suppress(FileNotFoundError):
            if not Path(target).exists():
                shutil.copy2(source, target)

    def copy_folder(source: Path, target: Path) -> None:
        unfinished = shutil.ignore_patterns(f"*{atomic_io.PARTIAL_SUFFIX}")
        # Twice, since the other process may seal or merge a file that has yet to be copied.
        for _ in range(2):
            shutil.copytree(
                source, target, ignore=unfinished, copy_function=copy_file, dirs_exist_ok=True
            )

    old_run = attempt.path.parents[1]
    for earlier in layout.list_attempts(old_run):
        if earlier.rank == attempt.rank and earlier.number <= attempt.number:
            with atomic_io.staged(run / earlier.path.relative_to(old_run)) as staging:
                copy_folder(earlier.path, staging)
    if (old_run / layout.INCIDENTS_FOLDER).is_dir():
        copy_folder(old_run / layout.INCIDENTS_FOLDER, run / layout.INCIDENTS_FOLDER)
    return layout.new_attempt(run, attempt.rank, attempt.number, attempt.first_step)
