"""Explains in a sentence how an op's operands led to NaN or Inf."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Operands = Mapping[str, Any]  # by the names in the op's schema: "self", "other", "dim", ...
_TERMS = 1e4  # a generous guess at the number of terms in a sum of products


class OperandExplanation(NamedTuple):
    """A sentence about an op's operands, for a finding's message."""

    text: str
    has_nonfinite_operand: bool = False  # so the op only passed it on


@torch.no_grad()
def explain(op: str, operands: Operands, in_backward: bool) -> OperandExplanation:
    """Name the cause: a domain error, a non-finite constant, infinite operands, or an overflow."""
    domain = outside_domain(op, operands, in_backward)
    if domain is not None:
        return OperandExplanation(f"{op} got {domain}.")
    floats = [t for t in operands.values() if isinstance(t, Tensor) and t.is_floating_point()]
    sizes = [_largest(tensor) for tensor in floats if tensor.numel()][:2]
    if not sizes:
        return OperandExplanation(f"{op} wrote it, from no floating-point operand.")
    scalars = [v for v in operands.values() if isinstance(v, float) and not math.isfinite(v)]
    if scalars or any(t.dim() == 0 and not t.isfinite() for t in floats):
        return OperandExplanation(f"{op} was handed a constant that is not finite.", True)
    reach = " and ".join(f"{size:.3g}" for size in sizes)
    dtype = operands.get("dtype") or min(
        (t.dtype for t in floats), key=lambda d: torch.finfo(d).max
    )
    limit = f"{str(dtype).removeprefix('torch.')} ends at {torch.finfo(dtype).max:,.6g}"
    if any(tensor.isinf().any() for tensor in floats):
        return OperandExplanation(
            f"{op} got infinite values, as from a mask, and is not defined on them."
        )
    subject = f"The gradient of {op}" if in_backward else op
    if math.prod(max(size, 1) for size in sizes) * _TERMS < torch.finfo(dtype).max:
        return OperandExplanation(
            f"{subject} is not defined on some of its operands, all finite and up to {reach}."
        )
    return OperandExplanation(f"{subject} overflowed on operands as large as {reach}; {limit}.")


def outside_domain(op: str, operands: Operands, in_backward: bool) -> str | None:
    """Describe the operands that are outside the op's domain, or return None."""
    checks = _BACKWARD_CHECKS if in_backward else {}
    for check in (checks.get(op), _FORWARD_CHECKS.get(op)):
        try:
            if check is not None and (words := check(operands)):
                return words
        except (KeyError, AttributeError, TypeError):
            continue  # autograd keeps only the operands that it needs
    return None


def _largest(tensor: Tensor) -> float:
    # In chunks, since a float64 copy of a language model's logits takes gigabytes.
    parts = tensor.detach().reshape(-1).split(1 << 20)
    largest = [part.double().nan_to_num(0, 0, 0).abs().max() for part in parts]
    return float(torch.stack(largest).max())


def _count_phrase(where: Any, one: str, many: str, why: str) -> str | None:
    count = int(torch.as_tensor(where).sum())
    return f"{count:,} {one if count == 1 else many}{why}" if count else None


def _zeros(where: Any, why: str) -> str | None:
    return _count_phrase(where, "zero", "zeros", why)


def _values(where: Any, why: str) -> str | None:
    return _count_phrase(where, "value", "values", why)


def _softmax(o: Operands) -> str | None:
    x = o["self"]
    masked = x.isneginf().all(dim=o["dim"])
    return _count_phrase(masked, "row that is", "rows that are", " all -inf: every key is masked")


def _log(o: Operands) -> str | None:
    return _values(o["self"] < 0, " below zero") or _zeros(o["self"] == 0, ", and log(0) is -inf")


def _root(o: Operands) -> str | None:
    return _values(o["self"] < 0, " below zero")


def _division(o: Operands) -> str | None:
    return _zeros(o["other"] == 0, " to divide by")


