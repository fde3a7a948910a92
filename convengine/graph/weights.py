"""A graph's convolution weights, which are held only in the forms that its kernels read."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine._support.locks import KeyedLock
from convengine.graph.tensors import placed
from convengine.ir.encoding import weight_bits
from convengine.ir.roles import PACKED
from convengine.ir.tensor import SCRATCH_ALIGNMENT, Layout, align_scratch, host_array
from convengine.plugin_api.kernel import Kernel, Packing
from convengine.runtimes import Runtime

_MIN_DROPPED_BYTES = 2**14
_MAX_DROPPED_SIZE = 2**24  # float32 holds each number up to this.


def layout_on(device: str) -> Layout:
    """That of a graph's plain weights."""
    return Layout.ROW_MAJOR if device == "cpu" else Layout.CHANNELS_LAST


class Copy:
    """One form of a convolution's weights. A kernel that reads it keeps it alive."""

    def __init__(self, owner: object, address: int) -> None:
        self._owner = owner
        self.address = address


class Weights:
    """One convolution's weights. Any number of threads may use it.

    On a CPU, the plain values are dropped once a kernel has packed them all unchanged, and are gathered from
    that copy if another kernel needs them. For a GPU they stay on the host, and are uploaded when needed.
    """

    def __init__(self, values: NDArray[Any], device: str) -> None:
        is_moved = layout_on(device) is Layout.CHANNELS_LAST
        values = np.require(np.moveaxis(values, 1, -1) if is_moved else values, requirements=["C", "A"])
        self._size, self._dtype, self._device = values.size, values.dtype, device
        self.bits = weight_bits(values) if values.dtype == np.int8 else 8
        self._kept = Copy(values, values.ctypes.data)
        self._kept_packing: tuple[Packing, Runtime] | None = None
        self._copies: weakref.WeakValueDictionary[str | None, Copy] = weakref.WeakValueDictionary()
        if device == "cpu":
            self._copies[None] = self._kept
        self._lock: KeyedLock[None] = KeyedLock()

    def for_kernel(self, kernel: Kernel, runtime: Runtime) -> dict[str, Copy]:
        """The copies that the kernel reads, by role."""
        with self._lock.hold(None):
            if not (packing := kernel.packing):
                return {"w": self._plain()}
            copies = {} if packing.is_all_it_reads else {"w": self._plain()}
            packed = self._copies.get(packing.key) or self._pack(packing, runtime)
            return copies | {PACKED: packed}

    def _pack(self, packing: Packing, runtime: Runtime) -> Copy:
        plain, packed = self._plain(), _new(packing.nbytes, runtime)
        packing.run(plain.address, packed.address, 0)
        runtime.synchronize(0)  # So that any stream may read it.
        self._copies[packing.key] = packed
        is_worth_it = self._device == "cpu" and (
            self._size * self._dtype.itemsize >= _MIN_DROPPED_BYTES and self._size <= _MAX_DROPPED_SIZE
        )
        if packing.is_verbatim and packing.is_all_it_reads and is_worth_it and self._dtype != np.int8:
            self._kept, self._kept_packing = packed, (packing, runtime)
        return packed

    def _plain(self) -> Copy:
        """On a CPU, packing the numbers from 1 up shows where each weight lies in the kept copy."""
        if plain := self._copies.get(None):
            return plain
        if self._device != "cpu":
            plain = self._copies[None] = Copy(
                *placed(host_array(self._kept.address, self._size, self._dtype), self._device)
            )
            return plain
        assert self._kept_packing
        (packing, runtime), dtype = self._kept_packing, self._dtype
        numbers, probe = np.arange(1, self._size + 1, dtype=dtype), _new(packing.nbytes, runtime)
        count = packing.nbytes // dtype.itemsize
        host_array(probe.address, count, dtype).fill(0)
        with runtime.activate():
            packing.run(numbers.ctypes.data, probe.address, 0)
        values = np.empty(self._size + 1, dtype)
        values[host_array(probe.address, count, dtype).astype(np.int32)] = host_array(
            self._kept.address, count, dtype
        )
        plain = self._copies[None] = Copy(values, values[1:].ctypes.data)
        return plain


def _new(nbytes: int, runtime: Runtime) -> Copy:
    owner, address = runtime.allocate(nbytes + SCRATCH_ALIGNMENT, 0)
    return Copy(owner, align_scratch(address))
