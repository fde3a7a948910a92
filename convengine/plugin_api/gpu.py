"""What it takes to run CUDA source of one's own. Importing this loads no CUDA library."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from convengine.executor import Run
from convengine.ir.roles import SLOTS, Operands


class Source(NamedTuple):
    """A .cu file of a package, with macros. It may include that package's .cuh files, and the runtime's."""

    package: str
    file: str
    defines: tuple[str, ...] = ()

    @classmethod
    def of(cls, package: str, file: str, **defines: object) -> Source:
        """The source with those macros. A tuple becomes a list with commas, as for a template's arguments."""
        return cls(package, file, tuple(f"{name}={_spell(value)}" for name, value in defines.items()))


def _spell(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_spell, value))
    return str(int(value) if isinstance(value, bool) else value)


class Launcher(ABC):
    """A CUDA kernel with its grid. The kernel has one parameter, a struct."""

    @abstractmethod
    def __call__(self, parameter: bytes, stream: int) -> None:
        """Launches the kernel on `stream`, with those bytes for its parameter."""

    def bind(self, roles: Sequence[str], constants: bytes = b"", *needs: object) -> Run:
        """A Kernel's `run`, which launches it with the addresses of `roles` followed by `constants`.

        A role is a field of Operands, or "workspace". `needs` are kept alive as long as the result is.
        """
        slots, pack = [SLOTS[role] for role in roles], struct.Struct(f"{len(roles)}Q").pack

        def run(operands: Operands, workspace: int, stream: int, _needs: object = needs) -> None:
            table = *operands, workspace
            self(pack(*(table[slot] for slot in slots)) + constants, stream)

        return run


class Function(NamedTuple):
    """A CUDA kernel that has been loaded."""

    resident_blocks: int  # How many blocks the GPU runs at once.
    # For a number of blocks and, from sm_90 on, optionally the number in each cluster.
    launcher: Callable[..., Launcher]


class Gpu(Protocol):
    """Describes one GPU, and compiles and loads kernels for it."""

    compiler: str
    driver: tuple[int, int]  # The newest CUDA that the driver supports, such as (13, 0).
    capability: int  # 90 for sm_90.
    processors: int
    shared_bytes: int  # The most that one block can have.

    def load(
        self, source: Source, name: str, threads: int, shared_bytes: int = 0, rivals: Iterable[Source] = ()
    ) -> Function:
        """The kernel `name`, which must call `await_earlier_kernels()` before it touches global memory.

        Only prepacked weights and their packed copy may be read sooner. It is compiled on first use and
        kept on disk. `rivals` are likely to be loaded next.
        """
