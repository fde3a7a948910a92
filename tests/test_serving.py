"""New sizes cost no stall: they borrow at once, and are tuned in slices if they recur."""

import gc
import pickle
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import convengine as ce
import convengine.torch as cet
from convengine.backend import Packing
from convengine.planning.profiler import Profiler
from convengine.planning.stats import Stats
from convengine.runtimes.cpu.runtime import CpuRuntime
from convengine_onednn.backend import OneDnnBackend
from convengine_simd.backend import SimdBackend
from tests.fakes import Algorithm, FakeBackend
from tests.support import Case, assert_conv, engine, normal, stored_engine

W = normal(2, 2, 3, 3)


@pytest.fixture
def backend(clock):
    """`narrow` wins on short rows, and `wide` on long ones."""
    return FakeBackend(
        clock=clock,
        narrow=Algorithm(0.001),
        wide=Algorithm(0.0008, takes=lambda problem: problem.x.shape[3] > 10),
        hopeless=Algorithm(0.005),
    )


def fake_engine(backend, make=engine, **fields):
    return make([backend], backends=["fake"], **fields)


def call(own, length, w=W, **geometry):
    x = normal(1, 2, 4, length)
    assert_conv(own.conv(x, w, **geometry), x, W, **geometry)


def kernel_of(own, backend, length, w=W):
    backend.runs.clear()
    call(own, length, w)
    return list(backend.runs)


def serve(own, clock, length, calls, w=W):
    """Each call's time."""
    times_s = []
    for _ in range(calls):
        start = clock.now
        call(own, length, w)
        times_s.append(clock.now - start)
    return times_s


@pytest.fixture
def checks(monkeypatch):
    """The problems on which a kernel has been verified."""
    seen, verify = [], Profiler.verify
    monkeypatch.setattr(Profiler, "verify", lambda self, k: (seen.append(self._problem), verify(self, k))[1])
    return seen


def test_a_layers_second_size_borrows_and_another_layer_is_tuned(backend):
    own = fake_engine(backend)
    for length in range(8, 14):
        call(own, length)
    assert (own.stats().tunings, own.stats().borrowings) == (1, 5)
    own.conv(normal(1, 2, 4, 8), normal(3, 2, 3, 3))
    assert own.stats().tunings == 2


@pytest.mark.parametrize("layout", ["", "channels_last"])
@pytest.mark.parametrize("kind", ["conv", "conv_backward_data", "conv_backward_filter"])
def test_a_new_size_lists_nothing_checks_nothing_and_reads_no_file(kind, layout, checks, monkeypatch):
    # On a busy machine our kernels may be timed as too slow to lend.
    monkeypatch.setattr("convengine.planning.lender._BUILD_S", 10.0)
    own = stored_engine()
    line = f"{kind} x=1x32x{{}}x20 w=32x32x3x3 padding=1 {layout}"
    for extent in (20, 21):
        Case(line.format(extent)).run_and_check(own)
    checks.clear()
    tuned = Case(line.format(20)).problem

    def only_for_the_lender(candidates):
        """The first size that takes another of the lender's kernels looks it up at the lender's size."""
        return lambda self, p, tier: (
            candidates(self, p, tier) if p.flops == tuned.flops else pytest.fail(str(p))
        )

    for backend in (SimdBackend, OneDnnBackend):
        monkeypatch.setattr(backend, "candidates", only_for_the_lender(backend.candidates))
    monkeypatch.setattr(ce.selection.SqliteStore, "_read", lambda *_: pytest.fail("it reads the file"))
    for extent in (13, 29, 40):
        Case(line.format(extent)).run_and_check(own)
    assert (checks, own.stats().tunings, own.stats().borrowings) == ([], 1, 4)


