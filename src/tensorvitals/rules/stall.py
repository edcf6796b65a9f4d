"""Explains a stall, which the watchdog thread detects and records as a fact."""

from collections import Counter, defaultdict
from pathlib import PurePath
from typing import Any

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import Fact
from tensorvitals.core.utils.formatting import duration
from tensorvitals.rules.engine.rule import Rule, ignores_losses

Position = dict[str, Any]

# Values of a position's `waits_in`. Runs store them, so they cannot be reworded.
IN_DATA_LOADER = "the data loader"
IN_COLLECTIVE = "the collective"  # followed by its name
IN_BACKWARD = "backward"
IN_OPTIMIZER = "the optimizer"

# Activities that can legitimately take long and keep the other ranks waiting.
SLOW_ACTIVITIES = ("moving", "starting", "compiling", "saving")
_ENDED_STATES = {
    "killed": "is dead",
    "failed": "has failed",
    "interrupted": "was interrupted",
    "finished": "has closed its run",
    "silent": "does not answer",
}
_BENIGN_STATES = {
    "moving": "is still running layers or logging",
    "starting": "is in its first steps, which can be slow",
    "compiling": "is compiling",
    "saving": "is saving or loading",
    "busy": "is still running code",
    "elsewhere": "has left the training loop",
}
_PLACES_SHOWN = 3
_RANKS_SHOWN = 4


class Stall(Rule):
    """Reports a run that has made no progress for far longer than usual.

    Progress is a step that ends, a watched layer that runs, or a metric that is logged. The time
    limit is the longest that the first three settings give. Without this rule, no watchdog thread
    is started.

    Args:
        seconds: The shortest wait that is a stall.
        factor: A multiple of the median time of recent steps.
        pause_factor: A multiple of the longest pause that the run has recovered from, after its
            first 3 steps.
        patience: Multiplies the limit during the first 3 steps, compiling and saving.
    """

    kind = "stall"
    seconds: float = 120.0
    factor: float = 10.0
    pause_factor: float = 2.0
    patience: float = 10.0

    def prepare(self) -> None:
        self._stall: Fact | None = None

    @ignores_losses
    def notice(self, fact: Fact) -> list[Finding]:
        if fact.kind == "stall" and fact.data["seconds"] >= self.seconds:
            self._stall = fact
            return [self._finding(fact, None)]
        if fact.kind == "stall_ended" and self._stall is not None:
            stall = self._stall
            self._stall = None
            return [self._finding(stall, fact.data["seconds"])]
        return []

    def _finding(self, stall: Fact, lasted: float | None) -> Finding:
        data = stall.data
        own = data["own"]
        others = data["others"]
        suspects, reason = _suspects([own, *others])
        usual = f" (a step takes {duration(data['usual'])})" if data["usual"] else ""
        waited = duration(lasted or data["seconds"])
        lines = [f"Stall at step {stall.step}{_place(own)}: no progress for {waited}{usual}"]
        if own.get("source"):
            lines.append(f"{PurePath(own['source']).name}   {own['text']}".rstrip())
        if suspects:
            lines.append(
                f"Look at {_ranks(suspects)}: {'it' if len(suspects) == 1 else 'each'} {reason}."
            )
        if others:
            lines += _position_lines([own, *others], suspects)
        note_reason = (
            "The run then continued."
            if lasted is not None
            else _reason_for_note(own, others, suspects)
        )
        if note_reason:
            lines.append(note_reason)
        if data["file"]:
            lines.append(f"Every thread's stack is in {data['file']}")
        return self.finding(
            severity="note" if note_reason else "warning",
            step=stall.step,
            where=data["where"],
            source=own.get("source"),
            message="\n".join(lines),
            advice="" if lasted is not None else _advice(own, others),
        )


def _suspects(positions: list[Position]) -> tuple[list[Position], str]:
    """Return the ranks that the rest seem to wait for, and why."""
    for state, reason in _ENDED_STATES.items():
        if gone := [p for p in positions if p["doing"] == state]:
            return gone, reason
    ahead = max(p["step"] for p in positions)
    last = min(p["step"] for p in positions)
    (common, most), *rest = Counter(p.get("source") for p in positions).most_common()
    is_clear = bool(rest) and most > rest[0][1]
    tests = {
        "has left the training loop": lambda p: p["doing"] == "elsewhere",
        f"is behind, at step {last}": lambda p: p["step"] == last < ahead,
        "is not waiting in a collective, as the rest are": lambda p: not _may_be_in_collective(p),
        "is on a different line from the rest": lambda p: is_clear and p.get("source") != common,
    }
    for reason, test in tests.items():
        if 0 < len(found := list(filter(test, positions))) < len(positions):
            return found, reason
    return [], ""


def _reason_for_note(own: Position, others: list[Position], suspects: list[Position]) -> str | None:
    """Return why this stall is only a note, or None if it is an alarm."""
    if _may_be_in_collective(own) and any(p["doing"] in ("killed", "failed") for p in others):
        return None
    if own["doing"] != "stuck":
        return f"This may be normal: the process {_BENIGN_STATES[own['doing']]}."
    for other in others:
        if other["doing"] in (*SLOW_ACTIVITIES, "busy"):
            return f"This may be normal: rank {other['rank']} {_BENIGN_STATES[other['doing']]}."
    # One alarm is enough for a job, and the suspect's has the line that matters.
    stuck = [p for p in (own, *others) if p["doing"] == "stuck"]
    reporter = min(stuck, key=lambda p: (p not in suspects, p["rank"]))
    return None if reporter is own else f"The alarm is left to rank {reporter['rank']}."


def _advice(own: Position, others: list[Position]) -> str:
    if own["doing"] == "elsewhere":
        return "close the run when training is over."
    if own.get("waits_in") == IN_DATA_LOADER:
        return "num_workers=0, to see where loading stops, or DataLoader(timeout=...)."
    if others:
        return "check that every rank has as many batches, and calls the same collectives."
    return "if such a wait is normal here, raise the rule's `seconds`."


def _position_lines(positions: list[Position], suspects: list[Position]) -> list[str]:
    groups = defaultdict(list)
    for p in sorted(positions, key=lambda p: (p not in suspects, p["rank"])):
        step = "step unknown" if p["step"] is None else f"step {p['step']}"
        source = f", at {PurePath(p['source']).name}" if p.get("source") else ""
        groups[f"{step}{_place(p)}{source}"].append(p)
    lines = [f"{_ranks(group)}: {place}" for place, group in groups.items()]
    if (more := len(lines) - _PLACES_SHOWN) > 1:
        lines[_PLACES_SHOWN:] = [f"The other ranks are in {more} more places."]
    return lines


def _may_be_in_collective(position: Position) -> bool:
    """DDP and FSDP reduce gradients inside backward."""
    return str(position.get("waits_in")).startswith((IN_COLLECTIVE, IN_BACKWARD))


def _place(position: Position) -> str:
    module = "the model's forward" if position.get("module") == "" else position.get("module")
    return "".join(f", in {part}" for part in (module, position.get("waits_in")) if part)


def _ranks(positions: list[Position]) -> str:
    numbers = sorted(position["rank"] for position in positions)
    more = f" and {len(numbers) - _RANKS_SHOWN} more" if len(numbers) > _RANKS_SHOWN else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_RANKS_SHOWN]))}{more}"
