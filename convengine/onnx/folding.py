"""Computes nodes whose inputs are constants or follow from shapes, as the model is loaded."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from convengine.graph import extents
from convengine.graph.extents import Expression, Shape
from convengine.onnx import geometry
from convengine.onnx.calls import Call, Table, axes_in, axis_in
from convengine.onnx.values import Declined, Stretched, Symbolic, Value, symbolic
from convengine.onnx.weights import numpy_type

FOLDS = Table()

_MAX_GROWN = 2**24  # The elements of a constant that is larger than its node's inputs.
_MAX_ITEMS = 256  # Of a symbolic value.
_MAX_FACTORS = 32  # In a polynomial that is multiplied out.


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # Integers round towards zero.


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": np.mod,
    "Fmod": np.fmod,
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Reciprocal": np.reciprocal,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Where": np.where,
}
_ARITIES = dict.fromkeys(
    ("Neg", "Abs", "Sign", "Sqrt", "Exp", "Reciprocal", "Floor", "Ceil", "Round", "Not"), 1
)
_POLYNOMIAL = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg}


def _known(call: Call, index: int = 0) -> NDArray[Any] | Symbolic:
    value = call.value(index)
    if not isinstance(value, np.ndarray | Symbolic):
        raise Declined("it is not one of convengine's operators")
    if value.dtype.kind not in "biuf" or value.dtype.isbuiltin != 1:
        raise Declined(f"it works on {value.dtype}")
    return value


def _items(value: NDArray[Any] | Symbolic) -> NDArray[Any]:
    return value.items if isinstance(value, Symbolic) else value


def _like(value: NDArray[Any] | Symbolic, items: Any) -> Value:
    return symbolic(items, value.dtype) if isinstance(value, Symbolic) else np.asarray(items)


def is_small(shape: Sequence[Any]) -> bool:
    """Whether a constant of that fixed shape may be written out, however small its node's inputs are."""
    return bool(math.prod(shape) <= _MAX_GROWN)


def _require_small(shape: Sequence[Any], *inputs: NDArray[Any] | Symbolic) -> None:
    """A few nodes could otherwise fill all memory while the model is loaded."""
    is_symbolic = any(isinstance(each, Symbolic) for each in inputs)
    if math.prod(shape) > (
        _MAX_ITEMS if is_symbolic else max([_MAX_GROWN, *(_items(v).size for v in inputs)])
    ):
        raise Declined("its result is too large to be computed ahead")


@np.errstate(all="ignore")
def _on_numbers(name: str, dtypes: tuple[Any, ...], *numbers: Any) -> Any:
    return _FUNCTIONS[name](*map(np.asarray, numbers, dtypes)).item()


@np.errstate(all="ignore")
def _cast_number(number: Any, dtype: Any) -> Any:
    return np.asarray(number).astype(dtype).item()


def _is_natural(item: Any, call: Call) -> bool:
    """Whether an item is certainly not negative."""
    if not isinstance(item, Expression):
        return bool(item >= 0)
    return item in call.scope.extents or all(
        factor > 0 and all(Expression({(atom,): 1}) in call.scope.extents for atom in monomial)
        for monomial, factor in item.terms.items()
    )


def _on_items(call: Call, name: str, dtypes: tuple[Any, ...], *items: Any) -> Any:
    """One element of the result. It is a polynomial where it can be, since those can be compared."""
    if name == "Where" and not isinstance(items[0], Expression):
        return items[1] if items[0] else items[2]
    if not extents.is_known(items) and all(dtype.kind == "i" and dtype.itemsize >= 4 for dtype in dtypes):
        factors = sum(len(m) for each in items if isinstance(each, Expression) for m in each.terms)
        if name in _POLYNOMIAL and factors <= _MAX_FACTORS:
            return _POLYNOMIAL[name](*items)  # type: ignore[operator]
        if name in ("Div", "Mod") and items[1] != 0 and all(_is_natural(each, call) for each in items):
            result = items[0] // items[1] if name == "Div" else items[0] % items[1]
            call.scope.extents.update([result] if isinstance(result, Expression) else [])
            return result
        if name == "Equal" and items[0] == items[1]:
            return True
        if name == "Equal" and _is_natural(items[0], call) and extents.is_known(items[1]) and items[1] < 0:
            return False
    return extents.call(_on_numbers, name, dtypes, *items)


