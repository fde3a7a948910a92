"""Imports the C extension modules, any of which an install may lack."""

import ctypes
import importlib
from types import ModuleType
from typing import Any


def optional_extension(name: str) -> ModuleType | None:
    """The compiled module, or None if the package was installed without a C compiler."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def address_of(native: Any) -> int:
    """The address of a function that ctypes has loaded, or of a Handle's object, for C to use."""
    return ctypes.cast(native, ctypes.c_void_p).value or 0
