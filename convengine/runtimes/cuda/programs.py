"""Loads compiled kernels into one GPU, and launches them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from convengine._support import workers
from convengine._support.locks import KeyedLock
from convengine.plugin_api.gpu import Function, Source
from convengine.runtimes.cuda import calls, compiler
from convengine.runtimes.cuda.driver import attribute, check, cu


class Programs:
    """The `Gpu` of one device, which compiles kernels with NVRTC and loads them through the driver.

    Its kernels stay loaded, since a captured graph may use any of them.
    """

    def __init__(self, handle: Any) -> None:
        self.compiler = "NVRTC {}.{}".format(*compiler.version())
        self.driver = divmod(int(check(cu.cuDriverGetVersion())) // 10, 100)
        major, minor = (attribute(handle, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        self.processors = attribute(handle, "MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute(handle, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._architecture = compiler.architecture_of(self.capability)
        self._modules: dict[Source, Any] = {}
        self._functions: dict[tuple[Source, str, int, int], Function] = {}
        self._compiling: KeyedLock[Source] = KeyedLock()

    def load(
        self, source: Source, name: str, threads: int, shared_bytes: int = 0, rivals: Iterable[Source] = ()
    ) -> Function:
        key = source, name, threads, shared_bytes
        if key not in self._functions:
            if source not in self._modules:
                self._modules.setdefault(source, check(cu.cuModuleLoadData(self._cubin(source, rivals))))
            self._functions[key] = self._function(*key)
        return self._functions[key]

    def compile_ahead(self, source: Source) -> None:
        """Has a worker compile a source that is not on disk. A failure shows when it is loaded."""
        if source not in self._modules and not compiler.cached_cubin(source, self._architecture):
            workers.start(functools.partial(self._cubin, source))

    def _function(self, source: Source, name: str, threads: int, shared_bytes: int) -> Function:
        function = check(cu.cuModuleGetFunction(self._modules[source], name.encode()))
        if shared_bytes:  # The limit is the function's, and its other launches may take more.
            most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(function, most, self.shared_bytes - self._static_bytes(function)))
        each = check(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes))
        return Function(
            each * self.processors,
            lambda blocks, cluster=1: calls.DriverLauncher(
                int(function), blocks, threads, shared_bytes, self.capability >= 90, cluster
            ),
        )

    @staticmethod
    def _static_bytes(function: Any) -> int:
        fixed = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        return int(check(cu.cuFuncGetAttribute(fixed, function)))

    def _cubin(self, source: Source, rivals: Iterable[Source] = ()) -> bytes:
        """A source's machine code. If that has to be compiled, spare workers compile `rivals` meanwhile."""
        with self._compiling.hold(source):
            if cubin := compiler.cached_cubin(source, self._architecture):
                return cubin
            for rival in [each for each in rivals if each != source][: workers.worker_count() // 2]:
                self.compile_ahead(rival)
            return compiler.compile_cubin(source, self._architecture)
