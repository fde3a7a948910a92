"""`lax.conv_general_dilated`, as our conv or deconv between a few of JAX's own operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convengine._support.limits import MAX_STEP
from convengine.api import default_engine
from convengine.engine import Engine
from convengine.errors import ArgumentTypeError
from convengine.ir.arguments import Options
from convengine.ir.problem import Kind
from convengine.jax.functions import forward
from convengine.jax.sharding import divided, divisors, resharded

_FLOATS = jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64


class _Axis(NamedTuple):
    """One spatial axis of a call, in lax's terms."""

    in_w: int  # Its position in each tensor. The engine orders the axes by this one.
    in_x: int
    in_y: int
    stride: int
    padding: tuple[int, int]
    input_dilation: int
    dilation: int


def conv_general_dilated(
    lhs: Any,
    rhs: Any,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
    *,
    engine: Engine | None = None,
) -> jax.Array:
    """Computes `jax.lax.conv_general_dilated`, with its arguments, its result's type and its errors.

    A call that the engine cannot do is left to lax, and counted in `stats().handbacks`.
    """
    if engine is not None and not isinstance(engine, Engine):
        raise ArgumentTypeError(f"engine is {engine!r}; expected a convengine.Engine or None")

    def with_lax(lhs: Any, rhs: Any) -> jax.Array:
        geometry = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
        groups = feature_group_count, batch_group_count
        return lax.conv_general_dilated(
            lhs, rhs, *geometry, *groups, precision, preferred_element_type, out_sharding=out_sharding
        )

    # Tracing has lax check the arguments, and leaves them in one canonical form.
    traced = jax.make_jaxpr(with_lax)(lhs, rhs)
    (call,) = (each.params for each in traced.eqns if each.primitive is lax.conv_general_dilated_p)
    (result,) = traced.out_avals
    if reason := _obstacle(call, (*traced.in_avals, result)):
        counters = (engine or default_engine())._planner.counters
        counters.count_fallback("handbacks", f"a convolution stays with lax: {reason}")
        return with_lax(lhs, rhs)

    x, w = jnp.asarray(lhs), jnp.asarray(rhs)
    dtype = jnp.promote_types(x.dtype, result.dtype)
    y = _convolve(x.astype(dtype), w.astype(dtype), call, engine).astype(result.dtype)
    return resharded(y, result.sharding)


def _obstacle(call: dict[str, Any], tensors: Sequence[Any]) -> str | None:
    """Why the engine cannot do a call, if it cannot. `tensors` are the types of its operands and result."""
    steps = *call["window_strides"], *call["lhs_dilation"], *call["rhs_dilation"]
    ends = [end for pair in call["padding"] for end in pair]
    if (backend := jax.default_backend()) not in ("cpu", "gpu"):
        return f"JAX's backend is {backend}"
    if not 3 <= tensors[0].ndim <= 5:
        return "it does not have 1 to 3 spatial axes"
    for tensor in tensors:
        if tensor.dtype not in _FLOATS:
            return f"it has the type {tensor.dtype}"
        if any(map(jax.export.is_symbolic_dim, (*tensor.shape, *steps, *ends))):
            return "it has a symbolic size"
        if not tensor.size:
            return "it has an empty array"
        if tensor.sharding.spec.unreduced or tensor.sharding.spec.reduced:
            return "it has a reduced or unreduced sharding"
    if len(steps) != 3 * len(call["padding"]) or min(steps) < 1 or max(*steps, *map(abs, ends)) > MAX_STEP:
        return "a stride, dilation or padding is out of range"
    if any(sorted(spec) != list(range(tensors[0].ndim)) for spec in call["dimension_numbers"]):
        return "its dimension numbers are not permutations"
    if not isinstance(call["precision"], tuple | None) or isinstance(call["precision"], lax.DotAlgorithm):
        return "its precision names an algorithm"
    return None


