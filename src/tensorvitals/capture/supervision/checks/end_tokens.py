"""Counts the tokens that follow a span of labels, and are never a label themselves."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.capture.supervision.token_grids import SpecialIds, labelled_tokens, trailing_run


class EndTokenCounts:
    """Looks for an end token that is masked. A prompt's tokens follow no label, so do not count."""

    def __init__(self) -> None:
        self.rows = 0  # that have a label
        self.span_ends = 0
        self._labels: set[int] = set()
        self._pads: set[int] = set()
        self._first_tokens: set[int] = set()
        self._places: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._predecessors: defaultdict[int, Counter[int]] = defaultdict(Counter)

    def add(self, supervision: Supervision) -> None:
        assert supervision.tokens is not None
        ids = supervision.tokens.numpy()
        targets = supervision.targets.numpy()
        is_label = labelled_tokens(supervision)
        if supervision.real is not None:
            real = supervision.real.numpy()
        else:
            run = trailing_run(ids)
            real = np.ones(ids.shape, bool) if run is None else ~run[1]
        self.rows += int(is_label.any(1).sum())
        self._labels.update(np.unique(targets[targets != IGNORED]).tolist())
        if supervision.real is not None:
            self._pads.update(np.unique(ids[~real]).tolist())
        self._first_tokens.update(ids[np.arange(len(ids)), real.argmax(1)].tolist())
        last = ids.shape[1] - 1 - real[:, ::-1].argmax(1)
        for row, before in np.argwhere(is_label[:, :-1] & ~is_label[:, 1:]).tolist():
            self.span_ends += 1
            at = before + 1
            if (token := int(ids[row, at])) in self._labels:
                continue
            if not real[row, at]:
                place = "padding"
            elif at == last[row]:
                place = "last"
            else:
                place = "between_labels" if is_label[row, at + 1] else "before_prompt"
            self._places[token][place] += 1
            self._predecessors[token][int(ids[row, before])] += 1

    def evidence(self, special: SpecialIds) -> dict[str, Any] | None:
        """Describe the commonest such token, unless the spans end with a declared end token."""
        totals = {t: places.total() for t, places in self._places.items() if t not in self._labels}
        if not totals:
            return None
        token = max(totals, key=totals.__getitem__)
        place, count = self._places[token].most_common(1)[0]
        predecessors = self._predecessors[token]
        is_end = token in special.ends
        if sum(predecessors[end] for end in special.ends) >= 0.9 * totals[token]:
            return None
        if not is_end and (place == "padding" or token in self._first_tokens):
            return None
        return {
            "token": token,
            "count": count,
            "place": place,
            "rows": self.rows,
            "span_ends": self.span_ends,
            "is_declared_end": is_end,
            "is_padding_id": token in self._pads,
            "same_predecessor": max(predecessors.values()) / totals[token],
        }
