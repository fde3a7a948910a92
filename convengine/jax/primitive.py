"""The six passes as one JAX primitive, whose derivatives are each other."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from convengine.api import default_engine
from convengine.arrays import protocols, register_array_adapter
from convengine.arrays.adapter import Inspected, Located
from convengine.arrays.foreign import ForeignAdapter
from convengine.engine import Engine
from convengine.ir.arguments import Options
from convengine.ir.problem import KINDS
from convengine.ir.tensor import Ints, TensorSpec, alignment_of
from convengine.jax.sharding import gathered, result_type, sharded_as, vary_alike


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


def _index(role: str) -> int:
    return "xwy".index(role)


primitive = Primitive("convengine_convolution")


def run(convolution: Convolution, result: str, tensors: dict[str, Any]) -> jax.Array:
    """Applies the primitive, to compute the tensor in the role `result` from the other two."""
    operands = vary_alike(*(gathered(tensors[role]) for role in KINDS[False, result].inputs))
    array: jax.Array = primitive.bind(*operands, convolution=convolution, result=result)
    return array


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


def _default_engine(is_filter: bool) -> Engine:
    engine = default_engine()
    return engine._variant(engine.config.precision, engine.config.deterministic, is_filter)


def _lower(
    on_gpu: bool, first: jax.Array, second: jax.Array, *, convolution: Convolution, result: str
) -> Any:
    kind, shape = KINDS[convolution.is_deconv, result], convolution.shapes[_index(result)]
    options = tuple(convolution.options._replace(result_shape=None if result == "y" else shape))
    if not (first.size and second.size and all(shape)):
        return jnp.zeros(shape, first.dtype)

    def call(context: Any, *buffers: Any) -> None:
        stream = context.stream if on_gpu else None
        out, a, b = (_lend(buffer, stream or 0) for buffer in buffers)
        (convolution.engine or _default_engine(convolution.is_filter))._call(
            kind, (a, b, None, None, out), stream, options
        )

    return buffer_callback(call, jax.ShapeDtypeStruct(shape, first.dtype))(first, second)


def _transposed(position: int) -> Any:
    def rule(cotangent: Any, *operands: Any, convolution: Convolution, result: str) -> jax.Array:
        roles = KINDS[False, result].inputs
        return run(
            convolution, roles[position], {result: cotangent, roles[1 - position]: operands[1 - position]}
        )

    return rule


def _batched(operands: Any, mapped: Any, *, convolution: Convolution, result: str) -> tuple[jax.Array, int]:
    """The primitive's rule for `vmap`.

    The mapped axis joins the samples if the weights are shared, and otherwise the groups.
    """
    roles = KINDS[False, result].inputs
    leader, leading = next(pair for pair in zip(operands, mapped, strict=True) if pair[1] is not None)
    count = leader.shape[leading]
    shares_weights = result != "w" and mapped[1] is None
    axes = convolution.sample_axes if shares_weights else convolution.group_axes
    shapes = [
        tuple(
            n * count if i == axis and not (shares_weights and role == "w") else n
            for i, n in enumerate(shape)
        )
        for role, shape, axis in zip("xwy", convolution.shapes, axes, strict=True)
    ]
    tensors = {}
    for role, array, source in zip(roles, operands, mapped, strict=True):
        if source is None and not shares_weights:
            array, source = jnp.broadcast_to(array, (count, *array.shape)), 0
        moved = array if source is None else jnp.moveaxis(gathered(array), source, axes[_index(role)])
        tensors[role] = moved.reshape(shapes[_index(role)])
    options = convolution.options._replace(
        groups=convolution.options.groups * (1 if shares_weights else count)
    )
    joined = run(
        convolution._replace(options=options, shapes=(shapes[0], shapes[1], shapes[2])), result, tensors
    )
    axis, shape = axes[_index(result)], convolution.shapes[_index(result)]
    return sharded_as(joined.reshape(*shape[:axis], count, *shape[axis:]), axis, leader, leading), axis


def _shape_of(first: Any, second: Any, *, convolution: Convolution, result: str) -> Any:
    return result_type(convolution.shapes[_index(result)], first, second)


_compiled = jax.jit(primitive.bind, static_argnames=("convolution", "result"))


def _eagerly(*operands: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):  # Only XLA can lend its buffers.
        return _compiled(*operands, **parameters)


primitive.def_abstract_eval(_shape_of)
primitive.def_impl(_eagerly)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(
        primitive,
        mlir.lower_fun(functools.partial(_lower, _platform == "cuda"), multiple_results=False),
        _platform,
    )
ad.defbilinear(primitive, _transposed(0), _transposed(1))
batching.primitive_batchers[primitive] = _batched
