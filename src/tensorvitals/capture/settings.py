"""Validates the options of `watch` that choose what is recorded."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import nn

from tensorvitals.core.errors import UsageError
from tensorvitals.core.records import SIGNALS
from tensorvitals.core.validation import whole_number
from tensorvitals.torch_internals import dynamo

Selector = str | type[nn.Module]


@dataclass(frozen=True)
class Settings:
    """The validated options. `tensorvitals.watch` documents each one."""

    layers: tuple[Selector, ...] | None
    exclude: tuple[Selector, ...]
    signals: frozenset[str]
    inputs_of_layers: bool  # if false, only the model's own inputs are recorded
    attributes: tuple[str, ...]
    every: int  # 1 for "auto"
    budget: float | None  # only for "auto"
    batch_dim: int
    inside_compiled: bool
    defer: bool

    def describe(self) -> dict[str, Any]:
        return {
            "layers": self.layers and [label(selector) for selector in self.layers],
            "exclude": [label(selector) for selector in self.exclude],
            "signals": [signal for signal in SIGNALS if signal in self.signals],
            "attributes": list(self.attributes),
            "every": self.every if self.budget is None else "auto",
            "budget": self.budget,
            "batch_dim": self.batch_dim,
            "inside_compiled": self.inside_compiled,
            "defer": self.defer,
        }


def check_settings(
    *,
    layers: Any,
    exclude: Any,
    signals: Any,
    attributes: Any,
    every: Any,
    budget: Any,
    batch_dim: Any,
    inside_compiled: Any,
    defer: Any,
) -> Settings:
    chosen = set(SIGNALS) - {"input_grad"} if signals is None else set(_words("signals", signals))
    if unknown := sorted(chosen.difference(SIGNALS)):
        raise UsageError(f"signals has no {unknown[0]!r}. Choose from: {', '.join(SIGNALS)}.")
    if _flag("inside_compiled", inside_compiled) and not dynamo.traces_gradient_hooks():
        raise UsageError(
            "inside_compiled=True needs torch 2.13 or later. Upgrade torch, or leave it out: "
            "a replay still finds the layer and op of a NaN inside a compiled model."
        )
    is_auto = isinstance(every, str)
    if is_auto and every != "auto":
        raise UsageError(f'every takes "auto" or a whole number from 1, but got {every!r}.')
    if isinstance(budget, bool) or not (isinstance(budget, Real) and 0 < float(budget) <= 1):
        raise UsageError(
            f"budget takes a fraction above 0 and up to 1, such as 0.02 for 2%, but got {budget!r}."
        )
    names = _words("attributes", attributes)
    return Settings(
        layers=None if layers is None else _selectors("layers", layers),
        exclude=_selectors("exclude", exclude),
        signals=frozenset(chosen | {"attribute"} if names else chosen - {"attribute"}),
        inputs_of_layers=signals is not None and "input" in chosen,
        attributes=names,
        every=1 if is_auto else whole_number("every", every, 1),
        budget=float(budget) if is_auto else None,
        batch_dim=whole_number("batch_dim", batch_dim, None),
        inside_compiled=inside_compiled,
        defer=_flag("defer", defer),
    )


def label(selector: Selector) -> str:
    return selector if isinstance(selector, str) else selector.__name__


def as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    several = isinstance(value, Iterable) and not isinstance(value, str | nn.Module)
    return tuple(value) if several else (value,)


def _selectors(argument: str, value: Any) -> tuple[Selector, ...]:
    selectors = as_tuple(value)
    for item in selectors:
        if not (isinstance(item, str) or (isinstance(item, type) and issubclass(item, nn.Module))):
            raise UsageError(
                f'{argument} takes name patterns such as "blocks.*" and module types such as '
                f"nn.Linear, but got a {type(item).__name__} object."
            )
    return selectors


def _words(argument: str, value: Any) -> tuple[str, ...]:
    words = as_tuple(value)
    if not all(isinstance(word, str) and word for word in words):
        raise UsageError(f"{argument} takes a name or a list of names, but got {value!r}.")
    return words


def _flag(argument: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{argument} takes True or False, but got {value!r}.")
    return value
