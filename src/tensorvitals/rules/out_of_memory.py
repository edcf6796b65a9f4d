"""Explains a failed allocation: its location, what filled the memory, and the likely cause."""

import math
from pathlib import PurePath
from typing import Any

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import size
from tensorvitals.rules.engine.rule import Rule, ignores_losses
from tensorvitals.rules.memory_messages import KEPT_GRAPHS_ADVICE, tightest_limit

Failure = dict[str, Any]  # the data of an `out_of_memory` fact

_SEVERITIES = {"fatal": "error", "stopped": "warning"}
_OVERSIZED = 1.2  # times the usual batch
_MANY_GRAPHS = 8
_LESS_ACTIVATION = (
    "a smaller batch with gradient accumulation, activation checkpointing, or autocast."
)


class OutOfMemory(Rule):
    """Reports an allocation that failed, with its location and likely cause.

    The finding is an error if the failure ended the run. All the failures that the script catches
    and recovers from share one note.
    """

    kind = "out_of_memory"

    def prepare(self) -> None:
        self._first: Failure | None = None
        self._alarm: Failure | None = None

    @ignores_losses
    def notice(self, fact: Fact) -> list[Finding]:
        if fact.kind != "out_of_memory":
            return []
        failure = fact.data
        outcome = fact.data["outcome"]
        self._first = self._first or failure
        if outcome in _SEVERITIES:
            self._alarm = failure
            return [self._finding(failure, failure)]
        shown = [self._first]
        if outcome == "recovered" and self._alarm is not None:
            shown = [self._alarm, self._first]
            self._alarm = None
        return [self._finding(one, failure) for one in shown]

    def _finding(self, failure: Failure, latest: Failure) -> Finding:
        cause, advice = diagnose(failure)
        lines = [
            f"Out of memory at step {failure['at']}, {_place(failure)}",
            _source(failure),
            _request(failure),
            _batch(failure),
            *_parts(failure),
            cause,
            _outcome(latest),
        ]
        return self.finding(
            severity=_SEVERITIES.get(latest["outcome"], "note"),
            step=failure["at"],
            where=failure["where"],
            phase=failure["phase"],
            source=failure["source"],
            message="\n".join(filter(None, lines)),
            advice=advice,
        )


def diagnose(failure: Failure) -> tuple[str, str]:
    """Return the likeliest cause, and what to try."""
    parts = failure["parts"]
    limit = tightest_limit(failure["limits"], failure["device"] != "cpu")
    state = parts["weights"] + parts["all_gradients"]
    state += max(parts["optimizer"], parts["all_optimizer"])
    asked = failure["asked"] or 0
    has_trained = failure["steps_done"] > 0
    if _is_oversized(failure):
        if not failure["has_gradients"]:
            return "This validation batch is too large.", "validate in smaller batches."
        return (
            "This batch is too large: smaller ones fitted.",
            "cap the batch's size or its sequences' length, or split it and accumulate gradients.",
        )
    if failure["graphs"] >= _MANY_GRAPHS:
        cause = f"The graphs of {failure['graphs']:,} forwards are still alive."
        if (unused := min(failure["without_backward"], failure["graphs"])) >= _MANY_GRAPHS:
            cause += f" The last {unused:,} had no backward, which would free their activations."
        return cause, KEPT_GRAPHS_ADVICE
    is_early = failure["steps_done"] < 2  # the second step is the first with the optimizer's state
    if is_early and (failure["phase"] == "optimizer" or state > parts["activations"] + asked):
        return (
            f"The model does not fit: weights, gradients and optimizer state need {size(state)}"
            " (estimated), whatever the batch.",
            "shard it (FSDP), freeze layers, use 16-bit weights, or an optimizer with less state.",
        )
    if is_early and failure["has_gradients"]:
        return "The activations of a batch of this size do not fit.", _LESS_ACTIVATION
    if limit is not None and asked > limit.bytes:
        return "This one tensor could never fit.", "check the shapes at that line for a broadcast."
    if not has_trained:
        return "", "a smaller batch."
    return (
        f"{failure['steps_done']:,} steps have fitted, so memory has grown, or is fragmented or "
        "taken by another process, or this step does something that those did not.",
        "look for tensors kept from step to step; `tensorvitals profile` shows memory over time.",
    )


def _values(shapes: list[list[int]] | None) -> int:
    return sum(map(math.prod, shapes or ()))


def _is_oversized(failure: Failure) -> bool:
    values = _values(failure["batch"])
    usual = _values(failure["usual"])
    return usual > 0 and values > _OVERSIZED * usual and values >= _values(failure["largest"])


def _place(failure: Failure) -> str:
    if failure["phase"] is None:
        return "outside the model"
    if failure["phase"] == "optimizer":
        return "in the optimizer"
    if failure["where"]:
        return f"in {failure['where']} ({failure['phase']})"
    return "in the model's forward" if failure["phase"] == "forward" else "in backward"


def _source(failure: Failure) -> str:
    return f"{PurePath(failure['source']).name}   {failure['code']}" if failure["source"] else ""


def _request(failure: Failure) -> str:
    asked = "An allocation" if failure["asked"] is None else f"Asking for {size(failure['asked'])}"
    limit = tightest_limit(failure["limits"], failure["device"] != "cpu")
    of = "" if limit is None else f" of {size(limit.bytes)} ({limit.name})"
    return f"{asked} failed on {failure['device']}, with {size(failure['in_use'])} in use{of}."


def _batch(failure: Failure) -> str:
    def shapes(key: str) -> str:
        return ", ".join(str(tuple(shape)) for shape in failure[key])

    if not failure["batch"]:
        return ""
    text = f"The {'batch' if failure['phase'] else 'latest batch'} is {shapes('batch')}"
    if not _values(failure["usual"]):
        return f"{text}, and no training batch came before it."
    if failure["batch"] == failure["usual"]:
        return f"{text}, as usual."
    ratio = _values(failure["batch"]) / _values(failure["usual"])
    return f"{text}: {ratio:,.1f} times the usual {shapes('usual')}."


def _parts(failure: Failure) -> list[str]:
    parts = failure["parts"]
    lines = [
        f"Counted: weights {size(parts['weights'])}, gradients {size(parts['gradients'])}, "
        f"optimizer state {size(parts['optimizer'])}, "
        f"activations at least {size(parts['activations'])}."
    ]
    to_come = [
        f"{label} {size(missing)}"
        for key, label in (("gradients", "gradients"), ("optimizer", "optimizer state"))
        if (missing := parts[f"all_{key}"] - parts[key]) > 0
    ]
    if to_come and failure["has_gradients"]:
        lines.append(f"Estimated, still to come: {', '.join(to_come)}.")
    return lines


def _outcome(latest: Failure) -> str:
    count: int = latest["count"]
    times = f"It has happened {count:,} times, last at step {latest['at']}. " * (count > 1)
    recovered = "The script caught it and continued." if latest["outcome"] == "recovered" else ""
    return (times + recovered).strip()
