"""The search: choose coarse windows greedily, then replace each by finer ones inside it."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tensorvitals.debugging.occlusion.boxes import Box, Region, SlidingWindow

# For each variant, how well the common boxes and its own do together. Higher is better.
Score = Callable[[Sequence[Box], Sequence[Sequence[Box]]], NDArray[np.float64]]

# Scores this close differ only by rounding.
_TIE = 1e-6


class _OutOfEvaluations(Exception):
    """The next batch of variants would exceed `max_evaluations`."""


class BoxSearch:
    """Finds a small set of boxes whose score reaches `goal`, refining it layer by layer.

    A refinement is accepted only if all boxes together still reach the goal, so every layer does.
    """

    def __init__(self, score: Score, goal: float, image: Box, max_evaluations: int) -> None:
        self.tree: list[Region] = []
        self.layers: list[tuple[float, list[Box]]] = []
        self.evaluations = 0
        self.is_cut_short = False
        self._score = score
        self._goal = goal
        self._image = image
        self._max_evaluations = max_evaluations

    def run(self, windows: Sequence[SlidingWindow]) -> None:
        score, boxes = self._choose(self._image, windows[0], [])
        if not boxes:
            return
        self.tree = list(map(Region, boxes))
        newest = self.tree
        self.layers.append((score, boxes))
        for window in windows[1:]:
            for region in newest:
                others = [leaf.box for leaf in _leaves(self.tree) if leaf is not region]
                new_score, boxes = self._choose(region.box, window, others)
                if boxes and not self._covered(others + boxes)[region.box.slices].all():
                    score = new_score
                    region.children = list(map(Region, boxes))
            newest = [child for region in newest for child in region.children]
            if newest:
                self.layers.append((score, [leaf.box for leaf in _leaves(self.tree)]))

    def _choose(
        self, area: Box, window: SlidingWindow, others: list[Box]
    ) -> tuple[float, list[Box]]:
        """Return windows in `area` that reach the goal along with `others`, or none."""
        chosen: list[Box] = []
        positions = window.positions(area)
        with contextlib.suppress(_OutOfEvaluations):
            while True:
                uncovered = ~self._covered(others + chosen)
                new_pixels = {box: np.count_nonzero(uncovered[box.slices]) for box in positions}
                positions = [box for box in positions if new_pixels[box]]
                if not positions:
                    break
                scores = self._try(others + chosen, [[box] for box in positions])
                # Break ties by the most new pixels, so that a plateau is soon crossed.
                tied = np.flatnonzero(scores >= scores.max() - _TIE)
                best = max(tied, key=lambda i: (scores[i] >= self._goal, new_pixels[positions[i]]))
                chosen.append(positions[best])
                if scores[best] >= self._goal:
                    return self._pruned(float(scores[best]), chosen, others)
        return -np.inf, []

    def _pruned(self, score: float, boxes: list[Box], others: list[Box]) -> tuple[float, list[Box]]:
        """Drop the boxes that later ones have made unnecessary."""
        with contextlib.suppress(_OutOfEvaluations):
            while len(boxes) > 1:
                variants = [[box for box in boxes if box != dropped] for dropped in boxes]
                scores = self._try(others, variants)
                if scores.max() < self._goal:
                    break
                score = float(scores.max())
                boxes = variants[scores.argmax()]
        return score, boxes

    def _try(self, common: list[Box], variants: list[list[Box]]) -> NDArray[np.float64]:
        if self.evaluations + len(variants) > self._max_evaluations:
            self.is_cut_short = True
            raise _OutOfEvaluations
        self.evaluations += len(variants)
        scores = self._score(common, variants)
        return np.where(np.isnan(scores), -np.inf, scores)

    def _covered(self, boxes: list[Box]) -> NDArray[np.bool_]:
        covered = np.zeros((self._image.height, self._image.width), bool)
        for box in boxes:
            covered[box.slices] = True
        return covered


def _leaves(regions: list[Region]) -> list[Region]:
    return [leaf for region in regions for leaf in _leaves(region.children) or [region]]
