"""Hooks a tensor's gradient, without keeping the tensor or its graph alive."""

from collections.abc import Callable
from time import perf_counter

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle, unserializable_hook

from tensorvitals.capture.backends import TensorSummary
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.nonfinite.detector import NonFiniteDetector
from tensorvitals.capture.recorder import Recorder
from tensorvitals.torch_internals import (
    backward_id,
    base_of,
    has_gradient_hooks,
    hook_gradient,
    is_func_wrapper,
    unobserved,
    version_of,
)
from tensorvitals.torch_internals.dynamo import never_compiled

Record = Callable[[Tensor | None], None]


class GradientHook:
    """Records the gradients of one slot of one module."""

    def __init__(
        self, series: int, layer: Layer, recorder: Recorder, detector: NonFiniteDetector
    ) -> None:
        self.fired = False
        self._series = series
        self._layer = layer
        self._recorder = recorder
        self._add = recorder.accumulator.add_gradient
        self._detector = detector
        self.hooks: dict[int, Callable[..., None]] = {0: self.record}
        self._marks_progress = not (layer.name and layer.is_builtin)
        self._on_leaves: list[RemovableHandle] = []

    def follow(self, tensor: Tensor, record: Record | None = None) -> None:
        """Have the tensor's gradient passed to `record`, by default `self.record`."""
        if has_gradient_hooks(tensor):  # one may change it in place, between two of ours
            self._recorder.accumulator.gradients_may_change = True
        node = tensor.grad_fn
        if node is None:
            self._follow_leaf(tensor, record or self.record)
        elif (base := base_of(tensor)) is None or not _covers_whole_base(base, tensor):
            hook_gradient(tensor, node, self.hooks if record is None else {0: record})
        else:
            # An in-place op on a view drops the view's node, and its hooks, from the graph. The
            # base's node stays, and its gradient holds the same values.
            view = _ViewHooks(record or self.record, tensor)
            hook_gradient(tensor, node, {0: view.on_view})
            hook_gradient(base, base.grad_fn, {0: view.on_base})

    def disarm(self) -> None:
        self.hooks.clear()
        self._release_leaves()

    @never_compiled
    def record(self, gradient: Tensor | None) -> None:
        if is_compiling() or gradient is None or not self.hooks:
            return
        recorder = self._recorder
        try:
            self.fired = True
            recorder.backward_trail.append(self._layer.name)
            if recorder.adds_directly and self._add(self._series, gradient, recorder.scale):  # type: ignore[arg-type]
                if self._marks_progress:
                    self._check(gradient, 0)
                return
            started = perf_counter()
            recorder.observe(self._series, gradient, recorder.scale, True, self._check)
            recorder.hook_calls += 1
            recorder.seconds += perf_counter() - started
        except BaseException as error:
            recorder.report_internal_error(error)

    def _check(self, gradient: Tensor | TensorSummary, flags: int) -> None:
        if flags:
            self._detector.saw_gradient(self._series, gradient, flags)
        elif self._marks_progress:
            self._detector.entered_in_backward = self._layer.name

    def _follow_leaf(self, tensor: Tensor, record: Record) -> None:
        """Hook a leaf for one backward only, since a leaf outlives the step."""
        if isinstance(tensor, nn.Parameter) or is_func_wrapper(tensor):
            return  # a parameter's gradient is recorded under its own name

        def once(gradient: Tensor) -> None:
            if not is_compiling():
                handle.remove()
                record(gradient)

        handle = tensor.register_hook(unserializable_hook(once))
        self._on_leaves = [kept for kept in self._on_leaves if _is_armed(kept)] + [handle]

    def _release_leaves(self) -> None:
        for handle in self._on_leaves:
            handle.remove()


class _ViewHooks:
    """Records a view's gradient, from its base if an in-place op has dropped the view's node."""

    def __init__(self, record: Record, view: Tensor) -> None:
        self._record = record
        with unobserved():
            # Shares the view's version counter, but not its memory.
            self._version_alias = view.detach()
            self._version_alias.data = view.new_empty(0)
        self._version = version_of(self._version_alias)
        self._fired_in = -1

    @never_compiled
    def on_view(self, gradient: Tensor | None) -> None:
        if not is_compiling():
            self._fired_in = backward_id()
            self._record(gradient)

    @never_compiled
    def on_base(self, gradient: Tensor | None) -> None:
        if is_compiling():
            return
        if self._fired_in != backward_id() and version_of(self._version_alias) != self._version:
            self._record(gradient)


def _covers_whole_base(base: Tensor, view: Tensor) -> bool:
    return (
        type(view) is Tensor
        and not is_func_wrapper(view)
        and base.grad_fn is not None
        and base.numel() == view.numel()
    )


def _is_armed(handle: RemovableHandle) -> bool:
    return handle.id in (handle.hooks_dict_ref() or ())
