"""A page of one category: from a million samples, against 100,000."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.pairs import Ratio, ratio_of_totals, time_pairs
from tensorvitals.samples import Writer, load

LIMIT = 2
SMALL, LARGE = 100_000, 1_000_000
CLASSES, PAGE, PAIRS = 100, 50, 200
_BATCH = 50_000


def write(path: Path, count: int) -> None:
    random = np.random.default_rng(0)
    with Writer(path) as writer:
        for start in range(0, count, _BATCH):
            writer.add_batch(
                id=np.arange(start, start + _BATCH),
                label=random.integers(CLASSES, size=_BATCH),
                loss=random.random(_BATCH, np.float32),
                image=random.integers(256, size=(_BATCH, 16, 16), dtype=np.uint8),
            )


def pager(path: Path) -> Callable[[], None]:
    """Each call opens the store anew, and reads all fields of any full page of any category."""
    random, counts = np.random.default_rng(1), load(path).categories("label")

    def read_page() -> None:
        label = int(random.integers(CLASSES))
        number = int(random.integers(counts[label] // PAGE))
        rows = load(path).where(label=label).page(number, PAGE)
        assert [row["label"] for row in rows] == [label] * PAGE

    return read_page


def measure() -> tuple[Ratio, float]:
    """Return the large store's time ÷ the small one's, and the small one's seconds for a page."""
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small"), Path(folder, "large")
        write(small, SMALL)
        write(large, LARGE)
        seconds = time_pairs(pager(small), pager(large), PAIRS)
    return ratio_of_totals(seconds), float(np.mean(seconds, axis=0)[0])
