"""The cache of a dispatcher's launches, which is bounded by their memory and notices when it thrashes."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Hashable

from convengine.config import CacheConfig
from convengine.dispatch.fast_path import FastPaths
from convengine.dispatch.launch import Launch
from convengine.errors import ConvEngineWarning
from convengine.planning.stats import Counters
from convengine.selection import SelectionCache

_LAUNCH_BYTES = 16 * 2**10  # The Python objects of a launch, its program and its fast path.
_HISTORY = 2**15  # About how many of the keys that were built are remembered, by their hashes.
# How many launches for new sizes it keeps. With more, a stream of such sizes would leave enough objects
# behind for Python to make a full collection, which stalls a request for tenths of a second.
_ON_TRIAL = 1280
_ON_SHORT_TRIAL = 320  # What that shrinks to once it has overflowed, which shows that sizes seldom recur.
_THRASHING = 200  # It thrashes once rebuilt launches outnumber new ones by this many.


class LaunchCache(SelectionCache[Hashable, Launch]):
    """An LRU cache with a Launch for each call key. A launch's fast paths leave with it.

    It holds `plan_memory` of launches. A config that sets only `capacity` holds that many, of any size.

    If the config sets neither, a borrowed launch for a key that is new is only on trial. It leaves once
    enough others have come, unless it has been called often. If its key comes back, it stays.
    """

    def __init__(self, config: CacheConfig, counters: Counters | None = None) -> None:
        given = config.model_fields_set
        self._weighs_memory = "plan_memory" in given or "capacity" not in given
        self._least_weight = config.plan_memory if "capacity" in given else 0
        self._scale = config.capacity
        # In units that let one sum bound both the number and the bytes.
        super().__init__(config.plan_memory * config.capacity)
        self.fast_paths = FastPaths()
        self._counters = counters
        self._hashes: dict[int, int] = {}  # The complement of a hash says that its launch left a trial.
        self._has_trials = not given & {"plan_memory", "capacity"}
        self._on_trial: deque[Hashable] = deque()
        self._trial_length = _ON_TRIAL
        self._excess = 0
        self._has_warned = False

    def clear(self) -> None:
        super().clear()
        self.fast_paths.clear()
        self._on_trial.clear()

    def count_miss(self, key: Hashable, launch: Launch) -> None:
        """Notes that `launch` was built for a key that had none, and warns once if the cache thrashes."""
        if self._counters is None:
            return
        digest = hash(key)
        earlier, self._hashes[digest % _HISTORY] = self._hashes.get(digest % _HISTORY), digest
        if earlier not in (digest, ~digest):
            self._excess = max(self._excess - 1, 0)
            if self._has_trials and launch.is_one_off:
                self._put_on_trial(key)
            return
        self._counters.add(rebuilds=1)
        if earlier != digest:
            return
        self._excess += 1
        if self._excess >= _THRASHING and not self._has_warned:
            self._has_warned = True
            fields = ["cache.plan_memory"] * self._weighs_memory + ["cache.capacity"] * bool(
                self._least_weight
            )
            warnings.warn(
                f"the engine keeps rebuilding plans that it has evicted, since only {len(self)} fit. Raise "
                f"{' and '.join(fields)}, or use fewer input sizes. stats().rebuilds counts these",
                ConvEngineWarning,
                stacklevel=2,
            )

    def _put_on_trial(self, key: Hashable) -> None:
        self._on_trial.append(key)
        if len(self._on_trial) > self._trial_length > _ON_SHORT_TRIAL:
            self._trial_length -= 1  # By steps, so that no one call frees hundreds of launches.
        while len(self._on_trial) > self._trial_length:
            entry = self._entries.get(oldest := self._on_trial.popleft())
            if entry and entry.value.is_one_off:
                self._hashes[hash(oldest) % _HISTORY] = ~hash(oldest)
                self._forget(oldest)

    def _weigh(self, value: Launch) -> int:
        nbytes = _LAUNCH_BYTES + value.program.built.kernel.resident_bytes
        return max(nbytes * self._scale * self._weighs_memory, self._least_weight)

    def _drop(self, key: Hashable) -> None:
        self.fast_paths.discard(key)
