"""Decides what kind of training a run is, and which metric measures its progress."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core import metric_roles
from tensorvitals.core.errors import UsageError
from tensorvitals.core.metric_roles import Signed
from tensorvitals.core.records import OBJECTIVE

SUPERVISED = "supervised"  # any training whose loss should fall
RL = "rl"
ADVERSARIAL = "adversarial"
TRAINING_KINDS = (SUPERVISED, RL, ADVERSARIAL)

# The kinds of fact that `capture/loop_signs.py` emits.
LOOP_SIGN = "loop_sign"
WEIGHTS_COPIED = "weights_copied"

# What the loop can be seen to do, with the kind of training that it shows. The first decides.
_SIGNS = {
    "policy_gradient": (RL, "the loss weights log-probabilities by advantages"),
    "q_learning": (RL, "the loss fits the values of chosen actions"),
    "critic": (RL, "one network is trained through another that fits values"),
    "acting": (RL, "the model acts on single observations between its updates"),
    "target_network": (RL, "the loss jumps whenever the weights are copied to another network"),
    "discriminator": (ADVERSARIAL, "two optimizers take turns on one network's output"),
}
_OFF_POLICY_SIGNS = {"q_learning", "critic", "acting", "target_network"}
_LABELS = {SUPERVISED: "Supervised", RL: "RL", ADVERSARIAL: "Adversarial"}
_DIRECTIONS = {"max": 1, "min": -1}
_STEPS_BEFORE_A_COPY = 5
_JUMP = 3.0


class Request(NamedTuple):
    """What the user said in `progress=`."""

    kind: str | None = None
    metric: Signed | None = None


@dataclass(frozen=True)
class Measure:
    """The kind of training, and the metric that measures its progress."""

    kind: str
    reason: str  # for the kind, as a clause; empty if nothing but the default speaks for it
    metric: str | None  # None if the run logs no such metric
    sign: int  # 1 if a higher value is better, or else -1
    is_given: bool = False  # the user named the metric
    missing: str | None = None  # a metric that the user named, and the run does not have
    is_off_policy: bool = False

    def __str__(self) -> str:
        kind = _LABELS[self.kind] + (f" ({self.reason})" if self.reason else "")
        missing = f"{self.missing} was not logged. " if self.missing else ""
        if self.metric is None:
            wanted = {RL: "reward", ADVERSARIAL: "validation metric"}.get(self.kind, "loss")
            return f"{missing}{kind}, with no {wanted} to measure progress"
        better = "higher" if self.sign > 0 else "lower"
        return f"{missing}{kind}, measured by {self.metric} ({better} is better)"


def parse_request(progress: Any) -> Request:
    """Parse "KIND", "NAME", "NAME:max" or "NAME:min". A name may follow "KIND:"."""
    if progress is None:
        return Request()
    parts = progress.split(":") if isinstance(progress, str) else [""]
    kind = parts.pop(0) if parts[0] in TRAINING_KINDS else None
    if not parts:
        return Request(kind)
    sign = _DIRECTIONS[parts.pop()] if parts[-1] in _DIRECTIONS else None
    if not (name := ":".join(parts)):
        raise UsageError(
            f"progress takes a metric's name, as in 'reward' or 'val/score:max', or one of "
            f"{', '.join(TRAINING_KINDS)}, but got {progress!r}."
        )
    if (sign := sign or metric_roles.direction(name)) is None:
        raise UsageError(
            f"progress={progress!r} does not say which way is better. Write '{progress}:max' or "
            f"'{progress}:min'. For a kind of training, choose from {', '.join(TRAINING_KINDS)}."
        )
    return Request(kind, Signed(name, sign))


def choose_measure(request: Request, names: tuple[str, ...], signs: Collection[str]) -> Measure:
    """Choose from the user's request, the names of the run's metrics, and its loop's signs."""
    kind, reason = (request.kind, "as given") if request.kind else _kind(names, signs)
    is_off_policy = not _OFF_POLICY_SIGNS.isdisjoint(signs) or metric_roles.is_off_policy(names)
    given = request.metric
    is_given = given is not None and given.name in names
    name, sign = given if given and is_given else _default_metric(kind, names) or (None, 1)
    missing = given.name if given and not is_given else None
    return Measure(kind, reason, name, sign, is_given, missing, is_off_policy)


def jumps_at_copies(
    steps: NDArray[Any], losses: NDArray[np.float64], copies: Collection[int]
) -> bool:
    """Return whether the loss usually jumps just after the steps in which weights were copied.

    Then its targets come from the copy. A copy of the best weights so far has no such effect.
    """
    after = np.searchsorted(steps, np.array(list(copies)), "right").tolist()
    jumps = [
        losses[at] > _JUMP * losses[at - _STEPS_BEFORE_A_COPY : at].max() > 0
        for at in after
        if _STEPS_BEFORE_A_COPY <= at < len(losses)
    ]
    return bool(sum(jumps) >= max(2, len(jumps) / 3))


def _kind(names: tuple[str, ...], signs: Collection[str]) -> tuple[str, str]:
    if name := metric_roles.rl_metric(names):
        return RL, f"it logs {name}"
    if metric_roles.has_gan_losses(names):
        return ADVERSARIAL, "it logs a generator's and a discriminator's loss"
    return next((seen for sign, seen in _SIGNS.items() if sign in signs), (SUPERVISED, ""))


def _default_metric(kind: str, names: tuple[str, ...]) -> Signed | None:
    if kind == RL and (reward := metric_roles.reward(names)):
        return Signed(reward, 1)
    if (metric := metric_roles.validation_metric(names)) or kind != SUPERVISED:
        return metric
    logged = metric_roles.training_loss(name for name in names if name != OBJECTIVE)
    losses = [*metric_roles.validation_losses(names), logged or metric_roles.training_loss(names)]
    return Signed(losses[0], -1) if losses[0] else None
