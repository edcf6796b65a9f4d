"""Decides whether a NaN or Inf deserves a finding, and how severe that is."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.metric_roles import (
    is_total_loss,
    is_validation,
    training_losses,
    validation_losses,
)
from tensorvitals.core.nonfinite_event import KIND, NonFiniteEvent
from tensorvitals.core.records import (
    GRAD_SCALE,
    NAN,
    NEGATIVE_INF,
    OBJECTIVE,
    Fact,
    flags_of_number,
)
from tensorvitals.rules import nonfinite_messages as wording
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.rule import Rule
from tensorvitals.rules.logged_values import LoggedNan

_LOCATED_STEPS = 100  # for which an overflow's place stands for those in unread steps
_COLLAPSE = 256  # eight halvings
_OUTSIDE = "forward outside"  # the place of a logged loss


class NonFinite(Rule):
    """Reports each location that produces NaN or Inf, once, and a loss scale that collapses.

    The finding is an error if the value reached the loss, a gradient, a buffer or a weight in
    training. A value that later code removed gives a warning or a note, and masked scores give
    nothing.

    With no model, it also reports a validation loss that is never finite, a logged gradient norm
    that stays NaN while the loss is 0 or level, and in a log with no loss, any metric that turns
    NaN for good.

    Args:
        min_scale: `GradScaler`'s loss scale has collapsed when it is below this, and at most 1/256
            of its peak.
    """

    kind = KIND
    min_scale: float = 1.0

    def prepare(self) -> None:
        self._peak_scale = 0.0
        self._last_overflow = NonFiniteEvent(phase="backward", where="", flags=NAN)
        self._located_at = -math.inf  # the latest overflow in a step that read the layers
        self._reported: dict[str, str] = {}  # severity, by place
        self._last_harmful_step = -1
        self._last_harmless: tuple[int, NonFiniteEvent] | None = None  # with its step
        self._last_finite: dict[str, int] = {}  # the step, by loss
        self._first_step: int | None = None
        self._logged = LoggedNan()
        self._of_metrics: dict[str, Finding] = {}  # the findings about logged losses, by name
        self._never_finite: dict[str, int] = {}  # the first step, by validation loss
        self._gap: Counter[str] = Counter()  # the latest values in a row that were not finite
        self._last_gap: dict[str, int] = {}

    def notice(self, fact: Fact) -> Iterable[Finding]:
        if self._first_step is None:
            self._first_step = fact.step
        if fact.kind == KIND:
            return self._on_event(fact.step, NonFiniteEvent.from_data(fact.data))
        if fact.kind != "loss":
            return ()
        if not math.isfinite(value := fact.data["value"]):
            return self._on_nonfinite_loss(fact.step, fact.data["name"], value)
        if self._gap and fact.data["name"] in self._gap:
            return self._on_finite_again(fact.step, fact.data["name"])
        self._last_finite[fact.data["name"]] = fact.step
        return ()

    def check(self, block: Block) -> Iterator[Finding]:
        if self._never_finite and block.is_last:
            yield from self._check_never_finite(block)
        if "error" not in self._reported.values():
            for finding in self._logged.check(block):
                if finding.severity == "error":  # it explains a validation loss that is NaN
                    yield from map(self.withdraw, self._of_metrics.values())
                    self._of_metrics = {}
                yield finding
        steps, scales = block.metric(GRAD_SCALE)
        if not len(scales) or "error" in self._reported.values():
            return
        peaks = np.maximum.accumulate(np.maximum(scales, self._peak_scale))
        self._peak_scale = peaks[-1]
        for at in np.flatnonzero((scales < self.min_scale) & (scales <= peaks / _COLLAPSE))[:1]:
            collapse = self._last_overflow.replace(
                reached="scale", scale=float(scales[at]), peak_scale=float(peaks[at])
            )
            yield from self._once(int(steps[at]), "error", collapse)

    def _on_event(self, step: int, event: NonFiniteEvent) -> Iterator[Finding]:
        if event.overflowed and not event.layers_unrecorded:
            self._located_at = step
            self._last_overflow = event
        elif event.overflowed and step - self._located_at > _LOCATED_STEPS:
            self._last_overflow = event
        if event.reached is None:
            self._last_harmless = step, event
        else:
            self._last_harmful_step = step
        has_no_place = event.arrival is not None or event.layers_unrecorded
        if has_no_place and "error" in self._reported.values():
            return  # most likely the same fault, between ranks or in a step that read no layers
        if severity := self._severity(step, event):
            yield from self._once(step, severity, event)

    def _severity(self, step: int, event: NonFiniteEvent) -> str | None:
        if event.reached is not None:
            return _severity_if_harmful(event)
        # In the remaining cases, later code removed the value before it had any effect.
        if event.phase == "backward":
            # A step that the scaler skips is routine, unless an op also fails without the scale.
            if not event.overflowed or event.postponed:
                return "note"
            return "warning" if event.op else None
        if event.phase == "input":
            is_expected = event.flags & NAN or event.input_slot or step == self._first_step
            return "note" if is_expected else "warning"
        if event.on_purpose is False:
            return "warning"
        if event.flags == NEGATIVE_INF and (event.on_purpose or not event.is_builtin_layer):
            return None  # masked scores
        by_design = event.on_purpose or event.had_masked_input or step == self._first_step
        # Only a replay can tell whether it was removed on purpose.
        return "note" if by_design or event.not_replayed else "warning"

    def _on_nonfinite_loss(self, step: int, name: str, value: float) -> Iterator[Finding]:
        was_finite = name in self._last_finite
        if name == OBJECTIVE or self._last_harmful_step >= self._last_finite.get(name, 0):
            return  # capture reports it, with more detail
        self._gap[name] += 1
        if not was_finite and (flags_of_number(value) != NAN or is_validation(name)):
            if flags_of_number(value) == NAN:
                self._never_finite.setdefault(name, step)
            return  # a placeholder, such as best_loss = inf
        if is_validation(name) and self._gap[name] <= self._last_gap.get(name, 0):
            return  # a placeholder in the rows between two evaluations
        if self._logged.has_alarm:
            return
        event = NonFiniteEvent(phase="forward", where="", flags=flags_of_number(value))
        if self._last_harmless is not None:
            harmless_step, harmless = self._last_harmless
            if harmless_step == step and harmless.phase != "backward":
                event = harmless
        finite = [other for other, at in self._last_finite.items() if at == step]
        # The loss given to backward may still have been finite.
        if is_validation(name) or OBJECTIVE in finite:
            severity = "warning" if was_finite else "note"
        elif not is_total_loss(name) and any(map(is_total_loss, training_losses(finite))):
            severity = "note"  # a term that is left out of the total when it has no samples
        else:
            severity = "error"
            self._last_harmful_step = step
        for finding in self._once(step, severity, event.replace(reached="metric", metric=name)):
            self._of_metrics[name] = finding
            yield finding

    def _on_finite_again(self, step: int, name: str) -> list[Finding]:
        """Withdraw the finding about a NaN that has proved to stand for "no value"."""
        gap = self._gap.pop(name)
        is_first = name not in self._last_finite
        is_regular = is_validation(name) and gap == self._last_gap.get(name)
        self._last_finite[name] = step
        self._never_finite.pop(name, None)
        self._last_gap[name] = gap
        if not (is_regular or (is_first and gap == 1)) or name not in self._of_metrics:
            return []
        self._reported.pop(_OUTSIDE, None)
        return [self.withdraw(self._of_metrics.pop(name))]

    def _check_never_finite(self, block: Block) -> Iterator[Finding]:
        """Report a validation loss with no finite value. Before the end, it may be yet to come."""
        names = validation_losses(block.all_metric_names)
        is_known = self._logged.has_alarm or set(self._reported.values()) - {"note"}
        if names and all(name in self._never_finite for name in names) and not is_known:
            yield self.finding(
                step=self._never_finite[names[0]],
                where="",
                message=f"{names[0]} is NaN in every evaluation\nThe first was at step "
                f"{self._never_finite[names[0]]}. No checkpoint can be chosen by it.",
                advice="look for validation samples whose labels are all ignored, as when "
                "truncation leaves only the prompt, for an empty validation set, and for "
                "evaluation in float16.",
            )

    def _once(self, step: int, severity: str, event: NonFiniteEvent) -> Iterator[Finding]:
        place = event.nonfinite_state or event.where or event.arrival or f"{event.phase} outside"
        if self._reported.get(place) not in (severity, "error"):
            self._reported[place] = severity
            yield finding_of(step, severity, event)


def finding_before_replay(step: int, event: NonFiniteEvent) -> Finding:
    """Return the finding that is kept if the process is killed during the replay."""
    return finding_of(step, "note" if event.reached is None else _severity_if_harmful(event), event)


def finding_of(step: int, severity: str, event: NonFiniteEvent) -> Finding:
    return Finding(
        kind=KIND,
        severity=severity,
        step=step,
        where=event.nonfinite_state or event.where,
        message=wording.message(step, event),
        advice=wording.advice(event),
        phase=event.phase,
        op=event.op,
        source=event.source,
        micro_batch=event.micro_batch,
        samples=event.samples,
        sample_ids=event.sample_ids,
        cause="other_rank" if event.claim in ("received", "unsure") else None,
        names_rank=wording.names_rank(event),
    )


def _severity_if_harmful(event: NonFiniteEvent) -> str:
    return "warning" if event.mode == "eval" else "error"
