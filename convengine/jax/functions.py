"""`conv` and `deconv` on JAX's arrays. Arguments are checked while tracing, since a callback cannot raise."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from convengine.dispatch.request import naming
from convengine.engine import Engine
from convengine.ir.arguments import DimensionNumbers, Options, Padding, PerAxis, axis_orders, describe
from convengine.ir.epilogue import DEFAULT_ALPHAS, DEFAULT_BETAS, Activation
from convengine.ir.problem import Kind, is_signal_filter, split_padding
from convengine.ir.tensor import TensorSpec
from convengine.jax.callback import Convolution
from convengine.jax.primitive import run
from convengine.rewrites.lowering import may_defer_epilogue

_ACTIVATIONS: dict[Activation | None, Callable[..., jax.Array]] = {
    None: lambda values: values,
    Activation.TANH: jnp.tanh,
    Activation.GELU: functools.partial(jax.nn.gelu, approximate=False),
    Activation.GELU_TANH: functools.partial(jax.nn.gelu, approximate=True),
    Activation.HARDSWISH: jax.nn.hard_swish,
    Activation.HARDSIGMOID: lambda values, alpha, beta: jnp.clip(alpha * values + beta, 0, 1),
    Activation.CLIP: jnp.clip,
}


def _spec(name: str, array: jax.Array | None) -> TensorSpec | None:
    with naming(name):
        return None if array is None else TensorSpec(array.shape, array.dtype)


def forward(
    kind: Kind,
    arrays: tuple[Any, ...],
    options: Options,
    engine: Engine | None,
    allows_tf32: bool | None = None,
) -> jax.Array:
    """Runs a forward pass as our primitive, followed by its epilogue in JAX's own operations.

    So XLA fuses the epilogue with what follows, and JAX differentiates it, by its scales too.
    """
    x, w, bias, side_input = tensors = [None if array is None else jnp.asarray(array) for array in arrays]
    specs = {role: _spec(role, array) for role, array in zip(kind.call_roles, tensors, strict=False)}
    scalars = {name: getattr(options, name) for name in ("conv_scale", "side_input_scale", "alpha", "beta")}
    # A traced scale has no value yet. Its placeholder is below 1, the case in which float16 needs wider sums.
    stand_ins: dict[str, Any] = {name: 0.5 for name, value in scalars.items() if isinstance(value, jax.Array)}
    problem, result = describe(kind, specs, options._replace(**stand_ins))
    assert x is not None
    assert w is not None

    names = options.dimension_numbers and tuple(options.dimension_numbers)
    orders = axis_orders(kind, names, x.ndim)
    convolution = Convolution(
        kind.is_deconv,
        Options(problem.stride, *split_padding(problem), problem.dilation, problem.groups, names),
        (x.shape, w.shape, result.shape),
        (orders["x"][0], 0, orders["y"][0]),
        (orders["x"][1], orders["w"][0], orders["y"][1]),
        engine,
        is_signal_filter(problem.x.shape, problem.groups),
        allows_tf32,
    )

    def sums(dtype: Any) -> jax.Array:
        return run(convolution, "y", {"x": x.astype(dtype), "w": w.astype(dtype)})

    epilogue = problem.epilogue
    if not epilogue and not stand_ins:
        return sums(x.dtype)

    wide = jnp.promote_types(x.dtype, jnp.float32)
    values = options.conv_scale * sums(x.dtype if may_defer_epilogue(problem) else wide).astype(wide)
    if side_input is not None:
        values += options.side_input_scale * side_input.astype(wide)
    if bias is not None:
        values += bias.astype(wide).reshape([-1 if axis == orders["y"][1] else 1 for axis in range(x.ndim)])
    activate = _ACTIVATIONS.get(epilogue.activation) or getattr(jax.nn, str(epilogue.activation))
    parameters = [
        defaults[epilogue.activation] if given is None else given
        for given, defaults in ((options.alpha, DEFAULT_ALPHAS), (options.beta, DEFAULT_BETAS))
        if epilogue.activation and epilogue.activation in defaults
    ]
    return activate(values, *parameters).astype(x.dtype)


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    side_input: Any = None,
    conv_scale: Any = 1.0,
    side_input_scale: Any = 1.0,
    activation: str | None = None,
    alpha: Any = None,
    beta: Any = None,
    dimension_numbers: DimensionNumbers = None,
    engine: Engine | None = None,
) -> jax.Array:
    """Computes `convengine.conv` on JAX's arrays, also under `jit`, `grad`, `jvp` and `vmap`."""
    geometry = stride, padding, 0, dilation, groups, dimension_numbers, None
    options = Options(*geometry, conv_scale, side_input_scale, activation, alpha, beta)
    return forward(Kind.CONV, (x, w, bias, side_input), options, engine)


def deconv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    side_input: Any = None,
    conv_scale: Any = 1.0,
    side_input_scale: Any = 1.0,
    activation: str | None = None,
    alpha: Any = None,
    beta: Any = None,
    dimension_numbers: DimensionNumbers = None,
    engine: Engine | None = None,
) -> jax.Array:
    """Computes `convengine.deconv` on JAX's arrays, also under `jit`, `grad`, `jvp` and `vmap`."""
    geometry = stride, padding, output_padding, dilation, groups, dimension_numbers, None
    options = Options(*geometry, conv_scale, side_input_scale, activation, alpha, beta)
    return forward(Kind.DECONV, (x, w, bias, side_input), options, engine)
