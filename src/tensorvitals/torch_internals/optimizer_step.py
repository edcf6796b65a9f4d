"""Wraps the body of one `Optimizer.step` call, since torch runs no hook if that raises."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.optim import Optimizer

_HOOK_RUNNER = Optimizer.profile_hook_step(print).__code__


def run_body_in(
    optimizer: Optimizer, context: Callable[[], AbstractContextManager[None]]
) -> Callable[[], None] | None:
    """From a step's pre-hook, have that step run in a context.

    Replacing `optimizer.step` would miss the callers that hold the method, as Accelerate does. So
    this replaces, for one call, the function that torch calls after the pre-hooks.

    Returns:
        A function that cancels this, or None if this torch calls the step in another way.
    """
    runner = inspect.unwrap(type(optimizer).step, stop=_runs_hooks)
    if not _runs_hooks(runner) or "func" not in _HOOK_RUNNER.co_freevars:
        return None
    cell = runner.__closure__[_HOOK_RUNNER.co_freevars.index("func")]
    body = cell.cell_contents

    def cancel() -> None:
        if cell.cell_contents is wrapper:
            cell.cell_contents = body

    def wrapper(caller: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if caller is not optimizer:  # the cell belongs to the class
            return body(caller, *args, **kwargs)
        cancel()
        with context():
            return body(caller, *args, **kwargs)

    cell.cell_contents = wrapper
    return cancel


def _runs_hooks(function: Any) -> bool:
    return getattr(function, "__code__", None) is _HOOK_RUNNER
