"""How the model is spread over ranks, and what cannot be seen under each way of spreading it."""

from collections.abc import Iterator

from tensorvitals.capture.inventory import Inventory


def gaps(inventory: Inventory) -> Iterator[tuple[str, str | None, str]]:
    """Yield the name, signal and reason of each thing that is not covered."""
    yield from ()
