"""A Problem as cuDNN's operation graph."""

from __future__ import annotations

import itertools
from typing import Any

from convengine.backend import Activation, DType, Epilogue, Handle, Operands, Problem, TensorSpec
from convengine_cudnn import constants as c
from convengine_cudnn.constants import Attribute, Descriptor, Pointwise, Type
from convengine_cudnn.context import Target
from convengine_cudnn.layouts import normalized_specs
from convengine_cudnn.library import library

_ACTIVATIONS = {
    Activation.RELU: Pointwise.RELU,
    Activation.RELU6: Pointwise.RELU,
    Activation.LEAKY_RELU: Pointwise.RELU,
    Activation.ELU: Pointwise.ELU,
    Activation.SIGMOID: Pointwise.SIGMOID,
    Activation.TANH: Pointwise.TANH,
    Activation.GELU: Pointwise.GELU,
    Activation.SILU: Pointwise.SWISH,
}


def tensor_id(role: str) -> int:
    """A tensor's id in the graph, which is its index in Operands."""
    return Operands._fields.index(role)


def operation_graph(problem: Problem, target: Target) -> Handle:
    """The graph of a problem's convolution and epilogue.

    There is no deconvolution node: a deconv is the backward-data pass of the mirrored conv.
    """
    kind, epilogue = problem.kind, problem.epilogue
    specs = normalized_specs(problem)
    tensors = {role: _tensor(spec, tensor_id(role)) for role, spec in specs.items()}
    if problem.dtype is DType.INT8:
        tensors["y"] = _tensor(specs["y"], tensor_id("y"), data_type=c.INT32)
    virtual_ids = itertools.count(len(Operands._fields))
    stages = [role for role in ("side_input", "bias") if role in tensors] + ["activation"] * bool(
        epilogue.activation
    )

    def result_of(stages_left: int) -> Handle:
        if not stages_left:
            return tensors[kind.result]
        return _tensor(specs["y"].dense(dtype=DType.FLOAT32), next(virtual_ids), virtual=True)

    value = result_of(len(stages))
    operations = [_convolution(problem, tensors | {kind.result: value})]
    for done, stage in enumerate(stages, start=1):
        operands: dict[Attribute, Any] = {c.OPERATION_FIRST: value}
        if stage == "activation":
            settings = _activation(epilogue)
        else:
            settings = {c.POINTWISE_MODE: Pointwise.ADD}
            scale = epilogue.side_input_scale if stage == "side_input" else 1.0
            operands |= {
                c.OPERATION_SECOND: tensors[stage],
                c.OPERATION_FIRST_SCALE: 1.0,
                c.OPERATION_SECOND_SCALE: scale,
            }
        settings[c.POINTWISE_PRECISION] = c.DATA_TYPES[DType.FLOAT32]
        value = result_of(len(stages) - done)
        operands |= {
            c.OPERATION_POINTWISE: library().make(Descriptor.POINTWISE, settings),
            c.OPERATION_RESULT: value,
        }
        operations.append(library().make(Descriptor.POINTWISE_OPERATION, operands))
    return target.make(Descriptor.GRAPH, {c.GRAPH_OPERATIONS: operations})


def _tensor(spec: TensorSpec, identity: int, virtual: bool = False, data_type: int | None = None) -> Handle:
    attributes = {
        c.TENSOR_DATA_TYPE: data_type or c.DATA_TYPES[spec.dtype],
        c.TENSOR_SHAPE: list(spec.shape),
        c.TENSOR_STRIDES: list(spec.strides),
        c.TENSOR_ID: identity,
        c.TENSOR_ALIGNMENT: spec.alignment,
        c.TENSOR_IS_VIRTUAL: virtual,
    }
    return library().make(Descriptor.TENSOR, attributes)


def _convolution(problem: Problem, tensors: dict[str, Handle]) -> Handle:
    kind, axes = problem.kind, problem.axes
    geometry = {
        c.CONVOLUTION_PRECISION: c.INT32
        if problem.dtype is DType.INT8
        else c.DATA_TYPES[problem.dtype.accumulator],
        c.CONVOLUTION_MODE: c.CROSS_CORRELATION,
        c.CONVOLUTION_AXES: len(axes),
        c.CONVOLUTION_BEFORE: [axis.before for axis in axes],
        c.CONVOLUTION_AFTER: [axis.evenest_after for axis in axes],
        c.CONVOLUTION_DILATIONS: list(problem.dilation),
        c.CONVOLUTION_STRIDES: list(problem.stride),
    }
    operations = {
        kind.narrow: Descriptor.FORWARD,
        kind.wide: Descriptor.BACKWARD_DATA,
        "w": Descriptor.BACKWARD_FILTER,
    }
    operation = operations[kind.result]
    codes = c.OPERATION_CODES[operation]
    scalar = Type.DOUBLE if problem.dtype is DType.FLOAT64 else Type.FLOAT
    attributes = {
        (codes["wide"], Type.DESCRIPTOR): tensors[kind.wide],
        (codes["w"], Type.DESCRIPTOR): tensors["w"],
        (codes["narrow"], Type.DESCRIPTOR): tensors[kind.narrow],
        (codes["geometry"], Type.DESCRIPTOR): library().make(Descriptor.CONVOLUTION, geometry),
        (codes["alpha"], scalar): problem.epilogue.conv_scale,
        (codes["beta"], scalar): 0.0,
    }
    return library().make(operation, attributes)


def _activation(epilogue: Epilogue) -> dict[Attribute, Any]:
    assert epilogue.activation
    parameters: dict[Activation, dict[Attribute, Any]] = {
        Activation.RELU6: {c.RELU_UPPER_CLIP: 6.0},
        Activation.LEAKY_RELU: {c.RELU_SLOPE: epilogue.alpha},
        Activation.ELU: {c.ELU_ALPHA: epilogue.alpha},
    }
    return {c.POINTWISE_MODE: _ACTIVATIONS[epilogue.activation]} | parameters.get(epilogue.activation, {})
