"""Every error and warning that convengine raises, and the wording that their messages share."""

import difflib
import re
import reprlib
from collections.abc import Iterable

_MAX_QUOTED = 200
_quoter = reprlib.Repr()
_quoter.maxstring = _quoter.maxother = _MAX_QUOTED
_quoter.maxlevel = 3
# Controls but the newline, the marks that reorder text, and halves of characters, which cannot be encoded.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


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
    """No selection is stored for the problem, and `selection = "cached_only"` forbids making one."""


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


def brief(value: object) -> str:
    """A value's repr, cut short, since a value from a file may be as long as the file."""
    return _quoter.repr(value)


def printable(text: object) -> str:
    """The text with "?" for each control character or other code that is unsafe to print."""
    return _UNPRINTABLE.sub("?", str(text))


def nearest_known(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likeliest correction, then all the choices."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name[:_MAX_QUOTED].lower(), choices, n=1, cutoff=0)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Known: {', '.join(choices)}."
