"""Extracts a view's gradient from the gradient of its base."""

from torch import Tensor

from tensorvitals.torch_internals import unobserved, version_of


class ViewGeometry:
    """The shape, strides and offset of a view within its base. It holds neither's memory."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self._base = base.shape, base.stride()
        self._view = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
        with unobserved():
            # This tensor shares the view's version counter.
            self._version_holder = view.detach()
            self._version_holder.data = view.new_empty(0)
        self._version = version_of(self._version_holder)

    @staticmethod
    def fits(view: Tensor, base: Tensor) -> bool:
        return type(view) is Tensor and not view.is_nested and view.dtype == base.dtype

    def was_modified(self) -> bool:
        return version_of(self._version_holder) != self._version

    def extract(self, gradient: Tensor) -> Tensor:
        return gradient.new_empty_strided(*self._base).copy_(gradient).as_strided(*self._view)
