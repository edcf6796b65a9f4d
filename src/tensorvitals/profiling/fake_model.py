"""Copies of a model for the cost tracer: one with real tensors, and one with fake floats."""

from typing import Any

import torch
from torch import Tensor, nn

from tensorvitals import torch_internals
from tensorvitals.debugging.tracing.model_copy import ModelCopy
from tensorvitals.debugging.tracing.sandbox import Isolation
from tensorvitals.torch_internals import fakes
from tensorvitals.torch_internals.pytree import tensor_leaves

_MAX_REAL_BYTES = 1 << 26
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class RealTensorCopy(ModelCopy):
    """A model copy that runs ops for real, for control flow that depends on values."""

    def __init__(self, model: nn.Module, isolation: Isolation) -> None:
        self.storages: set[int | None] = set()  # of every tensor that was copied or shared
        super().__init__(model, isolation)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        return op(*args, **kwargs)

    def _copy_tensor(self, tensor: Tensor, widen: bool, is_weight: bool = False) -> Tensor:
        copied = super()._copy_tensor(tensor, widen, is_weight)
        self.storages.add(torch_internals.storage_id(copied))
        return copied


class FakeTensorCopy(RealTensorCopy):
    """A model copy whose floats are fake tensors, so that running it takes no memory.

    Meta tensors are placed on `device`, so that torch picks the kernels that it would use there.
    Token ids, masks and other small tensors that depend on no weight stay real. Models branch on
    those, and keep them in global caches, where a fake one would break the training.
    """

    def __init__(self, model: nn.Module, isolation: Isolation, device: torch.device) -> None:
        self._mode = fakes.new_mode()
        self._device = device
        # Real tensors that a fake one was written into, held so that their ids are not reused.
        self._unknown: dict[int | None, Tensor] = {}
        super().__init__(model, isolation)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        if kwargs.get("device") == torch.device("meta"):
            kwargs = kwargs | {"device": self._device}
        inputs = tensor_leaves((args, kwargs))
        has_values = all(map(self._has_values, inputs))
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if has_values and (written or _NEEDS_VALUES.intersection(op.tags)):
            return op(*args, **kwargs)
        with self._mode:
            result = op(*args, **kwargs)
        if has_values and sum(tensor.nbytes for tensor in tensor_leaves(result)) <= _MAX_REAL_BYTES:
            return op(*args, **kwargs)
        real = [tensor for tensor in written if not fakes.is_fake(tensor)]
        self._unknown |= {torch_internals.storage_id(tensor): tensor for tensor in real}
        return real[0] if real and isinstance(result, Tensor) else result

    def _has_values(self, tensor: Tensor) -> bool:
        return not fakes.is_fake(tensor) and torch_internals.storage_id(tensor) not in self._unknown

    def _copy_tensor(self, tensor: Tensor, widen: bool, is_weight: bool = False) -> Tensor:
        is_number = tensor.dim() == 0 and not tensor.requires_grad
        stays_real = (is_number or not tensor.is_floating_point()) and not tensor.is_meta
        if stays_real or torch_internals.has_own_dispatch(tensor):
            return super()._copy_tensor(tensor, widen, is_weight)
        device = self._device if tensor.is_meta else tensor.device
        with self._mode:
            copied = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
            )
        self.owned.add(torch_internals.storage_id(copied))
        copied = self._with_graph(copied) if tensor.requires_grad else copied
        self.storages.add(torch_internals.storage_id(copied))
        return copied
