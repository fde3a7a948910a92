"""Compiles the .cu files beside this one with NVRTC, and launches their kernels."""

from __future__ import annotations

import ctypes
import functools
from importlib import resources
from typing import Any

from cuda.bindings import nvrtc

from convengine.errors import BackendError, UnavailableError
from convengine.runtimes.cuda import INSTALL_HINT
from convengine.runtimes.cuda.driver import check, cu

THREADS = 256  # In each block of each kernel.


def require_nvrtc() -> None:
    try:
        nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise UnavailableError(f"NVRTC is missing; {INSTALL_HINT}") from error


def _checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise BackendError(f"NVRTC reports {outcome[0].name}")
    return outcome[-1]


@functools.cache
def compile_cubin(file: str, defines: tuple[str, ...], architecture: str) -> bytes:
    """Machine code, not PTX, which a driver older than NVRTC would refuse."""
    source = resources.files(__package__).joinpath(file).read_bytes()
    options = [f"-arch={architecture}", "-std=c++17", f"-DTHREADS={THREADS}", *(f"-D{d}" for d in defines)]
    program = _checked(nvrtc.nvrtcCreateProgram(source, file.encode(), 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise BackendError(f"{file} does not compile with {options}:\n{log.decode(errors='replace')}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Programs:
    """One device's loaded kernels. They stay loaded, since a captured graph may name any of them."""

    def __init__(self, architecture: str) -> None:
        self._architecture = architecture
        self._modules: dict[tuple[str, tuple[str, ...]], Any] = {}

    def function(self, file: str, defines: tuple[str, ...], name: str) -> Any:
        if (file, defines) not in self._modules:
            cubin = compile_cubin(file, defines, self._architecture)
            self._modules[file, defines] = check(cu.cuModuleLoadData(cubin))
        return check(cu.cuModuleGetFunction(self._modules[file, defines], name.encode()))


def launch(function: Any, blocks: int, arguments: bytes, stream: int) -> None:
    """Launches a kernel whose one parameter is the struct in `arguments`."""
    pointer = ctypes.c_char_p(arguments)
    check(cu.cuLaunchKernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream, ctypes.addressof(pointer), 0))
