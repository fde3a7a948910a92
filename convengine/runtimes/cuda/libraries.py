"""Loads NVIDIA's libraries, and says what to install where one is missing. It needs no GPU."""

from __future__ import annotations

import ctypes
import importlib.metadata

from convengine.errors import UnavailableError

BINDINGS_HINT = 'install the cuda extra: pip install ".[cuda]" in a clone of convengine'
FIRST_DRIVERS = {12: 525, 13: 580}  # By CUDA's major version.

_FIRST_PATHFINDER = 1, 7  # That knows cuDNN.


def installed_version(package: str) -> str | None:
    """The version of an installed distribution, or None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def cudnn_wheels() -> list[int]:
    """The major version of CUDA that each installed cuDNN wheel is for."""
    return [major for major in FIRST_DRIVERS if installed_version(f"nvidia-cudnn-cu{major}")]


def libraries_hint() -> str:
    """Advice on how to install NVIDIA's libraries, for an error message.

    It never names the extra that would overwrite the cuDNN of a framework.
    """
    if wheels := cudnn_wheels():
        return f'pip install ".[cuda{wheels[0]}]" in a clone of convengine'
    return 'in a clone of convengine, pip install ".[cuda13]", or ".[cuda12]" for a driver older than 580'


def nvidia_library(name: str) -> ctypes.CDLL:
    """Loads a library such as "cudnn": the copy that a framework uses, else a wheel's or the system's.

    Raises UnavailableError, saying what to install, if there is none.
    """
    try:
        from cuda import pathfinder
    except ImportError as error:
        raise UnavailableError(f"cuda-pathfinder is missing; {BINDINGS_HINT}") from error
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (OSError, RuntimeError, ValueError) as error:
        if tuple(map(int, pathfinder.__version__.split(".")[:2])) < _FIRST_PATHFINDER:
            raise UnavailableError(
                f"cuda-pathfinder {pathfinder.__version__} cannot find lib{name}; "
                'pip install "cuda-pathfinder>=1.7"'
            ) from error
        cause = str(error).partition("\n")[0]
        raise UnavailableError(f"lib{name} cannot be loaded ({cause}); {libraries_hint()}") from error
