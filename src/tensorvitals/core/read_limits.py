"""Size limits for untrusted input files. Each is far above real use."""

from typing import NamedTuple


class LimitError(ValueError):
    """A file exceeds a limit. The caller adds the file's name, and raises or warns."""


class Limit(NamedTuple):
    """The largest allowed amount of something, with the words for its error message."""

    most: int
    unit: str
    what: str

    def check(self, amount: int) -> None:
        if amount > self.most:
            raise LimitError(self.excess)

    @property
    def excess(self) -> str:
        return f"{self.what} is over the limit of {self.most:,} {self.unit}"


TEXT = Limit(2**30, "bytes", "its size")
SETTINGS = Limit(2**18, "bytes", "its size")
RECORD = Limit(2**29, "bytes", "a record")
UNPACKED = Limit(2**30, "bytes", "the unpacked size")
PICTURE = Limit(80_000_000, "pixels", "an image")  # Pillow itself warns from 89 million
NESTING = Limit(100, "levels", "the nesting")
NAME = Limit(2_000, "characters", "a name")
DIMENSIONS = Limit(32, "dimensions", "a shape")  # as in NumPy 1
ARRAY_HEADER = Limit(10_000, "bytes", "the header")  # as in NumPy
EDGES = Limit(5_000_000, "edges", "the graph")
FIELD_WIDTH = Limit(30_000, "characters", "a placeholder")  # Linux allows an argument 128 KiB
