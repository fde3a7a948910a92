"""When problems are tuned, and which share a selection."""

import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

import convengine as ce
from convengine.backend import Candidate, Note, Tier
from convengine.runtimes.cpu.runtime import CpuRuntime
from tests.fakes import Algorithm, FakeBackend, plain
from tests.support import Case, assert_conv, engine, normal, stored_engine

X, W = normal(1, 2, 6, 6), normal(2, 2, 3, 3)


def fake_engine(backend=None, make=engine, **fields):
    return make([backend or FakeBackend()], backends=["fake"], **fields)


def call(own, length, w=W):
    x = normal(1, w.shape[1], 4, length)
    assert_conv(own.conv(x, w), x, w)
    return own.stats().tunings


def test_the_fastest_wins_and_the_trials_say_why_the_others_lost(clock):
    backend = FakeBackend(
        clock=clock, slow=Algorithm(0.03), fast=Algorithm(0.01, workspace=1024), mid=Algorithm(0.012)
    )
    plan = fake_engine(backend).plan("conv", X, W)
    assert (plan.backend, plan.algorithm, plan.rewrites, plan.workspace_bytes) == ("fake", "fast", (), 1280)
    assert [(t.name, t.outcome, round(t.time_s, 6), t.workspace_bytes) for t in plan.trials] == [
        ("fake:slow", "slower", 0.03, 0),
        ("fake:fast", "won", 0.01, 1280),
        ("fake:mid", "slower", 0.012, 0),
    ]
    assert all(trial.error < 1e-6 for trial in plan.trials)
    assert backend.runs["slow"] < backend.runs["fast"]
    rows = [row.split() for row in plan.explain().splitlines()[-3:]]
    assert [row[:3] for row in rows] == [
        ["fake:fast", "10.0", "ms"],
        ["fake:mid", "12.0", "ms"],
        ["fake:slow", "30.0", "ms"],
    ]
    assert "slower: 3.00x the winner's time" in plan.explain()


@pytest.mark.parametrize(("device_s", "winner"), [(7e-6, "queued"), (13e-6, "chatty")])
def test_a_calls_host_time_counts_half_unless_a_busy_device_hides_it(device_s, winner, clock, monkeypatch):
    backend = FakeBackend(clock=clock, chatty=Algorithm(11e-6, workspace=64), queued=Algorithm(1e-6))

    def measure(runtime, issue, expected_s, stream):
        start = clock.now
        backend.runs.clear()
        issue()
        return clock.now - start, backend.runs["queued"] * device_s + backend.runs["chatty"] * 5e-6

    for name, value in {"measure": measure, "call_s": 6e-6, "scratch_s": 3e-6}.items():
        monkeypatch.setattr(CpuRuntime, name, value)
    plan = fake_engine(backend).plan("conv", X, W)
    assert plan.algorithm == winner
    assert [trial.time_s for trial in plan.trials] == pytest.approx([(5e-6 * 20e-6) ** 0.5, device_s])


def test_each_pass_is_tuned_at_its_own_first_call():
    backend = FakeBackend()
    own = fake_engine(backend)
    assert not backend.asked
    dy = own.conv(X, W)
    own.conv(X, W)
    assert ({problem.kind for problem in backend.asked}, own.stats().tunings) == ({"conv"}, 1)
    own.conv_backward_data(dy, W, x_shape=X.shape)
    assert ({problem.kind for problem in backend.asked}, own.stats().tunings) == (
        {"conv", "conv_backward_data"},
        2,
    )


def test_a_lone_candidate_is_checked_but_not_timed():
    backend = FakeBackend()
    (trial,) = fake_engine(backend).plan("conv", X, W).trials
    assert (trial.time_s, backend.runs["only"]) == (None, 1)
    assert trial.error < 1e-6


def test_the_reference_serves_only_what_no_other_backend_can(clock):
    backend = FakeBackend(clock=clock, slow=Algorithm(100, takes=lambda problem: problem.stride == (1, 1)))
    own = engine([backend], backends=["reference", "fake"], exclude=["fold*"])
    assert own.plan("conv", X, W).backend == "fake"
    plan = own.plan("conv", X, W, stride=2)
    assert plan.backend == "reference"
    assert not any(trial.time_s for trial in plan.trials)


