"""Precision-recall curves, embeddings, text and tensors."""

import operator
from typing import Any

import numpy as np

from tensorvitals.core.media.base import Data, Loggable, as_array
from tensorvitals.core.utils.float_errors import ignore_float_errors


class PRCurve(Loggable):
    """A precision-recall curve of a binary classifier, for `run.log`.

    Args:
        labels: True or 1 for the positive class, and false or 0 for the other.
        scores: One score for each label. A score at or above a threshold counts as positive, and
            NaN never does.
        thresholds: The number of evenly spaced thresholds, at least 2. They span 0 to 1, or more if
            the scores do.

    Example:
        ```python
        run.log(cats=vitals.PRCurve(labels == 3, logits.softmax(1)[:, 3]))
        ```
    """

    kind = "pr_curve"

    def __init__(self, labels: Any, scores: Any, *, thresholds: int = 127) -> None:
        self._labels = labels
        self._scores = scores
        self._thresholds = thresholds

    def to_data(self) -> Data:
        """Compute the curve. `run.log` calls this.

        Returns:
            `thresholds`, and at each of them `tp`, `fp`, `tn`, `fn`, `precision` and `recall`.

        Raises:
            ValueError: The labels are not 0 or 1, the lengths differ, or `thresholds` is below 2.
        """
        labels = as_array(self._labels, "the labels").ravel()
        scores = as_array(self._scores, "the scores").astype(np.float64).ravel()
        if len(labels) != len(scores):
            raise ValueError(f"there are {len(labels)} labels and {len(scores)} scores")
        if not np.isin(labels, (0, 1)).all():
            raise ValueError("labels must be 0 or 1. For one class of many, pass labels == k")
        if (count := operator.index(self._thresholds)) < 2:
            raise ValueError(f"thresholds={count} must be at least 2")
        finite = scores[np.isfinite(scores)]
        thresholds = np.linspace(finite.min(initial=0), finite.max(initial=1), count)
        scores = np.where(np.isnan(scores), -np.inf, scores)  # which passes no threshold
        positives = np.sort(scores[labels == 1])
        negatives = np.sort(scores[labels == 0])
        fn = np.searchsorted(positives, thresholds)
        tn = np.searchsorted(negatives, thresholds)
        tp = len(positives) - fn
        fp = len(negatives) - tn
        rates = {"precision": tp / np.maximum(tp + fp, 1), "recall": tp / max(len(positives), 1)}
        return {"thresholds": thresholds, "tp": tp, "fp": fp, "tn": tn, "fn": fn, **rates}


class Embedding(Loggable):
    """A set of vectors for `run.log`, such as TensorBoard's projector shows.

    Args:
        vectors: A tensor or array of shape (N, D). It is stored as float32.
        labels: One label for each vector, stored as text.

    Example:
        ```python
        run.log(features=vitals.Embedding(encoder(x), labels=y))
        ```
    """

    kind = "embedding"

    def __init__(self, vectors: Any, labels: Any = None) -> None:
        self._vectors = vectors
        self._labels = labels

    @ignore_float_errors
    def to_data(self) -> Data:
        """Check and copy the vectors. `run.log` calls this.

        Returns:
            `vectors`, a float32 array of shape (N, D), and `labels`, a list of strings or None.

        Raises:
            ValueError: The vectors are not a matrix, or the number of labels differs.
        """
        vectors = as_array(self._vectors, "the vectors").astype(np.float32, copy=False)
        if vectors.ndim != 2 or not vectors.size:
            raise ValueError(f"the vectors have shape {vectors.shape}. Pass one row for each thing")
        if (labels := self._labels) is not None:
            items = labels.tolist() if hasattr(labels, "tolist") else labels
            labels = [str(item.item() if hasattr(item, "item") else item) for item in items]
            if len(labels) != len(vectors):
                raise ValueError(f"there are {len(vectors)} vectors and {len(labels)} labels")
        return {"vectors": vectors, "labels": labels}


class Text(Loggable):
    """A logged string."""

    kind = "text"

    def __init__(self, text: str) -> None:
        self._text = text

    def to_data(self) -> Data:
        return {"text": str(self._text)}


class Array(Loggable):
    """A logged tensor, array or list of more than one value."""

    kind = "tensor"

    def __init__(self, values: Any) -> None:
        self._values = values

    def to_data(self) -> Data:
        values = as_array(self._values, "its values")
        dtype = str(getattr(self._values, "dtype", values.dtype)).removeprefix("torch.")
        return {"values": values, "dtype": dtype}