def _convolve(x: jax.Array, w: jax.Array, call: dict[str, Any], engine: Engine | None) -> jax.Array:
    """Computes a call that has no obstacle, from the parameters of lax's primitive."""
    numbers = call["dimension_numbers"]
    (samples, channels, *in_x), (outputs, inputs, *in_w), (_, _, *in_y) = numbers
    per_axis = (call[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
    axes = sorted(map(_Axis, in_w, in_x, in_y, *per_axis))
    allows_tf32 = lax.Precision.HIGHEST not in (call["precision"] or ())

    groups = call["feature_group_count"] * call["batch_group_count"]  # One of them is 1.
    w = divided(w, {})
    if call["batch_group_count"] > 1:
        x = _move_groups(divided(x, {}), groups, samples, channels)
    else:
        x = divided(x, {samples: divisors(x, samples)})
    options = Options(
        dilation=[axis.dilation for axis in axes], groups=groups, dimension_numbers=_names(numbers, axes)
    )

    if as_deconv := _as_deconv(x, w, axes, options):
        options, zeros = as_deconv
        w = _move_groups(lax.rev(w, in_w), groups, outputs, inputs)
        return _padded(forward(Kind.DECONV, (x, w, None, None), options, engine, allows_tf32), zeros)

    # What a conv's padding cannot say is done to the input first: cropping it, and inserting zeros.
    first = [axis for axis in axes if min(axis.padding) < 0 or axis.input_dilation > 1]
    x = _padded(x, {axis.in_x: (*axis.padding, axis.input_dilation - 1) for axis in first})
    options = options._replace(
        stride=[axis.stride for axis in axes], padding=[0 if axis in first else axis.padding for axis in axes]
    )
    return forward(Kind.CONV, (x, w, None, None), options, engine, allows_tf32)


def _as_deconv(
    x: jax.Array, w: jax.Array, axes: Sequence[_Axis], options: Options
) -> tuple[Options, dict[int, tuple[int, int, int]]] | None:
    """The options of a deconv that dilates the input, and the zeros to put round its result.

    There is none for a call without input dilation or with strides, or whose result is all padding.
    """
    if all(axis.input_dilation == 1 for axis in axes) or any(axis.stride > 1 for axis in axes):
        return None
    padding, output_padding, zeros = [], [], {}
    for axis in axes:
        reach = (w.shape[axis.in_w] - 1) * axis.dilation
        before, after = (reach - end for end in axis.padding)  # A deconv's padding crops its result.
        crops = max(before, 0), max(after, 0)
        if sum(crops) > (x.shape[axis.in_x] - 1) * axis.input_dilation + reach or max(crops) > MAX_STEP:
            return None
        extra = min(max(-after, 0), axis.input_dilation - 1)
        padding.append(crops)
        output_padding.append(extra)
        zeros[axis.in_y] = max(-before, 0), max(-after, 0) - extra, 0
    stride = [axis.input_dilation for axis in axes]
    return options._replace(stride=stride, padding=padding, output_padding=output_padding), zeros


def _names(numbers: lax.ConvDimensionNumbers, axes: Sequence[_Axis]) -> tuple[str, ...]:
    """Dimension numbers as three strings, whose spatial letters follow the order of `axes`."""
    spatial = "DHW"[-len(axes) :]
    in_w, in_x, in_y, *_ = zip(*axes, strict=True)
    return tuple(
        "".join(letter for _, letter in sorted(zip((*spec[:2], *positions), letters + spatial, strict=True)))
        for spec, positions, letters in zip(numbers, (in_x, in_w, in_y), ("NC", "OI", "NC"), strict=True)
    )


def _move_groups(array: jax.Array, groups: int, source: int, target: int) -> jax.Array:
    """Splits the axis `source` into `groups` blocks, and joins those along the axis `target`."""
    if groups == 1:
        return array
    shape = list(array.shape)
    shape[source] //= groups
    blocks = array.reshape(*shape[:source], groups, *shape[source:])
    shape[target] *= groups
    return jnp.moveaxis(blocks, source, target).reshape(shape)


def _padded(array: jax.Array, zeros: dict[int, tuple[int, int, int]]) -> jax.Array:
    """The array with zeros before, after and between the items of some axes. A negative count crops."""
    if not any(map(any, zeros.values())):
        return array
    return lax.pad(array, array.dtype.type(0), [zeros.get(axis, (0, 0, 0)) for axis in range(array.ndim)])
