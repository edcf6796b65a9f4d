"""Moves a live process out of a run that another process took for abandoned and resumed."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from tensorvitals.core.utils import atomic_io
from tensorvitals.store.format import layout
from tensorvitals.store.format.layout import Attempt


def copy_history(attempt: Attempt, run: Path, on_progress: Callable[[], None]) -> Attempt:
    """Copy a rank's attempts, up to this one, into another run. Return this one's copy."""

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
            target = run / earlier.path.relative_to(old_run)
            staging = atomic_io.partial_path(target)
            copy_folder(earlier.path, staging)
            staging.rename(target)
    if (old_run / layout.INCIDENTS_FOLDER).is_dir():
        copy_folder(old_run / layout.INCIDENTS_FOLDER, run / layout.INCIDENTS_FOLDER)
    return layout.new_attempt(run, attempt.rank, attempt.number, attempt.first_step)
