"""Wires arrays, plugins, the planner and the caches together."""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from convengine.arrays import adapters
from convengine.arrays.adapter import stream_handle
from convengine.arrays.recycling import forget_buffers
from convengine.config import Config
from convengine.dispatch.dispatcher import Dispatcher
from convengine.dispatch.launch import Launch
from convengine.dispatch.packed import PackedWeights
from convengine.dispatch.realignment import count_realignment
from convengine.dispatch.relayout import compacted, with_layout_conversions
from convengine.dispatch.request import Request, examine, naming
from convengine.dispatch.workspace import Allocator, device_context
from convengine.errors import (
    ArgumentError,
    ArgumentTypeError,
    ConvEngineError,
)
from convengine.ir.arguments import Options
from convengine.ir.notation import parse_kind
from convengine.ir.precision import Precision
from convengine.ir.problem import Kind
from convengine.passes import Passes, plan_arguments
from convengine.plan import Plan
from convengine.planning.planner import Planner
from convengine.planning.program import Program
from convengine.planning.registry import Registry
from convengine.planning.stats import Stats
from convengine.plugin_api.kernel import Kernel
from convengine.runtimes import runtime_for

# Every live engine by its number, since a compiled PyTorch graph can hold a number but not an Engine.
numbered_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


class Engine(Dispatcher, Passes):
    """Runs the six passes under one Config, and selects a kernel for each problem at its first call.

    It is thread-safe. `allocator(nbytes, device, stream)` provides scratch, as a dense array of any library.
    `plugins` are modules or objects with convengine's hooks, or bare backends, beside the installed ones.
    """

    def __init__(
        self, config: Config | None = None, allocator: Allocator | None = None, plugins: Iterable[object] = ()
    ) -> None:
        if not isinstance(config, Config | None):
            raise ArgumentTypeError(f"config is {config!r}; expected a Config, such as Config.load(path)")
        if not (allocator is None or callable(allocator)):
            raise ArgumentTypeError(f"allocator is {allocator!r}; expected allocator(nbytes, device, stream)")
        if not isinstance(plugins, Iterable) or isinstance(plugins, str):
            raise ArgumentTypeError(f"plugins is {plugins!r}; expected a list of plugins")
        self._config = config or Config()
        self._allocator = allocator
        self._plugins = tuple(plugins)
        self._registry = Registry.for_config(self._config.backends, self._plugins)
        self._use(Planner(self._config, self._registry))
        self._variants: dict[tuple[Precision, bool, bool], Engine] = {}
        self._closed = False
        self._number = next(_numbers)
        numbered_engines[self._number] = self

    @property
    def config(self) -> Config:
        """The settings that it was made with."""
        return self._config

    @property
    def device(self) -> str:
        """The device for the config's first backend: the CPU, unless that backend takes arrays on a GPU."""
        return self._registry.preferred_device

    def prepack(self, w: Any) -> PackedWeights:
        """Takes a snapshot of constant weights, to be passed as `w`.

        Each kernel keeps its own packed form of it, made on first need.
        """
        self._require_open()
        if isinstance(w, PackedWeights):
            return w
        adapter = adapters[type(w)]
        stream = adapter.current_stream(w)
        with naming("w"):
            address, _, _owner = adapter.locate(w, stream)
            spec = adapter.inspect(w, stream).spec
        if not 3 <= len(spec.shape) <= 5:
            raise ArgumentError(f"w of shape {spec.shape} has {len(spec.shape)} axes; expected 3 to 5")
        return PackedWeights(adapter, spec, address, stream)

    def plan(self, kind: str, /, *operands: Any, **arguments: Any) -> Plan:
        """Selects a kernel now for the pass named `kind`, given that pass's arguments, and returns its Plan.

        A TensorSpec may stand for any array. No array is read or written.
        """
        self._require_open()
        checked_kind = parse_kind(kind)
        arrays, stream, options = plan_arguments(checked_kind, operands, arguments)
        handle = (
            adapters[type(arrays[0])].current_stream(arrays[0]) if stream is None else stream_handle(stream)
        )
        request = examine(checked_kind, arrays, options, handle, planning=True)
        program, kernel = self._prepare(request, arrays, handle, settle=True)
        weights = arrays[1] if request.problem.prepacked else None
        limit_bytes, counters = self._config.workspace_limit, self._planner.counters
        return Plan(
            request, copy.deepcopy(options), program, kernel, self._allocator, limit_bytes, weights, counters
        )

    def tuning(self) -> contextlib.AbstractContextManager[None]:
        """A server's warm-up: while the block is open, calls on any thread tune what is untuned, at once.

        After it, no call waits for tuning, even on a layer that is new. It changes nothing if the config
        allows no timing.
        """
        return self._warming_up(then_serves=True)

    def stats(self) -> Stats:
        """Counts of how problems got their kernels, and of what took a slower path."""
        return self._planner.counters.stats

    def close(self) -> None:
        """Stores what could not be stored before, and drops the caches. Plans that are held still run."""
        self._closed = True
        self._launches.clear()
        self._planner.close()
        while self._variants:
            self._variants.popitem()[1].close()
        forget_buffers()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a model shares its engine.

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._config, self._allocator, self._plugins)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _use(self, planner: Planner) -> None:
        self._planner = planner
        super().__init__(self._config.cache, planner)

    @contextlib.contextmanager
    def _warming_up(self, then_serves: bool) -> Iterator[None]:
        self._require_open()
        with self._planner.phase.warming_up(then_serves):
            for engine in (self, *self._variants.values()):
                engine._fast_paths.clear()  # Some may run stand-ins.
            yield

    def _variant(self, precision: Precision, deterministic: bool, is_filter: bool) -> Engine:
        """An engine like this one, with the precision and determinism that a framework's switches ask for.

        What a variant does counts in this one's stats. Unless the config names a precision, a signal filter
        gets only direct sums, which give exact zeros where the input is silent.
        """
        config = self._config
        direct = is_filter and "precision" not in config.model_fields_set
        if precision == config.precision and deterministic == config.deterministic and not direct:
            return self
        key = precision, deterministic, direct
        if (variant := self._variants.get(key)) is None:
            config = config.model_copy(update={"precision": precision, "deterministic": deterministic})
            variant = Engine(config, self._allocator, self._plugins)
            variant._use(Planner(config, variant._registry, direct=direct, parent=self._planner))
            variant = self._variants.setdefault(key, variant)
        return variant

    def _bind(self, kind: Kind, arrays: Sequence[Any], options: tuple[Any, ...], stream: int) -> Launch:
        self._require_open()
        request = examine(kind, arrays, Options(*options), stream)
        program, kernel = self._prepare(request, arrays, stream, settle=False)
        return Launch(request, program, kernel, arrays, self._allocator)

    def _prepare(
        self, request: Request, arrays: Sequence[Any], stream: int, settle: bool
    ) -> tuple[Program, Kernel]:
        """Gets the request's program from the planner, with the kernel to run on the caller's strides."""
        problem, runtime = request.problem, runtime_for(request.problem.device)
        context = device_context(runtime, adapters[type(arrays[0])], self._allocator, stream)
        count_realignment(request.misaligned, self._planner.counters)
        with runtime.activate():
            if (compact := compacted(problem)) is not problem:
                program = self._planner.program(compact, context, settle)
                with contextlib.suppress(ArgumentError):  # The copies do not fit in the limit.
                    return program, with_layout_conversions(
                        program, problem, self._config.workspace_limit, stream
                    )
            program = self._planner.program(problem, context, settle)
            return program, program.built.kernel

    def _require_open(self) -> None:
        if self._closed:
            raise ConvEngineError("this engine is closed")
