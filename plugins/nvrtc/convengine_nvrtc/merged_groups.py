"""Which problems the tensor-core kernels take, and how their groups are bundled."""

from __future__ import annotations

from convengine.backend import Gpu, Note
from convengine_nvrtc.geometry import Geometry, divisors

_MAX_NARROWER_CHANNELS = 32  # In a group. With more on both sides, cuDNN's tiles are full,
_SMALL_FLOPS = 2**29  # but twice as many pay in a problem so small that our cheaper launch decides.
_MAX_TAPS = 128
_MIN_ROWS = 4  # A product spans two rows or more.
_PRODUCT_CHANNELS = 16
_BLOCK_BYTES = 128  # Of each pixel: one cache line.


def suits_tensor_cores(geometry: Geometry, gpu: Gpu) -> bool:
    is_depthwise = geometry.inputs == geometry.outputs == 1
    is_small = geometry.problem.flops <= _SMALL_FLOPS and not geometry.is_backward_filter
    return (
        gpu.capability >= 80
        and min(geometry.inputs, geometry.outputs) <= _MAX_NARROWER_CHANNELS * (1 + is_small)
        and geometry.taps <= _MAX_TAPS
        and geometry.height.narrow >= _MIN_ROWS
        and not is_depthwise
    )


def tensor_core_notes(geometry: Geometry) -> frozenset[Note]:
    """Channels, taps and merged groups are filled up with zeros."""
    return frozenset({Note.INDIRECT, Note.TF32} if geometry.itemsize == 4 else {Note.INDIRECT})


def group_mergings(geometry: Geometry) -> list[tuple[int, int]]:
    """The groups in a bundle, and the bundles in a block."""
    channels = max(geometry.inputs, geometry.outputs)
    merged = divisors(geometry.groups, max(_PRODUCT_CHANNELS // channels, 1))[-1]
    most = max(_BLOCK_BYTES // (merged * channels * geometry.itemsize), 1)
    return [(merged, merged_groups) for merged_groups in divisors(geometry.groups // merged, most)[-2:]]