def _inversion(o: Operands) -> str | None:
    return _zeros(o["self"] == 0, " to divide by") or _root(o)


def _inverse_trig(o: Operands) -> str | None:
    return _values(o["self"].abs() > 1, " outside [-1, 1]")


def _slope_of_inverse_trig(o: Operands) -> str | None:
    return _values(o["self"].abs() == 1, " of exactly ±1, where its slope is infinite")


def _power(o: Operands) -> str | None:
    base = o["self"]
    exponent = o["exponent"]
    negative = _values((base < 0) & (exponent % 1 != 0), " below zero, with a fractional exponent")
    return negative or _zeros((base == 0) & (exponent < 0), " with a negative exponent")


def _slope_of_power(o: Operands) -> str | None:
    steep = (o["self"] == 0) & (o["exponent"] < 1)
    return _zeros(steep, " with an exponent below 1, where its slope is infinite")


def _slope_of_root(o: Operands) -> str | None:
    return _zeros(o.get("self", o.get("result")) == 0, ", where its slope is infinite")


def _exponential(o: Operands) -> str | None:
    x = o.get("self")
    if x is None:
        return _values(o["result"].isinf(), " too large for it")
    return _values(x.exp().isinf(), f" too large for it, up to {_largest(x):.3g}")


def _mean_loss(o: Operands) -> str | None:
    target = o["target"]
    # autograd keeps ignore_index as an unsigned number.
    ignored = (o["ignore_index"] + 2**63) % 2**64 - 2**63
    return "only ignored labels, so its mean is 0/0" if (target == ignored).all() else None


def _mean(o: Operands) -> str | None:
    count = o["self"].numel() if "self" in o else o["self_sym_numel"]
    return None if count else "no values at all, so it is 0/0"


def _variance(o: Operands) -> str | None:
    x = o["self"]
    dims = o.get("dim")
    count = x.numel() if not dims else torch.Size(x.size(dim) for dim in dims).numel()
    return "a single value, whose sample variance is 0/0" if count <= 1 else None


def _batch_norm(o: Operands) -> str | None:
    x = o["input"].double()
    running = o["running_var"]
    variance = float(x.transpose(0, 1).flatten(1).var(dim=1).max())
    limit = torch.finfo(running.dtype).max
    words = f"a batch with variance {variance:.3g}, and its running_var ends at {limit:,.6g}"
    return words if variance > limit else None


_Check = Callable[[Operands], str | None]
_FORWARD_CHECKS: dict[str, _Check] = {
    **dict.fromkeys(["softmax", "log_softmax"], _softmax),
    **dict.fromkeys(["log", "log2", "log10"], _log),
    "log1p": lambda o: _values(o["self"] <= -1, " at or below -1"),
    "sqrt": _root,
    **dict.fromkeys(["rsqrt", "reciprocal"], _inversion),
    **dict.fromkeys(["div", "remainder", "fmod"], _division),
    **dict.fromkeys(["acos", "asin"], _inverse_trig),
    "atanh": lambda o: _values(o["self"].abs() >= 1, " at or beyond ±1"),
    "logit": lambda o: _values((o["self"] <= 0) | (o["self"] >= 1), " at or beyond 0 and 1"),
    "pow": _power,
    **dict.fromkeys(["exp", "expm1"], _exponential),
    **dict.fromkeys(["nll_loss", "nll_loss2d"], _mean_loss),
    "mean": _mean,
    **dict.fromkeys(["std", "var"], _variance),
    **dict.fromkeys(["batch_norm", "batch_norm_legit", "cudnn_batch_norm"], _batch_norm),
}
_BACKWARD_CHECKS: dict[str, _Check] = {
    "sqrt": _slope_of_root,
    "pow": _slope_of_power,
    **dict.fromkeys(["acos", "asin"], _slope_of_inverse_trig),
    "atan2": lambda o: _count_phrase(
        (o["self"] == 0) & (o["other"] == 0), "point", "points", " at (0, 0)"
    ),
}
