"""The types of operands and results on a mesh of devices.

Inside `shard_map`, each device convolves its own blocks. Along any other mesh axis XLA cannot divide a
callback, so the operands are gathered and every device computes the whole result.
"""

from __future__ import annotations

from typing import Any

import jax
from jax.sharding import PartitionSpec

from convengine.errors import UnsupportedError
from convengine.ir.tensor import Ints


def _resharded(array: jax.Array, spec: PartitionSpec) -> jax.Array:
    sharding = jax.typeof(array).sharding
    return array if sharding.spec == spec else jax.sharding.reshard(array, sharding.update(spec=spec))


def gathered(array: jax.Array) -> jax.Array:
    """The array, whole on every device along the explicit mesh axes."""
    return _resharded(array, PartitionSpec(*[None] * array.ndim))


def sharded_as(array: jax.Array, axis: int, other: jax.Array, other_axis: int) -> jax.Array:
    """The array, with `axis` divided among the explicit mesh axes that divide `other_axis` of `other`."""
    names = jax.typeof(other).sharding.spec[other_axis]
    return _resharded(array, PartitionSpec(*(names if i == axis else None for i in range(array.ndim))))


def vary_alike(*operands: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, casts each operand to vary over all the mesh axes that any of them does.

    The transpose of that cast is what sums the gradient of a replicated operand over the devices.
    """
    varying = [jax.typeof(operand).mat.varying for operand in operands]
    axes = frozenset().union(*varying)
    return [
        jax.lax.pcast(operand, tuple(sorted(axes - own, key=str)), to="varying")
        for operand, own in zip(operands, varying, strict=True)
    ]


def result_type(shape: Ints, first: Any, second: Any) -> Any:
    """The abstract value of a pass's result, which lies on the mesh as its operands do."""
    if first.mat != second.mat or first.mat.unreduced:
        raise UnsupportedError(
            f"the operands are {first} and {second}; expected both to vary over the same mesh axes, "
            "and neither to be a partial sum"
        )
    sharding = second.sharding if first.sharding.mesh.empty else first.sharding
    return jax.core.ShapedArray(shape, first.dtype, sharding=sharding, manual_axis_type=first.mat)
