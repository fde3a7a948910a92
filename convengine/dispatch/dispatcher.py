"""The way from a call to its kernel, which Engine and Plan share."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from convengine.arrays.adapter import stream_handle
from convengine.config import CacheConfig
from convengine.dispatch.call_key import identify
from convengine.dispatch.launch import Launch, ScratchShortage
from convengine.dispatch.launch_cache import LaunchCache
from convengine.dispatch.repeat import Repeat
from convengine.errors import BackendError, ConvEngineWarning, OutOfMemoryError
from convengine.ir.problem import Kind
from convengine.ir.roles import POSITIONS
from convengine.planning.planner import Planner
from convengine.planning.program import Status

_SIDE_INPUT, _OUT = POSITIONS["side_input"], POSITIONS["out"]


class Dispatcher(ABC):
    """Runs calls through an LRU cache that holds a Launch for each call key.

    The simplest launches also get a fast path in C. Given a planner, as an Engine is and a Plan is not, it
    tells that of each call on an interim program, and has it replace those that are due or that fail.
    """

    def __init__(self, cache: CacheConfig, replanner: Planner | None = None) -> None:
        self._replanner = replanner
        self._launches = LaunchCache(cache, replanner.counters if replanner else None)
        self._fast_paths = self._launches.fast_paths
        self._call_fast = self._fast_paths.call

    @abstractmethod
    def _bind(self, kind: Kind, arrays: Sequence[Any], options: tuple[Any, ...], stream: int) -> Launch:
        """Validates a call that has no launch to serve it, and makes one."""

    def _call(self, kind: Kind, arrays: Sequence[Any], stream: Any, options: tuple[Any, ...]) -> Any:
        """Runs a call and returns its result: on the C fast path if it has one, and otherwise in Python."""
        try:
            result = self._call_fast(kind, arrays, stream, options)
        except Exception as error:
            return self._call_in_python(kind, arrays, stream, options, failure=error)
        return self._call_in_python(kind, arrays, stream, options) if result is None else result

    def _call_in_python(
        self,
        kind: Kind,
        arrays: Sequence[Any],
        stream: Any,
        options: tuple[Any, ...],
        workspace: Any = None,
        failure: Exception | None = None,
    ) -> Any:
        """Runs a call that the fast path declined. `failure` is what the kernel raised there, if it ran."""
        given, planner = stream is not None, self._replanner
        key, addresses, owners, handle = identify(
            kind, arrays, stream_handle(stream) if given else None, options
        )
        launch = self._launches.recall(key)
        if launch is None or launch.program.countdown or not self._is_settled(launch):
            launch = self._launch(key, kind, arrays, options, handle)
        program = launch.program
        if planner:
            planner.selections.recall(program.key)  # An LRU update, so that a selection in use stays cached.
        if launch.may_be_fast and not given and workspace is None and self._is_settled(launch):
            self._fast_paths.add(
                key, handle, lambda: launch.fast_path(arrays, handle, self._lru_updates(key, launch))
            )
        try:
            if failure:
                launch.raise_kernel_error(failure)
            return launch.run(arrays, addresses, owners, handle, given, workspace)
        except ScratchShortage:
            if not (planner and planner.may_halve_workspace(program)):
                raise
            planner.halve_workspace(program)
        except BackendError as error:
            if not planner:
                raise
            planner.retire(program)
            if addresses[_SIDE_INPUT] and addresses[_SIDE_INPUT] == addresses[_OUT]:
                raise  # The side input may be overwritten in part, so the call cannot be made again.
            warnings.warn(f"{error}. Another candidate takes its place", ConvEngineWarning, stacklevel=3)
        finally:
            if planner and program.status is Status.FAILED:
                self._fast_paths.clear()
        return self._call_in_python(kind, arrays, stream, options, workspace)

    def _repeat(
        self, kind: Kind, arrays: Sequence[Any], stream: int, options: tuple[Any, ...]
    ) -> weakref.ref[Repeat] | None:
        """The Repeat of a call that has just been made, if its launch is settled. It leaves with that."""
        key = identify(kind, arrays, stream, options)[0]
        launch = self._launches.recall(key)
        if launch is None or not self._is_settled(launch) or launch.is_one_off:
            return None
        by_stream = self._fast_paths.repeats.setdefault(key, {})
        if stream not in by_stream:
            with contextlib.suppress(OutOfMemoryError):
                by_stream[stream] = launch.repeat(stream, self._lru_updates(key, launch))
        return weakref.ref(repeat) if (repeat := by_stream.get(stream)) else None

    def _is_settled(self, launch: Launch) -> bool:
        return not self._replanner or self._replanner.is_settled(launch.program)

    def _lru_updates(self, key: Hashable, launch: Launch) -> tuple[Callable[[], object], ...]:
        """What a fast path calls before each run. It declines the call if any of them raises."""
        updates: tuple[Callable[[], object], ...] = self._launches._lru_updates(key)
        if planner := self._replanner:
            program = launch.program
            updates += planner.selections._lru_updates(program.key)
            updates += (program.countdown.__next__,) if program.countdown else ()
        return updates

    def _launch(
        self, key: Hashable, kind: Kind, arrays: Sequence[Any], options: tuple[Any, ...], stream: int
    ) -> Launch:
        """The launch for a call that is new, or whose program is not settled."""
        planner, earlier = self._replanner, None

        def may_serve(launch: Launch) -> bool:
            nonlocal earlier
            earlier = launch
            return not planner or planner.may_serve(launch.program, stream)

        def bind() -> Launch:
            launch = self._bind(kind, arrays, options, stream)
            if earlier:
                launch.take_over(earlier, stream)
            else:
                self._launches.count_miss(key, launch)
            return launch

        launch = self._launches.get_or_select(key, bind, may_serve)
        if planner:
            planner.count_call(launch.program, functools.partial(launch.device_context, stream))
        return launch
