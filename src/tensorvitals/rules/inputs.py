"""Detects problems in the model's inputs: a repeated batch, or badly scaled values."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import SeriesKey
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.block import Block, Mask, StatsGrid
from tensorvitals.rules.engine.layer_rule import (
    ALWAYS,
    IF_SLOW,
    IF_STALLED,
    NEVER,
    Candidate,
    LayerRule,
    StreakCounter,
    StreakHits,
    pad_columns,
)
from tensorvitals.rules.engine.model_info import ModelInfo

_FRESH_STEPS = 5  # consecutive new batches that show that the loader works
_FIRST_LAYERS = 3
_MIN_VALUES = 16
_RAW_OBSERVATIONS = 10  # times `large`
_ADVICE = "normalise the data to a mean near 0 and a standard deviation near 1."


class RepeatedBatch(LayerRule):
    """Reports a model whose inputs are bit-identical from step to step.

    The finding is a warning if the batches varied earlier, or a loader of several batches is
    started again for each step. Otherwise it is a note.

    Args:
        steps: The number of consecutive recorded steps for which the condition must hold.
    """

    kind = "repeated_batch"
    steps: int = 20

    def prepare(self) -> None:
        self._streaks = StreakCounter(self.steps)
        self._fresh = StreakCounter(_FRESH_STEPS)
        self._last_fingerprint = np.zeros(1, np.uint64)
        self._fresh_from: int | None = None
        self._last_step = -2
        self._neighbors_differ = False  # the latest two consecutive steps had different batches
        self._restarts: str | None = None  # the evidence, if a loader has more to give

    def check(self, block: Block) -> Iterator[Finding]:
        for fact in block.facts:
            if fact.kind == "loader_restarts":
                loader = fact.data["loader"]
                if loader["is_endless"] or (loader["batches"] or 0) > 1:
                    count = f"{loader['batches']:,}" if loader["batches"] else "endless"
                    self._restarts = (
                        "The loop starts the loader again and again, and takes only the first of "
                        f"its {count} batches."
                    )
        return super().check(block)

    def candidates(self, block: Block) -> Iterator[Candidate]:
        inputs = block.stats("input")
        own = layer_predicates.model_inputs(inputs)
        seen = inputs.present[:, own].sum(1) > 0
        if not seen.any():
            return
        fingerprints = inputs.fingerprint[seen][:, own].sum(1)
        steps = block.steps[seen]
        is_same = fingerprints == np.concatenate([self._last_fingerprint, fingerprints[:-1]])
        self._last_fingerprint = fingerprints[-1:]
        if hits := self._fresh.update_one(steps, ~is_same, seen[seen]):
            self._fresh_from = int(hits.since[0])
        if hits := self._streaks.update_one(steps, self._is_stuck(steps, is_same), seen[seen]):
            since = hits.since[0]
            got_stuck = self._fresh_from is not None and self._fresh_from < since
            # PPO repeats a rollout for many epochs, and a policy may settle on one episode.
            if_stuck = IF_STALLED if block.progress.is_rl else ALWAYS
            yield self.candidate(
                if_stuck if got_stuck or self._restarts else NEVER,
                since,
                "",
                f"The model gets the same batch at every step, from step {since}",
                f"Its inputs were identical for {self.steps} steps in a row. "
                + (
                    "Before that, each step had a new batch."
                    if got_stuck
                    else self._restarts
                    or "That is intended only in full-batch training, or if you reuse batches."
                ),
                "check that the loop takes a new batch: next(iter(loader)) starts again each time.",
            )

    def _is_stuck(self, steps: NDArray[np.int64], is_same: Mask) -> Mask:
        """Leave out a short epoch, which may show the same batch in each step that is read."""
        is_next = np.diff(steps, prepend=self._last_step) == 1
        differs = np.append(self._neighbors_differ, ~is_same[is_next])[is_next.cumsum()]
        self._last_step = int(steps[-1])
        self._neighbors_differ = bool(differs[-1])
        return np.asarray(is_same & ~differs)


class InputScale(LayerRule):
    """Reports a model input that is constant, too large or too small.

    Args:
        large: An input is too large if its RMS is over this, and the first layers' outputs are
            large too.
        small: An input is too small if no absolute value reaches this.
        steps: The number of consecutive recorded steps for which the condition must hold.
    """

    kind = "input_scale"
    large: float = 20.0
    small: float = 0.01
    steps: int = 5

    def prepare(self) -> None:
        self._blank = StreakCounter(self.steps)
        self._large = StreakCounter(self.steps)
        self._small = StreakCounter(self.steps)
        self._is_handled = np.zeros(0, bool)

    def candidates(self, block: Block) -> Iterator[Candidate]:
        inputs = block.stats("input")
        seen = inputs.present & layer_predicates.model_inputs(inputs) & self.covered(block, inputs)
        if not seen.any():
            return
        # Masks, flags and start tokens are constant too, so it must be the largest input.
        is_main = seen & (inputs.count >= np.where(seen, inputs.count, 0).max(1, keepdims=True))
        is_constant = (inputs.min == inputs.max) | (inputs.count == 0)
        is_blank = is_main & is_constant & ((inputs.count >= _MIN_VALUES) | (inputs.count == 0))
        is_blank &= (is_constant | ~is_main).all(1, keepdims=True)
        if hits := self._blank.update(block.steps, is_blank, seen):
            value = hits.at(inputs.max)[0]
            evidence = "it had no values" if np.isnan(value) else f"every value was {value:g}"
            is_only = (is_constant | ~seen)[hits.rows[0]].all()
            is_first = inputs.series[hits.columns[0]].slot == 0
            advice = "look at a batch as the model gets it, and check the loader and transforms."
            when = ALWAYS if is_only or (is_first and not value) else NEVER
            if block.progress.is_rl and value:  # a bandit has one state
                when = NEVER
            yield self._describe(when, inputs, hits, "is blank", evidence, advice)

        is_large = seen & (inputs.rms > self.large)
        if is_large.any():
            shows = self._shows_in_first_layers(block, inputs)
            # An input that was large without effect is not the cause if those layers grow later.
            self._is_handled = pad_columns(self._is_handled, len(inputs.series))
            self._is_handled |= (is_large & ~shows).sum(0) > (is_large & shows).sum(0)
            is_large &= shows & ~self._is_handled
        if hits := self._large.update(block.steps, is_large, seen):
            low, high, rms = (hits.at(v)[0] for v in (inputs.min, inputs.max, inputs.rms))
            evidence = f"it ran from about {low:.3g} to {high:.3g}, with an RMS of {rms:.3g} "
            evidence += f"(limit {self.large:g})"
            hint = " Pixels need dividing by 255." if low >= 0 and 200 < high <= 255 else ""
            # Many environments give positions or speeds in the tens, and agents learn from them.
            is_raw = block.progress.is_rl and not hint and rms < _RAW_OBSERVATIONS * self.large
            when = IF_STALLED if is_raw else ALWAYS
            yield self._describe(when, inputs, hits, "is not scaled", evidence, _ADVICE + hint)

        peak = np.fmax(inputs.max, -inputs.min)
        is_small = is_main & (peak < self.small) & ~is_constant
        if hits := self._small.update(block.steps, is_small, seen):
            evidence = f"its largest value was {hits.at(peak)[0]:.2g} (limit {self.small:g})"
            advice = f"{_ADVICE} Was it divided twice?"
            yield self._describe(IF_SLOW, inputs, hits, "is tiny", evidence, advice)

    def _shows_in_first_layers(self, block: Block, inputs: StatsGrid) -> Mask:
        """Return where the first layers' outputs are large too.

        This excludes token ids and time steps, and models that scale their own input.
        """
        output = block.stats("output")
        is_recurrent = block.trait(output, layer_predicates.is_recurrent)
        is_first = block.trait(output, layer_predicates.is_linear) | is_recurrent
        # A norm hides the input's scale. So does an embedding, unless another input bypasses it.
        hides = (
            _is_norm_or_embedding if layer_predicates.model_inputs(inputs).sum() == 1 else _is_norm
        )
        is_first &= block.trait(output, hides).cumsum() == 0
        first = np.flatnonzero(is_first)[:_FIRST_LAYERS]
        size = np.fmax.reduce(output.rms[:, first], 1, initial=0)[:, None]
        shows = size > np.maximum(self.large / 4, inputs.rms / 20)
        if is_recurrent[:1].any():  # its output is bounded, but saturates
            shows |= (output.rms[:, :1] > 0.4) & np.array([s.slot == 0 for s in inputs.series])
        return np.asarray(shows)

    def _describe(
        self,
        when: frozenset[str],
        inputs: StatsGrid,
        hits: StreakHits,
        what: str,
        evidence: str,
        advice: str,
    ) -> Candidate:
        where, _, slot, _ = inputs.series[hits.columns[0]]
        headline = f"Input {slot} of {module_label(where)} {what}, from step {hits.since[0]}"
        details = f"For {self.steps} steps in a row, {evidence}."
        return self.candidate(when, hits.since[0], where, headline, details, advice, slot=slot)


def _is_norm(model: ModelInfo, series: SeriesKey) -> bool:
    return "Norm" in model.types.get(series.name, "")


def _is_norm_or_embedding(model: ModelInfo, series: SeriesKey) -> bool:
    return _is_norm(model, series) or "Embedding" in model.types.get(series.name, "")
