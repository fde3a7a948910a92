"""The driver's calls that every launch makes: through _calls.c, or through ctypes where that is not built."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

from convengine.plugin_api.gpu import Launcher
from convengine.plugin_api.handle import optional_extension
from convengine.runtimes.cuda.driver import check, cu

native = optional_extension(f"{__package__}._calls")

# A CUlaunchAttribute that allows programmatic stream serialization: see await_earlier_kernels in ptx.cuh.
_EARLY_START = ctypes.create_string_buffer(struct.pack("I4xi", 6, 1), 72)
_pack_config = struct.Struct("7I4xQQI4x").pack  # A CUlaunchConfig.


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _address_of(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _check_status(status: int) -> None:
    check((cu.CUresult(status),))


def launcher(function: int, blocks: int, threads: int, shared_bytes: int, starts_early: bool) -> Launcher:
    def config(stream: int) -> bytes:
        shape = blocks, 1, 1, threads, 1, 1, shared_bytes
        return _pack_config(*shape, stream, ctypes.addressof(_EARLY_START), starts_early)

    launch, handle = _driver().cuLaunchKernelEx, ctypes.c_void_p(function)
    if native:
        return functools.partial(native.launch, _address_of(launch), function, config(0), _check_status)

    def run(parameter: bytes, stream: int) -> None:
        if status := launch(config(stream), handle, ctypes.byref(ctypes.c_char_p(parameter)), None):
            _check_status(status)

    return run


def currency_test(context: int) -> Callable[[], bool]:
    """A function that says whether `context` is the calling thread's."""
    if native:
        return functools.partial(native.is_current, _address_of(_driver().cuCtxGetCurrent), context)

    def is_current() -> bool:
        status, current = cu.cuCtxGetCurrent()
        return not status and int(current) == context

    return is_current
