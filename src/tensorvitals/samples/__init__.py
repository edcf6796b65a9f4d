"""A dataset format for examples with any fields: a folder of Parquet files, with atomic commits."""

from tensorvitals.samples.reading import Samples, load
from tensorvitals.samples.retention import Worst
from tensorvitals.samples.writing import Writer

__all__ = ["Samples", "Worst", "Writer", "load"]