@pytest.mark.parametrize(
    ("fields", "plugins", "scale", "is_checked"),
    [
        ({}, [], "", False),
        ({"verify": "every_shape"}, [], "", True),
        ({}, [SimdBackend()], "", True),
        ({}, [], "conv_scale=2", True),
    ],
    ids=["trusted", "by config", "an outside plugin", "a new scale"],
)
def test_which_borrowed_kernels_are_checked(fields, plugins, scale, is_checked, checks):
    own = engine(plugins, backends=["simd"], **fields)
    Case("conv x=1x8x9x9 w=8x8x3x3 bias").run_and_check(own)
    (case := Case(f"conv x=1x8x9x12 w=8x8x3x3 bias {scale}")).run_and_check(own)
    assert (case.problem in checks, own.stats().borrowings) == (is_checked, 1)


def test_a_new_scale_is_checked_at_one_size_of_each_layer(checks):
    own = engine(backends=["simd"])
    line = "conv x=1x8x9x{} w={}x8x1x1 bias channels_last conv_scale={}"
    for outputs in (8, 16):
        Case(line.format(9, outputs, 1)).run_and_check(own)
    checks.clear()
    cases = [
        Case(line.format(*each)) for each in ((10, 8, 2), (11, 8, 3), (11, 16, 2), (11, 8, 2), (10, 8, 3))
    ]
    for case in cases:
        case.run_and_check(own)
    assert checks == [case.problem for case in cases[:3]]


def test_a_later_process_adapts_a_stored_selection(checks):
    Case("conv x=1x8x9x9 w=8x8x3x3").run_and_check(stored_engine())
    checks.clear()
    Case("conv x=2x8x9x12 w=8x8x3x3").run_and_check(later := stored_engine())
    assert (checks, later.stats().tunings, later.stats().borrowings) == ([], 0, 1)


@pytest.mark.parametrize(("other_s", "expected"), [(0.012, "adapts"), (0.05, "builds")])
def test_a_one_off_takes_a_slower_kernel_that_adapts_unless_it_is_far_slower(other_s, expected, clock):
    builds, adapts = (
        FakeBackend("builds", clock, a=Algorithm(0.01)),
        FakeBackend("adapts", clock, a=Algorithm(other_s)),
    )
    adapts.adapt = lambda problem, candidate: candidate
    own = engine([builds, adapts], backends=["builds", "adapts"])
    call(own, 8)
    builds.runs.clear(), adapts.runs.clear()
    call(own, 9)
    assert [each.name for each in (builds, adapts) if each.runs] == [expected]


@pytest.mark.parametrize(("adapting_s", "expected"), [(0.001, "costly"), (0.1, "cheap")])
def test_a_one_off_counts_the_time_that_adapting_takes(adapting_s, expected, clock):
    both = FakeBackend("costly", clock, a=Algorithm(0.01)), FakeBackend("cheap", clock, a=Algorithm(0.012))
    for each in both:
        each.adapt = lambda problem, candidate: candidate
    both[0].adapting_s = adapting_s
    own = engine(both, backends=["costly", "cheap"])
    call(own, 8)
    both[0].runs.clear(), both[1].runs.clear()
    call(own, 9)
    assert [each.name for each in both if each.runs] == [expected]


def test_a_1d_layer_adapts_a_2d_kernel_without_listing_any():
    backend = FakeBackend(only=Algorithm(takes=lambda problem: len(problem.axes) == 2))
    backend.adapt = lambda problem, candidate: candidate
    own = fake_engine(backend)
    for length in (20, 21, 22):
        backend.asked.clear()
        Case(f"conv x=1x2x{length} w=3x2x3").run_and_check(own)
    assert (backend.asked, own.stats().borrowings) == ([], 2)


@pytest.mark.parametrize(("verify", "is_checked"), [("family", False), ("every_shape", True)])
def test_the_heuristic_checks_our_cpu_kernels_on_a_small_relative(verify, is_checked, checks):
    case = Case("conv x=2x200x20x20 w=136x200x3x3 padding=1 bias")
    case.run_and_check(engine(selection="heuristic", verify=verify))
    (checked,) = checks
    assert (checked.w.shape, checked == case.problem) == (
        case.problem.w.shape if is_checked else (72, 72, 3, 3),
        is_checked,
    )


