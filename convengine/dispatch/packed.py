"""Constant weights, and the transformed copies that kernels keep of them."""

from __future__ import annotations

import itertools
import operator
import weakref
from typing import Any, NoReturn

from convengine.arrays import ArrayAdapter, register_array_adapter
from convengine.arrays.adapter import FastReader, Inspected, Located
from convengine.dispatch.realignment import realigning
from convengine.errors import ArgumentTypeError, CaptureError
from convengine.ir.encoding import weight_bits
from convengine.ir.tensor import Described, DType, TensorSpec, align_scratch, dense_strides, scratch_spec
from convengine.plugin_api.kernel import Kernel, Operands, Packing
from convengine.runtimes import Elementwise, Runtime, runtime_for

_serial_numbers = itertools.count()
_forms: weakref.WeakValueDictionary[str, PackedForm] = weakref.WeakValueDictionary()


class PackedForm:
    """Stands for one packing while kernels use it. When the last of them lets go, its copies are freed."""

    def __init__(self) -> None:
        # Copies are kept under this, so those of a form that is dying are never taken for a new one's.
        self.key = next(_serial_numbers)
        self.holders: weakref.WeakSet[PackedWeights] = weakref.WeakSet()

    @classmethod
    def of(cls, packing: Packing | None) -> PackedForm | None:
        """The form that all packings with this one's key share."""
        return (_forms.get(packing.key) or _forms.setdefault(packing.key, cls())) if packing else None

    def __del__(self) -> None:
        for weights in self.holders:
            weights._copies.pop(self.key, None)


class PackedWeights(Described):
    """A snapshot that `Engine.prepack` makes. It stands wherever `w` does, in any engine."""

    def __init__(self, adapter: ArrayAdapter, source: TensorSpec, address: int, stream: int) -> None:
        self._adapter = adapter
        strides = dense_strides(source.shape, source.axis_order)
        self._spec = TensorSpec(source.shape, source.dtype, source.device, strides)
        self._key = repr(self._spec)  # Strings remember their hash.
        self._bits = 8
        # The stream whose order guards the reuse of all its memory, if there is one.
        self._home_stream = stream if adapter.orders_reuse else None
        self._copies: dict[int, tuple[object, int]] = {}
        runtime = runtime_for(source.device)
        with runtime.activate():
            self._owner, self._address = self._allocate(self._spec.span_bytes, runtime, stream)
            if source.size:
                misaligned = {"x": source} if address % source.dtype.itemsize else {}
                copy = realigning(Kernel(runtime.build(Elementwise(self._spec, source))), misaligned, runtime)
                _room, start = (
                    self._allocate(copy.workspace_bytes, runtime, stream) if misaligned else (None, 0)
                )
                copy.run(Operands(address, 0, self._address), start, stream)
            runtime.synchronize(stream)  # So that any stream may read it.
            if source.dtype is DType.INT8 and source.size:
                self._bits = weight_bits(runtime.download(self._address, source.size, stream).view("int8"))
                self._key += f" {self._bits}"
        self._label = self._key, self._home_stream

    def __deepcopy__(self, memo: object) -> PackedWeights:
        return self  # It never changes.

    def __copy__(self) -> PackedWeights:
        return self

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(f"{self!r} cannot be pickled; expected the plain weights, to prepack again")

    def _packed(self, packing: Packing, form: PackedForm, runtime: Runtime, stream: int) -> int:
        """The address of the copy that `packing` describes. It is made once, and lives with `form`."""
        copy = self._copies.get(form.key)
        if copy is None:
            copy = self._allocate(packing.nbytes, runtime, stream)
            packing.run(self._address, copy[1], stream)
            runtime.synchronize(stream)
            form.holders.add(self)
            copy = self._copies.setdefault(form.key, copy)
        return copy[1]

    def _allocate(self, nbytes: int, runtime: Runtime, stream: int) -> tuple[object, int]:
        if runtime.is_capturing(stream):
            raise CaptureError("weights cannot be packed while a CUDA graph is being captured. Warm up first")
        owner, address = self._adapter.factory(scratch_spec(nbytes, self.device))(stream)
        if stream != self._home_stream:
            self._home_stream, self._label = None, (self._key, None)
        return owner, align_scratch(address)


class _PackedAdapter(ArrayAdapter):
    """Lets a call read PackedWeights as it reads any array."""

    def empty(self, spec: TensorSpec, stream: int) -> Any:
        raise ArgumentTypeError("prepacked weights can stand only for w")

    def locate(self, array: PackedWeights, stream: int) -> Located:
        return array._address, array._key, array

    def inspect(self, array: PackedWeights, stream: int) -> Inspected:
        return Inspected(array._spec, writable=False)

    def _fast_reader(self, array_type: type) -> FastReader:
        return FastReader(operator.attrgetter("_label"), "_address")


register_array_adapter(PackedWeights, _PackedAdapter())
