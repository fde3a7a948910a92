"""Orders a call's work on a GPU with that of its arrays' libraries."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from convengine.arrays import ArrayAdapter, adapters
from convengine.arrays.protocols import has_only_cuda_interface, producers_stream
from convengine.runtimes import Runtime


def are_of_one_library(adapter: ArrayAdapter, arrays: Iterable[Any]) -> bool:
    """Whether that library owns all the arrays, and reuses memory in the order of its streams."""
    return adapter.orders_reuse and all(
        adapters[type(array)] is adapter and not has_only_cuda_interface(array) for array in arrays
    )


def other_libraries_streams(arrays: Sequence[Any]) -> set[int]:
    """The current streams of the arrays' libraries, other than the first array's.

    Libraries that are read through DLPack are left out, since that protocol orders their work itself.
    """
    found = [(adapters[type(array)], array) for array in arrays]
    return {each.current_stream(a) for each, a in found if each is not found[0][0] and each.orders_reuse}


def hold_producers(runtime: Runtime, arrays: Iterable[Any], stream: int) -> None:
    """Has each stream that an array's CUDA array interface names wait for the work now on `stream`."""
    for producer in set(filter(None, map(producers_stream, arrays))):
        runtime.order(stream, producer)
