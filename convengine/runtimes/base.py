"""What the engine needs from a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convengine.ir.epilogue import Epilogue
from convengine.ir.tensor import DType, Ints, TensorSpec

# Takes the addresses of result, source, bias and side input, then the stream.
ElementwiseKernel: TypeAlias = Callable[[int, int, int, int, int], None]


class Limit(NamedTuple):
    """The elements for which `0 <= start + sum(steps * index) < extent`."""

    start: int
    steps: Ints
    extent: int


@dataclass(frozen=True)
class Elementwise:
    """`result = epilogue(source)`, between any strides and types. No source stands for zeros.

    The source or the side input may be the result itself. Outside any of the `limits`, the source is not
    read and counts as zero; or, if the step `clips`, nothing is read or written.
    """

    result: TensorSpec
    source: TensorSpec | None
    epilogue: Epilogue = Epilogue()  # noqa: RUF009 - frozen
    limits: tuple[Limit, ...] = ()
    clips: bool = False

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        """Result, source, bias and side input, all with the result's shape."""
        bias = self.epilogue.bias
        if bias:
            strides = [bias.strides[0] if axis == 1 else 0 for axis in range(len(self.result.shape))]
            bias = TensorSpec(self.result.shape, bias.dtype, bias.device, strides, bias.alignment)
        return self.result, self.source, bias, self.epilogue.side_input


@dataclass(frozen=True)
class Fourier:
    """Unscaled real transforms of `lengths`, in place, of `count` dense signals.

    The last axis has room for its spectrum, as pairs of real and imaginary parts. Its kernel takes the
    addresses of the signals and of as many bytes of scratch, then the stream.
    """

    count: int
    lengths: Ints
    dtype: DType
    inverse: bool = False

    @property
    def shape(self) -> Ints:
        return self.count, *self.lengths[:-1], 2 * (self.lengths[-1] // 2 + 1)


@dataclass(frozen=True)
class SpectralProduct:
    """`result[a, g, b] = sum(left[a, g, k] * right[b, g, k] for each k)`, of dense spectra along axis 3.

    Its kernel takes the addresses of the three, then the stream.
    """

    result: TensorSpec
    left: TensorSpec
    right: TensorSpec
    conjugates_right: bool


@dataclass(frozen=True)
class FrameSum:
    """The sum of `frames`, which are [batch, channel, (frame, tap) for each axis], and zeros where none lies.

    On an axis, a tap falls on `start + frame * hop + tap`, if `result` has that index. No start is past 0.
    Its kernel takes the addresses of the two, then the stream.
    """

    result: TensorSpec
    frames: TensorSpec
    starts: Ints
    hops: Ints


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
    # Where a device works beside its host: about how long the host takes round a warm call's kernel,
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
    def elementwise(self, operation: Elementwise) -> ElementwiseKernel: ...

    @abstractmethod
    def fourier(self, operation: Fourier) -> Callable[[int, int, int], None]: ...

    @abstractmethod
    def spectral_product(self, operation: SpectralProduct) -> Callable[[int, int, int, int], None]: ...

    @abstractmethod
    def frame_sum(self, operation: FrameSum) -> Callable[[int, int, int], None]: ...

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Copies bytes within the device, from any address to any other."""

    @abstractmethod
    def download(self, address: int, nbytes: int, stream: int) -> NDArray[np.uint8]:
        """A copy on the host."""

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

    def require_free(self, nbytes: int) -> None:  # noqa: B027
        """Raises OutOfMemoryError if `allocate` could grant that much, and writing to it would then fail."""

    def synchronize(self, stream: int) -> None:  # noqa: B027
        """Waits for the work on `stream`."""

    def is_capturing(self, stream: int) -> bool:
        return False

    def mark(self, stream: int) -> object:
        """Stands for the work that is now on `stream`, and stays valid after that is destroyed."""
        return None

    def wait(self, mark: object, stream: int) -> None:  # noqa: B027
        """Makes `stream` wait for the marked work."""

    def order(self, earlier_stream: int, stream: int) -> None:
        """Makes `stream` wait for the work that is now on `earlier_stream`."""
        if earlier_stream != stream:
            self.wait(self.mark(earlier_stream), stream)

    def keep(self, owners: object, stream: int) -> None:  # noqa: B027
        """Keeps `owners` alive until the work that is now on `stream` is done, and a later call sees that."""
