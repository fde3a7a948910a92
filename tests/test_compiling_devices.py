"""Tuning on a device that compiles its kernels and runs them asynchronously, played by the CPU."""

import threading
import time

import pytest

from convengine._support import workers
from convengine.runtimes.cpu.runtime import CpuRuntime
from tests.fakes import Algorithm, FakeBackend
from tests.support import assert_conv, engine, normal

X, W = normal(1, 2, 5, 5), normal(2, 2, 3, 3)
CALL_S = 1e-3


@pytest.fixture(autouse=True)
def compiling(monkeypatch):
    monkeypatch.setattr(CpuRuntime, "compiles", True)
    monkeypatch.setattr(workers, "worker_count", lambda: 3)
    workers._pool.cache_clear()
    yield
    workers._pool().shutdown()
    workers._pool.cache_clear()


@pytest.fixture
def asynchronous(monkeypatch):
    monkeypatch.setattr(CpuRuntime, "call_s", CALL_S)


def before_builds(backend, action):
    build = backend.build
    backend.build = lambda problem, candidate: (action(candidate.name), build(problem, candidate))[1]


def reasons(backends, **fields):
    """Why each of the backends' candidates lost."""
    plan = engine(backends, backends=[each.name for each in backends], **fields).plan("conv", X, W)
    return {trial.name: trial.reason for trial in plan._program.selection.trials}


def test_kernels_are_compiled_side_by_side():
    backend = FakeBackend(**{name: Algorithm(build_s=0.3) for name in "abc"})
    all_at_once = threading.Barrier(3, timeout=10)
    before_builds(backend, lambda name: all_at_once.wait())
    engine([backend], backends=["fake"]).conv(X, W)
    assert set(backend.runs) == set("abc")


def test_a_candidate_that_is_ready_is_timed_while_an_earlier_one_compiles():
    backend, other = FakeBackend(slow=Algorithm(build_s=0.3)), FakeBackend("other", ready=Algorithm())

    def compile_(name):
        deadline = time.monotonic() + 10
        while not other.runs and time.monotonic() < deadline:
            time.sleep(0.001)

    before_builds(backend, compile_)
    order = list(reasons([backend, other]))
    assert order.index("other:ready") < order.index("fake:slow")


def test_a_failure_on_a_worker_is_that_candidates_alone():
    backend = FakeBackend(broken=Algorithm(build_s=0.3), sound=Algorithm(build_s=0.3))
    before_builds(backend, lambda name: {"sound": None}[name])
    with pytest.warns(Warning, match="fake:broken is left out.*KeyError"):
        assert_conv(engine([backend], backends=["fake"]).conv(X, W), X, W)


def test_a_size_that_recurs_goes_on_being_served_while_workers_build(clock):
    backend = FakeBackend(
        clock=clock, first=Algorithm(0.01), better=Algorithm(0.009, takes=lambda p: p.x.shape[3] > 5)
    )
    own, x = engine([backend], backends=["fake"]), normal(1, 2, 5, 6)
    own.conv(X, W), own.conv(x, W)
    builders, compiled = [], threading.Event()

    def compile_(name):
        builders.append(threading.current_thread())
        while not compiled.wait(0.001):
            clock.now += 0.001

    before_builds(backend, compile_)
    try:
        for _ in range(200):
            own.conv(x, W)
        assert (bool(builders), own.stats().tunings) == (True, 1)
    finally:
        compiled.set()
    for _ in range(1000):
        own.conv(x, W)
    assert threading.current_thread() not in builders
    assert own.stats().tunings == 2


@pytest.mark.usefixtures("asynchronous")
@pytest.mark.parametrize(("leader_s", "is_tried"), [(2 * CALL_S, False), (20 * CALL_S, True)])
def test_a_long_build_is_skipped_if_a_launch_is_most_of_the_leaders_time(leader_s, is_tried, clock):
    quick = {name: Algorithm(leader_s) for name in "ab"}
    backend = FakeBackend(clock=clock, **quick, long=Algorithm(leader_s, build_s=1))
    reason = reasons([backend], tuning_budget=600)["fake:long"]
    assert (bool(backend.runs["long"]), "launch" in reason) == (is_tried, not is_tried)


@pytest.mark.parametrize(("behind", "is_tried"), [(1.5, True), (3, False)])
def test_a_long_build_is_skipped_if_its_backend_is_far_behind(behind, is_tried, clock):
    leader = FakeBackend("leader", clock, only=Algorithm(0.01))
    other = FakeBackend(clock=clock, quick=Algorithm(0.01 * behind), long=Algorithm(0.01, build_s=1))
    reason = reasons([leader, other], tuning_budget=600)["fake:long"]
    assert (bool(other.runs["long"]), "far behind" in reason) == (is_tried, not is_tried)


@pytest.mark.usefixtures("asynchronous")
def test_of_two_kernels_that_wait_for_the_host_the_one_without_scratch_wins(clock, monkeypatch):
    monkeypatch.setattr(CpuRuntime, "scratch_s", CALL_S)
    backend = FakeBackend(clock=clock, scratch=Algorithm(CALL_S / 10, 64), bare=Algorithm(CALL_S / 9))
    assert engine([backend], backends=["fake"]).plan("conv", X, W).algorithm == "bare"
