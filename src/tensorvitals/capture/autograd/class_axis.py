"""Follows the class axis of a loss's input back through views, to the op that made the values."""

import math
from typing import NamedTuple

from tensorvitals.capture.autograd.walk import Node, builtin_op, first_operand, source_of
from tensorvitals.torch_internals import result_shape
from tensorvitals.torch_internals.saved import saved_setting

Shape = tuple[int, ...]

# Ops that keep the values in their row-major order.
_KEEPING_ORDER = frozenset(
    {
        "Alias",
        "Clone",
        "Log",
        "ReshapeAlias",
        "Squeeze",
        "ToCopy",
        "Unsqueeze",
        "UnsafeView",
        "View",
    }
)
_MOVING_AXES = frozenset({"Index", "IndexSelect", "Permute", "Select", "Slice", "T", "Transpose"})


class Origin(NamedTuple):
    """Where a class axis comes from. `axis` is None if a view cut it out of other axes."""

    node: Node
    shape: Shape
    axis: int | None


def origin_of(node: Node, shape: Shape, axis: int) -> Origin | None:
    """Trace an axis of the result of `node`. Return None where its origin cannot be told."""
    size = shape[axis]
    while True:
        stride = math.prod(shape[axis + 1 :])
        node = source_of(node, _KEEPING_ORDER)
        if not (earlier := result_shape(node)):
            return None
        strides = [math.prod(earlier[at + 1 :]) for at in range(len(earlier))]
        if (size, stride) not in (axes := list(zip(earlier, strides, strict=True))):
            if {stride, stride * size} <= {*strides, math.prod(earlier)}:
                return None  # several whole axes, such as all pixels
            node = source_of(node, _KEEPING_ORDER | _MOVING_AXES)
            return Origin(node, result_shape(node) or (), None)
        axis = axes.index((size, stride))
        if builtin_op(node) not in _MOVING_AXES:
            return Origin(node, earlier, axis)
        shape = result_shape(*node.next_functions[0]) or ()
        moved = _axis_of_operand(node, axis, len(earlier), len(shape))
        if moved is None or not 0 <= moved < len(shape) or shape[moved] != size:
            return None
        axis = moved
        node = first_operand(node)


def _axis_of_operand(node: Node, axis: int, dims: int, operand_dims: int) -> int | None:
    if builtin_op(node) == "Permute":
        return int(saved_setting(node, "dims")[axis] % dims)
    if builtin_op(node) == "Transpose":
        first = saved_setting(node, "dim0") % dims
        second = saved_setting(node, "dim1") % dims
        return int({first: second, second: first}.get(axis, axis))
    if builtin_op(node) == "T":
        return dims - 1 - axis
    if builtin_op(node) == "Slice":
        return axis
    return operand_dims - 1 if axis == dims - 1 else None  # rows were picked
