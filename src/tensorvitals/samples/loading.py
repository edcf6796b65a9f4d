"""Torch datasets over a sample store: one with random access, and one that streams."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed
import torch.utils.data

from tensorvitals.core.errors import UsageError
from tensorvitals.core.validation import whole_number
from tensorvitals.samples.batch import Column
from tensorvitals.samples.reading import Row, Samples
from tensorvitals.samples.shards import GROUP_BYTES

_THREAD_NAME = "tensorvitals-samples"
_MIN_BLOCKS = 1024
_WINDOW_ROWS = 2**15  # tiny rows take far more memory as dicts than the manifest says


class Dataset(torch.utils.data.Dataset[Any]):
    """A map-style dataset. It holds no file position or thread, so workers may fork or spawn."""

    def __init__(
        self, samples: Samples, fields: list[str], transform: Callable[[Row], Any] | None
    ) -> None:
        self._samples = samples
        self._fields = fields
        self._transform = transform
        kinds = {name: samples.schema[name] for name in fields}
        self._bfloat16 = [name for name, kind in kinds.items() if kind[0] == "bfloat16"]
        self._float32 = [name for name, kind in kinds.items() if kind == "float32"]
        # Filtering and sorting happen here, once, and not again in every worker.
        self._length = len(samples)
        samples.page(0, 1, [])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> Any:
        return self.__getitems__([position])[0]

    def __getitems__(self, positions: list[int]) -> list[Any]:
        return list(map(self._finish, self._read(positions)))

    def _read(self, positions: Any) -> list[Row]:
        return self._samples.take(positions, self._fields)

    def _finish(self, row: Row) -> Any:
        for name in self._bfloat16:  # torch cannot collate NumPy's
            if row[name] is not None:
                row[name] = torch.from_numpy(row[name].view(np.int16)).view(torch.bfloat16)
        for name in self._float32:  # torch would collate Python's floats as float64
            if row[name] is not None:
                row[name] = np.float32(row[name])
        return row if self._transform is None else self._transform(row)


class Stream(torch.utils.data.IterableDataset[Any]):
    """An iterable dataset that reads ahead, and gives each row to one worker of one rank.

    It shuffles blocks of neighbouring rows, and then the rows within each window of blocks.
    """

    def __init__(
        self,
        dataset: Dataset,
        row_bytes: float,
        *,
        seed: int,
        shuffle: bool,
        even: str | None,
        rank: int | None,
        world_size: int | None,
        threads: int,
        buffer_mb: float,
    ) -> None:
        if even not in (None, "drop", "pad"):
            raise UsageError(f'even={even!r} must be None, "drop" or "pad".')
        if not isinstance(buffer_mb, int | float) or not buffer_mb > 0:
            raise UsageError(f"buffer_mb={buffer_mb!r} must be above 0.")
        self._rank_and_size: tuple[int, int] | None = None
        if (rank is None) != (world_size is None):
            raise UsageError("Pass both rank and world_size, or neither.")
        if rank is not None:
            self._rank_and_size = (
                whole_number("rank", rank, 0),
                whole_number("world_size", world_size, 1),
            )
            if self._rank_and_size[0] >= self._rank_and_size[1]:
                raise UsageError(f"rank={rank} must be below world_size={world_size}.")
        self._dataset = dataset
        self._shuffle = shuffle
        self._even = even
        self._seed = whole_number("seed", seed, 0, 2**64 - 1)
        self._threads = whole_number("threads", threads, 1)
        self._window = int(np.clip(buffer_mb * 2**20 / row_bytes, 1, _WINDOW_ROWS))
        sizes = (2 * GROUP_BYTES // row_bytes, len(dataset) // _MIN_BLOCKS, self._window // 64)
        self._block = int(max(1, min(sizes)))
        # In shared memory, so that `set_epoch` reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch's order.

        Call this on every rank before each epoch, or the order repeats.

        Args:
            epoch: The epoch's number. The order depends on it and on the seed.
        """
        self._epoch.fill_(whole_number("epoch", epoch, 0))

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group.
        return vars(self) | {"_rank_and_size": self._rank_and_size or _rank_in_group()}

    def __len__(self) -> int:
        """Return the number of rows that this rank gets."""
        return len(self._span())

    def __iter__(self) -> Iterator[Any]:
        epoch = int(self._epoch)
        count = len(self._dataset)
        worker = torch.utils.data.get_worker_info()
        span = self._span() if worker is None else _cut(self._span(), worker.id, worker.num_workers)
        blocks = np.arange(-(-count // self._block))
        if self._shuffle:
            np.random.default_rng([self._seed, epoch]).shuffle(blocks)
        lengths = np.minimum(self._block, count - blocks * self._block)
        starts = np.cumsum(lengths) - lengths

        def window(first: int) -> Column:
            places = np.arange(first, min(first + self._window, span.stop)) % count
            owners = np.searchsorted(starts, places, "right") - 1
            positions: Column = blocks[owners] * self._block + places - starts[owners]
            return np.sort(positions) if self._shuffle else positions

        rng = np.random.default_rng([self._seed, epoch, 1 + span.start])
        return self._rows(map(window, span[:: self._window]), rng)

    def _span(self) -> range:
        """Return this rank's range of positions in the epoch's order."""
        (rank, ranks) = self._rank_and_size or _rank_in_group() or (0, 1)
        count = len(self._dataset)
        if self._even:
            count = count - count % ranks if self._even == "drop" else count + -count % ranks
        return _cut(range(count), rank, ranks)

    def _rows(self, windows: Iterator[Column], rng: np.random.Generator) -> Iterator[Any]:
        pool = ThreadPoolExecutor(self._threads, _THREAD_NAME)
        # Several reads to a thread, so that stopping waits for only a short one.
        reads = (
            [pool.submit(self._dataset._read, p) for p in np.array_split(w, 4 * self._threads)]
            for w in windows
        )
        try:
            prefetched = next(reads, None)
            while prefetched:
                rows = [row for read in prefetched for row in read.result()]
                prefetched = next(reads, None)
                if self._shuffle:
                    rng.shuffle(rows)
                rows.reverse()
                while rows:  # transforms run here, in order, since they may draw random numbers
                    yield self._dataset._finish(rows.pop())
        finally:
            # The garbage collector may run on one of the pool's own threads.
            is_own = threading.current_thread().name.startswith(_THREAD_NAME)
            pool.shutdown(wait=not is_own, cancel_futures=True)


def _rank_in_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _cut(whole: range, number: int, parts: int) -> range:
    return whole[len(whole) * number // parts : len(whole) * (number + 1) // parts]
