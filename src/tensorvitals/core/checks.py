"""The audit's checks, and the fact that records whether each could be made."""

from tensorvitals.core.records import Fact

CHECK = "check"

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
            replaces an earlier one of the same kind and method.
        detail: What was checked, as in "changing tokens 12-23 moved no earlier logit".
    """
    return Fact(CHECK, step, {"kind": kind, "method": method, "applies": True, "detail": detail})


def not_applicable(kind: str, step: int, method: str, reason: str) -> Fact:
    """Return the fact that a check could not be made, as in "the batch has no padding"."""
    return Fact(CHECK, step, {"kind": kind, "method": method, "applies": False, "detail": reason})
