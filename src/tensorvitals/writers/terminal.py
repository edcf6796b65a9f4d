"""The writer that prints metrics on the terminal."""

from __future__ import annotations

import math
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Literal

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import SYSTEM
from tensorvitals.core.utils.formatting import printable
from tensorvitals.writers.base import RunInfo, Writer

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tensorvitals.writers.base import WriterOptions


class Terminal(Writer):
    """Prints a line of metrics for each step, each `every` steps, or each epoch.

    Names are sorted and values have five digits. Lines go above any tqdm bars. `system/*` is left
    out unless `include` matches it. Findings of severity "note" are printed too.

    Args:
        stream: "stdout" or "stderr".
        alarms: Also print warnings and errors, which the run already prints itself.
        **options: The options of `Writer`.

    Raises:
        vitals.Error: An argument is invalid.

    Example:
        ```python
        run = vitals.watch(model, optimizer, writers=[vitals.writers.Terminal(every=100)])
        ```
    """

    def __init__(
        self,
        *,
        stream: Literal["stdout", "stderr"] = "stdout",
        alarms: bool = False,
        **options: Unpack[WriterOptions],
    ) -> None:
        super().__init__(**options)
        if stream not in ("stdout", "stderr"):
            raise UsageError(f'stream takes "stdout" or "stderr", but got {stream!r}.')
        self.stream = stream
        self.alarms = alarms

    def takes(self, name: str) -> bool:
        return super().takes(name) and (self.include is not None or not name.startswith(SYSTEM))

    def open(self, run: RunInfo) -> None:
        is_alone = run.world_size == 1 or (self.ranks is not None and len(self.ranks) == 1)
        self._prefix = "" if is_alone else f"rank {run.rank}  "
        self._held: dict[str, float] = {}
        self._step = 0

    def write_metrics(self, step: int, values: dict[str, float], time: float) -> None:
        if not all(math.isfinite(self._held.get(name, 0)) for name in values):
            self.flush()  # print a buffered NaN before it is overwritten
        self._step = max(step, self._step) if self._held else step
        self._held.update(values)
        if self.every != "epoch":
            self.flush()

    def write_finding(self, finding: Finding) -> None:
        if self.alarms or not finding.is_alarm:
            self._print(f"{finding.severity}: {finding}".split("\n"))

    def end_epoch(self, epoch: int, step: int) -> None:
        self._print_held(f"epoch {epoch}  step {step}")

    def flush(self) -> None:
        if self._held:
            self._print_held(f"step {self._step}")

    def close(self, state: str) -> None:
        self.flush()

    def _print_held(self, label: str) -> None:
        held = self._held
        self._held = {}
        self._print(["  ".join([label, *(f"{name}: {held[name]:.5g}" for name in sorted(held))])])

    def _print(self, lines: list[str]) -> None:
        if (stream := getattr(sys, self.stream)) is None:
            return
        text = "".join(f"{self._prefix}{printable(line)}\n" for line in lines)
        encoding = getattr(stream, "encoding", None) or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        # Use tqdm only while it has bars: creating its lock sets multiprocessing's start method.
        tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
        has_bars = tqdm is not None and getattr(tqdm, "_instances", True)
        with tqdm.external_write_mode(file=stream) if tqdm and has_bars else nullcontext():
            stream.write(text)
            stream.flush()