def test_fallbacks_are_tried_only_when_nothing_else_works_and_warn_once(clock):
    first = Algorithm(5, takes=lambda problem: problem.stride == (1, 1))
    own = fake_engine(
        FakeBackend(clock=clock, first=first, spare=Algorithm(1, tier=Tier.FALLBACK)), exclude=["fold*"]
    )
    assert own.plan("conv", X, W).algorithm == "first"
    with pytest.warns(ce.ConvEngineWarning, match="none of fake's first choices") as caught:
        assert [own.plan("conv", X, W, stride=stride).algorithm for stride in (2, 3)] == ["spare"] * 2
    assert len(caught) == 1


def test_the_best_so_far_wins_when_the_budget_runs_out(clock):
    backend = FakeBackend(clock=clock, a=Algorithm(0.4), b=Algorithm(0.3), c=Algorithm(0.001))
    plan = fake_engine(backend, tuning_budget=0.6).plan("conv", X, W)
    assert (plan.algorithm, backend.runs["c"], plan.trials[2].reason) == ("b", 0, "the tuning budget ran out")


def test_a_larger_budget_tunes_again_what_a_smaller_one_cut_short(clock):
    backend = FakeBackend(clock=clock, a=Algorithm(0.4), b=Algorithm(0.1))
    engines = [fake_engine(backend, stored_engine, tuning_budget=budget) for budget in (0.1, 0.1, 5, 9, 0.1)]
    outcomes = [(own.plan("conv", X, W).algorithm, own.stats().tunings) for own in engines]
    assert outcomes == [("a", 1), ("a", 0), ("b", 1), ("b", 0), ("b", 0)]


def slow_at_first(backend, clock, method, name, seconds):
    """Delays one call: the first that lists candidates, or that builds or runs the algorithm `name`."""
    own, pending = getattr(backend, "build" if method == "run" else method), [seconds]

    def delayed(function):
        def call(*arguments):
            clock.now += pending.pop() if pending else 0
            return function(*arguments)

        return call

    def build(problem, candidate):
        if candidate.name != name:
            return own(problem, candidate)
        kernel = (delayed(own) if method == "build" else own)(problem, candidate)
        return replace(kernel, run=delayed(kernel.run))

    vars(backend).update({"candidates": delayed(own)} if method == "candidates" else {"build": build})


@pytest.mark.parametrize("first_run_s", [0.03, 30])
@pytest.mark.parametrize("name", ["a", "b", "c"])
def test_a_first_run_is_no_sample_and_costs_no_budget(name, first_run_s, clock):
    backend = FakeBackend(clock=clock, a=Algorithm(0.004), b=Algorithm(0.002), c=Algorithm(0.005))
    slow_at_first(backend, clock, "run", name, first_run_s)
    plan = fake_engine(backend).plan("conv", X, W)
    assert [trial.time_s for trial in plan.trials] == pytest.approx([0.004, 0.002, 0.005])
    assert plan.algorithm == "b"


@pytest.mark.parametrize("method", ["candidates", "build", "run"])
@pytest.mark.parametrize("loader", [0, 1])
def test_loading_a_backends_library_costs_no_budget(loader, method, clock):
    backends = [
        FakeBackend(name, clock, a=Algorithm(0.02), b=Algorithm(s))
        for name, s in (("one", 0.03), ("two", 0.01))
    ]
    slow_at_first(backends[loader], clock, method, "a", 30)
    plan = engine(backends, backends=["one", "two"]).plan("conv", X, W)
    assert (plan.name, [trial.outcome for trial in plan.trials].count("slower")) == ("two:b", 3)


@pytest.mark.parametrize(("reads_disk", "winner"), [(True, "c"), (False, "b")])
def test_a_later_build_costs_budget_unless_it_waits_for_the_disk(reads_disk, winner, clock, monkeypatch):
    backend = FakeBackend(clock=clock, a=Algorithm(0.03), b=Algorithm(0.02), c=Algorithm(0.01))
    slow_at_first(backend, clock, "build", "b", 30)
    monkeypatch.setattr("convengine.planning.budget._disk_reads", lambda: reads_disk and clock.now > 30)
    assert fake_engine(backend).plan("conv", X, W).algorithm == winner


def test_a_candidate_that_must_compile_waits_for_a_budget_with_room(clock):
    backend = FakeBackend(clock=clock, compiled=Algorithm(0.001, build_s=3), ready=Algorithm(0.01))
    winners = [fake_engine(backend, tuning_budget=budget).plan("conv", X, W).algorithm for budget in (2, 4)]
    assert winners == ["ready", "compiled"]


