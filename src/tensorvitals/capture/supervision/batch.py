"""Works out the role of each tensor in the arguments of a forward call."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tensorvitals.torch_internals.pytree import child_items

_LABELS = re.compile(r"(^|_)(labels?|targets?|y)(_|$)")
_POSITIONS = re.compile(r"(^|_)(position_ids|positions?|pos_ids|input_pos|pos)$")
_MASK = re.compile(r"(attention|attn|padding|pad|pixel|src|input|token)_mask$|^masks?$")
LENGTHS = re.compile(r"(^|_)(lengths?|lens?)$")
_OTHER_INTEGERS = re.compile(r"mask|type|segment|document|doc_id|seq_id|cache|grid|cu_seq|lang")
_MAX_DEPTH = 3


class Argument(NamedTuple):
    """A tensor of a call. `path` leads to it from `(args, kwargs)`, and `name` is in lower case."""

    path: tuple[Any, ...]
    name: str
    tensor: Tensor


@dataclass(frozen=True)
class BatchRoles:
    """The tensors of one call, by role. A role that no tensor has is None.

    Attributes:
        arguments: Every dense tensor.
        tokens: The integer ids, of shape (rows, length), that the predictions follow. For an
            encoder-decoder these are the decoder's, if the call has them.
        content: What the model reads: `tokens`, other ids, and floating-point features.
        mask: The padding mask of `masked`.
        masked: The content that `mask` describes.
        real: `mask` as booleans that are true at real positions, whatever its convention.
        positions: The position ids of `tokens`.
        labels: The targets, if the model computes its own loss.
    """

    arguments: list[Argument]
    tokens: Argument | None
    content: list[Argument]
    mask: Argument | None
    masked: Argument | None
    real: Tensor | None
    positions: Argument | None
    labels: Argument | None


def find_roles(module: nn.Module, inputs: Any) -> BatchRoles:
    """Assign roles from the names, types, shapes and values of `(args, kwargs)`.

    This reads values, so it waits for a GPU. Call it within `unobserved`, and not at every step.
    """
    return assign_roles(named_tensors(module, inputs))


def find_labels(arguments: list[Argument]) -> Argument | None:
    return next((a for a in arguments if _LABELS.search(a.name) and "mask" not in a.name), None)


def assign_roles(arguments: list[Argument]) -> BatchRoles:
    """Like `find_roles`, from the call's tensors. A mask on the meta device is left out."""
    labels = find_labels(arguments)
    described = (_LABELS, _POSITIONS, LENGTHS, _OTHER_INTEGERS)
    content = [
        a
        for a in arguments
        if a.tensor.ndim
        and a.tensor.dtype != torch.bool
        and not any(pattern.search(a.name) for pattern in described)
    ]
    ids = [a for a in content if a.tensor.ndim == 2 and a.tensor.dtype in (torch.long, torch.int)]
    tokens = next((a for a in ids if re.search("decoder|tgt|trg", a.name)), ids[0] if ids else None)
    positions = next(
        (a for a in arguments if tokens and _POSITIONS.search(a.name) and _fits(a, tokens)), None
    )
    for mask in arguments:
        masked = _masked_by(mask, content)
        if masked is not None and (real := _real_positions(mask, masked.tensor)) is not None:
            return BatchRoles(arguments, tokens, content, mask, masked, real, positions, labels)
    return BatchRoles(arguments, tokens, content, None, None, None, positions, labels)


def named_tensors(module: nn.Module, inputs: Any) -> list[Argument]:
    """Return the dense tensors of a call, each named by its parameter or its key."""
    args, kwargs = inputs
    # Not `inspect.signature`, which would swallow a ValueError from a signal handler.
    function = inspect.unwrap(module.forward)
    is_bound = inspect.ismethod(module.forward) or inspect.ismethod(function)
    code = getattr(function, "__code__", None)  # a built-in or scripted forward has none
    names = code.co_varnames[is_bound : code.co_argcount] if code else ()
    found: list[Argument] = []
    for index, value in enumerate(args):
        name = names[index] if index < len(names) else f"input {index}"
        found += _walk(value, (0, index), name)
    for name, value in kwargs.items():
        found += _walk(value, (1, name), name)
    return found


def _walk(value: Any, path: tuple[Any, ...], name: str) -> Iterator[Argument]:
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not value.is_nested and not value.is_meta
        if type(value) is Tensor and is_dense and value.numel():
            yield Argument(path, name.lower(), value)
    elif len(path) <= _MAX_DEPTH + 1:
        for key, child in child_items(value):
            yield from _walk(child, (*path, key), key if isinstance(key, str) else name)


def _fits(positions: Argument, tokens: Argument) -> bool:
    rows, length = tokens.tensor.shape
    shapes = ((rows, length), (1, length), (length,))
    return not positions.tensor.is_floating_point() and positions.tensor.shape in shapes


def _masked_by(mask: Argument, content: list[Argument]) -> Argument | None:
    """Return the content whose first two dimensions a padding mask has, by name if several do."""
    if not _MASK.search(mask.name) or mask.tensor.ndim != 2 or mask.tensor.is_meta:
        return None
    fitting = [a for a in content if a.tensor.shape[:2] == mask.tensor.shape]
    is_decoders = bool(re.search("decoder|tgt|trg", mask.name))
    same_side = [a for a in fitting if bool(re.search("decoder|tgt|trg", a.name)) == is_decoders]
    return next(iter(same_side), None)


def _real_positions(mask: Argument, content: Tensor) -> Tensor | None:
    """Return where the mask marks real positions, or None if it is not a padding mask.

    Padding is one block at the start or the end of each row. That excludes a mask that marks what
    is to be predicted, unless it happens to have that form.
    """
    values = mask.tensor
    if not bool(((values == 0) | (values == 1)).all()):
        return None
    real = values.bool()
    if "pad" in mask.name and (values.dtype == torch.bool or "key_padding" in mask.name):
        real = ~real  # torch's convention: true at the positions to ignore
        is_inverted = _is_one_id(content, real) and not _is_one_id(content, ~real)
        real = real if bool(real.any(1).all()) and not is_inverted else ~real
    changes = (real[:, 1:] != real[:, :-1]).sum(1)
    return real if bool((changes <= 1).all() & real.any(1).all()) else None


def _is_one_id(content: Tensor, where: Tensor) -> bool:
    is_ids = not content.is_floating_point() and content.device == where.device
    return is_ids and len(content[where].unique()) == 1
