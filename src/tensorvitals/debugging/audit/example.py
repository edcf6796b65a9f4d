"""Records how the loss treats each token of one example, for the dashboard."""

import itertools
import time
from collections.abc import Callable

from tensorvitals.capture.listener import StepListener
from tensorvitals.capture.recorder import Recorder
from tensorvitals.capture.step import Step
from tensorvitals.capture.supervision.example import ExampleToken, example_of
from tensorvitals.capture.supervision.targets import Supervision
from tensorvitals.core.checks import EXAMPLE, EXAMPLE_TEXT
from tensorvitals.core.records import Fact, Media
from tensorvitals.core.secrets.redact import redact_text
from tensorvitals.core.secrets.shapes import MASK
from tensorvitals.pipeline.dispatcher import RecordDispatcher

Decode = Callable[[list[int]], list[str] | None]

_MAX_TOKENS = 512
_MASKED_BEFORE = 64  # tokens that are kept before the first label of a longer example
_SECOND_EXAMPLE = 4  # steps after the first


class ExampleRecorder(StepListener):
    """Records an example in the first step, and in an inspected step each time the run has doubled.

    Tokens are training data, so the fact has only their masks and losses. With `decode`, which the
    user must ask for, their text is stored beside it in a private file, and goes to no writer.
    """

    only_inspects = True

    def __init__(
        self, dispatcher: RecordDispatcher, recorder: Recorder, decode: Decode | None
    ) -> None:
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._decode = decode
        self._first_step = dispatcher.step
        self._due_at = dispatcher.step

    def on_step_end(self, step: Step) -> None:
        if step.inspects_loss and step.number >= self._due_at:
            self._recorder.after_sync(self._record, step.number, step.supervision)

    def _record(self, step: int, seen: list[Supervision]) -> None:
        sequences = (one for one in seen if one.tokens is not None)
        supervision = min(sequences, key=lambda one: one.offset != 1, default=None)
        if supervision is None or step < self._due_at:
            return
        self._due_at = step + max(_SECOND_EXAMPLE, step - self._first_step)
        whole = example_of(supervision) or []
        label = next((i for i, token in enumerate(whole) if token["state"] == "supervised"), 0)
        first = max(0, min(label - _MASKED_BEFORE, len(whole) - _MAX_TOKENS))
        tokens = whole[first : first + _MAX_TOKENS]
        data = {
            "first": first,
            "length": len(whole),
            "offset": supervision.offset,
            "states": "".join(map(_letter, tokens)),
            "labelled": "".join("01"[token["target"] is not None] for token in tokens),
            "losses": [None if t["loss"] is None else float(f"{t['loss']:.4g}") for t in tokens],
        }
        self._dispatcher.add_fact(Fact(EXAMPLE, step, data))
        if self._decode is not None:
            pieces, labels = _texts(whole, supervision.offset, self._decode)
            pieces, labels = (texts[first : first + _MAX_TOKENS] for texts in (pieces, labels))
            text = {"text": "".join(pieces), "pieces": pieces, "labels": labels}
            self._dispatcher.writer.add_media(Media(step, time.time(), EXAMPLE_TEXT, "text", text))


def _letter(token: ExampleToken) -> str:
    return "b" if token["is_padding"] and token["state"] == "supervised" else token["state"][0]


def _texts(
    tokens: list[ExampleToken], offset: int | None, decode: Decode
) -> tuple[list[str], list[str]]:
    """Return the text of each token and of its label. With no `offset`, labels are classes."""
    targets = [token["target"] for token in tokens]
    ids = sorted({token["id"] for token in tokens})
    if offset is not None:
        ids = sorted({*ids, *(target for target in targets if target is not None)})
    text_of = dict(zip(ids, decode(ids) or [f"{one} " for one in ids], strict=True))
    pieces = _masked([text_of[token["id"]] for token in tokens])
    labels = [
        "" if target is None else str(target) if offset is None else text_of[target]
        for target in targets
    ]
    labels = _masked(labels)
    if offset is not None:
        # What marks a token as a secret may be no label itself, as a name in a masked prompt.
        secret = {at - offset for at, piece in enumerate(pieces) if piece == MASK}
        labels = [MASK if label and at in secret else label for at, label in enumerate(labels)]
    return pieces, labels


def _masked(pieces: list[str]) -> list[str]:
    """Mask the pieces from the first secret to the last, since a secret spans several tokens."""
    text = "".join(pieces)
    if (masked := redact_text(text)) == text:
        return pieces
    start = _common_length(text, masked)
    end = len(text) - _common_length(text[::-1], masked[::-1])
    ends = itertools.accumulate(map(len, pieces))
    return [
        MASK if piece and start < stop and stop - len(piece) < end else piece
        for piece, stop in zip(pieces, ends, strict=True)
    ]


def _common_length(one: str, other: str) -> int:
    differing = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
