"""Works out what a resume lost, from the `resume` and `first_steps` facts."""

import math
import statistics
from typing import Any, NamedTuple

Summary = dict[str, Any]

_MIN_STEPS = 3
_MIN_TRAINED_STEPS = 20


class Lost(NamedTuple):
    """Something that did not continue. Unless `is_certain`, a healthy run can look the same."""

    what: str
    evidence: str
    advice: str
    is_certain: bool


def lost_in_resume(first: Summary, before: Summary, after: Summary) -> list[Lost]:
    """Compare the steps after a resume with the run's first steps, and the last before it."""
    weights = _weights(first, before, after)
    state = _optimizer_state(first, before, after)
    loaded = before["loaded"]
    if loaded is not None:  # in this process
        if weights and (state or loaded["weights"]):
            return []  # they were set back on purpose, as after a search for the rate or pruning
        if not loaded["weights"] and (state or not _has_state(after)):
            return []  # only the optimizer was reset
    if not weights and not _is_same_stage(first, before, after):
        return []
    state = state or (None if weights else _misplaced_moments(after))
    found = [weights, state, _schedule(first, before, after), _place_in_data(first, after)]
    # A rollback, or a round of federated training, may reset any of the others on purpose.
    is_continued = loaded is None or before["is_unchanged"]
    is_continued = is_continued and (bool(weights) or _should_continue(first, before, after))
    return [
        lost._replace(is_certain=lost.is_certain and (is_continued or lost is weights))
        for lost in found
        if lost
    ]


def lost_before_start(first: Summary) -> list[Lost]:
    """Check a run that begins from a checkpoint. Its parts must agree on how far it had come."""
    if misplaced := _misplaced_moments(first):
        return [misplaced]
    position = first["position"] or 0
    for state in first["optimizers"].values():
        count = max(state["counts"], default=0)
        evidence = f"{state['type']} has no state, although "
        if state["with_state"] or not state.get("with_state_later"):
            if count >= _MIN_TRAINED_STEPS and first["position"] == 0 and first["later_position"]:
                evidence = f"{state['type']}'s step count is {count:,.0f}, and the scheduler's 0."
                # To train on with a new schedule looks the same.
                return [Lost("the schedule", evidence, "the scheduler's state_dict", False)]
            continue
        if state.get("loaded_at"):
            evidence += f"one with the same weights and rate was loaded at {state['loaded_at']}."
            advice = "the optimizer's state_dict, into the optimizer that trains"
            return [Lost("the optimizer's state", evidence, advice, True)]
        # A scheduler that is stepped for each micro-batch has advanced before the first update.
        pace = (first["later_position"] or 0) - position
        if position >= max(_MIN_TRAINED_STEPS, pace) and len(first["optimizers"]) == 1:
            evidence += f"its scheduler is at step {position:,.0f}."
            is_certain = first.get("has_load") or not first["looks_initial"]
            return [
                Lost("the optimizer's state", evidence, "the optimizer's state_dict", is_certain)
            ]
    return []


def _should_continue(first: Summary, before: Summary, after: Summary) -> bool:
    """Return whether anything tells this from a second stage with the same settings."""
    is_loaded = before["loaded"] is not None and before["loaded"]["optimizer"]
    if before.get("was_cut_short") or is_loaded or _has_state(after) or after["position"]:
        return True
    # A schedule that changes at every step had not reached its end.
    if len(set(first["rates"])) > 2 and before["rate"] is not None:
        if first["length"]:
            if before["step"] - first["step"] < 0.9 * first["length"]:
                return True
        elif 0.15 * _base_rate(first) < before["rate"] < 0.95 * _base_rate(first):
            return True
    # Whatever was meant, the first updates undid some of the training.
    losses = after["losses"]
    if before["loss"] is None or len(losses) < _MIN_STEPS:
        return False
    return bool(statistics.median(losses[1:]) > 2 * max(losses[0], before["loss"]) > 0)


def _has_state(summary: Summary) -> bool:
    return any(state["with_state"] for state in summary["optimizers"].values())


def _base_rate(summary: Summary) -> float:
    return max((state["base_rate"] or 0.0 for state in summary["optimizers"].values()), default=0.0)


def _is_same_stage(first: Summary, before: Summary, after: Summary) -> bool:
    """Return whether the same optimizers train as many tensors, at a rate that they had."""

    def setup(summary: Summary) -> list[tuple[str, int]]:
        return [(state["type"], state["tensors"]) for state in summary["optimizers"].values()]

    rates = after["rates"]
    if not rates or before["rate"] is None:
        return not first["optimizers"]
    # A schedule that changes at every step had run to its end, so another one is a new stage.
    base = _base_rate(first)
    if before["rate"] <= 0.03 * base and len(set(first["rates"])) > 2 and not after["position"]:
        return False
    continues = math.isclose(rates[0], before["rate"], rel_tol=0.2)
    # A new optimizer has its first rate, also beside a scheduler that was restored.
    continues |= bool(after["position"]) and _base_rate(after) == base
    return setup(first) == setup(after) and (continues or _starts_alike(first["rates"], rates))


