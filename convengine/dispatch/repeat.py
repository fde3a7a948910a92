"""Runs a settled launch again from bare addresses, for a host that owns the arrays and orders their work."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence

from convengine.executor import chain
from convengine.ir.roles import Operands
from convengine.ir.tensor import SCRATCH_ALIGNMENT, align_scratch
from convengine.plugin_api.kernel import Kernel
from convengine.runtimes import Runtime

MAX_SCRATCH_BYTES = 2**27  # A kernel that needs more is long enough for the host to allocate it each time.
_STREAMS = 64  # Those that keep their scratch.


class _Scratch:
    """The scratch that a stream's repeats share. It only grows."""

    def __init__(self, runtime: Runtime, stream: int) -> None:
        self._runtime, self._stream = runtime, stream
        self._owner: object = None
        self.address = self.nbytes = 0
        self.lock = threading.Lock()  # Two threads must not mix their steps on one stream.

    def reserve(self, nbytes: int) -> None:
        """Makes it at least that large."""
        with self.lock, self._runtime.activate():
            if nbytes > self.nbytes:
                # Not private, since the stream may be gone when this is freed.
                self._owner, start = self._runtime.allocate(nbytes + SCRATCH_ALIGNMENT, self._stream)
                self.address, self.nbytes = align_scratch(start), nbytes


_scratch_of = functools.lru_cache(_STREAMS)(_Scratch)


class Repeat:
    """A call with two inputs and `out`, on one stream. It checks nothing of its arrays.

    `by_role` puts a call's addresses in the order of Operands. `updates` are as a FastPath's.
    """

    def __init__(
        self,
        kernel: Kernel,
        runtime: Runtime,
        stream: int,
        by_role: Callable[[Sequence[int]], Operands],
        updates: Sequence[Callable[[], object]],
    ) -> None:
        self._run, self._kernel = chain(runtime.activating(chain(kernel.run))), kernel
        self._stream, self._by_role, self._updates = stream, by_role, updates
        self._scratch = _scratch_of(runtime, stream)
        self._scratch.reserve(kernel.workspace_bytes)

    def __call__(self, first: int, second: int, out: int) -> bool:
        """Whether it has run. If not, the call is for the dispatcher, which also deals with any error."""
        try:
            for update in self._updates:
                update()
            with self._scratch.lock:
                self._run(
                    self._by_role((first, second, 0, 0, out, 0, 0)), self._scratch.address, self._stream
                )
        except Exception:
            return False
        return True