def test_a_size_that_recurs_is_tuned_in_slices_that_take_under_a_tenth_of_the_time(backend, clock):
    own = fake_engine(backend, stored_engine)
    call(own, 8)
    before_s, backend.runs["hopeless"] = own.stats().tuning_s, 0
    times_s = serve(own, clock, 12, 600)
    assert times_s[1:100] == pytest.approx([0.001] * 99)
    assert max(times_s) < 0.01
    last_slice = max(number for number, time_s in enumerate(times_s) if time_s > 0.0011)
    assert 0 < own.stats().tuning_s - before_s < sum(times_s[100 : last_slice + 1]) / 10
    assert backend.runs["hopeless"] == 0
    assert (own.stats().tunings, kernel_of(own, backend, 12)) == (2, ["wide"])
    later = fake_engine(backend, stored_engine)
    assert (kernel_of(later, backend, 12), later.stats().recalls) == (["wide"], 1)


def test_the_time_between_slices_costs_no_budget(backend, clock):
    own = fake_engine(backend)
    call(own, 8)
    for _ in range(120):
        call(own, 12)
        clock.now += 1
    assert kernel_of(own, backend, 12) == ["wide"]


def test_a_size_far_from_all_others_is_tuned_even_if_it_never_recurs(backend, clock):
    own = fake_engine(backend)
    call(own, 4)
    for length in range(100, 130):
        call(own, length)
        clock.now += 1
    assert (own.stats().tunings, kernel_of(own, backend, 131)) == (2, ["wide"])


def test_a_size_far_below_all_others_is_not_tuned_unless_it_recurs(backend, clock):
    own = fake_engine(backend)
    call(own, 400)
    for length in range(4, 30):
        call(own, length)
        clock.now += 1
    assert own.stats().tunings == 1


def test_no_call_fails_if_memory_is_short_for_a_slice(backend, clock):
    def allocate(nbytes, device, stream):
        if short and nbytes > 4096:
            raise MemoryError
        return np.empty(nbytes, np.uint8)

    short, own = False, engine([backend], allocate, backends=["fake"])
    call(own, 8), call(own, 12)
    short = True
    serve(own, clock, 12, 200)
    assert kernel_of(own, backend, 12) == ["narrow"]
    short = False
    serve(own, clock, 12, 900)
    assert kernel_of(own, backend, 12) == ["wide"]


def test_a_known_layer_with_new_padding_is_ranked_and_then_lends(backend):
    own = fake_engine(backend)
    call(own, 8)
    call(own, 12, padding=1), call(own, 13, padding=1)
    assert own.stats() == replace(own.stats(), tunings=1, rankings=1, borrowings=1)


@pytest.mark.parametrize("selection", ["tune", "borrow"])
def test_a_warm_up_tunes_at_once_and_no_later_call_does(selection, backend):
    own = fake_engine(backend, selection=selection)
    for length in (8, 12, 12):
        call(own, length)
    with own.tuning():
        for length in (8, 12, 13):
            call(own, length)
    assert (own.stats().tunings, kernel_of(own, backend, 12)) == (3, ["wide"])
    own.conv(normal(1, 2, 4, 8), normal(3, 2, 3, 3))
    assert own.stats().tunings == 3


def test_a_warm_up_covers_the_default_engines_variants_and_freeze_is_one():
    layer = cet.convert(nn.Conv1d(4, 4, 3, groups=4)).requires_grad_(False)
    with ce.default_engine().tuning():
        layer(torch.randn(1, 4, 9)), layer(torch.randn(1, 4, 10))
    assert ce.default_engine().stats().tunings == 2
    own = engine()
    for length in (9, 10):
        cet.freeze(nn.Conv1d(4, 4, 3), torch.randn(1, 4, length), own)
    own.conv(normal(1, 2, 4, 8), W)
    assert own.stats().tunings == 3


