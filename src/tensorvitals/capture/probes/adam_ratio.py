"""Records how far each weight's gradient is from what Adam's second moment expects."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from tensorvitals.capture.probes.base import BuiltInProbe, ProbeStep
from tensorvitals.core.records import ADAM_RATIO

_SAMPLE_VALUES = 4096  # of each weight
_STACK_HEIGHT = 256
_OPS_PER_WEIGHT = 4
_OPS_PER_STACK = 16
_PASSES = 16  # over a sample, which is slow to gather


class _Sample(NamedTuple):
    """The same values of one weight's gradient and second moment."""

    name: str
    gradient: Tensor
    second_moment: Tensor
    steps: Tensor  # that the moment has seen


class AdamRatio(BuiltInProbe):
    """Records, for each weight under Adam or AdamW, the RMS of `g / (sqrt(v) + eps)`.

    `v` is the bias-corrected second moment from before the update, so the ratio is near 1 while
    `v` is current. Values that have never had a gradient are left out.
    """

    signal = ADAM_RATIO
    every = 16

    def before_update(self, step: ProbeStep, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Adam | AdamW):
            return
        groups = {id(w): group for group in optimizer.param_groups for w in group["params"]}
        # Samples that can be stacked share their ops.
        stacks: defaultdict[tuple[float, float, Hashable], list[_Sample]] = defaultdict(list)
        for name, weight in step.parameters(optimizer):
            state = optimizer.state.get(weight, {})
            if weight.grad is None or "exp_avg_sq" not in state:
                continue
            gradient = step.local(weight.grad)
            moment = step.local(state.get("max_exp_avg_sq", state["exp_avg_sq"]))  # with amsgrad
            is_plain = gradient.is_floating_point() and gradient.layout == torch.strided
            if is_plain and gradient.numel() and gradient.shape == moment.shape:
                one = _Sample(name, *_sample(gradient, moment), torch.as_tensor(state["step"]))
                group = groups[id(weight)]
                form = gradient.dtype, moment.dtype, gradient.device, one.steps.device
                if isinstance(beta := group["betas"][1], float):  # a tensor may be on a device
                    stacks[beta, group["eps"], form].append(one)
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales for itself
        for (beta, eps, _), samples in stacks.items():
            for start in range(0, len(samples), _STACK_HEIGHT):  # which bounds the memory
                _record(step, samples[start : start + _STACK_HEIGHT], beta, eps, scale)


def _sample(gradient: Tensor, moment: Tensor) -> tuple[Tensor, Tensor]:
    """Return views of the same evenly spaced values, from all rows and columns."""
    if gradient.stride() != moment.stride():  # else both are dense, as the moment always is
        gradient = gradient.reshape(-1)
        moment = moment.reshape(-1)
    count = gradient.numel()
    stride = -(-count // _SAMPLE_VALUES)
    while math.gcd(stride, count) > 1:
        stride += 1
    size = -(-count // stride)
    return gradient.as_strided((size,), (stride,)), moment.as_strided((size,), (stride,))


def _padded_rows(vectors: list[Tensor]) -> Tensor:
    """Stack vectors of any lengths in float32. Unlike `pad_sequence`, this takes few launches."""
    zeros = vectors[0].new_zeros(max(map(len, vectors)))
    pieces = [piece for vector in vectors for piece in (vector, zeros[len(vector) :])]
    return torch.cat(pieces).view(len(vectors), -1).float()


def _record(
    step: ProbeStep, samples: list[_Sample], beta: float, eps: float, scale: Tensor | None
) -> None:
    gradients = _padded_rows([one.gradient for one in samples])
    moments = _padded_rows([one.second_moment for one in samples])
    steps = torch.stack([one.steps for one in samples])
    if steps.is_cpu and len(set(steps.tolist())) == 1:
        correction: Tensor | float = 1 - beta ** float(steps[0])
    else:
        correction = -torch.expm1(steps.float() * math.log(beta or 1e-30))
        correction = correction.to(moments.device, non_blocking=True)[:, None]
    has_history = moments > 0  # which leaves out the padding too
    ratios = gradients.div_(moments.div_(correction).sqrt_().add_(eps))
    rms = (ratios.where(has_history, 0).square_().sum(1) / has_history.sum(1).clamp_(1)).sqrt_()
    if scale is not None:
        rms /= scale.to(rms.device, non_blocking=True)
    step.add_cost(_OPS_PER_STACK + _OPS_PER_WEIGHT * len(samples), _PASSES * gradients.numel())
    step.record_each([one.name for one in samples], rms)
