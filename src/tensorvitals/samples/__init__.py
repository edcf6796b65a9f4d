"""A store for examples with any fields: Parquet files in a folder, with atomic commits."""

from tensorvitals.samples.reading import Samples, load
from tensorvitals.samples.retention import Worst
from tensorvitals.samples.writing import Writer

__all__ = ["Samples", "Worst", "Writer", "load"]
