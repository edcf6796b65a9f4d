"""Says which metrics the rules judge in a run that has no layer statistics, and which not."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tensorvitals.analysis.progress import metric_counts
from tensorvitals.core import metric_roles as roles
from tensorvitals.core.progress import RL, Request, choose_measure
from tensorvitals.core.records import OBJECTIVE, SYSTEM
from tensorvitals.rules import Rule
from tensorvitals.store import RunSource

_MIN_LOSSES = 16  # for a spike or a climb
_MIN_EVALUATIONS = 4  # for overfitting
_NO_RULE = "not judged, since no rule reads such a metric"
_ONLY_NAN = "checked only for NaN and Inf"
_TOO_FEW = f"{_ONLY_NAN}, since there are too few values to judge a trend"


@dataclass(frozen=True)
class Judged:
    """A run's metrics, by whether the rules judge them."""

    metrics: list[str]
    skipped: dict[str, list[str]]  # the others, by reason
    is_empty: bool  # it has no loss, reward or gradient norm to speak of, so nothing could be found


def judged_metrics(reader: RunSource, rules: Iterable[Rule], request: Request) -> Judged | None:
    """Return what the rules judge, or None if the run has layers to judge."""
    if any(map(reader.step_chunks, reader.ranks())):
        return None
    rules = list(rules)
    counts = {n: count for n, count in metric_counts(reader).items() if not n.startswith(SYSTEM)}
    metrics = []
    is_empty = True
    skipped = defaultdict(list)
    for names in metrics_by_run(reader, rules).values() or [{name: name for name in counts}]:
        needed = _values_needed(tuple(names.values()), rules, request)
        for name, own in names.items():
            is_empty &= counts.get(name, 0) < 2 or not _can_show_a_fault(own, rules)
            if own not in needed:
                skipped[_ONLY_NAN if roles.is_loss(own) else _NO_RULE].append(name)
            elif counts.get(name, 0) < needed[own]:
                skipped[_TOO_FEW].append(name)
            else:
                metrics.append(name)
    reasons = [reason for reason in (_TOO_FEW, _ONLY_NAN, _NO_RULE) if reason in skipped]
    is_empty &= not (request.kind == RL and request.metric)
    return Judged(metrics, {reason: skipped[reason] for reason in reasons}, is_empty)


def metrics_by_run(reader: RunSource, rules: Iterable[Rule]) -> dict[str, dict[str, str]]:
    """Return each compared run's metrics, with the names that they have within that run."""
    named = _named(rules, "loss") + _named(rules, "validation_loss")
    return {
        run: {name: name if name in named else name.rpartition(" - ")[2] for name in names}
        for run, names in reader.compared_runs().items()
    }


def _can_show_a_fault(name: str, rules: list[Rule]) -> bool:
    is_named = name in _named(rules, "loss") + _named(rules, "validation_loss")
    is_loss = is_named or name == OBJECTIVE or roles.is_loss(name)
    return bool(is_loss or roles.rl_metric([name]) or roles.gradient_norm([name]))


def _values_needed(names: tuple[str, ...], rules: list[Rule], request: Request) -> dict[str, int]:
    """Return the metrics that some rule reads, each with the number of values that it needs."""
    measure = choose_measure(request, names, ())
    others = [measure.metric, roles.gradient_norm(names), roles.learning_rate(names)]
    if roles.rl_metric(names):
        entropy = roles.policy_entropy(names)
        others += [entropy.name if entropy else None, roles.update_kl(names)]
        others += [roles.reference_kl(names), roles.zero_advantage_fraction(names)]
    validation = _named(rules, "validation_loss") or roles.validation_losses(names)
    training = roles.training_loss(names, _named(rules, "loss"))
    return dict.fromkeys(filter(None, [*others, *validation]), _MIN_EVALUATIONS) | (
        {training: _MIN_LOSSES} if training else {}
    )


def _named(rules: Iterable[Rule], setting: str) -> tuple[str, ...]:
    return tuple(name for rule in rules for name in getattr(rule, setting, None) or ())