def test_the_borrow_mode_recalls_and_borrows_but_never_times(backend, clock):
    call(fake_engine(backend, stored_engine), 8)
    own = fake_engine(backend, stored_engine, selection="borrow")
    call(own, 8), call(own, 8, stride=2), own.plan("conv", normal(1, 2, 4, 13), W)
    assert max(serve(own, clock, 12, 600)[1:]) == pytest.approx(0.001)
    assert own.stats() == Stats(recalls=1, rankings=1, borrowings=2)


@pytest.mark.parametrize("fields", [{"selection": "heuristic"}, {"deterministic": True}])
def test_a_warm_up_times_nothing_where_the_config_forbids_it(fields, backend):
    with (own := fake_engine(backend, **fields)).tuning():
        assert (kernel_of(own, backend, 12), own.stats().tunings) == (["narrow"], 0)


def test_cached_only_still_refuses_a_new_size_unless_four_are_stored(backend):
    ahead, deployed = (fake_engine(backend, stored_engine, selection=s) for s in ("tune", "cached_only"))
    for length in range(5, 9):
        with pytest.raises(ce.CacheMissError), deployed.tuning():
            call(deployed, 12)
        ahead.plan("conv", normal(1, 2, 4, length), W)
    call(deployed, 12)
    assert deployed.stats() == Stats(borrowings=1)


def packing_weights(backend):
    """Gives each algorithm a packing of its own."""
    build = backend.build

    def packing(problem, candidate):
        return replace(build(problem, candidate), packing=Packing(candidate.name, 64, lambda *_: None))

    backend.build = packing


def test_whatever_has_run_once_can_be_captured_whenever_its_kernel_is_swapped(backend, clock, monkeypatch):
    packing_weights(backend)
    own = fake_engine(backend)
    layers = own.prepack(W), own.prepack(W)
    call(own, 8, layers[0])
    for number in range(600):
        call(own, 12, layers[number % 2])
        if number:
            with monkeypatch.context() as capture:
                capture.setattr(CpuRuntime, "is_capturing", lambda self, stream: True)
                capture.setattr(CpuRuntime, "readiness_test", lambda self, stream: lambda: False)
                kernels = [kernel_of(own, backend, 12, w) for w in layers]
    assert kernels == [["wide"]] * 2


def test_a_packed_copy_goes_with_its_last_user(backend):
    packing_weights(backend)
    own = fake_engine(backend, cache={"capacity": 1, "key": "exact"})
    w = own.prepack(W)
    call(own, 8, w), call(own, 8, w)
    plan = own.plan("conv", normal(1, 2, 4, 8), w)
    call(own, 12, w)
    assert len(w._copies) == 2
    capsule = plan.native
    del plan
    gc.collect()
    assert len(w._copies) == 2
    del capsule
    assert len(w._copies) == 1
    own.close()
    assert not w._copies


def test_new_sizes_share_one_packed_copy_beside_the_tuned_sizes():
    own = engine(selection="borrow")
    w = own.prepack(normal(64, 64, 3, 3))
    with own.tuning():
        own.conv(normal(1, 64, 24, 24), w)
    for extent in range(10, 40):
        own.conv(normal(1, 64, extent, 50 - extent), w)
    assert len(w._copies) <= 2


def sweep(own, count):
    for length in range(3, 3 + count):
        own.conv(np.ones((1, 1, length), "f"), np.ones((1, 1, 3), "f"))


def test_plans_are_bounded_by_their_memory_unless_a_capacity_is_set():
    own = engine(backends=["simd"], selection="borrow", cache={"plan_memory": ce.Config().cache.plan_memory})
    sweep(own, 1500), sweep(own, 1500)
    assert own.stats().rebuilds == 0
    sizes = []
    for cache in ({"plan_memory": "1MiB"}, {"capacity": 70}, {"capacity": 9, "plan_memory": "1MiB"}):
        sweep(own := engine(backends=["simd"], selection="borrow", cache=cache), 100)
        sizes.append(len(own._launches))
    assert (20 < sizes[0] < 70, sizes[1:]) == (True, [70, 9])


