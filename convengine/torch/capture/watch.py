"""Notices any change to the weights that have been folded.

A tensor's version misses writes through `.data`. So each storage is marked copy-on-write, with no copy to
share it with. PyTorch clears that mark, and moves nothing, when it hands out a pointer that may write.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convengine.errors import CaptureError

_is_marked, _address = torch._C._is_cow_tensor, torch._C._data_address  # type: ignore[attr-defined]
_checksums: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_marking_numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_markings = itertools.count(1)
_latest_marking = 0


def _memory(storage: torch.UntypedStorage, start: int = 0, stop: int | None = None) -> Any:
    return (ctypes.c_char * ((stop or storage.nbytes()) - start)).from_address(storage.data_ptr() + start)


def _checksum(tensor: Tensor) -> int | None:
    """That of the tensor's storage, which is marked now. It is None if a write would not clear the mark."""
    global _latest_marking
    storage = tensor.untyped_storage()
    with _lock:
        if _is_marked(tensor) and storage in _checksums:
            return _checksums[storage]
        _checksums.pop(storage, None)
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise CaptureError(
                "a weight may have changed since the model's latest call, which cannot be checked while a "
                "CUDA graph is being captured. Call the model once just before the capture"
            )
        if not storage.resizable():  # NumPy or a file has this memory too.
            return None
        checksum = zlib.crc32(_memory(host := storage.cpu()))
        del host
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:  # Such as memory that processes share.
            return None
        _checksums[storage], _latest_marking = checksum, next(_markings)
        _marking_numbers[storage] = _latest_marking
        return checksum


def _state(tensor: Tensor) -> Any:
    """A value that changes if the tensor does. Without a mark, it is the tensor's own memory."""
    if (checksum := _checksum(tensor)) is not None:
        return checksum, _view(tensor)
    start = int(tensor.storage_offset())
    span = 1 + sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride(), strict=True))
    return _memory(tensor.untyped_storage(), start * tensor.itemsize, (start + span) * tensor.itemsize)


def can_watch(tensor: Tensor) -> bool:
    """Whether a Watch takes the tensor. Reading a GPU's memory in each call would stall its stream."""
    return tensor.is_cpu or (tensor.is_cuda and _checksum(tensor) is not None)


class Watch:
    """Remembers the values of some of a graph's inputs, and keeps none of them alive.

    `suspects` are the inputs that the graph may write. One that aliases a weight counts as changing it.
    """

    def __init__(self, inputs: Sequence[Any], indices: Sequence[int], suspects: Sequence[int] = ()) -> None:
        self._indices, self._suspects = indices, suspects
        states = (_state(inputs[index]) for index in indices)
        self._states = [each if isinstance(each, tuple) else bytearray(each) for each in states]
        self._seen: object = None
        self._places = [(_address(inputs[index]), _view(inputs[index])) for index in indices]
        self._markings, self.has_seen_access = self._markings_now(inputs), False
        # A vector that fills its storage has only one view of it.
        self._viewed = [
            i
            for i in indices
            if inputs[i].dim() > 1 or inputs[i].nbytes < inputs[i].untyped_storage().nbytes()
        ]
        self.compares_memory = any(isinstance(each, bytearray) for each in self._states)

    def changed(self, inputs: Sequence[Any]) -> set[int]:
        """The indices of the inputs that have other values now."""
        tensors = [inputs[index] for index in self._indices]
        addresses, written = [*map(_address, tensors)], {_address(inputs[index]) for index in self._suspects}
        if not written.isdisjoint(addresses):
            return {index for index in self._indices if _address(inputs[index]) in written}
        views = [_view(inputs[index]) for index in self._viewed]
        # The latest marking counts, since another Watch may have seen a write and marked the storage again.
        if self._seen == (_latest_marking, addresses, views) and all(map(_is_marked, tensors)):
            return set()
        # Whether anything may have taken a pointer that writes.
        self.has_seen_access |= not all(map(_is_marked, tensors)) or self._markings != self._markings_now(
            inputs
        )
        items = zip(self._indices, self._states, tensors, strict=True)
        changed = {index for index, state, tensor in items if state != _state(tensor)}
        self._seen = None if changed else (_latest_marking, addresses, views)
        return changed

    def have_moved(self, inputs: Sequence[Any]) -> bool:
        """Whether any of the inputs lies elsewhere now, whatever its values are."""
        return self._places != [(_address(inputs[index]), _view(inputs[index])) for index in self._indices]

    def _markings_now(self, inputs: Sequence[Any]) -> list[int | None]:
        return [_marking_numbers.get(inputs[index].untyped_storage()) for index in self._indices]


def _view(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.stride()
