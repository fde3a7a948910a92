"""Forks, workers, thread limits, interrupts and exits, on the real backends and in processes of their own."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.support import run_python

# `right(extent)` runs all six passes at batch 8, and compares each with the reference.
RIGHT = """
        import functools, itertools, json, os, signal, sys, threading, time, numpy as np, convengine as ce
        exact = ce.Engine(ce.Config(backends=["reference"], selection="heuristic"))

        def results(engine, extent, kinds):
            random = np.random.default_rng(extent)
            x, dy = random.standard_normal((2, 8, 16, 5, extent), "f")
            w = random.standard_normal((16, 16, 3, 3), "f")
            for kind in kinds:
                yield getattr(engine, kind)(x, w, padding=1)
                yield getattr(engine, kind + "_backward_data")(dy, w, x_shape=x.shape, padding=1)
                yield getattr(engine, kind + "_backward_filter")(x, dy, w_shape=w.shape, padding=1)

        @functools.cache
        def expected(extent, kinds):
            return list(results(exact, extent, kinds))

        def right(extent, engine=ce, kinds=("conv", "deconv")):
            pairs = zip(results(engine, extent, kinds), expected(extent, kinds), strict=True)
            return all(abs(a - b).max() <= ce.testing.tolerance("float32") * abs(b).max() for a, b in pairs)
"""
# As in an install without a C compiler, whose Fourier transforms are SciPy's.
WITH_SCIPY = """
        import sys
        sys.modules["convengine.runtimes.cpu._portable_32"] = None
"""
TWO_THREADS = {"OMP_NUM_THREADS": "2", "CONVENGINE_TUNING_BUDGET": "0.02"}


def integrity(store):
    with closing(sqlite3.connect(store)) as database:
        return database.execute("PRAGMA integrity_check").fetchone()[0]


@pytest.mark.long
def test_fifty_forks_while_another_thread_tunes_and_writes(store):
    code = """
        assert right(8)
        done, outcomes = threading.Event(), []

        def keep_tuning():
            for extent in itertools.takewhile(lambda _: not done.is_set(), itertools.count(100)):
                outcomes.append(right(extent, kinds=("conv",)))
                time.sleep(0.02)

        thread = threading.Thread(target=keep_tuning)
        thread.start()
        statuses = []
        for number in range(50):
            if not (child := os.fork()):
                signal.alarm(100)
                # Every fifth takes the very shape that the other thread was at.
                sys.exit(0 if right(8) and (number % 5 or right(100 + len(outcomes))) else 1)
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        thread.join()
        print(set(statuses), set(outcomes), right(7))
    """
    env = TWO_THREADS | {"CONVENGINE_CACHE__KEY": "exact", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run_python(RIGHT + code, env=env) == "{0} {True} True\n"
    assert integrity(store) == "ok"


@pytest.mark.parametrize(("pin", "before"), [("fft", ""), ("fft", WITH_SCIPY), ("reference:*", "")])
@pytest.mark.long
def test_forks_while_another_thread_uses_a_librarys_own_threads(pin, before):
    code = """
        import os, signal, sys, threading, numpy as np, convengine as ce
        taps, channels = (512, 8) if sys.argv[1] == "fft" else (2, 64)
        x, w = np.ones((2, channels, 8000), "f"), np.ones((channels, channels, taps), "f")
        line = f"conv x=2x{channels}x8000 w={channels}x{channels}x{taps}"
        engine, done, outcomes = ce.Engine(ce.Config(pin={line: sys.argv[1]})), threading.Event(), []
        right = lambda: np.allclose(engine.conv(x, w), taps * channels)
        assert right()
        thread = threading.Thread(target=lambda: outcomes.extend(right() for _ in iter(done.is_set, True)))
        thread.start()
        for _ in range(20):
            if not (child := os.fork()):
                signal.alarm(100)
                os._exit(not right())
            outcomes.append(os.waitpid(child, 0)[1] == 0)
        done.set()
        thread.join()
        print(set(outcomes), engine.stats().failures)
    """
    assert run_python(before + code, pin, env=TWO_THREADS) == "{True} 0\n"


@pytest.mark.parametrize("limit", ["OMP_THREAD_LIMIT=1", "OMP_DYNAMIC=true", "one core", "changing"])
@pytest.mark.long
def test_thread_limits(limit):
    code = """
        if sys.argv[1] == "one core":
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        set_threads = __import__("torch").set_num_threads if sys.argv[1] == "changing" else lambda count: None
        print({set_threads(count) or right(12) for count in (2, 1, 3, 2, 1, 3)})
    """
    env = TWO_THREADS | dict([limit.split("=")] if "=" in limit else [])
    assert run_python(RIGHT + code, limit, env=env) == "{True}\n"


WORKERS = """
import sys, torch, convengine as ce
from torch.utils.data import DataLoader


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        random = torch.Generator().manual_seed(index)
        shapes = (1, 16, 20, 20 + index % 2), (16, 16, 3, 3)
        x, w = (torch.randn(shape, generator=random) for shape in shapes)
        return ce.conv(x, w)[0, :, :, :18]


