"""Names the op at fault in a loss from its autograd graph, if its source cannot be evaluated."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from tensorvitals import torch_internals
from tensorvitals.capture.autograd.walk import operands
from tensorvitals.core.interrupts import reraise_interrupt
from tensorvitals.core.records import NEGATIVE_INF
from tensorvitals.debugging.incidents.nonfinite_tracer import node_op
from tensorvitals.debugging.incidents.operands import OperandExplanation, explain, outside_domain
from tensorvitals.stats.measure import measure_all
from tensorvitals.torch_internals.dynamo import never_compiled

_MAX_NODES = 64  # the most to hook: a loss may run through a whole other network
# These cannot turn a finite gradient into NaN, so the usual losses cost no hook at all.
_SAFE_NODES = re.compile(
    r"(Add|Sub|Rsub|Neg|Sum|Mean|NllLoss(2D)?|(Log)?Softmax|MseLoss|SmoothL1Loss|Abs|Softplus|Sigmoid"
    r"|BinaryCrossEntropyWithLogits|(Unsafe)?View|ReshapeAlias|Transpose|Permute|T|Squeeze|Unsqueeze"
    r"|Slice|Select|Index|Gather|Cat|Stack|Clone|Expand|ToCopy|Mul|Where|MaskedFill|Clamp)Backward"
)


@dataclass(frozen=True)
class FaultyOp:
    """The op of the loss that produced NaN or Inf, and what was wrong with its operands."""

    op: str | None  # None: the graph shows only where the values had already arrived
    explanation: OperandExplanation
    breaks_domain: bool = True


class LossGraph:
    """Finds the faulty op among the autograd nodes between the model's outputs and the loss."""

    def __init__(self) -> None:
        self.faulty_op: FaultyOp | None = None

    def backward_begins(self, nodes: list[Any], is_finite: bool) -> None:
        """Inspect the nodes of a non-finite loss, or hook those of a finite one.

        Backward frees the tensors that the nodes have saved, so they cannot be inspected later.
        """
        if self.faulty_op is not None:
            return
        if not is_finite:
            in_order = sorted(nodes, key=torch_internals.node_number)
            with torch_internals.unobserved():
                suspects = (_fault_in(node, nodes) for node in in_order)
                self.faulty_op = next(filter(None, suspects), None)
            return
        for node in nodes[:_MAX_NODES]:
            if not _is_safe(node.name()):
                node.register_hook(self._after_node)

    @never_compiled
    def _after_node(
        self, grad_inputs: tuple[Tensor | None, ...], grad_outputs: tuple[Tensor | None, ...]
    ) -> None:
        if is_compiling():  # compiled autograd traces hooks
            return
        try:
            if (
                self.faulty_op is None
                and measure_all(grad_inputs).flags
                and not measure_all(grad_outputs).flags
            ):
                node = torch_internals.running_node()
                with torch_internals.unobserved():
                    op = node_op(node)
                    saved = torch_internals.saved_by(node)
                    breaks_domain = outside_domain(op, saved, True) is not None
                    self.faulty_op = FaultyOp(op, explain(op, saved, True), breaks_domain)
        except Exception as error:  # the finding stands without an op, and backward must continue
            reraise_interrupt(error)


@functools.cache
def _is_safe(node_name: str) -> bool:
    return bool(_SAFE_NODES.match(node_name))


def _fault_in(node: Any, loss_nodes: list[Any]) -> FaultyOp | None:
    """Return what a node's saved tensors show. Name an op only if no other can be the origin."""
    op = node_op(node)
    saved = torch_internals.saved_by(node)
    if domain := outside_domain(op, saved, in_backward=False):
        return FaultyOp(op, OperandExplanation(f"{op} got {domain}."))
    for name, tensor in sorted(saved.items(), key=lambda item: item[0].startswith("result")):
        if not isinstance(tensor, Tensor):
            continue
        moments = measure_all((tensor,))[0]
        if moments.flags in (0, NEGATIVE_INF):  # that may be a mask
            continue
        counts = f"{moments.nans + moments.infs:,} of {moments.size:,} values not finite"
        if tensor.grad_fn is None:
            what = "target" if name == "target" else "constant operand, such as a target,"
            return FaultyOp(op, OperandExplanation(f"{op} got a {what} with {counts}.", True))
        producer = node if name.startswith("result") else tensor.grad_fn
        if any(operand in loss_nodes for operand in operands(producer)):
            text = f"{node_op(producer)} gave {counts}, but an earlier op may have made them."
            return FaultyOp(None, OperandExplanation(text, True))
        text = f"{node_op(producer)} gave {counts}; check its other operand, such as a target."
        return FaultyOp(node_op(producer), OperandExplanation(text, True))
    return None
