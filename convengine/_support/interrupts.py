"""Keeps Ctrl-C from being lost while a problem is planned.

Python drops what a finalizer raises, and a contest frees hundreds of native objects. ctypes and pydantic turn
an interrupt into an error of their own, for which a candidate would be blamed.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator

_state = threading.local()


def _note_and_raise(*_signal: object) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _state.interrupted = True
    raise KeyboardInterrupt


def raise_if_interrupted() -> None:
    """Raises KeyboardInterrupt if Ctrl-C was pressed inside the current `keeping_interrupts` block."""
    if getattr(_state, "interrupted", False) and getattr(_state, "watching", False):
        raise KeyboardInterrupt


@contextlib.contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Makes a Ctrl-C inside the block come out as KeyboardInterrupt, even if code there swallows it.

    It does nothing outside the main thread, or if the application has a SIGINT handler of its own.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        _state.interrupted, _state.watching = False, True
        signal.signal(signal.SIGINT, _note_and_raise)
        yield
    except Exception:
        raise_if_interrupted()
        raise
    else:
        raise_if_interrupted()
    finally:
        _state.watching = False
        signal.signal(signal.SIGINT, signal.default_int_handler)
