"""Detects weights, and copies of them, that should change and do not."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import LEARNING_RATE, OBJECTIVE, Fact, SeriesKey
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.block import Block, Mask, StatsGrid
from tensorvitals.rules.engine.layer_rule import (
    ALWAYS,
    NEVER,
    UNLESS_CONVERGED,
    Candidate,
    LayerRule,
    StreakCounter,
    StreakHits,
    also_affected,
    pad_columns,
)
from tensorvitals.rules.engine.model_info import ModelInfo
from tensorvitals.rules.engine.zero_start import ZeroStart
from tensorvitals.rules.restored_weights import RestoredWeights, UndoneUpdates
from tensorvitals.rules.weight_copies import copy_faults

# Values of a finding's `cause`.
ROUNDED_AWAY = "rounded_away"
UNDONE = "undone"


class NotUpdating(LayerRule):
    """Reports weights that get gradients but do not change.

    The rule covers a learning rate of 0, an optimizer that never steps, updates that 16-bit weights
    round away, and master weights that are not copied back. It also covers an EMA or target copy in
    the model that does not follow its source, or that shares its memory. Weights that are all
    restored after every update are reported after five times `steps`, or when the run ends. A rate
    that begins at 0 is a note, and an alarm while it stays there after a warm-up's first turn.

    Args:
        steps: The number of consecutive recorded steps for which the condition must hold.
        share: For float16 and bfloat16 weights, the fraction of the values with a gradient that
            must stay unchanged.
    """

    kind = "not_updating"
    steps: int = 20
    share: float = 0.9

    def prepare(self) -> None:
        self._whole = StreakCounter(self.steps)
        self._groups = StreakCounter(self.steps)
        self._rounded = StreakCounter(self.steps)
        self._moved = np.zeros(0, bool)
        self._behind_masters = StreakCounter(self.steps)
        self._last_fingerprints = np.zeros(0, np.uint64)
        self._last_read = -1, np.zeros(0, np.uint64)  # a step, and its weights' fingerprints
        self._restored = RestoredWeights(self.steps)
        self._undone: Finding | None = None
        self._start = ZeroStart()
        self._unstarted: Finding | None = None  # for the steps before the rate first left 0

    def check(self, block: Block) -> Iterator[Finding]:
        self._start.update(block)
        yield from super().check(block)
        if self._unstarted and self._start.rose_at is not None:
            message = f"{self._unstarted.message} It rose at step {self._start.rose_at}."
            yield dataclasses.replace(self._unstarted, severity="note", message=message)
            self._unstarted = None
        elif self._unstarted:
            severity = "note" if self._start.may_rise else self._unstarted.severity
            if self._is_new(finding := dataclasses.replace(self._unstarted, severity=severity)):
                yield finding
        undone = self._restored.update(block)
        if self._undone and not (undone and undone.since == self._undone.step):
            yield self.withdraw(self._undone)  # an update was kept after all
            self._undone = None
        if undone and not self._undone:
            self._undone = self._describe_undone(undone)
            yield self._undone

    def candidates(self, block: Block) -> Iterator[Candidate]:
        if block.model.has_master_weights:
            yield from self._not_copied_back(block)
        update = block.stats("update")
        if not update.series:
            yield from self._never_stepped(block)
            return
        gradient = block.beside(update, "weight_grad")
        has_gradient_flow = update.present & (gradient.rms > 0)
        is_paused = _rate_is_zero(block, update)
        # Below this, float32 rounds most of an update away.
        is_unchanged = update.rms <= 3e-8 * block.beside(update, "weight").rms
        is_unchanged = is_unchanged | is_paused | (update.rms == 0)
        # A cyclic rate may be 0, or an optimizer idle, in just the steps that are read.
        is_idle = (is_paused | (update.rms == 0)) & self._moved_unread(block, update)
        is_paused &= ~is_idle
        is_unchanged &= ~is_idle
        counts = has_gradient_flow & block.trait(update, layer_predicates.is_not_bias)
        all_unchanged = (is_unchanged | ~counts).all(1) & ~_has_unmeasured_update(block)
        if hits := self._whole.update_one(block.steps, all_unchanged, counts.any(1)):
            are_all_paused = bool((is_paused | ~has_gradient_flow)[hits.rows[0]].all())
            candidate = self._all_unchanged(block, hits, are_all_paused)
            has_begun = self._start.rose_at is not None and self._start.rose_at <= hits.since[0]
            if are_all_paused and not has_begun:
                self._unstarted = candidate.finding
            else:
                yield candidate

        has_gradient_flow &= self.covered(block, update)
        if hits := self._groups.update(
            block.steps, is_paused & ~all_unchanged[:, None], has_gradient_flow
        ):
            yield self._paused_group(block, update, hits)
        if (is_16_bit := block.trait(update, _is_16_bit)).any():
            # A row of an embedding that had no gradient was not meant to move.
            lost = 1 - (1 - update.zero_fraction) / (1 - gradient.zero_fraction)
            is_lost = (
                (lost >= self.share) & is_16_bit & ~is_paused & (gradient.zero_fraction < 0.99)
            )
            is_lost &= ~(is_idle & _rate_is_zero(block, update))
            if hits := self._rounded.update(block.steps, is_lost, has_gradient_flow):
                yield self._rounded_away(block, update, hits, hits.at(lost))

    def _moved_unread(self, block: Block, update: StatsGrid) -> Mask:
        """Return where a weight has changed across steps that were not read."""
        step, last = self._last_read
        now = block.beside(update, "weight").fingerprint
        self._last_read = int(block.steps[-1]), now[-1]
        earlier = np.vstack([pad_columns(last, now.shape[1]), now[:-1]])
        follows_gap = np.diff(block.steps, prepend=step) > 1
        return np.asarray(follows_gap[:, None] & (earlier != now) & (earlier != 0))

    def _candidates_of_fact(self, model: ModelInfo, fact: Fact) -> Iterator[Candidate]:
        for fault in copy_faults(fact):
            alarm_when = ALWAYS if fault.is_alarm else NEVER
            yield self.candidate(alarm_when, fault.step, fault.where, *fault.lines)

    def _all_unchanged(self, block: Block, hits: StreakHits, is_paused: bool) -> Candidate:
        rates = [block.at_steps(n)[hits.rows[0]] for n in block.metric_names if _is_rate(n)]
        return self.candidate(
            ALWAYS if is_paused else UNLESS_CONVERGED,
            hits.since[0],
            "",
            f"The weights have stopped moving, from step {hits.since[0]}",
            f"For {self.steps} steps in a row there were gradients, but almost no update. "
            + (f"The learning rate is {np.fmax.reduce(rates):.3g}." if rates else ""),
            "check the schedule: one given in epochs must not be stepped at every batch."
            if is_paused
            else "check the learning rate and its schedule, and that zero_grad() does not come "
            "between backward() and step().",
        )

    def _describe_undone(self, undone: UndoneUpdates) -> Finding:
        return self.finding(
            # Adaptation to each test sample, and a search that rejects steps, use each update once.
            severity="note" if undone.were_used else "warning",
            step=undone.since,
            cause=UNDONE,
            where="",
            message=f"Every update is undone before the next step, from step {undone.since}\n"
            f"In {undone.steps:,} recorded steps the optimizer changed the weights, and each "
            "began with the same weights, bit for bit.",
            advice="look in the loop for a load_state_dict, or a copy of saved weights, after "
            "optimizer.step().",
        )

    def _paused_group(self, block: Block, update: StatsGrid, hits: StreakHits) -> Candidate:
        parts = block.model.parts(hits.names(update))
        where = next(iter(parts))
        return self.candidate(
            NEVER,  # a common way to freeze layers for a while
            hits.since.min(),
            where,
            f"The learning rate of {module_label(where)} is 0, from step {hits.since.min()}",
            f"It has been 0 for {self.steps} steps, while other layers train. "
            f"{also_affected(parts, where)}",
            "if it is meant to learn, check its parameter group and the schedule.",
        )

    def _rounded_away(
        self, block: Block, update: StatsGrid, hits: StreakHits, lost: np.ndarray
    ) -> Candidate:
        names = hits.names(update)
        worst = int(lost.argmax())
        where = names[worst]
        return self.candidate(
            ALWAYS,
            hits.since[worst],
            where,
            f"Updates to {where} are rounded away, from step {hits.since[worst]}",
            f"In {block.model.parameters[where].dtype}, {lost[worst]:.0%} of its values with a "
            f"gradient did not move (limit {self.share:.0%}, for {self.steps} steps). "
            f"{also_affected(names, where)}",
            "keep the weights in float32 and use autocast, or use an optimizer with float32 "
            "master weights or stochastic rounding.",
            cause=ROUNDED_AWAY,
        )

    def _not_copied_back(self, block: Block) -> Iterator[Candidate]:
        weight = block.stats("weight")
        fingerprints = weight.fingerprint
        last = pad_columns(self._last_fingerprints, fingerprints.shape[1])
        earlier = np.vstack([last, fingerprints[:-1]])
        self._last_fingerprints = fingerprints[-1]
        is_unchanged = (fingerprints == earlier) | (earlier == 0)
        # In 16 bits a vector, such as a norm's, may rightly stay the same for long.
        counts = block.trait(weight, _has_master_matrix) & self.covered(block, weight)
        counts = counts & weight.present & (block.beside(weight, "weight_grad").rms > 0)
        # A weight that has ever changed is connected to its master.
        self._moved = pad_columns(self._moved, len(weight.series)) | (~is_unchanged).any(0)
        counts &= ~self._moved
        if hits := self._behind_masters.update(block.steps, is_unchanged, counts):
            names = hits.names(weight)
            matrices = int(block.trait(weight, _has_master_matrix).sum())
            where = "" if len(names) == matrices else names[0]
            yield self.candidate(
                ALWAYS if not where or not block.trait(weight, _is_16_bit).any() else NEVER,
                hits.since.min(),
                where,
                f"The optimizer's updates do not reach {module_label(where)}, "
                f"from step {hits.since.min()}",
                f"It trains separate master weights, which have changed. In {self.steps} steps "
                f"with gradients, {len(names)} of the model's {matrices} matrices did not.",
                "after each optimizer.step(), copy the master weights back with p.data.copy_(). "
                "Views of a flat buffer are cut off from it when the model is cast or moved.",
            )

    def _never_stepped(self, block: Block) -> Iterator[Candidate]:
        backwards = len(block.metric(OBJECTIVE)[0])
        has_stepped = block.first != block.last or any(map(_is_rate, block.metric_names))
        if block.model.optimizers and not has_stepped and backwards >= self.steps:
            yield self.candidate(
                ALWAYS,
                block.first,
                "",
                f"The optimizer never stepped, from step {block.first}",
                f"The run ended after {backwards:,} calls of backward with no update.",
                "call optimizer.step(), on the optimizer that was given to watch().",
            )


def _has_unmeasured_update(block: Block) -> Mask:
    """Return the steps in which a weight has no update row because it changed too unevenly."""
    gradient = block.stats("weight_grad")
    is_expected = block.trait(gradient, layer_predicates.is_trainable) & block.trait(
        gradient, layer_predicates.is_trained
    )
    is_missing = is_expected & (gradient.rms > 0) & ~block.beside(gradient, "update").present
    return np.asarray(is_missing.any(1))


def _rate_is_zero(block: Block, update: StatsGrid) -> Mask:
    is_zero = np.zeros(update.present.shape, bool)
    for name in filter(_is_rate, block.metric_names):
        if not block.metric(name)[1].all():
            members = block.trait(update, _rate_name, object) == name
            is_zero |= (block.at_steps(name) == 0)[:, None] & members
    return is_zero


def _is_rate(metric: str) -> bool:
    return metric.startswith(f"{LEARNING_RATE}/")


def _rate_name(model: ModelInfo, series: SeriesKey) -> str:
    parameter = model.parameters.get(series.name)
    return f"{LEARNING_RATE}/{parameter and parameter.group}"


def _has_master_matrix(model: ModelInfo, series: SeriesKey) -> bool:
    parameter = model.parameters.get(series.name)
    is_matrix = parameter is not None and parameter.trainable and parameter.dimensions > 1
    return is_matrix and layer_predicates.has_no_optimizer(model, series)


def _is_16_bit(model: ModelInfo, series: SeriesKey) -> bool:
    parameter = model.parameters.get(series.name)
    is_16_bit = parameter is not None and parameter.dtype in ("float16", "bfloat16")
    return is_16_bit and layer_predicates.is_not_bias(model, series)
