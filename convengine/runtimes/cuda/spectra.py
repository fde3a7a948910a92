"""Fourier transforms, on cuFFT, and the products of their spectra."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import threading
from ctypes import POINTER, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from convengine._support.extensions import address_of
from convengine.errors import BackendError, OutOfMemoryError, UnsupportedError
from convengine.executor import Run, native_run
from convengine.ir.roles import Operands
from convengine.ir.tensor import DType
from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.cuda.calls import extension
from convengine.runtimes.cuda.libraries import nvidia_library
from convengine.runtimes.steps import Fourier, SpectralProduct

_THREADS = 256
_ALLOCATION_FAILED = 2
# By type and whether the transform is inverse: cuFFT's name and code for it.
_TRANSFORMS = {
    (DType.FLOAT32, False): ("R2C", 0x2A),
    (DType.FLOAT32, True): ("C2R", 0x2C),
    (DType.FLOAT64, False): ("D2Z", 0x6A),
    (DType.FLOAT64, True): ("Z2D", 0x6C),
}
_LAYOUT = c_void_p, c_longlong, c_longlong
_SIGNATURES = {
    "Create": (POINTER(c_int),),
    "SetAutoAllocation": (c_int, c_int),
    "MakePlanMany64": (c_int, c_int, c_void_p, *_LAYOUT, *_LAYOUT, c_int, c_longlong, POINTER(c_size_t)),
    "SetStream": (c_int, c_void_p),
    "SetWorkArea": (c_int, c_void_p),
} | {f"Exec{name}": (c_int, c_void_p, c_void_p) for name, _ in _TRANSFORMS.values()}


def _check(status: int, function: Any, _arguments: object) -> int:
    if status:
        error = OutOfMemoryError if status == _ALLOCATION_FAILED else BackendError
        raise error(f"{function.__name__} reports status {status}")
    return status


@functools.cache
def _cufft() -> ctypes.CDLL:
    library = nvidia_library("cufft")
    for name, types in _SIGNATURES.items():
        function = getattr(library, f"cufft{name}")
        function.argtypes, function.restype, function.errcheck = types, c_int, _check
    return library


@functools.cache  # No plan is ever destroyed, since a captured graph may use its tables.
def fourier(_device: str, operation: Fourier) -> Run:
    """The kernel of a Fourier, for the current device."""
    cufft, plan, scratch_bytes, lock = _cufft(), c_int(), c_size_t(), threading.Lock()
    name, code = _TRANSFORMS[operation.dtype, operation.inverse]
    rank, default_layout = len(operation.lengths), (None, 1, 0)
    cufft.cufftCreate(plan)
    cufft.cufftSetAutoAllocation(plan, 0)
    lengths = (c_longlong * rank)(*operation.lengths)
    cufft.cufftMakePlanMany64(plan, rank, lengths, *default_layout * 2, code, operation.count, scratch_bytes)
    if scratch_bytes.value > math.prod(operation.shape) * operation.dtype.itemsize:
        raise UnsupportedError("cuFFT wants more scratch than the signals' size")
    execute = getattr(cufft, f"cufftExec{name}")
    if extension:
        functions = map(address_of, (cufft.cufftSetStream, cufft.cufftSetWorkArea, execute))
        context = struct.pack("4Pi4x", *functions, extension.new_lock(), plan.value)
        return native_run(extension.RUN_FOURIER, context, lambda code: _check(code, execute, ()))

    def run(operands: Operands, workspace: int, stream: int) -> None:
        with lock:
            cufft.cufftSetStream(plan, stream)
            cufft.cufftSetWorkArea(plan, workspace)
            execute(plan, operands.y, operands.y)

    return run


def product(gpu: Gpu, operation: SpectralProduct) -> Run:
    """The kernel of a SpectralProduct."""
    specs = result, left, _ = operation.result, operation.left, operation.right
    source = Source.of(__package__, "spectra.cu", REAL=result.dtype)
    launcher = gpu.load(source, "multiply", _THREADS).launcher(-(-result.size // 2 // _THREADS))
    strides = (stride // 2 for spec in specs for stride in spec.strides[:3])
    sign = -1 if operation.conjugates_right else 1
    constants = struct.pack("14qd", *result.shape[:3], result.shape[3] // 2, left.shape[2], *strides, sign)
    return launcher.bind(("y", "x", "w"), constants)
