"""Names the op at fault in a loss that is computed outside the model, from its autograd graph."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from tensorvitals import torch_internals
from tensorvitals.core.interrupts import reraise_interrupt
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

    op: str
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
            with torch_internals.unobserved():
                suspects = map(_fault_in, sorted(nodes, key=torch_internals.node_number))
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


def _fault_in(node: Any) -> FaultyOp | None:
    op = node_op(node)
    saved = torch_internals.saved_by(node)
    if domain := outside_domain(op, saved, in_backward=False):
        return FaultyOp(op, OperandExplanation(f"{op} got {domain}."))
    for name, tensor in saved.items():
        if not isinstance(tensor, Tensor) or not (moments := measure_all((tensor,))[0]).flags:
            continue
        counts = f"{moments.nans + moments.infs:,} of {moments.size:,} values not finite"
        if name.startswith("result"):
            return FaultyOp(op, OperandExplanation(f"{op} gave {counts}.", True))
        if tensor.grad_fn is None:
            what = "target" if name == "target" else "constant operand, such as a target,"
            return FaultyOp(op, OperandExplanation(f"{op} got a {what} with {counts}.", True))
        # The tensor's producer saved no non-finite tensor, or it would have been found first.
        producer = node_op(tensor.grad_fn)
        text = f"{producer} gave {counts}; check its other operand, such as a target."
        return FaultyOp(producer, OperandExplanation(text, True))
    return None
