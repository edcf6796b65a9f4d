"""Detects gradients that are far too large or too small. They are read before any clipping."""

from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import Finding
from tensorvitals.core.metric_roles import gradient_norm
from tensorvitals.core.module_names import owner
from tensorvitals.core.records import OBJECTIVE
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.block import Block, Floats, StatsGrid
from tensorvitals.rules.engine.layer_rule import (
    ALWAYS,
    IF_STALLED,
    NEVER,
    UNLESS_CONVERGED,
    Candidate,
    LayerRule,
    StreakCounter,
    StreakHits,
    also_affected,
)

_WINDOW = 20  # steps
_EARLY_STEPS = 10
_HISTORY = 1000  # steps
_STRIDE = 10
_RL_LEEWAY = 100
_LOGGED_LEEWAY = 1000  # a logged norm may include a loss scale


class ExplodingGradient(LayerRule):
    """Reports a total gradient norm that is far above its usual level, or far above the loss.

    With no model, a logged norm is checked. It may be scaled, so `limit` is 1,000 times as high.

    Args:
        factor: The norm is too high if it is over this multiple of its usual level, and also over
            `factor / 10`.
        limit: The norm is also too high if it is over this multiple of the loss, which is taken as
            at least 1.
        steps: The number of steps, out of 20, in which the norm must be too high.
    """

    kind = "exploding_gradient"
    factor: float = 100.0
    limit: float = 1000.0
    steps: int = 3

    def prepare(self) -> None:
        self._history: deque[float] = deque(maxlen=_HISTORY)
        self._early = np.nan
        self._high_steps: deque[int] = deque(maxlen=self.steps)
        self._count = 0  # steps seen
        self._has_reported_logged = False
        self._high_counts: deque[int] = deque(maxlen=self.steps)

    def check(self, block: Block) -> Iterator[Finding]:
        if block.model.is_watched or len(block.steps):
            return super().check(block.with_unread_steps)
        return self._check_logged(block)

    def candidates(self, block: Block) -> Iterator[Candidate]:
        gradient = block.stats("weight_grad")
        wanted = block.trait(gradient, layer_predicates.is_trained) & self.covered(block, gradient)
        norms = np.where(wanted & gradient.present, gradient.norm, 0)
        total = np.sqrt((norms**2).sum(1))
        total[((gradient.nans + gradient.infs) > 0).any(1)] = 0
        # The gradient is that of all the step's micro-batches, and one may be a dummy of weight 0.
        steps, means = block.curve(OBJECTIVE)
        loss = np.ones(len(block.steps))
        loss[np.isin(block.steps, steps)] = np.fmax(np.abs(means[np.isin(steps, block.steps)]), 1)
        if abs(block.progress.loss.first) > 0:  # when gradients explode, the loss does too
            loss = np.fmin(loss, max(abs(block.progress.loss.first), 1))
        if hit := self._first_hit(block, block.steps, total, self.limit * loss):
            yield self._describe(gradient, norms[hit[0]], hit[1], bool(block.model.sharded))

    def _check_logged(self, block: Block) -> Iterator[Finding]:
        name = gradient_norm(block.all_metric_names)
        steps, norms = block.curve(name)
        if not len(steps) or self._has_reported_logged:
            return
        limit = self.limit * _LOGGED_LEEWAY * np.fmax(abs(block.progress.loss.first), 1)
        if hit := self._first_hit(block, steps, norms, limit):
            self._has_reported_logged = True
            yield self.finding(
                step=self._high_steps[0],
                where="",
                message=f"Gradients explode, from step {self._high_steps[0]}\n"
                f"{name} reached {norms[hit[0]]:.3g}: {hit[1]}.",
                advice="lower the learning rate, or normalise queries and keys. Clipping limits "
                "the damage. vitals.watch(model, optimizer) names the layer.",
            )

    def _first_hit(
        self, block: Block, steps: NDArray[np.int64], total: Floats, limit: Floats | float
    ) -> tuple[int, str] | None:
        """Return the row at which the norm has been too high often enough, and by how much."""
        usual = self._usual(total[total > 0])
        # Gradients also grow a hundredfold when a network leaves a small initialisation.
        has_grown = (total > self.factor * usual) & (total > self.factor / 10)
        is_high = has_grown | (total > limit)
        if block.progress.is_rl:  # they grow with the returns, and with the length of an episode
            is_high &= total > _RL_LEEWAY * np.fmin(self.factor * max(usual, 0.1), limit)
        count = self._count
        self._count += len(total)
        for row in np.flatnonzero(is_high).tolist():
            self._high_steps.append(int(steps[row]))
            self._high_counts.append(count + row)
            span = self._high_counts[-1] - self._high_counts[0]
            if len(self._high_steps) == self.steps and span < max(_WINDOW, self.steps):
                times = f"{total[row] / usual:,.0f} times its usual {usual:.3g}"
                if has_grown[row]:
                    return row, f"{times} (limit {self.factor:g})"
                return row, f"over {self.limit:g} times the loss"
        return None

    def _usual(self, totals: Floats) -> float:
        """Return the median norm, but at least the early one: regrowth after converging is fine."""
        if not self._history:
            self._history.extend(totals[:3].tolist())
        usual = float(np.median(self._history)) if self._history else np.nan
        if np.isnan(self._early) and len(self._history) >= _EARLY_STEPS:
            self._early = usual
        self._history.extend(totals[:: 1 if np.isnan(self._early) else _STRIDE].tolist())
        return float(np.fmax(usual, self._early))

    def _describe(
        self, gradient: StatsGrid, norms: Floats, against: str, is_sharded: bool
    ) -> Candidate:
        total = np.sqrt((norms**2).sum())
        since = self._high_steps[0]
        where = gradient.series[norms.argmax()].name
        norm = "the norm of this rank's shards" if is_sharded else "the norm"
        return self.candidate(
            ALWAYS,
            since,
            where,
            f"Gradients explode in {where}, from step {since}",
            f"Before any clipping, {norm} reached {total:.3g}: {against}. "
            f"This parameter has {(norms.max() / total) ** 2:.0%} of the squared norm.",
            "lower the learning rate or the initial scale there, or add normalisation. Clipping "
            "limits the damage, but this layer would still dominate the update.",
        )


