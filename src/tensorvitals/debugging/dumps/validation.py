"""Checks a dump's names and signals against what the run records."""

import difflib
from typing import Any

from tensorvitals.capture.config import WatchConfig
from tensorvitals.capture.coverage import is_callable
from tensorvitals.capture.model_index import ModelIndex, join
from tensorvitals.core.errors import UsageError
from tensorvitals.core.module_names import is_under
from tensorvitals.debugging.dumps.options import Dump, check_dump


def check_dump_of(config: WatchConfig, dump: Any) -> Dump | None:
    if (checked := check_dump(dump)) is not None:
        _check_against(checked, _recorded(config))
    return checked


def _recorded(config: WatchConfig) -> list[tuple[str, str]]:
    """Return the name and signal of all that the run may record."""
    model_index = config.model_index
    settings = config.settings
    if model_index.is_outdated():  # the next step will find the model as it is now
        model_index = ModelIndex(model_index.model, settings)
    layers = [layer.name for layer in model_index.layers if layer.selected]
    weights = [place.name for place in model_index.parameters.present() if place.selected]
    # Unless asked for, inputs are those of outermost calls: the model's, or its submodules'.
    called = {layer.name for layer in model_index.layers if is_callable(layer.module)}
    outermost = [name for name in called if not _is_inside_any(name, called)]
    names = {
        "input": outermost + (layers if settings.inputs_of_layers else []),
        **dict.fromkeys(("output", "output_grad", "input_grad"), layers),
        **dict.fromkeys(("weight", "weight_grad", "update"), weights),
        "buffer": [place.name for place in model_index.buffers.present() if place.selected],
        "attribute": [join(n.name, a) for n in model_index.layers for a in config.attributes_of(n)],
    }
    return [(name, signal) for signal in settings.signals for name in names[signal]]


def _is_inside_any(name: str, modules: set[str]) -> bool:
    parents = (name.rsplit(".", cut)[0] for cut in range(1, name.count(".") + 1))
    return bool(name) and not modules.isdisjoint({"", *parents})


def _check_against(dump: Dump, recorded: list[tuple[str, str]]) -> None:
    """Raise if the dump selects nothing recorded, which the user would notice too late."""
    if unrecorded := sorted((dump.signals or set()) - {signal for _, signal in recorded}):
        raise UsageError(
            f"The dump asks for {unrecorded[0]!r}, which is not recorded. Add it to `signals`."
        )
    for pattern in dump.names or ():
        has = {signal for name, signal in recorded if is_under(name, [pattern])}
        if not has:
            names = {name for name, _ in recorded if name}
            closest = ", ".join(difflib.get_close_matches(pattern, names, cutoff=0))
            raise UsageError(
                f"The dump's name {pattern!r} matches nothing that is watched. Closest: {closest}."
            )
        if dump.signals is not None and has.isdisjoint(dump.signals):
            raise UsageError(
                f"Of {pattern!r}, only {', '.join(sorted(has))} can be dumped. A layer's input "
                'is recorded if watch() has "input" among its `signals`.'
            )
