"""The workspace limit, and running out of memory."""

import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convengine as ce
from convengine.planning.records import flatten
from tests.fakes import Algorithm, FakeBackend
from tests.support import Case, assert_conv, engine, normal, run_python, stored_engine

X, W = normal(4, 8, 16, 16), normal(8, 8, 3, 3)
PASSES = [
    f"{kind}{suffix}" for kind in ("conv", "deconv") for suffix in ("", "_backward_data", "_backward_filter")
]


class Allocator:
    """Records what is asked for, and fails the requests that `fails(number, nbytes)` picks."""

    def __init__(self, fails=lambda number, nbytes: False):
        self.fails, self.sizes, self.buffers = fails, [], []

    def __call__(self, nbytes, device, stream):
        self.sizes.append(nbytes)
        if self.fails(len(self.sizes), nbytes):
            raise MemoryError
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.buffers.append(weakref.ref(buffer))
        return buffer


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("shape", ["x=8x16x24x24", "x=1x16x96x48"], ids=["by batch", "by extent"])
def test_a_problem_that_does_not_fit_is_split(kind, shape):
    backend = FakeBackend(only=Algorithm(workspace=lambda problem: 4 * problem.x.size))
    allocator = Allocator()
    own = engine([backend], allocator, backends=["fake"], workspace_limit="100KB")
    case = Case(f"{kind} {shape} w=16x16x3x3 stride=2 padding=1")
    plan = case.plan(own)
    assert plan.rewrites == ("split(batch=4,extent=1)" if "x=8" in shape else "split(batch=1,extent=4)",)
    assert plan.trials[0].outcome == "over limit"
    allocator.sizes.clear()
    case.run_and_check(own)
    assert allocator.sizes == [plan.workspace_bytes]
    assert plan.workspace_bytes <= 100_000


def test_pieces_compete_with_a_candidate_that_fits(clock):
    greedy = Algorithm(0.001, workspace=lambda problem: 4 * problem.x.size)
    for frugal_s, winner in ((0.1, "split(batch=4,extent=1) > fake:greedy"), (0.002, "fake:frugal")):
        backend = FakeBackend(clock=clock, greedy=greedy, frugal=Algorithm(frugal_s))
        assert engine([backend], backends=["fake"], workspace_limit=10_000).plan("conv", X, W).name == winner


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_limit_holds_for_vendor_kernels_and_the_rewrites_temporaries(kind, dtype, device):
    epilogue = "bias side_input activation=relu" if "backward" not in kind else ""
    case = Case(f"{kind} {dtype} x=2x16x48x40 w=16x16x3x3 padding=1 {epilogue}", device)
    own = engine(workspace_limit="128KiB", tuning_budget=0.5)
    plan = case.plan(own)
    assert plan.backend != "reference"
    assert plan.workspace_bytes <= 128 * 1024
    case.run_and_check(own)


@pytest.mark.filterwarnings("ignore:none of")
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_a_limit_of_zero_can_be_met(dtype, device):
    case, own = (
        Case(f"conv {dtype} x=2x8x9x9 w=8x8x3x3 bias activation=relu", device),
        engine(workspace_limit=0),
    )
    assert case.plan(own).workspace_bytes == 0
    case.run_and_check(own)


def test_a_choice_for_a_small_problem_meets_a_vast_one_within_the_limit(device):
    limit = 64 * 2**20
    own = engine(workspace_limit=limit, cache={"key": "filter"})
    Case("conv x=1x3x63x63 w=16x3x3x3 padding=1", device).run_and_check(own)
    torch.manual_seed(0)
    x, w = torch.randn(1, 52, 1023, 1023, device=device), torch.randn(36, 52, 3, 3, device=device)
    plan = own.plan("conv", x, w, padding=1)
    assert plan.backend != "reference"
    assert plan.workspace_bytes <= limit
    y, padded = plan(x, w), F.pad(x, (1, 1, 1, 1))
    for first, rows in ((0, 3), (120, 20), (500, 20), (1020, 3)):
        assert_conv(y[:, :, first : first + rows], padded[:, :, first : first + rows + 2], w)


@pytest.mark.filterwarnings("ignore:there was no memory")
def test_every_single_failed_allocation_is_survived(store, clock):
    backend = FakeBackend(clock=clock, big=Algorithm(0.001, 10**6), small=Algorithm(0.002, 10**3))
    for failing in itertools.count(1):
        store.unlink(missing_ok=True)
        allocator = Allocator(lambda number, nbytes, failing=failing: number == failing)
        own = stored_engine([backend], allocator, backends=["fake"])
        gc.disable()
        try:
            assert_conv(own.conv(X, W), X, W)
            assert not any(buffer() is not None for buffer in allocator.buffers)
        finally:
            gc.enable()
        requests, allocator.fails = len(allocator.sizes), lambda number, nbytes: False
        assert_conv(own.conv(X, W), X, W)
        later = stored_engine([backend], backends=["fake"]).plan("conv", X, W)
        assert (later.name, [trial.outcome for trial in later.trials]) == ("fake:big", ["won", "slower"])
        if requests < failing:
            break
    assert failing > 6  # Three operands, the workspace as it grows, and the call's own scratch.


