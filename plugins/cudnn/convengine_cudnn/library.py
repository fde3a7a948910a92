"""cuDNN 9's backend API, through ctypes: its own Python frontend is a 165 MB wheel."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from ctypes import c_int, c_int64, c_void_p
from typing import Any

from convengine.backend import BackendError, Handle, OutOfMemoryError, UnsupportedError, nvidia_library
from convengine_cudnn.constants import Attribute, Descriptor

_P = c_void_p
_CHECKED = {
    "Create": [_P],
    "SetStream": [_P, _P],
    "BackendCreateDescriptor": [c_int, _P],
    "BackendSetAttribute": [_P, c_int, c_int, c_int64, _P],
    "BackendGetAttribute": [_P, c_int, c_int, c_int64, _P, _P],
    "BackendFinalize": [_P],
    "BackendExecute": [_P, _P, _P],
}
_UNCHECKED: dict[str, tuple[Any, list[Any]]] = {
    "GetVersion": (ctypes.c_size_t, []),
    "GetCudartVersion": (ctypes.c_size_t, []),
    "GetErrorString": (ctypes.c_char_p, [c_int]),
    "GetLastErrorString": (None, [_P, ctypes.c_size_t]),
    "BackendDestroyDescriptor": (c_int, [_P]),
}
_ALLOCATION_FAILURES = 4003, 4004
_COMPILATION_FAILED = 4001
_MAX_MESSAGE = 200


class Library:
    """The loaded cuDNN, with its functions as attributes without their `cudnn` prefix."""

    def __init__(self, native: ctypes.CDLL) -> None:
        for name, (result, arguments) in ({n: (c_int, a) for n, a in _CHECKED.items()} | _UNCHECKED).items():
            function = getattr(native, f"cudnn{name}")
            function.restype, function.argtypes = result, arguments
            if name in _CHECKED:
                function.errcheck = self.check
            setattr(self, name, function)
        version = self.GetVersion()
        self.release = f"{version // 10000}.{version // 100 % 100}.{version % 100}"
        self.cuda: int = self.GetCudartVersion() // 1000  # The major version that it was built for.

    def __getattr__(self, name: str) -> Any:  # Tells type checkers that `__init__` sets the functions.
        raise AttributeError(name)

    def _error_for(self, status: int) -> Exception:
        detail = ctypes.create_string_buffer(_MAX_MESSAGE)
        self.GetLastErrorString(detail, _MAX_MESSAGE)
        words = self.GetErrorString(status).decode(), *detail.value.decode(errors="replace").split()
        if status in _ALLOCATION_FAILURES:
            return OutOfMemoryError(" ".join(words))
        # Heuristics list configs that turn out not to work, and report that in any of these ways.
        declined = status // 1000 in (2, 3) or status == _COMPILATION_FAILED
        return (UnsupportedError if declined else BackendError)(" ".join(words))

    def check(self, status: int, *_call: object) -> int:
        """Raises the exception for a status that is not success."""
        if status:
            raise self._error_for(status)
        return status

    def create(self, kind: Descriptor, *needs: object) -> Handle:
        """A descriptor with no attributes yet, which keeps `needs` alive."""
        pointer = c_void_p()
        self.BackendCreateDescriptor(kind, ctypes.byref(pointer))
        return Handle(pointer, self.BackendDestroyDescriptor, *needs)

    def make(self, kind: Descriptor, attributes: Mapping[Attribute, Any]) -> Handle:
        """A finalized descriptor, which keeps alive those among its attributes. A list is many values."""
        descriptor = self.create(kind, *attributes.values())
        for (code, of_type), value in attributes.items():
            values = [
                getattr(v, "_as_parameter_", v) for v in (value if isinstance(value, list) else [value])
            ]
            if values:
                array = (of_type.ctype * len(values))(*values)
                self.BackendSetAttribute(descriptor, code, of_type.code, len(values), array)
        self.BackendFinalize(descriptor)
        return descriptor

    def numbers(self, descriptor: Handle, attribute: Attribute, most: int = 1) -> list[int]:
        """Reads up to `most` values of a numeric attribute."""
        return self._get(descriptor, attribute, (attribute[1].ctype * most)())

    def descriptors(
        self, descriptor: Handle, attribute: Attribute, kind: Descriptor, most: int
    ) -> list[Handle]:
        """Reads up to `most` descriptors of an attribute. cuDNN fills in empty ones that the caller makes."""
        if not most:
            return []
        empty = [self.create(kind, descriptor) for _ in range(most)]
        filled = self._get(descriptor, attribute, (c_void_p * most)(*(b._as_parameter_ for b in empty)))
        return empty[: len(filled)]

    def count(self, descriptor: Handle, attribute: Attribute) -> int:
        """The number of values that an attribute has."""
        count = c_int64()
        self.BackendGetAttribute(descriptor, attribute[0], attribute[1].code, 0, ctypes.byref(count), None)
        return count.value

    def _get(self, descriptor: Handle, attribute: Attribute, array: ctypes.Array[Any]) -> list[int]:
        count = c_int64()
        self.BackendGetAttribute(
            descriptor, attribute[0], attribute[1].code, len(array), ctypes.byref(count), array
        )
        return list(array[: count.value])


@functools.cache
def library() -> Library:
    """Loads cuDNN, once."""
    return Library(nvidia_library("cudnn"))
