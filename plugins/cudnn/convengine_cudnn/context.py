"""cuDNN's handles, each of which only one thread at a time may use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from convengine.backend import Handle, optional_extension
from convengine_cudnn.constants import GRAPH_HANDLE, PLAN_HANDLE, Attribute, Descriptor
from convengine_cudnn.library import library

extension = optional_extension(f"{__package__}._execute")


def _new_handle() -> ctypes.c_void_p:
    """Creates a handle for the current device.

    None is ever destroyed, because that synchronizes the device and would break a graph capture.
    """
    handle = ctypes.c_void_p()
    library().Create(ctypes.byref(handle))
    return handle


class Target(NamedTuple):
    """The GPU that descriptors are made for, as the attributes that name it in each kind of descriptor."""

    attributes: Mapping[Descriptor, Mapping[Attribute, Any]]

    def make(self, kind: Descriptor, attributes: Mapping[Attribute, Any]) -> Handle:
        """A finalized descriptor for this GPU."""
        return library().make(kind, {**self.attributes.get(kind, {}), **attributes})


class Context:
    """cuDNN's state for one device. All plans run on one handle, under a lock that plans need anyway."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.native_lock = extension and extension.new_lock()  # _execute.c uses this instead of `lock`.
        self.handle = _new_handle()
        self.stream = ctypes.c_void_p()  # The stream that the handle is set to.
        self._idle: list[ctypes.c_void_p] = []

    @contextlib.contextmanager
    def building(self) -> Iterator[Target]:
        """Lends a Target with a separate handle, so that no launch waits while a plan compiles."""
        try:
            handle = self._idle.pop()
        except IndexError:
            handle = _new_handle()
        try:
            yield Target({Descriptor.GRAPH: {GRAPH_HANDLE: handle}, Descriptor.PLAN: {PLAN_HANDLE: handle}})
        finally:
            self._idle.append(handle)


@functools.cache
def context_for(device: str) -> Context:
    """The one Context of a device."""
    return Context()
