"""Detects data-parallel ranks that train on the same batches."""

from collections.abc import Hashable, Iterator

import numpy as np

from tensorvitals.core.findings import Finding, name_ranks
from tensorvitals.rules.engine.cross_rank import CrossRankBlock, CrossRankRule, first_indices


class DuplicateData(CrossRankRule):
    """Reports data-parallel ranks on which every input of the model is identical.

    Args:
        steps: The number of consecutive recorded steps for which the condition must hold.
    """

    kind = "duplicate_data"
    steps: int = 5

    def prepare(self) -> None:
        self._last_batches: dict[int, int] = {}
        self._since = 0
        self._length = 0
        self._is_reported = False

    def compare(self, window: CrossRankBlock) -> Iterator[Finding]:
        inputs = window.signals["input"]
        gradient = window.signals["output_grad"]
        if self._is_reported or not inputs.series:
            return
        names = np.array([series.name for series in inputs.series])
        own = names == ("" if "" in names else names[0])
        is_seen = np.asarray(inputs.present[:, own].any(1))
        # With no optimizer to mark the steps, a validation pass with gradients enabled also counts
        # as steps.
        trained = gradient.present.any(1) | window.signals["weight_grad"].present.any(1)
        is_seen &= trained | ~trained.any()
        batches = inputs.fingerprint[:, own].sum(1).tolist()
        output_grads = gradient.fingerprint.sum(1).tolist()
        weights = window.signals["weight"].fingerprint.sum(1).tolist()

        for row in np.flatnonzero(is_seen.sum(1) > 1).tolist():
            keys: list[Hashable] = []
            for at, placement in enumerate(window.placements):
                batch = batches[row][at]
                rank = placement.rank
                # If the input is fixed, as a graph is, only the targets distinguish batches.
                is_fresh = self._last_batches.get(rank) != batch
                self._last_batches[rank] = batch
                targets = None if is_fresh else output_grads[row][at] or ("unknown", rank)
                # Without a wrapper, ranks count as data-parallel if they hold the same weights.
                peers = placement.data_peers
                group = ("holding", weights[row][at] or rank) if peers is None else peers
                keys.append((group, placement.stage, batch, targets) if is_seen[row, at] else at)
            duplicates = _duplicate_ranks(window, first_indices(keys))
            self._length = self._length + 1 if duplicates else 0
            self._since = window.steps[row] if self._length == 1 else self._since
            if self._length >= self.steps:
                self._is_reported = True
                yield self._describe(duplicates)
                return

    def _describe(self, duplicates: list[int]) -> Finding:
        return self.finding(
            step=self._since,
            rank=duplicates[1],
            where="",
            message=f"The same batches go to {name_ranks(duplicates)}, from step {self._since}\n"
            f"Every input of the model was identical on them for {self.steps} steps in a row, so "
            "all but one of them add nothing.",
            advice="give the loader a DistributedSampler, or split an IterableDataset by rank; "
            "seed whatever draws the batches with the rank.",
            names_rank=True,
        )


def _duplicate_ranks(window: CrossRankBlock, first_equal: list[int]) -> list[int]:
    """Return the first ranks with the same batch, unless they are tensor-parallel peers."""
    placements = window.placements
    for at, first in enumerate(first_equal):
        if placements[at].batch != placements[first].batch:
            return [p.rank for p, own in zip(placements, first_equal, strict=True) if own == first]
    return []
