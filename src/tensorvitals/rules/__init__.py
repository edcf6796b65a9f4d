"""Rules turn a run's records into findings. They import no torch, and run live or offline.

To add a built-in rule, write one file in this package and list its class in `BUILT_IN_RULES` and
`__all__` below. Then put its kind in `KINDS` (core/findings.py), which ranks the findings.
tests/rules/test_registration.py names any list that was forgotten.

Two more tables are optional. `_EFFECTS` (engine/root_cause.py) lists the kinds that a kind
explains, and `SOURCES` (analysis/evidence/by_kind.py) chooses what is plotted beside a finding.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from tensorvitals.core.errors import UsageError
from tensorvitals.rules.attention_logits import AttentionLogits
from tensorvitals.rules.bad_schedule import BadSchedule
from tensorvitals.rules.consistency import EvalMismatch, PrecisionLoss, StaleState
from tensorvitals.rules.dead_units import DeadUnits
from tensorvitals.rules.divergence import Divergence
from tensorvitals.rules.duplicate_data import DuplicateData
from tensorvitals.rules.embedding_collapse import EmbeddingCollapse
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.rule import Rule
from tensorvitals.rules.expert_collapse import ExpertCollapse
from tensorvitals.rules.gradient_misscaled import GradientMisscaled
from tensorvitals.rules.gradients import ExplodingGradient, VanishingGradient
from tensorvitals.rules.growth import ActivationGrowth, UpdateSize
from tensorvitals.rules.inputs import InputScale, RepeatedBatch
from tensorvitals.rules.labels import LabelShift, UnlearnableToken
from tensorvitals.rules.leaks import FutureLeak, PaddingLeak, SampleLeak
from tensorvitals.rules.loss_misuse import LossMisuse
from tensorvitals.rules.loss_spike import LossSpike
from tensorvitals.rules.memory_growth import MemoryGrowth
from tensorvitals.rules.missing_gradient import NoGradient, NotOptimized
from tensorvitals.rules.nonfinite import NonFinite
from tensorvitals.rules.not_updating import NotUpdating
from tensorvitals.rules.out_of_memory import OutOfMemory
from tensorvitals.rules.overfitting import Overfitting
from tensorvitals.rules.plateau import Plateau
from tensorvitals.rules.reinforcement import (
    EntropyCollapse,
    KlRunaway,
    RewardCollapse,
    ZeroAdvantage,
)
from tensorvitals.rules.repeated_samples import RepeatedSamples
from tensorvitals.rules.replica_drift import ReplicaDrift
from tensorvitals.rules.saturated import Saturated
from tensorvitals.rules.speed import DataBound, Slowdown
from tensorvitals.rules.stall import Stall
from tensorvitals.rules.state_not_loaded import StateNotLoaded
from tensorvitals.rules.straggler import Straggler
from tensorvitals.rules.training_loop import StaleGradient, WrongMode
from tensorvitals.rules.underflow import Underflow
from tensorvitals.rules.watchpoints.changes import (
    TensorChangeAboveThreshold,
    TensorChangeBelowThreshold,
    TensorUnchanged,
)
from tensorvitals.rules.watchpoints.config import from_toml
from tensorvitals.rules.watchpoints.thresholds import (
    TensorAllZero,
    TensorOverflow,
    TensorRange,
    TensorTooLarge,
    TensorTooSmall,
)

BUILT_IN_RULES: tuple[type[Rule], ...] = (
    NonFinite,
    NoGradient,
    NotOptimized,
    StaleGradient,
    GradientMisscaled,
    NotUpdating,
    ExplodingGradient,
    VanishingGradient,
    DeadUnits,
    Saturated,
    WrongMode,
    LossSpike,
    Divergence,
    AttentionLogits,
    ActivationGrowth,
    LossMisuse,
    LabelShift,
    UnlearnableToken,
    RepeatedBatch,
    RepeatedSamples,
    StateNotLoaded,
    BadSchedule,
    InputScale,
    Plateau,
    Overfitting,
    RewardCollapse,
    EntropyCollapse,
    KlRunaway,
    ZeroAdvantage,
    Underflow,
    UpdateSize,
    Stall,
    ReplicaDrift,
    DuplicateData,
    Straggler,
    DataBound,
    Slowdown,
    MemoryGrowth,
    OutOfMemory,
    FutureLeak,
    SampleLeak,
    PaddingLeak,
    EvalMismatch,
    StaleState,
    PrecisionLoss,
    ExpertCollapse,
    EmbeddingCollapse,
)

__all__ = [
    "ActivationGrowth",
    "AttentionLogits",
    "BadSchedule",
    "Block",
    "DataBound",
    "DeadUnits",
    "Divergence",
    "DuplicateData",
    "EmbeddingCollapse",
    "EntropyCollapse",
    "EvalMismatch",
    "ExpertCollapse",
    "ExplodingGradient",
    "FutureLeak",
    "GradientMisscaled",
    "InputScale",
    "KlRunaway",
    "LabelShift",
    "LossMisuse",
    "LossSpike",
    "MemoryGrowth",
    "NoGradient",
    "NonFinite",
    "NotOptimized",
    "NotUpdating",
    "OutOfMemory",
    "Overfitting",
    "PaddingLeak",
    "Plateau",
    "PrecisionLoss",
    "RepeatedBatch",
    "RepeatedSamples",
    "ReplicaDrift",
    "RewardCollapse",
    "Rule",
    "SampleLeak",
    "Saturated",
    "Slowdown",
    "StaleGradient",
    "StaleState",
    "Stall",
    "StateNotLoaded",
    "Straggler",
    "TensorAllZero",
    "TensorChangeAboveThreshold",
    "TensorChangeBelowThreshold",
    "TensorOverflow",
    "TensorRange",
    "TensorTooLarge",
    "TensorTooSmall",
    "TensorUnchanged",
    "Underflow",
    "UnlearnableToken",
    "UpdateSize",
    "VanishingGradient",
    "WrongMode",
    "ZeroAdvantage",
    "defaults",
    "from_toml",
]


def defaults(
    *,
    loss: str | Iterable[str] | None = None,
    validation_loss: str | Iterable[str] | None = None,
    **changes: bool | Mapping[str, Any],
) -> list[Rule]:
    """Return new instances of the built-in rules, which a run uses unless it is given others.

    Args:
        loss: The name of the training loss, or a list of names. By default it is the value given to
            `backward` or, with no model, the logged total loss.
        validation_loss: The name of the validation loss, or a list of names. By default it is
            chosen among the losses with "val", "eval" or "test" as a word in their name.
        **changes: For a rule's kind, `False` to disable the rule, or a dict of its settings.

    Returns:
        A list for the `rules` argument of `watch`, `start` or `check`.

    Raises:
        UsageError: A kind or a setting is unknown, or a value is invalid.

    Example:
        ```python
        rules = vitals.rules.defaults(plateau=False, loss_spike={"sigmas": 30})
        vitals.watch(model, optimizer, rules=rules)
        ```
    """
    classes = {rule.kind: rule for rule in BUILT_IN_RULES}
    for kind, change in changes.items():
        if kind not in classes:
            raise UsageError(f"There is no rule {kind!r}. Choose from: {', '.join(classes)}.")
        if not isinstance(change, bool | Mapping):
            raise UsageError(f"{kind} takes False or a dict of settings, but got {change!r}.")
    metrics = {"loss": loss, "validation_loss": validation_loss}
    rules = []
    for kind, rule in classes.items():
        if (change := changes.get(kind, True)) is not False:
            shared = {name: metrics[name] for name in metrics.keys() & rule.default_settings()}
            own = {} if change is True else {str(name): value for name, value in change.items()}
            rules.append(rule(**shared | own))
    return rules
