"""What a CUDA kernel that includes encodings.cuh is compiled with, and is given, for a problem."""

from __future__ import annotations

import struct

import numpy as np

from convengine.ir.encoding import Encoding, finite_factor
from convengine.ir.problem import Problem

_pack_scales = struct.Struct("2f").pack
_pack_integers = struct.Struct("2ifififi").pack


def encoding_macros(problem: Problem) -> dict[str, object]:
    """The header's macros. They do not depend on scales and zero points, and floats need none."""
    if not (encodings := problem.encodings):
        return {}
    return {
        "QUANTIZED": True,
        "RESULT_ELEMENT": problem.y.dtype,
        "SIDE_ELEMENT": (problem.epilogue.side_input or problem.y).dtype,
        "ROUNDS_SUMS": bool(encodings.sums),
        "HAS_TABLE": bool(encodings.table),
        "ENDS_WITH_TABLE": _ends_with_table(problem),
    }


def packed_encodings(problem: Problem) -> bytes:
    """The header's struct Encodings."""
    epilogue, encodings = problem.epilogue, problem.encodings
    if not encodings:
        return _pack_scales(epilogue.conv_scale, epilogue.side_input_scale)
    x, y, side, sums = (
        each or Encoding() for each in (encodings.x, encodings.y, encodings.side_input, encodings.sums)
    )
    rounded = (encodings.table or sums).unsigned
    scales = x.scale * epilogue.conv_scale, side.scale * epilogue.side_input_scale
    integers = _pack_integers(
        x.zero_point,
        side.zero_point,
        1 / y.scale,
        y.zero_point,
        1 / sums.scale,
        sums.unsigned.zero_point,
        rounded.scale,
        rounded.zero_point,
    )
    entries = encodings.entries or bytes(8)
    if _ends_with_table(problem):
        entries = y.encode(rounded.decode(np.frombuffer(entries, np.uint8))).astype(y.dtype.numpy).tobytes()
    return _pack_scales(*map(finite_factor, scales)) + integers + entries


def _ends_with_table(problem: Problem) -> bool:
    encodings, epilogue = problem.encodings, problem.epilogue
    return bool(
        encodings and encodings.table and encodings.y and not (epilogue.side_input or epilogue.activation)
    )
