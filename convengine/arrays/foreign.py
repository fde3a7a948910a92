"""The adapter for libraries that have none of their own."""

from __future__ import annotations

from typing import Any

from convengine.arrays.adapter import ArrayAdapter, Factory, Located
from convengine.arrays.array import Array
from convengine.ir.tensor import TensorSpec
from convengine.runtimes import runtime_for


class ForeignAdapter(ArrayAdapter):
    """The adapter for any library without its own: results are Arrays, in memory from the runtime."""

    def empty(self, spec: TensorSpec, stream: int) -> Array:
        return Array(spec, stream)

    def locate(self, array: Any, stream: int) -> Located:
        if isinstance(array, Array):  # Our own need no trip through DLPack.
            array._await_values(stream)
            return array._address, array._spec, array
        return super().locate(array, stream)

    def factory(self, spec: TensorSpec, private: bool = False) -> Factory:
        runtime, nbytes = runtime_for(spec.device), spec.span_bytes

        def make(stream: int) -> tuple[Any, int]:
            if private:
                return runtime.allocate(nbytes, stream, private=True)
            array = self.empty(spec, stream)
            return array, array._address

        return make

    def mark_written(self, array: Any, stream: int) -> None:
        if isinstance(array, Array):
            array._written = array._runtime.mark(stream)
