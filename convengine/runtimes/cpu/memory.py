"""The host's memory, and how much of it is left."""

import contextlib
import re
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from convengine.errors import OutOfMemoryError

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")  # In a container, its own.


def host_bytes(nbytes: int) -> NDArray[np.uint8]:
    """Allocates uninitialised host memory, or raises OutOfMemoryError."""
    try:
        return np.empty(nbytes, np.uint8)
    except MemoryError as error:
        raise OutOfMemoryError(f"{nbytes} bytes do not fit in the host's memory") from error


def _number(path: Path, label: str = "") -> int:
    match = re.search(rf"^{label}\s*(\d+)", path.read_text(), re.MULTILINE)
    if not match:
        raise ValueError(f"{path} gives no number for {label!r}")
    return int(match[1])


def free_bytes() -> int:
    """The free memory of the machine or of the container, whichever is less.

    Cached files count as free.

    Linux grants more than this, and kills the process that writes to it.
    """
    free = sys.maxsize
    with contextlib.suppress(OSError, ValueError):
        free = 1024 * _number(_MEMINFO, "MemAvailable:")
    with contextlib.suppress(OSError, ValueError):
        held = sum(_number(_CGROUP / "memory.stat", label) for label in ("anon", "shmem"))
        free = min(free, _number(_CGROUP / "memory.max") - held)
    return free
