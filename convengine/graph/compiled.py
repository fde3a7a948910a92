"""A graph that is ready to run."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from convengine.api import default_engine
from convengine.arrays import Array, ArrayAdapter, adapters, to_device
from convengine.arrays.adapter import Factory
from convengine.dispatch.realignment import count_realignment
from convengine.dispatch.request import naming
from convengine.dispatch.streams import are_of_one_library, hold_producers, other_libraries_streams
from convengine.dispatch.workspace import scratch_factory
from convengine.engine import Engine
from convengine.errors import ArgumentTypeError, CaptureError, UnsupportedError, brief
from convengine.graph import feeds as checks
from convengine.graph.executable import KernelFailure, blaming
from convengine.graph.extents import Values, is_known
from convengine.graph.linker import Linker
from convengine.graph.lowering import Lowerer
from convengine.graph.memory import ArenaPool
from convengine.graph.nodes import Network, Node
from convengine.graph.passes import GPU_PASSES, PASSES, Pass, optimised
from convengine.graph.report import StepReport, layers_in_floats, table, time_steps
from convengine.ir.roles import Operands
from convengine.ir.tensor import MAX_ALIGNMENT, TensorSpec, align_scratch, device_name
from convengine.planning.program import Program
from convengine.runtimes import Copy, Runtime, runtime_for
from convengine.selection import SelectionCache

_MAX_SIZES = 32
_DEQUANTIZED = "a layer of a quantized network runs in floats. explain() says which, and why"
_NO_OPERANDS = Operands(0, 0, 0)


class _Size(NamedTuple):
    """What serves the calls whose feeds have the same libraries, shapes and strides."""

    linker: Linker
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    new_outputs: list[Factory]
    misaligned: list[int]
    adapter: ArrayAdapter  # That of its scratch.
    is_mixed: bool  # It is on a GPU, and no one library's allocator keeps its arrays until the work is done.


class CompiledGraph:
    """What `Graph.compile` returns. Any number of threads and streams may run it at once."""

    def __init__(
        self,
        network: Network,
        inputs: Mapping[str, Node],
        engine: Engine | None,
        device: str,
        passes: tuple[Pass, ...] | None = None,
    ) -> None:
        if not isinstance(engine, Engine | None):
            raise ArgumentTypeError(f"engine is {brief(engine)}; expected an Engine, or None")
        self._device = device = device_name(device)
        if device == "cpu" and network.dtype.accumulator is not network.dtype:
            raise UnsupportedError(f"the graph is of {network.dtype}; on a CPU, expected float32 or float64")
        runtime_for(device)  # It says what a GPU lacks.
        self._engine = engine or default_engine()
        self._inputs = dict(inputs)
        self._dtypes = {
            name: node.encoding.dtype if node.encoding else network.dtype for name, node in inputs.items()
        }
        has_tf32 = device != "cpu" and self._engine.config.precision == "tf32"
        usual = PASSES if device == "cpu" else GPU_PASSES
        self._lowerer = Lowerer(optimised(network, usual if passes is None else passes), device, has_tf32)
        self._in_floats = layers_in_floats(self._lowerer.network)
        for _ in self._in_floats:
            self._engine._planner.counters.count_fallback("dequantized", _DEQUANTIZED)
        self._sizes: SelectionCache[Hashable, _Size] = SelectionCache(_MAX_SIZES)
        self._latest: _Size | None = None
        self._arenas = ArenaPool(self._engine._allocator)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, as new row-major arrays of the first input's library.

        On a GPU, the work is queued on that library's current stream. NumPy arrays are copied there and back.
        """
        return self._run(feeds, {})

    def explain(self) -> str:
        """Each step of the size that ran last, with its kernel and its time, which is measured now."""
        steps = table(self._report()) if self._latest else "The graph has no kernels until it has run."
        return "\n".join((steps, *self._in_floats))

    def _run(self, feeds: Mapping[str, Any], values: Values) -> dict[str, Any]:
        """`values` are those of the symbols that no input gives."""
        self._engine._require_open()
        checks.require_names(feeds, self._inputs)
        arrays = [feeds[name] for name in self._inputs]
        if self._device == "cpu":
            results = self._run_on_device(arrays, values)
        else:
            results = self._run_on_device([*map(self._uploaded, self._inputs, arrays)], values)
            if not arrays or isinstance(arrays[0], np.ndarray):
                results = [each.numpy() for each in results]
        return dict(zip(self._lowerer.network.outputs, results, strict=True))

    def _uploaded(self, name: str, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        checks.describe(name, array, self._dtypes[name], "cpu", 0)
        return to_device(array, self._device)

    def _run_on_device(self, arrays: list[Any], values: Values) -> list[Any]:
        runtime, located = runtime_for(self._device), []
        stream = adapters[type(arrays[0])].current_stream(arrays[0]) if arrays else 0
        for name, array in zip(self._inputs, arrays, strict=True):
            with naming(checks.label_of(name)):
                located.append(adapters[type(array)].locate(array, stream))
        key = runtime, frozenset(values.items()), *(each[1] for each in located)
        with runtime.activate():
            size = self._latest = self._sizes.recall(key) or self._sizes.get_or_select(
                key, functools.partial(self._prepare, arrays, values, runtime, stream)
            )
            for other in other_libraries_streams(arrays) if size.is_mixed else ():
                runtime.order(other, stream)
            addresses = [each[0] for each in located]
            copies = [_realigned(size, index, addresses, stream) for index in size.misaligned]
            outputs = [make(stream) for make in size.new_outputs]
            self._execute(size, addresses + [each[1] for each in outputs], stream)
            results = [each[0] for each in outputs]
            if size.is_mixed:
                _release(size, arrays, results, (located, copies), stream)
        return results

    def _execute(self, size: _Size, addresses: list[int], stream: int) -> None:
        linker, runtime = size.linker, size.linker.runtime
        while True:
            executable = linker.next_call(stream)
            if stream and runtime.is_capturing(stream):
                runtime.keep(executable, stream)
            with self._arenas.lend(executable.arena_bytes, runtime, size.adapter, stream) as arena:
                try:
                    return executable.steps(_NO_OPERANDS, arena, stream, *addresses)
                except Exception:
                    # No step writes an input, so they can run again, one by one, to show which has failed.
                    try:
                        for each in executable.bound:
                            with blaming(each.program):
                                each.steps(_NO_OPERANDS, arena, stream, *addresses)
                    except KernelFailure as failure:
                        linker.replace(failure, stream)
                    else:
                        raise

    def _prepare(self, arrays: list[Any], known: Values, runtime: Runtime, stream: int) -> _Size:
        engine, dtypes, on_gpu = self._engine, self._dtypes, self._device != "cpu"
        feeds = zip(self._inputs, arrays, strict=True)
        described = {
            name: checks.describe(name, array, dtypes[name], self._device, stream) for name, array in feeds
        }
        specs = {name: spec for name, (spec, _) in described.items()}
        values = checks.bind_symbols(self._inputs, specs, known)
        if runtime.is_capturing(stream):
            raise CaptureError(
                "this size is new to the graph, and cannot be prepared while a CUDA graph is being captured. "
                "Warm up first: make the same call once before the capture"
            )
        tasks, outputs = self._lowerer.lower(specs, values)
        misaligned = {name: spec for name, (spec, is_misaligned) in described.items() if is_misaligned}
        count_realignment(misaligned, engine._planner.counters)
        is_only_size = not known and all(is_known(node.shape) for node in self._inputs.values())
        settle = is_only_size and not engine._planner.phase.is_serving
        adapter = adapters[type(arrays[0]) if arrays else Array if on_gpu else np.ndarray]
        scratch = adapter if on_gpu else adapters[np.ndarray]
        return _Size(
            Linker(tasks, engine, runtime, scratch, stream, settle),
            list(specs.values()),
            outputs,
            [adapter.factory(spec) for spec in outputs],
            [index for index, name in enumerate(specs) if name in misaligned],
            scratch,
            on_gpu and not are_of_one_library(adapter, arrays),
        )

    def _report(self) -> list[StepReport]:
        """The steps of the size that ran last, timed on inputs of ones."""
        if not (size := self._latest):
            return []
        executable, runtime, specs = (
            size.linker.executable,
            size.linker.runtime,
            (*size.inputs, *size.outputs),
        )
        with runtime.activate(), self._arenas.lend(executable.arena_bytes, runtime, size.adapter, 0) as arena:
            copies = [_room_for(spec, size.adapter, 0) for spec in specs]
            for (_, address), spec in zip(copies, specs, strict=True):
                one = np.ones(1, spec.dtype.numpy).view(f"u{spec.dtype.itemsize}")
                runtime.fill(address + spec.bounds[0], spec.span_bytes // one.itemsize, one, 0)
            addresses = [address for _, address in copies]
            return time_steps(executable, runtime, lambda steps: steps(_NO_OPERANDS, arena, 0, *addresses))

    def _programs(self) -> list[Program]:
        """Those of the size that ran last."""
        return self._latest.linker.executable.programs if self._latest else []


def _room_for(spec: TensorSpec, adapter: ArrayAdapter, stream: int) -> tuple[object, int]:
    """The owner of scratch that holds such a tensor, and the aligned address of its first element."""
    owner, start = scratch_factory(spec.span_bytes + MAX_ALIGNMENT, adapter, None, spec.device)(stream)
    return owner, align_scratch(start) + spec.bounds[0] % MAX_ALIGNMENT - spec.bounds[0]


def _realigned(size: _Size, index: int, addresses: list[int], stream: int) -> object:
    """Copies a misaligned input, puts the copy's address in its place, and returns the copy's owner."""
    spec, low = size.inputs[index], size.inputs[index].bounds[0]
    owner, address = _room_for(spec, size.adapter, stream)
    size.linker.runtime.build(Copy(spec.span_bytes))(
        Operands(addresses[index] + low, 0, address + low), 0, stream
    )
    addresses[index] = address
    return owner


def _release(size: _Size, arrays: list[Any], results: list[Any], owners: object, stream: int) -> None:
    """Has other libraries wait for the work that is queued, and keeps its memory alive until it is done."""
    runtime = size.linker.runtime
    for result in () if size.adapter.orders_reuse else results:
        size.adapter.mark_written(result, stream)
    for other in other_libraries_streams(arrays):
        runtime.order(stream, other)
    hold_producers(runtime, (*arrays, *results), stream)
    runtime.keep((owners, results), stream)
