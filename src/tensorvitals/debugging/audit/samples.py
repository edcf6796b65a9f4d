"""Takes a few samples of a real batch, for the experiments to run on."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals.capture.supervision.batch import Argument, BatchRoles, find_roles
from tensorvitals.capture.supervision.targets import IGNORED, Supervision
from tensorvitals.debugging.tracing.snapshot import ForwardCall
from tensorvitals.torch_internals.pytree import tree_map

# Few models have another dimension of this size, so the rows can be recognized in any tensor.
ROWS = 5


@dataclass(frozen=True)
class Samples:
    """One call of the model, with the roles of its tensors and what the loss taught it.

    Attributes:
        module: The module that is called.
        call: The call, whose tensors have only these samples.
        roles: The roles of those tensors.
        supervision: The targets of these samples, if the loss is a classification loss.
        row_dim: The dimension of the content that indexes samples.
    """

    module: nn.Module
    call: ForwardCall
    roles: BatchRoles
    supervision: Supervision | None
    row_dim: int

    @classmethod
    def of_call(
        cls, module: nn.Module, call: ForwardCall, supervision: Supervision | None, batch_dim: int
    ) -> "Samples":
        roles = find_roles(module, call.inputs)
        if supervision and supervision.tokens is not None and supervision.offset and roles.tokens:
            given = roles.tokens.tensor.cpu().long()
            layouts = enumerate((given, given.T))
            tokens = supervision.tokens.long()
            batch_dim = next((dim for dim, ids in layouts if torch.equal(ids, tokens)), batch_dim)
        return cls(module, call, roles, supervision, batch_dim)

    @property
    def has_token_targets(self) -> bool:
        """Whether the loss has a target for positions of the argument `roles.tokens`."""
        supervision = self.supervision
        if supervision is None or supervision.tokens is None or self.roles.tokens is None:
            return False
        if supervision.offset is None and (supervision.targets != IGNORED).sum() <= self.rows:
            return False  # a classifier that picks one position of each row
        tokens = self.by_row(self.roles.tokens).cpu().long()
        return supervision.targets.ndim == 2 and torch.equal(tokens, supervision.tokens.long())

    @property
    def main(self) -> Argument | None:
        """The input that the model mainly reads."""
        roles = self.roles
        fitting = (a for a in roles.content if a.tensor.ndim > self.row_dim >= 0)
        return roles.tokens or roles.masked or max(fitting, key=_size, default=None)

    @property
    def rows(self) -> int:
        return 0 if self.main is None else self.main.tensor.size(self.row_dim)

    def by_row(self, argument: Argument) -> Tensor:
        """Return a view of the argument with its samples first."""
        return argument.tensor.movedim(self.row_dim, 0)

    def replacing(self, argument: Argument, by_row: Tensor) -> dict[int, Tensor]:
        """Return the `Variant.inputs` that replace an argument by a changed `by_row`."""
        return {id(argument.tensor): by_row.movedim(0, self.row_dim).contiguous()}

    def dim_of_rows(self, tensor: Tensor) -> int | None:
        """Return the dimension that indexes samples. A mask has them first in any layout."""
        dims = (dim for dim in (self.row_dim, 0) if tensor.ndim > dim >= 0)
        return next((dim for dim in dims if tensor.size(dim) == self.rows), None)

    def few(self) -> "Samples":
        """Return `ROWS` of the samples: the one with most padding, and the most supervised."""
        count = min(self.rows, ROWS)
        if count > 2 and self.main and self.by_row(self.main).shape[1:2] == (count,):
            count -= 1  # or rows and positions could not be told apart
        if count == self.rows:
            return self
        priority = torch.zeros(self.rows)
        supervision = self.supervision
        if supervision and len(supervision.targets) == self.rows:
            priority += (supervision.targets != IGNORED).reshape(self.rows, -1).sum(1)
        if self.roles.real is not None and len(self.roles.real) == self.rows:
            priority[int(self.roles.real.sum(1).argmin())] = torch.inf
        return self.take(priority.argsort(descending=True, stable=True)[:count])

    def take(self, rows: Tensor) -> "Samples":
        """Return the samples with these indices."""

        def select(tensor: Tensor) -> Tensor:
            dim = self.dim_of_rows(tensor)
            return tensor if dim is None else tensor.index_select(dim, rows.to(tensor.device))

        call = dataclasses.replace(
            self.call,
            inputs=tree_map(self.call.inputs, select),
            gradients={},
        )
        supervision = self.supervision
        if supervision is not None:
            taken: dict[str, Any] = {
                name: value[rows]
                for name, value in vars(supervision).items()
                if isinstance(value, Tensor) and value.shape[:1] == (self.rows,)
            }
            supervision = dataclasses.replace(supervision, **taken)
        roles = find_roles(self.module, call.inputs)
        return Samples(self.module, call, roles, supervision, self.row_dim)


def other_values(values: Tensor, pool: Tensor) -> Tensor:
    """Return a different valid value for each of `values`. Ids are drawn from those in `pool`."""
    if values.is_floating_point():
        wave = torch.arange(values.numel(), device=values.device).mul(2.4).sin().view(values.shape)
        size = float(pool.float().square().mean().sqrt()) or 1.0
        changed = values + (size * wave).to(values.dtype)
        # A model may take the logarithm of its input, or assume that it is a probability.
        return changed.clamp(pool.min(), pool.max()) if pool.min() < pool.max() else changed
    ids: Tensor = pool.unique()
    return ids[torch.searchsorted(ids, values.contiguous(), right=True) % len(ids)]


def _size(argument: Argument) -> int:
    return argument.tensor.numel()
