"""The private parts of a DataLoader's iterator."""

import operator
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

Iterator = dataloader._BaseDataLoaderIter

# The batches given since the pass began. With persistent workers, one iterator makes every pass.
batches_given: Callable[[Any], int] = operator.attrgetter("_num_yielded")
workers_of: Callable[[Any], int] = operator.attrgetter("_num_workers")
dataset_of: Callable[[Any], Any] = operator.attrgetter("_dataset")
# The loader's batch sampler or, if it does not batch, its sampler.
index_sampler_of: Callable[[Any], Any] = operator.attrgetter("_index_sampler")
