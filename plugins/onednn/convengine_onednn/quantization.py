"""A quantized problem's scales and zero points, as oneDNN takes them."""

from __future__ import annotations

import struct

from convengine.backend import DType, Handle, Problem, UnsupportedError
from convengine_onednn.execution import Memory, constant
from convengine_onednn.library import DATA_TYPES, Algorithm, Arg, Dims, library

_INT32 = 4


def require_support(problem: Problem) -> None:
    """Raises UnsupportedError for what oneDNN's attributes cannot say."""
    side_input = problem.epilogue.side_input
    if side_input and side_input.dtype is not problem.y.dtype:
        raise UnsupportedError("oneDNN needs a side input of the result's type")


def numbers(problem: Problem) -> dict[int, bytes]:
    """The scales and zero points that hold for whole tensors, by the id of their argument."""
    encodings, found = problem.encodings, {}
    assert encodings
    for tensor, encoding, factor in (
        (Arg.SRC, encodings.x, problem.epilogue.conv_scale),
        (Arg.DST, encodings.y, 1),
    ):
        if encoding:
            found[Arg.SCALES | tensor] = struct.pack("f", encoding.scale * factor)
        if encoding and encoding.zero_point:
            found[Arg.ZERO_POINTS | tensor] = struct.pack("i", encoding.zero_point)
    return found


def constants(problem: Problem) -> dict[int, Memory]:
    """The same as tensors. Some kernels silently write nothing unless a zero point is declared as int32."""
    dnnl, found = library(), {}
    for argument, data in numbers(problem).items():
        vector = 1, Dims(1), DATA_TYPES[DType.FLOAT32] if argument & Arg.SCALES else _INT32, Dims(1)
        found[argument] = constant(
            dnnl.create("memory_desc", dnnl.memory_desc_create_with_strides, *vector), data
        )
    return found


def describe(problem: Problem, attr: Handle, post_ops: Handle) -> None:
    """Declares those and the weights' scales, and adds the post-ops that come before the activation."""
    dnnl, encodings = library(), problem.encodings
    assert encodings
    dnnl.primitive_attr_set_scales_mask(attr, Arg.WEIGHTS, 1 if problem.groups == 1 else 3)
    for argument in numbers(problem):
        is_scale = argument & Arg.SCALES
        declare = (
            dnnl.primitive_attr_set_scales_mask if is_scale else dnnl.primitive_attr_set_zero_points_mask
        )
        declare(attr, argument % Arg.SCALES, 0)
    if sums := encodings.sums:
        dnnl.post_ops_append_eltwise(post_ops, Algorithm.LINEAR, 1 / sums.scale, 0)
        dnnl.post_ops_append_eltwise(post_ops, Algorithm.ROUND, 0, 0)
        dnnl.post_ops_append_eltwise(
            post_ops, Algorithm.CLIP, *(end - sums.zero_point for end in sums.bounds)
        )
        dnnl.post_ops_append_eltwise(post_ops, Algorithm.LINEAR, sums.scale, 0)
    if problem.epilogue.side_input:
        scale, zero_point, *_ = encodings.side_input or (1, 0)
        dnnl.post_ops_append_sum(post_ops, scale * problem.epilogue.side_input_scale, zero_point, 0)
