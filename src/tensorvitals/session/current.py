"""Gives the open run to code that was not passed it. Importing this loads no large library."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorvitals.capture.listener import StepListener
    from tensorvitals.session.run import Run


class NullRun:
    """Replaces `Run` when none is open. It is falsy, and discards whatever is logged."""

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


# Each open run adds a function that returns its handle. The newest is last.
open_runs: "dict[Any, Callable[[], Run]]" = {}
# Set by `tensorvitals audit`. Every `watch` then adds these, and allows every experiment.
audit_listeners: "list[StepListener]" = []
# Gives the text of token ids, if the user has asked to store the audit's example.
decode_example: Callable[[list[int]], list[str] | None] | None = None


def current() -> "Run | NullRun":
    """Return the newest open run, or a falsy stand-in that discards what is logged to it.

    Example:
        ```python
        def forward(self, x):
            vitals.current().log(gate=self.gate.mean())
        ```
    """
    newest = list(open_runs.values())[-1:]
    return newest[0]() if newest else NullRun()