@pytest.mark.filterwarnings("error")
def test_only_so_many_new_sizes_are_kept_and_those_that_come_back_stay():
    own = engine(backends=["simd"], selection="borrow")
    sweep(own, 1200), sweep(own, 1200)
    assert own.stats().rebuilds == 0
    sweep(own, 2300)
    assert len(own._launches) == 320
    for _ in range(2):
        sweep(own, 2300)
        assert own.stats().rebuilds == 2300 - 320


def test_a_thrashing_cache_warns_once_and_a_stream_of_new_sizes_does_not():
    own = engine(backends=["simd"], selection="borrow", cache={"capacity": 20})
    sweep(own, 300)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sweep(own, 300), sweep(own, 300)
    (warning,) = caught
    assert "only 20 fit. Raise cache.capacity," in str(warning.message)
    assert own.stats().rebuilds > 550


def test_a_pickled_config_that_lacks_newer_fields_gets_their_defaults():
    config = ce.Config(cache={"capacity": 5})
    del vars(config)["verify"], vars(config.cache)["plan_memory"]
    assert pickle.loads(pickle.dumps(config)) == ce.Config(cache={"capacity": 5})


class Load:
    """Other work on the machine, which keeps this process waiting and slows the kernel `parallel`."""

    def __init__(self, backend):
        self.is_busy, self.waited_s, self.parallel = True, 0, backend.algorithms["parallel"]

    def __call__(self):
        self.waited_s += 100 * self.is_busy
        self.parallel.seconds = 0.05 if self.is_busy else 0.01
        return self.waited_s


@pytest.fixture
def noisy(clock, monkeypatch):
    backend = FakeBackend(clock=clock, parallel=Algorithm(), serial=Algorithm(0.03))
    load = Load(backend)
    monkeypatch.setattr(CpuRuntime, "waited_s", lambda self, stream: load())
    return backend, load


def test_a_choice_that_was_timed_beside_other_work_is_tuned_again_once_the_machine_is_quiet(noisy):
    backend, load = noisy
    outcomes = []
    for load.is_busy in (True, True, False, False):
        own = fake_engine(backend, stored_engine)
        plan, stats = own.plan("conv", normal(1, 2, 4, 8), W), own.stats()
        outcomes.append((plan.algorithm, stats.tunings, stats.retunings))
    assert outcomes == [("serial", 1, 0), ("serial", 0, 0), ("parallel", 0, 1), ("parallel", 0, 0)]


def test_a_process_that_goes_on_serving_tunes_its_noisy_choice_again_in_slices(noisy, clock):
    backend, load = noisy
    own = fake_engine(backend)
    call(own, 8)
    load.is_busy = False
    assert serve(own, clock, 8, 1000) == pytest.approx([0.03] * 1000)
    assert max(serve(own, clock, 8, 300)) < 0.1
    assert (kernel_of(own, backend, 8), own.stats().retunings) == (["parallel"], 1)


@pytest.mark.parametrize(("listed", "expected"), [(None, "two"), (["one", "two"], "one")])
def test_backends_are_ranked_by_their_estimates_unless_the_config_lists_them(listed, expected, monkeypatch):
    monkeypatch.setattr("convengine.planning.registry._entry_points", list)
    one, two = FakeBackend("one"), FakeBackend("two")
    one.estimated_cost, two.estimated_cost = (lambda problem: 2), (lambda problem: 1)
    plan = engine([one, two], backends=listed, selection="heuristic").plan("conv", normal(1, 2, 4, 8), W)
    assert (plan.backend, bool(one.asked)) == (expected, expected == "one")
