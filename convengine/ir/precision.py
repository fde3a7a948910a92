"""The precision settings, and the bounds on a result's error under each."""

import math
from typing import Literal, TypeAlias, get_args

from convengine.errors import ArgumentError
from convengine.ir.tensor import DType

Precision: TypeAlias = Literal["strict", "standard", "tf32"]

_LONG_SUM_TERMS = 16_384
_FLOAT32_BOUNDS = {"strict": 2e-5, "standard": 5e-5, "tf32": 2e-3}
_OTHER_BOUNDS = {DType.FLOAT64: 1e-12, DType.FLOAT16: 2e-3, DType.BFLOAT16: 1.6e-2}
_INTEGER_BOUND = 0.55  # Rounding takes 0.5 of it.


def tolerance(dtype: object, precision: Precision = "standard", terms: int = 1) -> float:
    """The bound on `max|result - reference| / max|reference|`.

    It holds on normal random data, before the activation, against a float64 reference. `terms` is
    the length of each sum: past 16,384 the float32 and float64 bounds grow with its square root.

    For a result in int8 or uint8, it bounds the distance from the unrounded reference, in units.
    """
    if precision not in get_args(Precision):
        raise ArgumentError(f"precision is {precision!r}; expected 'strict', 'standard' or 'tf32'")
    dtype = DType.of(dtype)
    if dtype.is_integer:
        return _INTEGER_BOUND
    growth = math.sqrt(max(terms / _LONG_SUM_TERMS, 1))
    if dtype is DType.FLOAT32:
        if precision == "tf32":  # Its error comes from rounding the inputs, and so does not grow.
            return max(_FLOAT32_BOUNDS["tf32"], _FLOAT32_BOUNDS["standard"] * growth)
        return _FLOAT32_BOUNDS[precision] * growth
    return _OTHER_BOUNDS[dtype] * (growth if dtype is DType.FLOAT64 else 1)
