"""Counts the tokens that follow a span of labels, and are never a label themselves."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from tensorvitals.capture.supervision.offsets import shifted
from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.capture.supervision.token_grids import (
    SpecialIds,
    labelled_tokens,
    padding_id,
    trailing_run,
)

_MIN_ENDINGS = 4


class EndTokenCounts:
    """Looks for an end token that is masked. A prompt's tokens follow no label, so do not count."""

    def __init__(self) -> None:
        self.rows = 0  # that have a label
        self.span_ends = 0
        self._has_long_span = False
        self._labels: Counter[int] = Counter()
        self._last_labels: Counter[int] = Counter()  # of each span
        self._pads: set[int] = set()
        self._first_tokens: Counter[int] = Counter()
        self._in_padded_rows: set[int] = set()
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
        self._has_long_span |= bool((is_label[:, :-1] & is_label[:, 1:]).any())
        self._labels.update(targets[targets != IGNORED].tolist())
        if (pad := padding_id(supervision)) is not None:
            self._pads.add(pad)
        self._first_tokens.update(ids[np.arange(len(ids)), real.argmax(1)].tolist())
        self._last_labels.update(
            ids[is_label & ~shifted(is_label, 1, ids.shape[1], False)].tolist()
        )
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
            if not real[row].all():
                self._in_padded_rows.add(token)
            self._predecessors[token][int(ids[row, before])] += 1

    def trained_end(self, special: SpecialIds) -> int | None:
        """Return an end token that is a label.

        If none is declared, that is the token with which at least half of the spans end.
        """
        if ends := [end for end in special.ends if end in self._labels]:
            return min(ends)
        for token, count in self._last_labels.most_common(1):
            if 2 * count >= max(2 * _MIN_ENDINGS, self._last_labels.total(), self._labels[token]):
                return token
        return None

    def evidence(self, special: SpecialIds) -> dict[str, Any] | None:
        """Describe the commonest such token, unless the spans end with a declared end token."""
        totals = {t: places.total() for t, places in self._places.items() if t not in self._labels}
        if not totals:
            return None
        token = max(totals, key=totals.__getitem__)
        place, count = self._places[token].most_common(1)[0]
        previous, after_previous = self._predecessors[token].most_common(1)[0]
        is_end = token in special.ends
        is_pad = token in special.pads | special.padding_indices and token not in self._pads
        if sum(self._labels[end] for end in special.ends) >= 0.9 * totals[token]:
            return None
        if not is_end and (place == "padding" or is_pad or token in self._first_tokens):
            return None
        has_same_previous = after_previous >= 0.9 * totals[token]
        return {
            "token": token,
            "count": count,
            "place": place,
            "rows": self.rows,
            "span_ends": self.span_ends,
            "has_single_labels": not self._has_long_span,
            "is_declared_end": is_end,
            "is_padding_id": token in self._pads,
            "is_in_full_rows": token not in self._in_padded_rows,
            "starts_rows": self._first_tokens[token] >= 0.9 * self._first_tokens.total(),
            "follows_one_token": has_same_previous,
            # As a chat template's end of turn, which is a label nowhere else.
            "follows_an_end": has_same_previous
            and self._last_labels[previous] >= 0.9 * self._labels[previous],
        }
