"""The generic cache and race, which know nothing of convolution."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from convengine import ConvEngineWarning
from convengine.selection import Race, SelectionCache, SqliteStore, fastest


def test_the_least_recently_used_leaves():
    cache = SelectionCache(capacity=2)
    for key in "abac":
        cache.get_or_select(key, key.upper)
    assert cache.keys() == ["a", "c"]
    assert cache.get_or_select("a", lambda: "again") == "A"


def test_each_key_is_selected_once_and_others_do_not_wait():
    cache, calls, release = SelectionCache(), [], threading.Event()

    def slow():
        calls.append(1)
        assert release.wait(30)
        return "slow"

    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(cache.get_or_select, "slow", slow) for _ in range(8)]
        assert cache.get_or_select("outer", lambda: cache.get_or_select("inner", lambda: 1) + 1) == 2
        release.set()
        assert [future.result() for future in waiting] == ["slow"] * 8
    assert calls == [1]


def test_a_selection_that_raises_leaves_nothing_behind():
    def interrupted():
        raise KeyboardInterrupt

    cache = SelectionCache()
    with pytest.raises(KeyboardInterrupt):
        cache.get_or_select("key", interrupted)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(cache.get_or_select, "key", lambda: 1).result(30) == 1


def test_a_store_outlives_the_cache_and_a_refused_value_is_replaced(tmp_path):
    def cache():
        return SelectionCache(store=SqliteStore(tmp_path / "any.db"))

    assert cache().get_or_select("key", lambda: "old") == "old"
    assert cache().get_or_select("key", lambda: "new") == "old"
    assert cache().get_or_select("key", lambda: "new", accept=lambda value: value != "old") == "new"
    assert cache().get("key") == "new"


def test_a_thread_does_not_wait_for_its_own_claim(tmp_path):
    store = SqliteStore(tmp_path / "any.db", claim_timeout_s=0)
    with store.claim("key"), store.claim("key") as claimed:
        assert claimed


def race(times, deadline=float("inf")):
    """`times` gives each entrant's successive samples, the last for ever."""
    samples = Counter()

    def measure(name, calls):
        seconds = times[name][min(samples[name], len(times[name]) - 1)]
        samples[name] += 1
        return seconds and seconds * calls

    contest = Race(measure, clock=samples.total)
    for name in times:
        contest.enter(name)
    return contest.finish(deadline), samples


def test_slow_entrants_are_dropped_early_and_one_noisy_sample_does_not_decide():
    winner, samples = race({"slow": [9], "noisy": [1.4, 0.9], "steady": [1]})
    assert winner == "noisy"
    assert samples["slow"] == 1 < samples["steady"]


def test_a_lone_entrant_is_not_measured():
    assert race({"only": [1]}) == ("only", {})


def test_the_best_so_far_wins_at_the_deadline():
    assert race({"a": [1.2, 0.1], "b": [1]}, deadline=2) == ("b", {"a": 1, "b": 1})


def test_an_entrant_that_fails_gives_way_even_to_one_that_was_dropped():
    assert race({"slow": [9], "a": [1, None], "b": [1, None]})[0] == "slow"


def test_fastest_times_functions(clock):
    def takes(seconds):
        return lambda: setattr(clock, "now", clock.now + seconds)

    assert fastest({"a": takes(3), "b": takes(1), "c": takes(2)}) == "b"
    assert fastest({"a": takes(3), "b": takes(2), "c": takes(1)}, budget_s=4) == "b"


def test_a_store_that_recovers_writes_the_next_entry_though_its_backlog_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr("convengine.selection.store._MAX_UNSAVED", 2)
    (tmp_path / "folder").write_text("a file, for now")
    store = SqliteStore(tmp_path / "folder" / "store.db")
    with pytest.warns(ConvEngineWarning):  # noqa: PT031
        for key in "abc":
            store.put(key, "value")
    (tmp_path / "folder").unlink()
    store.put("d", "value")
    assert sorted(store.keys()) == ["a", "b", "d"]
