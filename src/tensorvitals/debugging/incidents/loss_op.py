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

_MAX_NODES = 64  # with hooks; a loss may run through a whole other network
# These cannot turn a finite gradient into NaN, so the usual losses cost no hook at all.
_TAME = re.compile(
    r"(Add|Sub|Rsub|Neg|Sum|Mean|NllLoss(2D)?|(Log)?Softmax|MseLoss|SmoothL1Loss|Abs|Softplus|Sigmoid"
    r"|BinaryCrossEntropyWithLogits|(Unsafe)?View|ReshapeAlias|Transpose|Permute|T|Squeeze|Unsqueeze"
    r"|Slice|Select|Index|Gather|Cat|Stack|Clone|Expand|ToCopy|Mul|Where|MaskedFill|Clamp)Backward"
)


@dataclass(frozen=True)
class FaultyOp:
    op: str
    explanation: OperandExplanation
    breaks_domain: bool = True


class LossGraph:
    def __init__(self) -> None:
        self.faulty_op: FaultyOp | None = None

    def backward_begins(self, nodes: list[Any], is_finite: bool) -> None:
        """Backward frees what the nodes have saved, so this is the last time to look."""
        if self.faulty_op is not None:
            return
        if not is_finite:
            with torch_internals.unobserved():
                suspects = map(_suspect, sorted(nodes, key=torch_internals.node_number))
                self.faulty_op = next(filter(None, suspects), None)
            return
        for node in nodes[:_MAX_NODES]:
            if not _is_tame(node.name()):
                node.register_hook(self._after_node)

    @never_compiled
    def _after_node(self, given: tuple[Tensor | None, ...], got: tuple[Tensor | None, ...]) -> None:
        if is_compiling():  # compiled autograd traces hooks
            return
        try:
            if self.faulty_op is None and measure_all(given).flags and not measure_all(got).flags:
                node = torch_internals.running_node()
                with torch_internals.unobserved():
                    op = node_op(node)
                    saved = torch_internals.saved_by(node)
                    breaks_domain = outside_domain(op, saved, True) is not None
                    self.faulty_op = FaultyOp(op, explain(op, saved, True), breaks_domain)
        except Exception as error:  # the finding stands without an op, and backward must go on
            reraise_interrupt(error)


@functools.cache
def _is_tame(node_name: str) -> bool:
    return bool(_TAME.match(node_name))


def _suspect(node: Any) -> FaultyOp | None:
    op = node_op(node)
    saved = torch_internals.saved_by(node)
    if domain := outside_domain(op, saved, in_backward=False):
        return FaultyOp(op, OperandExplanation(f"{op} got {domain}."))
    for name, tensor in saved.items():
        if not isinstance(tensor, Tensor) or not (moments := measure_all((tensor,))[0]).flags:
            continue
        share = f"{moments.nans + moments.infs:,} of {moments.size:,} values not finite"
        if name.startswith("result"):
            return FaultyOp(op, OperandExplanation(f"{op} gave {share}.", True))
        if tensor.grad_fn is None:
            what = "target" if name == "target" else "constant operand, such as a target,"
            return FaultyOp(op, OperandExplanation(f"{op} got a {what} with {share}.", True))
        # Its maker saved nothing to show for it, or it would have been caught first.
        maker = node_op(tensor.grad_fn)
        text = f"{maker} gave {share}; check its other operand, such as a target."
        return FaultyOp(maker, OperandExplanation(text, True))
    return None
