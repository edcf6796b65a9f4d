"""Recovers the values of a table of frequencies or positions from before its cast to 16 bits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tensorvitals.debugging.audit.variant import HALF_TYPES

_FIRST_ROWS = 4
_MAX_VALUES = 1 << 22


def unrounded_tables(state: Mapping[str, Any], half_type: torch.dtype) -> dict[str, Tensor]:
    """Return, in float32, the tensors that are rounded arithmetic or geometric sequences.

    Random values are left out, since they are as good when rounded. So are those that were exact.
    """
    tables = {}
    for name, value in state.items():
        if type(value) is not Tensor or value.layout != torch.strided or value.is_meta:
            continue
        if not value.is_floating_point() or not _FIRST_ROWS <= value.numel() <= _MAX_VALUES:
            continue
        dtype = value.dtype if value.dtype in HALF_TYPES else half_type
        if (table := _unrounded(value.detach().squeeze(), dtype)) is not None:
            tables[name] = table.reshape(value.shape)
    return tables


def _unrounded(table: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Fit ever more of the first rows, since a long context rescales only the low frequencies."""
    fitted = None
    rows = _FIRST_ROWS
    while len(table) >= _FIRST_ROWS and rows < 2 * len(table):
        given = table[:rows].cpu().double()
        if not torch.equal(given.to(dtype).double(), given):  # it has not been through 16 bits
            return None
        fits = _line(given), _line(given.log()).exp()
        limit = torch.finfo(dtype).eps * given.abs()
        fit = next((fit for fit in fits if ((fit - given).abs() <= limit).all()), None)
        if fit is None:
            break
        fitted = fit.to(table.device, torch.float32)
        rows *= 2
    if fitted is None or len(fitted) < len(table) / 4:
        return None
    whole = torch.cat([fitted, table[len(fitted) :].float()])
    return None if torch.equal(whole, table.float()) else whole


def _line(values: Tensor) -> Tensor:
    """Return each column's least-squares line through its first value, usually an exact 0 or 1."""
    index = torch.arange(len(values), dtype=values.dtype).view(-1, *[1] * (values.ndim - 1))
    slope = (index * (values - values[0])).sum(0) / index.square().sum()
    return values[0] + index * slope
