"""Builds a watchpoint's findings from its outcomes."""

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import SIGNALS, SeriesKey
from tensorvitals.rules.watchpoints.condition import RELATIONS
from tensorvitals.rules.watchpoints.evaluate import Evaluation, Outcome

Cell = tuple[int, int]


def name_of(series: SeriesKey) -> str:
    slot = f" (slot {series.slot})" if series.slot else ""
    return f"the {series.signal}{slot} of {series.name or 'the model'}"


def hit(kind: str, severity: str, evaluation: Evaluation, cell: Cell) -> Finding:
    series = evaluation.series[cell[1]]
    step = int(evaluation.steps[cell])
    met = []
    lines = []
    for limit in evaluation.limits:
        low, high = (float(bound[cell]) for bound in evaluation.bounds[limit.quantity])
        if not evaluation.hits(limit)[cell]:
            continue
        value, nearly = (low, "at least ") if limit.relation[0] == "g" else (high, "at most ")
        shown, threshold = _format_distinct(value, limit.threshold)
        against = f", {RELATIONS[limit.relation][1]} {limit.parameter}={threshold}"
        lines.append(
            f"{evaluation.condition.label(limit.quantity)} is {nearly * (low != high)}{shown}"
            f"{against * (not evaluation.condition.takes_nonfinite)}."
        )
        met.append((limit, value))
    first, *others = lines
    lines = [f"Watchpoint hit at step {step} in {name_of(series)}: {first}"]
    lines += [f"Also, {line}" for line in others]
    if evaluation.condition.takes_nonfinite:
        lines.append(f"{evaluation.now.nans[cell]:,.0f} NaN, {evaluation.now.infs[cell]:,.0f} Inf.")
    if size := evaluation.update_size[cell]:
        whole = evaluation.now.size[cell]
        sample = f", on a sample of {size:,.0f} of its {whole:,.0f} values" * bool(size < whole)
        lines.append(f"That is measured on the optimizer's update in step {step - 1}{sample}.")
    limit, value = met[0]
    return Finding(
        kind=kind,
        severity=severity,
        step=step,
        where=series.name,
        message="\n".join(lines),
        advice="",
        signal=series.signal,
        slot=series.slot,
        parameter=limit.parameter,
        measured=value,
        threshold=limit.threshold,
    )


def unevaluated(kind: str, evaluation: Evaluation, cell: Cell) -> Finding:
    series = evaluation.series[cell[1]]
    step = int(evaluation.steps[cell])
    condition = evaluation.condition
    state = Outcome(evaluation.state[cell])
    advice = ""
    if state in (Outcome.NAN, Outcome.INF):
        counts = evaluation.now.nans if state == Outcome.NAN else evaluation.now.infs
        holder = "it" if counts[cell] > 0 else "its previous value"
        why = f"{holder} holds {'NaN' if state == Outcome.NAN else 'Inf'}"
    elif state != Outcome.NO_VALUE:
        why = {
            Outcome.EMPTY: "it is empty",
            Outcome.NO_PREVIOUS: "it has no previous value, from the step before",
            Outcome.RESHAPED: "its shape is not that of the step before",
        }[state]
    elif not condition.elementwise:
        why = "the statistic that it needs was not recorded"
    else:
        why = "its statistics are not enough to decide, and there is no saved value"
        if missing := evaluation.why.get(cell):
            why += f" ({missing})"
        elif series.signal in SIGNALS:  # a probe's values cannot be dumped
            why += " of this step and the one before" * condition.compares
            steps = f"{step - 1}-{step}" if condition.compares else step
            advice = (
                f'pass dump=vitals.Dump("{series.name}", signals="{series.signal}", '
                f'steps="{steps}") to watch, or dump=True for all tensors and steps.'
            )
    return Finding(
        kind=kind,
        severity="note",
        step=step,
        where=series.name,
        message=f"Watchpoint could not check {name_of(series)} at step {step}: {why}.",
        advice=advice,
        signal=series.signal,
        slot=series.slot,
    )


def _format_distinct(value: float, threshold: float) -> tuple[str, str]:
    """Format both numbers with enough digits to tell them apart."""
    texts = [(f"{value:.{digits}g}", f"{threshold:.{digits}g}") for digits in (6, 10, 17)]
    return next((pair for pair in texts if pair[0] != pair[1]), texts[0])
