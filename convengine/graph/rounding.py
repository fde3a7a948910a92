"""Rounds folded constants to 16 bits, so that their errors do not add up.

Stock weights are exact in their type, and the rounding of activations averages out over an image. That of a
folded constant is the same at every pixel, and rounding to the nearest would double a network's error.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.ir.tensor import DType

_ROUNDS = 3
_MANTISSAS = 1 + np.arange(128) / 128


def is_exact(values: NDArray[Any], dtype: DType) -> bool:
    """Whether that type holds the values as they are."""
    return values.dtype == dtype.numpy or np.array_equal(_nearest(values, dtype), values, equal_nan=True)


def _nearest(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return values.astype(dtype.numpy).astype(values.dtype)


def balanced(weights: NDArray[Any], groups: int, is_transposed: bool, dtype: DType) -> NDArray[Any]:
    """The weights in that type, with errors that nearly cancel in each sum, and so ignore its inputs' mean.

    A sum's weights are all moved a little before they are rounded, but for those that are exact.
    """
    if is_exact(weights, dtype):
        return weights.astype(dtype.numpy, copy=False)
    # Axis 1 runs over one sum. A deconvolution's taps meet in many ways, so each is balanced by itself.
    count = groups if is_transposed else len(weights)
    exact = weights.reshape(count, len(weights) // groups if is_transposed else weights[0].size, -1)
    best = trial = _nearest(exact, dtype)
    movable = (best != exact).astype(exact.dtype)
    shares = 1 / np.maximum(movable.sum(1, keepdims=True), 1)
    least = missing = (exact - best).sum(1, keepdims=True)
    shift = np.zeros_like(missing)
    for _ in range(_ROUNDS):
        shift += missing * shares
        trial = _nearest(exact + shift * movable, dtype)
        missing = (exact - trial).sum(1, keepdims=True)
        is_better = abs(missing) < abs(least)
        best, least = np.where(is_better, trial, best), np.where(is_better, missing, least)
    return best.reshape(weights.shape).astype(dtype.numpy)


def exact_gains(scales: NDArray[Any], shifts: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """For each channel, a factor between 1/2 and 2 that makes both its scale and its shift almost exact."""
    mantissas = 2 * np.frexp(np.where(scales == 0, 1, abs(scales)))[0]
    gains = _MANTISSAS[:, None] / mantissas
    errors = abs(_nearest(shifts * gains, dtype) / gains - shifts)
    chosen: NDArray[Any] = np.take_along_axis(gains, errors.argmin(0)[None], 0)[0]
    return chosen
