"""Past a limit the refusal is quick and small. Below it, the work grows no faster than the file."""

import cProfile
import json
import os
import sqlite3

import numpy as np
import pytest
from hypothesis import strategies as st
from onnx import helper

import convengine as ce
from convengine._support import files, limits
from convengine.cli import main
from convengine.cli.workloads import PASSES, problems_of, read_workload
from convengine.runtimes.cpu import memory as host_memory
from tests.fakes import FakeBackend
from tests.strategies import check_all
from tests.support import ROOT, engine, run_python, stored_engine

LAYER = {"x": [1, 4], "w": [1, 1, 2]}
EXPORT = '{{"format": "convengine-selections", "version": 1, "entries": [{}]}}'
COMMANDS = {"toml": "doctor --config", "json": "tune --passes all", "export": "cache import", "onnx": "tune"}


def doubling_model(levels):
    """Each function calls the next one twice."""
    sets = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]

    def twice(name, domain):
        return [helper.make_node(name, [a], [b], domain=domain) for a, b in ("xt", "ty")]

    bodies = [twice(f"f{level + 1}", "own") for level in range(levels)] + [twice("Relu", "")]
    functions = [helper.make_function("own", f"f{n}", "x", "y", body, sets) for n, body in enumerate(bodies)]
    x, y = (helper.make_tensor_value_info(name, 1, [1]) for name in "xy")
    graph = helper.make_graph(twice("f0", "own"), "test", [x], [y])
    return helper.make_model(graph, opset_imports=sets, functions=functions).SerializeToString()


# A number stands for a file of that size.
EXCESSES = {
    "large.toml": (lambda: limits.MAX_CONFIG_BYTES + 1, "limit of 4 MiB"),
    "large.json": (lambda: limits.MAX_WORKLOAD_BYTES + 1, "limit of 32 MiB"),
    "large.export": (lambda: 2**36, "limit of 512 MiB"),
    "large.onnx": (lambda: 2**36, "limit of 2048 MiB"),
    "deep.toml": (lambda: "a = " + "[" * 10**6, "limit of 64 levels"),
    "dotted.toml": (lambda: "a." * 10**6 + "a = 1", "limit of 64 levels"),
    "hidden.toml": (lambda: 'a = {b = """\n#""", ' + "a." * 10**6 + "a = 1}", "limit of 64 levels"),
    "deep.json": (lambda: '{"a":' * 10**6, "limit of 64 levels"),
    "unclosed.json": (lambda: '"' + '\\"' * 10**6, "not valid JSON"),
    "layers.json": (lambda: json.dumps([LAYER] * 100_001), "100,001 layers, and the limit is 100,000"),
    "batches.json": (lambda: json.dumps([LAYER | {"cpu_batches": [1] * 10**6}]), "3,000,000 problems"),
    "axes.json": (lambda: json.dumps([LAYER | {"x": [""] * 10**6}]), "layer 1: x"),
    "line.json": (lambda: json.dumps(["conv x=" + "1x" * 10**6]), "limit of 4096 characters"),
    "extent.json": (lambda: json.dumps([LAYER | {"x": [1, 2**63]}]), "which no memory holds"),
    "values.export": (lambda: EXPORT.format("[]," * 11 * 10**6 + "[]"), "limit of 20,000,000 values"),
    "entries.export": (lambda: EXPORT.format("{}," * 10**6 + "{}"), "at most 1,000,000"),
    "faults.export": (lambda: EXPORT.format("{}," * 900_000 + "{}"), "entries.0.key is missing"),
    "doubling.onnx": (lambda: doubling_model(40), "limit of 1,000,000 nodes"),
    "calls.onnx": (lambda: doubling_model(100), "limit of 64 levels"),
}
CAPPED = """
        import contextlib, io, json, resource, sys, onnx, convengine as ce
        from convengine.cli import main
        ce.Engine()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (30,) * 2)
"""


@pytest.mark.long
def test_every_excess_is_refused_within_caps_on_memory_and_time(tmp_path):
    commands = [["doctor", "--config", "/dev/zero"]]
    for name, (make, _) in EXCESSES.items():
        path, content = tmp_path / name, make()
        path.write_bytes({int: lambda _: b"", str: str.encode, bytes: bytes}[type(content)](content))
        if isinstance(content, int):
            os.truncate(path, content)
        commands.append([*COMMANDS[path.suffix[1:]].split(), str(path)])
    code = """
        for command in json.loads(sys.argv[1]):
            with contextlib.redirect_stderr(io.StringIO()) as errors:
                print(json.dumps([main(command), errors.getvalue()]))
    """
    outcomes = map(json.loads, run_python(CAPPED + code, json.dumps(commands)).splitlines())
    causes = "limit of 4 MiB", *(cause for _, cause in EXCESSES.values())
    for command, cause, (status, message) in zip(commands, causes, outcomes, strict=True):
        assert (status, command[-1] in message, cause in message, len(message) < 1000) == (2, *[True] * 3), (
            message
        )


def test_brackets_and_dots_in_strings_and_comments_are_not_nesting(tmp_path):
    noise = "[{." * 100
    (tmp_path / "own.toml").write_text(f"# {noise}\nexclude = [\"\\\"{noise}\", '{noise}', '''\n{noise}''']")
    assert ce.Config.load(tmp_path / "own.toml").exclude == (f'"{noise}', noise, noise)


@pytest.mark.parametrize(("read", "start"), [(files.read_json, ""), (files.read_toml, "a = ")])
def test_the_deepest_nesting_is_read_and_one_level_more_is_not(read, start, tmp_path):
    (path := tmp_path / "own").write_text(start + "[" * 64 + "1" + "]" * 64)
    assert "[" * 64 + "1" in str(read(path, 1000))
    path.write_text(start + "[" * 65 + "]" * 65)
    with pytest.raises(ce.ConfigError, match="limit of 64 levels"):
        read(path, 1000)


