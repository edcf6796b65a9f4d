"""The open run, for code that was not handed it. Importing this costs next to nothing."""

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorvitals.session.run import Run


class NullRun:
    """Stands in where there is no run. It is false, and what is logged to it goes nowhere."""

    path = None
    step = 0
    epoch = 0

    @property
    def findings(self) -> list[Any]:
        return []

    def log(
        self, values: Mapping[str, Any] | None = None, /, step: int | None = None, **more: Any
    ) -> None:
        pass

    def log_samples(
        self,
        name: str,
        mapping: Mapping[str, Any] | None = None,
        /,
        *,
        keep: object = None,
        step: int | None = None,
        **fields: Any,
    ) -> None:
        pass

    def end_epoch(self) -> None:
        pass

    def set_sample_ids(self, ids: Iterable[int | str]) -> None:
        pass

    def dump_next(self, names: object = None, *, signals: object = None) -> None:
        pass

    def latest(self, name: str) -> None:
        return None

    def history(self, name: str) -> list[tuple[int, float]]:
        return []

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def __bool__(self) -> bool:
        return False


def current() -> "Run | NullRun":
    """Return the run that was opened last and is still open, or else one that does nothing."""
    runs = sys.modules.get("tensorvitals.session.run")
    return (hasattr(runs, "newest") and runs and runs.newest()) or NullRun()
