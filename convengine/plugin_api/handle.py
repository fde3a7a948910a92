"""Native objects, and who owns them."""

import ctypes
import os
import weakref
from collections.abc import Callable


class Handle:
    """Owns one native object, and stands for its pointer in calls through ctypes.

    `destroy(pointer)` is called once, when the handle is collected. `needs` are kept alive until then.
    """

    def __init__(
        self, pointer: ctypes.c_void_p, destroy: Callable[[ctypes.c_void_p], object], *needs: object
    ) -> None:
        self._as_parameter_ = pointer
        # Not at exit, when a daemon thread may still be inside the library.
        weakref.finalize(self, _release, destroy, pointer, os.getpid(), needs).atexit = False


def _release(
    destroy: Callable[[ctypes.c_void_p], object], pointer: ctypes.c_void_p, owner_pid: int, _needs: object
) -> None:
    if os.getpid() == owner_pid:  # A forked child must not free what the parent's driver owns.
        destroy(pointer)
