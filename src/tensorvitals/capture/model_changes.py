"""Detects changes to a model's modules, parameters and buffers, cheaply enough for every step."""

from itertools import chain, count

import torch
from torch import nn

from tensorvitals import torch_internals


class ModelStructure:
    """A snapshot of the model's structure. It leaves out the tensors, which may be replaced."""

    def __init__(self, model: nn.Module) -> None:
        # A ScriptModule's tables cannot change. Holding the modules keeps their ids unique.
        self._all_modules = list(model.modules())
        self._modules = [m for m in self._all_modules if not isinstance(m, torch.jit.ScriptModule)]
        self._signature = self._compute_signature()

    def has_changed(self) -> bool:
        return self._compute_signature() != self._signature

    def _compute_signature(self) -> tuple[list[object], ...]:
        # Every loop here runs in C.
        tables = list(chain.from_iterable(map(torch_internals.member_tables, self._modules)))
        children = chain.from_iterable(map(dict.values, tables[0::3]))
        parameters = chain.from_iterable(map(dict.values, tables[1::3]))
        first_seen: dict[int, int] = {}
        return (
            list(map(len, tables)),
            list(chain.from_iterable(tables)),
            list(map(id, children)),
            list(map(first_seen.setdefault, map(id, parameters), count())),  # which are tied
        )
