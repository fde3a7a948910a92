"""The engines that follow PyTorch's own switches for TF32 and determinism."""

from __future__ import annotations

import functools

import torch

from convengine.api import default_engine
from convengine.engine import Engine, numbered_engines
from convengine.errors import ArgumentTypeError, ConvEngineError

# All that `engine_for` reads of PyTorch's.
SWITCHES = (
    torch._C._get_deterministic_algorithms,
    torch._C._get_cudnn_deterministic,
    functools.partial(torch._C._get_fp32_precision_getter, "cuda", "conv"),
)


def require_engine(engine: object) -> None:
    """Raises ArgumentTypeError unless `engine` is an Engine or None."""
    if engine is not None and not isinstance(engine, Engine):
        raise ArgumentTypeError(f"engine is {engine!r}; expected a convengine.Engine or None")


def engine_numbered(number: int) -> Engine | None:
    """The engine that a compiled graph names. 0 stands for none."""
    engine = numbered_engines.get(number)
    if number and engine is None:
        raise ConvEngineError(
            "this graph was compiled for an engine that is gone; expected it to be kept alive"
        )
    return engine


def gpu_switches() -> tuple[object, ...]:
    """The switches of PyTorch's that decide how a GPU computes a graph."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul"), *(read() for read in SWITCHES)


def engine_for(tensor: torch.Tensor, is_filter: bool = False) -> Engine:
    """The default engine, or its variant for PyTorch's TF32 and determinism switches and signal filters.

    A precision of "strict" is never relaxed.
    """
    default = default_engine()
    config = default.config
    precision, deterministic = (
        config.precision,
        config.deterministic or torch._C._get_deterministic_algorithms(),
    )
    if tensor.is_cuda:
        deterministic = deterministic or torch._C._get_cudnn_deterministic()
        if precision != "strict" and tensor.dtype is torch.float32:
            precision = (
                "tf32" if torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32" else "standard"
            )
    return default._variant(precision, deterministic, is_filter)