def test_further_params_of_an_algorithm_that_brings_no_gain_wait_for_a_larger_budget(clock):
    backend = FakeBackend(clock=clock, tiled=Algorithm(0.01), other=Algorithm(0.02))
    backend.candidates = lambda problem, tier: [
        *(Candidate("tiled", {"rows": n}) for n in range(20)),
        Candidate("other"),
    ]
    for budget, timed in ((2, 6), (1000, 21)):
        trials = fake_engine(backend, tuning_budget=budget).plan("conv", X, W).trials
        assert (sum(bool(trial.time_s) for trial in trials), trials[-1].outcome) == (timed, "slower")


def test_one_off_shapes_borrow_the_best_candidate_that_does_not_leak(clock):
    leaky = Algorithm(0.01, notes=frozenset([Note.LEAKS]))
    backend = FakeBackend(clock=clock, leaky=leaky, slow=Algorithm(0.03), tidy=Algorithm(0.02))
    own = fake_engine(backend)
    call(own, 5)
    backend.runs.clear()
    assert (call(own, 9), list(backend.runs)) == (1, ["tidy"])
    assert own.plan("conv", normal(1, 2, 4, 9), W).algorithm == "leaky"


def test_the_unfused_form_competes_with_the_fused(clock):
    backend = FakeBackend(clock=clock, fused=Algorithm(0.1), bare=Algorithm(0.01, takes=plain))
    own = fake_engine(backend)
    assert own.plan("conv", X, W, activation="relu").name == "unfuse > fake:bare"
    assert own.stats().tunings == 1  # The inner problem is not a caller's.


def test_heuristic_selection_times_and_stores_nothing(clock, store):
    backend = FakeBackend(clock=clock, first=Algorithm(2), fast=Algorithm(1))
    own = fake_engine(backend, stored_engine, selection="heuristic")
    assert own.plan("conv", X, W).algorithm == "first"
    assert (backend.runs, own.stats().tunings, store.parent.exists()) == ({"first": 1}, 0, False)


def test_capacity_evicts_the_least_recently_used():
    own = fake_engine(cache={"capacity": 2, "key": "exact"})
    assert [call(own, length) for length in (5, 6, 5, 7, 5, 6)] == [1, 2, 2, 3, 3, 4]


def test_the_exact_key_tunes_each_problem():
    own = fake_engine(cache={"key": "exact"})
    assert [call(own, length) for length in range(5, 12)] == list(range(1, 8))


def test_the_filter_key_shares_across_batch_extent_and_channels(device):
    own = engine(cache={"key": "filter"})
    for line in ("x=1x16x9x9 w=16x16x3x3", "x=3x16x20x11 w=16x16x3x3", "x=2x32x9x9 w=48x32x3x3"):
        Case(f"conv {line} channels_last", device).run_and_check(own)
    assert (own.stats().tunings, own.stats().borrowings) == (1, 2)
    for other in ("w=16x16x5x5 channels_last", "w=16x16x3x3 stride=2 channels_last", "w=16x16x3x3"):
        Case(f"conv x=1x16x9x9 {other}", device).run_and_check(own)
    assert own.stats().tunings == 4


def test_nothing_is_borrowed_from_other_groups_or_from_another_version_of_a_backend():
    def tunings(line, version):
        own = fake_engine(FakeBackend(version=version), stored_engine, cache={"key": "filter"})
        Case(f"conv {line}").plan(own)
        return own.stats().tunings

    assert [tunings(f"x=1x4x4x{length} w=4x4x3x3", "1") for length in (5, 6)] == [1, 0]
    assert tunings("x=1x4x4x5 w=4x2x3x3 groups=2", "1") == 1
    assert tunings("x=1x4x4x7 w=4x4x3x3", "2") == 1


@pytest.mark.parametrize("why", ["declined", "over the limit", "wrong"])
def test_a_borrowed_selection_that_fails_at_the_real_shape_is_a_miss(why, clock):
    def small(problem):
        return problem.x.shape[3] < 10

    def right_when_small(problem, arrays, workspace):
        ce.reference.compute(problem, arrays)
        arrays["y"] *= small(problem)

    picky = {
        "declined": Algorithm(0.01, takes=small),
        "over the limit": Algorithm(0.01, workspace=lambda problem: 0 if small(problem) else 2**31),
        "wrong": Algorithm(0.01, fault=right_when_small),
    }[why]
    own = fake_engine(FakeBackend(clock=clock, picky=picky, general=Algorithm(0.02)), cache={"key": "filter"})
    assert [call(own, length) for length in (5, 6, 50)] == [1, 1, 2]
    assert own.plan("conv", normal(1, 2, 4, 50), W).algorithm == "general"


