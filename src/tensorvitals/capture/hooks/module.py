"""The forward hooks on each module. This is the hot path."""

import functools
import sys
from time import perf_counter
from types import FrameType
from typing import Any, Protocol

from torch import Tensor, nn
from torch.compiler import is_compiling

from tensorvitals.capture.backends import TensorSummary
from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.hooks import compiled_ops, hidden
from tensorvitals.capture.hooks.call_stack import (
    EVAL,
    IGNORE,
    LAYER,
    PENDING,
    REPEAT,
    THREAD,
    TRAIN,
    ModuleCallStack,
    summarize_inputs,
)
from tensorvitals.capture.hooks.tensor_grad import GradientHook
from tensorvitals.capture.listener import Listeners
from tensorvitals.capture.model_facts import ModelFactCollector
from tensorvitals.capture.model_index import Layer, join
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step_machine import StepMachine
from tensorvitals.stats.accumulator import OutputShortcut
from tensorvitals.torch_internals import silences_hook_errors
from tensorvitals.torch_internals.dynamo import count_hook_trace, never_compiled
from tensorvitals.torch_internals.pytree import tensor_leaves

_RECORDED = (TRAIN, EVAL, PENDING)
# Stands for the keyword arguments of a call in a compiled graph, where only flat tensors are known.
_IN_GRAPH: dict[str, Any] = {}
# If the run is closed while torch goes through a module's hooks, torch still calls ours, but
# without the keyword arguments. Their last parameter then has this default.
_REMOVED: Any = object()


class HookContext(Protocol):
    """The parts of `Watcher` that module hooks use."""

    calls: ModuleCallStack
    config: WatchConfig
    detector: NonFiniteDetector
    facts: ModelFactCollector
    hook_key: int
    listeners: Listeners
    recorder: Recorder
    steps: StepMachine

    def choose_backend(self, activation: Tensor) -> None: ...