@FOLDS.of(*_FUNCTIONS.keys() - {"Fmod"})
def _elementwise(call: Call) -> Value:
    name = "Fmod" if call.op == "Mod" and call.integer("fmod", 0) else call.op
    count = (
        max(len(call.names), 1) if name in ("Max", "Min") else 3 if name == "Where" else _ARITIES.get(name, 2)
    )
    if len(call.names) != count:
        raise ValueError(f"it has {len(call.names)} inputs; expected {count}")
    if count == 1 and isinstance(x := call.value(0), Stretched) and isinstance(x.base, np.ndarray):
        return Stretched(np.asarray(_FUNCTIONS[name](x.base)), x.shape)
    return _combined(call, name, [_known(call, index) for index in range(count)])


def _combined(call: Call, name: str, inputs: Sequence[NDArray[Any] | Symbolic]) -> Value:
    dtypes = tuple(each.dtype for each in inputs)
    if name != "Pow" and len(set(dtypes[name == "Where" :])) > 1:
        raise ValueError(f"its inputs are {' and '.join(map(str, dtypes))}; expected one type")
    _require_small(geometry.broadcast(*(each.shape for each in inputs)), *inputs)
    if not any(isinstance(each, Symbolic) for each in inputs):
        return np.asarray(_FUNCTIONS[name](*inputs))
    each_item = np.frompyfunc(functools.partial(_on_items, call, name, dtypes), len(inputs), 1)
    dtype = _FUNCTIONS[name](*(np.ones(1, each) for each in dtypes)).dtype
    return symbolic(each_item(*(_items(each).astype(object) for each in inputs)), dtype)


@FOLDS.of("Clip")
def _clip(call: Call) -> Value:
    x: Any = _known(call)
    for index, name, function in ((1, "min", "Max"), (2, "max", "Min")):
        bound = _known(call, index) if call.has(index) else call.real(name, None)
        if bound is not None:
            x = _combined(
                call, function, [x, np.array(bound, x.dtype) if isinstance(bound, float) else bound]
            )
    return x  # type: ignore[no-any-return]


@FOLDS.of("Cast", "CastLike")
def _cast(call: Call) -> Value:
    call.ignore("saturate", "round_mode")  # They are for types of 8 bits.
    dtype = numpy_type(call.integer("to")) if call.op == "Cast" else call.scope.dtype_of(call.value(1))
    x = call.value(0)
    if dtype is None or dtype.kind not in "biuf" or dtype.isbuiltin != 1:
        raise Declined(f"it casts to {dtype or 'an unknown type'}")
    if isinstance(x, Stretched) and isinstance(x.base, np.ndarray):
        return Stretched(x.base.astype(dtype), x.shape)
    if isinstance(x := _known(call), np.ndarray):
        return x.astype(dtype, copy=False)
    if x.dtype == dtype or (x.dtype.kind == dtype.kind == "i" and dtype.itemsize >= 4):
        return Symbolic(x.items, dtype)
    return symbolic(np.frompyfunc(lambda item: extents.call(_cast_number, item, dtype), 1, 1)(x.items), dtype)


@FOLDS.of("Identity")
def _identity(call: Call) -> Value:
    return _known(call)


@FOLDS.of("Shape", "Size")
def _shape(call: Call) -> Value:
    shape = call.shape()
    call.scope.extents.update(each for each in shape if isinstance(each, Expression))
    if call.op == "Size":
        return symbolic(math.prod(shape), np.int64)
    return symbolic(shape[call.integer("start", 0) : call.integer("end", None)], np.int64)


@FOLDS.of(*geometry.RESHAPES)
def _reshape(call: Call) -> Value:
    x = _known(call)
    return _like(x, _items(x).reshape(_fixed(geometry.reshaped(call))))


