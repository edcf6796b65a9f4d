"""Counts the steps in which the targets are the input tokens at each offset."""

from collections import Counter
from typing import Any

from tensorvitals.capture.supervision.checks.copy_path import CopyPath
from tensorvitals.capture.supervision.offsets import shifted
from tensorvitals.capture.supervision.targets import IGNORED, Supervision

NOT_A_LANGUAGE_MODEL = "the loss does not predict the tokens of the input"
_MIN_LABELS = 32  # at an offset, which do not all fit it by chance


class ShiftCounts:
    """Looks for a model that is trained only on tokens other than the next ones."""

    def __init__(self) -> None:
        self.next_tokens = 0  # targets that were the next token
        self.latest: Supervision | None = None  # at another offset
        self.trained: set[int] = set()  # the ids of the weights that such a loss reaches
        self._unpaired: Counter[int] = Counter()  # labels that a hidden loss may shift, by offset
        self._offsets: Counter[int] = Counter()  # targets, by offset
        self._next_by_chance = 0
        self._unrelated = 0  # targets that fit no offset, as in a masked language model
        self._path: dict[str, bool] = {}
        # Next tokens along the first axis may be those of the next sample.
        self._is_sequence_first = False
        self._axes: dict[str, Any] = {}  # their sizes, and which of them the model mixes

    @property
    def needs_path(self) -> bool:
        """Whether the targets may be wrong, and the graph has not yet been read."""
        if self._is_sequence_first:
            return not self._axes
        return not (self.next_tokens or self._path) and set(self._offsets) in ({-1}, {0}, {2})

    @property
    def has_passed(self) -> bool:
        """Whether some targets are the next tokens of their own sequence."""
        if self._is_sequence_first:
            return bool(self._axes.get("mixes_first") and not self._axes["mixes_second"])
        return self.next_tokens > 0

    @property
    def has_several_offsets(self) -> bool:
        """Whether the offset varies by design, as among heads or in a curriculum."""
        if self._offsets and self.next_tokens >= _MIN_LABELS:
            return True
        return any(
            sum(count >= _MIN_LABELS for offset, count in counts.items() if offset >= least) > 1
            for counts, least in ((self._offsets, 2), (self._unpaired, 0))
        )

    def why_undecided(self) -> str:
        """Return why there is no verdict, if no target was the next token."""
        if self._is_sequence_first:
            return "the labels are shifted along the first axis, which may be the batch's"
        if self._offsets.total() <= self._unrelated:
            return NOT_A_LANGUAGE_MODEL
        if len(self._offsets) > 1:
            return "the heads predict later tokens, and none the next"
        if (
            0 in self._offsets
            and self._path
            and not (self._path["is_causal"] and self._path["can_copy"])
        ):
            return "the labels are the input itself, which is right for an autoencoder"
        if self._offsets.total() >= _MIN_LABELS:
            return "the labels are not the next tokens so far, but a verdict needs more steps"
        return "too few labels were seen"

    def add(self, supervision: Supervision, path: CopyPath | None) -> None:
        assert supervision.tokens is not None
        targets = supervision.targets.numpy()
        is_given = targets != IGNORED
        if not supervision.is_paired:
            if supervision.offset is not None:
                self._unpaired[supervision.offset] += int(is_given.sum())
            return
        if supervision.offset is None:
            self._unrelated += int(is_given.sum())
            return
        if supervision.offset == 1:
            self._is_sequence_first |= supervision.is_sequence_first and not self.next_tokens
            self.next_tokens += int(is_given.sum())
            if path is not None and supervision.is_sequence_first and self.needs_path:
                second, first = supervision.tokens.shape
                self._axes = {
                    "shape": [first, second],
                    "mixes_first": any(length in (first, first - 1) for _, length in path.mixed),
                    "mixes_second": any(
                        length == second and rows % first == 0 for rows, length in path.mixed
                    ),
                }
            return
        self.latest = supervision
        self._offsets[supervision.offset] += int(is_given.sum())
        ids = supervision.tokens.numpy()
        following = shifted(ids, 1 - supervision.start, targets.shape[1], IGNORED)
        self._next_by_chance += int((is_given & (targets == following)).sum())
        if path is not None and self.needs_path:
            self.trained = path.trained
            self._path = {
                "is_causal": path.is_causal(),
                "can_copy": path.reaches(ids),
                "is_hidden": path.is_hidden,
                "has_trained_embedding": path.has_embeddings,
                "trains_only_heads": path.trains_only_heads,
                "has_other_loss": path.has_other_loss,
            }

    def across_rows(self) -> dict[str, Any] | None:
        """Return the evidence that the labels are shifted along an axis that is not the time."""
        if self._axes.get("mixes_second") and not self._axes["mixes_first"]:
            counts = {"count": self.next_tokens, "next_by_chance": 0}
            return {"offset": 1, **counts, "shape": self._axes["shape"]}
        return None

    def evidence(self, is_extra_head: bool) -> dict[str, Any] | None:
        """`is_extra_head` says that the model has another head, which this loss does not train."""
        if self.next_tokens or len(self._offsets) != 1 or self.needs_path:
            return None
        ((offset, count),) = self._offsets.items()
        if count <= self._unrelated:
            return None
        counts = {"count": count, "next_by_chance": self._next_by_chance}
        return {"offset": offset, **counts, "is_extra_head": is_extra_head, **self._path}
