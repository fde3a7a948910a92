"""A graph's steps in NumPy, for installs whose C is not built."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.executor import Run
from convengine.ir.encoding import Encoding
from convengine.ir.roles import Operands
from convengine.ir.tensor import TensorSpec, host_array
from convengine.runtimes.graph_steps import (
    SOURCE_ROLES,
    STATISTICS,
    GraphStep,
    GroupStatistics,
    Lookup,
    Pointwise,
    Reduce,
    Resample,
    RowNorm,
)


def build(step: GraphStep) -> Run:
    """The step's kernel, which runs on one thread."""

    @np.errstate(all="ignore")
    def run(operands: Operands, workspace: int, stream: int) -> None:
        if isinstance(step, Pointwise):
            own, *others = step.all_encodings
            sources = zip(step.sources, SOURCE_ROLES, others, strict=False)
            arrays = [_decoded(spec.as_numpy(getattr(operands, role)), each) for spec, role, each in sources]
            values = step.formula.evaluate(arrays, step.result.dtype.accumulator.numpy)
            step.result.as_numpy(operands.y)[...] = _encoded(values, own)
            return
        spec = step.source
        if isinstance(step, Lookup):
            step.result.as_numpy(operands.y)[...] = np.frombuffer(step.table, np.uint8)[
                spec.as_numpy(operands.x)
            ]
            return
        x = spec.as_numpy(operands.x).astype(np.float64)
        affine = [
            host_array(at, spec.shape[-1], spec.dtype.numpy) for at in (operands.w, operands.bias) if at
        ]
        match step:
            case GroupStatistics():
                result = TensorSpec((STATISTICS, *spec.shape[::2]), spec.dtype).as_numpy(operands.y)
                result[...] = _group_statistics(step, x, *affine)
            case Reduce():
                step.result.as_numpy(operands.y)[...] = _reduce(step.reduction, x)
            case RowNorm():
                step.result.as_numpy(operands.y)[...] = _row_norm(step, x, *affine)
            case Resample():
                values = _resample(step, _decoded(x, step.encodings[1]))
                step.result.as_numpy(operands.y)[...] = _encoded(values, step.encodings[0])

    return run


def _decoded(values: NDArray[Any], encoding: Encoding | None) -> NDArray[Any]:
    return encoding.decode(values) if encoding else values


def _encoded(values: NDArray[Any], encoding: Encoding | None) -> NDArray[Any]:
    return encoding.encode(values) if encoding else values


def _reduce(reduction: str, x: NDArray[Any]) -> Any:
    if reduction in ("max", "min"):
        return getattr(x, reduction)(1, keepdims=True, initial=-np.inf if reduction == "max" else np.inf)
    terms = {"l1": np.abs, "l2": np.square, "sum_of_squares": np.square}.get(reduction, np.positive)(x)
    total = terms.sum(1, keepdims=True)
    return total / x.shape[1] if reduction == "mean" else np.sqrt(total) if reduction == "l2" else total


def _group_statistics(step: GroupStatistics, x: NDArray[Any], scale: Any, shift: Any) -> Any:
    grouped = x.reshape(*x.shape[:2], step.groups, -1)
    mean, variance = (each((1, 3)).repeat(grouped.shape[3], 1) for each in (grouped.mean, grouped.var))
    centre, factor = mean.astype(scale.dtype), scale / np.sqrt(variance + step.epsilon)
    return centre, factor, shift - (mean - centre) * factor, mean - centre, variance


def _row_norm(step: RowNorm, x: NDArray[Any], scale: Any = 1, shift: Any = 0) -> Any:
    if step.kind == "layer_norm":
        return (x - x.mean(1, keepdims=True)) / np.sqrt(
            x.var(1, keepdims=True) + step.epsilon
        ) * scale + shift
    x = x - x.max(1, keepdims=True)
    logs = x - np.log(np.exp(x).sum(1, keepdims=True))
    return logs if step.kind == "log_softmax" else np.exp(logs)


def _resample(step: Resample, x: NDArray[Any]) -> Any:
    for axis, (indices, weights) in step.taps.items():
        taps = np.moveaxis(x, axis, -1)[..., indices]
        combined = (
            taps.max(-1, initial=-np.inf, where=indices >= 0)
            if step.is_max
            else (taps * weights).sum(-1, where=indices >= 0)
        )
        x = np.moveaxis(np.where((indices >= 0).any(1), combined, step.blank), -1, axis)
    return x
