"""The Runtime of NVIDIA GPUs, on cuda-python. This module imports it only when a GPU is asked for."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from convengine.errors import DeviceError, UnavailableError

if TYPE_CHECKING:
    from convengine.runtimes.cuda.runtime import CudaRuntime

INSTALL_HINT = 'install the cuda extra: pip install ".[cuda]" in a clone of convengine'

_runtimes: dict[int, CudaRuntime] = {}
_owner_pid: int | None = None


def cuda_runtime(index: int) -> CudaRuntime:
    global _owner_pid
    if _owner_pid not in (None, os.getpid()):
        raise DeviceError("CUDA cannot be used after a fork; start the process with the 'spawn' method")
    if index not in _runtimes:
        try:
            from convengine.runtimes.cuda.runtime import CudaRuntime
        except ImportError as error:
            raise UnavailableError(f"cuda-bindings is missing ({error}); {INSTALL_HINT}") from error
        _runtimes.setdefault(index, CudaRuntime(index))
        _owner_pid = os.getpid()
    return _runtimes[index]
