"""The problems that every backend is checked on: small, but at the edges where kernels go wrong."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from convengine.ir.epilogue import Activation
from convengine.ir.notation import parse_problem
from convengine.ir.problem import Problem

# Each is checked in its forward pass and both backward ones, in both layouts.
_GEOMETRIES = (
    "conv x=2x16x9x10 w=32x16x3x3 padding=1",
    "conv x=3x5x11x7 w=7x5x3x2 stride=2x1 padding=2x0 dilation=1x2",
    "conv x=2x3x17x19 w=16x3x7x7 stride=2 padding=3",
    "conv x=2x24x6x6 w=40x24x1x1",
    "conv x=4x4x8x8 w=8x4x1x1 stride=2",
    "conv x=2x16x8x9 w=16x16x3x3 stride=2 padding=0:1x1:2",
    "conv x=2x16x7x9 w=24x4x3x3 padding=1 groups=4",
    "conv x=2x24x9x8 w=24x1x3x3 stride=2 padding=1 groups=24",
    "conv x=1x2x9x11 w=6x1x3x3 groups=2",
    "conv x=2x1x10x10 w=8x1x3x3 padding=4",
    "conv x=2x8x31 w=16x8x5 stride=3 padding=2",
    "conv x=1x16x40 w=16x1x7 padding=6:0 dilation=2 groups=16",
    "conv x=2x8x5x6x7 w=8x8x3x3x3 stride=1x2x1 padding=1",
    "deconv x=2x16x5x6 w=16x8x4x4 stride=2 padding=1",
    "deconv x=2x6x4x5 w=6x2x3x2 stride=3x2 padding=1x0 output_padding=2x1 groups=2",
    "deconv x=1x2x8x8 w=2x3x2x2 padding=0x3 dilation=2 output_padding=1",
    "deconv x=1x8x3x3 w=8x8x3x3 stride=2 padding=0:1 output_padding=1",
    "deconv x=2x8x13 w=8x4x8 stride=4 padding=2",
    "deconv x=1x8x3x4x3 w=8x8x2x2x2 stride=2",
)
_TYPED = (_GEOMETRIES[0], _GEOMETRIES[1], _GEOMETRIES[7], _GEOMETRIES[13])
_STRIDED = (
    "conv x=2x8x6x6/1152,144,24,2 w=8x8x3x3/144,18,6,2 y=2x8x6x6/672,42,7,1 padding=1",
    "conv x=2x8x6x6/288,36,-6,-1 w=8x8x3x3/-72,9,3,1 y=2x8x6x6/288,-36,6,1 padding=1",
    "conv x=2x8x6x6/576,1,96,16 w=8x8x3x3/1,8,192,64 y=2x8x6x6/864,1,144,24 padding=1",
    "conv float16 x=2x8x12x12/cl@2 w=16x8x3x3/cl@4 y=2x16x12x12/cl@8 padding=1",
)
_BROADCAST = "conv_backward_filter x=2x8x6x6 w=8x8x3x3 y=2x8x4x4/0,0,0,0"
_EPILOGUES = (
    *(f"bias activation={activation}" for activation in Activation if activation is not Activation.PRELU),
    "bias activation=hardsigmoid alpha=0.4 beta=0.3",
    "bias activation=clip alpha=-inf beta=0.25",
    "side_input activation=clip alpha=-0.5 beta=inf",
    "bias",
    "side_input activation=relu",
    "bias side_input activation=relu prepacked",
    "bias conv_scale=0.5 activation=elu alpha=0.3",
    "bias side_input conv_scale=-1.5 side_input_scale=0.25 activation=leaky_relu alpha=0.2",
    "float16 bias=float32 side_input conv_scale=0.5 activation=relu",
    "bfloat16 bias activation=relu prepacked",
    "float64 bias=float32 side_input activation=gelu",
)
# What only a graph poses, and only on a CPU.
_GRAPH_FUSIONS = (
    "x_scale x_shift x_activation=relu bias activation=prelu prepacked",
    "x_scale={rows} side_input activation=prelu",
    "x_activation=leaky_relu x_alpha=0.1",
    "float16 x_scale x_shift={rows} x_activation=hardswish activation=prelu",
    "bias activation=prelu",
)
_QUANTIZED = (
    "uint8 x_encoding=0.02:131 y_encoding=0.3:7 bias prepacked",
    "int8 x_encoding=0.5:-3 y_encoding=0.01:-20 bias activation=relu",
)
_QUANTIZED_FUSIONS = (
    "uint8",
    "uint8 y_encoding w_bits=7 prepacked",
    "uint8 x_encoding=0.1:255 y_encoding=int8:0.05:127 activation=relu6 prepacked",
    "int8 x_encoding=0.1:-128 y_encoding=uint8:0.02:100 bias activation=clip alpha=-0.3 beta=0.7",
    "int8 bias side_input conv_scale=-1.5 side_input_scale=0.25 activation=leaky_relu",
    "uint8 x_encoding=0.1:9 y_encoding=0.04:30 bias activation=hardswish prepacked",
    "uint8 y_encoding=0.1:0 bias side_input side_input_encoding=0.07:99 activation=relu prepacked",
    "int8 y_encoding=0.1:5 side_input side_input_encoding=0.03:-9 side_input_scale=-2 activation=silu",
    "uint8 y_encoding=0.1:128 side_input conv_scale=0.5 activation=prelu",
    "uint8 y_encoding=0.1:3 sums_encoding=0.13:120 bias side_input side_input_encoding=0.08:9 prepacked",
    "uint8 sums_encoding=0.13:120 bias activation=gelu",
    "uint8 y_encoding=0.1:70 sums_encoding=0.13:120 table_encoding=0.05:31 side_input prepacked",
)


def _passes(line: str) -> Iterator[str]:
    kind, rest = line.split(" ", 1)
    return (f"{kind}{suffix} {rest}" for suffix in ("", "_backward_data", "_backward_filter"))


def problems(device: str = "cpu") -> list[Problem]:
    """The standard suite: all six passes, over geometries, layouts, types, strides and fusions."""
    layouts = "", "channels_last"
    typed = [f"{line} {dtype}" for line in _TYPED for dtype in ("float64", "float16", "bfloat16")]
    plain = [f"{line} {layout}" for line, layout in itertools.product((*_GEOMETRIES, *typed), layouts)]
    lines = [line for forward in (*plain, *_STRIDED) for line in _passes(forward)]
    lines += [_BROADCAST, f"{_GEOMETRIES[0].replace('conv', 'conv_backward_data')} prepacked"]
    lines += [f"{_GEOMETRIES[0]} {e} {layout}" for e, layout in itertools.product(_EPILOGUES, layouts)]
    lines += [f"{line} channels_last {e}" for line in _TYPED[1:] for e in _EPILOGUES[-6:]]
    if device == "cpu":
        for line, fusion, layout in itertools.product((*_TYPED, _GEOMETRIES[3]), _GRAPH_FUSIONS, layouts):
            rows = "x".join(map(str, parse_problem(line).x.shape[:2]))
            lines.append(f"{line} {fusion.format(rows=rows)} {layout}")
    return [parse_problem(line, device) for line in lines]


def quantized_problems(device: str = "cpu") -> list[Problem]:
    """The suite for int8 and uint8. A backend without them serves it through floats."""
    lines = [" ".join(each) for each in itertools.product(_GEOMETRIES, _QUANTIZED, ("", "channels_last"))]
    lines += (f"{line} {each} channels_last" for line in _TYPED for each in _QUANTIZED_FUSIONS)
    lines += (f"{line} {_QUANTIZED[0]}" for line in _STRIDED[:3])
    return [parse_problem(line, device) for line in lines]
