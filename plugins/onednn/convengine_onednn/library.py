"""oneDNN 3's C API, through ctypes: the wheel has no headers to build against."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import threading
from collections.abc import Callable
from ctypes import c_float, c_int, c_size_t, c_void_p
from enum import IntEnum
from typing import Any

from convengine.backend import (
    BackendError,
    DType,
    Handle,
    OutOfMemoryError,
    UnavailableError,
    UnsupportedError,
)
from convengine_onednn import discovery

log = logging.getLogger("convengine.onednn")

_OPENMP_RUNTIME = 2
# Plans own their primitives. The library would keep 1,024 more, losers included, of up to 200 KiB each.
_CACHED_PRIMITIVES = 64

# Making a descriptor or a primitive locks the library's cache. A fork waits for this lock, because its child
# would otherwise inherit the cache locked.
creating = threading.Lock()
os.register_at_fork(
    before=creating.acquire, after_in_parent=creating.release, after_in_child=creating.release
)

Dims = ctypes.c_int64 * 12
DATA_TYPES = {DType.FLOAT16: 1, DType.BFLOAT16: 2, DType.FLOAT32: 3, DType.INT8: 5, DType.UINT8: 6}
LAST_IMPLEMENTATION = 4
ISA_AVX512_BF16, ISA_AVX512_FP16, ISA_AMX = 0xE7, 0x1EF, 0xFEF


class Arg(IntEnum):
    """The ids of a primitive's arguments: DNNL_ARG_*."""

    SRC = 1
    SECOND_SRC = 2
    DST = 17
    WEIGHTS = 33
    BIAS = 41
    SCRATCHPAD = 80
    DIFF_SRC = 129
    DIFF_DST = 145
    DIFF_WEIGHTS = 161
    SCALES = 4096  # These two are added to the id of their tensor.
    ZERO_POINTS = 8192
    SECOND_POST_OP_SRC = 2 * 32768 | 2


class Query(IntEnum):
    """What a descriptor can be asked: dnnl_query_t."""

    IMPLEMENTATION = 8
    STRIDES = 14
    ARGUMENT = 255
    PADDED_DIMS = 260
    BLOCK_COUNT = 263
    BLOCK_SIZES = 264
    BLOCK_AXES = 265


class Algorithm(IntEnum):
    """The algorithms of primitives and post-ops: dnnl_alg_kind_t."""

    CONVOLUTION = 0x1
    DECONVOLUTION = 0xA
    RELU = 0x20
    TANH = 0x21
    ELU = 0x22
    LINEAR = 0x26
    HARDSIGMOID = 0x28
    LOGISTIC = 0x29
    GELU_TANH = 0x2B
    SWISH = 0x2C
    CLIP = 0x2E
    GELU_ERF = 0x31
    ROUND = 0x32
    MISH = 0x33
    HARDSWISH = 0x34
    ADD = 0x1FFF0


class ExecArg(ctypes.Structure):
    """One argument of a primitive's execution: dnnl_exec_arg_t."""

    _fields_ = (("arg", c_int), ("memory", c_void_p))


class _Version(ctypes.Structure):
    """The leading fields of dnnl_version_t."""

    _fields_ = (
        ("major", c_int),
        ("minor", c_int),
        ("patch", c_int),
        ("hash", ctypes.c_char_p),
        ("cpu_runtime", ctypes.c_uint),
    )


