"""Measures which inputs move which outputs, once an experiment has found a leak."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tensorvitals.debugging.audit.compare import LEAST_MOVEMENT, Leak, Region, mask_of, watched
from tensorvitals.debugging.audit.trial import OutOfTimeError, Trial
from tensorvitals.debugging.audit.variant import Variant

_MIN_GROUPS = 4
_MAX_BORDERS = 4
_MAX_SECONDS = 1.0  # unless that is too little for `_MIN_GROUPS`


@dataclass(frozen=True)
class LeakMap:
    """An experiment, repeated for each group of positions in one row, or for each sample.

    Attributes:
        trial: Runs the model.
        leak: What the experiment found. It gives the row, and the output to compare.
        region: The experiment's region, which says whether the units are positions or samples.
        parts: A number for each unit, such as its document. Units below 0 are never changed.
            Groups end at the first few borders between parts.
        change: Returns the variant that changes the given units, as booleans like `region.keep`.
        forbidden: Given the changed units of the row, returns those whose output must not move.
    """

    trial: Trial
    leak: Leak
    region: Region
    parts: Tensor
    change: Callable[[Tensor], Variant]
    forbidden: Callable[[Tensor], Tensor]

    def measure(self, max_groups: int) -> dict[str, Any]:
        """Return the data of the fact. It takes half of the time left for experiments, at most.

        Raises:
            OutOfTimeError: Too few forwards fit in that.
        """
        edges = self._edges(max_groups)
        spans = list(itertools.pairwise(edges))
        moved, forbidden = zip(*(self._column(span, spans) for span in spans), strict=True)
        return {
            "unit": "sample" if self.region.keep.ndim == 1 else "position",
            "edges": edges,
            "moved": list(moved),
            "forbidden": list(forbidden),
        }

    def _edges(self, max_groups: int) -> list[int]:
        left = (self.trial.deadline.at - time.thread_time()) / 2
        forward = max(self.leak.forward_seconds, 1e-6)
        count = int((self.parts >= 0).nonzero().max()) + 1
        borders = (self.parts[:count].diff().nonzero()[:_MAX_BORDERS, 0] + 1).tolist()
        if left < forward * min(count, _MIN_GROUPS + len(borders)):
            raise OutOfTimeError
        affordable = int(min(left, _MAX_SECONDS) / forward)
        if count <= min(affordable, max_groups):
            return list(range(count + 1))
        groups = max(_MIN_GROUPS, min(affordable, max_groups) - len(borders))
        return sorted({*range(0, count, math.ceil(count / groups)), *borders, count})

    def _column(
        self, span: tuple[int, int], spans: list[tuple[int, int]]
    ) -> tuple[list[float | None] | None, str]:
        """Change one group. Return how far each group's output moved, and a 1 where it may not."""
        changed = torch.zeros(len(self.parts), dtype=torch.bool)
        changed[slice(*span)] = self.parts[slice(*span)] >= 0
        if not changed.any():
            return None, ""
        variant = self.change(self._in_row(changed))
        before, after = (
            watched(result, self.leak.layer, self.leak.slot).float()
            for result in (self.trial.baseline(variant), self.trial.run(variant))
        )
        if before.shape != after.shape:  # as when the changed sample was the last of its class
            return None, ""
        difference = (after - before).abs().nan_to_num(0, 0)
        difference[difference < LEAST_MOVEMENT * before.abs().nanmedian()] = 0
        forbidden = self.forbidden(changed)
        everywhere = self._by_unit(difference, torch.ones_like(changed))
        if not everywhere.ndim:  # the output has no positions
            return [_rounded(everywhere)], "01"[bool(forbidden.any())]
        within = self._by_unit(difference, forbidden)
        # A group with outputs of both kinds shows only those that must not move.
        flags = [bool(forbidden[start:end].any()) for start, end in spans]
        moved = [
            _rounded((within if flag else everywhere)[start:end].max())
            for flag, (start, end) in zip(flags, spans, strict=True)
        ]
        return moved, "".join("01"[flag] for flag in flags)

    def _in_row(self, units: Tensor) -> Tensor:
        if self.region.keep.ndim == 1:
            return units
        chosen = torch.zeros_like(self.region.keep)
        chosen[self.leak.row] = units
        return chosen

    def _by_unit(self, difference: Tensor, units: Tensor) -> Tensor:
        """Return the largest difference at each of `units`, or -1 where there is no output."""
        region = replace(self.region, keep=self._in_row(units))
        difference, kept = region.arrange(difference) or (difference, {})
        difference = difference.where(mask_of(difference, kept), 0).cpu()
        if region.keep.ndim == 1:
            return difference.reshape(len(difference), -1).amax(1)
        if not kept:
            return difference[self.leak.row].max()
        by_position = difference[self.leak.row].movedim(min(kept) - 1, 0)
        size = len(by_position)
        start = region.start_in(size)
        largest = by_position.reshape(size, -1).amax(1)
        return torch.nn.functional.pad(largest, (-start, len(units) + start - size), value=-1)


def _rounded(moved: Tensor) -> float | None:
    return None if moved < 0 else float(f"{float(moved):.3g}")
