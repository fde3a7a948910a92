"""The stages that ONNX Runtime computes."""

from __future__ import annotations

import ctypes
import functools
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from convengine.errors import ArgumentError, BackendError, UnsupportedError, brief, printable
from convengine.graph.extents import Symbol, Values, symbol_of, symbols_in
from convengine.onnx.importer import Imported, Kind, Step
from convengine.onnx.inference import type_of
from convengine.onnx.values import Given, Symbolic, array_of, expressions_of, follows_from_shapes
from convengine.planning.report import format_seconds
from convengine.runtimes.cpu.openmp import openmp
from convengine.runtimes.cpu.runtime import thread_count

_MAX_EMBEDDED_BYTES = 4096  # Larger constants are handed over as arrays, which saves two copies.
_FATAL = 4  # The severity from which it logs. Its errors are raised as well.
# OpenMP's workers spin for milliseconds after our stage. Ending them and starting them again costs about a
# tenth of one, which only a stage of this length wins back.
_LONG_STAGE_S = 3e-3
_PAUSE_SOFT = 1


def onnx_runtime() -> Any:
    """The module, or None if it is not installed."""
    try:
        import onnxruntime
    except ImportError:
        return None
    return onnxruntime


@functools.cache
def _pause_function() -> Callable[[int], int] | None:
    """OpenMP's function that ends the calling thread's idle workers, if the system has it."""
    return getattr(ctypes.CDLL("libgomp.so.1"), "omp_pause_resource_all", None) if openmp() else None


class Piece:
    """Some foreign steps as a model of their own, which gives those of `names` and `symbols` that it can."""

    def __init__(self, model: Imported, steps: Sequence[Step], names: set[str], symbols: set[Symbol]) -> None:
        self.model, self.steps = model, steps
        own = {name: model.values[name] for step in steps for name in step.writes}
        self.results = [name for name in own if name in names]
        # For each tensor whose extents are wanted, the symbol of each axis.
        self.measured = {
            name: found
            for name, value in own.items()
            if isinstance(value, Given)
            and not symbols.isdisjoint(found := [symbol_of(extent) for extent in value.shape or ()])
        }
        self.outputs = [*self.results, *self.measured]
        included = self._with_shape_steps(set(own))
        self.nodes = [step.node for step in included]
        written = {name for step in included for name in step.writes}
        outer = {name: model.values[name] for step in included for name in step.reads if name not in written}
        self.constants = {name: value for name, value in outer.items() if isinstance(value, np.ndarray)}
        self.computed = {name: value for name, value in outer.items() if isinstance(value, Symbolic)}
        self.inputs = [name for name in outer if name not in self.constants and name not in self.computed]
        self.symbols = symbols_in(tuple(map(expressions_of, self.computed.values())))

    def _with_shape_steps(self, own: set[str]) -> list[Step]:
        """Its steps, with those that compute the shapes which they read. Others' tensors stay outside."""
        values, chosen = self.model.values, set(self.steps)
        wanted = {name for step in self.steps for name in step.reads}
        for step in reversed(self.model.steps):
            if step.kind is not Kind.SHAPES or wanted.isdisjoint(step.writes):
                continue
            source = step.reads[0]
            if (
                step.node.op_type not in ("Shape", "Size")
                or source in own
                or follows_from_shapes(values[source])
            ):
                chosen.add(step)
                wanted.update(step.reads)
        return [step for step in self.model.steps if step in chosen]


