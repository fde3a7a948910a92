"""Loads compiled kernels into one GPU, and launches them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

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
        self._architecture = f"sm_{self.capability}"
        self._modules: dict[Source, Any] = {}

    def load(
        self, source: Source, name: str, threads: int, shared_bytes: int = 0, rivals: Iterable[Source] = ()
    ) -> Function:
        if source not in self._modules:
            cubin = compiler.cached_cubin(source, self._architecture) or self._compile(source, rivals)
            self._modules.setdefault(source, check(cu.cuModuleLoadData(cubin)))
        function = check(cu.cuModuleGetFunction(self._modules[source], name.encode()))
        if shared_bytes:
            most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(function, most, shared_bytes))
        each = check(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes))
        return Function(
            each * self.processors,
            lambda blocks: calls.DriverLauncher(
                int(function), blocks, threads, shared_bytes, self.capability >= 90
            ),
        )

    def _compile(self, source: Source, rivals: Iterable[Source]) -> bytes:
        """Compiles `source`, while idle cores compile `rivals` into the disk cache."""
        missing = [r for r in rivals if r != source and not compiler.cached_cubin(r, self._architecture)]
        idle_cores = len(os.sched_getaffinity(0)) - 1
        with ThreadPoolExecutor(max(idle_cores, 1)) as pool:
            for rival in missing[:idle_cores]:
                pool.submit(compiler.compile_cubin, rival, self._architecture)  # A failure shows in its turn.
            return compiler.compile_cubin(source, self._architecture)
