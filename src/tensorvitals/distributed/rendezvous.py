"""Finds this process's rank, and agrees with the other ranks on one run folder.

Often only some ranks record, so no rank ever waits for one that has not arrived. The first to
arrive is the leader: it chooses the folder, and publishes it in the job's key-value store. Without
a store, ranks recognise the folder by a token derived from the launcher's environment.
"""

import hashlib
import json
import os
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

from tensorvitals.core import interrupts
from tensorvitals.store import RunWriter, open_run
from tensorvitals.store.write.job_token import has_ended
from tensorvitals.store.write.open_run import RunStart

_LEADER_WAIT = timedelta(seconds=30)  # for a rank that is known to be opening the folder
# Slurm and mpirun also start tasks that have nothing to do with one another, as in a sweep.
_LAUNCHERS = (
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
)
# Slurm is last, since the others are also started by it, once for each host.
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PMI_LOCAL_RANK",
    "SLURM_LOCALID",
)
_JOB_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "MASTER_ADDR",
    "MASTER_PORT",
    "SLURM_JOB_ID",
    "SLURM_RESTART_COUNT",
    "PMIX_NAMESPACE",
)

_runs_opened: Counter[str] = Counter()


def open_in_job(dir: Path, name: str | None, **options: Any) -> tuple[RunWriter, int]:
    """Return this rank's writer, and the rank. `options` go to `open_run`."""
    rank, world_size = rank_and_world_size()
    options |= {"rank": rank, "world_size": world_size}
    if world_size == 1:
        return open_run(dir, name, **options), rank

    topic = f"tensorvitals/{_restarts()}/{name!r}"
    _runs_opened[topic] += 1
    rendezvous = _Rendezvous(_token_from_launcher(topic, world_size))
    # If the store or the leader is gone, fall back to finding the folder by its token.
    with interrupts.suppress(RuntimeError):
        if (store := shared_store()) is not None:
            rendezvous.join(store, topic, rank)
    writer = None
    try:
        writer = open_run(dir, name, job=rendezvous.token, agreed=rendezvous.agreed, **options)
    finally:
        with interrupts.suppress(RuntimeError):
            rendezvous.publish(writer, rank)
    return writer, rank


class _Rendezvous:
    """Agrees on a folder through the store. Every rank's n-th run of a name is the same run."""

    def __init__(self, token: str) -> None:
        self.token = token
        self.agreed: RunStart | None = None
        self._led: tuple[Any, str] | None = None  # the store and key, if this rank came first

    def join(self, store: Any, topic: str, rank: int) -> None:
        while True:
            number = store.add(f"{topic}/opened-by-{rank}", 1)
            key = f"{topic}/{number}"
            own = os.urandom(8).hex()
            self.token = store.compare_set(f"{key}/token", "", own).decode()
            if self.token == own:
                self._led = store, key
                return
            store.wait([key], _LEADER_WAIT)
            if (info := json.loads(store.get(key))) is None:
                return
            # A run that has ended, with collectives since it began, was not meant for this rank.
            has_moved_on = store.add(f"{topic}/opened-by-{info['rank']}", 0) > number
            is_over = has_moved_on or has_ended(Path(info["path"]), info["rank"])
            if not is_over or info["collectives"] >= _collectives():
                self.agreed = RunStart(*info["beginning"])
                return

    def publish(self, writer: RunWriter | None, rank: int) -> None:
        if self._led is None:
            return
        info = writer and {
            "beginning": RunStart(writer.path.name, writer.attempt_number, writer.first_step),
            "path": str(writer.path),
            "rank": rank,
            "collectives": _collectives(),
        }
        store, key = self._led
        store.set(key, json.dumps(info))


def rank_and_world_size() -> tuple[int, int]:
    """Return the rank and the number of ranks."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    launchers = _LAUNCHERS if "MASTER_ADDR" in os.environ else ()
    for names in (("RANK", "WORLD_SIZE"), *launchers):
        rank, world_size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
            return int(rank), int(world_size)
    return 0, 1


def is_first_on_host(rank: int) -> bool:
    """Return whether this is the host's first rank, and True if that cannot be told."""
    if rank == 0:
        return True
    if os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        return False  # all ranks are on one host, as is usual with `spawn`
    return next(filter(None, map(os.environ.get, _LOCAL_RANKS)), "0") == "0"


def shared_store() -> Any:
    """Return the job's key-value store, if torch is loaded and has one."""
    if "torch" not in sys.modules:
        return None
    from tensorvitals.torch_internals.distributed import job_store

    return job_store()


def _collectives() -> int:
    from tensorvitals.torch_internals.distributed import collectives_so_far

    return collectives_so_far()


def _restarts() -> str:
    """Return the restart count on a single host. Across hosts, each agent counts only its own."""
    is_one_host = os.environ.get("GROUP_WORLD_SIZE") == "1"
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if is_one_host else ""


def _token_from_launcher(topic: str, world_size: int) -> str:
    marks = [topic, _runs_opened[topic], world_size, *map(os.environ.get, _JOB_VARIABLES)]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]
