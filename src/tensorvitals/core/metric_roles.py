"""Says what a logged metric means, from its name. Rules, importers and the report all ask here.

The functions that take `names` return the best match among them, or None. They are cached, so they
can be called for every block.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from tensorvitals.core.records import GRAD_NORM, LEARNING_RATE, OBJECTIVE

_T = TypeVar("_T")
_MAX_VALIDATION_SETS = 16


def _sets(text: str) -> list[frozenset[str]]:
    """Parse "a b, c" into the sets {a, b} and {c}."""
    return [frozenset(part.split()) for part in text.split(",")]


_VALIDATION_WORDS = frozenset({"val", "valid", "validation", "eval", "evaluation", "test"})
_TRAINING_WORDS = frozenset({"train", "training", "step", "epoch", "losses"})
# These only group a metric, or say that it is a mean.
(_FILLER_WORDS,) = _sets(
    "mean avg average running inner charts rollout actor policy objective optimizer optim metrics"
)
# CleanRL logs these under "losses/".
_NOT_LOSSES = _sets(
    "entropy, approx kl, old approx kl, clipfrac, explained variance, q values, qf values, alpha"
)
_TOTAL_LOSSES = _sets("loss, total loss, total, overall loss, sum loss, all loss, lm loss")
_LOSS_SETTINGS = _sets(
    "weight, coef, coeff, coefficient, lambda, beta, alpha, anneal, temperature, temp, margin, "
    "difficulty, curriculum, seq len, seq length, sequence length, mask ratio, noise level"
)
(_NOT_SETTINGS,) = _sets("norm decay grad rms std max mean gpu cpu adam rewards")
_GAN_SIDES = _sets("g gen generator, d dis disc discriminator critic")

# A task's metrics, the likeliest headline first, each with the direction in which it improves.
_TASK_METRICS = {
    **dict.fromkeys(("map", "ap", "miou", "bleu", "sacrebleu", "ndcg", "mrr"), 1),
    **dict.fromkeys(("wer", "cer", "fid"), -1),
    **dict.fromkeys(("accuracy", "acc", "top1", "f1", "auc", "auroc", "dice", "iou"), 1),
    **dict.fromkeys(("rouge", "rougel", "chrf", "meteor", "cider", "psnr", "ssim", "r2"), 1),
    **dict.fromkeys(("spearman", "spearmanr", "pearson", "matthews", "mcc", "em", "exact"), 1),
    **dict.fromkeys(("perplexity", "ppl", "bpb", "bpc", "error", "err"), -1),
    **dict.fromkeys(("rmse", "mae", "mse", "mape", "lpips"), -1),
    **dict.fromkeys(("recall", "precision", "success", "accuracies"), 1),
}
# Computed on held-out data even where the name does not say so, unlike a plain "accuracy".
_ALWAYS_VALIDATION = re.compile(
    r"(?<![a-z])(m?ap|miou|bleu|fid)(?![a-z])|^metrics/|^accuracy/top", re.IGNORECASE
)
(_OVERALL,) = _sets("overall macro micro")  # beside a score for each class
(_NOT_HEADLINES,) = _sets("best std stderr time runtime count num threshold")

# Each role's spellings, best first, without the filler words.
_REWARDS = _sets(
    "reward, ep rew, episodic return, critic rewards, critic score, rlhf reward, "
    "episode reward, episode return, episodic reward, ep reward, ep return, ep ret, "
    "episode rewards, episode returns, env runners episode return, total reward, reward total, "
    "rewards, return, eprewmean, episode reward 1 0"  # the last is "mean 100 episode reward"
)
(_EPISODE_WORDS,) = _sets("ep episode episodic eprewmean")
_OF_PAIRS = _sets(
    "chosen reward, chosen rewards, chosen logps, chosen score, rejected reward, rejected rewards, "
    "reward margin, rewards margins, reward diff, reward gap"
)
_ENTROPIES = _sets("entropy, dist entropy, entropy loss")
_UPDATE_KLS = _sets("approx kl, approxkl, ppo kl, old approx kl")
_REFERENCE_KLS = _sets("kl, kl loss, reward kl penalty, kl div, kl divergence, ref kl")
_CLIP_FRACTIONS = _sets("clip fraction, clipfrac, pg clipfrac, clip frac, clip ratio region")
_ZERO_ADVANTAGES = _sets(
    "frac reward zero std, zero advantage fraction, frac zero advantage, zero advantage frac"
)
_OFF_POLICY = _sets("td loss, q values, qf loss, qf 1 loss, exploration rate, ent coef loss")
_POLICY_LOSSES = _sets("pg loss")
_GRADIENT_NORMS = _sets(
    "grad norm, gradient norm, gnorm, gradnorm, total grad norm, global grad norm, total norm, "
    "grad l norm 2, norm"
)


class Signed(NamedTuple):
    """A metric's name, and the sign (1 or -1) by which to multiply its values."""

    name: str
    sign: int


