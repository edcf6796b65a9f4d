"""Finds the labels, the padding and the special ids among the tokens of a batch."""

from typing import NamedTuple

import numpy as np
from torch import nn

from tensorvitals.capture.model_index import Layer
from tensorvitals.capture.supervision.offsets import shifted
from tensorvitals.capture.supervision.row_origins import Array
from tensorvitals.capture.supervision.targets import IGNORED, Supervision


class SpecialIds(NamedTuple):
    """The ids that the model declares in a `config`."""

    ends: frozenset[int]
    pads: frozenset[int]
    padding_indices: frozenset[int]  # of its embeddings


def special_ids(layers: list[Layer]) -> SpecialIds:
    attributes = [vars(layer.module) for layer in layers]
    found = (own.get(name) for own in attributes for name in ("config", "generation_config"))
    configs = {id(config): config for config in found if config is not None}.values()

    def declared(name: str) -> frozenset[int]:
        values = [getattr(config, name, None) for config in configs]
        ids = [one for v in values for one in (v if isinstance(v, list | tuple) else [v])]
        return frozenset(one for one in ids if isinstance(one, int))

    tables = [layer.module for layer in layers if isinstance(layer.module, nn.Embedding)]
    indices = frozenset(table.padding_idx for table in tables if table.padding_idx is not None)
    return SpecialIds(declared("eos_token_id"), declared("pad_token_id"), indices)


def padding_id(supervision: Supervision) -> int | None:
    """Return the id that fills the masked positions. Without one, the mask is not for padding."""
    assert supervision.tokens is not None
    if supervision.real is None or supervision.real.numpy().all():
        return None
    masked = supervision.tokens.numpy()[~supervision.real.numpy()]
    token, count = commonest(masked)
    return token if count >= 0.9 * len(masked) else None


def labelled_tokens(supervision: Supervision) -> Array:
    """Return which tokens are some position's target or, with no offset, have a target."""
    assert supervision.tokens is not None
    by = supervision.start - (supervision.offset or 0)
    targets = shifted(supervision.targets.numpy(), by, supervision.tokens.shape[1], IGNORED)
    is_label: Array = targets != IGNORED
    return is_label


def trailing_run(ids: Array) -> tuple[int, Array] | None:
    """Return the id that is repeated at the ends of the most rows, and where those runs are."""
    repeated = ids[ids[:, -1] == ids[:, -2], -1] if ids.shape[1] > 1 else ids[:0, 0]
    if not len(repeated):
        return None
    token = commonest(repeated)[0]
    return token, np.logical_and.accumulate(ids[:, ::-1] == token, 1)[:, ::-1]


def commonest(values: Array) -> tuple[int, int]:
    """Return the most frequent value and its count."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()]), int(counts.max())
