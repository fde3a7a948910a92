"""Reads a problem from the one line that `str(problem)` writes, or from a shorter form of it."""

import re
from dataclasses import replace
from typing import Any

from convengine._support.limits import MAX_LINE_LENGTH
from convengine.errors import ArgumentError, brief, nearest_known
from convengine.ir.arguments import Options, checked_activation, describe
from convengine.ir.encoding import DEFAULT_ENTRIES, Encoding
from convengine.ir.epilogue import Activation
from convengine.ir.problem import Kind, Problem
from convengine.ir.prologue import Prologue
from convengine.ir.quantization import Quantization
from convengine.ir.tensor import ALL_DTYPES, MAX_ALIGNMENT, DType, Ints, Layout, TensorSpec

EXAMPLE = "conv x=1x64x56x56 w=64x64x3x3 padding=1 bias activation=relu"

_PER_AXIS = ("stride", "padding", "output_padding", "dilation")
_NUMBERS = {"groups": int, "conv_scale": float, "side_input_scale": float, "alpha": float, "beta": float}
_PROLOGUE = ("x_scale", "x_shift", "x_activation", "x_alpha", "x_beta")
_ENCODINGS = ("x_encoding", "y_encoding", "side_input_encoding", "sums_encoding", "table_encoding")
_QUANTIZED = (*_ENCODINGS, "w_bits")
_FIELDS = ("x", "w", "y", "bias", "side_input", "activation", *_PER_AXIS, *_NUMBERS, *_PROLOGUE, *_QUANTIZED)
_FLAGS = (
    "bias",
    "side_input",
    "x_scale",
    "x_shift",
    "prepacked",
    "channels_last",
    *_ENCODINGS,
    *ALL_DTYPES,
)
_TENSOR = re.compile(r"(?P<head>[^/@]*)(/(?P<layout>cl|-?\d+(,-?\d+)*))?(@(?P<alignment>\d+))?")


def parse_kind(name: object) -> Kind:
    """The Kind of that name. An unknown one raises ArgumentError, which suggests the nearest."""
    if not isinstance(name, str) or name not in list(Kind):
        raise ArgumentError(f"the pass {name!r} is unknown. {nearest_known(str(name), map(str, Kind))}")
    return Kind(name)


def parse_problem(line: str, device: str = "cpu") -> Problem:
    """Reads a problem from a line such as EXAMPLE.

    Tensors go by role, so a backward pass gives x and w too.
    """
    if len(line) > MAX_LINE_LENGTH:
        raise ArgumentError(
            f"the problem {brief(line)} is longer than the limit of {MAX_LINE_LENGTH} characters"
        )
    name, *words = line.lower().split() or [""]
    kind = parse_kind(name)
    fields = _fields(words)
    dtypes = [dtype for name, dtype in ALL_DTYPES.items() if name in fields] or [DType.FLOAT32]
    if len(dtypes) > 1:
        raise ArgumentError(f"the problem names the types {' and '.join(dtypes)}; expected one")
    layout = Layout.CHANNELS_LAST if "channels_last" in fields else Layout.ROW_MAJOR
    for role in "xw":
        if role not in fields:
            raise ArgumentError(f"the problem {line!r} has no {role}; expected a line such as {EXAMPLE!r}")

    encodings = _encodings(fields, kind, dtypes[0])
    real = DType.FLOAT32 if encodings else dtypes[0]
    types = {"w": DType.INT8, **{role: each.dtype for role, each in encodings.items()}} if encodings else {}

    def tensor(role: str) -> TensorSpec:
        match = _match(role, fields[role])
        shape = tuple(_number(role, fields[role], extent, int) for extent in match["head"].split("x"))
        return _stored(match, shape, types.get(role, real), device, layout)

    x, w, options = tensor("x"), tensor("w"), _options(fields)
    if encodings:
        side = encodings.get("side_input")
        quantization = Quantization(encodings["x"][:2], 1, encodings.get("y"), side and side[:2])
        options = options._replace(quantization=quantization)
    forward = Kind.DECONV if kind.is_deconv else Kind.CONV
    if not kind.is_deconv and "output_padding" in fields:
        raise ArgumentError(f"output_padding is given for {kind}; expected it for a deconv pass only")
    y = tensor("y") if "y" in fields else describe(forward, {"x": x, "w": w}, options)[1]
    bias = side_input = None
    if "bias" in fields:
        match = _match("bias", fields["bias"])
        bias = _stored(match, y.shape[1:2], DType.of(match["head"] or real), device, layout)
    if "side_input" in fields:
        like_y = TensorSpec(y.shape, types.get("side_input", real), device, y.strides, MAX_ALIGNMENT)
        side_input = tensor("side_input") if fields["side_input"] else like_y if encodings else y
    specs = {"x": x, "w": w, "y": y, "bias": bias, "side_input": side_input}
    problem = describe(forward, specs, options, "prepacked" in fields, int(fields.get("w_bits", 8)))[0]
    if problem.encodings:
        sums, table = encodings.get("sums"), encodings.get("table")
        rounding = replace(problem.encodings, sums=sums, table=table, entries=DEFAULT_ENTRIES * bool(table))
        problem = replace(problem, encodings=rounding)
    if fields.get("activation") == Activation.PRELU:
        slope = problem.y.dense(shape=y.shape[1:2], dtype=real).canonical()
        problem = replace(
            problem, epilogue=replace(problem.epilogue, activation=Activation.PRELU, slope=slope)
        )
    if any(name in fields for name in _PROLOGUE):
        if kind != forward or encodings:
            raise ArgumentError(f"{kind} in {problem.dtype} cannot take the prologue of {line!r}")
        problem = replace(problem, prologue=_prologue(fields, problem.x))
    if (kind != forward and problem.epilogue) or (kind.result == "w" and problem.prepacked):
        raise ArgumentError(f"{kind} cannot take the epilogue or the prepacked weights of {line!r}")
    return replace(problem, kind=kind)


