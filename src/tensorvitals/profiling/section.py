"""The interface of a deep profile's optional sections, which run alongside `torch.profiler`."""

from typing import Any, Protocol

from torch import nn


class ProfileSection(Protocol):
    """Collects one section of one profile. A failure loses only that section, and warns."""

    section: str  # the name that its result is stored under

    def __init__(self, model: nn.Module, allow_in_process: bool) -> None:
        """`model` is as it was given to `watch`, with any wrapper such as DDP.

        `allow_in_process` is what a section that runs the model again passes to the sandbox.
        """

    def step_begins(self) -> None: ...

    def model_called(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Called before each training forward of the profiled steps."""

    def step_ends(self) -> None: ...

    def result(self, events: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Return the section as JSON data, given the events of the finished timeline."""

    def close(self) -> None:
        """Remove every hook. It is always called, and last."""
