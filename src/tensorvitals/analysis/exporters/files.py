"""Writes exports atomically, and replaces existing files only when forced."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils import atomic_io
from tensorvitals.core.utils.table_export import CHUNKS

FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}


def write_table(table: pa.Table, format: str, path: Path) -> None:
    with path.open("wb") as file:
        if format == "parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(table, file, compression="zstd")
        else:
            file.writelines(chunk.encode() for chunk in CHUNKS[format](table))


@contextlib.contextmanager
def new_file(path: Path, force: bool, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that then becomes `path`. A `private` file is owner-only."""
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a file. Give a file's name.")
    if path.exists() and not force:
        raise _exists(path)

    def link_if_absent(staging: Path, target: Path) -> None:
        try:
            os.link(staging, target)  # unlike a rename, this fails if the target has appeared since
        except OSError:
            if target.exists():
                raise _exists(path) from None
            staging.replace(target)  # this file system has no hard links
        staging.unlink(missing_ok=True)

    with _staged(path, None if force else link_if_absent) as staging:
        if private:
            atomic_io.write_file(staging, private=True)
        yield staging


@contextlib.contextmanager
def new_event_folder(path: Path, force: bool) -> Iterator[Path]:
    """Yield a temporary path that then becomes the folder `path`.

    `force` replaces only an earlier export, never another folder.
    """
    from tensorvitals.analysis.exporters.events import is_an_export

    is_taken = path.exists() and not (path.is_dir() and not any(path.iterdir()))
    if is_taken and not (path.is_dir() and is_an_export(path)):
        raise UsageError(
            f"{path} exists and is no earlier export, so even --force leaves it alone. "
            "Give a new folder with -o."
        )
    if is_taken and not force:
        raise _exists(path)
    with _staged(path, _replace_folder if is_taken else None) as staging:
        yield staging


def _replace_folder(staging: Path, target: Path) -> None:
    earlier = target.rename(atomic_io.partial_path(target))
    try:
        staging.rename(target)
    except OSError:
        earlier.rename(target)
        raise
    shutil.rmtree(earlier)


@contextlib.contextmanager
def _staged(path: Path, publish: Callable[[Path, Path], None] | None) -> Iterator[Path]:
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_io.staged(target, publish=publish) as staging:
            yield staging
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from error


def _exists(path: Path) -> UsageError:
    return UsageError(f"{path} exists. Give another path, or --force to replace it.")
