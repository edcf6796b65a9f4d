"""Gives one example as the loss sees it. Its ids are training data, stored only on request."""

from typing import Literal, TypedDict

import numpy as np

from tensorvitals.capture.supervision.offsets import shifted
from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.capture.supervision.token_grids import labelled_tokens


class ExampleToken(TypedDict):
    """One input token.

    Attributes:
        id: Its id.
        state: "supervised" if the loss asks the model for it, and else "masked" or "padded". If the
            targets are not the tokens, as in tagging, it is "supervised" where there is a target.
        is_padding: Whether the mask marks it as padding, even if it is supervised.
        target: The class that the logits at its position are trained on, if there is one and the
            pairing is known.
        loss: The negative log-probability of `target`, if known, without weights or smoothing.
    """

    id: int
    state: Literal["supervised", "masked", "padded"]
    is_padding: bool
    target: int | None
    loss: float | None


def example_of(supervision: Supervision) -> list[ExampleToken] | None:
    """Return the row that shows the most states, or None if the logits follow no tokens."""
    if supervision.tokens is None:
        return None
    ids = supervision.tokens.numpy()
    targets = shifted(supervision.targets.numpy(), supervision.start, ids.shape[1], IGNORED)
    is_label = labelled_tokens(supervision)
    padded = np.zeros(ids.shape, bool) if supervision.real is None else ~supervision.real.numpy()
    row = int((4 * is_label.any(1) + 2 * padded.any(1) + (~is_label & ~padded).any(1)).argmax())
    losses = np.zeros(ids.shape)
    has_losses = supervision.is_paired and supervision.losses is not None
    if supervision.losses is not None:
        losses = shifted(supervision.losses.numpy(), supervision.start, ids.shape[1], 0)
    columns = (grid[row].tolist() for grid in (ids, is_label, padded, targets, losses))
    return [
        ExampleToken(
            id=token,
            state="supervised" if is_supervised else "padded" if is_padding else "masked",
            is_padding=is_padding,
            target=target if supervision.is_paired and target != IGNORED else None,
            loss=loss if has_losses and target != IGNORED else None,
        )
        for token, is_supervised, is_padding, target, loss in zip(*columns, strict=True)
    ]