class VanishingGradient(LayerRule):
    """Reports weight matrices whose gradient norm is tiny compared with the largest one's.

    Args:
        ratio: A gradient vanishes if its norm is under this fraction of the largest.
        steps: The number of consecutive recorded steps for which the condition must hold.
    """

    kind = "vanishing_gradient"
    ratio: float = 1e-4
    steps: int = 20

    def prepare(self) -> None:
        self._streaks = StreakCounter(self.steps)

    def candidates(self, block: Block) -> Iterator[Candidate]:
        gradient = block.stats("weight_grad")
        seen = block.trait(gradient, layer_predicates.is_matrix) & (gradient.rms > 0)
        if not seen.any():
            return
        ratios = gradient.norm / np.where(seen, gradient.norm, 0).max(1, keepdims=True)
        checked = (
            seen & self.covered(block, gradient) & ~layer_predicates.zero_init_steps(block)[:, None]
        )
        if hits := self._streaks.update(block.steps, ratios < self.ratio, checked):
            order = layer_predicates.positions(block, gradient)
            is_first = order[hits.columns].min() <= order[seen[hits.rows[0]]].min()
            # A side branch may be scaled down on purpose, as LayerScale does.
            # Gradients that were small in a converged model did not cause a later relapse.
            is_suspect = is_first and hits.since.min() > block.progress.converged_until
            alarm_when = UNLESS_CONVERGED if is_suspect else NEVER
            # An actor and its critic, or a GAN's networks, have losses of unrelated scales.
            is_structural = block.progress.is_at_start(hits.since.min()) and (
                hits.at(ratios).min() < self.ratio / _RL_LEEWAY
            )
            if not (block.progress.is_supervised or is_structural):
                alarm_when &= IF_STALLED
            yield self._describe(gradient, hits, hits.at(ratios), order, alarm_when)

    def _describe(
        self,
        gradient: StatsGrid,
        hits: StreakHits,
        ratios: Floats,
        order: np.ndarray,
        alarm_when: frozenset[str],
    ) -> Candidate:
        layers = [owner(name) or name for name in hits.names(gradient)]
        first = int(order[hits.columns].argmin())
        where = layers[first]
        since = hits.since.min()
        return self.candidate(
            alarm_when,
            since,
            where,
            f"Gradients vanish before they reach {where}, from step {since}",
            f"Its gradient norm is {ratios[first]:.1e} of the largest layer's "
            f"(limit {self.ratio:g}, for {self.steps} steps). {also_affected(layers, where)}",
            "add residual connections or normalisation, replace sigmoid and tanh with ReLU or "
            "GELU, and check the scale of the initial weights.",
        )
