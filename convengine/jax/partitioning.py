"""Lowers a pass in a program for several devices, so that each convolves its own samples.

Only XLA's partitioner knows how the operands lie along automatic mesh axes, and it calls back here while it
compiles. Three things set this apart from the usual use of `custom_partitioning`:

- The code for one device is lowered in a module of its own, whose callbacks JAX drops. So the callback is
  registered with the outer module, and that code calls it by its index.
- JAX tells a lowering rule the devices and the mesh only if its primitive always demands them, which would
  forbid programs with two meshes. So this works on XLA's own shardings, which number the devices from 0.
- The sum of the weights' gradients names its groups of devices by those numbers, and not by a mesh axis.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.sharding import GSPMDSharding
from jax.interpreters import mlir
from jaxlib.xla_client import HloSharding, OpSharding

from convengine.ir.problem import KINDS
from convengine.jax.callback import Convolution, callback

_AXIS = "convengine_devices"


def stand_in_devices(module: mlir.ModuleContext) -> tuple[Any, ...]:
    """As many devices as XLA will divide the program among, or none if there is nothing for it to divide.

    That is so on one device, inside `shard_map`, and in a lowering for devices that are not present.
    """
    context = module.axis_context
    if not isinstance(context, mlir.ShardingContext) or context.num_devices < 2:
        return ()
    backend = module.get_backend(optional=True)
    devices = tuple(backend.devices()[: context.num_devices]) if backend else ()
    return devices if len(devices) == context.num_devices else ()


class _Division:
    """How one pass divides its batch, given the shardings that XLA proposes for its tensors."""

    def __init__(
        self, convolution: Convolution, roles: Sequence[str], tensors: Sequence[Any], devices: tuple[Any, ...]
    ) -> None:
        self._convolution, self._devices = convolution, devices
        proposals = [self._holders(role, each) for role, each in zip(roles, tensors, strict=False)]
        self.holders = max(proposals, key=len)  # A row for each part of the batch, of the devices with it.

    def _holders(self, role: str, tensor: Any) -> np.ndarray:
        whole, axis = np.arange(len(self._devices))[None], self._convolution.sample_axis(role)
        if axis is None or tensor.sharding is None:
            return whole
        sharding = tensor.sharding._to_xla_hlo_sharding(tensor.ndim)
        if not sharding.is_tiled():
            return whole
        tiles = np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())
        parts = tiles.shape[axis]
        # XLA would pad uneven parts with arbitrary values, which would reach the weights' gradient.
        return whole if tensor.shape[axis] % parts else np.moveaxis(tiles, axis, 0).reshape(parts, -1)

    def _tiling(self, role: str) -> list[int]:
        axis = self._convolution.sample_axis(role)
        return [len(self.holders) if i == axis else 1 for i in range(len(self._convolution.shape(role)))]

    def shape(self, role: str) -> list[int]:
        """The shape of one device's part of a tensor."""
        return [n // k for n, k in zip(self._convolution.shape(role), self._tiling(role), strict=True)]

    def sharding(self, role: str) -> Any:
        """A tensor's sharding, which divides the samples and nothing else."""
        if role == "w" or len(self.holders) == 1:
            return GSPMDSharding(self._devices, HloSharding.replicate())
        tiles = self.holders.reshape(*self._tiling(role), -1)
        tiled = HloSharding.subgroup_with_device_ordering(tiles, [OpSharding.Type.REPLICATED])
        return GSPMDSharding(self._devices, tiled)


def _sharding_rule(convolution: Convolution, roles: Sequence[str]) -> str:
    """The rule for Shardy, in which the tensors share the samples and no other axis."""
    first, second, result = (
        " ".join(
            "samples" if axis == convolution.sample_axis(role) else f"{role}{axis}"
            for axis in range(len(convolution.shape(role)))
        )
        for role in roles
    )
    return f"{first}, {second} -> {result}"


def lower_divided(
    context: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    whole: Callable[[jax.Array, jax.Array], jax.Array],
    devices: tuple[Any, ...],
    convolution: Convolution,
    result: str,
    on_gpu: bool,
) -> Any:
    """Lowers the pass `whole` as a call that XLA divides by samples."""
    module, roles = context.module_context, (*KINDS[False, result].inputs, result)
    call = callback(convolution, result, on_gpu)
    module.add_host_callback(lambda xla_context, first, second, out: call(xla_context, out, first, second))
    index = np.uint64(len(module.host_callbacks) - 1)
    target = f"xla_buffer_python_{'gpu' if on_gpu else 'cpu'}_callback"

    def partition(_mesh: Any, inputs: Sequence[Any], output: Any) -> tuple[Any, ...]:
        division = _Division(convolution, roles, (*inputs, output), devices)

        def on_one_device(first: jax.Array, second: jax.Array) -> Any:
            part = jax.ShapeDtypeStruct(division.shape(result), first.dtype)
            values = jax.ffi.ffi_call(target, part)(first, second, index=index)
            if result != "w" or len(division.holders) == 1:
                return values
            return jax.lax.psum(values, _AXIS, axis_index_groups=division.holders.T.tolist())

        *input_shardings, output_sharding = map(division.sharding, roles)
        return jax.sharding.Mesh(devices, (_AXIS,)), on_one_device, output_sharding, tuple(input_shardings)

    def infer(_mesh: Any, inputs: Sequence[Any], _output: Any) -> Any:
        return _Division(convolution, roles, inputs, devices).sharding(result)

    divided = custom_partitioning(lambda first, second: whole(first, second))
    divided.def_partition(
        partition, infer, decode_shardings=False, sharding_rule=_sharding_rule(convolution, roles)
    )
    with_devices = module.replace(axis_context=mlir.ShardingContext(len(devices), devices))
    lower = mlir.lower_fun(lambda first, second: divided(first, second), multiple_results=False)
    return lower(context.replace(module_context=with_devices), *operands)