_P = c_void_p
# These return a status, which becomes an exception.
_CHECKED: dict[str, list[Any]] = {
    "engine_create": [_P, c_int, c_size_t],
    "stream_create": [_P, _P, ctypes.c_uint],
    "memory_desc_create_with_strides": [_P, c_int, _P, c_int, _P],
    "memory_desc_create_with_tag": [_P, c_int, _P, c_int, c_int],
    "memory_desc_clone": [_P, _P],
    "memory_desc_query": [_P, c_int, _P],
    "memory_create": [_P, _P, _P, _P],
    "primitive_attr_create": [_P],
    "primitive_attr_set_fpmath_mode": [_P, c_int],
    "primitive_attr_set_scratchpad_mode": [_P, c_int],
    "primitive_attr_set_scales_mask": [_P, c_int, c_int],
    "primitive_attr_set_zero_points_mask": [_P, c_int, c_int],
    "primitive_attr_set_post_ops": [_P, _P],
    "post_ops_create": [_P],
    "post_ops_append_sum": [_P, c_float, ctypes.c_int32, c_int],
    "post_ops_append_eltwise": [_P, c_int, c_float, c_float],
    "post_ops_append_binary": [_P, c_int, _P],
    "reorder_primitive_desc_create": [_P] * 6,
    "eltwise_forward_primitive_desc_create": [_P, _P, c_int, c_int, _P, _P, c_float, c_float, _P],
    "binary_primitive_desc_create": [_P, _P, c_int, _P, _P, _P, _P],
    "primitive_desc_query": [_P, c_int, c_int, _P],
    "primitive_create": [_P, _P],
    "primitive_execute": [_P, _P, c_int, _P],
    "set_primitive_cache_capacity": [c_int],
}
_CHECKED |= {
    f"{operation}_{direction}_primitive_desc_create": [_P, _P, *[c_int] * integers, *[_P] * pointers]
    for operation in ("convolution", "deconvolution")
    for direction, integers, pointers in (
        ("forward", 2, 9),
        ("backward_data", 1, 9),
        ("backward_weights", 1, 10),
    )
}
_UNCHECKED: dict[str, tuple[Any, list[Any]]] = {
    "version": (ctypes.POINTER(_Version), []),
    "get_effective_cpu_isa": (c_int, []),
    "memory_desc_equal": (c_int, [_P, _P]),
    "memory_desc_get_size": (c_size_t, [_P]),
    "primitive_desc_next_impl": (c_int, [_P]),
    "primitive_desc_query_md": (_P, [_P, c_int, c_int]),
}
_UNCHECKED |= {
    f"{kind}_destroy": (c_int, [_P])
    for kind in (
        "engine",
        "stream",
        "memory",
        "memory_desc",
        "primitive_attr",
        "post_ops",
        "primitive_desc",
        "primitive",
    )
}


def error_for(status: int, function: str) -> Exception:
    """The exception for a status that one of oneDNN's functions returned."""
    if status == 1:
        return OutOfMemoryError(f"{function} ran out of memory")
    if status in (2, 3):
        return UnsupportedError(
            f"oneDNN {'refuses the arguments' if status == 2 else 'has no implementation'}"
        )
    return BackendError(f"{function} returned status {status}")


def _check(status: int, function: Any, _arguments: object) -> int:
    if status:
        raise error_for(status, function.__name__)
    return status


def _uses_libgomp(native: ctypes.CDLL) -> bool:
    """Whether the library uses GNU OpenMP, whose thread count we read, and which we stop before a fork."""
    functions = (library.omp_get_max_threads for library in (native, ctypes.CDLL("libgomp.so.1")))
    return len({ctypes.cast(function, c_void_p).value for function in functions}) == 1


class Library:
    """The loaded oneDNN, with its functions without their `dnnl_` prefix, and the one CPU engine."""

    def __init__(self, path: str) -> None:
        native = ctypes.CDLL(path)
        for name, (result, arguments) in ({n: (c_int, a) for n, a in _CHECKED.items()} | _UNCHECKED).items():
            function = getattr(native, f"dnnl_{name}")
            function.restype, function.argtypes = result, arguments
            if name in _CHECKED:
                function.errcheck = _check
            setattr(self, name, function)
        version = self.version().contents
        if version.major != 3 or version.cpu_runtime != _OPENMP_RUNTIME or not _uses_libgomp(native):
            raise OSError(f"{path} is not a build of oneDNN 3 for GNU OpenMP")
        self.release = f"{version.major}.{version.minor}.{version.patch}"
        if "ONEDNN_PRIMITIVE_CACHE_CAPACITY" not in os.environ:
            self.set_primitive_cache_capacity(_CACHED_PRIMITIVES)
        self.isa: int = self.get_effective_cpu_isa()
        self.engine = self.create("engine", self.engine_create, 1, 0)

    def __getattr__(self, name: str) -> Any:  # Tells type checkers that `__init__` sets the functions.
        raise AttributeError(name)

    def create(self, kind: str, function: Callable[..., int], *arguments: object) -> Handle:
        """Calls a function that makes an object of `kind`, which it hands back in its first argument."""
        pointer = c_void_p()
        with creating:
            function(ctypes.byref(pointer), *arguments)
        return Handle(
            pointer, getattr(self, f"{kind}_destroy"), *(a for a in arguments if isinstance(a, Handle))
        )


@functools.cache
def library() -> Library:
    """Loads the first usable copy of oneDNN, once."""
    reasons = []
    for path in discovery.paths():
        try:
            return Library(path)
        except (OSError, AttributeError) as error:
            log.info("%s is passed over: %s", path, error)
            reasons.append(str(error))
    raise UnavailableError(
        f"oneDNN cannot be loaded ({'; '.join(reasons) or 'none is bundled'}). The bundled copy "
        "needs Linux on x86-64 with glibc, and the system's libgomp (Debian's and Ubuntu's libgomp1). "
        f"{discovery.VARIABLE} names another"
    )
