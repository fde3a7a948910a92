"""Decides how a problem gets its kernel.

A selection is *recalled* from the cache, *borrowed* from a similar problem, *tuned* by timing the candidates,
or *ranked*: the first candidate that passes its check is taken, without timing. A borrowed or ranked kernel
is a *stand-in* if its problem is to be tuned once it recurs.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from convengine._support.locks import KeyedLock
from convengine.config import Config
from convengine.errors import CacheMissError
from convengine.ir.notation import parse_problem
from convengine.ir.problem import Problem
from convengine.planning.keys import Key, unscaled_line
from convengine.planning.phase import Phase
from convengine.planning.policy import Policy
from convengine.planning.program import CALLS_BEFORE_TUNING, Origin, Program
from convengine.planning.records import Selection
from convengine.planning.relatives import Relatives
from convengine.planning.schedule import Mode
from convengine.planning.search import Search
from convengine.planning.store import SelectionStore
from convengine.planning.timing import Stopwatch, is_quiet
from convengine.plugin_api.fingerprints import is_current
from convengine.runtimes import Runtime
from convengine.selection import SelectionCache
from convengine.selection.tuner import Steps

_CACHED_ONLY_LENDERS = 4  # With key = "auto", a layer with fewer stored shapes was tuned for those alone.
_MAX_LENDERS_TRIED = 3
_CALLS_BEFORE_WAITING = 2  # While another process tunes a problem, the second call waits for its choice.
_QUIET_LASTS_S = 2.0


class Selector:
    """Makes a problem's Program, by the first way that the config allows: recall, borrow, tune or rank.

    `ahead` is for tuning ahead of time, which times and writes whatever the config says, since a config
    for deployment never does.
    """

    def __init__(self, config: Config, phase: Phase, ahead: bool) -> None:
        self._config = config
        self._phase = phase
        self.tunes_any_time = ahead or (config.selection == "tune" and not config.deterministic)
        self._may_tune = self.tunes_any_time or (config.selection == "borrow" and not config.deterministic)
        reads_only = config.cache.mode == "read_only" and not ahead
        self._recalls = self._may_tune or config.selection == "cached_only"
        self._recalls |= reads_only and config.selection != "heuristic"
        has_file = self._recalls and config.cache.mode != "memory"
        self.store = SelectionStore(config, reads_only) if has_file else None
        self.selections: SelectionCache[str, Selection] = SelectionCache(config.cache.capacity, self.store)
        self._relatives = Relatives(self.selections, self.store, same_weights=config.cache.key == "auto")
        self._families: KeyedLock[str] = KeyedLock()
        self._quiet: dict[Runtime, tuple[float, bool]] = {}

    @property
    def tunes(self) -> bool:
        """Whether it may time kernels now."""
        return self.tunes_any_time or (self._may_tune and bool(self._phase.warm_ups))

    def select(self, search: Search, settle: bool) -> Program:
        """The problem's new program. If `settle`, it is a stand-in only if nothing is timed."""
        if not self._recalls:
            return self._rank(search, settle)
        problem, policy, runtime = search.problem, search.policy, search.context.runtime
        outline = Key.outline(problem, runtime.model, policy)
        is_unseen = self._may_tune and not settle and not self._relatives.may_be_stored(outline)
        if is_unseen and (program := self._borrow(search, outline, settle)):
            return program
        key = outline._replace(problem=unscaled_line(problem))
        if program := self._find(search, key, policy, settle, borrows=not is_unseen):
            return program
        if policy.direct:
            # What `convengine tune` chose among all methods serves, if it is a direct sum.
            lax = search.under(replace(policy, direct=False))
            lax_key = key._replace(policy=str(lax.policy))
            if program := self._find(search, lax_key, lax.policy, settle):
                return program
            if not self._may_tune and self._find(lax, lax_key, lax.policy, settle):
                return self._rank(search, settle)  # The problem was tuned ahead, so this is no miss.
        if self.tunes and (settle or not self._is_serving(search)):
            if not settle and self.store and self.store.is_tuned_elsewhere(str(key), runtime.unit):
                # The processes of a distributed job meet the same problems in the same order. If this one
                # goes on to the next instead of waiting, they divide the tuning between them.
                return rank(search, one_off=True).replace_at_call(_CALLS_BEFORE_WAITING)
            with self._family_lock(key):  # Whoever held the lock may have tuned this or a similar problem.
                return self._find(search, key, policy, settle) or self._tune(search, key, settle)
        if self._may_tune:
            program = rank(search, one_off=True, may_trust=self._config.verify == "family")
            assert program.selection
            self._relatives.add(key, program.selection, search)
            return self._stand_in(program, CALLS_BEFORE_TUNING)
        if self._config.selection == "cached_only":
            trouble = self.store and self.store.trouble
            raise CacheMissError(
                f"selection is 'cached_only', and nothing usable is stored for {problem} on {key.model} "
                f"with the policy {policy}. "
                + (
                    f"The file {trouble}"
                    if trouble
                    else "Run `convengine tune` with this config, or import an export"
                )
            )
        return self._rank(search, settle)

    def tuning(self, program: Program, search: Search, stopwatch: Stopwatch) -> Steps[Program | None]:
        """Tunes a stand-in's problem in steps, for its successor. There is none if memory is short."""
        key = Key.of(search.problem, program.runtime.model, search.policy)
        successor = self._recall(search, key, settle=True)  # Another process may have tuned it.
        if successor is None or (successor.selection and successor.selection.noisy):
            origin, budget_s = Origin.RETUNED if successor else Origin.TUNED, self._config.tuning_budget
            selection, built = yield from search.improving(budget_s, program.outclassed)
            if selection.provisional:
                return None
            yield
            self.selections._put(str(key), selection := stopwatch.noting_noise(selection))
            successor = Program(search.problem, program.runtime, built, origin, selection, str(key))
        if successor.selection and successor.selection.timed:
            self._relatives.add(key, successor.selection, search)
        return successor

    def close(self) -> None:
        """Stores what could not be stored before, and forgets the selections."""
        if self.store:
            self.store.file.flush()
        self.selections.clear()
        self._relatives.clear()

    def _rank(self, search: Search, settle: bool) -> Program:
        """The heuristic's kernel. Only a layer's first extents, and warm-ups, wait for a compiler."""
        is_later = not search.policy.deterministic and self._relatives.has_other_size(
            search, counts_batch=False
        )
        self._relatives.note_layer(search)
        return rank(search, one_off=is_later and not settle, may_trust=self._config.verify == "family")

    def _is_serving(self, search: Search) -> bool:
        """Whether a call must not wait for tuning: a warm-up has ended, or the layer has had another size."""
        key = self._config.cache.key
        return key != "exact" and (
            self._phase.is_serving or (key == "auto" and self._relatives.has_other_size(search))
        )

    def _find(
        self, search: Search, key: Key, policy: Policy, settle: bool, borrows: bool = True
    ) -> Program | None:
        """Recalls or borrows a selection under `key` and its `policy`, if the search's own allows it."""
        program = self._recall(search, key, settle)
        if not program and search.policy.deterministic and not self.tunes:
            # What was tuned without determinism serves, if its winner is deterministic.
            lax = replace(policy, deterministic=False)
            program = self._recall(search, key._replace(policy=str(lax)), settle)
        is_noisy = program and program.selection and program.selection.noisy
        if is_noisy and policy is search.policy and self._may_retune(search, settle):
            return self._tune(search, key, settle, again=True)
        if program and program.origin is Origin.RECALLED and program.selection:
            self._relatives.add(key, program.selection, search)
        return program or (self._borrow(search, key, settle) if borrows else None)

    def _may_retune(self, search: Search, settle: bool) -> bool:
        """Whether a call may wait for a noisy selection to be tuned again, and the device is quiet now."""
        if not self.tunes or (self._is_serving(search) and not settle):
            return False
        runtime = search.context.runtime
        probed_at, quiet = self._quiet.get(runtime, (-math.inf, False))
        if time.monotonic() > probed_at + _QUIET_LASTS_S:
            self._quiet[runtime] = time.monotonic(), (quiet := is_quiet(search.context))
        return quiet

    @contextlib.contextmanager
    def _family_lock(self, key: Key) -> Iterator[None]:
        """Lets problems that could share a selection be tuned one at a time, in all processes."""
        if self._config.cache.key == "exact":
            yield
            return
        family = key.prefix(same_weights=self._config.cache.key == "auto")
        others = self.store.file.claim(family, "family") if self.store else contextlib.nullcontext()
        with self._families.hold(family), others:
            yield

    def _is_fresh(self, search: Search, selection: Selection) -> bool:
        stored, present = selection.fingerprints, search.fingerprints
        if self.tunes:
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
        return rank(search, one_off=True) if _has_other_scales(selection, search.problem) else None

    def _recall(self, search: Search, key: Key, settle: bool) -> Program | None:
        found: list[Program] = []
        self.selections.get(
            str(key), lambda selection: _add(found, self._recalled(search, key, selection, settle))
        )
        return found[0] if found else None

    def _borrow(self, search: Search, key: Key, settle: bool) -> Program | None:
        """A program from the selection of the most similar problem that has one to lend, if any has."""
        config = self._config
        auto = config.cache.key == "auto"
        if config.cache.key == "exact" or search.policy.deterministic or (auto and settle and self.tunes):
            return None
        needed = _CACHED_ONLY_LENDERS if auto and not self._may_tune else 1
        lenders = self._relatives.nearest(key, search, functools.partial(self._is_fresh, search), needed)
        if settle and self.tunes:
            lenders = (lender for lender in lenders if lender.selection.timed)
        first = list(itertools.islice(lenders, needed))
        if len(first) < needed:
            return None
        for lender in itertools.islice(itertools.chain(first, lenders), _MAX_LENDERS_TRIED if auto else 1):
            if built := lender.lend(search, one_off=auto, may_trust=config.verify == "family"):
                break
        else:
            return None
        self._relatives.note_layer(search)
        selection, runtime = lender.selection, search.context.runtime
        program = Program(search.problem, runtime, built, Origin.BORROWED, selection, lender.text)
        if not self._may_tune or (selection.timed and not auto):
            return program
        if lender.is_near(key):
            program.outclassed = lender.outclassed
        return self._stand_in(program, lender.calls_before_tuning(key))

    def _stand_in(self, program: Program, calls: int) -> Program:
        """Has the program's problem tuned in a warm-up or, if the config allows, from that call on."""
        program.is_stand_in = True
        return program.replace_at_call(calls) if self.tunes_any_time else program

    def _tune(self, search: Search, key: Key, settle: bool, again: bool = False) -> Program:
        """Times the candidates, with the device locked against other tuning, and stores the winner."""
        found: list[Program] = []
        runtime = search.context.runtime

        def select() -> Selection:
            stopwatch = Stopwatch(search.problem, search.context, self.store)
            with stopwatch.running(waits=True) as alone:
                selection, built = search.select(
                    Mode.TIMED if alone else Mode.RANKED, self._config.tuning_budget
                )
            selection = stopwatch.noting_noise(selection)
            if not alone:
                selection = selection.model_copy(update={"provisional": True})
            origin = Origin.RANKED if not alone else Origin.RETUNED if again else Origin.TUNED
            found.append(Program(search.problem, runtime, built, origin, selection, str(key)))
            return selection

        def accept(selection: Selection) -> bool:
            return not (again and selection.noisy) and _add(
                found, self._recalled(search, key, selection, settle)
            )

        self._relatives.add(key, self.selections.get_or_select(str(key), select, accept), search)
        if found[0].origin is Origin.TUNED:
            _collect_garbage_once()
        return found[0]


def rank(
    search: Search, provisional: bool = False, one_off: bool = False, may_trust: bool = False
) -> Program:
    """Takes the first candidate that passes its check, without timing."""
    selection, built = (may_trust and search.trusting()) or search.select(Mode.RANKED, one_off=one_off)
    if provisional:
        selection = selection.model_copy(update={"provisional": True})
    return Program(search.problem, search.context.runtime, built, Origin.RANKED, selection)


@functools.cache
def _collect_garbage_once() -> None:
    """Makes the full collection that imports have left due, in a call that waits for tuning anyway.

    Otherwise the objects of the first new sizes would bring it on, in the middle of a request.
    """
    if gc.isenabled():
        gc.collect()


def _add(found: list[Program], program: Program | None) -> bool:
    found.extend(filter(None, [program]))
    return program is not None


def _has_other_scales(selection: Selection, problem: Problem) -> bool:
    try:
        tuned = parse_problem(selection.problem, problem.device)
    except (ValueError, TypeError):
        return False
    return tuned.scalars != problem.scalars and unscaled_line(tuned) == unscaled_line(problem)
