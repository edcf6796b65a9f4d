"""The events of a training step, and the one guard through which listeners receive them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

if TYPE_CHECKING:
    from tensorvitals.capture.backends import Number
    from tensorvitals.capture.eval_mode_calls import PendingCall
    from tensorvitals.capture.hooks.optimizer import OptimizerHook
    from tensorvitals.capture.model_index import Layer
    from tensorvitals.capture.step import Step
    from tensorvitals.core.nonfinite_event import NonFiniteEvent

T = TypeVar("T")
Handler = Callable[..., None]


class StepListener:
    """Receives the events of a training. Override the events that you need; the rest cost nothing.

    An ordinary step emits, in this order:

        before_step, on_step_begin
        on_forward_begin, on_module_call, on_forward_end            (for each micro-batch)
        before_backward, on_backward_begin, on_backward_end, after_backward        (likewise)
        before_update, on_gradients_ready, on_gradients_checked     (for each optimizer)
        after_update, on_update_end, on_update_checked              (likewise)
        on_step_end, after_step                                     (when the next step begins)

    Events come in every step, so a listener that measures should test `step.recorded`. `inputs`
    is always `(args, kwargs)`. An exception in a listener costs one warning, and the other
    listeners still run.

    Attributes:
        only_inspects: The listener has no work in a *routine* step: one that inspects no loss,
            takes no details, and is neither dumped nor profiled. There it may be left out of the
            events above that follow `on_step_begin`, so that it costs nothing.
    """

    only_inspects: ClassVar[bool] = False

    def before_step(self, step: Step) -> None:
        """A step is about to begin. A listener may still call `step.record`."""

    def on_due_step(self, step: Step) -> None:
        """Follows `before_step` once `Listeners.due_at` is reached. It may call `set_paused`."""

    def on_step_begin(self, step: Step) -> None:
        """The step has begun, and its first forward has not run yet."""

    def on_step_end(self, step: Step) -> None:
        """The step is over, and its rows are still open. An interrupt can repeat this event."""

    def after_step(self, step: Step) -> None:
        """The step's rows have been emitted. An interrupt can repeat this event."""

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        """The script is calling the model, or `layer` of it, to train."""

    def wants_module(self, layer: Layer) -> bool:
        """Return whether to receive `on_module_call` for a layer. It is asked once per layer."""
        return False

    def on_module_call(self, step: Step, layer: Layer, inputs: Any, output: Any) -> None:
        """A layer chosen by `wants_module` has returned, in a recorded forward.

        The forward may be training, validation or pending: `ModuleCallStack.mode` says which.
        """

    def on_forward_end(self, step: Step, output: Any) -> None:
        """The training forward has returned. `output` is None if it raised."""

    def before_backward(self, step: Step, roots: Any) -> None:
        """The loss is complete. `roots` is what `backward` was called on."""

    def on_backward_begin(self, step: Step, roots: Any, loss_nodes: list[Any]) -> None:
        """Backward is about to run. `loss_nodes` are the nodes between `roots` and the model."""

    def on_backward_end(self, step: Step) -> None:
        """Backward has returned. The gradients are not yet clipped or unscaled."""

    def after_backward(self, step: Step) -> None:
        """All work that follows a backward is done."""

    def before_update(self, step: Step, optimizer: OptimizerHook) -> None:
        """`optimizer.step()` was called. With a closure, the gradients do not exist yet.

        The gradients carry the loss scale `optimizer.gradient_scale()`.
        """

    def on_gradients_ready(
        self, step: Step, optimizer: OptimizerHook | None, is_last: bool
    ) -> None:
        """The gradients are final, and the weights are still those that produced them.

        `is_last` is true for the optimizer that ends the step. If no optimizer is watched, this
        follows every backward, with None.
        """

    def on_gradients_checked(self, step: Step, optimizer: OptimizerHook | None) -> None:
        """The statistics so far have been read and checked. The fault policy may raise here.

        In a routine step on a device, that holds only if `step.may_be_stopped`.
        """

    def after_update(self, step: Step, optimizer: OptimizerHook, was_skipped: Number) -> None:
        """`optimizer.step()` has returned. `was_skipped` is nonzero if it was a forced no-op."""

    def on_update_end(self, step: Step, optimizer: OptimizerHook) -> None:
        """The optimizer has stepped, or a GradScaler has decided not to step it."""

    def on_update_checked(self, step: Step) -> None:
        """Every listener has seen the update. The fault policy may raise here."""

    # Calls that are not, or not yet, known to be training.

    def on_call_begin(self, inputs: Any) -> None:
        """The script is calling the model, for any purpose. The call may end the open step."""

    def on_call_end(self, output: Any) -> None:
        """The script's call has returned. `output` is None if it raised."""

    def on_eval_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        """The call is validation, or is treated as such while it is pending."""

    def on_eval_end(self, step: Step, layer: Layer, inputs: Any) -> None:
        """A recorded call without gradients has returned."""

    def on_pending_begin(self, step: Step, call: PendingCall, inputs: Any) -> None:
        """The call is in eval mode with gradients enabled, so it may turn out to be training."""

    def on_pending_end(self, step: Step, output: Any) -> None:
        """The pending call has returned."""

    def on_pending_confirmed(self, step: Step, call: PendingCall) -> None:
        """A backward or an update has shown that an earlier pending call was training."""

    def on_step_began_early(self, step: Step) -> None:
        """The forward that began the step, in eval mode, has turned out to be validation."""

    def on_input_backward(self, step: Step, roots: Any) -> None:
        """A backward is about to run only for an input's gradient, as for a saliency map."""

    def on_other_backward(self, step: Step, roots: Any) -> None:
        """A backward that does not train this model is about to run."""

    # Events for timing.

    def on_work_begin(self, ends_step: bool, in_closure: bool, saw_forward: bool) -> None:
        """A wait, as for data, is over. Unless `saw_forward`, a forward that no hook saw ran."""

    def on_buffer_sync(self, ends_step: bool) -> None:
        """DDP is about to broadcast buffers before a training forward."""

    def on_pause_begin(self) -> None:
        """What follows does not train this model: validation, a save, or another model."""

    def on_pause_end(self) -> None:
        """The validation forward, or the other model's backward, has returned."""

    def on_audit_begin(self) -> None:
        """The audit's experiments are about to hold up the step."""

    def on_audit_end(self) -> None:
        """The experiments are over."""

    # Faults and changes.

    def on_no_output(self) -> None:
        """A module has returned None, as each module does that an exception passes through."""

    def on_backward_error(self, roots: Any) -> None:
        """Backward has raised. The exception is being handled."""

    def on_nonfinite(self, step_number: int, event: NonFiniteEvent) -> None:
        """The detector has found NaN or Inf."""

    def on_eval_nonfinite(self, call: tuple[str, Any] | None) -> None:
        """That NaN was in validation. `call` is the layer's name and inputs, if still known."""

    def on_step_overdue(self, step: Step) -> None:
        """A step with NaN or Inf has stayed open for long, as in a loop that skips bad batches."""

    def on_release_memory(self) -> None:
        """The batches held so far should be dropped: memory ran out, or they were validation."""

    def on_model_change(self) -> None:
        """Modules, parameters or buffers were added, removed or replaced."""

    def before_state_access(self) -> None:
        """Some module is about to be saved, copied or loaded."""

    def on_state_loaded(self, step: Step) -> None:
        """Weights or an optimizer's state were loaded since the previous step.

        `step` is the first to use them, and its `on_step_begin` is still to come. A loop that swaps
        in averaged weights, or copies them to a target network, emits this again and again.
        """

    def before_close(self, step: Step, error: BaseException | None) -> None:
        """The run is closing, because of `error` if any. The last step is still open."""

    def on_close(self) -> None:
        """The last step is recorded and the hooks are removed. An interrupt can repeat this."""

    def after_close(self) -> None:
        """The run is closed, and the rules have produced their last findings."""


