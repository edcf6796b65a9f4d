"""`vitals.Incidents` and `vitals.Recovery`, and the checks of the arguments that take them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.validation import whole_number

Action = str | Callable[[Finding], str | None]
ACTIONS = ("warn", "raise", "skip")


@dataclass(frozen=True, kw_only=True)
class Incidents:
    """Limits on what is held in memory, saved and replayed to diagnose a faulty step.

    Pass it as `incidents=` to `watch`. `incidents=False` holds, saves and replays nothing.

    Attributes:
        max_count: The most incidents to save of each kind.
        max_bytes: The most bytes of tensors in one incident, 1 GiB by default. Past it, only the
            faulty module's weights and call are saved, and a replay runs that module alone.
        hold_bytes: The most bytes of batches, output gradients and module state to hold in memory,
            256 MiB by default. The previous batch is dropped first. A gradient that does not fit
            is computed again from the loss. If the batch does not fit, there is no replay.
        save_batches: Set it to False for private data. Inputs, gradients, attributes and operands
            then stay off the disk, and only statistics, weights and buffers are saved.
        replay: Whether to run the model again during training. "auto" does so where that cannot
            affect the training, or the step has already failed. True also does so in a process
            that cannot fork, and False never does.

    Raises:
        Error: A value is negative or has the wrong type.

    Example:
        ```python
        vitals.watch(model, optimizer, incidents=vitals.Incidents(save_batches=False))
        ```
    """

    max_count: int = 3
    max_bytes: int = 2**30
    hold_bytes: int = 2**28
    save_batches: bool = True
    replay: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.replay, bool) and self.replay != "auto":
            raise UsageError(f'Incidents(replay={self.replay!r}) must be True, False or "auto".')
        for field in fields(self)[:-1]:
            value = getattr(self, field.name)
            if not isinstance(value, type(field.default)) or value < 0:  # type: ignore[operator]
                wanted = "True or False" if field.type is bool else "a whole number from 0"
                raise UsageError(f"Incidents({field.name}={value!r}) must be {wanted}.")


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """Settings of `on_fault="recover"`. Pass it as `on_fault=` to `watch`, in place of that word.

    Attributes:
        max_skips: The most steps to skip in a row. After that, outliers are taken for a change of
            the data and are trained on, and NaN or Inf raises `FaultError`. It is also how long
            the steps after a moderate jump of the loss can still be undone.
        max_attempts: The most times to restore a snapshot or lower the rate. The next time raises
            `FaultError`. A restore that left the rate alone is forgotten after 1,000 steps.
        rate_factor: What each lowering multiplies the learning rate by. With 1 the rate is left
            alone, even after a resume from a run that had lowered it.
        sigmas: How far a loss must rise for its step to be skipped, in standard deviations of its
            noise. The default is that of the `loss_spike` rule.
        max_bytes: The most bytes of snapshots on each rank, 32 GiB by default. The ranks of a host
            also take no more than a quarter of its free memory, or of the disk's.
        folder: A folder on a local disk that holds the snapshots, in place of host memory.
        snapshot_every: The updates between snapshots. By default it is 50, or as many more as keep
            their estimated cost within 2% of the time.

    Raises:
        Error: A value is out of range or has the wrong type.

    Example:
        ```python
        vitals.watch(model, optimizer, on_fault=vitals.Recovery(max_skips=500))
        ```
    """

    max_skips: int = 100
    max_attempts: int = 5
    rate_factor: float = 0.3
    sigmas: float = 15.0
    max_bytes: int = 2**35
    folder: str | os.PathLike[str] | None = None
    snapshot_every: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("max_skips", 1), ("max_attempts", 0), ("max_bytes", 0)):
            whole_number(f"Recovery's {name}", getattr(self, name), least)
        if self.snapshot_every is not None:
            whole_number("Recovery's snapshot_every", self.snapshot_every, 1)
        for name, most in (("rate_factor", 1), ("sigmas", 1e6)):
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 < value <= most:
                raise UsageError(
                    f"Recovery({name}={value!r}) must be above 0, and at most {most:g}."
                )
        if not isinstance(self.folder, str | os.PathLike | None):
            raise UsageError(f"Recovery(folder={self.folder!r}) must be the path of a folder.")


def recovery_of(on_fault: Any) -> Recovery | None:
    """Return the settings of the recovery that `on_fault` asks for, if it does."""
    if isinstance(on_fault, str) and on_fault == "recover":
        return Recovery()
    return on_fault if isinstance(on_fault, Recovery) else None


def check_incidents(incidents: Any) -> Incidents:
    if isinstance(incidents, bool):
        return Incidents() if incidents else Incidents(max_count=0, hold_bytes=0, replay=False)
    if not isinstance(incidents, Incidents):
        raise UsageError(f"incidents takes True, False or Incidents(...), not {incidents!r}.")
    return incidents


def check_audit(audit: Any, incidents: Incidents) -> bool | Literal["auto"]:
    if not isinstance(audit, bool) and audit != "auto":
        raise UsageError(f'audit takes True, False or "auto", but got {audit!r}.')
    if audit is True and not incidents.hold_bytes:
        raise UsageError(
            "audit=True runs the model on a held batch, and these incidents hold none. Pass "
            "incidents=vitals.Incidents(max_count=0, replay=False) to hold one but save nothing."
        )
    return audit  # type: ignore[no-any-return]


def check_actions(on_fault: Any, has_optimizer: bool, kinds: set[str]) -> dict[str, Action]:
    """Return the action for each kind of finding, leaving out those that only warn."""
    if recovery_of(on_fault) is not None:
        if not has_optimizer:
            raise UsageError(
                'on_fault="recover" needs the optimizer: call watch(model, optimizer).'
            )
        return {"nonfinite": "skip"}
    actions = dict(on_fault) if isinstance(on_fault, Mapping) else {"nonfinite": on_fault}
    for kind, action in actions.items():
        if action != "warn" and kind not in kinds:
            raise UsageError(
                f"on_fault acts on {kind!r}, but this run has no such rule. "
                f"Its rules are: {', '.join(sorted(kinds)) or 'none'}."
            )
        if not callable(action) and action not in ACTIONS:
            raise UsageError(
                f'on_fault takes "warn", "raise", "skip", a function of the finding, or a dict '
                f'of those by kind of finding; or else "recover". But it got {action!r}.'
            )
        if action == "skip" and not has_optimizer:
            raise UsageError('on_fault="skip" needs the optimizer: call watch(model, optimizer).')
    return {kind: action for kind, action in actions.items() if action != "warn"}
