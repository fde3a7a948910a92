"""The six passes as one JAX primitive, whose derivatives are each other."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from convengine.ir.problem import KINDS
from convengine.jax.callback import Convolution, callback
from convengine.jax.partitioning import lower_divided, stand_in_devices
from convengine.jax.sharding import divided, divisors, reshaped, result_type, vary_alike

primitive = Primitive("convengine_convolution")


def _index(role: str) -> int:
    return "xwy".index(role)


def run(convolution: Convolution, result: str, tensors: dict[str, Any]) -> jax.Array:
    """Applies the primitive, to compute the tensor in the role `result` from the other two."""
    operands = [(tensors[role], convolution.sample_axis(role)) for role in KINDS[False, result].inputs]
    # The weights' gradient has two operands with samples, which must be divided alike.
    leader = next((pair for pair in operands if divisors(*pair)), None)
    alike = (
        divided(array, {axis: divisors(*leader)}, leader[0]) if leader else divided(array, {})
        for array, axis in operands
    )
    array: jax.Array = primitive.bind(*vary_alike(*alike), convolution=convolution, result=result)
    return array


def _lower(
    on_gpu: bool, context: mlir.LoweringRuleContext, *operands: Any, convolution: Convolution, result: str
) -> Any:
    is_empty = not all(map(all, convolution.shapes))

    def whole(first: jax.Array, second: jax.Array) -> Any:
        out = jax.ShapeDtypeStruct(convolution.shape(result), first.dtype)
        if is_empty:
            return jnp.zeros(out.shape, out.dtype)
        return buffer_callback(callback(convolution, result, on_gpu), out)(first, second)

    if not is_empty and (devices := stand_in_devices(context.module_context)):
        return lower_divided(context, operands, whole, devices, convolution, result, on_gpu)
    return mlir.lower_fun(whole, multiple_results=False)(context, *operands)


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
    # The explicit mesh axes that divide the mapped axis, the samples of one call, and those of all calls.
    outer = divisors(leader, leading)
    samples = convolution.sample_axes[_index(roles[0])]
    inner = divisors(operands[0], samples + (mapped[0] is not None and mapped[0] <= samples))
    names = (outer or inner) if shares_weights else inner
    tensors = {}
    for role, array, source in zip(roles, operands, mapped, strict=True):
        if source is None and not shares_weights:
            array, source = jnp.broadcast_to(array, (count, *array.shape)), 0
        moved = array if source is None else jnp.moveaxis(array, source, axes[_index(role)])
        tensors[role] = reshaped(moved, shapes[_index(role)], {convolution.sample_axis(role): names})
    options = convolution.options._replace(
        groups=convolution.options.groups * (1 if shares_weights else count)
    )
    joined = run(
        convolution._replace(options=options, shapes=(shapes[0], shapes[1], shapes[2])), result, tensors
    )
    axis, shape = axes[_index(result)], convolution.shape(result)
    result_names: dict[int | None, Any] = {axis: outer}
    if (samples_out := convolution.sample_axis(result)) is not None:
        result_names[samples_out + (axis <= samples_out)] = inner
    return reshaped(joined, (*shape[:axis], count, *shape[axis:]), result_names), axis


def _shape_of(first: Any, second: Any, *, convolution: Convolution, result: str) -> Any:
    # The first operand is never the weights.
    names = first.sharding.spec[convolution.sample_axis(KINDS[False, result].inputs[0])]
    return result_type(convolution.shape(result), {convolution.sample_axis(result): names}, first, second)


_compiled = jax.jit(primitive.bind, static_argnames=("convolution", "result"))


def _eagerly(*operands: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):  # Only XLA can lend its buffers.
        return _compiled(*operands, **parameters)


primitive.def_abstract_eval(_shape_of)
primitive.def_impl(_eagerly)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(primitive, functools.partial(_lower, _platform == "cuda"), _platform)
ad.defbilinear(primitive, _transposed(0), _transposed(1))
batching.primitive_batchers[primitive] = _batched