if __name__ == "__main__":
    torch.multiprocessing.set_forkserver_preload(["torch", "convengine"])
    torch.set_num_threads(2)
    images = Images()
    images[0]
    epochs = []
    for stays in (True, False):
        options = {"multiprocessing_context": sys.argv[1], "persistent_workers": stays, "timeout": 200}
        # Each spawned worker imports PyTorch, which takes seconds.
        loader = DataLoader(images, 2, num_workers=2 if sys.argv[1] == "spawn" else 4, **options)
        epochs += [torch.cat(list(loader)) for _ in range(3 if stays or sys.argv[1] != "spawn" else 1)]
    expected = torch.cat(list(DataLoader(images, 2)))
    stats = ce.default_engine().stats()
    print(all(torch.allclose(each, expected, atol=1e-3) for each in epochs), stats.tunings, stats.recalls)
"""


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.long) for m in ("forkserver", "spawn"))]
)
@pytest.mark.long
def test_dataloader_workers_agree_with_the_parent_and_keep_their_own_selections(method, tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    # The workers tune the second shape first, on one thread, and the parent does not recall that.
    output = run_python(code, tmp_path / "workers.py", method, env={"CONVENGINE_CACHE__KEY": "exact"})
    assert output == "True 2 0\n"


@pytest.mark.parametrize("fate", ["dropped", "reworded"])
def test_an_interrupt_that_a_finalizer_drops_or_a_library_rewords_still_arrives(fate, store):
    code = """
        import signal, sys, numpy as np, convengine as ce
        from convengine.reference import compute
        from tests.fakes import Algorithm, FakeBackend
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupted(problem, arrays, workspace):
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                if sys.argv[1] == "reworded":
                    raise TypeError("argument 1: KeyboardInterrupt")
            compute(problem, arrays)

        backend = FakeBackend(sound=Algorithm(), other=Algorithm(fault=interrupted))
        try:
            ce.Engine(ce.Config(backends=["fake"]), plugins=[backend]).conv(*np.ones((2, 1, 1, 2, 2), "f"))
        except KeyboardInterrupt:
            print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert (run_python(code, fate), store.exists()) == ("True\n", False)


@pytest.mark.long
def test_interrupts_at_any_moment_of_tuning_leave_nothing_held_or_half_done(store):
    code = """
        import random, warnings
        warnings.simplefilter("error", ce.ConvEngineWarning)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        moments, interrupts = random.Random(0), 0
        assert right(5)
        for extent in range(6, 46):
            expected(extent, ("conv",))
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-4, 0.05))
                right(extent, kinds=("conv",))
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
            outcome = []  # Another thread would wait for any lock that this one has kept.
            thread = threading.Thread(target=lambda: outcome.append(right(extent, kinds=("conv",))))
            thread.start()
            thread.join()
            assert outcome == [True]
        later = ce.Engine(ce.Config.from_environment())
        assert all(right(extent, later, ("conv",)) for extent in range(6, 46))
        print(json.dumps([interrupts, later.stats().tunings, ce.default_engine().stats().failures]))
    """
    output = run_python(RIGHT + code, env=TWO_THREADS | {"CONVENGINE_CACHE__KEY": "exact"})
    interrupts, tuned_later, failures = json.loads(output)
    assert (interrupts > 0, tuned_later, failures, integrity(store)) == (True, 0, 0, "ok")
    assert b"KeyboardInterrupt" not in store.read_bytes()


