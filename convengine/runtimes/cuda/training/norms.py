"""Prepares the kernels of norm_forward.cu and norm_backward.cu."""

from __future__ import annotations

import math
import struct

from convengine.ir.roles import ROLES, WORKSPACE
from convengine.ir.tensor import TensorSpec
from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.cuda.reductions import MOMENTS_BYTES, Launch, Prepared, lanes_of
from convengine.runtimes.training_steps import NormBackward, NormForward

_THREADS = 256
_GROUP_THREADS = 128  # Of `conclude`, which has a warp for each group.
_TILE_VECTORS = 16
_FEW_SPANS = 8  # One lane adds up so many alone.
_BATCH = 4  # The rows that a thread has in flight.
_RESIDENT = 2  # Blocks on each multiprocessor.
_pack_cut = struct.Struct("q6i3d").pack
_pack_forward = struct.Struct("d2i").pack
_pack_backward = struct.Struct("3q").pack
_DY, _KEPT = 3, 7  # Among the operands of a NormBackward.


def _tiles(tensor: TensorSpec) -> tuple[int, int, int]:
    """The channels of a vector, the tiles of a row, and the vectors of a tile, which has whole sectors."""
    lanes = lanes_of(tensor, 2)
    vectors = tensor.shape[2] // lanes
    if vectors < 2 * _TILE_VECTORS:
        return lanes, 1, vectors
    across = -(-vectors // -(-vectors // _TILE_VECTORS))
    across += across % 2
    return lanes, -(-vectors // across), across


def mask_bytes(tensor: TensorSpec) -> int:
    """The size of the mask."""
    return math.prod((*tensor.shape[:2], *_tiles(tensor)[1:]))


class _Cut:
    """How the kernels of one step divide its tensor, as walk.cuh describes."""

    def __init__(self, gpu: Gpu, step: NormForward | NormBackward, file: str, constants: bytes) -> None:
        (samples, rows, channels), term = step.tensor.shape, step.activation
        self._lanes, tiles, across = _tiles(step.tensor)
        self._step, self._file = step, file
        room = _RESIDENT * gpu.processors // (samples * tiles)
        self.spans = max(min(room, -(-rows // (_THREADS // across * _BATCH))), 1)
        self._blocks = samples * tiles * self.spans
        # With given statistics, a group is only a warp's share of the sums.
        groups = step.groups or channels // math.gcd(channels, 32 if self.spans <= _FEW_SPANS else 1)
        self._group_blocks = -(-samples * groups * 32 // _GROUP_THREADS)
        scalars = *(term[2:] if term else (0, 0)), step.epsilon
        cut = _pack_cut(rows, samples, channels, channels // groups, self.spans, tiles, across, *scalars)
        self._constants = cut + constants

    def launch(self, name: str, roles: tuple[str, ...], **defines: object) -> Launch:
        """One pass over the tensor."""
        step = self._step
        common = {
            "ELEMENT": step.tensor.dtype,
            "RESULT": step.result_dtype,
            "PARAMETER": step.parameter_dtype,
            "MATH": step.tensor.dtype.accumulator,
            "THREADS": _THREADS,
            "RESIDENT": _RESIDENT,
            "BATCH": _BATCH,
            "LANES": self._lanes,
            "ACTIVATION": step.activation.function if step.activation else "none",
            "MASK": step.has_mask,
        }
        source = Source.of(__package__, self._file, **common | defines)
        return Launch(source, name, _THREADS, self._blocks, (*roles, WORKSPACE), self._constants)

    def concluded(self, launch: Launch) -> list[Launch]:
        """A pass that sums, and the kernel that adds up its blocks' sums."""
        return [launch, launch._replace(name="conclude", threads=_GROUP_THREADS, blocks=self._group_blocks)]


def forward(gpu: Gpu, step: NormForward) -> Prepared:
    """How the step is launched."""
    cut = _Cut(gpu, step, "norm_forward.cu", _pack_forward(step.momentum, *step.parameter_strides))
    last = cut.launch("normalise", ROLES[:-1], GIVEN=not step.groups, RESIDUAL=step.has_residual)
    if not step.groups:
        return Prepared([last])
    samples, _, channels = step.tensor.shape
    launches = [*cut.concluded(last._replace(name="sum_moments")), last]
    return Prepared(launches, samples * channels * cut.spans * MOMENTS_BYTES)


def backward(gpu: Gpu, step: NormBackward) -> Prepared:
    """How the step is launched."""
    samples, _, channels = step.tensor.shape

    def cut_for(dy_stride: int) -> _Cut:
        return _Cut(
            gpu, step, "norm_backward.cu", _pack_backward(dy_stride, step.second_stride, step.image_rows)
        )

    cut, has_sums = cut_for(step.dy_stride), bool(step.groups) or step.has_parameter_gradients
    second = "by_image" if step.image_rows else "by_row" if step.second_stride else "none"
    flags = {
        "GROUPS": bool(step.groups),
        "FIRST": step.dy_stride > 0,
        "SECOND": second,
        "KEEPS": step.keeps_gradient,
    }
    flags |= {"SUMS": has_sums, "READS_X": step.has_x, "ADDEND": step.has_addend}
    if not has_sums:
        launches = [cut.launch("write_gradient", ROLES, **flags)]
    elif not step.groups:
        launches = cut.concluded(cut.launch("sum_gradients", ROLES, **flags))
    else:
        first, roles = cut.launch("sum_gradients", ROLES, **flags | {"ADDEND": False}), list(ROLES)
        launches = cut.concluded(first)
        if step.keeps_gradient:  # The first pass has left all that the second needs in one tensor.
            flags |= {"FIRST": True, "SECOND": "none", "KEEPS": False, "MASK": False}
            cut, roles[_DY] = cut_for(channels), ROLES[_KEPT]
        launches.append(cut.launch("write_gradient", tuple(roles), **flags | {"SUMS": False}))
    pairs = samples * channels * (1 + cut.spans) * has_sums
    return Prepared(launches, 2 * pairs * step.tensor.dtype.accumulator.itemsize)
