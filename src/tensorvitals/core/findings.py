"""The `Finding` that a rule reports, and the order in which findings are ranked."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass

from tensorvitals.core.secrets.redact import redact_strings

SEVERITIES = ("note", "warning", "error")

# These cost time and do not affect results, so they rank last, and among themselves in this order.
OF_SPEED = ("straggler", "data_bound", "slowdown")
# These explain no fault of the training either, so they rank after those, and before OF_SPEED.
OF_MEMORY = ("memory_growth", "out_of_memory")
# A lower learning rate may cure these, so `on_fault="recover"` acts on them.
OF_DYNAMICS = (
    "attention_logits",
    "divergence",
    "exploding_gradient",
    "update_size",
    "activation_growth",
    "dead_units",
)
QUERIES_AND_KEYS = "queries_and_keys"  # the `cause` of an `activation_growth` that feeds attention
# The built-in kinds. Of two that begin in one step, the earlier here is the likelier cause.
KINDS = (
    "nonfinite",
    "replica_drift",
    "duplicate_data",
    "state_not_loaded",
    "bad_schedule",
    "repeated_samples",
    "input_scale",
    "loss_misuse",
    "label_shift",
    "unlearnable_token",
    "future_leak",
    "sample_leak",
    "padding_leak",
    "stale_state",
    "precision_loss",
    "eval_mismatch",
    "stale_gradient",
    "gradient_misscaled",
    "not_optimized",
    "wrong_mode",
    "repeated_batch",
    "expert_collapse",
    "embedding_collapse",
    "attention_logits",
    "dead_units",
    "saturated",
    "exploding_gradient",
    "update_size",
    "activation_growth",
    "vanishing_gradient",
    "underflow",
    "kl_runaway",
    "entropy_collapse",
    "reward_collapse",
    "zero_advantage",
    "no_gradient",
    "not_updating",
    "loss_spike",
    "divergence",
    "stall",
    *OF_MEMORY,
    "overfitting",
    "plateau",
    *OF_SPEED,
)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A problem that a rule has found. `str(finding)` gives the text that is printed.

    Attributes:
        kind: The rule's kind, such as "nonfinite" or "dead_units".
        severity: "error", "warning" or "note". The first two are alarms.
        step: The step at which the problem began.
        rank: The rank that has it.
        where: A module or tensor. "" is the model as a whole, or the code around it.
        message: What was found. Its first line stands alone as a headline.
        advice: What to try.
        phase: The part of the step, such as "input", "forward", "backward" or "optimizer".
        op: The op at fault, if known.
        source: Its line, as "path:number".
        micro_batch: The micro-batch, from 0.
        samples: The indices of the samples at fault, within that micro-batch.
        sample_ids: Their ids, if `Run.set_sample_ids` was called.
        incident: The folder in which the step is saved.
        signal: For a watchpoint, which tensor of `where`.
        slot: That tensor's position among the module's inputs or outputs.
        weight: The weight whose values the message quotes, for `update_size` and `underflow`.
        weight_step: The step of those values.
        parameter: For a watchpoint's hit, the name of the threshold that was crossed.
        measured: The value that crossed it.
        threshold: The threshold's value.
        cause: A short name that tells faults of one kind apart, where the other fields do not.
            Ranks that find the same fault give the same name.
        explains: The kinds of the findings that were merged into this one, as its likely effects.
        names_rank: Whether the headline says where among the ranks it is. If not, the rank is
            added to it in a run that has several.
    """

    kind: str
    severity: str
    step: int
    rank: int = 0
    where: str
    message: str
    advice: str
    phase: str | None = None
    op: str | None = None
    source: str | None = None
    micro_batch: int | None = None
    samples: list[int] | None = None
    sample_ids: list[int | str] | None = None
    incident: str | None = None
    signal: str | None = None
    slot: int | None = None
    weight: str | None = None
    weight_step: int | None = None
    parameter: str | None = None
    measured: float | None = None
    threshold: float | None = None
    cause: str | None = None
    explains: list[str] | None = dataclasses.field(default=None, hash=False)
    names_rank: bool = False

    def __post_init__(self) -> None:
        # Masked here, so that it holds for every rule, writer and reader.
        names = ("message", "advice", "sample_ids")
        for name, value in redact_strings({name: getattr(self, name) for name in names}).items():
            object.__setattr__(self, name, value)

    @property
    def is_alarm(self) -> bool:
        """Whether this is an error or a warning."""
        return self.severity != "note"

    def __str__(self) -> str:
        headline, *details = self.message.split("\n")
        if self.advice:
            details.append(f"Try: {self.advice}")
        return "\n  ".join([headline, *details])


class Withdrawn(Finding):
    """Takes back the finding with the same key, which has proved wrong."""


def finding_key(finding: Finding) -> tuple[str, int, int, str]:
    """Return what identifies a finding. A later one with the same key replaces it."""
    return finding.kind, finding.step, finding.rank, finding.where


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Sort the likeliest root cause first: alarms before notes, and causes come before effects.

    Errors come next after that cause, so that many lesser alarms cannot hide them.
    """
    ordered = sorted(findings, key=_precedence)
    return ordered[:1] + sorted(ordered[1:], key=lambda finding: finding.severity != "error")


def _precedence(finding: Finding) -> tuple[bool, int, float, int, int]:
    kind = finding.kind
    place = KINDS.index(kind) if kind in KINDS else len(KINDS)
    step = math.inf if kind == "plateau" else finding.step  # anything may have caused that
    tier = OF_SPEED.index(kind) if kind in OF_SPEED else -1 if kind in OF_MEMORY else -2
    return not finding.is_alarm, tier, step, -SEVERITIES.index(finding.severity), place


def of_rank(finding: Finding, rank: int, is_distributed: bool) -> Finding:
    """Return it as that rank's, with a headline that says so where there are several."""
    if not is_distributed or finding.names_rank:
        return dataclasses.replace(finding, rank=rank)
    headline, *details = finding.message.split("\n")
    message = "\n".join([f"{headline} (rank {rank})", *details])
    return dataclasses.replace(finding, rank=rank, message=message, names_rank=True)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 1", "ranks 0 and 2" or "ranks 0, 2–7"."""
    ordered = sorted(ranks)
    if len(ordered) < 3:
        return f"rank{'s' * (len(ordered) - 1)} {' and '.join(map(str, ordered))}"
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][-1] == rank - 1:
            spans[-1][1:] = [rank]
        else:
            spans.append([rank])
    listed = ["–".join(map(str, span)) for span in spans]
    return f"ranks {', '.join(listed[:8])}{', …' * (len(listed) > 8)}"
