"""The steps that stand between a graph's convolutions. Each reads `x` and writes `y`, in one type.

A norm's scale, shift and statistics have that type's accumulator, and so may a Pointwise step's sources.
Unless it says otherwise, a step's tensors may have any strides.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from convengine.ir.encoding import Encoding
from convengine.ir.formula import Formula, Term
from convengine.ir.tensor import TensorSpec

SOURCE_ROLES = "x", "w", "bias", "side_input"  # Those that a Pointwise step reads, in order.
MAX_TERMS = 24  # Of its formula.
MAX_GATE_CHANNELS = 1024  # On each side of a GateLayer.
MAX_EXCITED_BYTES = 2**18  # Of a sample. A few multiprocessors read it all.
STATISTICS = 5  # The planes that a GroupStatistics step writes.
_CHUNK_ELEMENTS = 8192
_CHUNK_ROWS = 32, 128  # The fewest and the most.
_MAX_SPANS = 128  # Unless there are more samples.
_SUMS_ALIGNMENT = 16  # In channels, as in spans.h.


@dataclass(frozen=True)
class Pointwise:
    """`result = formula(sources)`. A source has the result's rank, and its axes of length 1 broadcast.

    A source may be the result itself. Beside float32, any of the tensors may hold integers. `encodings` has
    the result's and then the sources'. Integers that have none there stand for themselves.
    """

    result: TensorSpec
    sources: tuple[TensorSpec, ...]
    formula: Formula
    encodings: tuple[Encoding | None, ...] = ()

    @property
    def all_encodings(self) -> list[Encoding | None]:
        """That of the result and of each source, which is None just for floats."""
        pairs = zip((self.result, *self.sources), chain(self.encodings, repeat(None)), strict=False)
        return [each or Encoding(dtype=spec.dtype) if spec.dtype.is_integer else None for spec, each in pairs]


@dataclass(frozen=True)
class Lookup:
    """`result = table[source]` in uint8, on [rows, dense columns].

    The source may be the result itself.
    """

    result: TensorSpec
    source: TensorSpec
    table: bytes


@dataclass(frozen=True)
class Reduce:
    """Reduces the middle axis of a source that is [outer, reduced, inner], by a graph's `Reduction`.

    The inner axis is dense in both tensors or, if that has a length of 1, the reduced axis is.

    On a GPU, a "mean" or a "max" may be of integers. `encodings` then has the result's and the source's.
    """

    result: TensorSpec
    source: TensorSpec
    reduction: str
    encodings: tuple[Encoding | None, Encoding | None] = None, None


@dataclass(frozen=True)
class GroupStatistics:
    """What makes a group norm pointwise, for a source that is [sample, position, dense channels].

    It reads the norm's scale as `w` and its shift as `bias`. It writes a dense [5, sample, channel] of
    centres, factors, offsets, remainders and variances. The norm is `(x - centre) * factor + offset`, and the
    mean is `centre + remainder`. Of a CPU's graph steps, only this one reads 16-bit types.
    """

    source: TensorSpec
    groups: int
    epsilon: float


@dataclass(frozen=True)
class GroupNorm:
    """A whole group norm with its activation, for the same sources and with the same operands.

    Only a runtime that `fuses` it has a kernel for it.
    """

    result: TensorSpec
    source: TensorSpec
    groups: int
    epsilon: float
    activation: Term | None


@dataclass(frozen=True)
class RowNorm:
    """Applies a "layer_norm", a "softmax" or a "log_softmax" to each of [rows, dense columns].

    A layer norm reads a scale for each column as `w`, and a shift as `bias`.
    """

    result: TensorSpec
    source: TensorSpec
    kind: str
    epsilon: float = 0.0


class Taps(NamedTuple):
    """What each index of a result's axis reads: [index, tap] of the source's indices, and of weights.

    A tap whose index is negative is left out.
    """

    indices: NDArray[Any]
    weights: NDArray[Any]


@dataclass(frozen=True, eq=False)
class Resample:
    """Pooling, resizing or padding: a weighted sum, or the maximum, over the taps of up to three axes.

    The other axes are copied. An element that has no tap gets `blank`. Either tensor may be uint8.
    `encodings` has the result's and the source's.
    """

    result: TensorSpec
    source: TensorSpec
    taps: dict[int, Taps]
    is_max: bool = False
    blank: float = 0.0
    encodings: tuple[Encoding | None, Encoding | None] = None, None


class GateLayer(NamedTuple):
    """A small layer on uint8. Its activated sums are rounded, and pick the entries that are its result."""

    weights: NDArray[Any]  # [output, input], in int8.
    w_scale: NDArray[Any]
    bias: NDArray[Any]
    activation: Term | None
    rounding: Encoding
    entries: bytes
    result: Encoding


@dataclass(frozen=True, eq=False)
class Gate:
    """What turns a sample's means, in that encoding, into a factor for each channel."""

    means: Encoding
    layers: tuple[GateLayer, GateLayer]


@dataclass(frozen=True)
class Excite:
    """Squeeze-and-excite on uint8 that is [sample, position, dense channels]. Only a GPU has it.

    The result is the source times its gates, in the encoding `product`. Without that, it is the gates.
    """

    result: TensorSpec
    source: TensorSpec
    encoding: Encoding  # The source's.
    gate: Gate
    product: Encoding | None = None


GraphStep: TypeAlias = Pointwise | Lookup | Reduce | GroupStatistics | RowNorm | Resample
GpuStep: TypeAlias = GroupNorm | Excite


def chunk_rows(source: TensorSpec) -> int:
    """How many indices of a source's middle axis one task sums. They fill some of a core's L1 cache."""
    return min(max(_CHUNK_ELEMENTS // source.shape[2], _CHUNK_ROWS[0]), _CHUNK_ROWS[1])


def span_rows(source: TensorSpec) -> int:
    """The same for a norm, whose tasks sum in float64 and so may be long."""
    samples, rows, _ = source.shape
    chunk = chunk_rows(source)
    return chunk * max(-(-samples * rows // (chunk * _MAX_SPANS)), 1)


def span_sums_bytes(source: TensorSpec) -> int:
    """The scratch for two sums in float64, of each channel in each span."""
    samples, rows, channels = source.shape
    return 2 * 8 * samples * -(-rows // span_rows(source)) * (channels + -channels % _SUMS_ALIGNMENT)


def workspace_bytes(step: object) -> int:
    """The scratch that a step needs on a CPU, for the partial sums of its tasks."""
    if isinstance(step, GroupStatistics):
        return span_sums_bytes(step.source)
    if not isinstance(step, Reduce) or step.source.shape[2] == 1:
        return 0
    outer, rows, lanes = step.source.shape
    return outer * -(-rows // chunk_rows(step.source)) * lanes * step.source.dtype.itemsize