def _starts_alike(first: list[float], after: list[float]) -> bool:
    # A loaded optimizer brings its rate, which a new scheduler replaces only after a step.
    pairs = list(zip(first[1:], after[1:], strict=False))
    return bool(pairs) and all(math.isclose(a, b, rel_tol=1e-6) for a, b in pairs)


def _weights(first: Summary, before: Summary, after: Summary) -> Lost | None:
    if before.get("is_unchanged"):
        return None
    initial = first["weights"]
    same = sum(initial.get(name) == value for name, value in after["weights"].items())
    advice = "the model's state_dict"
    if same > 0.75 * len(after["weights"]) and any(first["rates"]):
        evidence = f"The weights are bit for bit those of step {first['step']}."
        return Lost("the weights", evidence, advice, True)
    if not (first["losses"] and after["losses"] and after["looks_initial"]):
        return None
    start = statistics.median(first["losses"])
    now = statistics.median(after["losses"])
    has_fallen = before["loss"] is not None and 0 <= before["loss"] < 0.6 * start
    if has_fallen and now > 0.8 * start:
        evidence = (
            f"The weights look newly initialized, and the loss went from {before['loss']:.3g} back "
            f"to {now:.3g}. It began at {start:.3g}."
        )
        return Lost("the weights", evidence, advice, True)
    return None


def _optimizer_state(first: Summary, before: Summary, after: Summary) -> Lost | None:
    steps = before["step"] - first["step"]
    # By order, since a label changes if the optimizer that was replaced is still there.
    for then, now in zip(first["optimizers"].values(), after["optimizers"].values(), strict=False):
        had = then.get("with_state_later", 0)
        if now["with_state"] < min(had, now.get("with_state_later", 0)) / 2:
            evidence = (
                f"{now['type']} has state for {now['with_state']} tensors, and had it for {had}"
            )
        elif had and now["counts"] and max(now["counts"]) <= 1:
            evidence = f"{now['type']}'s step count is {max(now['counts']):.0f}"
        else:
            continue
        evidence += f", after {steps:,} steps of training."
        return Lost("the optimizer's state", evidence, "the optimizer's state_dict", True)
    return None


def _misplaced_moments(summary: Summary) -> Lost | None:
    if len(misplaced := summary.get("misplaced", [])) < 2:
        return None
    one = misplaced[0]
    evidence = (
        f"At least {len(misplaced)} weights were given each other's moments. The gradient of "
        f"{one['name']} has a correlation of {one['fit']:.2f} with the second moment loaded for "
        f"{one['holder']}, and of {one['own_fit']:.2f} with its own."
    )
    advice = "the optimizer's state_dict with its parameters in the same order"
    return Lost("the optimizer's state", evidence, advice, True)


def _schedule(first: Summary, before: Summary, after: Summary) -> Lost | None:
    rates = after["rates"]
    last = before["rate"]
    if last is None or after["position"] or not first["rates"]:
        return None
    advice = "the scheduler's state_dict"
    if not _starts_alike(first["rates"], rates):
        if after["position"] is None or math.isclose(last, first["rates"][0], rel_tol=0.1):
            return None
        later = after["later_position"]
        if later % 1 or later >= after["step"] - first["step"]:
            return None  # the script passes the position to `step`
        # Many schedulers continue from the optimizer's rate. One of another length is a new plan.
        evidence = f"The scheduler is at its step 0 again, and starts from a rate of {last:.3g}."
        is_same_plan = after["length"] is not None and after["length"] == first["length"]
        # One that is stepped by the epoch may yet be given its position.
        return Lost("the schedule", evidence, advice, is_same_plan and later > 0)
    if math.isclose(rates[1], last, rel_tol=0.1):
        return None
    evidence = (
        f"The learning rate went from {last:.3g} back to {rates[1]:.3g}, as in the first steps."
    )
    # With no scheduler to ask, a rise may be a warm restart, and a constant rate an older save.
    is_certain = after["position"] is not None or rates[1] < min(rates[-1], last)
    return Lost("the schedule", evidence, advice, is_certain)


def _place_in_data(first: Summary, after: Summary) -> Lost | None:
    batches = after["batches"]
    if len(set(batches)) < _MIN_STEPS or batches != first["batches"][: len(batches)]:
        return None
    evidence = f"The first {len(batches)} batches are those from step {first['step']} again."
    loader = after["loader"]
    is_certain = loader is not None and loader["is_stream"]
    if loader is not None and loader["batches"]:
        steps = after["step"] - first["step"]
        epoch = loader["batches"] / after["micro_batches"]
        lengths = {max(math.floor(epoch), 1), math.ceil(epoch)}
        # Scripts differ by one in the step that they resume from.
        is_certain = all(1 < steps % length < length - 1 for length in lengths)
        if is_certain:
            evidence += f" An epoch has {loader['batches']:,} batches, and none ended here."
        elif loader["order"] != "shuffled":
            return None
    advice = "the state of the loader or its generator"
    return Lost("the place in the data", evidence, advice, is_certain)
