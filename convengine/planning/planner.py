"""Decides how a problem gets its kernel.

A selection is *recalled* from the cache, *borrowed* from a similar problem, *tuned* by timing the candidates,
or *ranked*: the first candidate that passes its check is taken, without timing.
"""

from __future__ import annotations

import contextlib
import glob
import itertools
import logging
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace

from convengine._support.interrupts import keeping_interrupts
from convengine._support.locks import KeyedLock
from convengine.config import Config
from convengine.errors import (
    ArgumentError,
    CacheMissError,
    CaptureError,
    ConfigError,
    OutOfMemoryError,
    UnsupportedError,
)
from convengine.ir.notation import parse_problem
from convengine.ir.problem import Problem
from convengine.planning.keys import Key, unscaled_line
from convengine.planning.nvtx import nvtx_range
from convengine.planning.offers import Built
from convengine.planning.policy import Policy
from convengine.planning.profiler import DeviceContext
from convengine.planning.program import Origin, Program, Status
from convengine.planning.records import Choice, Selection
from convengine.planning.registry import Registry
from convengine.planning.schedule import Mode
from convengine.planning.search import History, Search
from convengine.planning.stats import Counters
from convengine.planning.stats import Stats as Stats  # Released pickles name it here.
from convengine.planning.store import SelectionStore
from convengine.plugin_api.fingerprints import is_current
from convengine.rewrites.compose import compose
from convengine.rewrites.lowering import Lowering
from convengine.runtimes import Runtime
from convengine.selection import SelectionCache

log = logging.getLogger("convengine")

EXACT_SHAPES = 4  # With key = "auto", a layer's first shapes are tuned, and later ones borrow...
CALLS_BEFORE_TUNING = 100  # ...until they have been called this often.
_CALLS_BEFORE_WAITING = 2  # While another process tunes a problem, the second call waits for its choice.

_timing: KeyedLock[str] = KeyedLock()  # By device, for all the engines of a process.


_COUNTERS = {
    Origin.TUNED: "tunings",
    Origin.RECALLED: "recalls",
    Origin.BORROWED: "borrowings",
    Origin.RANKED: "rankings",
}


