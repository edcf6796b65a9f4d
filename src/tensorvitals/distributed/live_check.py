"""Compares the ranks during training, on a background thread of one rank."""

import threading
import time
from collections.abc import Callable

from tensorvitals.core.findings import Finding
from tensorvitals.core.utils.console import warn
from tensorvitals.distributed.compare_ranks import RankComparison, step_windows
from tensorvitals.store import RunReader, RunWriter

_PERIOD_SECONDS = 1.0
_MAX_CPU_FRACTION = 0.002  # of one core, however many ranks there are
_WINDOWS_PER_CHECK = 4
_CLOSE_SECONDS = 10.0


class CrossRankMonitor:
    """Periodically compares the ranks that share this disk. Readers of the run compare the rest."""

    def __init__(
        self, writer: RunWriter, comparison: RankComparison, report: Callable[[Finding], object]
    ) -> None:
        self._writer = writer
        self._comparison = comparison
        self._report = report
        self._next_step = writer.first_step
        self._is_closing = threading.Event()
        self._runs_final_check = False
        self._thread = threading.Thread(target=self._run, name="tensorvitals-ranks", daemon=True)
        self._thread.start()

    def stop(self, after_final_check: bool) -> None:
        if after_final_check:
            self._writer.flush()
        self._runs_final_check = after_final_check
        self._is_closing.set()
        if after_final_check:
            self.join()

    def join(self) -> None:
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        pause = _PERIOD_SECONDS
        is_last = False
        while not is_last:
            is_last = self._is_closing.wait(pause)
            if is_last and not self._runs_final_check:
                return
            started = time.thread_time()
            try:
                self._check()
            except OSError:
                pass  # the run writer reports disk problems
            except Exception as error:
                warn(
                    f"comparing the ranks failed with {error!r}, and is left to whoever reads the "
                    "run. Training and recording continue."
                )
                return
            pause = max((time.thread_time() - started) / _MAX_CPU_FRACTION, _PERIOD_SECONDS)

    def _check(self) -> None:
        reader = RunReader(self._writer.path, warn=False)
        if new := step_windows(reader, self._next_step):
            self._next_step = new[-1].stop
            for finding in self._comparison.check_windows(reader, new, False, _WINDOWS_PER_CHECK):
                self._report(finding)
