"""What every call pays for: its arrays' addresses, and a key for all else about it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from pickle import dumps
from typing import Any, TypeAlias

from convengine.arrays import adapters, shortcuts
from convengine.dispatch.request import naming
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.ir.arguments import argument_names
from convengine.ir.problem import Kind
from convengine.plugin_api.handle import optional_extension
from convengine.runtimes import thread_count

# The key, the five addresses, what keeps those valid, and the stream.
Identity: TypeAlias = tuple[Hashable, tuple[int, ...], object, int]

_ABSENT = 0, None, None


def identify_in_python(kind: Kind, arrays: Sequence[Any], stream: int | None, options: object) -> Identity:
    """Without a `stream`, it is the first array's current one."""
    first, second, bias, side_input, out = arrays
    if stream is None:
        stream = adapters[type(first)].current_stream(first)
    try:
        a = adapters[type(first)].locate(first, stream)
        b = adapters[type(second)].locate(second, stream)
        c = _ABSENT if bias is None else adapters[type(bias)].locate(bias, stream)
        d = _ABSENT if side_input is None else adapters[type(side_input)].locate(side_input, stream)
        e = _ABSENT if out is None else adapters[type(out)].locate(out, stream)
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
    key = kind, a[1], b[1], c[1], d[1], e[1], options_key, thread_count()
    return key, (a[0], b[0], c[0], d[0], e[0]), (a, b, c, d, e), stream


native = optional_extension("convengine.dispatch._fast_path")
identify: Callable[[Kind, Sequence[Any], int | None, object], Identity] = (
    functools.partial(native.identify, shortcuts, thread_count, identify_in_python)
    if native
    else identify_in_python
)
