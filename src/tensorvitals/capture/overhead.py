"""Records the time that watching takes, with one-off work apart from that of every step."""

from time import perf_counter

from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step

# These inspect the loss and take histograms far more often than the later ones.
FIRST_STEPS = 66
# PyTorch's work of calling a hook cannot be timed from inside it. This estimate is from the
# benchmark's hooks that do nothing.
_SECONDS_TO_CALL_A_HOOK = 10e-6


class OverheadMeter(StepListener):
    """Reports the totals once a second, and once more as they stood after the first steps."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps = 0
        self._began_at = 0.0
        self._reported_at = 0.0
        self._audit_began_at = 0.0

    def before_step(self, step: Step) -> None:
        self._steps += 1
        self._began_at = self._began_at or perf_counter()

    def after_step(self, step: Step) -> None:
        if self._steps == FIRST_STEPS or perf_counter() - self._reported_at > 1:
            self._report()

    def on_audit_begin(self) -> None:
        self._audit_began_at = perf_counter()

    def on_audit_end(self) -> None:
        self._recorder.one_off_seconds["audit"] += perf_counter() - self._audit_began_at

    def on_close(self) -> None:
        self._report()

    def _report(self) -> None:
        self._reported_at = perf_counter()
        if not self._steps:
            return
        recorder = self._recorder
        one_off = dict(recorder.one_off_seconds)
        apart = sum(one_off.values())
        timed = recorder.seconds + recorder.accumulator.seconds - recorder.freeing_seconds - apart
        calls = recorder.hook_calls + recorder.accumulator.calls
        totals = {
            "steps": self._steps,
            "wall_seconds": self._reported_at - self._began_at - apart,
            "hook_seconds": max(timed, 0.0) + calls * _SECONDS_TO_CALL_A_HOOK,
        }
        recorder.sink.add_cost(totals, one_off, self._steps == FIRST_STEPS)
