"""Keeps the ids, masks and labels of a training forward, without waiting for a device."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals.capture.backends import Backend
from tensorvitals.capture.supervision.batch import Argument, BatchRoles, assign_roles, named_tensors
from tensorvitals.capture.supervision.offsets import Tokens
from tensorvitals.capture.supervision.row_origins import Array
from tensorvitals.torch_internals import is_func_wrapper, unobserved

_MAX_VALUES = 1 << 20  # of one tensor
_MAX_EMBEDDED = 8


class InspectedCall:
    """One training forward. Its values may be used once the backend has read them.

    Attributes:
        index: Its index among the training forwards of its step.
        first_node: The number of the first autograd node that it made.
    """

    def __init__(self, index: int, first_node: int, backend: Backend) -> None:
        self.index = index
        self.first_node = first_node
        self._backend = backend
        self._arguments: list[tuple[Argument, Callable[[], Array] | None]] = []
        self._embedded: list[tuple[int, Callable[[], Array]]] = []  # with the table's size

    def read_arguments(self, module: nn.Module, inputs: Any) -> list[Argument]:
        """Read the call's integers and masks, and return all of its tensors."""
        with unobserved():
            arguments = named_tensors(module, inputs)
            for argument in arguments:
                tensor = argument.tensor
                is_discrete = not (tensor.is_floating_point() or tensor.is_complex())
                is_wanted = (is_discrete or "mask" in argument.name) and _is_small(tensor)
                shape_only = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                reading = self._backend.array(tensor) if is_wanted else None
                self._arguments.append((argument._replace(tensor=shape_only), reading))
        return arguments

    def read_embedded(self, table: nn.Embedding, ids: Any) -> None:
        """Read the ids that an embedding was given, which the model may have shifted or masked."""
        is_ids = type(ids) is Tensor and ids.ndim == 2 and not ids.is_floating_point()
        if is_ids and _is_small(ids) and len(self._embedded) < _MAX_EMBEDDED:
            self._embedded.append((table.num_embeddings, self._backend.array(ids)))

    @cached_property
    def roles(self) -> BatchRoles:
        """The arguments, on the CPU. Those that were not read are on the meta device."""
        with unobserved():
            return assign_roles(
                [
                    argument
                    if read is None
                    else argument._replace(
                        tensor=torch.from_numpy(read()).to(argument.tensor.dtype)
                    )
                    for argument, read in self._arguments
                ]
            )

    @cached_property
    def given_tokens(self) -> Tokens | None:
        roles = self.roles
        if roles.tokens is None or roles.tokens.tensor.is_meta:
            return None
        has_mask = roles.real is not None and roles.masked is roles.tokens
        real = roles.real.numpy() if has_mask and roles.real is not None else None
        return Tokens(roles.tokens.tensor.numpy().astype("int64"), real)

    def token_candidates(self, classes: int) -> list[Tokens]:
        """Return the ids that the logits may follow, the likeliest first.

        What an embedding of about `classes` rows was given counts, and else the call's argument.
        """
        given = self.given_tokens
        sizes = {size for size, _ in self._embedded if classes / 2 <= size <= classes * 2}
        candidates: list[Tokens] = []
        # A decoder runs after its encoder.
        latest_first = self._embedded[::-1]
        for size, read in sorted(latest_first, key=lambda e: abs(e[0] - classes)):
            ids = read()
            is_given = given is not None and _equal(ids, given.ids)
            if given is not None and size in sizes and (is_given or _equal(ids.T, given.ids)):
                candidates.append(given)
            elif size in sizes and not _are_positions(ids):
                candidates.append(Tokens(ids, None))
        return candidates or ([] if given is None else [given])


def _is_small(tensor: Tensor) -> bool:
    is_plain = not (tensor.is_meta or tensor.is_nested or is_func_wrapper(tensor))
    return is_plain and tensor.ndim <= 2 and 0 < tensor.numel() <= _MAX_VALUES


def _equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and bool((first == second).all())


def _are_positions(ids: Array) -> bool:
    """Return whether every row counts up from the same small number."""
    return bool((ids[:, 0] <= 2).all() and (ids[:, 1:] - ids[:, :-1] == 1).all())