@pytest.mark.parametrize("work", ["calls", "tuning"])
@pytest.mark.long
def test_an_exit_with_daemon_threads_at_work_and_plans_alive(work, device):
    code = """
        import itertools, sys, threading, time, numpy as np, convengine as ce
        ones = lambda *shape: ce.to_device(np.ones(shape, "f"), sys.argv[2])
        x, w, plans, started = ones(4, 32, 40, 40), ones(32, 32, 3, 3), [], threading.Barrier(3)

        def work(backend):
            engine = ce.Engine(ce.Config(backends=[backend], cache={"key": "exact"}))
            plans.append(engine.plan("conv", x, w))
            started.wait()
            for padding in itertools.count() if sys.argv[1] == "tuning" else itertools.repeat(0):
                engine.conv(x, w, padding=padding % 50)

        for backend in ("onednn", "simd") if sys.argv[2] == "cpu" else ("cudnn", "cudnn"):
            threading.Thread(target=work, args=[backend], daemon=True).start()
        started.wait()
        time.sleep(0.05)
        print(len(plans))
    """
    assert {run_python(code, work, device) for _ in range(4 if device == "cpu" else 2)} == {"2\n"}


# Each is where a daemon thread would spend its time inside C++ or Rust.
FRAGILE = (
    WITH_SCIPY
    + """
        import numpy as np, convengine as ce
        from convengine.planning import store, records
        engine = ce.Engine(ce.Config(pin={"conv x=2x8x8000 w=8x8x512": "fft"}))
        x, w = np.ones((2, 8, 8000), "f"), np.ones((8, 8, 512), "f")
        trials = [records.Trial(name="some", outcome="slower")] * 1000
        selection = records.Selection(problem="", choice={"candidate": ""}, fingerprints={}, trials=trials)
        work = {
            "fft": lambda: np.allclose(engine.conv(x, w), 8 * 512),
            "config": lambda: ce.Config(workspace_limit="1 GB", precision="Strict", cache={"key": "Exact"}),
            "store": lambda: store._encode(selection),
        }[sys.argv[1]]
"""
)


@pytest.mark.parametrize("work", ["fft", "config", "store"])
@pytest.mark.long
def test_exits_and_forks_with_a_daemon_thread_in_code_that_cannot_be_unwound(work):
    code = """
        def keep_working():
            while True:
                work()

        work()
        threading.Thread(target=keep_working, daemon=True).start()
        statuses = set()
        for _ in range(12):
            if not (child := os.fork()):
                signal.alarm(100)
                threading.Thread(target=keep_working, daemon=True).start()
                time.sleep(0.02)
                sys.exit()
            statuses.add(os.waitpid(child, 0)[1])
        print(statuses)
    """
    imports = "\n        import os, signal, sys, threading, time"
    assert run_python(imports + FRAGILE + code, work, env=TWO_THREADS) == "{0}\n"


def test_a_daemon_thread_still_serves_the_last_exit_handler():
    before_our_import = """
        import atexit, queue, sys, threading
        orders, results = queue.Queue(), queue.Queue()
        atexit.register(lambda: orders.put(1) or print(results.get(timeout=100)))
    """
    code = """
        threading.Thread(target=lambda: results.put(orders.get() and work()), daemon=True).start()
        work()
    """
    assert run_python(before_our_import + FRAGILE + code, "fft") == "True\n"
