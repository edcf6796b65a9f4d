"""Detects activations that grow without bound, and updates too large for their weights."""

from collections.abc import Iterator

import numpy as np

from tensorvitals.core.findings import QUERIES_AND_KEYS
from tensorvitals.core.records import SeriesKey
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.block import Block, Floats, StatsGrid
from tensorvitals.rules.engine.layer_rule import (
    ALWAYS,
    IF_SLOW,
    IF_STALLED,
    UNLESS_IMPROVING,
    Candidate,
    LayerRule,
    RecentMinimum,
    StreakCounter,
    StreakHits,
    also_affected,
)
from tensorvitals.rules.engine.loss_trend import STALLED, UNKNOWN
from tensorvitals.rules.engine.model_info import ModelInfo

# A weight that starts at or near zero is treated as having this typical initial RMS.
SMALL_WEIGHT = 0.02
# Behind a norm, a residual stream can grow a hundredfold in a run that learns well.
_UNLESS_FALLING = frozenset({UNKNOWN, STALLED})


class ActivationGrowth(LayerRule):
    """Reports a layer whose output's RMS has grown far above its recent minimum.

    Args:
        factor: The limit, as a multiple of the recent minimum, which is taken as at least 1.
            Attention logits are a product, so for queries and keys the growth is squared.
        steps: The number of consecutive recorded steps for which the condition must hold.
    """

    kind = "activation_growth"
    factor: float = 30.0
    steps: int = 10

    def prepare(self) -> None:
        self._baseline = RecentMinimum(floor=1)
        self._lowest = RecentMinimum(floor=1, rise_per_step=1)
        self._grown = StreakCounter(self.steps)
        self._crept = StreakCounter(self.steps)

    def candidates(self, block: Block) -> Iterator[Candidate]:
        output = block.stats("output")
        before = self._baseline.update(block, output.rms)
        is_attention = block.trait(output, _feeds_attention)
        growth = (output.rms / np.fmax(before, 1)) ** np.where(is_attention, 2, 1)
        # Masks and positions can have any size, and pass no gradient.
        seen = output.present & (block.matches(output, "output_grad") >= 0)
        seen &= self.covered(block, output)
        if hits := self._grown.update(block.steps, growth > self.factor, seen):
            # The model's own output grows as it becomes confident, or to reach large targets.
            last = layer_predicates.positions(block, output).argmax()
            is_hidden = not (growth[hits.rows[0], last] > self.factor**0.5)
            is_hidden &= not block.progress.is_rl  # a critic need not be the last to run
            alarm_when = _UNLESS_FALLING if is_hidden else IF_STALLED
            if is_attention[hits.columns].any():
                alarm_when = ALWAYS
            yield self._describe(output, hits, before, is_attention, alarm_when)
        # Attention logits can also creep up over thousands of steps.
        if is_attention.any():
            lowest = self._lowest.update(block, output.rms)
            is_huge = is_attention & (output.rms > self.factor * np.fmax(lowest, 1))
            if hits := self._crept.update(block.steps, is_huge, seen):
                yield self._describe(output, hits, lowest, is_attention, ALWAYS, is_slow=True)

    def _describe(
        self,
        output: StatsGrid,
        hits: StreakHits,
        before: Floats,
        is_attention: np.ndarray,
        alarm_when: frozenset[str],
        is_slow: bool = False,
    ) -> Candidate:
        names = hits.names(output)
        first = int(hits.since.argmin())
        where = names[first]
        since = hits.since[first]
        column = hits.columns[first]
        power = 0.5 if is_attention[column] and not is_slow else 1
        limit = self.factor**power * max(before[column], 1)
        return self.candidate(
            alarm_when,
            since,
            where,
            f"Activations are growing, first in {module_label(where)}, from step {since}",
            f"Its output's RMS went from {before[column]:.3g} to {hits.at(output.rms)[first]:.3g} "
            f"(limit {limit:.3g}, for {self.steps} steps). {also_affected(names, where)}",
            "it feeds attention logits: normalise queries and keys, or lower the learning rate."
            if is_attention[column]
            else "lower the learning rate, add weight decay, or normalise this layer's output.",
            cause=QUERIES_AND_KEYS if is_attention[column] else None,
            slot=output.series[column].slot,
        )


class UpdateSize(LayerRule):
    """Reports optimizer updates that are too large for their weight matrix.

    Args:
        ratio: The limit for an update's RMS, as a fraction of the weight's. Large updates inflate a
            weight, so its RMS is taken at its recent minimum, and as at least 0.02. A single update
            over ten times the limit is enough.
        steps: The number of consecutive recorded steps for which the condition must hold.
    """

    kind = "update_size"
    ratio: float = 0.3
    steps: int = 5

    def prepare(self) -> None:
        self._baseline = RecentMinimum(SMALL_WEIGHT)
        self._streaks = StreakCounter(self.steps)
        self._jumps = StreakCounter(1)

    def candidates(self, block: Block) -> Iterator[Candidate]:
        update = block.stats("update")
        size = self._baseline.update(block, block.beside(update, "weight").rms)
        size = np.maximum(size, SMALL_WEIGHT)
        ratios = update.rms / size
        is_matrix = block.trait(update, layer_predicates.is_matrix)
        seen = is_matrix & update.present & self.covered(block, update)
        lasting = self._streaks.update(block.steps, ratios > self.ratio, seen)
        # One such step can kill every unit, after which there is no second large update.
        sudden = self._jumps.update(block.steps, ratios > 10 * self.ratio, seen)
        if hits := lasting or sudden:
            names = hits.names(update)
            worst = int(hits.at(ratios).argmax())
            where = "" if len(names) == is_matrix.sum() > 1 else names[worst]
            column = hits.columns[worst]
            in_streak = seen[:, column] & (block.steps >= hits.since[worst])
            peak = np.nanargmax(np.where(in_streak, ratios[:, column], 0)[: hits.rows[worst] + 1])
            if_huge = UNLESS_IMPROVING if block.progress.is_rl else IF_SLOW
            yield self.candidate(
                if_huge if hits.at(ratios)[worst] > 3 * self.ratio else IF_STALLED,
                hits.since.min(),
                where,
                f"Updates are too large for {module_label(where)}, from step {hits.since.min()}",
                f"Step {block.steps[peak]} moved {names[worst]} by {ratios[peak, column]:.3g} "
                f"times its size, taken as an RMS of {size[column]:.4g} (limit {self.ratio:g} for "
                f"{self.steps} steps, or {10 * self.ratio:g} once). "
                f"{also_affected(names, names[worst])}",
                "lower the learning rate tenfold or more, or warm it up.",
                weight=names[worst],
                weight_step=int(block.steps[peak]),
            )


def _feeds_attention(model: ModelInfo, series: SeriesKey) -> bool:
    return series.slot == 0 and model.feeds.get(series.name) == "attention"
