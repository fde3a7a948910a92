"""Threads and endless new shapes, on the real backend and each in a process of its own."""

import json

import pytest

from tests.support import run_python


def test_sixteen_threads_on_a_cold_cache():
    code = """
        import threading, numpy as np, convengine as ce
        engine = ce.Engine(ce.Config(cache={"key": "exact"}))
        exact = ce.Engine(ce.Config(backends=["reference"], selection="heuristic"))
        barrier = threading.Barrier(16)

        def work(seed):
            random = np.random.default_rng(seed)
            w = random.standard_normal((16, 8, 3, 3), "f")
            data = [(random.standard_normal((2, 8, 6 + n, 9), "f"), w) for n in range(5)]
            expected = [exact.conv(x, w) for x, w in data]
            barrier.wait()
            for n in random.integers(5, size=5 if seed < 8 else 500):  # Half the threads leave early.
                assert abs(engine.conv(*data[n]) - expected[n]).max() <= 5e-5 * abs(expected[n]).max()
            return True

        threads, passed = [], []
        for seed in range(16):
            threads.append(threading.Thread(target=lambda seed=seed: passed.append(work(seed))))
            threads[-1].start()
        for thread in threads:
            thread.join()
        print(len(passed), engine.stats().tunings)
    """
    assert run_python(code) == "16 5\n"


def test_a_warm_call_does_not_wait_for_another_shapes_tuning():
    code = """
        import threading, numpy as np, convengine as ce
        from convengine.reference import compute
        from tests.fakes import Algorithm, FakeBackend
        tuning, release = threading.Event(), threading.Event()

        def stall(problem, arrays, workspace):
            if threading.current_thread() is not threading.main_thread():
                tuning.set()
                release.wait()
            compute(problem, arrays)

        config = ce.Config(backends=["fake"], cache={"key": "exact"})
        engine = ce.Engine(config, plugins=[FakeBackend(only=Algorithm(fault=stall))])
        warm, cold, w = (np.ones((1, 1, n), "f") for n in (5, 9, 3))
        engine.conv(warm, w)
        thread = threading.Thread(target=engine.conv, args=(cold, w))
        thread.start()
        assert tuning.wait(60)
        print(engine.conv(warm, w).tolist())
        release.set()
        thread.join()
        print(engine.stats().tunings)
    """
    assert run_python(code) == "[[[3.0, 3.0, 3.0]]]\n2\n"


MEASURES = """
        import gc, json, os, resource, threading, numpy as np, convengine as ce

        def measure():
            gc.collect()
            resident = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
            return resident, len(os.listdir("/proc/self/fd"))
"""


@pytest.mark.long
def test_four_thousand_lengths_cost_few_tunings_and_flat_memory_while_an_evicted_plan_runs(store):
    code = """
        engine = ce.Engine(ce.Config(cache={"capacity": 128, "max_size": "128KiB"}))
        w, first = np.ones((8, 8, 3), "f"), np.ones((1, 8, 40), "f")
        plan, done, rounds = engine.plan("conv", first, w, stride=2), threading.Event(), []

        def keep_running():
            while not done.wait(0.01):
                rounds.append(np.allclose(plan(first, w), 24))

        thread = threading.Thread(target=keep_running)
        thread.start()
        samples = []
        for count, length in enumerate(np.random.default_rng(0).permutation(4000) + 3):
            assert np.allclose(engine.conv(np.ones((1, 8, length), "f"), w), 24)
            if count in (1999, 3999):
                samples.append(measure())
        done.set()
        thread.join()
        print(json.dumps([engine.stats().tunings, set(rounds) == {True}, samples]))
    """
    tunings, plan_ran, (earlier, later) = json.loads(
        run_python(MEASURES + code, env={"OMP_NUM_THREADS": "1"})
    )
    assert plan_ran
    assert tunings == 2  # The plan's, and the first length's. No other is eight times as large as that.
    assert later[0] < 1.05 * earlier[0]
    assert later[1] == earlier[1]
    assert store.stat().st_size <= 128 * 1024


@pytest.mark.long
def test_memory_levels_off_over_ten_thousand_sizes_within_the_default_bound():
    code = """
        engine, samples = ce.Engine(), []
        w = engine.prepack(np.ones((32, 32, 3, 3), "f"))
        for count, number in enumerate(np.random.default_rng(0).permutation(10_000)):
            x = np.ones((1, 32, 3 + number // 100, 3 + number % 100), "f")
            assert np.allclose(engine.conv(x, w), 288)
            if count in (0, 5999, 9999):
                samples.append(measure()[0])
        print(json.dumps([engine.config.cache.plan_memory, samples]))
    """
    bound, (first, earlier, later) = json.loads(run_python(MEASURES + code, env={"OMP_NUM_THREADS": "1"}))
    assert later < 1.05 * earlier
    assert later - first < bound


@pytest.mark.long
def test_shapes_tuned_one_by_one_twice_over_keep_memory_and_the_file_bounded(store):
    code = """
        from tests.fakes import FakeBackend
        backend = FakeBackend()
        config = ce.Config(backends=["fake"], cache={"capacity": 32, "max_size": "128KiB", "key": "exact"})
        engine, samples = ce.Engine(config, plugins=[backend]), []
        for _ in range(2):
            for length in range(3, 403):
                assert (engine.conv(np.ones((1, 1, 1, length), "f"), np.ones((1, 1, 1, 3), "f")) == 3).all()
                backend.asked.clear()
            samples.append(measure())
        print(json.dumps(samples))
    """
    earlier, later = json.loads(run_python(MEASURES + code))
    assert later[0] < 1.05 * earlier[0]
    assert later[1] == earlier[1]
    assert store.stat().st_size <= 128 * 1024
