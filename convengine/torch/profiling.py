"""Calls the engine so that `torch.profiler` sees it."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from convengine.engine import Engine
from convengine.ir.problem import Kind


def call(
    engine: Engine,
    kind: Kind,
    options: tuple[Any, ...],
    first: Any,
    second: Any,
    bias: Any = None,
    side_input: Any = None,
) -> Tensor:
    """Runs one pass, which a profile shows as `convengine::<pass>` with the shapes of its inputs."""
    arrays = first, second, bias, side_input, None
    if not profiler._is_profiler_enabled:
        return engine._call(kind, arrays, None, options)  # type: ignore[no-any-return]
    with _RecordFunctionFast(f"convengine::{kind}", [each for each in arrays if isinstance(each, Tensor)]):
        return engine._call(kind, arrays, None, options)  # type: ignore[no-any-return]
