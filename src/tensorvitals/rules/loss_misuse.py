"""Reports a loss function that is given the wrong kind of input, which capture records as facts."""

from collections.abc import Iterator

from tensorvitals.core.findings import Finding
from tensorvitals.rules.engine.block import Block
from tensorvitals.rules.engine.rule import Rule

# What is wrong, why it matters, and what to try.
_MISUSES = {
    "softmax_twice": (
        "softmax is applied before a loss that applies its own",
        "cross_entropy and log_softmax take logits. Given probabilities, the loss cannot come "
        "near 0, and confident mistakes get almost no gradient.",
        "remove the softmax from the model, and apply it only to predictions.",
    ),
    "sigmoid_then_softmax": (
        "a sigmoid is applied before cross-entropy",
        "Logits squeezed into 0 to 1 cannot make one class more than 2.7 times as likely as "
        "another.",
        "remove the sigmoid; or, for labels that can occur together, use "
        "binary_cross_entropy_with_logits.",
    ),
    "sigmoid_twice": (
        "probabilities go into binary_cross_entropy_with_logits",
        "It applies a sigmoid of its own, so every prediction lies between 0.5 and 0.73.",
        "remove the last sigmoid or softmax from the model.",
    ),
    "nll_without_log": (
        "nll_loss is not given log-probabilities",
        "Its input comes straight from {source}, with no log_softmax between.",
        "give the logits to cross_entropy, or end the model with log_softmax.",
    ),
    "nll_of_probabilities": (
        "nll_loss is given probabilities, and not their logarithms",
        "That maximises the expected accuracy, as a mean absolute error does. It is not "
        "cross-entropy, and confident mistakes get almost no gradient.",
        "unless that is intended, give the logits to cross_entropy, or end the model with "
        "log_softmax.",
    ),
    "ctc_without_log": (
        "ctc_loss is not given log-probabilities",
        "Its input comes straight from {source}, with no log_softmax between.",
        "apply log_softmax over the classes, which are the last dimension.",
    ),
    "kl_without_log": (
        "kl_div is not given log-probabilities",
        "Its input comes straight from {source}, so the loss is linear in it, and is not lowest "
        "where the two distributions match.",
        "pass log_softmax of the logits as the input, and probabilities as the target.",
    ),
    "kl_log_target": (
        "kl_div is given probabilities with log_target=True",
        "It applies exp to them, so the target is nearly uniform.",
        "pass log_softmax of the target's logits, or leave log_target out.",
    ),
    "kl_targets_sum": (
        "the targets of kl_div do not sum to 1",
        "Those of one sample sum to {value:.3g}, so the loss is not a divergence, and weighs that "
        "sample by as much.",
        "unless that is meant as a weight, apply softmax to a teacher's scores, or divide counts "
        "by their sum.",
    ),
    "kl_dim": (
        "the input and the target of kl_div are normalised along different dimensions",
        "The input's log_softmax is over dimension {dim}, and the target sums to 1 along {other}.",
        "pass dim={other} to log_softmax.",
    ),
    "bce_without_sigmoid": (
        "binary_cross_entropy is given values that no sigmoid made",
        "They come from {source}. One outside 0 to 1 raises an error or, if it is clamped, gets no "
        "gradient.",
        "give the layer's output to binary_cross_entropy_with_logits.",
    ),
    "never_negative": (
        "the logits of a binary loss cannot be negative",
        "They come from {source}, so no predicted probability can be below 0.5.",
        "remove that activation from the last layer.",
    ),
    "poisson_rate": (
        "poisson_nll_loss is given a rate in place of its logarithm",
        "The input comes from {source}, and the loss applies exp to it, so no predicted rate can "
        "be below 1.",
        "pass log_input=False, or remove that activation.",
    ),
    "one_class": (
        "the loss applies a softmax to a single class",
        "The logits have shape {shape}, so every probability is 1 and every gradient is 0.",
        "use binary_cross_entropy_with_logits for one logit, or give each class its own.",
    ),
    "softmax_dim": (
        "the softmax is not over the classes",
        "It normalises dimension {dim} of shape {shape}, but the loss takes dimension {other} for "
        "the classes.",
        "pass dim={other} to the softmax.",
    ),
    "scrambled": (
        "a reshape mixes the classes with other dimensions",
        "Scores of shape {before} are viewed as {after}, so what the loss takes for one "
        "position's classes comes from several positions.",
        "move the class dimension with permute() or transpose() before any view() or reshape().",
    ),
    "soft_targets_dim": (
        "cross-entropy takes the wrong dimension for the classes",
        "It normalises dimension {dim}, along which the targets sum to {value:.3g}. They sum to 1 "
        "along dimension {other}.",
        "cross_entropy takes the classes in dimension 1: transpose the logits and the targets.",
    ),
    "soft_targets_negative": (
        "the targets of cross-entropy are not probabilities",
        "They are as low as {value:.3g}, so the loss has no minimum.",
        "if they are a teacher's logits or log-probabilities, apply softmax to them.",
    ),
    "soft_targets_sum": (
        "the targets of cross-entropy do not sum to 1",
        "Those of one sample sum to {value:.3g}, which multiplies its loss by that much.",
        "unless that is meant as a weight, normalise them. Class indices need an integer dtype, "
        "and labels that occur together need binary_cross_entropy_with_logits.",
    ),
    "binary_targets": (
        "the targets of binary_cross_entropy_with_logits are outside 0 to 1",
        "One is {value:.3g}, so the loss has no minimum.",
        "map labels of -1 and 1, or masks of 0 and 255, to 0 and 1, and mask out ignored labels.",
    ),
    "zero_for_minus_one": (
        "a loss that takes targets of -1 and 1 is given 0 and 1",
        "{value:.0%} of the targets of {loss} are 0, which it does not treat as negatives, and "
        "none is -1.",
        "pass 2 * target - 1.",
    ),
    "broadcast": (
        "the loss compares every sample with every other",
        "An operand of shape {operand} is broadcast to {result}, so the best that the model can "
        "do is to predict the batch's mean.",
        "give predictions and targets the same shape, with squeeze(1) or unsqueeze(1).",
    ),
}
_MAY_BE_INTENDED = {"kl_targets_sum", "nll_of_probabilities", "soft_targets_sum"}


class LossMisuse(Rule):
    """Reports a loss that is given the wrong kind of input, targets, dimension or shape.

    Examples are probabilities for logits, a softmax that is not over the classes, and (N, 1)
    broadcast against (N,). The autograd graph behind the loss is inspected in the steps that take
    histograms.
    """

    kind = "loss_misuse"

    def check(self, block: Block) -> Iterator[Finding]:
        facts = [fact for fact in block.facts if fact.kind == "loss_graph"]
        # Of two findings in one step, the later replaces the earlier.
        for fact in sorted(facts, key=lambda fact: fact.data["problem"] not in _MAY_BE_INTENDED):
            problem = fact.data["problem"]
            what, why, advice = _MISUSES[problem]
            seen = {k: tuple(v) if isinstance(v, list) else v for k, v in fact.data.items()}
            yield self.finding(
                severity="note" if problem in _MAY_BE_INTENDED else "warning",
                step=fact.step,
                where="",
                cause=problem,
                message=f"At step {fact.step}, {what}\n{why.format(**seen)}",
                advice=advice.format(**seen),
            )
