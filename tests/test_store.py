"""The selection file: what it keeps, and that no state of it costs a call."""

import contextlib
import os
import platform
import random
import sqlite3
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import convengine as ce
from convengine.runtimes import runtime_for
from convengine.selection import SqliteStore
from tests.fakes import FakeBackend
from tests.support import Case, assert_conv, finish, normal, run_python, start_python, stored_engine

W = normal(2, 2, 3, 3)


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def fake_engine(**cache):
    return stored_engine([FakeBackend()], backends=["fake"], cache={"key": "exact"} | cache)


def work(own, lengths=(5, 6, 7)):
    """The tunings and the warnings that some checked calls cause."""
    before = own.stats().tunings
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in lengths:
            x = normal(1, 2, 4, length)
            assert_conv(own.conv(x, W), x, W)
    return own.stats().tunings - before, [str(warning.message) for warning in caught]


def test_the_store_is_on_by_default_and_a_second_process_tunes_nothing(device, store):
    code = """
        import sys, numpy as np, convengine as ce
        x, w = (ce.to_device(np.ones(shape, "f"), sys.argv[1]) for shape in ((2, 16, 9), (16, 16, 3)))
        plan = ce.default_engine().plan("conv", x, w, activation="relu")
        tunings = ce.default_engine().stats().tunings
        print(tunings, round(plan(x, w).numpy().max()), plan.name, len(plan.trials))
    """
    first, second = (run_python(code, device).split(" ", 1) for _ in range(2))
    assert (first[0], second[0], first[1]) == ("1", "0", second[1])
    assert first[1].startswith("48 ")
    assert sql(store, "PRAGMA user_version") == [(1,)]


def test_the_three_modes(store):
    assert work(fake_engine(mode="memory")) == work(fake_engine(mode="read_only")) == (3, [])
    assert not store.parent.exists()
    assert work(fake_engine(), [5]) == (1, [])
    before = store.read_bytes()
    assert (work(fake_engine(mode="read_only")), work(fake_engine(mode="memory"))) == ((2, []), (3, []))
    assert store.read_bytes() == before


def test_another_device_model_or_thread_count_never_gets_a_stale_choice(monkeypatch):
    own, threads = fake_engine(), torch.get_num_threads()
    assert work(own) == (3, [])
    try:
        torch.set_num_threads(threads + 1)
        assert work(own) == (3, [])
    finally:
        torch.set_num_threads(threads)
    assert work(own) == (0, [])
    monkeypatch.setattr(runtime_for("cpu"), "model", "another processor")
    assert work(fake_engine()) == (3, [])


def test_a_plan_keeps_its_thread_count_and_leaves_the_hosts_alone():
    case, threads = Case("conv_backward_filter x=8x16x12x12 w=16x16x3x3"), torch.get_num_threads()
    plan = case.plan(stored_engine())
    try:
        for count in (1, threads + 3):
            torch.set_num_threads(count)
            case.check(plan(*case.operands))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)


def test_the_file_keeps_to_its_cap_and_the_newest_entries_stay(tmp_path):
    file = SqliteStore(tmp_path / "capped.db", max_bytes=65536)
    for number in range(200):
        file.put(f"key {number}", "v" * 2000)
        assert file.path.stat().st_size <= 65536
    assert file.get("key 199")
    assert file.get("key 0") is None