def test_a_plan_tunes_a_size_that_has_borrowed_and_its_calls_then_take_the_winner(clock):
    long = Algorithm(0.01, takes=lambda problem: problem.x.shape[3] > 8)
    own = fake_engine(backend := FakeBackend(clock=clock, short=Algorithm(0.02), long=long))
    assert [call(own, length) for length in (5, 10)] == [1, 1]
    own.plan("conv", normal(1, 2, 4, 10), W)
    backend.runs.clear()
    assert (call(own, 10), list(backend.runs)) == (2, ["long"])


def test_the_auto_key_borrows_from_the_nearest_in_size(clock):
    long = Algorithm(0.01, takes=lambda problem: problem.x.shape[3] > 30)
    backend = FakeBackend(clock=clock, short=Algorithm(0.02), long=long)
    own = fake_engine(backend)
    with own.tuning():
        for length in (5, 6, 7, 400):
            call(own, length)
    for length, algorithm in ((31, "short"), (300, "long")):
        backend.runs.clear()
        assert (call(own, length), list(backend.runs)) == (4, [algorithm])


def test_a_second_engine_tunes_nothing_in_whatever_order_the_shapes_come():
    assert [call(fake_engine(make=stored_engine), length) for length in range(5, 11)] == [1, 0, 0, 0, 0, 0]
    later = fake_engine(make=stored_engine)
    assert [call(later, length) for length in range(10, 4, -1)] == [0] * 6


@pytest.mark.parametrize("key", ["filter", "auto"])
def test_threads_with_shapes_of_one_family_share_one_tuning(key):
    own, barrier = fake_engine(make=stored_engine, cache={"key": key}), threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda length: (barrier.wait(), call(own, length)), range(5, 13)))
    assert own.stats().tunings == 1


def test_new_scales_cause_no_new_tuning(device):
    own = engine()
    line = "conv x=2x16x8x8 w=16x16x3x3 bias side_input activation=leaky_relu channels_last"
    for scalars in (
        "",
        "alpha=0.3",
        "conv_scale=2",
        "side_input_scale=0",
        "conv_scale=-0.1 side_input_scale=3",
    ):
        Case(f"{line} {scalars}", device).run_and_check(own)
    assert own.stats().tunings == 1


def test_a_winner_that_ignores_a_scale_is_not_trusted_with_a_new_one(clock):
    def unscaled(problem, arrays, workspace):
        ce.reference.compute(ce.ir.notation.parse_problem(str(problem).replace("conv_scale=3.0", "")), arrays)

    own = fake_engine(
        FakeBackend(clock=clock, careless=Algorithm(0.01, fault=unscaled), careful=Algorithm(0.02))
    )
    cases = [Case(f"conv x=1x2x6x6 w=2x2x3x3 bias {scale}") for scale in ("", "conv_scale=3")]
    assert cases[0].plan(own).algorithm == "careless"
    cases[1].run_and_check(own)
    assert own.stats().tunings == 1


def test_a_miss_logs_one_line_and_a_hit_none(caplog):
    own = fake_engine()
    with caplog.at_level(logging.DEBUG, "convengine"):
        own.conv(X, W)
        own.conv(X, W)
    (record,) = caplog.records
    assert record.getMessage().startswith("conv float32 x=1x2x6x6 w=2x2x3x3 y=1x2x4x4: fake:only, tuned")


def test_an_nvtx_range_surrounds_tuning_and_nothing_else(monkeypatch):
    backend, events = FakeBackend(), []

    class Range:
        def __init__(self, name):
            events.append(name)

        def __enter__(self):
            events.append(backend.runs.total())

        def __exit__(self, *exception):
            events.append(backend.runs.total())

    monkeypatch.setitem(sys.modules, "nvtx", SimpleNamespace(annotate=Range))
    own = fake_engine(backend)
    own.conv(X, W)
    own.conv(X, W)
    assert events == ["convengine tuning: conv float32 x=1x2x6x6 w=2x2x3x3 y=1x2x4x4", 0, 1]
