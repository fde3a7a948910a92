"""A loaded model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from convengine.engine import Engine
from convengine.errors import (
    ArgumentError,
    ArgumentTypeError,
    OutOfMemoryError,
    brief,
    nearest_known,
    printable,
)
from convengine.graph import feeds as checks
from convengine.graph.compiled import CompiledGraph
from convengine.graph.extents import Values, is_known
from convengine.ir.tensor import device_name
from convengine.onnx.importer import Imported
from convengine.onnx.signature import Port, accept, in_library_of, port_of
from convengine.onnx.source import opened
from convengine.onnx.stages import GraphStage, is_one_graph, stages_of
from convengine.onnx.values import array_of, follows_from_shapes


def load(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto,
    engine: Engine | None = None,
    *,
    device: str = "cpu",
) -> Model:
    """Reads a model from a path, from bytes or from a ModelProto, which it does not change or keep.

    Convolutions get their kernels from `engine`, or from the default one. Nodes that convengine does not
    compute run in ONNX Runtime, on the CPU.
    """
    if not isinstance(engine, Engine | None):
        raise ArgumentTypeError(f"engine is {brief(engine)}; expected an Engine, or None")
    device = device_name(device)
    try:
        with opened(source) as found:
            imported = Imported(found, device)
        return Model(imported, engine)
    except MemoryError as error:
        raise OutOfMemoryError(f"the model does not fit in memory: {error}") from error


class Model:
    """What `load` returns. Any number of threads may run it at once."""

    def __init__(self, imported: Imported, engine: Engine | None) -> None:
        graph, values = imported.model.graph, imported.values
        self._inputs, self._outputs = imported.inputs, imported.outputs
        self._device = imported.device
        self._input_ports = [port_of(each) for each in graph.input if each.name in self._inputs]
        self._output_ports = [port_of(each) for each in graph.output]
        self._computed = {name: values[name] for name in self._outputs if follows_from_shapes(values[name])}
        is_whole = is_one_graph(imported)
        self._stages = stages_of(imported, engine)
        self._whole = self._graphs()[0] if is_whole else None
        last_readers = {name: stage for stage in self._stages for name in stage.inputs}
        self._spent = [
            [name for name in stage.inputs if last_readers[name] is stage and name not in self._outputs]
            for stage in self._stages
        ]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs or, for None, all of them, as new arrays of the first input's library."""
        names = self._outputs if output_names is None else self._chosen(output_names)
        results = self._whole.run(input_feed) if self._whole else self._run_stages(names, input_feed)
        return [results[name] for name in names]

    def explain(self) -> str:
        """Each step of the size that ran last with its kernel and time, and what runs elsewhere and why."""
        if self._whole:
            inputs: Any = self._inputs
            if not self._whole._latest and all(is_known(each.shape) for each in inputs.values()):
                self._whole.run({name: np.zeros(each.shape, each.dtype) for name, each in inputs.items()})
            return self._whole.explain()
        texts = [f"Stage {number}: {stage.explain()}" for number, stage in enumerate(self._stages, 1)]
        return "\n\n".join(texts) or "The model's outputs need no work on tensors."

    def get_inputs(self) -> list[Port]:
        """The `name`, `shape` and `type` of each input that a run must be given."""
        return [Port(each.name, list(each.shape), each.type) for each in self._input_ports]

    def get_outputs(self) -> list[Port]:
        """The `name`, `shape` and `type` of each output, as the file declares them."""
        return [Port(each.name, list(each.shape), each.type) for each in self._output_ports]

    def _graphs(self) -> list[CompiledGraph]:
        return [stage.graph for stage in self._stages if isinstance(stage, GraphStage)]

    def _chosen(self, names: Sequence[str]) -> Sequence[str]:
        if not isinstance(names, list | tuple):
            raise ArgumentTypeError(f"output_names is {brief(names)}; expected a list of names, or None")
        for name in names:
            if not isinstance(name, str) or name not in self._outputs:
                hint = printable(nearest_known(str(name), self._outputs))
                raise ArgumentError(f"the model has no output {brief(name)}. {hint}")
        return names or self._outputs

    def _run_stages(self, names: Sequence[str], feeds: Mapping[str, Any]) -> dict[str, Any]:
        checks.require_names(feeds, self._inputs)  # type: ignore[arg-type]
        symbols: Values = {}
        arrays = {
            name: accept(name, feeds[name], given, symbols, self._device)
            for name, given in self._inputs.items()
        }
        for stage, spent in zip(self._stages, self._spent, strict=True):
            stage.run(arrays, symbols)
            for name in spent:
                del arrays[name]
        for name in names:
            if name in self._computed:
                arrays[name] = array_of(self._computed[name], symbols)
            elif name in self._inputs and isinstance(arrays[name], np.ndarray):
                arrays[name] = arrays[name].copy()
        first = next((feeds[name] for name in self._inputs), None)
        return {name: in_library_of(first, arrays[name], self._device) for name in names}
