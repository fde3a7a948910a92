"""The types of operands and results on a mesh of devices.

Inside `shard_map`, each device convolves its own blocks. Along explicit mesh axes the samples stay divided,
and every other axis is gathered. Automatic axes are no part of a type, and are left to `partitioning.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import PartitionSpec

from convengine.errors import UnsupportedError
from convengine.ir.tensor import Ints


def divisors(array: jax.Array, axis: int | None) -> Any:
    """The explicit mesh axes that divide one axis of an array, as a PartitionSpec names them, or None."""
    return None if axis is None else jax.typeof(array).sharding.spec[axis]


def _spec(rank: int, names: Mapping[int | None, Any]) -> PartitionSpec:
    return PartitionSpec(*map(names.get, range(rank)))


def resharded(array: jax.Array, sharding: Any) -> jax.Array:
    """The array, divided along the explicit mesh axes as `sharding` says."""
    return (
        array if jax.typeof(array).sharding.spec == sharding.spec else jax.sharding.reshard(array, sharding)
    )


def divided(array: jax.Array, names: Mapping[int | None, Any], mesh_of: jax.Array | None = None) -> jax.Array:
    """The array, with each axis in `names` divided among those explicit mesh axes, and the others whole.

    The mesh is that of `mesh_of`, or else the array's own.
    """
    sharding = jax.typeof(array if mesh_of is None else mesh_of).sharding
    return resharded(array, sharding.update(spec=_spec(array.ndim, names)))


def reshaped(array: jax.Array, shape: Ints, names: Mapping[int | None, Any]) -> jax.Array:
    """The array in another shape, whose axes are divided as `divided` would."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return array.reshape(shape)
    return jax.lax.reshape(array, shape, out_sharding=sharding.update(spec=_spec(len(shape), names)))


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


def result_type(shape: Ints, names: Mapping[int | None, Any], first: Any, second: Any) -> Any:
    """The abstract value of a pass's result, which lies on its operands' mesh, divided as `names` says."""
    if first.mat != second.mat or first.mat.unreduced:
        raise UnsupportedError(
            f"the operands are {first} and {second}; expected both to vary over the same mesh axes, "
            "and neither to be a partial sum"
        )
    sharding = second.sharding if first.sharding.mesh.empty else first.sharding
    sharding = sharding.update(spec=_spec(len(shape), names))
    return jax.core.ShapedArray(shape, first.dtype, sharding=sharding, manual_axis_type=first.mat)
