"""Detects layers that output only zeros: dead ReLUs, and spiking neurons that do not fire."""

from collections.abc import Iterator

import numpy as np

from tensorvitals.core.records import SeriesKey
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.block import Block, Floats, Mask, StatsGrid
from tensorvitals.rules.engine.layer_rule import (
    IF_STALLED,
    UNLESS_CONVERGED,
    UNLESS_IMPROVING,
    Candidate,
    LayerRule,
    StreakCounter,
    StreakHits,
    also_affected,
    pad_columns,
)
from tensorvitals.rules.engine.model_info import ModelInfo

FEEDS_DEAD_UNITS = "feeds_dead_units"  # the `cause` if `where` is the layer before the dead units
_SILENT = 0.999  # fraction of zeros
_NEARLY_SILENT = 0.99  # for a ReLU; spikes are often this sparse
_NEGLIGIBLE = 1e-6  # of the largest gradient
_MIN_VALUES = 16  # in a call; fewer may be a loss term or a flag
_MIN_SAMPLES = 16  # of a unit
_MIN_FIRINGS = 3  # of a unit that is alive, on average
# These output zeros only if their input or their weights are zero.
_PASSIVE = ("Dropout", "Identity", "Embedding", "Linear", "Conv", "Norm", "Pool", "latten", "Pad")
_ADVICE = (
    "lower the learning rate or warm it up, and check the scale and bias of the layer's input. "
    "LeakyReLU or GELU can recover where ReLU cannot; spiking neurons may need normalised input "
    "or a lower threshold."
)


class DeadUnits(LayerRule):
    """Reports a layer whose units have stopped firing.

    A layer is dead if `share` of its units never fire, or 99.9% of its outputs are zero (99% for
    ReLU). Per-unit activity is recorded only in the steps that take histograms, so a layer that
    dies partly, late in a run, may be reported up to 128 steps later.

    Args:
        share: The fraction of a layer's units that must be dead.
        steps: The number of consecutive recorded steps for which the condition must hold.
    """

    kind = "dead_units"
    share: float = 0.9
    steps: int = 20

    def prepare(self) -> None:
        self._silent = StreakCounter(self.steps)
        self._mostly = StreakCounter(self.steps)
        self._hidden = StreakCounter(self.steps)
        self._dead_fraction = np.zeros(0)  # as of the latest per-unit record

    def candidates(self, block: Block) -> Iterator[Candidate]:
        output = block.stats("output")
        zeros = output.zero_fraction
        is_relu = block.trait(output, _is_relu)
        covered = self.covered(block, output)
        has_gradient = block.matches(output, "output_grad") >= 0
        can_die = block.trait(output, _can_die) & covered & (has_gradient | is_relu)
        seen = can_die & (output.count >= _MIN_VALUES * output.calls)

        is_silent = zeros >= np.where(is_relu, _NEARLY_SILENT, _SILENT)
        if is_silent.any():
            is_silent &= ~layer_predicates.zero_init_steps(block)[:, None]
        if hits := self._silent.update(block.steps, is_silent, seen):
            is_certain = is_relu[hits.columns[0]] or hits.at(zeros)[0] == 1
            evidence = f"{hits.at(zeros)[0]:.1%} of its outputs were zero"
            yield self._describe(output, hits, 0, is_certain, "has gone silent", evidence)

        dead = self._dead_fractions(block, output, seen & (zeros >= self.share))
        if hits := self._mostly.update(block.steps, np.fmin(zeros, dead) >= self.share, seen):
            first = hits.columns[0]
            evidence = f"{dead[first]:.0%} of its units fired for no sample"
            found = self._describe(output, hits, 0, is_relu[first], "is mostly dead", evidence)
            yield _unless_rl_improves(block, found)

        seen = block.trait(output, _may_feed_relu) & covered & output.present
        if hits := self._hidden.update(block.steps, self._is_cut_off(block, output, seen), seen):
            # Backward stops at the last of these layers, so the earlier ones get no gradient.
            evidence = f"its output averaged {hits.at(output.mean)[-1]:.3g} and almost no "
            evidence += "gradient came back through the function that follows"
            found = self._describe(
                output, hits, -1, True, "feeds dead units", evidence, FEEDS_DEAD_UNITS
            )
            yield _unless_rl_improves(block, found)

    def _dead_fractions(self, block: Block, output: StatsGrid, is_sparse: Mask) -> Floats:
        self._dead_fraction = pad_columns(self._dead_fraction, len(output.series))
        suspects = is_sparse.any(0)
        self._dead_fraction[~suspects] = 0
        if suspects.any():
            columns = {output.series[c].name: c for c in np.flatnonzero(suspects).tolist()}
            for name, units in block.units():
                if name in columns and units.samples >= _MIN_SAMPLES:
                    # In a sparse code, most units miss a small batch by chance.
                    alive = units.active[units.active > 0]
                    is_clear = not len(alive) or alive.mean() * units.samples >= _MIN_FIRINGS
                    self._dead_fraction[columns[name]] = is_clear * (units.active == 0).mean()
        return self._dead_fraction

    def _is_cut_off(self, block: Block, output: StatsGrid, seen: Mask) -> Mask:
        """Detect a dead F.relu, which has no hook, by its negative input and zero gradient."""
        is_negative = seen & ((output.mean < -output.std) | (output.max < 0))
        if not is_negative.any():
            return is_negative
        # Pooling and masks also make gradients sparse, but not in the same units every time.
        gradient = block.beside(output, "output_grad")
        is_starved = gradient.zero_fraction >= self.share
        is_starved &= block.beside(output, "weight_grad").zero_fraction >= self.share
        # The gradient is blocked here only if the next layer still gets one.
        following = np.roll(gradient.rms, -1, 1)
        largest = np.fmax.reduce(gradient.rms, 1, keepdims=True)
        return np.asarray(is_negative & is_starved & ~(following <= _NEGLIGIBLE * largest))

    def _describe(
        self,
        output: StatsGrid,
        hits: StreakHits,
        chosen: int,
        is_certain: bool,
        what: str,
        evidence: str,
        cause: str | None = None,
    ) -> Candidate:
        names = hits.names(output)
        where = names[chosen]
        since = hits.since[chosen]
        return self.candidate(
            UNLESS_CONVERGED if is_certain else IF_STALLED,
            since,
            where,
            f"{module_label(where)} {what}, from step {since}",
            f"For {self.steps} steps in a row, {evidence} (limit {self.share:.0%}). "
            f"{also_affected(names, where)}",
            _ADVICE,
            cause=cause,
        )


def _unless_rl_improves(block: Block, candidate: Candidate) -> Candidate:
    """Many units go dormant in RL, where the few that are left may well be enough."""
    when = candidate.alarm_when & UNLESS_IMPROVING if block.progress.is_rl else candidate.alarm_when
    return candidate._replace(alarm_when=when)


def _is_relu(model: ModelInfo, series: SeriesKey) -> bool:
    return model.types.get(series.name) in ("ReLU", "ReLU6")


def _can_die(model: ModelInfo, series: SeriesKey) -> bool:
    kind = model.types.get(series.name, "")
    return bool(series.name) and series.slot == 0 and not any(word in kind for word in _PASSIVE)


def _may_feed_relu(model: ModelInfo, series: SeriesKey) -> bool:
    is_norm = "Norm" in model.types.get(series.name, "")
    return bool(series.name) and (is_norm or layer_predicates.is_linear(model, series))