class Planner:
    """Gives each problem its Program.

    `ahead` is for tuning ahead of time, which times and writes whatever the config says, since a config
    for deployment never does. `direct` allows only direct sums, unless a problem is pinned.
    """

    def __init__(self, config: Config, registry: Registry, ahead: bool = False, direct: bool = False) -> None:
        self.counters = Counters()
        self._direct = direct
        self._config = config
        self._registry = registry
        self._tunes = ahead or (config.selection == "tune" and not config.deterministic)
        self._recalls = self._tunes or config.selection == "cached_only"
        self._recalls |= config.selection == "tune" and config.cache.mode == "read_only"
        has_file = self._recalls and config.cache.mode != "memory"
        self._store = (
            SelectionStore(config, read_only=config.cache.mode == "read_only" and not ahead)
            if has_file
            else None
        )
        self.selections: SelectionCache[str, Selection] = SelectionCache(config.cache.capacity, self._store)
        self._programs: weakref.WeakValueDictionary[tuple[Problem, Runtime], Program]
        self._programs = weakref.WeakValueDictionary()
        self._policy = Policy(
            config.backends and tuple(backend.name for backend in registry.allowed),
            config.precision,
            config.deterministic,
            config.workspace_limit,
            config.exclude,
        )
        self._pins = {_pinned_line(line): name for line, name in config.pin.items()}
        self._failed: dict[Problem, tuple[str, ...]] = {}
        self._squeezed: dict[Problem, int] = {}
        self._families: KeyedLock[str] = KeyedLock()
        self._history = History()

    def program(self, problem: Problem, context: DeviceContext, settle: bool = False) -> Program:
        """Selects and builds the problem's kernel, or returns the Program that it already has.

        `settle` asks for a selection of the problem's own, in place of an interim one.
        """
        earlier = self._programs.get((problem, context.runtime))
        if earlier and not (settle and earlier.status is not Status.SETTLED):
            return earlier
        if context.runtime.is_capturing(context.stream):
            raise CaptureError(
                f"{problem} is new to this engine, and cannot be prepared while a CUDA graph is being "
                "captured. Warm up first: make the same call once before the capture"
            )
        start = time.perf_counter()
        with keeping_interrupts():
            program = (
                _trivial(problem, context.runtime)
                if problem.is_empty
                else self._plan(problem, context, settle)
            )
        if program.selection and program.selection.provisional:
            # It gets another chance, ever more rarely in case the pressure is there to stay.
            program.retries = earlier.retries + 1 if earlier else 0
            program.replace_at_call(CALLS_BEFORE_TUNING * 4**program.retries)
        elapsed_s = time.perf_counter() - start
        if program.origin in _COUNTERS:
            tuning_s = elapsed_s if program.origin is Origin.TUNED else 0
            self.counters.add(**{_COUNTERS[program.origin]: 1}, tuning_s=tuning_s)
        log.info("%s: %s, %s in %.3f s", problem, program.built.choice.name, program.origin, elapsed_s)
        self._programs[problem, context.runtime] = program
        return program

    def retire(self, program: Program) -> None:
        """Keeps a kernel that has failed out of its problem's later selections."""
        problem, label = program.problem, glob.escape(program.built.choice.leaf.label)
        self._failed[problem] = (*self._failed.get(problem, ()), label)
        self._withdraw(program)
        self.counters.add(failures=1)

    def may_halve_workspace(self, program: Program) -> bool:
        """Whether another kernel with less scratch may take the program's place."""
        return not self._config.deterministic and program.built.kernel.workspace_bytes > 0

    def halve_workspace(self, program: Program) -> None:
        """Withdraws a program whose scratch could not be allocated, and limits the next to half as much."""
        self._squeezed[program.problem] = program.built.kernel.workspace_bytes // 2
        self._withdraw(program)

    def _withdraw(self, program: Program) -> None:
        self._programs.pop((program.problem, program.runtime), None)
        program.fail()

    def close(self) -> None:
        """Stores what could not be stored before, and forgets the selections."""
        if self._store:
            self._store.file.flush()
        self.selections.clear()

    def _plan(self, problem: Problem, context: DeviceContext, settle: bool) -> Program:
        """Makes a new program by the first way that the config allows: recall, borrow, tune or rank."""
        pin = self._pins.get(unscaled_line(problem), "") if self._pins else ""
        exclude = self._policy.exclude + self._failed.get(problem, ())
        policy = replace(self._policy, exclude=exclude, pin=pin, direct=self._direct and not pin)
        available = self._registry.available(problem.device)
        if (limit := self._squeezed.pop(problem, None)) is not None:
            search = Search(
                problem, available, replace(policy, workspace_limit=limit), context, self._history
            )
            try:
                return self._rank(search, provisional=True)
            except UnsupportedError as error:
                raise OutOfMemoryError(f"scratch cannot be allocated, and with less {error}") from error
        search = Search(problem, available, policy, context, self._history)
        if not self._recalls or (problem in self._failed and not self._tunes):
            return self._rank(search)
        key = Key.of(problem, context.runtime.model, policy)
        if program := self._find(search, policy, settle):
            return program
        if policy.direct:
            # What `convengine tune` chose among all methods serves, if it is a direct sum.
            lax = replace(policy, direct=False)
            if program := self._find(search, lax, settle):
                return program
            if not self._tunes and self._find(
                Search(problem, available, lax, context, self._history), lax, settle
            ):
                return self._rank(search)  # The problem was tuned ahead, so this is no miss.
        if self._tunes:
            if not settle and self._store and self._store.is_tuned_elsewhere(str(key), context.runtime.unit):
                # The processes of a distributed job meet the same problems in the same order. If this one
                # goes on to the next instead of waiting, they divide the tuning between them.
                return self._rank(search).replace_at_call(_CALLS_BEFORE_WAITING)
            with self._family_lock(key):  # Whoever held the lock may have tuned a similar problem.
                return self._borrow(search, key, settle) or self._tune(search, key, settle)
        if self._config.selection == "cached_only":
            trouble = self._store and self._store.trouble
            raise CacheMissError(
                f"selection is 'cached_only', and nothing usable is stored for {problem} on {key.model} "
                f"with the policy {policy}. "
                + (
                    f"The file {trouble}"
                    if trouble
                    else "Run `convengine tune` with this config, or import an export"
                )
            )
        return self._rank(search)

    def _find(self, search: Search, policy: Policy, settle: bool) -> Program | None:
        """Recalls or borrows a selection that was made under `policy`, if the search's own allows it."""
        key = Key.of(search.problem, search.context.runtime.model, policy)
        program = self._recall(search, key, settle)
        if not program and policy.deterministic and not self._tunes:
            # What was tuned without determinism serves, if its winner is deterministic.
            program = self._recall(
                search, key._replace(policy=str(replace(policy, deterministic=False))), settle
            )
        return program or self._borrow(search, key, settle)

    @contextlib.contextmanager
    def _family_lock(self, key: Key) -> Iterator[None]:
        """Lets problems that could share a selection be tuned one at a time, in all processes."""
        if self._config.cache.key == "exact":
            yield
            return
        family = key.prefix(same_weights=self._config.cache.key == "auto")
        others = self._store.file.claim(family, "family") if self._store else contextlib.nullcontext()
        with self._families.hold(family), others:
            yield

    def _is_fresh(self, search: Search, selection: Selection) -> bool:
        stored, present = selection.fingerprints, search.fingerprints
        if self._tunes:
            thorough = selection.budget_s is None or selection.budget_s >= self._config.tuning_budget
            return thorough and all(is_current(stored.get(b), present.get(b)) for b in stored | present)
        # A deployment cannot tune again, so an upgrade of ours keeps its winners for as long as they build.
        return all(
            is_current(stored.get(b), present.get(b), any_sources=True) for b in selection.choice.backends
        )

    def _recalled(self, search: Search, key: Key, selection: Selection, settle: bool) -> Program | None:
        if not self._is_fresh(search, selection) or (settle and selection.provisional):
            return None
        if built := search.rebuild(selection):
            return Program(
                search.problem, search.context.runtime, built, Origin.RECALLED, selection, str(key)
            )
        # It was made for other scales, and a new scale must not cost a tuning.
        return self._rank(search) if _has_other_scales(selection, search.problem) else None

    def _recall(self, search: Search, key: Key, settle: bool) -> Program | None:
        found: list[Program] = []
        self.selections.get(
            str(key), lambda selection: _add(found, self._recalled(search, key, selection, settle))
        )
        return found[0] if found else None

    def _borrow(self, search: Search, key: Key, settle: bool) -> Program | None:
        """A program from the selection of the most similar problem, or None if too few have been tuned."""
        auto = self._config.cache.key == "auto"
        if (
            self._config.cache.key == "exact"
            or search.policy.deterministic
            or (auto and settle and self._tunes)
        ):
            return None
        prefix = key.prefix(same_weights=auto)
        texts = {text for text in self.selections.keys() if text.startswith(prefix)}  # noqa: SIM118
        texts.update(self._store.file.keys(prefix) if self._store else ())
        relatives = sorted(
            filter(None, map(Key.parse, texts - {str(key)})), key=lambda k: (key.distance(k), k)
        )
        needed = EXACT_SHAPES if auto else 1
        if len(relatives) < needed:
            return None

        def may_lend(selection: Selection) -> bool:
            return self._is_fresh(search, selection) and not selection.provisional

        looked_up = ((relative, self.selections.get(str(relative), may_lend)) for relative in relatives)
        lenders = list(itertools.islice(((k, selection) for k, selection in looked_up if selection), needed))
        if len(lenders) < needed:
            return None
        lender, selection = lenders[0]
        if auto and selection.leak_free:
            selection = selection.model_copy(update={"choice": selection.leak_free})
        # A fallback is not borrowed: a first-tier candidate may well take this shape, if not the lender's.
        built = (
            search.select(Mode.RANKED)[1] if selection.fallback else search.rebuild(selection, borrowed=True)
        )
        if built is None:
            return None
        program = Program(
            search.problem, search.context.runtime, built, Origin.BORROWED, selection, str(lender)
        )
        return program.replace_at_call(CALLS_BEFORE_TUNING) if auto and self._tunes else program

    def _tune(self, search: Search, key: Key, settle: bool) -> Program:
        """Times the candidates, with the device locked against other tuning, and stores the winner."""
        found: list[Program] = []
        runtime = search.context.runtime

        def select() -> Selection:
            others = self._store.device_lock(runtime.unit) if self._store else None
            with (
                _timing.hold(runtime.unit),
                others or contextlib.nullcontext(True) as alone,
                nvtx_range(f"convengine tuning: {search.problem}"),
            ):
                selection, built = search.select(
                    Mode.TIMED if alone else Mode.RANKED, self._config.tuning_budget
                )
            if not alone:
                selection = selection.model_copy(update={"provisional": True})
            origin = Origin.TUNED if alone else Origin.RANKED
            found.append(Program(search.problem, runtime, built, origin, selection, str(key)))
            return selection

        self.selections.get_or_select(
            str(key), select, lambda s: _add(found, self._recalled(search, key, s, settle))
        )
        return found[0]

    def _rank(self, search: Search, provisional: bool = False) -> Program:
        """Takes the first candidate that passes its check, without timing."""
        selection, built = search.select(Mode.RANKED)
        if provisional:
            selection = selection.model_copy(update={"provisional": True})
        return Program(search.problem, search.context.runtime, built, Origin.RANKED, selection)


def _add(found: list[Program], program: Program | None) -> bool:
    found.extend(filter(None, [program]))
    return program is not None


def _has_other_scales(selection: Selection, problem: Problem) -> bool:
    try:
        tuned = parse_problem(selection.problem, problem.device)
    except (ValueError, TypeError):
        return False
    return tuned.epilogue != problem.epilogue and unscaled_line(tuned) == unscaled_line(problem)


def _pinned_line(line: str) -> str:
    try:
        # On a GPU, since only there does a problem's line keep its alignment.
        return unscaled_line(parse_problem(line, "cuda"))
    except (ArgumentError, TypeError) as error:
        raise ConfigError(f"pin: {error}") from error


def _trivial(problem: Problem, runtime: Runtime) -> Program:
    """The program of an empty problem, whose sums are all zero, so that only the epilogue is left to do."""
    lowering = Lowering(problem)
    operands = lowering.operands
    if problem.result.size:
        lowering.transform(operands[problem.kind.result], None, problem.epilogue, operands.get("side_input"))
    built = Built(Choice(candidate="empty"), compose(lowering, {}, runtime))
    return Program(problem, runtime, built, Origin.TRIVIAL)
