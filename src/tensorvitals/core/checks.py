"""The audit's checks, and the facts that record what each one saw."""

from dataclasses import asdict, dataclass

from tensorvitals.core.records import Fact

CHECK = "check"
DEVIATION = "deviation"
VALIDATION = "validation"
LEAK_MAP = "leak_map"
EXAMPLE = "example"
EXAMPLE_TEXT = "audit/example"  # the name of the private media with an example's tokens

# Each check is a kind of finding. The text says what is true of a training that passes it.
CHECKS = {
    "label_shift": "labels are the next tokens",
    "unlearnable_token": "every token that must be predicted can be learned",
    "padding_leak": "padding does not affect the loss",
    "future_leak": "no position sees the token that it predicts",
    "sample_leak": "samples do not affect each other",
    "eval_mismatch": "evaluation computes what training does",
    "stale_state": "outputs depend only on the input and the weights",
    "precision_loss": "low precision costs no more than rounding",
    "loss_misuse": "the loss gets the inputs that it expects",
    "gradient_misscaled": "the update follows the gradient of the mean loss",
    "no_gradient": "every trained weight gets a gradient",
    "repeated_samples": "samples recur no sooner than the data explains",
    "state_not_loaded": "checkpoints and frozen weights were loaded",
    "bad_schedule": "the learning rate follows a valid schedule",
}


def checked(kind: str, step: int, method: str, detail: str) -> Fact:
    """Return the fact that a check was made. It passed unless a rule reports a finding.

    Args:
        kind: One of `CHECKS`.
        step: The step that was checked.
        method: A short identifier, since one kind may be checked in several ways. A later fact
            replaces an earlier one of the same kind and method, unless only the earlier applies.
        detail: What was checked, as in "changing tokens 12-23 moved no earlier logit".
    """
    return Fact(CHECK, step, {"kind": kind, "method": method, "applies": True, "detail": detail})


def not_applicable(kind: str, step: int, method: str, reason: str) -> Fact:
    """Return the fact that a check could not be made, as in "the batch has no padding"."""
    return Fact(CHECK, step, {"kind": kind, "method": method, "applies": False, "detail": reason})


def not_run(kind: str, step: int, method: str, reason: str) -> Fact:
    """Return the fact that an experiment was not allowed, as it is under `tensorvitals audit`."""
    fact = not_applicable(kind, step, method, reason)
    return fact._replace(data=fact.data | {"needs_command": True})


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """What an experiment saw that a healthy model does not do: the "deviation" fact.

    Attributes:
        kind: One of `CHECKS`.
        problem: Which of that kind's problems it is. The rule has the text for each.
        evidence: The experiment and its result, as a sentence.
        is_certain: Whether the run shows that this is not intended.
        where: The first module in which it appears.
        op: The op, if known.
        source: Its line, as "path:number".
        code: The text of that line.
    """

    kind: str
    problem: str
    evidence: str
    is_certain: bool
    where: str = ""
    op: str | None = None
    source: str | None = None
    code: str = ""

    def to_fact(self, step: int) -> Fact:
        return Fact(DEVIATION, step, asdict(self))
