"""Detects a training loss that climbs slowly and stays up. This needs no model."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tensorvitals.core import metric_roles as roles
from tensorvitals.core.findings import Finding
from tensorvitals.core.records import OBJECTIVE
from tensorvitals.rules.climbs import Climb, Scales
from tensorvitals.rules.engine import layer_predicates
from tensorvitals.rules.engine.adam_ratios import HighAdamRatios
from tensorvitals.rules.engine.block import Block, Floats
from tensorvitals.rules.engine.circumstances import Circumstances, Explanation, WeightRise
from tensorvitals.rules.engine.metric_history import MetricHistory
from tensorvitals.rules.engine.progress import has_several_losses
from tensorvitals.rules.engine.rule import EarlyRule, Names

_OF_FIRST = 0.05  # the least rise, as a fraction of the first loss
_FAR_WORSE = 2.0  # times the first loss, which no schedule explains
_RUINED = 10.0  # times the first loss, which no change of data explains
_DOUBLED = 2.0  # the least factor of a climb that is an alarm with one sign of damage
_BEYOND_CURRICULA = 2.3  # the same with no sign, after the noise is allowed for
_BEYOND_STAGES = 2.75  # the same, if the noise could hide that it came in jumps
_BEYOND_WEIGHT = 2.0  # times the growth of a weight in the loss, from which it explains no climb
_TRIPLED = 3.0
_CALM_STEPS = 96  # between searches, while the loss is near its lowest
_MAX_PARTS = 8
_MAX_PASSED = 10  # rises that came back, after which a run is taken to have them by nature
# These are kept beside the metrics, and not recorded.
_WEIGHTS = "optimizer/weight_rms"
_INPUTS = "optimizer/input_norm"


class Divergence(EarlyRule):
    """Reports a training loss that climbs gradually and stays up.

    The rise must stand out from the noise and from the rises that passed before it, and be at least
    5% of the first loss. Harder data also raises a loss, so the finding is a note unless there are
    two signs of damage: the weights doubled or halved; the gradient norm grew twice as much as the
    loss, or four times, which counts as two; validation got worse; the loss is back at its first
    value. A rise in jumps needs three. With no model, a gradual rise is also an alarm if the loss
    has doubled with one sign, grown about 2.5 times or become erratic, unless the gradient norm
    stayed level. An alarm becomes a note if the loss comes back.

    While a weight in the loss grows about as much as the loss, the signs count only once the
    model's weights have tripled or shrunk to a third. Ten times the first loss is still an alarm.

    These are not reported: a rise during which validation improves and, below twice the first loss,
    one that only undoes a sudden drop, follows a restart of the learning rate or a logged weight or
    sequence length, or leaves out most of the loss's parts. Nor are the losses of reinforcement
    learning and GANs, and any that can be negative.

    Args:
        rise: The minimum rise, as a fraction of the level before it.
        steps: The minimum number of steps since the rise began, unless the run has ended.
        loss: The name of the training loss, or a list of names. By default it is the value given to
            `backward` or, with no model, the logged total loss.
    """

    kind = "divergence"
    rise: float = 0.15
    steps: int = 50
    loss: Names = None

    def prepare(self) -> None:
        self._name: str | None = None
        self._circumstances = Circumstances()
        self._adam_ratios = HighAdamRatios()
        self._others: dict[str, MetricHistory] = defaultdict(MetricHistory)
        self._passed = 0
        self._is_off = False
        self._begin()

    def _begin(self) -> None:
        self._curve = Scales()
        self._waiting: list[tuple[Floats, Floats]] = []  # steps and values, not yet in the curve
        self._searched_at = -math.inf
        self._first = math.nan
        self._lowest = math.inf
        self._reported: tuple[Finding, Climb] | None = None

    def applies_to(self, signals: object) -> bool:
        return not self._is_off

    def check(self, block: Block) -> Iterator[Finding]:
        for fact in block.facts:
            self._circumstances.notice(fact)
        self._adam_ratios.update(block)
        names = block.all_metric_names
        if (name := roles.training_loss(names, self.loss)) != self._name:
            self._name = name
            self._begin()
        steps, values = block.curve(name)
        if len(values) and values.min() <= 0:
            self._is_off = bool(values.min() < 0)  # such a loss has no scale
            steps = steps[values > 0]  # a step without signal sets no level
            values = values[values > 0]
        is_due = block.is_last or self._reported is not None
        if len(values):
            self._waiting.append((steps.astype(float), values))
            level = sorted(values.tolist())[len(values) // 2]
            is_due |= level > self._lowest * (1 + self.rise) + _OF_FIRST / 2 * self._first
            is_due |= block.last - self._searched_at >= _CALM_STEPS or math.isnan(self._first)
        for other in _companions(names):
            if other != name and other in block.metric_names:
                self._others[other].update(block, other)
        if len(block.steps):
            self._follow_model(block)
        if is_due and not self._is_off:
            self._searched_at = block.last
            yield from self._search(block)

    def _follow_model(self, block: Block) -> None:
        grid = block.stats("weight")
        is_used = grid.present & block.trait(grid, layer_predicates.is_trainable)
        counts = grid.count.sum(1, where=is_used)
        squares = (grid.norm**2).sum(1, where=is_used)
        is_read = squares > 0
        self._others[_WEIGHTS].add(grid.steps[is_read], np.sqrt(squares / counts)[is_read])
        grid = block.stats("input")
        norms = np.nansum(grid.norm[:, layer_predicates.model_inputs(grid)], 1)
        self._others[_INPUTS].add(grid.steps[norms > 0], norms[norms > 0])

    def _search(self, block: Block) -> Iterator[Finding]:
        changed = []
        if self._waiting:
            steps, values = map(np.concatenate, zip(*self._waiting, strict=True))
            self._waiting = []
            self._first = float(values[0]) if math.isnan(self._first) else self._first
            self._lowest = min(self._lowest, float(np.median(values)))
            changed = self._curve.add(steps, values)
        if self._reported:
            yield from self._retract(*self._reported)
            if not self._reported or self._reported[0].is_alarm:
                return
        for scale in self._curve.scales if block.is_last else changed:
            climb = scale.climb(self.rise, _OF_FIRST * self._first)
            if climb is None or (climb.end - climb.start < self.steps and not block.is_last):
                continue
            if not block.progress.is_supervised or has_several_losses(block):
                self._is_off = True
                return
            if self._is_explained(block.all_metric_names, climb):
                continue
            weight = self._weight_rise(climb)
            signs = [] if weight else self._signs_of_damage(block.all_metric_names, climb)
            needed = 2 if climb.is_gradual else 3
            if len(signs) >= needed or self._is_too_high(block, climb, bool(signs)):
                finding = self._adam_ratios.explain(self._describe(block, climb, signs))
                if self._reported and self._reported[0].step != finding.step:
                    yield self.withdraw(self._reported[0])
                self._reported = finding, climb
                yield finding
                return
            if climb.is_gradual and not self._reported and self._passed < _MAX_PASSED:
                self._reported = self._describe_unclear(climb, weight), climb
                yield self._reported[0]

    def _is_explained(self, names: tuple[str, ...], climb: Climb) -> bool:
        if self._has_improved(names, climb):
            return True
        return climb.high < _FAR_WORSE * max(self._first, climb.low) and (
            # As in each epoch of a model that memorises, or after a cut of the learning rate.
            climb.high < climb.dropped_from * (1 + self.rise) < self._first
            or self._is_scheduled(names, climb)
            or self._is_in_a_lesser_part(names, climb)
        )

    def _signs_of_damage(self, names: tuple[str, ...], climb: Climb) -> list[str]:
        """Return the evidence that the model got worse. A sign that is listed twice counts so."""
        rise = climb.high / climb.low
        weights = self._growth(_WEIGHTS, climb)
        # Harder data raises the gradient at most as much as the loss. Longer or larger inputs and
        # smaller batches can raise it more.
        has_new_inputs = abs(math.log(self._growth(_INPUTS, climb))) > math.log(1.25)
        gradient = math.nan if has_new_inputs else self._growth(roles.gradient_norm(names), climb)
        validation = self._growth(next(iter(roles.validation_losses(names)), None), climb)
        of_gradient = f"the gradient norm grew {gradient:.3g} times"
        signs = [
            (weights > 2 or weights < 0.5, f"the weights' size changed {weights:.3g} times"),
            (gradient > 2 * rise, of_gradient),
            (gradient > 4 * rise, of_gradient),
            (validation > math.sqrt(rise), f"the validation loss grew {validation:.3g} times"),
            (climb.high > 0.9 * self._first and rise > 1.5, "the loss lost all its progress"),
        ]
        return [text for holds, text in signs if holds]

    def _is_too_high(self, block: Block, climb: Climb, has_sign: bool) -> bool:
        """Return whether the loss itself is evidence enough. A log often has no other."""
        start = max(self._first, climb.low)
        if climb.high >= (_RUINED if block.model.is_watched else _FAR_WORSE) * start:
            return True
        is_calm = self._growth(roles.gradient_norm(block.all_metric_names), climb) < 1.5
        if block.model.is_watched or not climb.is_gradual or (is_calm and climb.high < start):
            return False
        if climb.may_be_stages and not climb.is_erratic:
            return climb.high >= max(_BEYOND_STAGES * climb.low, self._first)
        factor = _DOUBLED if has_sign else _BEYOND_CURRICULA * math.exp(climb.noise)
        return climb.is_erratic or climb.high >= factor * climb.low

    def _weight_rise(self, climb: Climb) -> WeightRise | None:
        """Return the rise of a weight in the loss, if that can explain a climb.

        Its term's share of the loss is unknown. But it would not change the model's size much.
        """
        first = climb.start - (climb.end - climb.start) / 4
        rise = self._circumstances.loss_weight_rise(first, climb.end)
        is_enough = rise.factor > 1 and climb.high < _BEYOND_WEIGHT * rise.factor * climb.low
        has_new_size = abs(math.log(self._growth(_WEIGHTS, climb))) > math.log(_TRIPLED)
        return rise if is_enough and not has_new_size else None

    def _growth(self, name: str | None, climb: Climb) -> float:
        """Return the factor by which a metric grew with the loss, or NaN where that is unknown."""
        # What drifts long after the loss has levelled off says nothing about its rise.
        end = min(climb.end, climb.top + max(climb.top - climb.start, self.steps))
        before, after = self._change(name, climb, end)
        return after / before if before > 0 else math.nan

    def _change(self, name: str | None, climb: Climb, end: float = math.inf) -> tuple[float, float]:
        """Return another metric's level before the climb and at its end, or NaN where unknown."""
        curve = self._others.get(name or "") or MetricHistory()
        end = min(end, climb.end)
        quarter = (end - climb.start) / 4
        before = curve.between(climb.start - quarter, climb.start)
        before = before if len(before) else curve.between(-np.inf, climb.start + quarter)[-1:]
        after = curve.between(end - quarter, end if end < climb.end else np.inf)
        if not len(before) or not len(after):
            return math.nan, math.nan
        return float(np.median(before)), float(np.median(after))

    def _is_scheduled(self, names: tuple[str, ...], climb: Climb) -> bool:
        """Return whether a logged setting rose, or the rate went back up to an earlier value."""
        changes = [self._change(name, climb) for name in names if roles.is_loss_setting(name)]
        if any(after > 1.1 * before >= 0 for before, after in changes):
            return True
        if (rates := self._others.get(roles.learning_rate(names) or "")) is None:
            return False
        # The rate's lowest point around the start of the climb, and what came before and after.
        first = max(int((rates.steps < 1.5 * climb.start - climb.end / 2).sum()) - 1, 0)
        low = first + int(rates.values[first:].argmin()) if len(rates.values) else 0
        peak = rates.values[low:].max(initial=0)
        return bool(low and 1.5 * rates.values[low] < peak <= 1.25 * rates.values[:low].max())

    def _has_improved(self, names: tuple[str, ...], climb: Climb) -> bool:
        measures = [roles.Signed(name, -1) for name in roles.validation_losses(names)[:1]]
        for name, sign in filter(None, [roles.validation_metric(names), *measures]):
            before, after = self._change(name, climb)
            is_recent = len(self._others[name].between(2 * climb.start - climb.end, climb.start))
            if is_recent and sign * (after - before) > 0:
                return True
        return False

    def _is_in_a_lesser_part(self, names: tuple[str, ...], climb: Climb) -> bool:
        parts = [self._change(name, climb) for name in roles.training_losses(names)]
        limit = (climb.high / climb.low) ** (1 / 3)
        return sum(before for before, after in parts if after <= before * limit) >= climb.low / 2

    def _describe(self, block: Block, climb: Climb, signs: list[str]) -> Finding:
        name = "The loss" if self._name == OBJECTIVE else self._name
        evidence, advice, _ = self._explain(roles.learning_rate(block.all_metric_names), climb)
        if signs:
            evidence = f"Meanwhile {', and '.join(dict.fromkeys(signs))}. {evidence}".strip()
        return self.finding(
            step=climb.start,
            where="",
            message=f"The loss diverges, from step {climb.start}\n{name} climbed from about "
            f"{climb.low:.3g} to {climb.high:.3g} by step {climb.end}, and has not come back "
            f"(limit {self.rise:.0%})." + (f"\n{evidence}" if evidence else ""),
            advice=advice,
        )

    def _describe_unclear(self, climb: Climb, weight: WeightRise | None) -> Finding:
        reason = (
            "The evidence does not tell a slow divergence from harder data, or from a rise that "
            "will pass."
            if weight is None
            else f"A weight in the loss went from {weight.before:.3g} to {weight.after:.3g}, which "
            "can explain it."
        )
        return self.finding(
            severity="note",
            step=climb.start,
            where="",
            message=f"The loss has risen since step {climb.start}\nIt went from about "
            f"{climb.low:.3g} to {climb.high:.3g}. {reason}",
            advice="if the data did not change and the loss stays up, go back to a checkpoint "
            f"from before step {climb.start}, with a lower learning rate.",
        )

    def _explain(self, rate: str | None, climb: Climb) -> Explanation:
        # Under noise the start is known only roughly.
        reach = (climb.end - climb.start) // 4
        for step in range(climb.start, climb.start + reach + 1, max(reach // 16, 1)):
            if cause := self._circumstances.before(step):
                return cause
        go_back = f"go back to a checkpoint from before step {climb.start}"
        before, after = self._change(rate, climb)
        if after > 1.1 * before > 0:
            return Explanation(
                f"The learning rate was rising, from about {before:.3g} to {after:.3g}.",
                f"{go_back}, and keep the peak of the learning rate under {before:.3g}.",
            )
        if before > 0 and (rates := self._others[rate or ""].values).max() <= rates[0]:
            return Explanation(
                f"The learning rate was {before:.3g}, and had no warm-up.",
                f"{go_back}, with a learning rate three times lower and a warm-up.",
            )
        return Explanation(
            f"The learning rate was {before:.3g}." if before > 0 else "",
            f"{go_back}, with a learning rate three times lower. If it recurs, clip the gradients, "
            "lower Adam's beta2, and look at the data of those steps.",
        )

    def _retract(self, finding: Finding, climb: Climb) -> Iterator[Finding]:
        *finer, own = self._curve.scales[: climb.scale + 1]
        limit = climb.low + (climb.high - climb.low) / 4
        if own.level() < limit or any(scale.is_clearly_under(limit) for scale in finer):
            self._reported = None
            self._passed += 1
            self._is_off = finding.is_alarm and self._passed >= _MAX_PASSED
            yield dataclasses.replace(
                finding,
                severity="note",
                message=f"The loss rose for a time after step {finding.step}\nIt climbed from "
                f"about {climb.low:.3g} to {climb.high:.3g} or more, and was back at "
                f"{self._curve.scales[0].level():.3g} by step {int(self._searched_at)}.",
                advice="",
            )


@functools.lru_cache(maxsize=64)
def _companions(names: tuple[str, ...]) -> list[str]:
    """Return the metrics that may explain a rise of the loss."""
    metric = roles.validation_metric(names)
    return [
        *([metric.name] if metric else []),
        *roles.validation_losses(names)[:1],
        *filter(None, [roles.learning_rate(names), roles.gradient_norm(names)]),
        *roles.training_losses(names)[:_MAX_PARTS],
        *list(filter(roles.is_loss_setting, names))[:_MAX_PARTS],
    ]
