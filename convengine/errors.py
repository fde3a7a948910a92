"""Every error and warning that convengine raises."""

import difflib
from collections.abc import Iterable


class ConvEngineError(Exception):
    """The base of all convengine's errors."""


class ArgumentError(ConvEngineError, ValueError):
    """An argument has a value that the operation cannot take."""


class ArgumentTypeError(ConvEngineError, TypeError):
    """An argument is of the wrong kind, or holds the wrong type of element."""


class ConfigError(ConvEngineError, ValueError):
    """A config, or another file that the user wrote, cannot be understood."""


class UnsupportedError(ConvEngineError):
    """A valid problem cannot be computed. From an engine, the message has each backend's reason."""


class UnavailableError(UnsupportedError):
    """A library, driver or device is missing. The message says how to get it."""


class CacheMissError(ConvEngineError):
    """`selection = "cached_only"`, and no selection is stored for the problem."""


class CaptureError(ConvEngineError, RuntimeError):
    """The call needs work that cannot be done while a CUDA graph is being captured."""


class OutOfMemoryError(ConvEngineError, MemoryError):
    """A result or scratch could not be allocated."""


class BackendError(ConvEngineError, RuntimeError):
    """A kernel failed while it ran."""


class DeviceError(ConvEngineError, RuntimeError):
    """The device itself failed, so trying another candidate cannot help."""


class AllocatorError(DeviceError, ValueError):
    """The caller's allocator raised, or returned something that cannot serve as scratch."""


class StoreError(ConvEngineError):
    """The selection file cannot be used. Engines turn this into one warning."""


class ConvEngineWarning(UserWarning):
    """Something went wrong that costs time, but never a result."""


def nearest_known(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likeliest correction, then all the choices."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Known: {', '.join(choices)}."
