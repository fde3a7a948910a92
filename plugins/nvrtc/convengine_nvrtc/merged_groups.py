"""Which problems the tensor-core kernels take, and how their groups are merged."""

from __future__ import annotations

from convengine.backend import Gpu, Note
from convengine_nvrtc.geometry import Geometry, divisors

# With more channels in a group than this on both sides, cuDNN's tiles are full and it wins.
_MAX_NARROWER_CHANNELS = 32
_MAX_TAPS = 128
_MIN_ROWS = 4  # One MMA spans two rows or more.
_PRODUCT_CHANNELS = 16
_BLOCK_BYTES = 128  # Of each pixel: one cache line.


def suits_tensor_cores(geometry: Geometry, gpu: Gpu) -> bool:
    """Whether the tensor-core kernels can run the problem, and may be the fastest for it."""
    is_depthwise = geometry.inputs == geometry.outputs == 1
    return (
        gpu.capability >= 80
        and min(geometry.inputs, geometry.outputs) <= _MAX_NARROWER_CHANNELS
        and geometry.taps <= _MAX_TAPS
        and geometry.height.narrow >= _MIN_ROWS
        and not (is_depthwise and geometry.itemsize > 1)  # Bytes cost the CUDA cores more to convert.
    )


def tensor_core_notes(geometry: Geometry) -> frozenset[Note]:
    """The notes of the tensor-core kernels: INDIRECT, as they pad channels, taps and groups with zeros."""
    if geometry.problem.encodings:  # Integers are exact, and have no NaN to spread.
        return frozenset()
    return frozenset({Note.INDIRECT, Note.TF32} if geometry.itemsize == 4 else {Note.INDIRECT})


def group_mergings(geometry: Geometry) -> list[tuple[int, int]]:
    """The pairs to try of the groups in a merged group, and the merged groups in a thread block."""
    channels = max(geometry.inputs, geometry.outputs)
    merged = divisors(geometry.groups, max(_PRODUCT_CHANNELS // channels, 1))[-1]
    most = max(_BLOCK_BYTES // (merged * channels * geometry.itemsize), 1)
    return [(merged, merged_groups) for merged_groups in divisors(geometry.groups // merged, most)[-2:]]
