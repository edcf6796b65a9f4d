"""Reports outputs that depend on what they must not: later tokens, other samples or padding."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from tensorvitals.core.checks import Deviation
from tensorvitals.core.findings import Finding
from tensorvitals.core.label_facts import PADDING_TARGETS
from tensorvitals.core.records import Fact
from tensorvitals.rules.engine.deviation_rule import DeviationRule, Problem
from tensorvitals.rules.engine.rule import ignores_losses

_SEES_FUTURE = "The model can see the future"
_NEXT_TOKENS = "The targets are later positions of the input, so there it should not move at all."
_ROUTING = "A router's capacity limit does this, and so does routing in which experts choose."
_CAPACITY = "if this is not intended, raise the capacity or route each token on its own."
_SEES_PADDING = "Padding changes the model's output"
_MIN_PADDING_TARGETS = 16
# For each way in which padding is known: the fraction of the labels from which it is reported.
_PADDING_KNOWN_BY = {
    "mask": (0.02, "at positions that the mask marks as padding"),
    "config": (0.05, "the config's pad_token_id, repeated at the ends of rows"),
    "padding_id": (0.05, "the model's padding id, repeated at the ends of rows"),
    "repetition": (0.2, "which occurs only as a run at the end of a row"),
}


class FutureLeak(DeviationRule):
    """Reports a model that is trained to predict later positions of its input, and can see them.

    An experiment changes later tokens, and compares the outputs at earlier supervised positions. A
    dependence through batch norm, a router's capacity limit or an autoencoder's code is a note.
    """

    kind = "future_leak"
    _problems: ClassVar = {
        "attention": Problem(
            _SEES_FUTURE,
            _NEXT_TOKENS,
            "pass is_causal=True, or combine the attention's mask or bias with a causal mask.",
        ),
        "other": Problem(
            _SEES_FUTURE,
            _NEXT_TOKENS,
            "make this op causal: pad a convolution on the left only, normalise each position on "
            "its own, run an RNN in one direction, and transpose where you reshape.",
        ),
        "encoder": Problem(
            "The decoder's targets reach it through an encoder",
            "An autoencoder does this on purpose, and a language model must not.",
            "if this is no autoencoder, keep the targets out of the encoder's input.",
        ),
        "batch_norm": Problem(
            "Batch norm shows the model later positions",
            "Its statistics cover the whole sequence in training, and cannot when it generates.",
            "use LayerNorm or RMSNorm over the features.",
        ),
        "scale": Problem(
            "A scale depends on later positions",
            "It is the largest value of a whole tensor, which generation cannot know.",
            "if this is not intended, compute it for each position.",
        ),
        "routing": Problem("Routing depends on later tokens", _ROUTING, _CAPACITY),
    }


class SampleLeak(DeviationRule):
    """Reports samples that affect each other, across a batch's rows or packed documents.

    Rows are compared in eval mode, where batch norm and mixup mix nothing. Documents are found
    from position ids that restart, given or computed by the model, document ids or
    `cu_seqlens`.
    """

    kind = "sample_leak"
    _problems: ClassVar = {
        "rows": Problem(
            "The samples of a batch affect each other",
            "A prediction should not depend on which other samples are in its batch.",
            "check batch_first, the dim of each softmax and reduction, and any view or reshape "
            "that should be a transpose.",
        ),
        "documents": Problem(
            "Packed documents affect each other",
            "The batch marks them as separate, so it should not move at all.",
            "build a block-diagonal mask from the documents' borders, or pass the borders to an "
            "attention kernel that takes them. With transformers, pass position_ids with no "
            "attention_mask and with use_cache=False.",
        ),
        "statistic": Problem(
            "A statistic of the batch affects each sample",
            "Predictions will depend on the batch that a sample is evaluated in.",
            "if this is not intended, compute it for each sample, or keep running statistics.",
        ),
        "routing": Problem("Routing depends on other samples", _ROUTING, _CAPACITY),
    }


class PaddingLeak(DeviationRule):
    """Reports padding that reaches the loss: through attention or pooling, or as a target.

    An experiment changes the padded positions, and then runs the sample without them. Padding that
    a convolution or batch norm reads is not reported.
    """

    kind = "padding_leak"
    _problems: ClassVar = {
        "attention": Problem(
            _SEES_PADDING,
            "The mask says that they are not part of the sample.",
            "pass the padding mask to this attention, and check whether it takes true for the "
            "positions to keep or for those to ignore.",
        ),
        "pooling": Problem(
            _SEES_PADDING,
            "The result depends on how much a sample is padded.",
            "pool only over real positions, and find the last one from the mask in a way that "
            "holds for the side that is padded. Pack the input of an RNN.",
        ),
        "no_mask": Problem(
            _SEES_PADDING,
            "They hold the model's padding id, and the call has no mask.",
            "pass a padding mask to the model.",
        ),
        "targets": Problem(
            "Padding is trained on",
            "They are easy to predict, so the loss looks better than it is.",
            "set the labels of padding to -100, or pass its id as ignore_index.",
        ),
    }

    @ignores_losses
    def notice(self, fact: Fact) -> Iterable[Finding]:
        if fact.kind != PADDING_TARGETS:
            return super().notice(fact)
        deviation = self._padding_targets(fact.data)
        return self._report(deviation, fact.step) if deviation else ()

    def _padding_targets(self, seen: Mapping[str, Any]) -> Deviation | None:
        fraction, reason = _PADDING_KNOWN_BY[seen["known_by"]]
        if seen["count"] < max(_MIN_PADDING_TARGETS, fraction * seen["labels"]):
            return None
        evidence = f"{seen['count']:,} of {seen['labels']:,} labels are {seen['target']}, {reason}."
        is_certain = seen["known_by"] in ("mask", "config")
        return Deviation(
            kind=self.kind, problem="targets", evidence=evidence, is_certain=is_certain
        )
