"""Decides when a deep profile begins and ends, and hands it to the store."""

import threading
from typing import TYPE_CHECKING, Any

from torch import nn

from tensorvitals.capture.eval_mode_calls import PendingCall
from tensorvitals.capture.hooks.optimizer import OptimizerHook
from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.step import Step
from tensorvitals.capture.watcher import Watcher
from tensorvitals.core.errors import UsageError
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.console import info, warn
from tensorvitals.pipeline.dispatcher import RecordDispatcher
from tensorvitals.profiling.request import ProfileRequest, check_steps
from tensorvitals.torch_internals import profiler

if TYPE_CHECKING:
    from tensorvitals.profiling.session import ProfileSession


class Profiler(StepListener):
    """Queues requests for deep profiles, and runs one `ProfileSession` at a time."""

    only_inspects = True

    def __init__(
        self, watcher: Watcher, dispatcher: RecordDispatcher, allow_in_process: bool
    ) -> None:
        self._watcher = watcher
        self._config = watcher.config
        self._dispatcher = dispatcher
        self._allow_in_process = allow_in_process
        # The script's requests join those of the command line, so a step checks only one queue.
        self.wanted: Any = dispatcher.writer.requests["profile"]
        self._session: ProfileSession | None = None
        self._request = ProfileRequest(0)
        self._earliest_next_step = 0

    def ask(self, steps: Any) -> None:
        """Queue a profile of the next `steps` steps, or of the steps that `steps` names."""
        request = check_steps(steps)
        step = self._dispatcher.step
        if request.first_step is not None and request.first_step < step:
            raise UsageError(
                f"Step {request.first_step} has passed: the run is at step {step}. "
                f"To profile the next steps, give how many, as in steps={request.steps}."
            )
        if request not in self.wanted.copy():
            self.wanted.append(request)

    def before_step(self, step: Step) -> None:
        if self.wanted and (due := self._take_due()) is not None:
            self._start(due)
        if self._session is not None:
            self._session.step_begins()
            step.is_profiled = True

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if self._session is not None:
            self._session.model_called(layer, inputs)

    def on_pending_begin(self, step: Step, call: PendingCall, inputs: Any) -> None:
        if self._session is not None:
            self._session.annotator.evaluation_begins()

    def on_gradients_checked(self, step: Step, optimizer: OptimizerHook | None) -> None:
        if self._session is not None and optimizer is not None:
            self._session.annotator.update_begins()

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        if self._session is not None:
            self._session.annotator.update_ends()

    def after_step(self, step: Step) -> None:
        if self._session is None:
            return
        # A step that was cut off stays out of the profile.
        if step.is_profiled and step.is_complete and self._session.thread == threading.get_ident():
            step.is_profiled = False  # an interrupt can repeat this event
            self._session.step_ends()
        if step.is_last or len(self._session.steps) == self._request.steps:
            self._finish()

    def on_close(self) -> None:
        self._finish()
        if any(isinstance(request, ProfileRequest) for request in self.wanted.copy()):
            info("The run has ended before the steps that were to be profiled.")
        self.wanted.clear()

    def _take_due(self) -> ProfileRequest | None:
        """Remove and return the request that should start at this step, if any."""
        step = self._dispatcher.step
        due = None
        # A span that the last profile saw open must close before the next, or torch would write
        # its end into freed memory.
        is_free = self._session is None and step >= self._earliest_next_step
        for _ in range(len(self.wanted)):
            item = self.wanted.popleft()
            request = item if isinstance(item, ProfileRequest) else self._take_request(item)
            if request is None:
                continue
            if is_free and due is None and (request.first_step or 0) <= step:
                due = request
            else:
                self.wanted.append(request)
        return due

    def _take_request(self, message: dict[str, Any]) -> ProfileRequest | None:
        """Acknowledge a request from the command line. Return None if it is refused."""
        payload = message["payload"]
        step = self._dispatcher.step
        answer = {"request": message["id"], "step": step, "refusal": self._refusal_reason()}
        try:
            request = ProfileRequest(
                check_steps(payload["steps"]).steps, payload["first_step"], message["id"]
            )
        except UsageError as error:
            answer["refusal"] = str(error)
        self._dispatcher.writer.add_event("answer", answer)
        if answer["refusal"] is None:
            return request
        info(f"A profile was asked for from outside, and is refused. {answer['refusal']}")
        return None

    def _refusal_reason(self) -> str | None:
        model = self._config.model_index.model
        if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            return "DataParallel runs the model on threads that torch.profiler does not follow."
        if self._session is None and profiler.is_in_use():
            return "The script's own torch.profiler is active, and there can be only one."
        return None

    def _start(self, request: ProfileRequest) -> None:
        from tensorvitals.profiling.session import ProfileSession

        step = self._dispatcher.step
        if (
            request.request_id is None and request.first_step is not None
        ):  # it names its last step too
            request = request._replace(steps=request.first_step + request.steps - step)
        if request.steps < 1:
            warn(f"step {request.first_step} is not profiled: it had begun, or followed a profile.")
            return
        if (reason := self._refusal_reason()) is not None:
            warn(f"no profile is taken at step {step}. {reason} All else is recorded.")
            return
        self._request = request
        self._session = ProfileSession(
            self._config, self._watcher, step, self._end_early, self._allow_in_process
        )
        # Emitted in advance, so that the rules know of the profile when they check these steps.
        self._dispatcher.add_fact(Fact("profiled", step, {"last_step": step + request.steps - 1}))

    def _end_early(self) -> None:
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
        self._earliest_next_step = self._dispatcher.step + 2
        try:
            session.stop()
            if session.thread != threading.get_ident():
                raise RuntimeError("only the thread that trains can stop torch.profiler")
            if not session.steps:
                info(f"No profile is kept: step {session.steps.start} was not profiled to its end.")
            else:
                self._dispatcher.writer.add_profile(session.result(self._request.request_id))
        except Exception as error:
            reraise_interrupt(error)
            warn(f"the profile is lost ({type(error).__name__}: {error}). All else is recorded.")
        finally:
            session.close()
