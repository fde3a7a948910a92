"""cuDNN's handles, each of which only one thread at a time may use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import threading
from collections.abc import Iterator
from types import ModuleType

from convengine_cudnn.library import library

native: ModuleType | None
try:
    native = importlib.import_module(f"{__package__}._execute")
except ImportError:  # The package was installed without a C compiler.
    native = None


def _new_handle() -> ctypes.c_void_p:
    """For the current device. None is ever destroyed: that synchronizes, and would break a capture."""
    handle = ctypes.c_void_p()
    library().Create(ctypes.byref(handle))
    return handle


class Context:
    """One device. All plans run on one handle, under a lock that plans need in any case."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.native_lock = native and native.new_lock()  # _execute.c takes this one in its place.
        self.handle = _new_handle()
        self.stream = ctypes.c_void_p()  # The handle's.
        self._idle: list[ctypes.c_void_p] = []

    @contextlib.contextmanager
    def building(self) -> Iterator[ctypes.c_void_p]:
        """Another handle, so that no launch waits for a compiler."""
        try:
            handle = self._idle.pop()
        except IndexError:
            handle = _new_handle()
        try:
            yield handle
        finally:
            self._idle.append(handle)


@functools.cache
def context_for(device: str) -> Context:
    return Context()
