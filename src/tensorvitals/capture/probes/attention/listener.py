"""Finds the attention in a training forward, and gives it to the probe."""

import inspect
import re
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Size, Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.capture.hooks.call_stack import LAYER, TRAIN
from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.probes.attention import logits, softmax_layout
from tensorvitals.capture.probes.attention.probe import AttentionProbe
from tensorvitals.capture.probes.attention.transformers_backends import BackendWrappers
from tensorvitals.capture.probes.base import Measurement
from tensorvitals.capture.probes.listener import ProbeListener
from tensorvitals.capture.step import Step
from tensorvitals.core.module_names import is_within, lineage
from tensorvitals.core.records import ATTENTION_MAX_LOGIT
from tensorvitals.torch_internals import op_observer
from tensorvitals.torch_internals.pytree import tensor_leaves

# These only choose the modules to list in the coverage, if no attention is seen in them.
_ATTENTION_CLASS = re.compile("Attention|Attn")
_ATTENTION_FUNCTION = re.compile(
    r"(scaled_dot_product|flex|memory_efficient)_attention|flash_attn\w*func"
)
_COMPILED = "it runs inside torch.compile"
_UNSEEN = (
    "no softmax attention was seen in it: it is not called, of another kind, or a fused kernel"
)
_UNSUPPORTED = "this version of torch does not let its ops be observed"
_UNREADABLE = "its attention is given nested tensors or a tensor subclass"


class _Product(NamedTuple):
    """A batched matrix product, and the module calls that it was made in."""

    shape: Size
    layers: list[Layer]


class _Measured(NamedTuple):
    """The statistics of one attention, and the module that ran it."""

    name: str
    rows: list[Measurement]


