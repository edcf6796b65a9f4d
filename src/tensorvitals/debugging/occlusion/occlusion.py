"""Explains one label of one image, or says why that cannot be done."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tensorvitals.debugging.occlusion.boxes import Box, BoxLayer, SlidingWindow, paste
from tensorvitals.debugging.occlusion.classifier import Classifier
from tensorvitals.debugging.occlusion.images import MaskedImage
from tensorvitals.debugging.occlusion.result import Explanation, source_and_start
from tensorvitals.debugging.occlusion.search import BoxSearch


@dataclass(frozen=True)
class Occlusion:
    """The occlusion search's settings for one image. `evaluated` receives progress counts."""

    classifier: Classifier
    picture: MaskedImage
    windows: Sequence[SlidingWindow]
    batch_size: int
    max_evaluations: int
    evaluated: Callable[[int], None]

    def explain(self, unexplained: Explanation, masked: float) -> Explanation:
        """Return `unexplained` with the search's results, or with the reason for none.

        `masked` is the label's probability when the whole image is hidden.
        """
        if reason := _reason_to_skip(unexplained, masked):
            return dataclasses.replace(unexplained, reason=reason)
        sign = 1 if unexplained.mode == "keep" else -1
        source, start = (
            one.to(self.classifier.device)
            for one in source_and_start(self.picture, unexplained.mode)
        )

        def score(common: Sequence[Box], variants: Sequence[Sequence[Box]]) -> NDArray[np.float64]:
            base = paste(common, source, start.clone())
            scores = []
            for first in range(0, len(variants), self.batch_size):
                chunk = variants[first : first + self.batch_size]
                batch = base.repeat(len(chunk), 1, 1, 1)
                for boxes, image in zip(chunk, batch, strict=True):
                    paste(boxes, source, image)
                scores += self.classifier.log_odds(batch, unexplained.label).tolist()
                self.evaluated(len(chunk))
            return np.array([sign * odds for odds in scores])

        goal = sign * math.log(unexplained.threshold / (1 - unexplained.threshold))
        _, height, width = start.shape
        search = BoxSearch(score, goal, Box(0, 0, width, height), self.max_evaluations)
        search.run(self.windows)
        return dataclasses.replace(
            unexplained,
            layers=[BoxLayer(_sigmoid(sign * odds), tuple(boxes)) for odds, boxes in search.layers],
            tree=search.tree,
            reason=None if search.layers else self._reason_for_no_regions(search),
            evaluations=search.evaluations,
            is_cut_short=search.is_cut_short,
        )

    def _reason_for_no_regions(self, search: BoxSearch) -> str:
        if search.is_cut_short:
            return (
                f"No regions were found within max_evaluations={self.max_evaluations}. "
                "Raise it, or pass larger windows or strides."
            )
        return (
            "Not even boxes over the whole image reached the threshold, "
            "so the model or preprocess gives different answers for the same image."
        )


def _reason_to_skip(unexplained: Explanation, masked: float) -> str | None:
    probability = unexplained.probability
    threshold = unexplained.threshold
    if math.isnan(probability):
        return "The model's output for this image is not finite."
    if probability <= threshold:
        return (
            f"Its probability, {probability:.3g}, is not above the threshold of {threshold:g}. "
            "Pass a lower threshold."
        )
    if masked > threshold or (masked == threshold and unexplained.mode == "keep"):
        return (
            f"With the whole image masked by {unexplained.mask}, its probability is still "
            f"{masked:.3g}. Pass a mask that hides more, such as mask=0, or a higher threshold."
        )
    return None


def _sigmoid(odds: float) -> float:
    return float(torch.tensor(odds, dtype=torch.float64, device="cpu").sigmoid())