class ModuleHook:
    """Records the inputs and outputs of one module, and hooks their gradients.

    An outermost call, which is one that the script makes, is also reported to the step machine.
    """

    def __init__(self, layer: Layer, context: HookContext, attributes: list[str]) -> None:
        self.layer = layer
        self.ran = False
        self.returned_tensors = False
        self.gradients: dict[tuple[str, int], GradientHook] = {}
        self._context = context
        self._calls = context.calls
        self._recorder = context.recorder
        self._attributes = attributes
        self._on_call = context.listeners.module_handlers(layer)
        # Set once it is known that recording the output needs nothing else.
        self._shortcut: OutputShortcut | None = None
        self._add_output = context.recorder.accumulator.add_output
        self.found_attributes: set[str] = set()
        self._series: dict[tuple[str, int, str], int] = {}
        # Containers have no units. A child without weights, such as the surrogate function of a
        # spiking neuron, does not make its parent a container.
        self._has_units = not any(
            any(True for _ in c.parameters()) for c in layer.module.children()
        )

        signals = context.config.settings.signals
        self._takes_output = layer.selected and "output" in signals
        self._takes_output_grad = layer.selected and "output_grad" in signals
        self._takes_input = layer.selected and context.config.settings.inputs_of_layers
        self._takes_input_grad = layer.selected and "input_grad" in signals
        self._is_encoder_layer = isinstance(layer.module, nn.TransformerEncoderLayer)
        self._has_entry_work = self._takes_input or self._takes_input_grad or self._is_encoder_layer
        self._is_plain_child = bool(layer.name) and not self._has_entry_work
        self._token = (
            compiled_ops.register(self) if context.config.settings.inside_compiled else None
        )
        self.handle = hidden.HiddenHooks(layer.module, context.hook_key, self.before, self.after)

    def remove(self) -> None:
        self.handle.remove()
        if self._token is not None:
            compiled_ops.unregister(self._token)
        if self._is_encoder_layer:
            hidden.release_fast_path(self.layer.module)
        for gradient in self.gradients.values():
            gradient.disarm()

    @never_compiled
    def before(self, module: nn.Module, args: Any, kwargs: Any = _REMOVED) -> None:
        if kwargs is _REMOVED:
            return
        if is_compiling():
            count_hook_trace()
            if self._token is not None:
                compiled_ops.trace_entry(self._token, args, kwargs)
            return
        calls = self._calls
        layer = self.layer
        stack = calls.stack
        try:
            if stack and stack.is_routine and self._is_plain_child and not stack[0][LAYER].name:
                stack.append([layer, args, kwargs, None, stack[0][THREAD]])  # the common case
                return
            outer = stack[0][LAYER] if stack else layer
            # If this call does not look nested in the outermost one, that one was cut short.
            if outer is layer or not layer.name or (outer.name and outer.name not in layer.name):
                calls.drop_stale_calls()
                calls.caller = calls.caller if stack else sys._getframe(1)
            stack.append([layer, args, kwargs, None, calls.thread])
            if self._has_entry_work or len(stack) == 1 or self._recorder.is_deferred:
                self._recorder.run_guarded(self._enter, module, (args, kwargs), len(stack) == 1)
        except BaseException as error:
            self._recorder.report_internal_error(error)

    @never_compiled
    def after(self, module: nn.Module, args: Any, kwargs: Any, output: Any = _REMOVED) -> None:
        if output is _REMOVED:
            return
        if is_compiling():
            if self._token is not None:
                compiled_ops.trace_exit(self._token, module, output, self._takes_output_grad)
            return
        stack = self._calls.stack
        if not stack or stack[-1][LAYER] is not self.layer:
            return  # an earlier pre-hook raised, or `watch` was called during this call
        try:
            shortcut = None if self._on_call else self._shortcut
            if not (shortcut and stack.is_routine and self._add_output(shortcut, output)):
                self._after_any_call(module, args, kwargs, output)
        except BaseException as error:
            self._report_or_postpone(error, sys._getframe(1))
        finally:
            stack.pop()
        if not stack:
            self._calls.caller = None
            try:
                self._recorder.run_guarded(
                    self._context.steps.forward_ends, self.layer, (args, kwargs), output
                )
            except Exception as error:
                self._report_or_postpone(error, sys._getframe(1))

    def _after_any_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        started = perf_counter()
        mode = self._calls.mode
        self._leave(module, output, mode)
        if output is None:  # as when it has raised
            self._context.listeners.on_no_output()
        elif mode in _RECORDED and kwargs is not _IN_GRAPH:
            for handler in self._on_call:
                try:
                    handler(self._context.steps.step, self.layer, (args, kwargs), output)
                except BaseException as error:
                    self._recorder.report_internal_error(error)
        self._recorder.hook_calls += 1
        self._recorder.seconds += perf_counter() - started

    def _report_or_postpone(self, error: BaseException, caller: FrameType) -> None:
        """Report an internal error. Postpone an error of the user's if torch would silence it."""
        try:
            self._recorder.report_internal_error(error)
        except Exception as users_error:
            if not silences_hook_errors(caller):
                raise
            self._context.steps.user_errors.append(users_error)

    def enter_in_graph(self, inputs: list[Tensor]) -> None:
        self.before(self.layer.module, tuple(inputs), {})
        self._recorder.run_guarded(self._summarize_inputs)  # the compiler reuses their memory

    def leave_in_graph(self, outputs: list[Tensor]) -> None:
        self.after(self.layer.module, (), _IN_GRAPH, outputs)

    def gradient_in_graph(self, slot: int, gradient: Tensor) -> None:
        if self._context.steps.step.recorded:
            self._gradient("output_grad", slot).record(gradient)

    def _summarize_inputs(self) -> None:
        if self._calls.mode in _RECORDED:
            summarize_inputs(self._calls.stack[-1], self._recorder.backend.summarize)

    def _enter(self, module: nn.Module, inputs: Any, outermost: bool) -> None:
        if self._is_encoder_layer and not module.training:
            hidden.keep_fast_path(module)
        calls = self._calls
        if outermost:
            calls.mode = IGNORE  # in case `forward_begins` fails
            calls.stack.is_routine = False
            calls.mode = self._context.steps.forward_begins(self.layer, inputs)
            is_training = calls.mode is TRAIN and calls.pending is None
            calls.stack.is_routine = is_training and self._recorder.adds_directly
        mode = calls.mode
        if mode is IGNORE:
            return
        if self._recorder.is_deferred:
            self._summarize_inputs()
        takes_input = self._takes_input or (
            outermost and "input" in self._context.config.settings.signals
        )
        for slot, tensor in enumerate(tensor_leaves(inputs)):
            if takes_input and mode is not REPEAT:
                self._record("input", slot, tensor, mode)
            if self._takes_input_grad and mode is not EVAL and tensor.requires_grad:
                self._hook_gradient("input_grad", slot, tensor)

    def _leave(self, module: nn.Module, output: Any, mode: str) -> None:
        if self._is_encoder_layer:
            hidden.release_fast_path(module)
        if mode is IGNORE:
            return
        self.ran = True
        tensors = tensor_leaves(output)
        for slot, tensor in enumerate(tensors):
            self.returned_tensors = True
            if self._takes_output and mode is not REPEAT:
                self._record("output", slot, tensor, mode)
                details = (self._calls.pending or self._recorder).details
                if details is not None and mode is not EVAL and slot == 0:
                    self._recorder.run_guarded(self._context.facts.saw_output, self.layer, tensor)
                    if self._has_units:
                        series = self._recorder.series(self.layer.name, "output")
                        details.add_units(series, module, tensor)
            if self._takes_output_grad and mode is not EVAL and tensor.requires_grad:
                self._hook_gradient("output_grad", slot, tensor)
        if self._attributes and mode is not REPEAT:
            self._record_attributes(module, mode)
        if type(output) is Tensor:
            self._shortcut = self._find_shortcut()

    def _find_shortcut(self) -> OutputShortcut | None:
        series = self._series.get(("output", 0, TRAIN))
        if series is None or self._attributes or self._is_encoder_layer:
            return None
        if not self._takes_output_grad:
            return None
        if (gradient := self.gradients.get(("output_grad", 0))) is None:
            return OutputShortcut(series, None, None)
        return OutputShortcut(series, gradient.hooks, gradient.follow)

    def _record(self, signal: str, slot: int, tensor: Tensor, mode: str) -> None:
        if not (self._recorder.is_deferred or tensor.is_cpu):  # the weights may be offloaded
            self._context.choose_backend(tensor)
        if (pending := self._calls.pending) is not None:
            pending.hold(self.layer.name, signal, slot, tensor, self._calls.stack)
            return
        series = self._series.get((signal, slot, mode))
        if series is None:
            series = self._recorder.series(self.layer.name, signal, slot, mode)
            self._series[signal, slot, mode] = series
        stack = self._calls.stack
        check = functools.partial(
            self._check, series, stack[:] if self._recorder.is_deferred else stack
        )
        self._recorder.observe(series, tensor, 1.0, mode is TRAIN, check)

    def _check(
        self, series: int, stack: list[Any], tensor: Tensor | TensorSummary, flags: int
    ) -> None:
        if flags:
            self._context.detector.saw_activation(series, tensor, flags, stack)

    def _record_attributes(self, module: nn.Module, mode: str) -> None:
        for attribute in self._attributes:
            value = getattr(module, attribute, None)
            for slot, tensor in enumerate(tensor_leaves(value)):
                self.found_attributes.add(attribute)
                name = join(self.layer.name, attribute)
                if (pending := self._calls.pending) is not None:
                    pending.hold(name, "attribute", slot, tensor, None)
                    continue
                series = self._recorder.series(name, "attribute", slot, mode)
                self._recorder.observe(series, tensor, 1.0, mode is TRAIN, None)

    def _hook_gradient(self, signal: str, slot: int, tensor: Tensor) -> None:
        gradient = self._gradient(signal, slot)
        if (pending := self._calls.pending) is None:
            gradient.follow(tensor)
        else:
            gradient.follow(tensor, functools.partial(pending.gate, gradient.record))

    def _gradient(self, signal: str, slot: int) -> GradientHook:
        gradient = self.gradients.get((signal, slot))
        if gradient is None:
            series = self._recorder.series(self.layer.name, signal, slot)
            gradient = GradientHook(series, self.layer, self._recorder, self._context.detector)
            self.gradients[signal, slot] = gradient
        return gradient
