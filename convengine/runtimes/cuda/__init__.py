"""The Runtime of NVIDIA GPUs, on cuda-python. This module imports it only when a GPU is asked for."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from convengine.errors import DeviceError, UnavailableError
from convengine.runtimes.cuda.libraries import BINDINGS_HINT

if TYPE_CHECKING:
    from convengine.runtimes.cuda.card import Card
    from convengine.runtimes.cuda.runtime import CudaRuntime

_cards: dict[int, Card] = {}
_runtimes: dict[int, CudaRuntime] = {}
_owner_pid: int | None = None


def require_bindings() -> None:
    """Raises unless cuda-python is there, and this process may use it."""
    if _owner_pid not in (None, os.getpid()):
        raise DeviceError("CUDA cannot be used after a fork; start the process with the 'spawn' method")
    if not _cards:
        try:
            import convengine.runtimes.cuda.driver  # noqa: F401
        except ImportError as error:
            raise UnavailableError(f"cuda-bindings is missing ({error}); {BINDINGS_HINT}") from error


def cuda_card(index: int) -> Card:
    """Describes a GPU without opening a context on it, which would take memory from whoever uses it."""
    global _owner_pid
    require_bindings()
    if index not in _cards:
        from convengine.runtimes.cuda.card import Card

        _cards.setdefault(index, Card(index))
        _owner_pid = os.getpid()
    return _cards[index]


def cuda_runtime(index: int) -> CudaRuntime:
    """The one Runtime of GPU `index`. The first call retains that GPU's primary context."""
    card = cuda_card(index)
    if index not in _runtimes:
        from convengine.runtimes.cuda.runtime import CudaRuntime

        _runtimes.setdefault(index, CudaRuntime(card))
    return _runtimes[index]


def gpu_names() -> list[str]:
    """The names of all the driver's GPUs, usable or not.

    Where there is none it gives "cuda:0", so that using that name reports what is missing.
    """
    try:
        require_bindings()
        from convengine.runtimes.cuda.driver import count_devices

        return [f"cuda:{index}" for index in range(max(count_devices(), 1))]
    except UnavailableError:
        return ["cuda:0"]
