"""The runtime's steps in NumPy and SciPy, for installs whose C is not built."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine._support.exits import delaying_exit
from convengine._support.locks import lock_across_fork
from convengine.executor import Run
from convengine.ir.roles import Operands
from convengine.ir.tensor import TensorSpec
from convengine.runtimes.steps import Copy, Elementwise, Fourier, SpectralProduct

_BLOCK = 8192  # Elements that an epilogue takes at a time, so that its steps meet in the cache.
_FOURIER_BLOCK = 1 << 18  # Likewise for transforms, whose temporaries SciPy allocates.
_using_scipys_threads = lock_across_fork()  # A fork stops them, and a transform under way would fail.


def build(step: Copy | Elementwise | Fourier | SpectralProduct, threads: int) -> Run:
    """The step's kernel. Only Fourier transforms use more than one thread."""
    match step:
        case Copy(nbytes):
            return _copy(nbytes)
        case Elementwise():
            return _elementwise(step)
        case Fourier():
            return _fourier(step, threads)
        case SpectralProduct():
            return _spectral_product(step)


def _copy(nbytes: int) -> Run:
    def run(operands: Operands, workspace: int, stream: int) -> None:
        ctypes.memmove(operands.y, operands.x, nbytes)

    return run


def _elementwise(operation: Elementwise) -> Run:
    specs, epilogue = operation.operands, operation.epilogue
    accumulator = operation.result.dtype.accumulator.numpy
    regions, zero = list(_regions(operation)), np.zeros((), accumulator)

    def run(operands: Operands, workspace: int, stream: int) -> None:
        addresses = (operands.y, operands.x, operands.bias, operands.side_input, operands.slope)[: len(specs)]
        arrays = [spec.as_numpy(at) if spec else zero for spec, at in zip(specs, addresses, strict=True)]
        with np.errstate(all="ignore"):
            for region, inside in regions:
                parts = [array[region] if array.ndim else zero for array in arrays]
                parts[1] = parts[1] if inside else zero
                if epilogue:
                    apply_in_blocks(parts)
                else:
                    np.copyto(parts[0], parts[1], casting="unsafe")

    def apply_in_blocks(arrays: list[NDArray[Any]]) -> None:
        block = np.empty(min(_BLOCK, arrays[0].size), accumulator)
        with np.nditer(
            arrays,
            flags=["external_loop", "buffered", "zerosize_ok"],
            op_flags=[["readonly" if index else "writeonly"] for index in range(len(arrays))],
            op_dtypes=[accumulator] * len(arrays),
            casting="unsafe",
            buffersize=_BLOCK,
        ) as blocks:
            for result, source, bias, side_input, *slope in blocks:
                values = block[: len(source)]
                values[...] = source
                epilogue.accumulate(values, bias if specs[2] else None, side_input if specs[3] else None)
                epilogue.activate(values, *slope)
                result[...] = values

    return run


def _regions(operation: Elementwise) -> Iterator[tuple[tuple[slice, ...], bool]]:
    """Regions that tile the result, each with whether it is inside the limits, which share no axis."""
    shape = operation.result.shape
    pieces = []
    for limit in operation.limits:
        *short, long = sorted((axis for axis, step in enumerate(limit.steps) if step), key=shape.__getitem__)
        runs: list[tuple[dict[int, slice], bool]] = []
        for index in itertools.product(*(range(shape[axis]) for axis in short)):
            start = limit.start + sum(limit.steps[axis] * i for axis, i in zip(short, index, strict=True))
            positions = start + limit.steps[long] * np.arange(shape[long])
            inside = (positions >= 0) & (positions < limit.extent)
            edges = [0, *(np.flatnonzero(np.diff(inside)) + 1).tolist(), shape[long]]
            fixed = {axis: slice(i, i + 1) for axis, i in zip(short, index, strict=True)}
            runs += [(fixed | {long: slice(a, b)}, bool(inside[a])) for a, b in itertools.pairwise(edges)]
        pieces.append(runs)

    def cut(region: dict[int, slice], depth: int, inside: bool) -> Iterator[tuple[tuple[slice, ...], bool]]:
        if inside and depth < len(pieces):
            for more, still_inside in pieces[depth]:
                yield from cut(region | more, depth + 1, still_inside)
        elif inside or not operation.clips:
            yield tuple(region.get(axis, slice(None)) for axis in range(len(shape))), inside

    return cut({}, 0, True)


def _complex(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"c{2 * array.itemsize}")


def _fourier(operation: Fourier, threads: int) -> Run:
    from scipy import fft  # Slow to import, and nothing else needs it.

    spec, lengths = TensorSpec(operation.shape, operation.dtype), operation.lengths
    step = max(_FOURIER_BLOCK // math.prod(lengths), 1)

    def run(operands: Operands, workspace: int, stream: int) -> None:
        signals = spec.as_numpy(operands.y)
        for start in range(0, operation.count, step):
            block = signals[start : start + step]
            real, spectra = block[..., : lengths[-1]], _complex(block)
            with delaying_exit(), _using_scipys_threads if threads > 1 else contextlib.nullcontext():
                if operation.inverse:
                    real[...] = fft.irfftn(spectra, lengths, norm="forward", workers=threads)
                else:
                    spectra[...] = fft.rfftn(real, lengths, workers=threads)

    return run


def _spectral_product(operation: SpectralProduct) -> Run:
    step = max(_FOURIER_BLOCK // operation.right.shape[3] // operation.right.shape[0], 1)

    def run(operands: Operands, workspace: int, stream: int) -> None:
        addresses = operands.y, operands.x, operands.w
        specs = operation.result, operation.left, operation.right
        arrays = [_complex(s.as_numpy(at)) for s, at in zip(specs, addresses, strict=True)]
        with np.errstate(all="ignore"):
            for start, k in itertools.product(range(0, arrays[0].shape[1], step), range(arrays[1].shape[2])):
                sums, lefts, rights = (array[:, start : start + step] for array in arrays)
                factors = rights[:, :, k].conj() if operation.conjugates_right else rights[:, :, k]
                for total, factor in zip(sums, lefts[:, :, k, None], strict=True):
                    if k:
                        total += factor * factors.swapaxes(0, 1)
                    else:
                        np.multiply(factor, factors.swapaxes(0, 1), out=total)

    return run
