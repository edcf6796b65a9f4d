"""Finds a scheduler that drives another optimizer of the same weights, which never steps."""

import gc
import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class StaleScheduler:
    """Follows the optimizer that such a scheduler drives, from now on."""

    def __init__(self, trained: Optimizer, scheduler: Any) -> None:
        self._name = type(scheduler).__name__
        self._trained_rates = _rates(trained)
        self._rates = _rates(scheduler.optimizer)
        self._driven = weakref.ref(scheduler.optimizer)
        self._has_stepped = False
        self._handle = scheduler.optimizer.register_step_post_hook(self._stepped)

    def remove(self) -> None:
        self._handle.remove()

    def evidence(self, trained: Optimizer) -> dict[str, Any] | None:
        """Describe the two rates, if only that of the idle optimizer has changed."""
        driven = self._driven()
        if driven is None or self._has_stepped or _rates(trained) != self._trained_rates:
            return None
        rates = _rates(driven)
        if rates == self._rates or not (rates and self._rates and self._trained_rates):
            return None
        return {
            "scheduler": self._name,
            "from": max(self._rates),
            "to": max(rates),
            "rate": max(self._trained_rates),
            "is_same_type": type(driven) is type(trained),
        }

    def _stepped(self, *_: Any) -> None:
        self._has_stepped = True


def find_stale_scheduler(trained: Optimizer) -> StaleScheduler | None:
    """Scan the heap for a scheduler whose optimizer shares weights with `trained`."""
    classes: list[type] = [LRScheduler]
    for known in classes:
        classes += known.__subclasses__()
    for referrer in gc.get_referrers(*classes):
        driven = (
            vars(referrer).get("optimizer") if issubclass(type(referrer), LRScheduler) else None
        )
        # A wrapper's own `step` has no hooks, so its updates could not be seen.
        is_plain = isinstance(driven, Optimizer) and type(driven).__module__.startswith(
            "torch.optim"
        )
        if is_plain and driven is not trained and _weights(driven) & _weights(trained):
            return StaleScheduler(trained, referrer)
    return None


def _weights(optimizer: Any) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


def _rates(optimizer: Optimizer) -> list[float]:
    rates = [group.get("lr") for group in optimizer.param_groups]
    return [rate for rate in rates if isinstance(rate, float)]
