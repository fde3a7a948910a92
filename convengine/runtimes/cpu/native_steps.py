"""Builds the runtime's steps on the C kernels in the folder `kernels`."""

from __future__ import annotations

import functools
import struct
from types import ModuleType

from convengine._support.extensions import optional_extension
from convengine.errors import UnsupportedError
from convengine.executor import Run, native_run
from convengine.ir.epilogue import Activation
from convengine.ir.tensor import DType, TensorSpec
from convengine.runtimes.cpu import fourier
from convengine.runtimes.steps import Copy, Elementwise, Fourier, Loop, SpectralProduct

# As in elementwise.c.
_TILE_ELEMENTS = 2048
_MAX_LIMITS = 8
_SOURCE, _SLOPE = 1, 4
_REAL, _ABSENT, _FLOAT32 = 0, -1, -2
HALVES = {DType.FLOAT16: 1, DType.BFLOAT16: 2}  # As in halves.h, where 0 is `real`.
_ACTIVATIONS = None, *Activation

_TRANSPOSED_LANES = 64  # Then a tile takes whole cache lines of both tensors.
_LONG = 8  # From this extent, a loop is worth a tile's columns.


@functools.cache
def extension(accumulator: DType = DType.FLOAT32) -> ModuleType | None:
    """The best build of the C kernels for that type on this processor, or None if there is none."""
    bits = 8 * accumulator.itemsize
    portable = optional_extension(f"{__package__}._portable_{bits}")
    return (portable and portable.HAS_AVX2 and optional_extension(f"{__package__}._avx2_{bits}")) or portable


def build(step: Copy | Elementwise | Fourier | SpectralProduct) -> Run | None:
    """The step's kernel, or None if the C is not built."""
    match step:
        case Copy(nbytes) if module := extension():
            return native_run(module.RUN_COPY, struct.pack("N", nbytes))
        case Elementwise(result) if module := extension(result.dtype.accumulator):
            return native_run(module.RUN_ELEMENTWISE, _elementwise(step, module.LANES))
        case Fourier(dtype=dtype) if module := extension(dtype):
            return fourier.build(step, module)
        case SpectralProduct(result) if module := extension(result.dtype):
            return native_run(module.RUN_SPECTRAL_PRODUCT, _spectral_product(step))
    return None


def _elementwise(step: Elementwise, lanes: int) -> bytes:
    epilogue, limits = step.epilogue, step.limits
    if len(limits) > _MAX_LIMITS:
        raise UnsupportedError(f"a copy has {len(limits)} limits; the most is {_MAX_LIMITS}")
    unused = [0] * (_MAX_LIMITS - len(limits))
    operands = step.operands if epilogue.slope else (*step.operands, None)
    types = (_type(spec, step.result.dtype.accumulator) for spec in operands)
    kinds = *types, bool(epilogue), _ACTIVATIONS.index(epilogue.activation), step.clips
    loops = tiled(step.loops, lanes, _TILE_ELEMENTS)
    numbers = [len(limits), *(limit.start for limit in limits), *unused]
    numbers += *(limit.extent for limit in limits), *unused, len(loops)
    for loop, tile in loops:
        steps = loop.steps if epilogue.slope else (*loop.steps[:_SLOPE], 0, *loop.steps[_SLOPE:])
        numbers += loop.extent if step.result.size else 0, tile, *steps, *unused
    return struct.pack(f"{len(kinds)}l4d{len(numbers)}l", *kinds, *epilogue.all_scalars, *numbers)


def _type(spec: TensorSpec | None, accumulator: DType) -> int:
    if spec is None:
        return _ABSENT
    if spec.dtype.accumulator is accumulator:
        return HALVES.get(spec.dtype, _REAL)
    if spec.dtype is not DType.FLOAT32:
        raise UnsupportedError(f"a step in {accumulator} cannot read {spec.dtype}")
    return _FLOAT32


def tiled(loops: list[Loop], vector_lanes: int, elements: int) -> list[tuple[Loop, int]]:
    """The loops, each with a tile's extent along it: first that of its lanes, then that of its columns.

    Lanes follow the result's innermost loop, and columns the source's, unless those are too short.
    """
    along, *rest = loops
    rest = rest or [Loop(1, (0,) * len(along.steps))]
    across = max(rest, key=lambda loop: (min(loop.extent, _LONG), abs(loop.steps[_SOURCE]) == 1))
    rest.remove(across)
    if 2 * along.extent < vector_lanes and across.extent > along.extent:
        along, across = across, along
    transposes = any(abs(b) == 1 < abs(a) for a, b in zip(along.steps[:2], across.steps[:2], strict=True))
    widest = max(_TRANSPOSED_LANES, elements // across.extent) if transposes else elements
    pitch = max(min(-(-along.extent // vector_lanes), widest // vector_lanes), 1) * vector_lanes
    return [(along, pitch), (across, elements // pitch), *((loop, 1) for loop in rest)]


def _spectral_product(step: SpectralProduct) -> bytes:
    strides = (stride for spec in (step.result, step.left, step.right) for stride in spec.strides[:3])
    sign = -1 if step.conjugates_right else 1
    return struct.pack("14ld", *step.result.shape, step.left.shape[2], *strides, sign)