@FOLDS.of("Transpose")
def _transpose(call: Call) -> Value:
    x = _known(call)
    return _like(x, _items(x).transpose(geometry.permutation(call)))


@FOLDS.of("Slice")
def _slice(call: Call) -> Value:
    items = _items(x := _known(call))
    for axis, *bounds in geometry.slices(call):
        items = items[(slice(None),) * axis + (slice(*_fixed(bounds)),)]
    return _like(x, items)


@FOLDS.of("Split")
def _split(call: Call) -> list[Value]:
    x, (axis, lengths) = _known(call), geometry.split_lengths(call)
    return [_like(x, part) for part in np.split(_items(x), np.cumsum(_fixed(lengths))[:-1], axis)]


@FOLDS.of("Gather")
def _gather(call: Call) -> Value:
    x, indices = _known(call), call.constant(1, "index")
    axis = axis_in(call.integer("axis", 0), len(x.shape))
    _require_small((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x)
    return _like(x, _items(x).take(indices, axis))


@FOLDS.of("Concat")
def _concat(call: Call) -> Value:
    parts = [_known(call, index) for index in range(max(len(call.names), 1))]
    _require_small([sum(_items(part).size for part in parts)], *parts)
    joined = np.concatenate([_items(part) for part in parts], call.integer("axis"))
    return symbolic(joined, parts[0].dtype) if joined.dtype == object else joined


@FOLDS.of("ConstantOfShape", "Expand")
def _expand(call: Call) -> Value:
    x: NDArray[Any] | Symbolic
    if call.op == "Expand":
        x, wanted = _known(call), call.extents(1, "shape")
    else:
        tensor, wanted = call.attribute("value", onnx.AttributeProto.TENSOR, None), call.extents(0, "shape")
        x = np.zeros((), np.float32) if tensor is None else onnx.numpy_helper.to_array(tensor).reshape(())
    if any(isinstance(extent, int) and extent < 0 for extent in wanted):
        raise ValueError(f"its shape is {tuple(wanted)}; expected no negative extent")
    shape: Any = geometry.broadcast(x.shape, tuple(wanted))
    if isinstance(x, np.ndarray) and (not extents.is_known(shape) or not is_small(shape)):
        return Stretched(x, shape)
    _require_small(_fixed(shape), x)
    return _like(x, np.broadcast_to(_items(x), shape).copy())


@FOLDS.of("Tile")
def _tile(call: Call) -> Value:
    x, repeats = _known(call), call.fixed(1, "count")
    _require_small([n * count for n, count in zip(x.shape, repeats, strict=True)], x)
    return _like(x, np.tile(_items(x), repeats))


@FOLDS.of("Range")
def _range(call: Call) -> Value:
    start, stop, step = (call.constant(index, "range").reshape(()) for index in range(3))
    _known(call)
    _require_small([count := max(math.ceil((stop.item() - start.item()) / step.item()), 0)])
    return np.asarray(start + np.arange(count).astype(start.dtype) * step)


@FOLDS.of("ReduceProd")
def _product(call: Call) -> Value:
    x, axes, keeps = _known(call), call.listed("axes", 1), bool(call.integer("keepdims", 1))
    if call.integer("noop_with_empty_axes", 0) and not axes:
        return x
    items, reduced = _items(x), tuple(axes_in(axes, len(x.shape))) or None
    if isinstance(x, Symbolic) and (
        x.dtype != np.int64 or not set(items.flat) - call.scope.extents <= _numbers(x)
    ):
        raise Declined("it multiplies what are not extents")
    return _like(x, items.prod(reduced, items.dtype, keepdims=keeps))


def _numbers(value: Symbolic) -> set[Any]:
    return {item for item in value.items.flat if not isinstance(item, Expression)}


def _fixed(items: Sequence[Any] | Shape) -> tuple[Any, ...]:
    if not extents.is_known(tuple(items)):
        raise Declined("the shape of its result depends on the inputs")
    return tuple(items)
