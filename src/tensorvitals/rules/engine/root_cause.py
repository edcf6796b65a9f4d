"""Links symptoms to their root cause, so that one fault gives one alarm."""

import dataclasses
import math
from collections.abc import Callable

from tensorvitals.core.findings import (
    KINDS,
    OF_MEMORY,
    OF_SPEED,
    QUERIES_AND_KEYS,
    Finding,
    Withdrawn,
)
from tensorvitals.core.module_names import is_within
from tensorvitals.rules.logged_values import NAN_GRADIENTS, ZERO_LOSS

_TOO_SMALL = {"vanishing_gradient", "underflow", "no_gradient", "not_updating"}
_TOO_LARGE = {"exploding_gradient", "activation_growth", "update_size", "loss_spike"}
_LEAKS = {"future_leak", "sample_leak", "padding_leak"}
_STUCK = {"dead_units", "saturated"}
# The kinds of finding that each kind can cause. A kind needs no entry. Besides these, an alarm
# explains a plateau.
_EFFECTS = {
    "input_scale": _TOO_SMALL | _TOO_LARGE | _STUCK | {"repeated_batch"},
    "label_shift": {"unlearnable_token", "sample_leak", "future_leak"},
    "loss_misuse": _TOO_SMALL - {"not_updating"} | {"activation_growth", "saturated"},
    "stale_gradient": _TOO_LARGE | _STUCK,
    "gradient_misscaled": _TOO_LARGE - {"loss_spike"} | _STUCK | {"underflow", "not_updating"},
    "wrong_mode": _TOO_LARGE | {"overfitting"},
    "repeated_batch": {"overfitting", "loss_spike"},
    "stale_state": {"activation_growth", "update_size"},
    "eval_mismatch": {"overfitting"},
    "repeated_samples": {"repeated_batch", "overfitting"},
    "state_not_loaded": {"loss_spike", "update_size", "exploding_gradient", "repeated_samples"},
    "bad_schedule": _TOO_LARGE | _STUCK | {"not_updating"},
    "expert_collapse": _TOO_SMALL | _STUCK,
    "embedding_collapse": _TOO_SMALL | _STUCK,
    "attention_logits": _TOO_LARGE | _STUCK | {"vanishing_gradient", "divergence"},
    "dead_units": _TOO_SMALL | {"activation_growth"},
    "saturated": _TOO_SMALL | {"activation_growth"},
    "exploding_gradient": _TOO_LARGE | {"vanishing_gradient", "not_updating"},
    "activation_growth": _TOO_SMALL | {"exploding_gradient", "loss_spike"},
    "vanishing_gradient": _TOO_SMALL,
    "underflow": {"no_gradient", "not_updating"},
    "divergence": {"loss_spike"},
    "entropy_collapse": {"vanishing_gradient", "no_gradient"},
    "reward_collapse": {"zero_advantage", "no_gradient"},
    "zero_advantage": {"no_gradient", "not_updating"},
}
# A loss that diverges is a symptom, and these name a cause or a layer.
_BEHIND_DIVERGENCE = _TOO_LARGE | _STUCK | {"bad_schedule", "stale_gradient", "state_not_loaded"}
# How many steps after its cause an effect may begin, and how many before. An effect can come first
# because each finding is dated by when it crossed its own threshold.
_MAX_LAG = 200
_MAX_LEAD = 10
_MAX_LAG_AFTER_LOAD = 20
_FIRST_STEPS = 50
_MUTED_STEPS = 20  # for which other rules stay silent after the last NaN

Key = tuple[str, int, str]


