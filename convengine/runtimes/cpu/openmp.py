"""The thread count of the process's OpenMP runtime, which oneDNN and PyTorch share."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator

from convengine._support.extensions import address_of

_PAUSE_SOFT = 1


class OpenMP:
    """GNU's OpenMP runtime. Its counts are per thread, and the host may change them between two calls."""

    def __init__(self, name: str) -> None:
        library = ctypes.PyDLL(name)  # These calls are too short to be worth releasing the GIL for.
        self.max_threads = library.omp_get_max_threads
        self.is_dynamic = library.omp_get_dynamic
        self.thread_limit: int = library.omp_get_thread_limit()
        self._set_threads = library.omp_set_num_threads
        self._set_dynamic = library.omp_set_dynamic
        self.addresses = [  # As in a ThreadScope of kernels/module.c.
            address_of(f) for f in (self.max_threads, self.is_dynamic, self._set_threads, self._set_dynamic)
        ]
        # A child inherits a pool of workers that do not exist in it, and waits for them for ever.
        # Pausing ends the forking thread's pool; each side then starts a new one when it needs to.
        if pause := getattr(library, "omp_pause_resource_all", None):
            os.register_at_fork(before=functools.partial(pause, _PAUSE_SOFT))

    @contextlib.contextmanager
    def exactly(self, threads: int) -> Iterator[None]:
        """Sets this thread's OpenMP team size to exactly `threads` inside the block.

        A kernel may hang on another team size than it was built for.
        """
        before = self.max_threads(), self.is_dynamic()
        self._set_threads(threads)
        self._set_dynamic(0)
        try:
            yield
        finally:
            self._set_threads(before[0])
            self._set_dynamic(before[1])


@functools.cache
def openmp() -> OpenMP | None:
    """The process's runtime, or None if the system has none."""
    try:
        return OpenMP("libgomp.so.1")
    except OSError:
        return None
