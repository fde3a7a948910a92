"""Lists of steps, which _executor.c runs. Where that is not built, Python runs them."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple, NoReturn, TypeAlias

from convengine._support.caching import cached
from convengine._support.extensions import optional_extension
from convengine.errors import ArgumentError, BackendError, DeviceError, OutOfMemoryError
from convengine.ir.roles import ROLES, SLOTS, Operands

extension = optional_extension("convengine.executor._executor")

# A kernel's function of its operands, its workspace and a stream.
Run: TypeAlias = Callable[[Operands, int, int], None]
# A slot with an offset in bytes. The slot is a name in `roles.SLOTS`, or the number of one of a graph's own
# tensors, or None for the start of memory. So None with 0 is the null that absent tensors lie at.
Address: TypeAlias = tuple[str | int | None, int]

RUN_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)  # convengine_run.

_NULL: Address = None, 0
_SLOT_NUMBERS: dict[object, int] = {name: slot for slot, name in enumerate((*SLOTS, None))}
_AS_GIVEN: tuple[Address, ...] = tuple((name, 0) for name in SLOTS)
_pack_step = struct.Struct(f"3P{2 * len(SLOTS)}q").pack


class Status(IntEnum):
    """The kinds of status in convengine.h."""

    OK = 0
    BAD_ARGUMENT = 1
    OUT_OF_MEMORY = 2
    KERNEL_FAILED = 3
    DEVICE_FAILED = 4


_ERRORS: dict[int, type[Exception]] = {
    Status.BAD_ARGUMENT: ArgumentError,
    Status.OUT_OF_MEMORY: OutOfMemoryError,
    Status.DEVICE_FAILED: DeviceError,
}


def _raise(check: Callable[[int], object] | None, status: int) -> NoReturn:
    code, kind = divmod(status, 256)
    if check and code:
        check(code)
    raise _ERRORS.get(kind, BackendError)(f"a native kernel returned the status {kind}, with the code {code}")


_raise_unchecked = functools.partial(_raise, None)


class Native:
    """A `convengine_run` function with its context, which is a copy of bytes or an address.

    `check(code)` raises the error for a library's own code in a status. `needs` are kept alive with it.
    """

    def __init__(
        self,
        function: int,
        context: bytes | int,
        check: Callable[[int], object] | None = None,
        *needs: object,
    ) -> None:
        # Not a ctypes array, which the garbage collector would track, with a new type for each length.
        memory = bytearray(context + b"\0") if isinstance(context, bytes) else None
        self.function = function
        self.context = context if memory is None else ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.raise_for = functools.partial(_raise, check) if check else _raise_unchecked
        self._memory, self._needs = memory, needs

    def __call__(self, operands: Operands, workspace: int, stream: int) -> None:
        table = (ctypes.c_void_p * len(ROLES))(*operands)
        if status := RUN_FUNCTION(self.function)(self.context, table, workspace, stream):
            self.raise_for(status)


class _Step(NamedTuple):
    """One function of a list, with where its operands lie."""

    run: Run  # A Native, or a function in Python. Never a list.
    addresses: tuple[Address, ...]  # Of its operands and its workspace, in the list's table.
    needs: tuple[object, ...] = ()  # The owners of any that are fixed.


class StepList:
    """Steps that run one after another. It is a kernel's `run`, and one call of it releases the GIL once."""

    def __init__(self, steps: Iterable[_Step]) -> None:
        self._steps = tuple(steps)

    def on(self, addresses: Mapping[str, Address], *needs: object) -> StepList:
        """The same steps as part of a larger list, in whose table their operands and workspace lie there.

        `needs` are kept alive with them.
        """

        def moved(name: Any, offset: int) -> Address:
            if name is None:
                return name, offset
            outer, start = address = addresses.get(name, _NULL)
            return _NULL if address == _NULL else (outer, start + offset)

        return StepList(
            _Step(run, tuple(itertools.starmap(moved, own)), held + needs) for run, own, held in self._steps
        )

    @property
    def has_native(self) -> bool:
        """Whether the executor in C is built."""
        return extension is not None

    @property
    def python_steps(self) -> int:
        """How many of the steps need the GIL."""
        return sum(not (extension and isinstance(step.run, Native)) for step in self._steps)

    @cached
    def native(self) -> Native:
        """The whole list as one native function. It is there if `has_native`."""
        assert extension
        leaves = [run if isinstance(run, Native) else _trampoline(run) for run, *_ in self._steps]
        table = [struct.pack("q", len(leaves))]
        for leaf, step in zip(leaves, self._steps, strict=True):
            numbers = (number for name, offset in step.addresses for number in (_number(name), offset))
            table.append(_pack_step(leaf.function, leaf.context, id(leaf.raise_for), *numbers))
        return Native(extension.RUN_STEPS, b"".join(table), None, leaves, self._steps)

    def __call__(self, operands: Operands, workspace: int, stream: int, *numbered: int) -> None:
        """Runs the steps. `numbered` are the addresses of a graph's own tensors."""
        table = *operands, workspace, 0, *numbered
        if extension:
            native = self.native  # Another thread may be making one too, which would replace this.
            extension.run(native.context, table, stream)
            return
        for run, addresses, _ in self._steps:
            *own, own_workspace = (table[_number(name)] + offset for name, offset in addresses)
            run(Operands(*own), own_workspace, stream)


def _number(slot: str | int | None) -> int:
    return len(_SLOT_NUMBERS) + slot if isinstance(slot, int) else _SLOT_NUMBERS[slot]


def _trampoline(run: Run) -> Native:
    def call(addresses: Any, workspace: int, stream: int) -> None:
        run(tuple.__new__(Operands, addresses), workspace, stream)

    assert extension
    return Native(extension.RUN_PYTHON, id(call), None, call)


def native_run(
    function: int, context: bytes | int, check: Callable[[int], object] | None = None, *needs: object
) -> Run:
    """A kernel's `run` for the `convengine_run` function at that address, which then runs without the GIL.

    `context` is an address, or bytes of which the function gets a copy. `check(code)` raises the error for a
    library's own code in a status. `needs` are kept alive as long as the kernel is.
    """
    return chain(Native(function, context, check, *needs))


def chain(*runs: Run) -> StepList:
    """A kernel's `run` that takes those one after another, each with all of its operands and workspace."""
    if len(runs) == 1 and isinstance(runs[0], StepList):
        return runs[0]
    lists = (run._steps if isinstance(run, StepList) else [_Step(run, _AS_GIVEN)] for run in runs)
    return StepList(itertools.chain.from_iterable(lists))
