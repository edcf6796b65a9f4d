"""Writes an export so that it appears whole or not at all, and replaces nothing unasked."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from tensorvitals.core.errors import UsageError
from tensorvitals.core.utils.atomic_io import partial_path
from tensorvitals.core.utils.permissions import write_private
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
    """Yield where to write what then becomes `path`, which if `private` only its owner reads."""
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a file. Give a file's name.")
    if path.exists() and not force:
        raise _exists(path)
    with _staged(path) as (staging, target):
        if private:
            write_private(staging, b"")
        yield staging
        if force:
            staging.replace(target)
            return
        try:
            os.link(staging, target)  # which, unlike renaming, fails if one has appeared since
        except OSError:
            if target.exists():
                raise _exists(path) from None
            staging.replace(target)  # this file system has no links


@contextlib.contextmanager
def new_event_folder(path: Path, force: bool) -> Iterator[Path]:
    from tensorvitals.analysis.exporters.events import is_an_export

    is_taken = path.exists() and not (path.is_dir() and not any(path.iterdir()))
    if is_taken and not (path.is_dir() and is_an_export(path)):
        raise UsageError(
            f"{path} exists and is no earlier export, so even --force leaves it alone. "
            "Give a new folder with -o."
        )
    if is_taken and not force:
        raise _exists(path)
    with _staged(path) as (staging, target):
        yield staging
        if not is_taken:
            staging.rename(target)
            return
        earlier = target.rename(partial_path(target))
        try:
            staging.rename(target)
        except OSError:
            earlier.rename(target)
            raise
        shutil.rmtree(earlier)


@contextlib.contextmanager
def _staged(path: Path) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(path))
    staging = partial_path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield staging, target
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        with contextlib.suppress(OSError):
            staging.unlink()


def _exists(path: Path) -> UsageError:
    return UsageError(f"{path} exists. Give another path, or --force to replace it.")
