"""Counts one op's FLOPs and bytes moved, and classifies it for fusion."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from tensorvitals.debugging.tracing.op_tracer import op_name

_RESHAPES = {"unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_ELEMENTWISE = re.compile(
    r"to_copy|copy|fill|zero|(zeros|ones|full)_like|cat|stack|dropout(_backward)?|masked_fill|where"
    r"|constant_pad_nd|tri[lu]|(gelu|elu|leaky_relu|hard\w+|softplus|mish|slice|select)_backward"
    r"|gelu|hardswish|leaky_relu"
)
_REDUCTIONS = re.compile(
    r"sum|mean|var|std|var_mean|amax|amin|linalg_vector_norm"
    r"|(log_|safe_)?softmax(_backward_data)?|(layer|group|batch|fused_rms)_norm(_backward)?"
)
_GATHERS = {"embedding", "index", "index_select", "gather"}
_READS_ONLY_SHAPES = re.compile(r"\w+_like|new_\w+|fill|zero")


def pattern_of(op: Any, inputs: list[Tensor], outputs: list[Tensor]) -> str:
    """Return "reshape", which runs no kernel, "elementwise", "broadcast", "reduce" or "opaque"."""
    pattern = family_of(op)
    if pattern == "elementwise" and outputs and torch.Tag.pointwise in op.tags:
        sizes = {tensor.numel() for tensor in inputs if tensor.dim()}
        return "broadcast" if sizes - {outputs[0].numel()} else pattern
    return pattern


def family_of(op: Any) -> str:
    """Return the op's pattern without looking at shapes, which is never "broadcast"."""
    name = op_name(op)
    if op.namespace != "aten":
        return "opaque"
    if op.is_view or name in _RESHAPES or torch.Tag.inplace_view in op.tags:
        return "reshape"
    if torch.Tag.pointwise in op.tags or _ELEMENTWISE.fullmatch(name):
        return "elementwise"
    return "reduce" if _REDUCTIONS.fullmatch(name) else "opaque"


def flops_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """Count matrix products, convolutions and attention, with a multiply-add as two."""
    name = op_name(op)
    aten = torch.ops.aten
    formula = flop_counter.flop_registry.get(op.overloadpacket)
    if name == "convolution_backward":
        # Each gradient costs what the forward did. Torch's formula forgets a weight's groups.
        gradient, given, weight = args[:3]
        is_transposed = args[7]
        output_mask = args[10]
        places = (given if is_transposed else gradient).numel() // max(weight.size(0), 1)
        return int(2 * places * weight.numel() * sum(output_mask[:2]))
    if formula is not None:
        return int(formula(*args, **kwargs, out_val=result))
    # The counter has no entry for the CPU's attention, LSTMs, experts, or products with a vector.
    if name == "scaled_dot_product_flash_attention_for_cpu":
        like = aten._scaled_dot_product_flash_attention
        return int(flop_counter.flop_registry[like](*args[:3]))
    if name == "scaled_dot_product_flash_attention_for_cpu_backward":
        like = aten._scaled_dot_product_flash_attention_backward
        return int(flop_counter.flop_registry[like](*args[:4]))
    if name in ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward", "cudnn_rnn", "cudnn_rnn_backward"):
        given = args[1] if name.startswith("cudnn") else args[1:3]
        weights = [weight for weight in given if weight.dim() == 2]
        forward = 2 * math.prod(args[0].shape[:-1]) * sum(weight.numel() for weight in weights)
        return int(forward * (2 if name.endswith("backward") else 1))
    if name == "grouped_mm":  # the experts divide the rows, unless both operands are 3D
        first, second = args[:2]
        stacks = first.size(0) if first.dim() == second.dim() == 3 else 1
        return int(2 * stacks * first.size(-2) * first.size(-1) * second.size(-1))
    if name in ("mv", "dot", "addmv"):
        return int(2 * args[name == "addmv"].numel())
    return 0


def bytes_moved(op: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Count each input as read once and each output as written once."""
    name = op_name(op)
    if family_of(op) == "reshape" or "empty" in name:
        return 0
    written = sum(map(bytes_of, outputs))
    if _READS_ONLY_SHAPES.fullmatch(name):
        return written
    if name in _GATHERS:
        return 2 * written + sum(map(bytes_of, inputs[1:]))
    read = {id(tensor): bytes_of(tensor) for tensor in inputs[name == "copy" :]}
    return written + sum(read.values())


def bytes_of(tensor: Tensor) -> int:
    """Return a tensor's size in bytes, counting the values of an expanded tensor once."""
    sizes = [size for size, step in zip(tensor.shape, strides_of(tensor), strict=True) if step]
    return min(math.prod(sizes), tensor.numel()) * tensor.element_size()


def strides_of(tensor: Tensor) -> list[int]:
    return list(tensor.stride()) if tensor.layout == torch.strided else [1] * tensor.dim()
