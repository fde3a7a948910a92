"""A graph that is ready to run."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from convengine.api import default_engine
from convengine.arrays import adapters
from convengine.arrays.adapter import Factory
from convengine.dispatch.realignment import count_realignment
from convengine.dispatch.request import naming
from convengine.engine import Engine
from convengine.errors import ArgumentTypeError, UnsupportedError, brief
from convengine.graph import feeds as checks
from convengine.graph.executable import KernelFailure, blaming
from convengine.graph.extents import Values, is_known
from convengine.graph.linker import Linker
from convengine.graph.lowering import Lowerer
from convengine.graph.memory import ArenaPool
from convengine.graph.nodes import Network, Node
from convengine.graph.passes import PASSES, Pass, optimised
from convengine.graph.report import StepReport, table, time_steps
from convengine.ir.roles import Operands
from convengine.ir.tensor import TensorSpec, device_name, host_array
from convengine.planning.program import Program
from convengine.runtimes import Runtime, runtime_for
from convengine.selection import SelectionCache

_MAX_SIZES = 32
_NO_OPERANDS = Operands(0, 0, 0)


class _Size(NamedTuple):
    """What serves the calls whose feeds have the same libraries, shapes and strides."""

    linker: Linker
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    new_outputs: list[Factory]
    misaligned: list[int]


class CompiledGraph:
    """What `Graph.compile` returns. Any number of threads may run it at once."""

    def __init__(
        self,
        network: Network,
        inputs: Mapping[str, Node],
        engine: Engine | None,
        device: str,
        passes: tuple[Pass, ...] = PASSES,
    ) -> None:
        if not isinstance(engine, Engine | None):
            raise ArgumentTypeError(f"engine is {brief(engine)}; expected an Engine, or None")
        if device_name(device) != "cpu":
            raise UnsupportedError(f"device is {device!r}; graphs run only on the CPU")
        self._engine = engine or default_engine()
        self._inputs = dict(inputs)
        self._lowerer = Lowerer(optimised(network, passes))
        self._sizes: SelectionCache[Hashable, _Size] = SelectionCache(_MAX_SIZES)
        self._latest: _Size | None = None
        self._arenas = ArenaPool(self._engine._allocator)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, as new row-major arrays of the first input's library."""
        return self._run(feeds, {})

    def explain(self) -> str:
        """Each step of the size that ran last, with its kernel and its time, which is measured now."""
        return table(self._report()) if self._latest else "The graph has no kernels until it has run."

    def _run(self, feeds: Mapping[str, Any], values: Values) -> dict[str, Any]:
        """`values` are those of the symbols that no input gives."""
        self._engine._require_open()
        checks.require_names(feeds, self._inputs)
        located = []
        for name in self._inputs:
            with naming(checks.label_of(name)):
                located.append(adapters[type(feeds[name])].locate(feeds[name], 0))
        runtime = runtime_for("cpu")
        key = runtime, frozenset(values.items()), *(each[1] for each in located)
        size = self._latest = self._sizes.recall(key) or self._sizes.get_or_select(
            key, functools.partial(self._prepare, feeds, values, runtime)
        )
        for index in size.misaligned:
            located[index] = _realigned(size.inputs[index], located[index][0])
        outputs = [make(0) for make in size.new_outputs]
        self._execute(size.linker, [each[0] for each in located] + [each[1] for each in outputs])
        return {name: each[0] for name, each in zip(self._lowerer.network.outputs, outputs, strict=True)}

    def _execute(self, linker: Linker, addresses: list[int]) -> None:
        while True:
            executable = linker.next_call()
            with self._arenas.lend(executable.arena_bytes) as arena, linker.runtime.activate():
                try:
                    return executable.steps(_NO_OPERANDS, arena, 0, *addresses)
                except Exception:
                    # No step writes an input, so they can run again, one by one, to show which has failed.
                    try:
                        for each in executable.bound:
                            with blaming(each.program):
                                each.steps(_NO_OPERANDS, arena, 0, *addresses)
                    except KernelFailure as failure:
                        linker.replace(failure)
                    else:
                        raise

    def _prepare(self, feeds: Mapping[str, Any], known: Values, runtime: Runtime) -> _Size:
        engine, dtype = self._engine, self._lowerer.network.dtype
        described = {name: checks.describe(name, feeds[name], dtype) for name in self._inputs}
        specs = {name: spec for name, (spec, _) in described.items()}
        tasks, outputs = self._lowerer.lower(specs, checks.bind_symbols(self._inputs, specs, known))
        misaligned = {name: spec for name, (spec, is_misaligned) in described.items() if is_misaligned}
        count_realignment(misaligned, engine._planner.counters)
        is_only_size = not known and all(is_known(node.shape) for node in self._inputs.values())
        settle = is_only_size and not engine._planner.phase.is_serving
        adapter = adapters[next((type(feeds[name]) for name in self._inputs), np.ndarray)]
        return _Size(
            Linker(tasks, engine, runtime, settle),
            list(specs.values()),
            outputs,
            [adapter.factory(spec) for spec in outputs],
            [index for index, name in enumerate(specs) if name in misaligned],
        )

    def _report(self) -> list[StepReport]:
        """The steps of the size that ran last, timed on inputs of ones."""
        if not (size := self._latest):
            return []
        executable, dtype = size.linker.executable, self._lowerer.network.dtype
        specs = *size.inputs, *size.outputs
        arrays = [np.ones(spec.span_bytes // dtype.itemsize, dtype.numpy) for spec in specs]
        addresses = [each.ctypes.data - spec.bounds[0] for each, spec in zip(arrays, specs, strict=True)]
        with self._arenas.lend(executable.arena_bytes) as arena, size.linker.runtime.activate():
            return time_steps(executable, lambda steps: steps(_NO_OPERANDS, arena, 0, *addresses))

    def _programs(self) -> list[Program]:
        """Those of the size that ran last."""
        return self._latest.linker.executable.programs if self._latest else []


def _realigned(spec: TensorSpec, address: int) -> tuple[int, None, object]:
    copy = host_array(address + spec.bounds[0], spec.span_bytes, np.dtype(np.uint8)).copy()
    return copy.ctypes.data - spec.bounds[0], None, copy