def _encodings(fields: dict[str, str], kind: Kind, dtype: DType) -> dict[str, Encoding]:
    """Those of a quantized problem, by role."""
    if not dtype.is_integer:
        for name in filter(fields.__contains__, _QUANTIZED):
            raise ArgumentError(f"{name} is given for {dtype}; expected it with int8 or uint8 only")
        return {}
    if kind.result != "y":
        raise ArgumentError(f"{kind} cannot be in {dtype}; only conv and deconv are quantized")
    if fields.get("w_bits", "8") not in ("7", "8"):
        raise ArgumentError(f"w_bits is {fields['w_bits']!r}; expected 7 or 8")
    if "table_encoding" in fields and "sums_encoding" not in fields:
        raise ArgumentError(
            "table_encoding is given alone; expected sums_encoding too, which picks its entry"
        )
    encodings = {"x": Encoding(dtype=dtype)}
    for name in filter(fields.__contains__, _ENCODINGS):
        role, parts = name.removesuffix("_encoding"), (fields[name] or "1:0").split(":")
        element = parts.pop(0) if len(parts) == 3 else dtype
        if role == "x" and element != dtype:
            raise ArgumentError(f"{name} is {fields[name]!r}; expected the problem's type, {dtype}")
        try:
            scale, point = parts
            numbers = float(scale), int(point)
        except ValueError:
            raise ArgumentError(
                f"{name} is {fields[name]!r}; expected a scale and a zero point, as in {dtype}:0.02:5"
            ) from None
        encodings[role] = Encoding.checked(role, *numbers, element)
    return encodings


def _prologue(fields: dict[str, str], x: TensorSpec) -> Prologue:
    shapes = {f"{rows}x{x.shape[1]}": (rows, x.shape[1]) for rows in (1, x.shape[0])}

    def tensor(role: str) -> TensorSpec | None:
        if role not in fields:
            return None
        shape = shapes.get(fields[role] or f"1x{x.shape[1]}")
        if shape is None:
            raise ArgumentError(
                f"{role} is {fields[role]!r}; expected {' or '.join(shapes)}, one value a channel of x"
            )
        return x.dense(Layout.ROW_MAJOR, shape=shape).canonical()

    alpha, beta = (
        _number(name, fields[name], fields[name], float) if name in fields else None
        for name in ("x_alpha", "x_beta")
    )
    activation = checked_activation(fields.get("x_activation"), alpha, beta, "x_")
    return Prologue(tensor("x_scale"), tensor("x_shift"), *activation)


def _fields(words: list[str]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        known = _FIELDS if equals else _FLAGS
        if name not in known:
            raise ArgumentError(f"{word!r} means nothing in a problem. {nearest_known(name, known)}")
        if name in fields:
            raise ArgumentError(f"{name} is given twice in the problem; expected it once")
        fields[name] = value
    return fields


def _number(name: str, whole: str, text: str, convert: type) -> Any:
    try:
        return convert(text)
    except ValueError:
        raise ArgumentError(f"{name} is {whole!r}; expected numbers as in {EXAMPLE!r}") from None


def _match(role: str, text: str) -> re.Match[str]:
    match = _TENSOR.fullmatch(text)
    if not match:
        raise ArgumentError(
            f"{role} is {text!r}; expected a form such as 1x3x8x8, 1x3x8x8/cl or 2x3x8/48,16,2"
        )
    return match


def _stored(match: re.Match[str], shape: Ints, dtype: DType, device: str, layout: Layout) -> TensorSpec:
    if match["layout"] in (None, "cl"):
        strides = (Layout.CHANNELS_LAST if match["layout"] else layout).strides(shape)
    else:
        strides = tuple(map(int, match["layout"].split(",")))
    return TensorSpec(shape, dtype, device, strides, int(match["alignment"] or MAX_ALIGNMENT))


def _options(fields: dict[str, str]) -> Options:
    activation = fields.get("activation")
    # No call has a PReLU.
    values: dict[str, Any] = {"activation": None if activation == Activation.PRELU else activation}
    count = fields["x"].count("x") - 1
    for name, text in fields.items():
        if name in _NUMBERS:
            values[name] = _number(name, text, text, _NUMBERS[name])
        elif name == "padding" and text in ("same", "valid"):
            values[name] = text
        elif name in _PER_AXIS:
            ends = [[_number(name, text, end, int) for end in item.split(":")] for item in text.split("x")]
            items = [pair if len(pair) > 1 else pair[0] for pair in ends]
            values[name] = items * count if len(items) == 1 else items
    return Options(**values)
