"""Compares a frozen model's outputs with the original's, by the original's own sensitivity to rounding."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

Outputs = dict[str, Tensor]  # By their paths in a model's result.

# A sum of many terms, or Winograd's transform, rounds by many units in the last place.
_UNITS = 64
_TF32_ROUNDING = 2.0**-11
_QUANTIZED_ROUNDING = 2.0**-8  # The least error moves a value that lies at a tie by a whole unit.
_MARGIN = 6  # Over what disturbed weights change.
_MAX_DEPTH = 8


def outputs_of(value: Any, path: str = "result", depth: int = 0) -> Outputs:
    """Every tensor, array and number in a result, whatever containers and objects hold them."""
    if isinstance(value, Tensor):
        return {path: value.detach().to_dense()}
    if isinstance(value, numbers.Number | np.ndarray) and np.asarray(value).dtype.kind in "biufc":
        return {path: torch.tensor(np.array(value))}
    found: Outputs = {}
    for key, item in _items(value) if depth < _MAX_DEPTH else ():
        found |= outputs_of(item, f"{path}[{key!r}]", depth + 1)
    return found


def _items(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, tuple | list):
        yield from enumerate(value)
    elif dataclasses.is_dataclass(value):
        yield from ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    elif not callable(value):
        yield from getattr(value, "__dict__", {}).items()


def rounding_of(tensor: Tensor, has_tf32: bool) -> float:
    """The relative error that computing with the tensor may well have."""
    dtype, device = tensor.dtype, tensor.device.type
    if (
        dtype is torch.float32
        and torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
    ):
        dtype = torch.get_autocast_dtype(device)
    if dtype is torch.float32 and tensor.is_cuda and has_tf32:
        return _TF32_ROUNDING
    return torch.finfo(dtype).eps * (_UNITS if dtype.itemsize >= 4 else 0.5)


def _is_quantized(model: nn.Module) -> bool:
    nodes = (
        node for each in model.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes
    )
    return any(getattr(node.target, "namespace", None) == "quantized_decomposed" for node in nodes)


@torch.no_grad()
def disturb(model: nn.Module, has_tf32: bool) -> float:
    """Changes each weight as much as rounding may, and returns the largest such share."""
    generator, largest = torch.Generator().manual_seed(0), 0.0
    least = _QUANTIZED_ROUNDING * _is_quantized(model)
    weights = *model.parameters(), *(each for each in model.buffers() if each.dim() > 1 or least)
    for weight in (each for each in weights if each.is_floating_point() and each.layout is torch.strided):
        largest = max(largest, rounding := max(rounding_of(weight, has_tf32), least))
        noise = torch.empty(weight.shape, device="cpu").uniform_(-rounding, rounding, generator=generator)
        # A whole number may be an index, and an infinity a mask.
        weight.data = weight.where(weight == weight.round(), weight + weight * noise.to(weight.device)).to(
            weight.dtype
        )
    return largest


def disagreement(found: Outputs, expected: Outputs, disturbed: Outputs, rounding: float) -> str:
    """How an output differs by more than rounding explains, or "".

    An output is passed over if rounding alone changes its shape, as it may for a detector's boxes.
    """
    if found.keys() != expected.keys() == disturbed.keys():
        return f"it differs from the original in having {min(found.keys() ^ expected.keys())}"
    for path in sorted(found.keys() & expected.keys() & disturbed.keys()):
        ours, theirs, other = found[path], expected[path], disturbed[path]
        if theirs.shape != other.shape:
            continue
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{path} has another shape or type than the original's"
        if theirs.is_floating_point() or theirs.is_complex():
            gap, usual, size = (
                _gap(ours, theirs),
                _gap(other, theirs, 0),
                _gap(theirs, torch.zeros_like(theirs), 0),
            )
            own = torch.finfo(theirs.dtype).eps if theirs.itemsize < 4 else 0
            if not gap <= _MARGIN * usual + 2 * max(rounding, own) * size:
                return f"{path}, of up to {size:.2g}, differs from the original's by {gap:.2g}"
        # Of many near ties, a few fall another way each time.
        elif (wrong := int((ours != theirs).sum())) > _MARGIN * int(
            (other != theirs).sum()
        ) + rounding * theirs.numel():
            return f"{path} differs from the original's in {wrong} of {theirs.numel()} places"
    return ""


def _gap(one: Tensor, other: Tensor, beyond: float = float("inf")) -> float:
    """The largest difference. Where just one is not finite, that is `beyond`."""
    is_same = (one == other) | (one.isnan() & other.isnan())
    gaps = (one - other).abs().double().nan_to_num(beyond, beyond).masked_fill(is_same, 0)
    return float(gaps.max()) if gaps.numel() else 0.0
