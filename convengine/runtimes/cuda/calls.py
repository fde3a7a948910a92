"""The driver's calls that a warm launch makes: through _calls.c, or Python where that is not built."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

from convengine._support.extensions import address_of, optional_extension
from convengine.errors import UnsupportedError
from convengine.executor import Native, Run, chain, native_run
from convengine.ir.roles import SLOTS, Operands
from convengine.plugin_api.gpu import Launcher
from convengine.runtimes.cuda.driver import check, cu
from convengine.runtimes.cuda.memory import can_be_captured, is_capturing

extension = optional_extension(f"{__package__}._calls")

_CLUSTER_DIMENSION, _EARLY_START = 4, 6  # CUlaunchAttributeIDs. For the second, see ptx.cuh.
_MAX_PARAMETER_BYTES = 4096
_RELAXED_CAPTURE = 2  # A CUstreamCaptureMode.
_pack_config = struct.Struct("7I4xQQI4x").pack  # A CUlaunchConfig.


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _addresses(*names: str) -> bytes:
    return struct.pack(f"{len(names)}P", *(address_of(getattr(_driver(), name)) for name in names))


@functools.cache
def _attributes(cluster: int) -> ctypes.Array[ctypes.c_char]:
    """Two CUlaunchAttributes, which allow an early start and then make clusters of that many blocks."""
    pair = struct.pack("I4xi60xI4x3I52x", _EARLY_START, 1, _CLUSTER_DIMENSION, cluster, 1, 1)
    return ctypes.create_string_buffer(pair)


def _check_code(code: int) -> None:
    check((cu.CUresult(code),))


class DriverLauncher(Launcher):
    """Launches a loaded kernel through the driver, on a grid of one axis."""

    def __init__(
        self,
        function: int,
        blocks: int,
        threads: int,
        shared_bytes: int,
        starts_early: bool,
        cluster: int = 1,
    ) -> None:
        self._function = ctypes.c_void_p(function)
        self._shape = blocks, 1, 1, threads, 1, 1, shared_bytes
        self._attributes = ctypes.addressof(_attributes(cluster)), starts_early + (cluster > 1)

    def __call__(self, parameter: bytes, stream: int) -> None:
        config, parameters = self._config(stream), ctypes.byref(ctypes.c_char_p(parameter))
        if code := _driver().cuLaunchKernelEx(config, self._function, parameters, None):
            _check_code(code)

    def bind(self, roles: Sequence[str], constants: bytes = b"", *needs: object) -> Run:
        if (nbytes := 8 * len(roles) + len(constants)) > _MAX_PARAMETER_BYTES:
            raise UnsupportedError(f"its parameter has {nbytes} bytes; the most is {_MAX_PARAMETER_BYTES}")
        if not extension:
            return super().bind(roles, constants, *needs)
        table = struct.pack(f"{2 + len(roles)}q", len(roles), len(constants), *(SLOTS[r] for r in roles))
        launch = _addresses("cuLaunchKernelEx") + bytes(self._function) + self._config(0) + table + constants
        return native_run(extension.RUN_LAUNCH, launch, _check_code, *needs)

    def _config(self, stream: int) -> bytes:
        return _pack_config(*self._shape, stream, *self._attributes)


def copy(nbytes: int) -> Run:
    """The kernel of a Copy."""
    if not nbytes:
        return chain()
    if extension:
        context = _addresses("cuMemcpyDtoDAsync_v2") + struct.pack("N", nbytes)
        return native_run(extension.RUN_COPY, context, _check_code)

    def run(operands: Operands, workspace: int, stream: int) -> None:
        check(cu.cuMemcpyDtoDAsync(operands.y, operands.x, nbytes, stream))

    return run


def ignore_other_captures() -> None:
    """Lets this thread allocate and load while another captures a graph, without spoiling that graph."""
    # cuda-bindings cannot pass the mode in.
    _check_code(_driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))))


def activating(context: int, inner: Native) -> Native:
    """Wraps `inner` so that it runs with the CUDA context `context` current. It needs the extension."""
    assert extension
    functions = _addresses("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")
    activation = functions + struct.pack("3P", context, inner.function, inner.context)
    return Native(extension.RUN_ACTIVATED, activation, _check_code, inner)


def readiness_test(context: int, stream: int) -> Callable[[], bool]:
    """A function that says whether `context` is the calling thread's, and `stream` is not being captured."""
    if extension:
        handles = struct.pack("2P", context, stream if can_be_captured(stream) else 0)
        return functools.partial(
            extension.is_ready, _addresses("cuCtxGetCurrent", "cuStreamIsCapturing") + handles
        )

    def is_ready() -> bool:
        code, current = cu.cuCtxGetCurrent()
        return not code and int(current) == context and not is_capturing(stream)

    return is_ready