@pytest.mark.parametrize("value", [2**31, 2**63])
@pytest.mark.parametrize("name", ["stride", "padding", "dilation", "groups"])
def test_steps_past_32_bits_are_refused(name, value):
    with pytest.raises(ce.ArgumentError, match=f"{name} is {value}; expected .* at most 2147483647"):
        ce.conv(np.ones((1, 1, 3), "f"), np.ones((1, 1, 1), "f"), **{name: value})


@pytest.mark.filterwarnings("ignore::convengine.ConvEngineWarning")
@pytest.mark.parametrize("step", [2**15, 2**30 + 1, 2**31 - 1])
def test_the_largest_steps_wrap_no_integer(step, device):
    x, w = (ce.to_device(np.arange(1, 5, dtype="f").reshape(1, 1, 2, 2), device),) * 2
    geometry, own = {"stride": step, "padding": step, "dilation": step}, engine()
    y = own.conv(x, w, **geometry)
    # Only the first element of x is ever read: by the last tap at the first position, and so on.
    assert y.numpy().ravel().tolist() == [4, 3, 2, 1]
    assert own.conv_backward_data(y, w, x_shape=x.shape, **geometry).numpy().ravel().tolist() == [30, 0, 0, 0]
    assert own.conv_backward_filter(x, y, w_shape=w.shape, **geometry).numpy().ravel().tolist() == [
        1,
        2,
        3,
        4,
    ]


def test_a_problem_of_any_size_is_planned_or_refused_within_the_caps(seed):
    extent, problems = st.sampled_from([1, 3, 64, 2**16, 2**20 + 1, 2**31, 2**40]), []
    sizes = st.tuples(st.sampled_from(PASSES), *[extent] * 5, st.sampled_from([1, 3]))
    check_all(sizes.filter(lambda each: np.prod(each[1:], dtype=float) > 2**34), problems.append, seed, 25)
    code = """
        for which, n, c, k, height, width, taps in json.loads(sys.argv[1]):
            kind = "conv" if which == "forward" else f"conv_{which}"
            line = f"{kind} x={n}x{c}x{height}x{width} w={k}x{c}x{taps}x{taps} padding={taps // 2}"
            with contextlib.redirect_stdout(io.StringIO()):
                status = main(["explain", line])
            print(status)
    """
    statuses = run_python(CAPPED + code, json.dumps(problems)).split()
    assert len(statuses) == len(problems)
    assert set(statuses) <= {"0", "2"}


def test_tuning_takes_no_memory_that_the_host_could_not_give(monkeypatch, store):
    monkeypatch.setattr("convengine.runtimes.cpu.runtime.free_bytes", lambda: 2**25)
    specs = ce.TensorSpec((1, 8, 1024, 1024)), ce.TensorSpec((8, 8, 1, 1))
    with pytest.warns(ce.ConvEngineWarning, match="no memory to check"):
        stored_engine().plan("conv", *specs)
    assert not store.exists()


def test_free_memory_is_the_least_of_the_machines_and_the_containers(tmp_path, monkeypatch):
    (tmp_path / "meminfo").write_text("MemFree: 1 kB\nMemAvailable:   8 kB\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\nshmem 200\nanon_thp 0\n")
    monkeypatch.setattr(host_memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    for limit, free in (("max", 8192), ("5000", 3800), ("50000", 8192)):
        (tmp_path / "memory.max").write_text(limit)
        assert host_memory.free_bytes() == free


@pytest.fixture
def work_of(monkeypatch):
    """Counts a function's calls and SQLite's steps, which unlike its time are the same in every run."""
    connect = sqlite3.connect

    def counting(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_progress_handler(lambda: None, 5)  # The profile counts its calls.
        return database

    monkeypatch.setattr(sqlite3, "connect", counting)

    def work_of(function, *arguments):
        with cProfile.Profile() as profile:
            function(*arguments)
        return sum(entry.callcount for entry in profile.getstats())

    return work_of


def test_a_workload_ten_times_as_long_costs_ten_times_the_work(work_of, tmp_path):
    def work(count):
        (tmp_path / "own.json").write_text(json.dumps([LAYER | {"x": [1, 4 + n]} for n in range(count)]))
        return work_of(lambda: problems_of(read_workload(tmp_path / "own.json"), "cpu", PASSES))

    work(1)
    assert work(500) <= 10 * work(50)


def test_a_store_ten_times_as_large_costs_ten_times_the_work_to_manage_and_no_more_to_use(work_of, tmp_path):
    entry = json.loads((ROOT / "tests/released/export-1.json").read_text())["entries"][0]
    x, w, file = np.ones((1, 1, 2, 4), "f"), np.ones((1, 1, 1, 2), "f"), tmp_path / "export.json"

    def work(count):
        entries = (entry | {"key": entry["key"] | {"flops": str(n + 1)}} for n in range(count))
        file.write_text(EXPORT.format(",".join(map(json.dumps, entries))))
        actions = ["clear"], ["import", str(file)], ["export"], ["list"], ["diff", str(file)]
        managing = [work_of(main, ["cache", *action]) for action in actions][1:]
        using = [work_of(stored_engine([FakeBackend()], backends=["fake"]).conv, x, w) for _ in range(2)]
        return np.array(managing), np.array(using)

    _, usual, large = map(work, (1, 50, 500))
    assert (large[0] <= 10 * usual[0]).all()
    assert (large[1] <= 1.1 * usual[1]).all()
