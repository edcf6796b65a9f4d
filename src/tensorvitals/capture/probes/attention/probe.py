"""Records the statistics of each attention head."""

from collections.abc import Callable

from torch import Tensor

from tensorvitals.capture.probes.attention import logits
from tensorvitals.capture.probes.base import BuiltInProbe, ProbeStep
from tensorvitals.core.records import ATTENTION_ENTROPY, ATTENTION_MAX_LOGIT

_OPS_PER_CALL = 20
_PASSES = 8  # over the sampled logits


class AttentionProbe(BuiltInProbe):
    """Records each head's largest logit and mean entropy, from a sample of the queries.

    A logit is what the softmax is given: scaled, capped, and with any bias and mask. The values are
    stored under the innermost module that runs the attention, with a slot for each head.
    """

    signal = (ATTENTION_MAX_LOGIT, ATTENTION_ENTROPY)

    def measure(self, step: ProbeStep, name: str, sample_logits: Callable[[], Tensor]) -> None:
        """Record the statistics of logits of shape (batch, heads, queries, keys)."""
        sampled = sample_logits()
        largest, entropy = logits.head_statistics(sampled)
        step.add_cost(_OPS_PER_CALL, _PASSES * sampled.numel())
        step.record(name, largest, signal=ATTENTION_MAX_LOGIT)
        step.record(name, entropy, signal=ATTENTION_ENTROPY)
