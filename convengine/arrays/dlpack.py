"""DLPack's structures, as they lie in a capsule."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

from convengine.errors import ArgumentTypeError

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
TYPE_CODES = {name: code for code, name in TYPE_NAMES.items()}
_READ_ONLY, _COPIED = 1, 2


class Tensor(ctypes.Structure):
    """DLPack's `DLTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_index", c_int32),
        ("rank", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLPack's `DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: object) -> tuple[Tensor, bool]:
    """The tensor in a capsule, valid while the capsule lives, and whether it is read-only or a copy."""
    name = _name(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_pointer(capsule, name)), False
    if name != b"dltensor_versioned":
        raise ArgumentTypeError(f"__dlpack__ gave a capsule named {name!r}; expected an unused DLPack one")
    managed = _Versioned.from_address(_pointer(capsule, name))
    if managed.major != 1:
        raise ArgumentTypeError(f"__dlpack__ gave DLPack version {managed.major}; expected version 1")
    return managed.tensor, bool(managed.flags & (_READ_ONLY | _COPIED))


def mark_copied(capsule: object) -> None:
    """Tells the consumer that the tensor is its own copy. Only a versioned capsule can say so."""
    if (name := _name(capsule)) == b"dltensor_versioned":
        _Versioned.from_address(_pointer(capsule, name)).flags |= _COPIED