def test_short_memory_moves_on_to_a_smaller_candidate_and_stores_nothing(clock, store):
    backend = FakeBackend(clock=clock, big=Algorithm(0.001, 10**6), small=Algorithm(0.002))
    own = stored_engine([backend], Allocator(lambda number, nbytes: nbytes >= 10**6), backends=["fake"])
    plan = own.plan("conv", X, W)
    assert (plan.algorithm, plan.trials[0].outcome, store.exists()) == ("small", "out of memory", False)


def test_without_room_for_tuning_buffers_the_first_choice_is_taken_until_there_is(clock, store):
    backend = FakeBackend(clock=clock, first=Algorithm(0.02), fast=Algorithm(0.01))
    allocator = Allocator(lambda number, nbytes: nbytes > 1000)
    own = stored_engine([backend], allocator, backends=["fake"], cache={"key": "filter"})
    with pytest.warns(ce.ConvEngineWarning, match="no memory to check fake:first"):
        plan = own.plan("conv", X, W)
    assert (plan.algorithm, backend.runs, store.exists()) == ("first", {}, False)
    assert "neither checked nor timed" in plan.explain()
    allocator.fails = lambda number, nbytes: False
    assert own.plan("conv", X[:1], W).algorithm == "fast"  # An unchecked choice is lent to nobody.
    for _ in range(101):
        own.conv(X, W)
    backend.runs.clear()
    own.conv(X, W)
    assert backend.runs == {"fast": 1}


def test_a_stored_winner_whose_scratch_cannot_be_had_gives_way_for_a_while(clock, store):
    backend = FakeBackend(clock=clock, big=Algorithm(0.001, 10**6), small=Algorithm(0.002))
    stored_engine([backend], backends=["fake"]).conv(X, W)
    before, allocator = store.read_bytes(), Allocator(lambda number, nbytes: nbytes >= 10**6)
    own = stored_engine([backend], allocator, backends=["fake"])
    assert_conv(own.conv(X, W), X, W)
    allocator.fails = lambda number, nbytes: False
    assert (own.plan("conv", X, W).algorithm, store.read_bytes()) == ("big", before)


@pytest.mark.parametrize("warm", [False, True], ids=["while selecting", "in a later call"])
def test_in_deterministic_mode_short_memory_raises(warm):
    backend, allocator = FakeBackend(big=Algorithm(workspace=10**6), small=Algorithm()), Allocator()
    own = engine([backend], allocator, backends=["fake"], deterministic=True)
    if warm:
        own.conv(X, W)
    allocator.fails = lambda number, nbytes: nbytes >= 10**6
    with pytest.raises(ce.OutOfMemoryError):
        own.conv(X, W)


def test_an_allocator_that_returns_too_little_is_named():
    with pytest.raises(ce.ConvEngineError, match="the allocator's buffer has 8 bytes"):
        engine(allocator=lambda nbytes, device, stream: np.empty(1)).conv(X, W)


def test_tuning_under_an_address_space_limit(store):
    code = """
        import resource, numpy as np, convengine as ce
        x, w = np.ones((16, 32, 160, 160), "f"), np.ones((32, 32, 3, 3), "f")
        out = np.empty((16, 32, 158, 158), "f")
        ce.Engine(ce.Config(selection="heuristic")).conv(x[:1], w)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 40 * 2**20, resource.RLIM_INFINITY))
        ce.conv(x, w, out=out)
        print(max(288 - out.min(), out.max() - 288) / 288)
    """
    assert float(run_python(code)) <= ce.testing.tolerance("float32")
    assert not store.exists()


def test_a_small_window_on_a_vast_array_is_tuned_as_a_dense_one(device):
    allocator, image = Allocator(), torch.empty(1, 8, 1024, 1024, device=device)
    x, out, w = image[..., :16, :16].normal_(), image[..., 16:30, :14], torch.from_numpy(W).to(device)
    own = engine(allocator=allocator)
    plan = own.plan("conv", x, w, out=out)
    assert plan.rewrites[0] == "compact"
    for call in (own.conv, plan):
        out.zero_()
        assert_conv(call(x, w, out=out), x, w)
    assert allocator.sizes[-1] == plan.workspace_bytes
    assert device != "cpu" or max(allocator.sizes) < 2**20


def test_copies_that_cannot_be_allocated_raise_when_no_kernel_needs_less():
    allocator, x = Allocator(), np.ones((1, 8, 1024, 1024), np.float32)[..., :16, :16]
    own = engine([FakeBackend()], allocator, backends=["fake"])
    own.conv(x, W)
    allocator.fails = lambda number, nbytes: True
    with pytest.raises(ce.OutOfMemoryError):
        own.conv(x, W)


def test_trials_report_scratch_that_was_over_the_limit():
    plan = engine(workspace_limit="40KiB").plan("conv", X, W)
    over = [trial for _, trial in flatten(plan.trials) if trial.outcome == "over limit"]
    assert over
    assert all(trial.workspace_bytes > 40 * 1024 for trial in over)
