"""What it takes to run CUDA source of one's own. Importing this loads no CUDA library."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, TypeAlias

# Takes the kernel's one parameter, a struct, and the stream.
Launcher: TypeAlias = Callable[[bytes, int], None]


class Source(NamedTuple):
    """A .cu file of a package, with macros. It may include that package's .cuh files, and the runtime's."""

    package: str
    file: str
    defines: tuple[str, ...] = ()

    @classmethod
    def of(cls, package: str, file: str, **defines: object) -> Source:
        """A tuple becomes a list with commas, as for a template's arguments."""
        return cls(package, file, tuple(f"{name}={_spell(value)}" for name, value in defines.items()))


def _spell(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_spell, value))
    return str(int(value) if isinstance(value, bool) else value)


class Function(NamedTuple):
    resident_blocks: int  # How many blocks the GPU runs at once.
    launcher: Callable[[int], Launcher]  # For a number of blocks.


class Gpu(Protocol):
    compiler: str
    driver: tuple[int, int]  # The newest CUDA that the driver supports, such as (13, 0).
    capability: int  # 90 for sm_90.
    processors: int
    shared_bytes: int  # The most that one block can have.

    def load(
        self, source: Source, name: str, threads: int, shared_bytes: int = 0, rivals: Iterable[Source] = ()
    ) -> Function:
        """The kernel `name`, which must call `await_earlier_kernels()` before it touches global memory.

        It is compiled on first use and kept on disk. `rivals` are likely to be loaded next.
        """
