"""NaN and Inf: where they were born, and whether they matter."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensorvitals.findings import Finding, is_validation
from tensorvitals.records import GRAD_SCALE, NAN, NEGATIVE_INF, OBJECTIVE, Fact, flags_of_number
from tensorvitals.rules import nonfinite_wording as wording
from tensorvitals.rules.base import Rule
from tensorvitals.rules.block import Block

_COLLAPSE = 256  # eight halvings


class NonFinite(Rule):
    """Reports each place that gives birth to NaN or Inf, once."""

    kind = "nonfinite"

    # The loss scale has collapsed when it is this low, and far below its peak.
    min_scale: float = 1.0

    def prepare(self) -> None:
        self._peak_scale = 0.0
        self._last_overflow: dict[str, Any] = {}
        self._reported: dict[str, str] = {}  # severity, by place
        self._last_outbreak = -1  # the step
        self._last_harmless: Fact | None = None
        self._last_finite: dict[str, int] = {}  # the step, by loss
        self._first_step: int | None = None

    def notice(self, fact: Fact) -> Iterable[Finding]:
        if self._first_step is None:
            self._first_step = fact.step
        if fact.kind != "loss":
            return self._outbreak(fact) if fact.kind == "nonfinite" else ()
        if not math.isfinite(value := fact.data["value"]):
            return self._loss(fact.step, fact.data["name"], value)
        self._last_finite[fact.data["name"]] = fact.step
        return ()

    def check(self, block: Block) -> Iterator[Finding]:
        steps, scales = block.metric(GRAD_SCALE)
        if not len(scales) or "error" in self._reported.values():
            return
        peaks = np.maximum.accumulate(np.maximum(scales, self._peak_scale))
        self._peak_scale = peaks[-1]
        for at in np.flatnonzero((scales < self.min_scale) & (scales <= peaks / _COLLAPSE))[:1]:
            seen = self._last_overflow or {"phase": "backward", "where": "", "flags": NAN}
            collapse = {"harm": "scale", "scale": float(scales[at]), "peak": float(peaks[at])}
            yield from self._once(int(steps[at]), "error", seen | collapse)

    def _outbreak(self, fact: Fact) -> Iterator[Finding]:
        if fact.data.get("overflowed"):
            self._last_overflow = fact.data
        if fact.data["harm"] is None:
            self._last_harmless = fact
        else:
            self._last_outbreak = fact.step
        if "way" in fact.data and "error" in self._reported.values():
            return  # it is going round the ranks
        if severity := self._severity(fact):
            yield from self._once(fact.step, severity, fact.data)

    def _severity(self, fact: Fact) -> str | None:
        seen = fact.data
        if seen["harm"] is not None:
            return "warning" if seen["mode"] == "eval" else "error"
        # From here on, later code removed it before it did any harm.
        if seen["phase"] == "backward":
            # A scaler's skip is routine, unless it has an op at fault without the scale too.
            if not seen["overflowed"] or seen.get("postponed"):
                return "note"
            return "warning" if "op" in seen else None
        if seen["phase"] == "input":
            is_expected = seen["flags"] & NAN or seen["slot"] or fact.step == self._first_step
            return "note" if is_expected else "warning"
        on_purpose = seen.get("on_purpose")
        if on_purpose is False:
            return "warning"
        if seen["flags"] == NEGATIVE_INF and (on_purpose or not seen.get("builtin")):
            return None  # masked scores
        by_design = on_purpose or seen.get("fed_mask") or fact.step == self._first_step
        # Only a replay can tell whether it was removed on purpose.
        return "note" if by_design or "not_replayed" in seen else "warning"

    def _loss(self, step: int, name: str, value: float) -> Iterator[Finding]:
        was_finite = name in self._last_finite
        if name == OBJECTIVE or self._last_outbreak >= self._last_finite.get(name, 0):
            return  # capture tells of it, and says more
        if not was_finite and (flags_of_number(value) != NAN or is_validation(name)):
            return  # a placeholder, such as best_loss = inf
        earlier = self._last_harmless
        if earlier and earlier.step == step and earlier.data["phase"] != "backward":
            seen = earlier.data
        else:
            seen = {"phase": "forward", "where": "", "flags": flags_of_number(value)}
        # The loss that was trained on may have been finite all the same.
        is_aside = is_validation(name) or self._last_finite.get(OBJECTIVE) == step
        severity = ("warning" if was_finite else "note") if is_aside else "error"
        self._last_outbreak = step if severity == "error" else self._last_outbreak
        yield from self._once(step, severity, seen | {"harm": "metric", "metric": name})

    def _once(self, step: int, severity: str, seen: dict[str, Any]) -> Iterator[Finding]:
        where = seen.get("bad_state") or seen["where"]
        place = where or seen.get("way") or f"{seen['phase']} outside"
        if self._reported.get(place) not in (severity, "error"):
            self._reported[place] = severity
            yield finding_of(step, severity, seen)


def finding_before_replay(step: int, seen: dict[str, Any]) -> Finding:
    """Return the finding that stands if the process is killed during the replay."""
    harmful = "warning" if seen["mode"] == "eval" else "error"
    return finding_of(step, "note" if seen["harm"] is None else harmful, seen)


def finding_of(step: int, severity: str, seen: dict[str, Any]) -> Finding:
    names = ("phase", "op", "source", "micro_batch", "samples", "sample_ids")
    details: dict[str, Any] = {name: seen.get(name) for name in names}
    return Finding(
        kind=NonFinite.kind,
        severity=severity,
        step=step,
        where=seen.get("bad_state") or seen["where"],
        message=wording.message(step, seen),
        advice=wording.advice(seen),
        **details,
    )
