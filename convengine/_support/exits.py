"""Keeps a daemon thread from aborting the process as it exits.

CPython 3.11 and 3.12 end such a thread by unwinding its stack when it next wants the GIL. SciPy's transforms
(C++) then abort, and so does pydantic (Rust) if it has called back into Python.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator

_POLL_S = 0.001
_inside: list[int] = []  # Threads, each once for every block that it is in.
_exiting: int | None = None  # The thread that ends the interpreter.


@contextlib.contextmanager
def delaying_exit() -> Iterator[None]:
    """Makes the interpreter's exit wait for the block, which must be short.

    A thread that arrives after the exit has begun blocks for ever instead of entering.
    """
    thread = threading.get_ident()
    is_nested = thread in _inside
    try:
        _inside.append(thread)
        if is_nested or _exiting in (None, thread):
            yield
            return
    finally:
        _inside.remove(thread)
    threading.Event().wait()


class _AfterExitHandlers:
    """An exit handler whose destructor waits for the threads that are inside `delaying_exit`.

    `atexit` drops it only after the last handler has run, which matters because a handler may wait for a
    daemon thread's work.
    """

    was_called = False  # Forked workers drop their handlers without exiting.

    def __call__(self) -> None:
        self.was_called = True

    def __del__(self) -> None:
        global _exiting
        if self.was_called:
            _exiting = threading.get_ident()
            while set(_inside) - {_exiting}:
                time.sleep(_POLL_S)


def _forget_other_threads() -> None:
    _inside[:] = [thread for thread in _inside if thread == threading.get_ident()]


atexit.register(_AfterExitHandlers())
os.register_at_fork(after_in_child=_forget_other_threads)
