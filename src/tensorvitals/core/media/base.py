"""The base class of the media types, and the conversion of their values to NumPy."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tensorvitals.core import interrupts

Data = dict[str, Any]

MAX_BYTES = 2**30


class Loggable:
    """A value for `run.log` that is not a plain number.

    The arguments are checked only when the value is logged, so that an error can name its key.

    Attributes:
        kind: The `Media.kind` under which the value is stored.
    """

    kind: ClassVar[str]

    def to_data(self) -> Data:
        """Check and copy the values. `run.log` calls this.

        Returns:
            The dict that is stored, and is read back as `Media.data`.

        Raises:
            ValueError: An argument is invalid. The message completes "Cannot log 'name': ...".
        """
        raise NotImplementedError


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "is_floating_point")


def as_array(value: Any, what: str) -> NDArray[Any]:
    """Return a copy in host memory. `what` names the value in error messages.

    A float dtype that NumPy lacks, such as bfloat16, is widened to float32, which is exact.
    """
    if is_tensor(value):
        value = _from_torch(value, what)
    elif isinstance(value, list | tuple) and value and is_tensor(value[0]):
        value = [as_array(item, what) for item in value]
    _check_size(getattr(value, "nbytes", 0), what)
    try:
        array = np.array(value, order="C")
    except (ValueError, TypeError, RuntimeError) as error:
        interrupts.reraise_interrupt(error)
        raise ValueError(f"{what} cannot be made one array ({error})") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{what} must be real numbers, not {array.dtype.name}")
    is_long = array.dtype.itemsize > 8
    return array.astype(np.float64 if is_long else array.dtype.newbyteorder("="), copy=False)


def _from_torch(tensor: Any, what: str) -> NDArray[Any]:
    if hasattr(tensor, "full_tensor"):
        raise ValueError(f"{what} is spread over ranks. Pass its .to_local() or .full_tensor()")
    _check_size(tensor.numel() * tensor.element_size(), what)
    # A copy, since `.numpy()` would leave the original's storage unresizable for good.
    tensor = tensor.detach().to_dense().to("cpu", copy=True)
    if tensor.is_floating_point() and str(tensor.dtype)[6:] not in ("float16", "float64"):
        tensor = tensor.float()
    array: NDArray[Any] = tensor.numpy(force=True)
    return array


def _check_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{what} takes {size:,} bytes, and the most is {MAX_BYTES:,}. Log a part")
