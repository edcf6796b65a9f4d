"""`vitals.Incidents`, and the validation of `incidents=`, `audit=` and `on_fault=`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding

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
                f"of those by kind of finding, but got {action!r}."
            )
        if action == "skip" and not has_optimizer:
            raise UsageError('on_fault="skip" needs the optimizer: call watch(model, optimizer).')
    return {kind: action for kind, action in actions.items() if action != "warn"}
