"""Reads a call's arrays, which come in the order of `roles.POSITIONS`, and checks them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convengine.arrays import adapters
from convengine.dispatch.packed import PackedWeights
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.ir.arguments import Options, argument_names, describe
from convengine.ir.problem import Kind, Problem
from convengine.ir.tensor import TensorSpec

_MAX_OVERLAP_WORK: Any = 100_000  # NumPy's annotations allow only its two special values.


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Adds an argument's name to the errors of an adapter, which does not know it."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"{name}: {error}") from error


class Request(NamedTuple):
    """A call that has passed all checks but those on addresses."""

    problem: Problem
    result: TensorSpec  # In the caller's order of axes, as are `specs`.
    specs: dict[str, TensorSpec]  # Of the arrays that were given, by role.
    misaligned: dict[str, TensorSpec]  # The inputs that no kernel can read where they are, by role.
    w_scale: NDArray[np.float32] | None = None  # That operand's values, if the problem is quantized.


def examine(
    kind: Kind, arrays: Sequence[Any], options: Options, stream: int, planning: bool = False
) -> Request:
    """Validates a call's arrays and options, and describes them as a Request.

    Bad arguments raise ArgumentError or ArgumentTypeError.

    When `planning`, nothing runs on the arrays, so they may be TensorSpecs, or require gradients.
    """
    specs: dict[str, TensorSpec] = {}
    misaligned: list[str] = []
    for name, role, array in zip(argument_names(kind), kind.call_roles, arrays, strict=True):
        if array is None:
            continue
        if planning and isinstance(array, TensorSpec):
            specs[role] = array
            continue
        if isinstance(array, PackedWeights) and name != "w":
            raise ArgumentTypeError(f"{name} is {array!r}; expected an array, as only w may be prepacked")
        with naming(name):
            adapter = adapters[type(array)]
            adapter.locate(array, stream)
            spec, writable, needs_gradient, is_misaligned = adapter.inspect(array, stream)
        if needs_gradient and not planning:
            raise ArgumentError(
                f"{name} requires grad, and this function records no gradients. Use convengine.torch for "
                f"autograd; or pass {name}.detach(), or call it under torch.no_grad()"
            )
        if name == "out" and not writable:
            raise ArgumentError(
                "out is read-only, misaligned or a copy; expected an array that can be written"
            )
        specs[role] = spec
        misaligned += [role] * is_misaligned

    prepacked = isinstance(arrays[1], PackedWeights)
    problem, result = describe(kind, specs, options, prepacked, arrays[1]._bits if prepacked else 8)
    require_stream_fits(stream, problem.device)
    if result.size and not result.layout and _overlaps_itself(result):
        raise ArgumentError(
            f"out has shape {result.shape} and strides {result.strides}, so that its elements overlap; "
            "expected each to have memory of its own"
        )
    w_scale = options.quantization._w_scales(problem.y.shape[1]) if problem.encodings else None
    return Request(problem, result, specs, {role: problem.tensors[role] for role in misaligned}, w_scale)


def require_stream_fits(stream: int, device: str) -> None:
    """Raises ArgumentError for a stream with arrays on the CPU."""
    if stream and device == "cpu":
        raise ArgumentError(f"stream is {stream}; expected None for arrays on the CPU")


def _overlaps_itself(spec: TensorSpec) -> bool:
    """Whether two of a tensor's elements may share an address.

    It is also true for the rare strides that interleave without touching.
    """
    reach = 0
    for stride, extent in sorted(zip(map(abs, spec.strides), spec.shape, strict=True)):
        if extent > 1 and stride <= reach:
            return True
        reach += stride * (extent - 1)
    return False


def share_memory(one: TensorSpec, one_address: int, other: TensorSpec, other_address: int) -> bool:
    """Whether two tensors have a byte in common. It reads no element, so they may be on a GPU."""
    try:
        return bool(
            np.shares_memory(one.as_numpy(one_address), other.as_numpy(other_address), _MAX_OVERLAP_WORK)
        )
    except np.exceptions.TooHardError:
        return True
