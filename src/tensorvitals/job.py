"""This process's place among the ranks of a job, and the run folder that they share."""

import os
from pathlib import Path
from typing import Any

from tensorvitals.store import RunWriter, open_run


def open_in_job(dir: Path, name: str | None, **options: Any) -> tuple[RunWriter, int]:
    """Return this rank's writer, and the rank. `options` go to `open_run`."""
    rank, world_size = place_in_job()
    return open_run(dir, name, rank=rank, world_size=world_size, **options), rank


def place_in_job() -> tuple[int, int]:
    """Return the rank and the number of ranks, as torchrun and most launchers give them."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
        return int(rank), int(world_size)
    return 0, 1
