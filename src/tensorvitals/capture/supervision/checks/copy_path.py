"""Reads from the autograd graph whether a model is causal, and can copy each token to its logits.

Targets that equal the input ids are a fault in such a model. An autoencoder has the same targets,
but its input is pooled, narrowed or shifted on the way.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tensorvitals.capture.autograd.walk import Node, is_builtin, op, operands, walk
from tensorvitals.capture.backends import Backend
from tensorvitals.capture.supervision.loss_terms import has_other_loss
from tensorvitals.capture.supervision.row_origins import MATMULS, Array
from tensorvitals.torch_internals import result_shape, unobserved
from tensorvitals.torch_internals.saved import saved_setting, saved_tensor

_MAX_NODES = 20_000
_MAX_PATTERNS = 8
_CORNER = 32  # positions of an attention pattern that are read
_MASKED = -1e4
_COMPARED = 256  # positions at which a layer's input is compared with a frozen embedding's output
_MIN_COSINE = 0.3
# The starts of the names of ops that only a model's body has.
_BODY = ("Baddbmm", "Bmm", "Convolution", "Cudnn", "Embedding", "Mkldnn", "ScaledDot", "Stack")
# Ops that leave each position's values at that position.
_POSITIONWISE = frozenset(
    {
        *("Add", "Alias", "Clone", "Div", "Elu", "FusedRmsNorm", "Gelu", "LeakyRelu", "Mul"),
        *("NativeDropout", "NativeLayerNorm", "Permute", "Relu", "ReshapeAlias", "Sigmoid"),
        *("MaskedScatter", "Silu", "Tanh", "ToCopy", "Transpose", "UnsafeView", "View"),
    }
)


@dataclass
class ModuleCalls:
    """What a forward's modules show, and its graph does not.

    Attributes:
        recurrences: Leads from the node of each one-directional RNN's output to its input.
        frozen_embeddings: The ids and the output of each call of a frozen embedding.
        mixed: The rows and the positions that each RNN was given.
    """

    recurrences: dict[Node, Tensor] = field(default_factory=dict)
    frozen_embeddings: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    mixed: set[tuple[int, int]] = field(default_factory=set)


class CopyPath:
    """What one backward's graph shows. The answers may be asked for after the next sync.

    Attributes:
        has_embeddings: Whether an embedding is trained.
        trained: The ids of the weights in the graph.
        trains_only_heads: Whether no embedding, and nothing that mixes positions, is in the graph.
        has_other_loss: Whether the loss also has a term whose targets cannot be read.
        is_hidden: Whether compiled code or a custom function hides part of the path.
        mixed: The rows and the positions of each attention or RNN. Rows may include heads.
    """

    def __init__(
        self, roots: list[Node], calls: ModuleCalls, backend: Backend, is_declared_causal: bool
    ) -> None:
        self._is_declared_causal = is_declared_causal
        self._backend = backend
        self.mixed = set(calls.mixed)
        self._is_causal = False
        self._patterns: list[Callable[[], Array]] = []
        self._factors: list[Callable[[], Array]] = []  # constants, with one value for a position
        self._ends_in_constant = False  # which may be a frozen embedding's output
        self._has_pooled = False  # a vector for the whole sequence joins the path
        self._frozen: list[tuple[Callable[[], Array], Callable[[], Array]]] = []  # ids and cosines
        nodes = list(walk(roots, _MAX_NODES))
        self.has_embeddings = any(op(node) == "Embedding" for node in nodes)
        self.trained = {id(node.variable) for node in nodes if op(node) == "AccumulateGrad"}
        self.trains_only_heads = all(is_builtin(n) and not op(n).startswith(_BODY) for n in nodes)
        with unobserved():
            self.has_other_loss = has_other_loss(roots)
            for node in filter(is_builtin, nodes):
                self._read_attention(node)
            head = next((node for node in nodes if op(node) in MATMULS), None)
            self.is_hidden = head is None and not all(map(is_builtin, nodes))
            frozen_inputs: list[Tensor] = []
            reached = () if head is None else self._embedded(head, calls.recurrences, frozen_inputs)
            self._ids = [backend.array(ids) for ids in reached]
            if self._ends_in_constant and not self._has_pooled:
                constants = (one for one in map(_constant_input, nodes) if one is not None)
                self._compare_with_frozen(frozen_inputs or list(constants), calls)

    def reaches(self, tokens: Array) -> bool:
        """Return whether the embedding of these tokens reaches the head, position by position."""
        if any(_hides_tokens(read()) for read in self._factors):
            return False
        arrays = [read() for read in self._ids]
        for ids, read in self._frozen:
            cosines = read()
            if (cosines[:, 0] > cosines[:, 1:].max(1, initial=_MIN_COSINE)).all():
                arrays.append(ids())
        return any(np.array_equal(ids, tokens) or np.array_equal(ids.T, tokens) for ids in arrays)

    def is_causal(self) -> bool:
        if self._is_causal or any(_is_triangular(read()) for read in self._patterns):
            return True
        return self._is_declared_causal and not self._patterns  # checkpointing hides the masks

    def _embedded(
        self, head: Node, recurrences: dict[Node, Tensor], frozen_inputs: list[Tensor]
    ) -> Iterator[Tensor]:
        """Yield the ids of the trained embeddings that reach the head.

        The input of an RNN on the way is added to `frozen_inputs` if it has no graph.
        """
        positions = (result_shape(head) or (0,))[0]
        pending = [_matmul_input(head)]
        shape = pending[0] and result_shape(pending[0])
        width = shape[-1] if shape else 0
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or op(node) == "AccumulateGrad":
                self._ends_in_constant |= node is None or type(node.variable) is Tensor
                continue
            self.is_hidden |= not is_builtin(node)
            if node in seen or not is_builtin(node):
                continue
            seen.add(node)
            name = op(node)
            if node in recurrences:
                if (result_shape(node) or (0,))[-1] > width / 2:
                    self._is_causal = True
                    pending.append(recurrences[node].grad_fn)
                    if pending[-1] is None:
                        frozen_inputs.append(recurrences[node])
            elif name in _POSITIONWISE:
                pending += operands(node)
                if len(operands(node)) == 1 and name == "Mul":
                    self._read_factor(node)
                elif len(operands(node)) == 1 and name == "Add":  # as to a frozen residual stream
                    self._ends_in_constant = True
            elif name in ("Cat", "Slice") and _keeps_last_positions(node):
                pending.append(node.next_functions[-1][0])
            elif name in ("Expand", "Repeat"):
                self._has_pooled = True
            elif name in MATMULS:
                rows, columns = result_shape(node) or (0, 0)
                self._has_pooled |= rows < positions
                if rows >= positions and columns > width / 2:  # no pooling, and no bottleneck
                    pending.append(_matmul_input(node))
            elif name == "Convolution" and (source := _causally_padded(node)) is not None:
                self._is_causal = True
                pending.append(source)
            elif name == "Embedding" and (ids := saved_tensor(node, "indices")) is not None:
                yield ids

    def _read_factor(self, product: Node) -> None:
        factor = saved_tensor(product, "self" if product.next_functions[0][0] is None else "other")
        is_by_position = factor is not None and factor.ndim == 3 and factor.shape[-1] == 1
        if factor is not None and is_by_position and len(self._factors) < _MAX_PATTERNS:
            self._factors.append(self._backend.array(factor[..., 0]))

    def _compare_with_frozen(self, inputs: list[Tensor], calls: ModuleCalls) -> None:
        """Compare what the first trained layers read with the output of each frozen embedding.

        The graph does not go back that far, so it cannot show whether the output was shifted.
        """
        for ids, embedded in calls.frozen_embeddings:
            shape = embedded.numel(), embedded.shape[-1]
            same = [one for one in inputs if (one.numel(), one.shape[-1]) == shape]
            if same := same[:_MAX_PATTERNS]:
                cosines = torch.stack([_cosines(one, embedded) for one in same])
                self._frozen.append((self._backend.array(ids), self._backend.array(cosines)))

    def _read_attention(self, node: Node) -> None:
        name = op(node)
        if name.startswith("ScaledDotProduct"):
            if shape := result_shape(node):
                self.mixed.add((shape[0], shape[-2]))
            self._is_causal |= bool(saved_setting(node, "is_causal"))
            for mask in (saved_tensor(node, "attn_mask"), saved_tensor(node, "attn_bias")):
                self._read_pattern(mask, lambda corner: corner > _MASKED)
        elif name in ("Softmax", "SafeSoftmax"):
            if len(shape := result_shape(node) or ()) > 2 and shape[-1] == shape[-2]:
                self.mixed.add((shape[0], shape[-1]))
            self._read_pattern(saved_tensor(node, "result"), lambda corner: corner > 0)

    def _read_pattern(self, scores: Tensor | None, attends: Callable[[Tensor], Tensor]) -> None:
        if scores is None or scores.ndim < 2 or not scores.shape[-1] == scores.shape[-2] > 3:
            return
        if len(self._patterns) < _MAX_PATTERNS:
            first = scores[(0,) * (scores.ndim - 2)]
            self._patterns.append(self._backend.array(attends(first[:_CORNER, :_CORNER])))


def _is_triangular(attends: Array) -> bool:
    return bool(np.tril(attends, -1).any() and not np.triu(attends, 1).any())


def _hides_tokens(factor: Array) -> bool:
    """Return whether a factor is 0 at positions other than padding, which is at one end."""
    is_zero = factor == 0
    return bool((np.diff(is_zero).sum(1) > 1).any())


def _keeps_last_positions(node: Node) -> bool:
    """Return whether a `cat` or a slice only adds or drops a prefix, such as an image's patches."""
    child, output = node.next_functions[-1]
    shape = None if child is None else result_shape(child, output)
    if shape is None or len(shape) != 3 or saved_setting(node, "dim") % 3 != 1:
        return False
    if op(node) == "Cat":
        return True
    return bool(saved_setting(node, "end") >= shape[1] and saved_setting(node, "step") == 1)


def _constant_input(node: Node) -> Tensor | None:
    """Return the activation with which this node starts the graph, if it does."""
    if op(node) in MATMULS and _matmul_input(node) is None:
        return saved_tensor(node, "mat1" if op(node) == "Addmm" else "self")
    if op(node) == "NativeLayerNorm" and node.next_functions[0][0] is None:
        return saved_tensor(node, "input")
    # For checkpointing, transformers makes a frozen embedding's output require a gradient.
    is_leaf = op(node) == "AccumulateGrad" and type(node.variable) is Tensor
    return node.variable if is_leaf and node.variable.ndim == 3 else None


def _cosines(hidden: Tensor, embedded: Tensor) -> Tensor:
    """Return their similarity as they are, and with `hidden` one step later along each axis."""
    rows = [one.detach().flatten(0, -2) for one in (hidden, embedded)]
    found = []
    for shift in (0, 1, embedded.shape[1]):
        later = rows[0][shift : shift + _COMPARED].float()
        first, second = ((x - x.mean(0)).flatten() for x in (later, rows[1][: len(later)].float()))
        found.append(F.cosine_similarity(first, second, 0))
    return torch.stack(found)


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
