"""Decides when a deep profile begins and ends, and hands it to the store."""

import threading
from typing import TYPE_CHECKING, Any

from torch import nn

from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.protocols import Watched
from tensorvitals.core.errors import UsageError
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.console import info, warn
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.profiling.request import ProfileRequest, check_steps
from tensorvitals.torch_internals import profiler

if TYPE_CHECKING:
    from tensorvitals.profiling.session import ProfileSession


class Profiler:
    def __init__(
        self, plan: WatchConfig, dispatcher: RecordDispatcher, allow_in_process: bool
    ) -> None:
        self._plan = plan
        self._dispatcher = dispatcher
        self._allow_in_process = allow_in_process
        # What comes from the script waits here too, so that a step has only one thing to look at.
        self.wanted: Any = dispatcher.writer.requests["profile"]
        self._session: ProfileSession | None = None
        self._wish = ProfileRequest(0)
        self._free_from = 0

    def ask(self, steps: Any) -> None:
        wish = check_steps(steps)
        step = self._dispatcher.step
        if wish.first_step is not None and wish.first_step < step:
            raise UsageError(
                f"Step {wish.first_step} has passed: the run is at step {step}. "
                f"To profile the next steps, give how many, as in steps={wish.steps}."
            )
        if wish not in self.wanted.copy():
            self.wanted.append(wish)

    def step_begins(self, watched: Watched) -> bool:
        """Return whether this step is profiled."""
        due = self._take_due()
        if self._session is None and due is not None:
            self._start(due, watched)
        if self._session is not None:
            self._session.step_begins()
        return self._session is not None

    def model_called(self, layer: Layer, inputs: Any) -> None:
        if self._session is not None:
            self._session.model_called(layer, inputs)

    def evaluation_begins(self) -> None:
        if self._session is not None:
            self._session.marks.evaluation_begins()

    def update_begins(self) -> None:
        if self._session is not None:
            self._session.marks.update_begins()

    def update_ends(self) -> None:
        if self._session is not None:
            self._session.marks.update_ends()

    def step_ends(self) -> None:
        if self._session is not None and self._session.thread == threading.get_ident():
            self._session.step_ends()
            if len(self._session.steps) == self._wish.steps:
                self._finish()

    def close(self) -> None:
        self._finish()
        if any(isinstance(wish, ProfileRequest) for wish in self.wanted.copy()):
            info("The run has ended before the steps that were to be profiled.")
        self.wanted.clear()

    def _take_due(self) -> ProfileRequest | None:
        step = self._dispatcher.step
        due = None
        # A span that the last profile saw open must close before the next, or torch would write
        # its end into freed memory.
        is_free = self._session is None and step >= self._free_from
        for _ in range(len(self.wanted)):
            item = self.wanted.popleft()
            if (
                wish := item if isinstance(item, ProfileRequest) else self._take_request(item)
            ) is None:
                continue
            if is_free and due is None and (wish.first_step or 0) <= step:
                due = wish
            else:
                self.wanted.append(wish)
        return due

    def _take_request(self, request: dict[str, Any]) -> ProfileRequest | None:
        payload = request["payload"]
        step = self._dispatcher.step
        answer = {"request": request["id"], "step": step, "refusal": self._obstacle()}
        try:
            wish = ProfileRequest(
                check_steps(payload["steps"]).steps, payload["first_step"], request["id"]
            )
        except UsageError as error:
            answer["refusal"] = str(error)
        self._dispatcher.writer.add_event("answer", answer)
        if answer["refusal"] is None:
            return wish
        info(f"A profile was asked for from outside, and is refused. {answer['refusal']}")
        return None

    def _obstacle(self) -> str | None:
        model = self._plan.model_index.model
        if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            return "DataParallel runs the model on threads that torch.profiler does not follow."
        if self._session is None and profiler.is_in_use():
            return "The script's own torch.profiler is active, and there can be only one."
        return None

    def _start(self, wish: ProfileRequest, watched: Watched) -> None:
        from tensorvitals.profiling.session import ProfileSession

        step = self._dispatcher.step
        if wish.request is None and wish.first_step is not None:  # it names its last step too
            wish = wish._replace(steps=wish.first_step + wish.steps - step)
        if wish.steps < 1:
            warn(f"step {wish.first_step} is not profiled: it had begun, or followed a profile.")
            return
        if (obstacle := self._obstacle()) is not None:
            warn(f"no profile is taken at step {step}. {obstacle} All else is recorded.")
            return
        self._wish = wish
        self._session = ProfileSession(
            self._plan, watched, step, self._give_way, self._allow_in_process
        )
        # Said beforehand, so that the rules know of it by the time that they judge these steps.
        self._dispatcher.add_fact(Fact("profiled", step, {"last_step": step + wish.steps - 1}))

    def _give_way(self) -> None:
        warn(
            f"the profile ends early, at step {self._dispatcher.step}, because the script "
            "starts its own torch.profiler. The whole steps so far are kept."
        )
        self._finish()

    def _finish(self) -> None:
        session = self._session
        self._session = None
        if session is None:
            return
        self._free_from = self._dispatcher.step + 2
        try:
            session.stop()
            if session.thread != threading.get_ident():
                raise RuntimeError("only the thread that trains can stop torch.profiler")
            if not session.steps:
                info(f"No profile is kept: step {session.steps.start} was not profiled to its end.")
            else:
                self._dispatcher.writer.add_profile(session.result(self._wish.request))
        except Exception as error:
            reraise_interrupt(error)
            warn(f"the profile is lost ({type(error).__name__}: {error}). All else is recorded.")
        finally:
            session.close()
