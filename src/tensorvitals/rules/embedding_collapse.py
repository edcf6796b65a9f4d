"""Detects a model that has come to give every sample the same embedding."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tensorvitals.core.findings import Finding
from tensorvitals.core.records import EMBEDDING_RANK, EMBEDDING_SIMILARITY
from tensorvitals.core.utils.formatting import module_label
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.rule import EarlyRule

_MIN_SAMPLES = 3
_MIN_DECLINE = 10  # of the distance from a cosine of 1


class EmbeddingCollapse(EarlyRule):
    """Reports embeddings that a loss compares, once those of different samples are all alike.

    They must have been 10 times further apart before, since a new or a pretrained network may give
    similar ones, and must not be moving apart again. The alarm becomes a note if they do so later,
    as when the batches until then had only one class.

    Args:
        steps: The number of steps for which the condition must hold.
        distance: The mean cosine of two samples' embeddings must be within this of 1.
    """

    kind = "embedding_collapse"
    steps: int = 96
    distance: float = 0.01
    _signal = EMBEDDING_SIMILARITY

    def prepare(self) -> None:
        self._widest: dict[str, tuple[float, float]] = {}  # the distance, and the rank with it
        self._streaks: dict[str, list[tuple[int, float]]] = {}  # steps and distances
        self._reported: Finding | None = None

    def check(self, block: Block) -> Iterator[Finding]:
        cosines = block.stats(EMBEDDING_SIMILARITY)
        ranks = block.beside(cosines, EMBEDDING_RANK).mean
        for row, column in np.argwhere(np.isfinite(cosines.mean)).tolist():
            name = cosines.names[column]
            step = int(block.steps[row])
            distance = max(1 - float(cosines.mean[row, column]), 0.0)
            rank = float(ranks[row, column])
            widest, earlier_rank = max(self._widest.get(name, (0.0, 0.0)), (distance, rank))
            self._widest[name] = widest, earlier_rank
            reported = self._reported
            if reported and reported.where == name and distance > _MIN_DECLINE * self.distance:
                self._reported = None
                message = f"{reported.message}\nThey had spread again by step {step}."
                yield dataclasses.replace(reported, severity="note", message=message)
            if reported or distance > min(self.distance, widest / _MIN_DECLINE):
                self._streaks.pop(name, None)
                continue
            streak = self._streaks.setdefault(name, [])
            streak.append((step, distance))
            since = streak[0][0]
            is_long = len(streak) >= _MIN_SAMPLES and step - since >= self.steps
            if is_long and widest > self.distance and distance <= streak[0][1]:
                self._reported = self.finding(
                    step=since,
                    where=name,
                    message=f"The embeddings of {module_label(name)} have collapsed, from step "
                    f"{since}\nThe mean cosine of two samples rose from {1 - widest:.2f} to "
                    f"{1 - distance:.4f}, and the effective rank fell from {earlier_rank:.1f} to "
                    f"{rank:.2f}. The loss that compares them says nothing about the samples now.",
                    advice="without negatives, detach the target branch and keep a predictor, as "
                    "SimSiam and BYOL do, or add a variance term. With negatives, mine easier "
                    "ones or lower the learning rate.",
                )
                yield self._reported
            del streak[1:-_MIN_SAMPLES]
