"""Finds runs in a folder."""

from pathlib import Path

from tensorvitals.core.errors import ReadError
from tensorvitals.core.utils import atomic_io
from tensorvitals.store.format import layout, status


def list_runs(folder: Path) -> list[Path]:
    """Return the runs in a folder, with the one started or resumed last at the end."""
    try:
        if layout.is_run(folder):
            return [folder]
        whole = (path for path in folder.iterdir() if path.suffix != atomic_io.PARTIAL_SUFFIX)
        return sorted(filter(layout.is_run, whole), key=lambda r: (_started(r), r.name))
    except FileNotFoundError:
        raise ReadError(
            f"{folder} does not exist. Give the path of a run, or of a folder of runs."
        ) from None
    except NotADirectoryError:
        raise ReadError(f"{folder} is a file. Give the folder of the run instead.") from None
    except OSError as error:
        raise ReadError(f"Cannot read {folder}: {error.strerror}.") from error


def _started(run: Path) -> float:
    attempts = layout.list_attempts(run)
    of_first_rank = [attempt for attempt in attempts if attempt.rank == attempts[0].rank]
    return status.start_time(of_first_rank[-1]) if attempts else status.changed_at(run)
