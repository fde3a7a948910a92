"""Finds a call's array addresses and its cache key, which covers everything else about the call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from pickle import dumps
from typing import Any, TypeAlias

from convengine._support.extensions import optional_extension
from convengine.arrays import adapters, fast_readers
from convengine.dispatch.request import naming
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.ir.arguments import argument_names
from convengine.ir.problem import Kind
from convengine.runtimes import thread_count

# The key, the arrays' addresses, what keeps those valid, and the stream.
Identity: TypeAlias = tuple[Hashable, tuple[int, ...], object, int]

_ABSENT = 0, None, None


def identify_in_python(kind: Kind, arrays: Sequence[Any], stream: int | None, options: object) -> Identity:
    """A call's Identity, for arrays of any library.

    Without a `stream`, it takes the current stream of the first array's library.
    """
    first, second, *optional = arrays
    if stream is None:
        stream = adapters[type(first)].current_stream(first)
    try:
        located = [adapters[type(first)].locate(first, stream), adapters[type(second)].locate(second, stream)]
        located += [_ABSENT if a is None else adapters[type(a)].locate(a, stream) for a in optional]
    except (ArgumentError, ArgumentTypeError):
        for position, (name, array) in enumerate(zip(argument_names(kind), arrays, strict=True)):
            if array is not None or position < 2:
                with naming(name):
                    adapters[type(array)].locate(array, stream)
        raise
    try:
        # The quickest key that takes lists and tells 2.0 and True from 2 and 1. It is never loaded.
        options_key: Hashable = dumps(options)
    except Exception:
        options_key = repr(options)
    addresses, keys, _ = zip(*located, strict=True)
    return (kind, keys, options_key, thread_count()), addresses, located, stream


extension = optional_extension("convengine.dispatch._fast_path")
identify: Callable[[Kind, Sequence[Any], int | None, object], Identity] = (
    functools.partial(extension.identify, fast_readers, thread_count, identify_in_python)
    if extension
    else identify_in_python
)