class AttentionListener(ProbeListener):
    """Runs an `AttentionProbe` on the ops of the training forwards.

    Hand-written attention is a batched matrix product, a softmax over its result, and then a
    product that takes weights of that size. Its statistics are kept only once all three are seen.
    """

    probe: AttentionProbe

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._backends = BackendWrappers(self._run_backend)
        self._is_supported = True
        self._is_in_backend = False
        self._batch = Size()
        self._products: deque[_Product] = deque(maxlen=4)  # relative positions add some
        self._maxima: Tensor | None = None  # over the rows of a product
        self._unconfirmed: tuple[int, _Measured] | None = None  # with the product's size
        self._expected: set[str] = set()  # modules that look like attention
        self._explained: set[str] = set()  # modules with attention in or below them
        self._compiled: set[str] = set()  # modules that have called compiled code

    def wants_module(self, layer: Layer) -> bool:
        if self._is_wanted(layer) and _looks_like_attention(type(layer.module)):
            self._expected.add(layer.name)
        return False

    def on_forward_begin(self, step: Step, layer: Layer, inputs: Any) -> None:
        if self._is_off or not step.recorded:
            return
        self._is_supported = self._is_supported and op_observer.acquire(self)
        if not self._is_supported:
            return
        first = next((t for t in tensor_leaves(inputs) if not t.is_nested), None)
        self._batch = Size() if first is None else first.shape
        if op_observer.start(self):
            self._backends.install()
        else:
            self._compiled.add(layer.name)

    def on_forward_end(self, step: Step, output: Any) -> None:
        self._stop()

    def on_step_end(self, step: Step) -> None:
        self._stop()  # Ctrl-C in a forward runs no hook
        if step.recorded and step.begun and not self._is_off:
            self._list_unseen()

    def on_close(self) -> None:
        self._stop()
        op_observer.release(self)

    def set_compiled(self, is_inside: bool) -> None:
        # Compiled code guards on the functions that it takes from the interface.
        self._recorder.run_guarded(self._backends.remove if is_inside else self._backends.install)
        self._compiled.update(call[LAYER].name for call in self._calls.stack[-1:])

    def saw_op(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if self._is_in_training_forward():
            self._recorder.run_guarded(self._follow, op, args, kwargs, output)

    def _follow(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        layers = [call[LAYER] for call in self._calls.stack]
        tensors = [value for value in args if isinstance(value, Tensor)]
        is_sdpa = op == "scaled_dot_product_attention"
        if any(t.is_nested or t.is_meta or torch_internals.has_own_dispatch(t) for t in tensors):
            if is_sdpa and self._is_wanted(layers[-1]):
                self._explained.update(lineage(layers[-1].name))
                self._recorder.gap_reasons[layers[-1].name, ATTENTION_MAX_LOGIT] = _UNREADABLE
        elif not all(tensor.numel() for tensor in tensors):
            return
        elif is_sdpa:
            self._keep(self._measure(layers[-1], lambda: logits.of_sdpa(*args, **kwargs)))
        elif op in ("bmm", "baddbmm"):
            self._saw_product(tensors[-2:], _Product(output.shape, layers))
        elif op == "_softmax":
            self._saw_softmax(args[0], args[1], layers)
        elif self._products:
            maxima = output[0] if op == "max.dim" else output
            if args[0].ndim and maxima.numel() * args[0].shape[-1] == args[0].numel():
                self._maxima = maxima

    def _saw_product(self, operands: list[Tensor], product: _Product) -> None:
        if self._unconfirmed and any(self._unconfirmed[0] == one.numel() for one in operands):
            self._keep(self._unconfirmed[1])
            self._unconfirmed = None
        else:
            self._products.appendleft(product)
            self._maxima = None

    def _saw_softmax(self, scores: Tensor, dim: int, layers: list[Layer]) -> None:
        fits = (p for p in self._products if softmax_layout.is_softmax_of(p.shape, scores, dim))
        if (product := next(fits, None)) is None:
            return
        # The product or the softmax may be a module of its own.
        shared = [a for a, b in zip(product.layers, layers, strict=False) if a is b]
        layer = (shared or layers)[-1]
        maxima = self._maxima
        if maxima is not None and (
            dim % scores.ndim != scores.ndim - 1 or maxima.numel() != scores.shape[:-1].numel()
        ):
            maxima = None

        def sample_logits() -> Tensor:
            layout = dim, product.shape, layer.module, self._batch
            arranged = softmax_layout.arrange(scores, *layout)
            return logits.of_scores(arranged, maxima)

        self._products.clear()
        self._maxima = None
        self._unconfirmed = product.shape.numel(), self._measure(layer, sample_logits)

    def _run_backend(self, sample_logits: Callable[[], Tensor], call: Callable[[], Any]) -> Any:
        if not self._is_in_training_forward():
            return call()
        try:
            self._is_in_backend = True  # it may use ops that would be recorded again
            output = call()
            measured = self._measure(self._calls.stack[-1][LAYER], sample_logits)
            self._recorder.run_guarded(self._keep, measured)
        finally:
            self._is_in_backend = False
        return output

    def _is_in_training_forward(self) -> bool:
        calls = self._calls
        is_training = bool(calls.stack) and calls.mode is TRAIN
        return is_training and not self._is_in_backend and torch_internals.backward_id() == -1

    def _is_wanted(self, layer: Layer) -> bool:
        return layer.selected and bool(self._call(self.probe.wants, layer.name, layer.module))

    def _measure(self, layer: Layer, sample_logits: Callable[[], Tensor]) -> _Measured:
        measured: list[Measurement] = []
        if self._is_wanted(layer):
            self._call(self.probe.measure, self._new_step(measured, {}), layer.name, sample_logits)
        return _Measured(layer.name, measured)

    def _keep(self, measured: _Measured) -> None:
        self._record_in_forward(measured.rows)
        if measured.rows:
            self._explained.update(lineage(measured.name))
            self._recorder.gap_reasons.pop((measured.name, ATTENTION_MAX_LOGIT), None)

    def _stop(self) -> None:
        op_observer.stop(self)
        self._backends.remove()
        self._products.clear()
        self._maxima = None
        self._unconfirmed = None

    def _list_unseen(self) -> None:
        """Add the innermost modules that look like attention, and showed none, to the coverage."""
        unseen = self._expected - self._explained
        outer = {above for name in unseen for above in lineage(name) if above != name}
        otherwise = _UNSEEN if self._is_supported else _UNSUPPORTED
        for name in unseen - outer:
            is_compiled = any(is_within(name, above) for above in self._compiled)
            reason = _COMPILED if is_compiled else otherwise
            self._recorder.gap_reasons[name, ATTENTION_MAX_LOGIT] = reason
        self._expected.clear()


def _looks_like_attention(kind: type[nn.Module]) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    calls_it = code is not None and any(map(_ATTENTION_FUNCTION.fullmatch, code.co_names))
    return calls_it or bool(_ATTENTION_CLASS.search(kind.__name__))
