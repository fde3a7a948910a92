"""The part of a backend's fingerprint that follows its source code."""

from __future__ import annotations

import functools
import hashlib
import importlib
import re
from importlib import resources
from pathlib import Path

from convengine.errors import ArgumentError

_SUFFIXES = ".py", ".c", ".h", ".cu", ".cuh"
_DIGEST = re.compile(r"sources [0-9a-f]{12}")
_RELEASED = "revision 1"  # What stands in its place in released selections, whose kernels are still today's.


@functools.cache
def source_digest(*packages: str) -> str:
    """Text for a fingerprint that changes with any source file of those packages."""
    digest = hashlib.sha256()
    for package in packages:
        if not hasattr(importlib.import_module(package), "__path__"):
            raise ArgumentError(f"{package!r} is a single module; expected a package")
        folder = Path(str(resources.files(package)))
        for path in sorted(path for path in folder.rglob("*") if path.suffix in _SUFFIXES):
            digest.update(bytes(path.relative_to(folder)) + hashlib.sha256(path.read_bytes()).digest())
    return f"sources {digest.hexdigest()[:12]}"


def is_current(stored: str | None, present: str | None, any_sources: bool = False) -> bool:
    """Whether a stored fingerprint still holds. With `any_sources`, the two may differ in their digests."""
    if stored is None or present is None:
        return False
    if any_sources:
        stored = _DIGEST.sub(_RELEASED, stored)
    return stored in (present, _DIGEST.sub(_RELEASED, present))
