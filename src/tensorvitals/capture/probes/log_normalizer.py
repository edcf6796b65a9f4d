"""Records the log of the softmax's normalizer, for the logits that a cross-entropy gets."""

import math
from typing import Any

from torch import nn

from tensorvitals.capture.autograd.walk import Node, builtin_op, operands, source_of, walk
from tensorvitals.capture.probes import marked_outputs
from tensorvitals.capture.probes.base import BuiltInProbe, ProbeStep
from tensorvitals.capture.supervision.row_origins import MATMULS
from tensorvitals.core.records import LOG_Z
from tensorvitals.torch_internals import result_shape
from tensorvitals.torch_internals.pytree import tensor_leaves
from tensorvitals.torch_internals.saved import saved_setting

_KEY = "tensorvitals.logits"
_MAX_ROWS = 64
_MAX_VALUES = 2**20
_MAX_OUTPUTS = 4  # of one call
_MAX_NODES = 64


class LogNormalizer(BuiltInProbe):
    """Records `logsumexp` of sampled rows of the logits, which a z-loss keeps near 0.

    The logits must be an output of the model or of its last linear layer.
    """

    signal = LOG_Z
    every = 16

    def __init__(self) -> None:
        self._head = ""

    def wants(self, name: str, module: nn.Module) -> bool:
        if not name:
            linear = [name for name, one in module.named_modules() if isinstance(one, nn.Linear)]
            self._head = linear[-1] if linear else ""
        return name in ("", self._head)

    def on_forward(
        self, step: ProbeStep, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any
    ) -> None:
        for tensor in [t for t in tensor_leaves(output) if t.ndim in (2, 3)][:_MAX_OUTPUTS]:
            if not tensor.is_nested:
                rows = min(_MAX_VALUES // max(tensor.shape[-1], 1) + 1, _MAX_ROWS)
                step.add_cost(4, marked_outputs.mark(_KEY, name, tensor, rows))

    def before_backward(self, step: ProbeStep, roots: list[Node]) -> None:
        seen = set()
        for node in walk(roots, _MAX_NODES, lambda node: builtin_op(node) not in MATMULS):
            if builtin_op(node) != "LogSoftmax" or (shape := result_shape(node)) is None:
                continue
            source = source_of(operands(node)[0])
            if source in seen or (found := marked_outputs.find(_KEY, source)) is None:
                continue
            seen.add(source)
            # The loss may leave out a last position, but not classes or most of the rows.
            classes = shape[saved_setting(node, "dim")]
            if classes == found.rows.shape[1] and 2 * math.prod(shape) >= found.size:
                step.add_cost(12, 4 * found.rows.numel())
                step.record_stats(found.name, found.rows.logsumexp(1))
