"""Rounds folded constants to 16 bits or to TF32, so that their errors do not add up.

Stock weights are exact in their type, and the rounding of activations averages out over an image. That of a
folded constant is the same at every pixel, and rounding to the nearest would double a network's error.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.graph import operations as ops
from convengine.ir.tensor import DType

_MOVED_SIZES = 8, 1, 0.3  # In each round, the weights below so many times their mean size move.
_MIN_TF32_CHANNELS = 8  # In a group. With fewer, the CUDA cores may well sum in float32.
_MANTISSAS = 1 + np.arange(128) / 128


def fits(values: NDArray[Any], dtype: DType) -> bool:
    """Whether the values are finite, and stay so in that type."""
    with np.errstate(over="ignore"):
        return bool(np.isfinite(np.array([values.min(), values.max()]).astype(dtype.numpy)).all())


def is_exact(values: NDArray[Any], dtype: DType) -> bool:
    """Whether that type holds the values as they are."""
    return values.dtype == dtype.numpy or np.array_equal(_nearest(values, dtype), values, equal_nan=True)


def _nearest(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return values.astype(dtype.numpy).astype(values.dtype)


def _nearest_tf32(values: NDArray[Any]) -> NDArray[Any]:
    return ((values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)


def balanced(
    conv: ops.Conv, dtype: DType, means: NDArray[Any] | None = None, has_tf32: bool = False
) -> NDArray[Any]:
    """The weights in that type, with errors that nearly cancel in each sum, and so ignore its inputs' mean.

    `means` says how those of the input channels compare, if they differ. A sum's weights are all moved a
    little before they are rounded, but for those that are exact. Its smaller ones then make up the rest.
    With `has_tf32`, float32 weights that the tensor cores would round are rounded here.
    """
    weights, groups = conv.weights, conv.groups
    if conv.w_scale is not None:
        return weights
    has_tf32 &= dtype is DType.FLOAT32 and conv.channels[0] >= _MIN_TF32_CHANNELS * groups
    rounded = _nearest_tf32 if has_tf32 else functools.partial(_nearest, dtype=dtype)
    if (not has_tf32 and is_exact(weights, dtype)) or not fits(
        weights, DType.BFLOAT16 if has_tf32 else dtype
    ):
        return weights.astype(dtype.numpy, copy=False)
    # Axis 2 runs over one sum. A deconvolution's taps meet in many ways, so each is balanced by itself.
    inputs, taps = conv.channels[0] // groups, 1 if conv.transposed else weights[0, 0].size
    exact = weights.reshape(groups, 1 if conv.transposed else len(weights) // groups, inputs * taps, -1)
    pulls = np.ones(conv.channels[0]) if means is None else means
    pulls = pulls.astype(exact.dtype).repeat(taps).reshape(groups, 1, -1, 1)

    def total(values: NDArray[Any]) -> Any:
        return np.einsum("gokt,gokt->got", values, np.broadcast_to(pulls, values.shape))[:, :, None]

    nearest = trial = rounded(exact)
    moved, sizes = exact.copy(), np.where(nearest == exact, np.inf, abs(exact))
    usual, missing = abs(exact).mean(2, keepdims=True), total(exact - nearest)
    at_first = missing
    for limit in _MOVED_SIZES:
        shares = (sizes < limit * usual) * pulls
        moved += shares * (missing / np.maximum(total(shares), 1))
        trial = rounded(moved)
        missing = total(exact - trial)
    return np.where(abs(missing) < abs(at_first), trial, nearest).reshape(weights.shape).astype(dtype.numpy)


def exact_gains(scales: NDArray[Any], shifts: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """For each channel, a factor between 1/2 and 2 that makes both its scale and its shift almost exact."""
    mantissas = 2 * np.frexp(np.where(scales == 0, 1, abs(scales)))[0]
    gains = _MANTISSAS[:, None] / mantissas
    errors = abs(_nearest(shifts * gains, dtype) / gains - shifts)
    chosen: NDArray[Any] = np.take_along_axis(gains, errors.argmin(0)[None], 0)[0]
    return chosen
