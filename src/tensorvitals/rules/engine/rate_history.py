"""The course of the learning rate, for the rules that judge it or give advice about it."""

import numpy as np

from tensorvitals.core.records import LEARNING_RATE
from tensorvitals.rules.engine.block import Block, Floats

_MAX_STEPS = 20_000


class RateHistory:
    """The highest rate among one optimizer's groups, at each of its first 20,000 steps."""

    def __init__(self) -> None:
        self.steps = np.zeros(0, np.int64)
        self.rates: Floats = np.zeros(0)
        self.latest = np.nan
        self.peak = 0.0

    @property
    def is_full(self) -> bool:
        return len(self.steps) >= _MAX_STEPS

    def add(self, block: Block, names: list[str]) -> None:
        steps, rates = map(np.concatenate, zip(*map(block.metric, names), strict=True))
        steps, index = np.unique(steps, return_inverse=True)
        highest = np.full(len(steps), -np.inf)
        np.fmax.at(highest, index, rates)
        self.latest = float(highest[-1])
        self.peak = max(self.peak, float(highest.max()))
        if not self.is_full:
            self.steps = np.concatenate([self.steps, steps])
            self.rates = np.concatenate([self.rates, highest])


def rate_names(block: Block) -> dict[str, list[str]]:
    """Return the metrics of the block's rates, by their optimizer's label: "", or "0.", "1."."""
    names: dict[str, list[str]] = {}
    for name in block.metric_names:
        if name.startswith(f"{LEARNING_RATE}/"):
            label = name.removeprefix(f"{LEARNING_RATE}/").rstrip("0123456789")
            names.setdefault(label, []).append(name)
    return names
