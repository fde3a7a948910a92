"""Workloads: lists of layers, from JSON files or ONNX models, and the problems that they pose."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Annotated, Literal

import pydantic
from pydantic import Field, StrictInt

from convengine._support.files import explain_invalid, read_json
from convengine._support.limits import MAX_ENTRIES, MAX_WORKLOAD_BYTES
from convengine.config import AnyCase, Fields
from convengine.errors import ArgumentError, ArgumentTypeError, ConfigError
from convengine.ir.notation import parse_problem
from convengine.ir.problem import Problem
from convengine.ir.tensor import Layout

PASSES = "forward", "backward_data", "backward_filter"

_Ints = Annotated[tuple[StrictInt, ...], Field(max_length=5, fail_fast=True)]
_Ends = Annotated[tuple[StrictInt | tuple[StrictInt, StrictInt], ...], Field(max_length=3, fail_fast=True)]
_Batches = Annotated[tuple[Annotated[StrictInt, Field(ge=1)], ...], Field(min_length=1, fail_fast=True)]


class Layer(Fields):
    """One conv or deconv layer of a workload. `x` is one sample's shape, and `w` is in PyTorch's order."""

    name: str = ""
    group: str = ""
    op: Annotated[Literal["conv", "deconv"], AnyCase] = "conv"
    x: _Ints
    w: _Ints
    stride: StrictInt | _Ints = 1
    padding: Annotated[StrictInt | Literal["same", "valid"] | _Ends, AnyCase] = 0
    output_padding: StrictInt | _Ints = 0
    dilation: StrictInt | _Ints = 1
    groups: StrictInt = 1
    bias: bool = False
    side_input: bool = False
    activation: Annotated[str, Field(pattern=r"^\w+$"), AnyCase] | None = None
    dtype: Annotated[Literal["float64", "float32", "float16", "bfloat16", "int8", "uint8"], AnyCase] = (
        "float32"
    )
    cpu_batches: _Batches = (1,)
    gpu_batches: _Batches = (1,)

    def batches(self, device: str) -> tuple[int, ...]:
        """The batch sizes to tune for on `device`."""
        return self.cpu_batches if device == "cpu" else self.gpu_batches

    def problem(
        self,
        which: str,
        batch: int,
        device: str,
        layout: Layout,
        dtype: str | None = None,
        prepacked: bool = False,
    ) -> Problem:
        """The problem of one of the layer's passes, at one batch size.

        `which` is one of PASSES. Only the forward pass has the epilogue and prepacked weights.
        """
        forward = which == "forward"
        words = [self.op if forward else f"{self.op}_{which}", dtype or self.dtype]
        values = {"x": (batch, *self.x)} | self.model_dump(
            include={"w", "stride", "padding", "dilation", "groups"}
        )
        if self.op == "deconv" or _spell(self.output_padding).strip("0x"):
            values["output_padding"] = self.output_padding
        words += [f"{name}={_spell(value)}" for name, value in values.items()]
        is_quantized = words[1].endswith("int8")
        flags = {
            "channels_last": layout is Layout.CHANNELS_LAST,
            "bias": forward and self.bias,
            "side_input": forward and self.side_input,
            f"activation={self.activation}": forward and self.activation,
            "prepacked": forward and prepacked,
            "y_encoding": is_quantized,
            "side_input_encoding": is_quantized and self.side_input,
        }
        return parse_problem(" ".join(words + [flag for flag, given in flags.items() if given]), device)


def _spell(value: object, separators: str = "x:") -> str:
    if isinstance(value, tuple):
        return separators[0].join(_spell(item, separators[1:]) for item in value)
    return str(value)


def read_workload(path: str | os.PathLike[str]) -> list[Layer | str]:
    """Reads a workload file: a JSON list, each item a layer or a problem's line."""
    items = read_json(path, MAX_WORKLOAD_BYTES)
    if not isinstance(items, list) or not items:
        raise ConfigError(f"{path}: expected a JSON list of one or more layers")
    if len(items) > MAX_ENTRIES:
        raise ConfigError(f"{path}: it has {len(items):,} layers, and the limit is {MAX_ENTRIES:,}")
    layers: list[Layer | str] = []
    for number, item in enumerate(items, start=1):
        try:
            layers.append(item if isinstance(item, str) else Layer.model_validate(item))
        except pydantic.ValidationError as error:
            raise ConfigError(f"{path}, layer {number}: {explain_invalid(error)}") from error
    return layers


def problems_of(
    layers: Sequence[Layer | str],
    device: str,
    passes: Sequence[str] = PASSES[:1],
    batches: Sequence[int] | None = None,
    layout: Layout = Layout.ROW_MAJOR,
    dtype: str | None = None,
    prepacked: bool = False,
) -> dict[Problem, str]:
    """The distinct problems of a workload, each with the name of the first layer that poses it.

    An item that is a problem's line is taken as written: the batches, passes and other settings do not apply.
    """
    count = sum(
        1 if isinstance(each, str) else len(batches or each.batches(device)) * len(passes) for each in layers
    )
    if count > MAX_ENTRIES:
        raise ConfigError(
            f"its layers, batches and passes make {count:,} problems, and the limit is {MAX_ENTRIES:,}"
        )
    problems: dict[Problem, str] = {}
    for number, layer in enumerate(layers, start=1):
        name = getattr(layer, "name", "") or f"layer {number}"
        try:
            if isinstance(layer, str):
                problems.setdefault(parse_problem(layer, device), name)
                continue
            for batch in batches or layer.batches(device):
                for which in passes:
                    problems.setdefault(layer.problem(which, batch, device, layout, dtype, prepacked), name)
        except (ArgumentError, ArgumentTypeError) as error:
            raise ConfigError(f"{name}: {error}") from error
    return problems
