"""A thread that times how long a run has made no progress, at no cost to the training thread."""

import os
import statistics
import threading
import time
from collections import deque

from tensorvitals.core.records import Fact
from tensorvitals.core.utils.console import info, warn
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.pipeline.watchdog import stacks
from tensorvitals.pipeline.watchdog.positions import PositionExchange
from tensorvitals.pipeline.watchdog.stacks import Stack
from tensorvitals.rules.stall import SLOW_ACTIVITIES, Position, Stall

_FIRST_STEPS = 3
_MAX_STALLS = 20
_STOP_SECONDS = 1.0  # it may be waiting for a disk, or for a lock that the closing thread holds


class Watchdog:
    """Polls the run's progress, and records a `stall` fact when there has been none for too long.

    Its clocks add up capped intervals between polls, so time spent suspended is not counted.
    """

    def __init__(self, dispatcher: RecordDispatcher, rule: Stall) -> None:
        self._dispatcher = dispatcher
        self._rule = rule
        self._positions = PositionExchange(dispatcher)
        self._loop = stacks.TrainingLoop()
        self._starter = threading.current_thread()
        self._interval = min(max(rule.seconds / 20, 0.01), 1.0)
        self._first_step = dispatcher.step
        self._step = self._first_step
        self._rows = b""
        self._stack: Stack = []
        self._resting_stack: Stack = []
        self._since_step = 0.0
        self._quiet = 0.0  # since a step ended, a layer ran or a metric was logged
        self._motionless = 0.0  # since the training thread's stack changed
        self._since_check = 0.0
        # The value of `_quiet` up to which another rank's work explains the wait.
        self._excused_until = 0.0
        self._step_seconds: deque[float] = deque(maxlen=31)
        self._longest_pause = 0.0
        self._stall: Fact | None = None
        self._stalls = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensorvitals-stalls", daemon=True)
        self._thread.start()

    def stop(self, has_finished: bool) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_STOP_SECONDS)
        if has_finished or self._dispatcher.step != self._step:
            self._end_stall(self._quiet)

    def _run(self) -> None:
        last = time.monotonic()
        try:
            while not self._stopped.wait(self._interval):
                now = time.monotonic()
                self._poll(min(now - last, 3 * self._interval))
                last = now
        except Exception as error:
            warn(f"stall detection failed ({error!r}) and stops. Training and recording continue.")

    def _poll(self, elapsed: float) -> None:
        self._since_step += elapsed
        self._since_check += elapsed
        self._quiet += elapsed
        self._motionless += elapsed
        if (step := self._dispatcher.step) != self._step:
            self._on_step(step)
        elif (rows := self._dispatcher.open_rows()) != self._rows:
            self._rows = rows
            self._on_progress()
        stack = stacks.of_training_thread(self._starter)
        # One different sample is not movement: a wait with a timeout wakes up periodically.
        if self._resting_stack not in (stack, self._stack):
            self._resting_stack = stack
            self._motionless = 0.0
        self._stack = stack
        seconds = self._rule.seconds
        if self._since_step >= seconds / 2 and self._since_check >= seconds / 8:
            self._since_check = 0.0
            self._check_for_stall()

    def _on_step(self, step: int) -> None:
        # A step has ended since the last poll, so the stack that poll saw was part of training.
        if self._step != self._first_step:
            self._loop.add(self._stack)
        self._step_seconds.append(self._since_step / max(step - self._step, 1))
        self._on_progress()
        self._step = step
        self._since_step = 0.0
        self._positions.withdraw()

    def _on_progress(self, ago: float = 0.0) -> None:
        pause = self._quiet - ago
        if not self._is_starting():
            self._longest_pause = max(self._longest_pause, pause)
        self._end_stall(pause)
        self._quiet = ago
        self._excused_until = 0.0

    def _check_for_stall(self) -> None:
        rule = self._rule
        if self._is_paused():
            self._quiet = 0.0
            self._excused_until = 0.0
            self._positions.publish(self._position("paused"))
            return
        logged_at = self._dispatcher.logged_at
        ago = None if logged_at is None else time.monotonic() - logged_at
        if ago is not None and ago < self._quiet - rule.seconds / 8:
            self._on_progress(ago)
        own = self._position(self._activity())
        self._positions.publish(own)
        limit = self._limit()
        patience = limit * rule.patience
        if self._quiet < (
            patience if own["doing"] in SLOW_ACTIVITIES else self._excused_until + limit
        ):
            return
        if not self._should_report(own):
            return
        others = self._positions.of_others()
        activities = {other["doing"] for other in others}
        if "paused" in activities or (
            self._quiet < patience and not activities.isdisjoint(SLOW_ACTIVITIES)
        ):
            self._excused_until = self._quiet
        else:
            self._report(own, others)

    def _is_starting(self) -> bool:
        return self._step - self._first_step < _FIRST_STEPS

    def _is_paused(self) -> bool:
        return stacks.waits_for_input(self._stack) or (
            stacks.is_interactive() and not self._is_training()
        )

    def _is_training(self) -> bool:
        return self._dispatcher.running_module() is not None or self._loop.contains(self._stack)

    def _activity(self) -> str:
        if self._quiet < self._rule.seconds / 2:
            return "moving"
        if work := stacks.slow_work(self._stack):
            return work
        if self._is_starting():
            return "starting"
        if not self._is_training():
            return "elsewhere"
        return "stuck" if self._motionless >= self._rule.seconds / 2 else "busy"

    def _usual_step_seconds(self) -> float | None:
        return statistics.median_low(self._step_seconds) if self._step_seconds else None

    def _limit(self) -> float:
        rule = self._rule
        usual = 0.0 if self._is_starting() else self._usual_step_seconds() or 0.0
        return max(rule.seconds, rule.factor * usual, rule.pause_factor * self._longest_pause)

    def _position(self, doing: str) -> Position:
        position = {"rank": self._dispatcher.rank, "pid": os.getpid(), "step": self._step}
        if doing in ("moving", "paused"):
            return position | {"doing": doing}
        stack_frame = stacks.innermost_user_frame(self._stack)
        return position | {
            "doing": doing,
            "module": self._dispatcher.running_module(),
            "waits_in": stacks.waits_in(self._stack),
            "source": stack_frame and stack_frame.source,
            "text": stack_frame and stack_frame.text,
        }

    def _should_report(self, own: Position) -> bool:
        if self._stall is None:
            return self._stalls < _MAX_STALLS
        # A thread that seemed busy may have become stuck since.
        return bool(own["doing"] == "stuck" and self._stall.data["own"]["doing"] != "stuck")

    def _report(self, own: Position, others: list[Position]) -> None:
        earlier = self._stall
        data = {
            "seconds": self._quiet,
            "usual": self._usual_step_seconds(),
            "where": earlier.data["where"] if earlier else own.get("module") or "",
            "own": own,
            "others": others,
            "file": self._positions.events_file(),
            "stacks": stacks.of_every_thread(),
        }
        if not self._stopped.is_set() and self._dispatcher.step == self._step:
            self._stalls += earlier is None
            self._stall = Fact("stall", self._step, data)
            self._dispatcher.add_fact(self._stall)

    def _end_stall(self, seconds: float) -> None:
        stall = self._stall
        self._stall = None
        if stall is not None:
            published = self._dispatcher.findings.get(("stall", stall.step, stall.data["where"]))
            self._dispatcher.add_fact(Fact("stall_ended", stall.step, {"seconds": seconds}))
            if published is not None and published.is_alarm:
                info(f"the stall at step {stall.step} is over, and the run continues.")
