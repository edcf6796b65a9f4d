"""Reads a view's gradient out of its base's."""

from torch import Tensor

from tensorvitals.torch_internals import unobserved, version_of


class ViewGeometry:
    """Where a view lies in its base. Holds the memory of neither."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self._base = base.shape, base.stride()
        self._view = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
        with unobserved():
            # Shares the view's count of changes.
            self._witness = view.detach()
            self._witness.data = view.new_empty(0)
        self._version = version_of(self._witness)

    @staticmethod
    def fits(view: Tensor, base: Tensor) -> bool:
        return type(view) is Tensor and not view.is_nested and view.dtype == base.dtype

    def was_written(self) -> bool:
        return version_of(self._witness) != self._version

    def cut(self, gradient: Tensor) -> Tensor:
        return gradient.new_empty_strided(*self._base).copy_(gradient).as_strided(*self._view)
