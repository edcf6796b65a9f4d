"""Adds the advice to lower beta2 to a finding that Adam's second moment can explain."""

import dataclasses
from collections import Counter, deque

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import ADAM_RATIO
from tensorvitals.rules.engine.block import Block

# The published level is 2.3 (arXiv 2304.13013), for a second moment that has seen the gradient.
_HIGH = 4.0
_FIRST_STEPS = 20  # in which the second moment is a mean of too few gradients
_RECENT_STEPS = 32
_USUALLY = (
    0.25  # of a weight's samples; rare tokens keep an embedding's ratio high when all is well
)


class HighAdamRatios:
    """Remembers the steps in which a weight's gradient was far above Adam's second moment."""

    def __init__(self) -> None:
        self._highs: deque[tuple[int, str, float]] = deque(maxlen=256)  # step, weight and ratio
        self._samples = 0
        self._high_samples: Counter[str] = Counter()  # by weight

    def update(self, block: Block) -> None:
        if ADAM_RATIO not in block.signals or not len(block.steps):
            return
        grid = block.stats(ADAM_RATIO)
        ratios = np.where(np.isfinite(grid.max), grid.max, 0)
        for row in np.flatnonzero(grid.present.any(1) & (grid.steps >= _FIRST_STEPS)):
            high = {grid.names[at]: ratios[row, at] for at in np.flatnonzero(ratios[row] > _HIGH)}
            unusual = [name for name in high if self._high_samples[name] < _USUALLY * self._samples]
            if unusual:
                weight = max(unusual, key=high.__getitem__)
                self._highs.append((int(grid.steps[row]), weight, high[weight]))
            self._samples += 1
            self._high_samples.update(high.keys())

    def explain(self, finding: Finding) -> Finding:
        """Add the evidence and the remedy, if a ratio was high shortly before the finding's step.

        The step itself does not count, since a bad batch also gives a large gradient.
        """
        recent = [high for high in self._highs if 0 < finding.step - high[0] <= _RECENT_STEPS]
        if not recent:
            return finding
        step, weight, ratio = recent[-1]
        return dataclasses.replace(
            finding,
            message=f"{finding.message}\nAt step {step} the gradient of {weight} was {ratio:.3g} "
            "times what Adam's second moment expected, which makes the updates too large.",
            advice=f"a lower beta2, such as 0.95 if it is higher. Otherwise {finding.advice}",
        )
