"""Runs one pass on the buffers that XLA lends to a callback."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from convengine.api import default_engine
from convengine.arrays import dlpack, protocols, register_array_adapter
from convengine.arrays.adapter import Inspected, Located
from convengine.arrays.foreign import ForeignAdapter
from convengine.dispatch.repeat import Repeat
from convengine.engine import Engine
from convengine.ir.arguments import Options
from convengine.ir.problem import KINDS
from convengine.ir.tensor import MAX_ALIGNMENT, DType, Ints, TensorSpec, alignment_of

_RESULT_SHAPE = Options._fields.index("result_shape")


class Convolution(NamedTuple):
    """The primitive's static parameters, which a forward pass shares with its two backward ones.

    Shapes, and the axes that hold the samples and the groups, are in the order x, w, y.
    """

    is_deconv: bool
    options: Options
    shapes: tuple[Ints, Ints, Ints]
    sample_axes: tuple[int, int, int]
    group_axes: tuple[int, int, int]
    engine: Engine | None
    is_filter: bool  # Whether it is a signal filter, which the default engine sums directly.
    allows_tf32: bool | None  # What lax's `precision` says. None leaves it to the engine's config.

    def shape(self, role: str) -> Ints:
        """The shape of the tensor in this role."""
        return self.shapes["xwy".index(role)]

    def sample_axis(self, role: str) -> int | None:
        """The axis that holds the samples. The weights have none."""
        return None if role == "w" else self.sample_axes["xwy".index(role)]


class _Lent(NamedTuple):
    """A buffer that XLA keeps until the work on its stream is done, and that may be written."""

    address: int
    spec: TensorSpec


class _LentAdapter(ForeignAdapter):
    """Lets the engine read and write the buffers that XLA gives to a callback."""

    def locate(self, array: _Lent, stream: int) -> Located:
        return array.address, array.spec, array

    def inspect(self, array: _Lent, stream: int) -> Inspected:
        return Inspected(array.spec)


register_array_adapter(_Lent, _LentAdapter())


def _lend(buffer: Any, stream: int) -> _Lent:
    address, shape, strides, dtype, device, *_ = protocols.export(buffer, stream)
    return _Lent(address, TensorSpec(shape, dtype, device, strides, alignment_of(address)))


def _engine_for(convolution: Convolution, may_have_tf32: bool) -> Engine:
    """The engine, or its variant for lax's `precision` and for signal filters.

    TF32 is taken from any engine, but given only to a default engine whose config names no precision.
    """
    is_default = convolution.engine is None
    engine = convolution.engine or default_engine()
    config = engine.config
    precision = config.precision
    if convolution.allows_tf32 is False and precision == "tf32":
        precision = "standard"
    elif convolution.allows_tf32 and may_have_tf32 and is_default:
        precision = precision if "precision" in config.model_fields_set else "tf32"
    return engine._variant(precision, config.deterministic, is_default and convolution.is_filter)


def callback(convolution: Convolution, result: str, on_gpu: bool) -> Callable[..., None]:
    """A function of XLA's context, the buffer for the role `result` and those of the two operands.

    It takes the shapes from the buffers, and so serves any part of the batch.
    """
    kind = KINDS[convolution.is_deconv, result]
    before, after = convolution.options[:_RESULT_SHAPE], convolution.options[_RESULT_SHAPE + 1 :]

    repeats: dict[object, weakref.ref[Repeat] | None] = {}

    def call(context: Any, *buffers: Any) -> None:
        stream, key = context.stream if on_gpu else None, None
        if _is_repeated(on_gpu):
            out, first, second = addresses = [_address(buffer) for buffer in buffers]
            # XLA gives one callback the same types and strides each time, but parts of a batch may differ.
            alignments = tuple([address % MAX_ALIGNMENT for address in addresses])
            key = convolution.engine or default_engine(), stream, buffers[1].shape, alignments
            if (known := repeats.get(key)) and (repeat := known()) and repeat(first, second, out):
                return
        lent, *inputs = (_lend(buffer, stream or 0) for buffer in buffers)
        options = (*before, None if result == "y" else lent.spec.shape, *after)
        engine = _engine_for(convolution, on_gpu and lent.spec.dtype is DType.FLOAT32)
        engine._call(kind, arrays := (*inputs, None, None, lent), stream, options)
        if key:
            repeats[key] = engine._repeat(kind, arrays, stream or 0, options)

    return call


def _address(buffer: Any) -> int:
    tensor = dlpack.open_capsule(_capsule := buffer.__dlpack__())[0]
    return int((tensor.data or 0) + tensor.byte_offset)


def _is_repeated(on_gpu: bool) -> bool:
    """A GPU waits for its host. A CPU's kernel must follow the thread count, and its time hides ours."""
    return on_gpu
