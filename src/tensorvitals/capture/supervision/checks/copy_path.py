"""Reads from the autograd graph whether a model is causal, and can copy each token to its logits.

Targets that equal the input ids are a fault in such a model. An autoencoder has the same targets,
but its input is pooled, narrowed or shifted on the way.
"""

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from tensorvitals.capture.autograd.walk import Node, is_builtin, op, operands, walk
from tensorvitals.capture.backends import Backend
from tensorvitals.capture.supervision.row_origins import MATMULS, Array
from tensorvitals.torch_internals import result_shape, unobserved
from tensorvitals.torch_internals.saved import saved_setting, saved_tensor

_MAX_NODES = 20_000
_MAX_PATTERNS = 8
_CORNER = 32  # positions of an attention pattern that are read
_MASKED = -1e4
# Ops that leave each position's values at that position.
_POSITIONWISE = frozenset(
    {
        *("Add", "Alias", "Clone", "Div", "Elu", "FusedRmsNorm", "Gelu", "LeakyRelu", "Mul"),
        *("NativeDropout", "NativeLayerNorm", "Permute", "Relu", "ReshapeAlias", "Sigmoid"),
        *("Silu", "Tanh", "ToCopy", "Transpose", "UnsafeView", "View"),
    }
)


class CopyPath:
    """What one backward's graph shows. The answers may be asked for after the next sync."""

    def __init__(self, roots: list[Node], recurrences: dict[Node, Node], backend: Backend) -> None:
        """`recurrences` leads from each one-directional RNN's output to its input."""
        self._recurrences = recurrences
        self._backend = backend
        self._is_causal = False
        self._patterns: list[Callable[[], Array]] = []
        nodes = list(walk(roots, _MAX_NODES))
        self.has_embeddings = any(op(node) == "Embedding" for node in nodes)
        with unobserved():
            for node in filter(is_builtin, nodes):
                self._read_attention(node)
            head = next((node for node in nodes if op(node) in MATMULS), None)
            reached = () if head is None else self._embedded(head)
            self._ids = [backend.array(ids) for ids in reached]
        self._recurrences = {}  # its nodes would keep the graph alive

    def reaches(self, tokens: Array) -> bool:
        """Return whether the embedding of these tokens reaches the head, position by position."""
        arrays = [read() for read in self._ids]
        return any(np.array_equal(ids, tokens) or np.array_equal(ids.T, tokens) for ids in arrays)

    def is_causal(self) -> bool:
        return self._is_causal or any(_is_triangular(read()) for read in self._patterns)

    def _embedded(self, head: Node) -> Iterator[Tensor]:
        positions = (result_shape(head) or (0,))[0]
        pending = [_matmul_input(head)]
        shape = pending[0] and result_shape(pending[0])
        width = shape[-1] if shape else 0
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            name = op(node)
            if node in self._recurrences:
                if (result_shape(node) or (0,))[-1] > width / 2:
                    self._is_causal = True
                    pending.append(self._recurrences[node])
            elif name in _POSITIONWISE:
                pending += operands(node)
            elif name in MATMULS:
                rows, columns = result_shape(node) or (0, 0)
                if rows == positions and columns > width / 2:  # no pooling, and no bottleneck
                    pending.append(_matmul_input(node))
            elif name == "Convolution" and (source := _causally_padded(node)) is not None:
                self._is_causal = True
                pending.append(source)
            elif name == "Embedding" and (ids := saved_tensor(node, "indices")) is not None:
                yield ids

    def _read_attention(self, node: Node) -> None:
        name = op(node)
        if name.startswith("ScaledDotProduct"):
            self._is_causal |= bool(saved_setting(node, "is_causal"))
            for mask in (saved_tensor(node, "attn_mask"), saved_tensor(node, "attn_bias")):
                self._read_pattern(mask, lambda corner: corner > _MASKED)
        elif name in ("Softmax", "SafeSoftmax"):
            self._read_pattern(saved_tensor(node, "result"), lambda corner: corner > 0)

    def _read_pattern(self, scores: Tensor | None, attends: Callable[[Tensor], Tensor]) -> None:
        if scores is None or scores.ndim < 2 or not scores.shape[-1] == scores.shape[-2] > 3:
            return
        if len(self._patterns) < _MAX_PATTERNS:
            first = scores[(0,) * (scores.ndim - 2)]
            self._patterns.append(self._backend.array(attends(first[:_CORNER, :_CORNER])))


def _is_triangular(attends: Array) -> bool:
    return bool(np.tril(attends, -1).any() and not np.triu(attends, 1).any())


def _matmul_input(node: Node) -> Node | None:
    return node.next_functions[op(node) == "Addmm"][0]


def _causally_padded(convolution: Node) -> Node | None:
    """Return the input of a convolution that is padded on the left and keeps its length."""
    pad = convolution.next_functions[0][0]
    if op(pad) != "ConstantPadNd" or any(saved_setting(pad, "pad")[1:]):
        return None
    source, output = pad.next_functions[0]
    before = result_shape(source, output)
    after = result_shape(convolution)
    return source if before and after and before[-1] == after[-1] else None
