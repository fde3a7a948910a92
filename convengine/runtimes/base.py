"""What the engine needs from a device."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.executor import Run, StepList
from convengine.ir.roles import Operands
from convengine.ir.tensor import TensorSpec
from convengine.runtimes.graph_steps import GroupNorm
from convengine.runtimes.steps import Step


class StreamOrdered:
    """Owns private memory, which is freed in its stream's order as soon as this is dropped."""


class Runtime(ABC):
    """Memory, streams and the steps of rewrites on one device. The defaults suit a device without streams.

    Apart from `is_current` and `activate`, methods expect the device to be current.
    """

    device: str
    model: str  # Devices of one model share their selections.
    unit: str  # Names the hardware itself, alike in every process of one machine.
    fast_copies: bool  # Whether a copy can be cheap beside a convolution.
    compiles = False  # Whether building a kernel may run a compiler, on cores that the kernels do not need.
    # For an asynchronous device: about how long the host spends on dispatching a warm call,
    call_s = 0.0
    scratch_s = 0.0  # and how much longer if that needs scratch.
    is_current: Callable[[], bool]  # Whether this thread's work would go to this runtime.

    @abstractmethod
    def activate(self) -> AbstractContextManager[None]:
        """Makes this runtime current, and restores the thread's state afterwards."""

    @abstractmethod
    def allocate(self, nbytes: int, stream: int, private: bool = False) -> tuple[object, int]:
        """The owner and address of new memory. If `private`, only `stream` uses it, within one call."""

    @abstractmethod
    def build(self, step: Step) -> Run:
        """The kernel of one step. It raises UnsupportedError if the device cannot do that one."""

    @abstractmethod
    def download(self, address: int, nbytes: int, stream: int) -> NDArray[np.uint8]:
        """Copies `nbytes` at `address` to a new array on the host, and waits."""

    @abstractmethod
    def upload(self, address: int, data: NDArray[Any], stream: int) -> None:
        """Copies a contiguous array from the host, and waits."""

    @abstractmethod
    def fill(self, address: int, count: int, pattern: NDArray[Any], stream: int) -> None:
        """Writes `count` elements that repeat `pattern`, an array of unsigned integers."""

    @abstractmethod
    def count_matches(self, address: int, count: int, pattern: NDArray[Any], stream: int) -> int:
        """How many of `count` elements are still as `fill` would leave them."""

    @abstractmethod
    def gather(self, spec: TensorSpec, address: int, offsets: NDArray[np.int64], stream: int) -> NDArray[Any]:
        """The elements of a tensor at `offsets` from its first, on the host."""

    @abstractmethod
    def workspace_bytes(self, step: Step) -> int:
        """The scratch that the kernel of a graph's step, or of one for training, needs."""

    def fuses(self, norm: GroupNorm) -> bool:
        """Whether it has one kernel for the norm, which is faster than its statistics and a formula."""
        return False

    def helping(self) -> AbstractContextManager[None]:
        """Makes this runtime current on a worker thread, which must not disturb the callers' work."""
        return self.activate()

    def activating(self, steps: StepList) -> Run:
        """The steps as a function that any thread may call, since it makes this runtime current itself."""

        def run(operands: Operands, workspace: int, stream: int) -> None:
            with self.activate():
                steps(operands, workspace, stream)

        return run

    def readiness_test(self, stream: int) -> Callable[[], bool]:
        """A function that says whether this runtime is current, and `stream` is not being captured."""
        return lambda: self.is_current() and not self.is_capturing(stream)

    def require_free(self, nbytes: int) -> None:  # noqa: B027
        """Raises OutOfMemoryError if `allocate` would overcommit `nbytes`, so that writing them fails."""

    def waited_s(self, stream: int) -> float:
        """A running total of how long other work has kept this process from the device, or 0 if unknown."""
        return 0.0

    def measure(self, issue: Callable[[], object], expected_s: float, stream: int) -> tuple[float, float]:
        """The host's seconds for `issue()`, about `expected_s`, and the device's own for that work."""
        start = time.perf_counter()
        issue()
        elapsed_s = time.perf_counter() - start
        return elapsed_s, elapsed_s

    def synchronize(self, stream: int) -> None:  # noqa: B027
        """Waits for the work on `stream`."""

    def is_capturing(self, stream: int) -> bool:
        """Whether a graph is being captured on `stream`."""
        return False

    def mark(self, stream: int) -> object:
        """Records an event for the work that is now on `stream`. It stays valid after the stream is gone."""
        return None

    def wait(self, mark: object, stream: int) -> None:  # noqa: B027
        """Makes `stream` wait for an event from `mark`."""

    def order(self, earlier_stream: int, stream: int) -> None:
        """Makes `stream` wait for the work that is now on `earlier_stream`."""
        if earlier_stream != stream:
            self.wait(self.mark(earlier_stream), stream)

    def keep(self, owners: object, stream: int) -> None:  # noqa: B027
        """Keeps `owners` alive until the work that is now on `stream` is done, and a later call sees that."""
