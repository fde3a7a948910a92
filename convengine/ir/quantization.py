"""The argument that makes a call quantized."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convengine.errors import ArgumentError, ArgumentTypeError, brief
from convengine.ir.encoding import Encoding, Encodings, checked_scales
from convengine.ir.tensor import DType, TensorSpec


class Quantization:
    """What the integers of a quantized `conv` or `deconv` stand for. It never changes, so make it once.

    `x`, `y` and `side_input` are each a pair of a scale and a zero point. `w` is the weights' scale, or one
    for each output channel. The result has x's type, unless `y` names "int8" or "uint8" as a third item.
    Without `y` it is float32.
    """

    def __init__(
        self,
        x: Sequence[Any],
        w: ArrayLike,
        y: Sequence[Any] | None = None,
        side_input: Sequence[Any] | None = None,
    ) -> None:
        given = ("x", x), ("y", y), ("side_input", side_input)
        self._items = {role: _items(role, each) for role, each in given if each is not None or role == "x"}
        self._w_scale = checked_scales("w", w).reshape(-1)
        # What stands for it in the key of a warm call.
        self._call_key = hashlib.blake2b(repr(self._items).encode() + self._w_scale.tobytes()).hexdigest()

    def __repr__(self) -> str:
        items = (f"{role}={each}" for role, each in self._items.items())
        return f"Quantization({', '.join(items)}, w={brief(self._w_scale.tolist())})"

    def _encodings(
        self, x: TensorSpec, side_input: TensorSpec | None, channels: int, w_bits: int
    ) -> Encodings:
        """Those of a call on such tensors, with so many output channels."""
        if self._w_scale.size not in (1, channels):
            raise ArgumentError(
                f"quantization has {self._w_scale.size} scales for w; "
                f"expected one, or {channels}: one an output channel"
            )
        dtypes = {"x": x.dtype, "y": x.dtype}
        if side_input and (side_input.dtype.is_integer or "side_input" in self._items):
            if "side_input" not in self._items:
                raise ArgumentError(
                    f"side_input has dtype {side_input.dtype}; expected it in the quantization too"
                )
            dtypes["side_input"] = side_input.dtype
        encodings: dict[str, Any] = {
            role: Encoding.checked(role, *(*items, dtypes[role])[:3])
            for role, items in self._items.items()
            if role in dtypes
        }
        w_scale = TensorSpec((channels,), DType.FLOAT32, x.device).canonical()
        return Encodings(w_scale, w_bits=w_bits, **encodings)

    def _w_scales(self, channels: int) -> NDArray[np.float32]:
        return np.ascontiguousarray(np.broadcast_to(self._w_scale, channels))


def _items(role: str, given: Any) -> tuple[Any, ...]:
    """The checked scale and zero point, and any type. Only the call tells the type of the others."""
    if not isinstance(given, tuple | list) or not 2 <= len(given) <= 2 + (role == "y"):
        raise ArgumentTypeError(
            f"{role} is {brief(given)}; expected a scale and a zero point, such as (0.02, 128)"
        )
    point = np.asarray(given[1])
    likely = DType.INT8 if point.dtype.kind == "i" and (point < 0).any() else DType.UINT8
    return Encoding.checked(role, *(*given, likely)[:3])[: len(given)]
