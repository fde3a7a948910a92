"""GPU memory for arrays whose library has no adapter, and the lifetime of memory that is in use."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections import deque
from typing import Any

from convengine.errors import CaptureError, OutOfMemoryError
from convengine.plugin_api.handle import Handle
from convengine.runtimes.base import StreamOrdered
from convengine.runtimes.cuda.driver import check, cu

_MAX_DEAD_BYTES = 256 * 2**20
_MIN_DEAD_BYTES = 64 * 2**10  # A buffer counts as at least this, so that tiny ones do not pile up.


class _Shared:
    """Owns memory that any stream may be using."""


def can_be_captured(stream: int) -> bool:
    """Whether a graph can be captured on `stream`, as on all but the legacy default stream."""
    return stream > 1


def is_capturing(stream: int) -> bool:
    """Whether a graph is being captured on `stream`."""
    return can_be_captured(stream) and bool(check(cu.cuStreamIsCapturing(stream)))


class Event:
    """A CUDA event, recorded on `stream` when it is made."""

    def __init__(self, stream: int, is_timed: bool = False) -> None:
        flags = cu.CUevent_flags
        self.handle = check(
            cu.cuEventCreate(flags.CU_EVENT_DEFAULT if is_timed else flags.CU_EVENT_DISABLE_TIMING)
        )
        self._owner = Handle(ctypes.c_void_p(int(self.handle)), lambda event: cu.cuEventDestroy(event.value))
        check(cu.cuEventRecord(self.handle, stream))

    def is_reached(self) -> bool:
        """Whether the work before the event is done. It does not wait."""
        return bool(cu.cuEventQuery(self.handle)[0] != cu.CUresult.CUDA_ERROR_NOT_READY)


class Memory:
    """A stream-ordered pool of one device.

    A buffer that outlives its call may be lent, through DLPack, to streams that we never see. So it is
    not reused when it dies: dead buffers are freed together, after one wait for the whole device.
    """

    def __init__(self, index: int, context: Any) -> None:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index
        self._pool = check(cu.cuMemPoolCreate(properties))
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        check(cu.cuMemPoolSetAttribute(self._pool, threshold, cu.cuuint64_t(_MAX_DEAD_BYTES)))
        self._context = context
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._deferred_frees: deque[tuple[int, int]] = deque()
        self._dead_bytes = 0
        self._in_use: deque[tuple[Event, object]] = deque()
        self._captured: list[object] = []

    def allocate(self, nbytes: int, stream: int, private: bool) -> tuple[object, int]:
        """The owner and address of new memory. If `private`, it is freed in stream order with its owner."""
        capturing = is_capturing(stream)
        if capturing and not private:
            raise CaptureError("this library's results cannot be allocated in a CUDA graph; pass out")
        if self._dead_bytes > _MAX_DEAD_BYTES and not capturing:
            self._free_dead()
        try:
            address = self._take(nbytes, stream)
        except OutOfMemoryError:
            if capturing:
                raise
            self._free_dead()
            address = self._take(nbytes, stream)
        owner = StreamOrdered() if private else _Shared()
        if private:
            weakref.finalize(owner, self._free, address, stream).atexit = False
        else:
            weakref.finalize(owner, self._defer_free, address, nbytes).atexit = False
        return owner, address

    def keep(self, owners: object, stream: int) -> None:
        """Keeps `owners` alive until the work now on `stream` is done, or for ever during a graph capture."""
        if is_capturing(stream):
            self._captured.append(owners)  # The graph may be replayed at any time.
            return
        with self._lock:
            self._release_finished()
            self._in_use.append((Event(stream), owners))

    def _take(self, nbytes: int, stream: int) -> int:
        return int(check(cu.cuMemAllocFromPoolAsync(max(nbytes, 1), self._pool, stream)))

    def _free(self, address: int, stream: int) -> None:
        if os.getpid() == self._pid:
            cu.cuCtxPushCurrent(self._context)
            cu.cuMemFreeAsync(address, stream)
            cu.cuCtxPopCurrent()

    def _defer_free(self, address: int, nbytes: int) -> None:
        self._deferred_frees.append((address, nbytes))
        self._dead_bytes += max(nbytes, _MIN_DEAD_BYTES)

    def _release_finished(self) -> None:
        while self._in_use and self._in_use[0][0].is_reached():
            self._in_use.popleft()

    def _free_dead(self) -> None:
        with self._lock:
            self._release_finished()
            dead = [self._deferred_frees.popleft() for _ in range(len(self._deferred_frees))]
            self._dead_bytes = 0
        check(cu.cuCtxSynchronize())
        for address, _ in dead:
            self._free(address, 0)
        check(cu.cuStreamSynchronize(0))