class ForeignStage:
    """A session of ONNX Runtime. `types` holds what earlier sessions have said of their results."""

    def __init__(self, piece: Piece, types: dict[str, str]) -> None:
        self.inputs, self._results, self._computed = piece.inputs, piece.results, piece.computed
        self._measured = list(piece.measured.items())
        self._reasons = Counter((step.reason, printable(step.node.op_type)) for step in piece.steps)
        self._time_s: float | None = None
        runtime = onnx_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = thread_count(), _FATAL
        options.add_session_config_entry("session.force_spinning_stop", "1")
        large = {
            name: np.ascontiguousarray(array)
            for name, array in piece.constants.items()
            if array.nbytes > _MAX_EMBEDDED_BYTES
            and array.dtype.kind in "biuf"
            and array.dtype.isbuiltin == 1
        }
        try:
            # The session copies these while it is made.
            handed = [runtime.OrtValue.ortvalue_from_numpy(array) for array in large.values()]
            if large:
                options.add_external_initializers(list(large), handed)
            data = _model_of(piece, large, types).SerializeToString()
            self._session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no base class of their own.
            raise UnsupportedError(
                f"{piece.model.label}: ONNX Runtime refuses the nodes that convengine leaves to it: "
                f"{printable(error)}"
            ) from error
        self._session.disable_fallback()
        self._outputs = [each.name for each in self._session.get_outputs()]
        types.update((each.name, each.type) for each in self._session.get_outputs())

    def run(self, arrays: dict[str, Any], symbols: Values) -> None:
        """Adds its results to `arrays`, and the extents that it finds out to `symbols`."""
        feeds = {name: arrays[name] for name in self.inputs}
        feeds.update((name, array_of(value, symbols)) for name, value in self._computed.items())
        if (self._time_s or 0) > _LONG_STAGE_S and (pause := _pause_function()):
            pause(_PAUSE_SOFT)
        start = time.perf_counter()
        try:
            results = self._session.run(self._outputs, feeds)
        except Exception as error:
            kind = ArgumentError if type(error).__name__ == "InvalidArgument" else BackendError
            raise kind(f"ONNX Runtime failed on these inputs: {printable(error)}") from error
        self._time_s = time.perf_counter() - start
        arrays.update(zip(self._results, results, strict=False))
        for (name, axes), shape in zip(self._measured, results[len(self._results) :], strict=True):
            if len(shape) != len(axes):
                raise ArgumentError(
                    f"{brief(name)} has shape {tuple(shape.tolist())}; expected {len(axes)} axes"
                )
            symbols.update((symbol, n) for symbol, n in zip(axes, shape.tolist(), strict=True) if symbol)

    def explain(self) -> str:
        """Its nodes, by the reason why they are not ours, and the time of its last run."""
        groups: dict[str, list[str]] = {}
        for (reason, operator), count in self._reasons.most_common():
            groups.setdefault(reason, []).append(operator + f" ({count})" * (count > 1))
        timing = "" if self._time_s is None else f", {format_seconds(self._time_s)} in the last run"
        lines = (f"{', '.join(operators)}: {reason}" for reason, operators in groups.items())
        return "\n".join([f"ONNX Runtime{timing}", *lines])

    def summary(self) -> dict[str, Any]:
        """The same as `explain`, for JSON."""
        nodes = [{"operator": op, "count": n, "reason": reason} for (reason, op), n in self._reasons.items()]
        return {"runtime": "onnxruntime", "time_s": self._time_s, "nodes": nodes}


def _model_of(piece: Piece, large: Mapping[str, Any], types: Mapping[str, str]) -> onnx.ModelProto:
    whole = piece.model
    model = onnx.ModelProto(ir_version=max(whole.model.ir_version, 4))  # Before 4, constants were inputs too.
    model.opset_import.extend(whole.model.opset_import)
    model.functions.extend(whole.model.functions)
    graph = model.graph
    graph.name = "stage"
    graph.node.extend(piece.nodes)
    for name in (*piece.inputs, *piece.computed):
        graph.input.add(name=name, type=type_of(whole.values[name], whole.scope) or _parsed(types[name]))
    for name, array in piece.constants.items():
        if name in large:
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = graph.initializer.add(name=name, dims=array.shape, data_type=code)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="memory")
        else:
            graph.initializer.append(numpy_helper.from_array(array, name))
    for name in piece.results:
        graph.output.add(name=name)
    for name in piece.measured:
        shape = f"{name}:shape"
        while shape in whole.values:
            shape += "'"
        graph.node.append(helper.make_node("Shape", [name], [shape]))
        graph.output.add(name=shape)
    return model


def _parsed(text: str) -> onnx.TypeProto:
    """A type from ONNX Runtime's name for it, such as seq(tensor(float))."""
    if not (match := re.fullmatch(r"(tensor|seq|optional)\((.*)\)", text)):
        raise ValueError(f"a value of type {text} cannot pass between stages")
    if match[1] == "tensor":
        return helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value(match[2].upper()), None)
    wrap = helper.make_sequence_type_proto if match[1] == "seq" else helper.make_optional_type_proto
    return wrap(_parsed(match[2]))
