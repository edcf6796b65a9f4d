"""Detects gradients that are below float16's range, or below the optimizer's epsilon."""

import math
from collections.abc import Iterator

import numpy as np

from tensorvitals.core.records import GRAD_SCALE, SeriesKey
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.layer_rule import (
    IF_SLOW,
    UNLESS_CONVERGED,
    Candidate,
    LayerRule,
    StreakCounter,
    also_affected,
)
from tensorvitals.rules.engine.model_info import ModelInfo

BELOW_FLOAT16 = "below_float16"  # a `cause`; gradients below the optimizer's eps have none
# 16 times float16's smallest value. If the nonzero values are this small, the zeros underflowed.
_NEAR_THE_FLOOR = 2.0**-20


class Underflow(LayerRule):
    """Reports gradients that underflow float16, or that are below the optimizer's `eps`.

    Args:
        share: The fraction of a tiny float16 gradient that must be zero, or the fraction of the
            weight matrices whose gradients must be under `eps`.
        steps: The number of consecutive recorded steps for which the condition must hold.
    """

    kind = "underflow"
    share: float = 0.5
    steps: int = 20

    def prepare(self) -> None:
        self._flushed = StreakCounter(self.steps)
        self._damped = StreakCounter(self.steps)

    def candidates(self, block: Block) -> Iterator[Candidate]:
        if block.model.half_outputs:
            yield from self._below_float16(block)
        yield from self._below_eps(block)

    def _below_float16(self, block: Block) -> Iterator[Candidate]:
        gradient = block.stats("output_grad")
        scale = np.nan_to_num(block.at_steps(GRAD_SCALE), nan=1.0)[:, None]
        is_half = block.trait(gradient, _gives_float16) & self.covered(block, gradient)
        size = gradient.abs_mean / (1 - gradient.zero_fraction) * scale  # NaN if all are zero
        is_tiny = size < _NEAR_THE_FLOOR
        # An all-zero gradient has underflowed only if no float16 gradient has a normal size.
        is_tiny |= (gradient.zero_fraction == 1) & ~(is_half & (size > 2.0**-14)).any(1)[:, None]
        is_flushed = is_half & is_tiny & (gradient.zero_fraction >= self.share)
        if hits := self._flushed.update(block.steps, is_flushed, gradient.present):
            names = hits.names(gradient)
            # Columns are in backward order, so the first is where the underflow begins.
            first = next((i for i, name in enumerate(names) if name), 0)
            yield self.candidate(
                UNLESS_CONVERGED,
                hits.since.min(),
                names[first],
                f"Gradients underflow float16 in {module_label(names[first])}, from step "
                f"{hits.since.min()}",
                f"{hits.at(gradient.zero_fraction)[first]:.0%} of its output's gradient is zero "
                f"(limit {self.share:.0%}, for {self.steps} steps), and none of the rest is far "
                f"above 6e-08, the least that float16 holds. {also_affected(names, names[first])}",
                "use torch.amp.GradScaler, or bfloat16.",
                cause=BELOW_FLOAT16,
            )

    def _below_eps(self, block: Block) -> Iterator[Candidate]:
        gradient = block.stats("weight_grad")
        eps = block.trait(gradient, _eps_of_matrix, float)
        seen = (eps > 0) & (gradient.rms > 0) & self.covered(block, gradient)
        size = gradient.rms / np.sqrt(1 - gradient.zero_fraction)
        is_below = seen & (size < eps)
        is_widespread = (
            is_below.sum(1) >= self.share * seen.sum(1)
        ) & ~layer_predicates.zero_init_steps(block)
        if hits := self._damped.update_one(block.steps, is_widespread, seen.sum(1) > 0):
            row = hits.rows[0]
            since = hits.since[0]
            worst = int(np.where(is_below[row], size[row] / eps, np.inf).argmin())
            name = gradient.series[worst].name
            where = "" if is_below[row].sum() == seen[row].sum() else name
            yield self.candidate(
                IF_SLOW,
                since,
                where,
                f"Gradients are below the optimizer's eps in {module_label(where)}, "
                f"from step {since}",
                f"That shrinks the updates of {is_below[row].sum()} of {seen[row].sum()} weight "
                f"matrices. In {name} their RMS is {size[row, worst]:.1e}, against "
                f"eps={eps[worst]:g}.",
                "lower eps, or scale the loss up.",
                weight=name,
                weight_step=int(block.steps[row]),
            )


def _gives_float16(model: ModelInfo, series: SeriesKey) -> bool:
    return series.slot == 0 and series.name in model.half_outputs


def _eps_of_matrix(model: ModelInfo, series: SeriesKey) -> float:
    """Return the eps of a weight matrix's optimizer, or NaN if there is none."""
    if not layer_predicates.is_matrix(model, series):
        return math.nan
    return model.parameters[series.name].eps or math.nan