def words_of(metric: str) -> set[str]:
    """Return its words in lower case. In "valLoss" and "lossD" a capital begins one."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", metric)}


def is_objective(metric: str) -> bool:
    """Return whether `watch` records the metric as the loss of some optimizer."""
    return metric == OBJECTIVE or metric.startswith(f"{OBJECTIVE}/")


@functools.lru_cache(maxsize=4096)
def is_loss(metric: str) -> bool:
    """Return whether the name is that of a logged loss, or of a part of one."""
    words = words_of(metric)
    return (
        "loss" in metric.lower() and "scale" not in words and words - {"losses"} not in _NOT_LOSSES
    )


@functools.lru_cache(maxsize=4096)
def is_validation(metric: str) -> bool:
    return not words_of(metric).isdisjoint(_VALIDATION_WORDS)


def is_total_loss(metric: str) -> bool:
    """Return whether the name says that this is the whole loss, and not a part."""
    return _own_words(metric) in _TOTAL_LOSSES


def is_learning_rate(metric: str) -> bool:
    words = words_of(metric)
    is_rate = "lr" in words or {"learning", "rate"} <= words
    # Lightning's monitor logs "lr-AdamW-momentum" and "lr-AdamW-weight_decay" too.
    return is_rate and words.isdisjoint({"momentum", "decay", "min", "max", "scale", "ratio"})


@functools.lru_cache(maxsize=4096)
def is_loss_setting(metric: str) -> bool:
    """Return whether a rise of it raises the loss by design, as a term's weight or a curriculum."""
    words = words_of(metric)
    return any(words >= setting for setting in _LOSS_SETTINGS) and words.isdisjoint(_NOT_SETTINGS)


def direction(metric: str) -> int | None:
    """Return 1 if a higher value is better, -1 if a lower one is, and None if that is unknown."""
    if is_objective(metric) or is_loss(metric):
        return -1
    if (word := _task_word(metric)) is not None:
        return _TASK_METRICS[word]
    return 1 if is_reward(metric) or words_of(metric) & {"score", "reward", "return"} else None


def is_reward(metric: str) -> bool:
    return _own_words(metric) - _FILLER_WORDS in _REWARDS


def is_of_pairs(metric: str) -> bool:
    """Return whether it compares a chosen answer with a rejected one, as in DPO."""
    words = words_of(metric)
    return _own_words(metric) == {"margin"} or any(words >= pair for pair in _OF_PAIRS)


def _cached(pick: Callable[[tuple[str, ...]], _T]) -> Callable[[Iterable[str]], _T]:
    cached = functools.lru_cache(maxsize=256)(pick)
    return functools.wraps(pick)(lambda names: cached(tuple(names)))