_NOT_EMITTED = ("only_inspects", "wants_module", "on_module_call")
_EVENTS = [name for name in vars(StepListener) if name[0] != "_" and name not in _NOT_EMITTED]
_WITHIN_A_STEP = {
    *("on_forward_begin", "on_forward_end"),
    *("before_backward", "on_backward_begin", "on_backward_end", "after_backward"),
    *("before_update", "on_gradients_ready", "on_gradients_checked"),
    *("after_update", "on_update_end", "on_update_checked"),
    *("on_step_end", "after_step"),
}


class Listeners(StepListener):
    """An ordered list of listeners. Calling an event on it calls every listener that overrides it.

    `on_error` receives what a listener raises, and raises it again if it is the user's.
    """

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._all: list[StepListener] = []
        self._handlers: dict[str, dict[StepListener, Handler]] = {event: {} for event in _EVENTS}
        self._by_event: dict[str, list[StepListener]] = {event: [] for event in _EVENTS}
        self._in_routine: dict[str, list[Handler]] = {event: [] for event in _EVENTS}
        self._paused: set[StepListener] = set()
        # For each layer that a listener wants: the list that its hook has, and all who want it.
        self._of_layers: dict[StepListener, list[tuple[list[Handler], list[StepListener]]]] = {}
        self._on_error = on_error
        self.due_at = math.inf  # the number of the step from which `on_due_step` is emitted
        self.is_routine = False  # the open step is known to be a routine step
        for event, listeners in self._by_event.items():
            setattr(self, event, self._emitter(event, listeners, self._in_routine[event]))

    def extend(self, listeners: Iterable[StepListener]) -> None:
        for listener in listeners:
            self._all.append(listener)
            for event in _EVENTS:
                if getattr(type(listener), event) is not getattr(StepListener, event):
                    self._handlers[event][listener] = getattr(listener, event)
        for event in _EVENTS:
            self._subscribe(event)

    def set_paused(self, listener: StepListener, is_paused: bool) -> None:
        """Leave a listener out of the events within a step, or take it back in, between steps."""
        if is_paused == (listener in self._paused):
            return
        self._paused ^= {listener}
        for event in _WITHIN_A_STEP:
            if listener in self._handlers[event]:
                self._subscribe(event)
        for handlers, interested in self._of_layers.get(listener, ()):
            handlers[:] = [one.on_module_call for one in interested if one not in self._paused]

    def find(self, kind: type[T]) -> T:
        """Return the first listener of a class."""
        return next(listener for listener in self._all if isinstance(listener, kind))

    def methods(self) -> list[tuple[object, str]]:
        """Return each listener with each event that it overrides."""
        return [(one, event) for event, listeners in self._handlers.items() for one in listeners]

    def module_handlers(self, layer: Layer) -> list[Handler]:
        """Return the handlers of `on_module_call` for a layer. `set_paused` updates the list."""
        interested = []
        for listener in self._all:
            try:
                if listener.wants_module(layer):
                    interested.append(listener)
            except BaseException as error:
                self._on_error(error)
        handlers: list[Handler] = [o.on_module_call for o in interested if o not in self._paused]
        for listener in interested:
            self._of_layers.setdefault(listener, []).append((handlers, interested))
        return handlers

    def _subscribe(self, event: str) -> None:
        listeners = list(self._handlers[event])
        in_routine = listeners
        if event in _WITHIN_A_STEP:
            listeners = [one for one in listeners if one not in self._paused]
            in_routine = [one for one in listeners if not one.only_inspects]
        self._by_event[event][:] = listeners
        self._in_routine[event][:] = map(self._handlers[event].__getitem__, in_routine)

    def _emitter(
        self, event: str, listeners: list[StepListener], in_routine: list[Handler]
    ) -> Handler:
        handler_of = attrgetter(event)

        def emit(*args: Any) -> None:
            # In other steps the methods are looked up again, because the profiler wraps them.
            for handler in in_routine if self.is_routine else map(handler_of, listeners):
                try:
                    handler(*args)
                except BaseException as error:
                    self._on_error(error)

        return emit
