"""Follows the passes over the DataLoader that feeds the training."""

import dis
import weakref
from collections import defaultdict
from collections.abc import Sized
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from torch.utils import data

from tensorvitals.core import interrupts
from tensorvitals.core.utils.weak import WeakKeyDict
from tensorvitals.torch_internals import loaders

_MAX_WRAPPERS = 4
_RESTARTS = 4  # in a row, each after a single batch
_MAY_END = ("RETURN_VALUE", "RETURN_CONST", "FOR_ITER", "GET_YIELD_FROM_ITER")


@dataclass(frozen=True)
class LoaderInfo:
    """How a DataLoader chooses its samples.

    Attributes:
        workers: Its `num_workers`.
        is_stream: Whether it reads an IterableDataset.
        batches: The length of a pass, if that is known.
        order: "fixed" or "shuffled" if its sampler gives each index once, and otherwise None.
        epoch: The epoch that seeds a shuffling DistributedSampler.
        is_sized: Whether a pass has a length, at which a trainer may stop without exhausting it.
        is_endless: Whether the stream's code shows that it has no end.
    """

    workers: int
    is_stream: bool
    batches: int | None
    order: str | None
    epoch: int | None
    is_sized: bool
    is_endless: bool = False


class Pass:
    """One pass over a loader. It does not keep the iterator, and so its workers, alive."""

    def __init__(self, iterator: Any) -> None:
        self.given = 0  # batches
        self.untaken = 0  # batches that no training forward has followed yet
        self.is_exhausted = False
        self.dataset_id = id(loaders.dataset_of(iterator))
        self.sampler: weakref.ref[Any] | None = None  # if it is seeded by the epoch
        self.restarted: LoaderInfo | None = None  # if the passes before it gave one batch each
        self._iterator = weakref.ref(iterator)

    def shares_sampler(self, other: "Pass") -> bool:
        """Return whether one shuffling DistributedSampler ordered both described passes."""
        sampler = self.sampler and self.sampler()
        return sampler is not None and other.sampler is not None and other.sampler() is sampler

    def describe(self) -> LoaderInfo | None:
        """Return the loader's settings, or None if the script has dropped the iterator."""
        if (iterator := self._iterator()) is None:
            return None
        workers = loaders.workers_of(iterator)
        if isinstance(dataset := loaders.dataset_of(iterator), data.IterableDataset):
            is_sized = isinstance(dataset, Sized)
            return LoaderInfo(workers, True, None, None, None, is_sized, _is_endless(dataset))
        sampler = loaders.index_sampler_of(iterator)
        batches = None
        with interrupts.suppress(Exception):  # an endless sampler has no length
            # The length of a custom batch sampler may take a whole shuffle to compute.
            if type(sampler).__module__.startswith(("torch.", "accelerate.")):
                batches = len(sampler)
        for _ in range(_MAX_WRAPPERS):
            attributes = getattr(sampler, "__dict__", {})
            sampler = attributes.get("batch_sampler", attributes.get("sampler", sampler))
        order = _order_of(sampler)
        epoch = None
        if type(sampler) is data.DistributedSampler and sampler.shuffle:
            self.sampler = weakref.ref(sampler)
            epoch = int(sampler.epoch)
        return LoaderInfo(workers, False, batches, order, epoch, isinstance(sampler, Sized))


class LoaderPasses:
    """Knows which pass gave the latest batch, and how long loaders have held each thread."""

    def __init__(self) -> None:
        self.latest: Pass | None = None
        self.seconds: defaultdict[int, float] = defaultdict(float)  # until the timer takes them
        self._passes = WeakKeyDict[Any, Pass]()
        self._restarts = 0

    def began(self, seconds: float) -> None:
        self.seconds[get_ident()] += seconds

    def fetched(self, iterator: Any, seconds: float) -> None:
        self.seconds[get_ident()] += seconds
        given = loaders.batches_given(iterator)
        current = self._passes.get(iterator)
        if current is None or given <= current.given:
            current = Pass(iterator)
            self._passes[iterator] = current
            last = self.latest
            is_restart = last and last.given == 1 and last.dataset_id == current.dataset_id
            self._restarts = self._restarts + 1 if is_restart else 0
            if self._restarts == _RESTARTS:  # next(iter(loader)) drops the iterator at once
                current.restarted = current.describe()
        current.given = given
        current.untaken += 1
        self.latest = current

    def exhausted(self, iterator: Any, seconds: float) -> None:
        self.seconds[get_ident()] += seconds
        if (current := self._passes.get(iterator)) is not None:
            current.is_exhausted = True


def _is_endless(dataset: Any) -> bool:
    """Return whether `__iter__` never returns, and is no cycle over something that ends."""
    code = getattr(type(dataset).__iter__, "__code__", None)
    return code is not None and not any(op.opname in _MAY_END for op in dis.get_instructions(code))


def _order_of(sampler: Any) -> str | None:
    if type(sampler) is data.DistributedSampler:
        return "shuffled" if sampler.shuffle else "fixed"
    if isinstance(sampler, data.RandomSampler):
        return None if sampler.replacement else "shuffled"
    known: dict[type, str] = {data.SequentialSampler: "fixed", data.SubsetRandomSampler: "shuffled"}
    return known.get(type(sampler))