@_cached
def training_losses(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the training losses, best first: the value given to `backward`, totals, then parts."""
    losses = (n for n in names if n == OBJECTIVE or (is_loss(n) and not is_validation(n)))
    return tuple(sorted(losses, key=lambda name: (name != OBJECTIVE, *_total_first(name))))


def training_loss(names: Iterable[str], chosen: tuple[str, ...] | None = None) -> str | None:
    """Return the training loss. If the user has `chosen` names, only those count."""
    if chosen:
        return next((name for name in names if name in chosen), None)
    return next(iter(training_losses(names)), None)


@_cached
def validation_losses(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the validation loss that is the total, or that matches the training loss.

    If there is none, each may belong to a different data set, so all are returned, up to 16.
    """
    losses = [n for n in names if is_loss(n) and is_validation(n) and "best" not in n.lower()]
    losses.sort(key=_total_first)
    trained = _own_words(training_loss(name for name in names if name != OBJECTIVE) or "")
    is_total = bool(losses) and _own_words(losses[0]) in (*_TOTAL_LOSSES, trained)
    return tuple(losses[: 1 if is_total else _MAX_VALIDATION_SETS])


@_cached
def validation_terms(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the validation losses that are terms of one sum, as the training losses show."""
    trained = {_own_words(name) for name in training_losses(names) if not is_total_loss(name)}
    terms = tuple(n for n in names if is_validation(n) and _own_words(n) in trained)
    return terms if len(terms) > 1 else ()


@_cached
def validation_metric(names: tuple[str, ...]) -> Signed | None:
    """Return the task's metric on held-out data. Times its sign, a higher value is better."""
    order = list(_TASK_METRICS)
    found = [
        (
            # TRL logs a token accuracy beside any task's metric, and under DPO it may well fall.
            "token" in words_of(name),
            order.index(word),
            _OVERALL.isdisjoint(words_of(name)),
            len(name),
            name,
            _TASK_METRICS[word],
        )
        for name in names
        if (word := _task_word(name)) is not None
        and not is_loss(name)
        and words_of(name).isdisjoint(_NOT_HEADLINES)
        and (is_validation(name) or (_ALWAYS_VALIDATION.search(name) and "train" not in name))
    ]
    return Signed(*min(found)[4:]) if found else None


@_cached
def reward(names: tuple[str, ...]) -> str | None:
    """Return the reward of the training's rollouts, or else that of the evaluations."""
    if any(map(is_of_pairs, names)):  # the reward is then the model's own output
        names = tuple(name for name in names if words_of(name) & _EPISODE_WORDS)
    evaluated = sorted(name for name in names if is_validation(name) and is_reward(name))
    return _pick(names, _REWARDS) or next(iter(evaluated), None)


@_cached
def policy_entropy(names: tuple[str, ...]) -> Signed | None:
    """Return the policy's entropy, which is the metric times its sign."""
    if (name := _pick(names, _ENTROPIES)) is None:
        return None
    # Stable-Baselines3 logs the negative. verl's "actor/entropy_loss" is the entropy itself.
    return Signed(name, -1 if "loss" in words_of(name) and "actor" not in name else 1)


@_cached
def update_kl(names: tuple[str, ...]) -> str | None:
    """Return the KL divergence between the policy before an update and after it."""
    return _pick(names, _UPDATE_KLS)


@_cached
def reference_kl(names: tuple[str, ...]) -> str | None:
    """Return the KL divergence from a frozen reference policy. Outside RL it may be a VAE's."""
    return _pick(names, _REFERENCE_KLS)


@_cached
def clip_fraction(names: tuple[str, ...]) -> str | None:
    """Return the fraction of probability ratios that PPO's objective clipped."""
    return _pick(names, _CLIP_FRACTIONS)


@_cached
def zero_advantage_fraction(names: tuple[str, ...]) -> str | None:
    """Return the fraction of groups in which every sample has the same reward."""
    return _pick(names, _ZERO_ADVANTAGES)


@_cached
def gradient_norm(names: tuple[str, ...]) -> str | None:
    """Return the whole model's gradient norm: the one that `watch` measures, or a logged one."""
    return GRAD_NORM if GRAD_NORM in names else _pick(names, _GRADIENT_NORMS)


@_cached
def learning_rate(names: tuple[str, ...]) -> str | None:
    """Return the learning rate: that of the first watched group, or a logged one."""
    return min(
        filter(is_learning_rate, names),
        key=lambda name: (not name.startswith(LEARNING_RATE), len(name), name),
        default=None,
    )


@_cached
def rl_metric(names: tuple[str, ...]) -> str | None:
    """Return a metric that only reinforcement learning logs."""
    roles = _UPDATE_KLS + _ZERO_ADVANTAGES + _OFF_POLICY + _POLICY_LOSSES
    losses = [name for name in names if is_loss(name)]
    of_policy = [name for name in losses if words_of(name) & {"actor", "policy"}]
    has_critic = any(words_of(name) & {"critic", "value"} for name in losses)
    sure = _pick(names, roles) or (of_policy[0] if of_policy and has_critic else None)
    rewarded = reward(names)
    # Supervised runs log such names too: a reward model's output, or a portfolio's return.
    if rewarded and not sure and words_of(rewarded).isdisjoint(_EPISODE_WORDS):
        is_return = "return" in words_of(rewarded)
        has_accuracy = any(_task_word(name) in ("acc", "accuracy") for name in names)
        if validation_losses(names) or (is_return and has_accuracy):
            return None
    return rewarded or sure


@_cached
def is_off_policy(names: tuple[str, ...]) -> bool:
    """Return whether the metrics are those of Q-learning or SAC, whose reward is less steady."""
    return _pick(names, _OFF_POLICY) is not None


@_cached
def has_gan_losses(names: tuple[str, ...]) -> bool:
    """Return whether both a generator's and a discriminator's loss are among the names."""
    losses = [words for words in map(words_of, names) if words & {"loss", "losses", "err"}]
    return all(any(words & side for words in losses) for side in _GAN_SIDES)


def _pick(names: tuple[str, ...], spellings: list[frozenset[str]]) -> str | None:
    found = [
        (spellings.index(words), len(name), name)
        for name in names
        if (words := _own_words(name) - _FILLER_WORDS) in spellings and not is_validation(name)
    ]
    return min(found)[2] if found else None


def _total_first(name: str) -> tuple[int, int, str]:
    """Rank a loss. Where no name says that it is the total, a short one is likelier to be."""
    words = _own_words(name)
    place = _TOTAL_LOSSES.index(words) if words in _TOTAL_LOSSES else len(_TOTAL_LOSSES)
    return place, len(name), name


def _own_words(name: str) -> frozenset[str]:
    """Return the words that distinguish a metric. Digits count, as they may number data sets."""
    words = frozenset({*words_of(name), *filter(str.isdigit, name)})
    return words - _VALIDATION_WORDS - _TRAINING_WORDS


def _task_word(name: str) -> str | None:
    # `words_of` alone would split "mAP" and "mIoU", and drop the digit of "f1".
    lower = name.lower()
    words = {*words_of(name), *re.findall("[a-z]+", lower), *re.findall(r"[a-z]+\d", lower)}
    if words & {"error", "err"}:  # "top1_error"
        return "error"
    return next((word for word in _TASK_METRICS if word in words), None)
