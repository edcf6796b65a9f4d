"""The private APIs of autograd that the gradient monitors use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, grad_mode

from tensorvitals.torch_internals import jit_tracer


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward ends, unless that fails.

    Call this from a hook.
    """
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def split_history(tensor: Tensor) -> None:
    """Give a tensor, neither leaf nor view, a new node that only its later uses send gradient to.

    Autograd runs later uses first, so the old node sums the same terms in the same order, and
    gets the same bits. An alias would regroup the terms if the original were used again.
    """
    is_transformed = torch._C._are_functorch_transforms_active() or jit_tracer()
    if is_transformed or forward_ad.unpack_dual(tensor).tangent is not None:
        return  # each of these would have to know the new node
    with grad_mode._unsafe_preserve_version_counter(tensor):
        Monitored.apply(tensor)


class Monitored(torch.autograd.Function):
    """An in-place op that does nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient
