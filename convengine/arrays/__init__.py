"""Finds the adapter for each type of array."""

from __future__ import annotations

import sys

from convengine.arrays.adapter import ArrayAdapter, FastReader
from convengine.arrays.array import Array, to_device
from convengine.arrays.foreign import ForeignAdapter
from convengine.arrays.numpy import NumpyAdapter
from convengine.errors import ArgumentTypeError

__all__ = ["Array", "ArrayAdapter", "adapters", "fast_readers", "register_array_adapter", "to_device"]

_registered: dict[type, ArrayAdapter] = {NumpyAdapter.array_type: NumpyAdapter()}
_FOREIGN = ForeignAdapter()


class _Adapters(dict[type, ArrayAdapter]):
    """Adapters by exact type, filled as types are met."""

    def __missing__(self, array_type: type) -> ArrayAdapter:
        torch = sys.modules.get("torch")
        if torch and torch.Tensor not in _registered and issubclass(array_type, torch.Tensor):
            from convengine.arrays.torch import TorchAdapter

            _registered[torch.Tensor] = TorchAdapter()
        cupy = sys.modules.get("cupy")
        if cupy and cupy.ndarray not in _registered and issubclass(array_type, cupy.ndarray):
            from convengine.arrays.cupy import CupyAdapter

            _registered[cupy.ndarray] = CupyAdapter()
        adapter = next((_registered[base] for base in array_type.__mro__ if base in _registered), _FOREIGN)
        self[array_type] = adapter
        return adapter


class _FastReaders(dict[type, FastReader | None]):
    """The FastReader of each exact array type, or None if it has none, filled as types are met."""

    def __missing__(self, array_type: type) -> FastReader | None:
        return self.setdefault(array_type, adapters[array_type]._fast_reader(array_type))


adapters, fast_readers = _Adapters(), _FastReaders()


def register_array_adapter(array_type: type, adapter: ArrayAdapter) -> None:
    """Makes `adapter` serve `array_type` and its subclasses, so that results are of that library too."""
    if not isinstance(array_type, type):
        raise ArgumentTypeError(f"array_type is {array_type!r}; expected a class")
    if not isinstance(adapter, ArrayAdapter):
        raise ArgumentTypeError(f"adapter is {adapter!r}; expected an instance of convengine.ArrayAdapter")
    _registered[array_type] = adapter
    adapters.clear()
    fast_readers.clear()