class RootCauseFilter:
    """Passes findings on to `report`, merging each symptom into the finding that explains it.

    The findings of watchpoints and of users' rules pass through unchanged.
    """

    def __init__(self, report: Callable[[Finding], None]) -> None:
        self._report = report
        self._reported_findings: dict[Key, Finding] = {}
        self._effects: dict[Key, dict[Key, Finding]] = {}  # by cause
        self._cause_of: dict[Key, Finding] = {}
        self._nonfinite_ranges: list[list[int]] = []  # first and last step

    @property
    def has_seen_nonfinite(self) -> bool:
        return bool(self._nonfinite_ranges)

    def extend_nonfinite_range(self, step: int) -> None:
        if self._nonfinite_ranges:
            self._nonfinite_ranges[-1][1] = max(self._nonfinite_ranges[-1][1], step + _MUTED_STEPS)

    def submit(self, findings: list[Finding]) -> None:
        """Report the findings that nothing explains. Likely causes are handled first."""
        for finding in findings:
            # If a symptom and its cause become notes together, the old alarm must not be restored.
            if not finding.is_alarm and (cause := self._cause_of.get(_key(finding))):
                self._effects[_key(cause)][_key(finding)] = finding
        for finding in sorted(findings, key=_order):
            key = _key(finding)
            if isinstance(finding, Withdrawn):
                self._withdraw(finding)
                continue
            if finding.kind == "nonfinite" and finding.severity == "error":
                self._nonfinite_ranges.append([finding.step, finding.step + _MUTED_STEPS])
            if finding.kind not in KINDS:
                self._report(finding)
            elif key in self._reported_findings or self._is_new(finding):
                self._reported_findings[key] = finding
                self._emit(key)
                self._demote_earlier_effects(finding)
                if not finding.is_alarm:
                    self._restore_effects(key)

    def _withdraw(self, finding: Withdrawn) -> None:
        """Remove a finding. The symptoms that it explained then stand on their own."""
        key = _key(finding)
        if (cause := self._cause_of.pop(key, None)) is not None:
            del self._effects[_key(cause)][key]
            self._emit(_key(cause))
        if self._reported_findings.pop(key, None) is not None or finding.kind not in KINDS:
            self._report(finding)
        effects = self._effects.pop(key, {})
        for effect in effects:
            del self._cause_of[effect]
        self.submit(list(effects.values()))

    def _is_new(self, finding: Finding) -> bool:
        if finding.kind in ("nonfinite", "stall", *OF_MEMORY):
            return True
        if _key(finding) in self._cause_of:
            return False
        is_muted = any(first <= finding.step <= last for first, last in self._nonfinite_ranges)
        if is_muted and finding.kind not in _LEAKS:  # those compare finite outputs, and only once
            return False
        cause = next((c for c in self._causes() if _explains(c, finding)), None)
        if cause is not None:
            self._link(finding, cause)
        return cause is None

    def _demote_earlier_effects(self, cause: Finding) -> None:
        """Turn the symptoms that were reported before their cause into notes."""
        if _key(cause) not in self._cause_of:
            for earlier in self._causes():
                if _explains(cause, earlier) and not _explains(earlier, cause):
                    self._link(earlier, cause)
                    self._emit(_key(earlier))

    def _restore_effects(self, key: Key) -> None:
        """Report the alarms that a finding explained, now that it has become a note."""
        effects = self._effects.get(key, {})
        if alarms := [effects.pop(own) for own, effect in list(effects.items()) if effect.is_alarm]:
            for effect in alarms:
                del self._cause_of[_key(effect)]
            self._emit(key)
            self.submit(alarms)

    def _causes(self) -> list[Finding]:
        return [
            finding for key, finding in self._reported_findings.items() if key not in self._cause_of
        ]

    def _link(self, effect: Finding, cause: Finding) -> None:
        self._cause_of[_key(effect)] = cause
        self._effects.setdefault(_key(cause), {})[_key(effect)] = effect
        self._emit(_key(cause))

    def _emit(self, key: Key) -> None:
        finding = self._reported_findings[key]
        message = finding.message
        severity = finding.severity
        effects = self._effects.get(key, {})
        if first_of_kind := {effect.kind: effect for effect in reversed(effects.values())}:
            message += f"\nIt also explains {', '.join(map(_label, first_of_kind.values()))}."
        if cause := self._cause_of.get(key):
            message = f"{message}\nIt is likely an effect of {_label(cause)}."
            severity = "note"
        explains = list(first_of_kind) or None
        self._report(
            dataclasses.replace(finding, message=message, severity=severity, explains=explains)
        )


def _explains(cause: Finding, effect: Finding) -> bool:
    if cause.kind == effect.kind or (effect.is_alarm and not cause.is_alarm):
        return False
    if cause.kind in OF_MEMORY:
        return False
    if cause.kind in _LEAKS and effect.kind in _LEAKS:  # one missing mask lets everything through
        return bool(cause.source) and (cause.where, cause.source) == (effect.where, effect.source)
    if cause.kind in OF_SPEED:
        is_loader = (cause.kind, effect.kind, effect.phase) == ("data_bound", "slowdown", "input")
        return is_loader and abs(effect.step - cause.step) <= _MAX_LAG
    if effect.cause == ZERO_LOSS and cause.kind == "nonfinite":  # a Trainer logs NaN as 0
        return True
    if effect.kind == "plateau":
        if cause.kind == "nonfinite" and cause.cause == NAN_GRADIENTS:
            return True
        return cause.is_alarm and cause.kind not in ("loss_spike", "nonfinite", "stall")
    lag = effect.step - cause.step
    if cause.cause == QUERIES_AND_KEYS and effect.kind == "attention_logits":
        # Early on, the projection that has grown is found as soon as the head, and stays the alarm.
        return cause.step < _FIRST_STEPS and lag <= _MAX_LAG
    if cause.kind == "attention_logits" and effect.kind in _EFFECTS[cause.kind] - {"loss_spike"}:
        return lag >= -_MAX_LAG  # logits grow long before they are large, and stay large
    if effect.kind == "divergence" and cause.kind in _BEHIND_DIVERGENCE:
        # Layers cross their thresholds well after a slow climb has begun.
        return (0 if cause.kind == "loss_spike" else -_MAX_LAG) <= lag <= _MAX_LAG
    if effect.kind not in _EFFECTS.get(cause.kind, ()):
        return False
    if cause.kind == "expert_collapse":  # some experts are idle long before most are
        return is_within(effect.where, cause.where)
    if "divergence" in (cause.kind, effect.kind):  # these causes last
        return lag > 0 or effect.kind == "divergence"
    if cause.kind == "state_not_loaded":  # the very first loss after a load can show it
        return 0 <= lag <= _MAX_LAG_AFTER_LOAD
    if effect.kind == "loss_spike":
        return 0 < lag <= _MAX_LAG
    if effect.kind == "update_size" and effect.step >= _MAX_LEAD:
        # Under SGD, a large update is the first sign of a growing gradient.
        return -_MAX_LEAD <= lag <= _MAX_LAG
    if cause.kind in _TOO_LARGE and effect.kind in _TOO_LARGE:  # these amplify each other
        return 0 <= lag <= _MAX_LAG
    return -_MAX_LEAD <= lag <= _MAX_LAG


def _order(finding: Finding) -> tuple[float, int]:
    index = KINDS.index(finding.kind) if finding.kind in KINDS else len(KINDS)
    return math.inf if finding.kind == "plateau" else finding.step, index


def _key(finding: Finding) -> Key:
    return finding.kind, finding.step, finding.where


def _label(finding: Finding) -> str:
    index = f" in {finding.where}" if finding.where else ""
    return f"{finding.kind}{index} at step {finding.step}"