DAMAGE = {
    "random bytes": lambda path: path.write_bytes(random.Random(0).randbytes(9000)),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2 + 100),
    "empty": lambda path: path.write_bytes(b""),
    "no table": lambda path: sql(path, "DROP TABLE selections"),
    "bad JSON": lambda path: sql(path, "UPDATE selections SET value = '{'"),
    "bad text": lambda path: sql(path, "UPDATE selections SET value = x'ff00fe'"),
    "wrong JSON": lambda path: sql(path, "UPDATE selections SET value = '[1]'"),
    "unknown algorithm": lambda path: sql(
        path, "UPDATE selections SET value = replace(value, 'only', 'gone')"
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_miss_and_heals(damage, store):
    work(fake_engine())
    DAMAGE[damage](store)
    corrupt = damage in ("random bytes", "truncated", "no table")
    tunings, messages = work(fake_engine())
    assert (tunings, len(messages), store.with_name("selections.db.damaged").exists()) == (
        3,
        corrupt,
        corrupt,
    )
    assert work(fake_engine()) == (0, [])


@pytest.mark.parametrize(
    ("pragma", "message"),
    [("user_version = 2", "format version 2"), ("application_id = 7", "another program's")],
)
def test_a_newer_or_foreign_file_is_left_untouched(pragma, message, store):
    work(fake_engine())
    sql(store, f"PRAGMA {pragma}")
    before = store.read_bytes()
    tunings, (warning,) = work(fake_engine())
    assert (tunings, store.read_bytes()) == (3, before)
    assert message in warning


def test_a_database_with_tables_of_its_own_and_no_id_is_left_untouched(store):
    store.parent.mkdir(parents=True)
    sql(store, "CREATE TABLE customers (name TEXT)")
    before = store.read_bytes()
    tunings, (warning,) = work(fake_engine())
    assert (tunings, store.read_bytes()) == (3, before)
    assert "another program's" in warning


def test_a_damaged_file_that_is_opened_read_only_stays_where_it_is(store):
    store.parent.mkdir(parents=True)
    store.write_bytes(damaged := b"not a database" * 100)
    tunings, (warning,) = work(fake_engine(mode="read_only"))
    assert (tunings, list(store.parent.iterdir()), store.read_bytes()) == (3, [store], damaged)
    assert "kept in memory" in warning


def test_a_write_does_not_bring_back_an_entry_that_another_writer_has_replaced(store):
    one, other = SqliteStore(store), SqliteStore(store)
    one.put("a", "old")
    other.put("a", "new")
    one.put("b", "any")
    assert other.items() == {"a": "new", "b": "any"}


def test_the_file_may_be_deleted_while_it_is_in_use(store):
    own = fake_engine()
    work(own, [5])
    store.unlink()
    assert (work(own), work(fake_engine(), [6, 7])) == ((2, []), (0, []))


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_locked_file_costs_one_wait_and_one_warning_and_is_filled_later(lock, store, monkeypatch):
    work(fake_engine(), [9])
    own, timeouts, connect = fake_engine(timeout=0.05), [], sqlite3.connect
    with contextlib.closing(connect(store)) as holder:
        holder.execute(f"BEGIN {lock}")
        monkeypatch.setattr(
            sqlite3, "connect", lambda at, wait, **k: timeouts.append((at, wait)) or connect(at, wait, **k)
        )
        tunings, (warning,) = work(own)
    blocked = [wait for at, wait in timeouts if at.endswith("rwc") or lock == "EXCLUSIVE"]
    assert (tunings, blocked[0], set(blocked[1:])) == (3, 0.05, {0})
    assert "locked" in warning
    own.close()
    assert work(fake_engine()) == (0, [])


UNWRITABLE = """
    import os, resource, signal, sys, warnings, numpy as np, convengine as ce
    from tests.fakes import FakeBackend
    case, folder = sys.argv[1:]
    def work(lengths, **cache):
        config = ce.Config(backends=["fake"], cache={"key": "exact"} | cache)
        engine, w = ce.Engine(config, plugins=[FakeBackend()]), np.ones((1, 1, 3), "f")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert all((engine.conv(np.ones((1, 1, n), "f"), w) == 3).all() for n in lengths)
        return engine.stats().tunings, len(caught)
    path = os.path.join(folder, "selections.db")
    work([3], path=path)
    if case == "full":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    else:
        os.chmod(path, 0o444 if case == "file" else 0o666)
        os.chmod(folder, 0o777 if case == "file" else 0o555)
    if os.getuid() == 0:
        os.setuid(65534)
    if case == "homeless":
        del os.environ["XDG_CACHE_HOME"]
        os.environ["HOME"], path = os.path.join(folder, "missing"), None
    print(*work([3, 4, 5, 4], path=path), *sorted(name for name in os.listdir(folder) if "locks" not in name))
"""


@pytest.mark.parametrize("case", ["file", "folder", "homeless", "full"])
def test_a_file_that_cannot_be_written_is_still_read_and_costs_one_warning(case, open_folder):
    assert run_python(UNWRITABLE, case, open_folder) == f"{2 + (case == 'homeless')} 1 selections.db\n"


@pytest.fixture
def open_folder():
    """One that another user can reach, as pytest's own cannot."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield folder
        os.chmod(folder, 0o777)


def test_a_writer_killed_at_any_moment_loses_nothing_that_it_reported(tmp_path):
    code = """
        import os, random, signal, sys, time
        from convengine.selection import SqliteStore
        delays = random.Random(0)
        for round in range(60):
            path = os.path.join(sys.argv[1], f"{round // 3}.db")  # Every third makes the schema too.
            reader, writer = os.pipe()
            if not (child := os.fork()):
                for number in range(10**6):
                    with SqliteStore(path).claim("key"):
                        SqliteStore(path).update({f"{round} {number}": "v" * 3000})
                    os.write(writer, b".")
            time.sleep(delays.random() ** 3 * 0.08)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            os.close(writer)
            reported, store = len(os.read(reader, 10**6)), SqliteStore(path, claim_timeout_s=0)
            items = store.items()
            assert all(f"{round} {number}" in items for number in range(reported))
            assert set(items.values()) <= {"v" * 3000}
            with store.claim("key") as claimed:
                assert claimed
            print(reported)
    """
    assert sum(map(int, run_python(code, tmp_path).split())) > 0
    assert all(sql(path, "PRAGMA integrity_check") == [("ok",)] for path in tmp_path.glob("*.db"))


TOGETHER = """
    import os, random, sys, time, numpy as np, convengine as ce
    from convengine.reference import compute
    from tests.fakes import Algorithm, FakeBackend
    marker, tuning = os.path.join(sys.argv[2], "timing"), True

    def alone(problem, arrays, workspace):
        if tuning:
            os.mkdir(marker)  # It raises, and the candidate fails, if another process is tuning too.
            time.sleep(0.001)
            os.rmdir(marker)
        compute(problem, arrays)

    backend = FakeBackend(a=Algorithm(fault=alone), b=Algorithm(fault=alone))
    config = ce.Config(backends=["fake"], cache={"key": "exact", "timeout": sys.argv[3]})
    engine = ce.Engine(config, plugins=[backend])
    print("ready", flush=True)
    sys.stdin.readline()
    for length in random.Random(sys.argv[1]).sample(range(3, 23), 20):
        x, w = np.ones((1, 1, 2, length), "f"), np.ones((1, 1, 1, 3), "f")
        tuning = True
        plan = engine.plan("conv", x, w)
        assert not any(trial.outcome == "failed" for trial in plan.trials)
        tuning = False
        assert (plan(x, w) == 3).all()
    print(engine.stats().tunings)
"""


def tunings_together(folder, count, timeout_s=60):
    processes = [start_python(TOGETHER, seed, folder, timeout_s) for seed in range(count)]
    for process in processes:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
    for process in processes:
        process.stdin.write("\n")
        process.stdin.flush()
    return sum(int(finish(process)) for process in processes)


@pytest.mark.long
def test_processes_that_start_together_tune_each_problem_once_and_never_at_the_same_moment(tmp_path, store):
    assert tunings_together(tmp_path, 16) == 20
    assert sql(store, "SELECT *, (SELECT count(*) FROM selections) FROM pragma_integrity_check") == [
        ("ok", 20)
    ]


@pytest.mark.long
def test_what_a_lock_kept_processes_from_storing_is_stored_in_the_next_round(tmp_path, store):
    store.parent.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(store)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert tunings_together(tmp_path, 3, timeout_s=0.1) == 60
    assert (tunings_together(tmp_path, 3), tunings_together(tmp_path, 2)) == (20, 0)
    assert sql(store, "PRAGMA integrity_check") == [("ok",)]


def test_ranks_on_different_devices_split_the_tuning(tmp_path):
    code = """
        import pathlib, platform, sys, time, numpy as np, convengine as ce
        from convengine.reference import compute
        from tests.fakes import Algorithm, FakeBackend
        rank, folder = sys.argv[1], pathlib.Path(sys.argv[2])
        platform.node = lambda: rank

        def wait_for(name):
            while not (folder / name).exists():
                time.sleep(0.01)

        def slow_on_the_first(problem, arrays, workspace):
            if rank == "first":
                (folder / "begun").touch()
                wait_for("stepped")
            compute(problem, arrays)

        backend = FakeBackend(only=Algorithm(fault=slow_on_the_first))
        engine = ce.Engine(ce.Config(backends=["fake"]), plugins=[backend])
        if rank == "second":
            wait_for("begun")
        for step in range(2):
            for taps in (1, 2, 3):
                assert (engine.conv(np.ones((1, 1, 2, 5), "f"), np.ones((1, 1, 1, taps), "f")) == taps).all()
            (folder / "stepped").touch()
        print(engine.stats().tunings, engine.stats().recalls, engine.stats().rankings)
    """
    ranks = [start_python(code, rank, tmp_path) for rank in ("first", "second")]
    assert list(map(finish, ranks)) == ["1 2 0\n", "2 1 1\n"]


def test_a_process_that_never_gives_the_device_up_costs_an_untimed_choice(store, monkeypatch):
    monkeypatch.setattr("convengine.planning.store._MIN_CLAIM_TIMEOUT_S", 0.01)
    own = stored_engine([FakeBackend()], backends=["fake"], tuning_budget=0)
    with SqliteStore(store).lock(f"{platform.node()}-cpu"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(work, own, [5]).result() == (0, [])
    assert (own.stats().rankings, store.exists()) == (1, False)


def test_a_read_only_store_says_that_a_dead_writers_journal_is_in_the_way(store, run, monkeypatch):
    work(fake_engine())
    code = """
        import os, sqlite3, sys
        database = sqlite3.connect(sys.argv[1])
        database.execute("PRAGMA cache_size = 1")  # So that the write reaches the file.
        database.execute("UPDATE selections SET value = zeroblob(100000)")
        os._exit(0)
    """
    run_python(code, store)
    deployed = stored_engine(
        [FakeBackend()],
        backends=["fake"],
        selection="cached_only",
        cache={"mode": "read_only", "key": "exact"},
    )
    with (
        pytest.warns(ce.ConvEngineWarning, match="a writer died and left a journal"),
        pytest.raises(ce.CacheMissError, match="a writer died and left a journal"),
    ):
        deployed.conv(normal(1, 2, 4, 5), W)
    with monkeypatch.context() as patch:
        patch.setenv("CONVENGINE_CACHE__MODE", "read_only")
        assert "left a journal" in run("cache", "export", status=2)
        assert "left a journal" in run("doctor", "--json")["stores"][0]["detail"]
    assert len(run("cache", "list", "--json")["selections"]) == 3
    assert work(deployed) == (0, [])
    with pytest.raises(ce.CacheMissError, match="Run `convengine tune`"):
        deployed.conv(normal(1, 2, 4, 9), W)


def test_a_link_to_a_damaged_file_stays_a_link(store, tmp_path):
    (real := tmp_path / "shared.db").write_bytes(b"not a database" * 100)
    store.parent.mkdir(parents=True)
    store.symlink_to(real)
    assert work(fake_engine())[0] == 3
    assert (store.is_symlink(), (tmp_path / "shared.db.damaged").exists()) == (True, True)
    assert sql(real, "SELECT count(*) FROM selections") == [(3,)]
