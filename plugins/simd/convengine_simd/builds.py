"""Chooses among the compiled modules, of which there is one for each instruction set and precision."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from typing import Protocol, cast

from convengine.backend import DType, UnavailableError

INSTRUCTION_SETS = "avx512", "avx2", "portable"  # The fastest first.


class Build(Protocol):
    """The interface of one compiled module, which module.c defines."""

    LANES: int
    MAX_VECTORS: int
    RUN: int  # The addresses of its two kernels.
    PACK: int

    def __hash__(self) -> int: ...
    def needs(self, conv: bytes, /) -> tuple[int, int, int, int]:
        """For an encoded descriptor: the workspace, packed and per-thread bytes, and the tasks."""

    def threads(self) -> int:
        """The number of threads that a parallel region would have."""

    def support(self) -> dict[str, bool]:
        """Whether this processor can run each of the x86 builds."""


def _name(instruction_set: str, dtype: DType) -> str:
    return f"{__package__}._{instruction_set}_{8 * dtype.accumulator.itemsize}"


@functools.cache
def load(instruction_set: str, dtype: DType = DType.FLOAT32) -> Build:
    """Imports the module for an instruction set and for the precision that `dtype` is summed in."""
    try:
        return cast(Build, importlib.import_module(_name(instruction_set, dtype)))
    except ImportError as error:
        raise UnavailableError(
            f"its kernels cannot be loaded ({error}). Install convengine again where there is a C compiler "
            "with OpenMP, such as gcc"
        ) from error


@functools.cache
def usable_instruction_sets() -> list[str]:
    """The instruction sets that were built and that this processor has, the fastest first.

    It loads only the portable module, since loading another could run an illegal instruction.
    """
    supported = load("portable").support()
    return [
        name
        for name in INSTRUCTION_SETS
        if supported.get(name, True) and all(importlib.util.find_spec(_name(name, dtype)) for dtype in DType)
    ]
