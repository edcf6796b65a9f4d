"""The targets that a classification loss paired with one forward's logits."""

from dataclasses import dataclass

from torch import Tensor

IGNORED = -100


@dataclass(frozen=True)
class Supervision:
    """What a cross-entropy loss taught one head in one training forward. Tensors are on the CPU.

    Attributes:
        call: The forward's index among the training forwards of its step.
        head: The module whose output holds the logits, or None if it is not known.
        targets: The target at each position of the logits, or `IGNORED`. Its shape is (rows,) or
            (rows, positions), before any slicing or shifting by the loss.
        weights: The weight of each position's loss in the objective, if known. It leaves out a
            GradScaler's scale, and may be negative in a policy gradient.
        tokens: The input ids, as (rows, length), if the logits follow them. The model may have made
            them itself, as a decoder's inputs from the labels.
        real: Which of `tokens` are not padding, if the call had a padding mask.
        start: The position of the logits that belongs to the first token. It is positive when the
            model puts something, such as image patches, before the tokens, and negative when the
            head is applied only to the last positions.
        offset: The k for which the target at a token's position is the token k places later, or
            None if there is none. It is 1 in a causal language model.
        losses: The negative log-probability of each target, if known.
        classes: The number of classes, if known.
        is_sequence_first: Whether the model's own tensors are (positions, rows).
        is_head_frozen: Whether the head has no trained parameter.
        is_head_summed: Whether a trained term is added to the head's product, as a pointer's is.
        is_paired: False if `targets` are the call's labels, which the loss may have shifted again.
    """

    call: int
    head: str | None
    targets: Tensor
    weights: Tensor | None = None
    tokens: Tensor | None = None
    real: Tensor | None = None
    start: int = 0
    offset: int | None = None
    losses: Tensor | None = None
    classes: int | None = None
    is_sequence_first: bool = False
    is_head_frozen: bool = False
    is_head_summed: bool = False
    is_paired: bool = True
