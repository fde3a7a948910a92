"""A compiled graph as its users see it: feeds, sizes, threads, and its engine's policies."""

import gc
import glob
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import convengine as ce
from convengine import reference
from convengine.arrays.foreign import ForeignAdapter
from convengine.backend import Kernel
from convengine.dispatch.workspace import device_context
from convengine.graph.arena import plan_arena
from convengine.graph.weights import Weights
from convengine.ir.notation import parse_problem
from convengine.planning.records import flatten
from convengine.runtimes import runtime_for
from convengine.testing.graphs import reference_outputs, require_close
from tests.fakes import Algorithm, FakeBackend
from tests.graphs import graph_of, random, untimed
from tests.support import engine, stored_engine

W, V = random(8, 8, 3, 3) / 8, random(8)
OPEN = "n", 8, "h", "w"


def block(g, x):
    y = g.activation(g.batch_norm(g.conv(x, W, padding=1), V, abs(V) + 1), "relu")
    return g.pool(g.activation(g.elementwise("add", g.conv(y, W, V, padding=1), x), "relu"), "max", 2)


BLOCK = graph_of(block, x=OPEN)


def check(compiled, x, graph=BLOCK):
    y = compiled.run({"x": x})["y"]
    require_close("y", np.asarray(y), reference_outputs(graph, {"x": np.asarray(x)})["y"], 1e-4)
    return y


def test_results_are_new_row_major_arrays_of_the_inputs_library():
    compiled, x = BLOCK.compile(untimed()), random(2, 8, 9, 12)
    first, second = check(compiled, x), check(compiled, -x)
    assert first.flags.c_contiguous
    assert not np.shares_memory(first, second)
    assert isinstance(
        check(compiled, torch.from_numpy(x).to(memory_format=torch.channels_last)), torch.Tensor
    )


def test_inputs_may_have_any_strides_and_alignment():
    own, x = engine(selection="heuristic"), random(2, 8, 9, 12)
    compiled = BLOCK.compile(own)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for view in (
        x[::-1, :, ::2, ::-1],
        np.broadcast_to(x[:1, :1], x.shape),
        x.astype(">f4"),
        misaligned,
        x[:0],
    ):
        check(compiled, view)
    assert own.stats().realignments == 1


def test_an_output_may_be_an_input_a_constant_or_another_output():
    graph, x = ce.Graph(), random(3, 4)
    node = graph.input("x", (None, 4))
    twice = graph.activation(node, "relu")
    for name, each in {"same": node, "fixed": graph.constant(V), "a": twice, "b": twice}.items():
        graph.output(name, each)
    same, fixed, a, b = graph.compile(untimed()).run({"x": x}).values()
    assert all(map(np.array_equal, (same, fixed, a, b), (x, V, x.clip(0), x.clip(0))))
    assert not np.shares_memory(same, x)


@pytest.mark.parametrize(
    ("feeds", "error", "message"),
    [
        ([random(1, 8, 4, 4)], ce.ArgumentTypeError, "expected a dict"),
        ({}, ce.ArgumentError, "input 'x' is missing"),
        ({"X": random(1, 8, 4, 4)}, ce.ArgumentError, "no input 'X'"),
        ({"x": [1.0]}, ce.ArgumentTypeError, "input 'x'"),
        ({"x": np.ones((1, 8, 4, 4))}, ce.ArgumentTypeError, "float64; expected float32"),
        ({"x": random(8, 4, 4)}, ce.ArgumentError, r"has shape \(8, 4, 4\); expected \(n, 8, h, w\)"),
        ({"x": random(1, 7, 4, 4)}, ce.ArgumentError, r"has shape \(1, 7, 4, 4\)"),
        ({"x": random(1, 8, 1, 4)}, ce.ArgumentError, "max pool.*too small"),
        ({"x": torch.ones(1, 8, 4, 4, requires_grad=True)}, ce.ArgumentError, "requires grad"),
        (
            {"x": np.broadcast_to(np.float32(1), (2**20, 8, 2**15, 2**15))},
            ce.ArgumentError,
            "no memory holds",
        ),
        ({"x": np.broadcast_to(np.float32(1), (1, 8, 2**19, 2**19))}, ce.OutOfMemoryError, "do not fit"),
    ],
)
def test_wrong_feeds_are_refused_before_any_kernel_is_asked_for(feeds, error, message):
    backend = FakeBackend()
    with pytest.raises(error, match=message):
        BLOCK.compile(engine([backend], backends=["fake"])).run(feeds)
    assert not backend.asked


def test_extents_of_one_name_must_be_equal():
    compiled = graph_of(lambda g, a, b: g.elementwise("add", a, b), a=("n",), b=("n",)).compile(untimed())
    with pytest.raises(
        ce.ArgumentError, match=r"'b' has shape \(1,\); expected \(n,\), which is \(3,\) here"
    ):
        compiled.run({"a": random(3), "b": random(1)})


def test_a_gpu_that_is_missing_and_halves_on_a_cpu_are_refused():
    with pytest.raises(ce.UnavailableError, match=r"(?i)cuda"):
        BLOCK.compile(device="cuda:99")
    with pytest.raises(ce.UnsupportedError, match="float16; on a CPU, expected float32 or float64"):
        graph_of(lambda g, x: g.activation(x, "relu"), "float16", x=(1,)).compile()


def test_threads_run_one_graph_at_once_at_several_sizes():
    compiled = BLOCK.compile(untimed())
    inputs = [random(1 + i % 2, 8, 20 + i % 3, 30) * (1 + i) for i in range(48)]
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(lambda x: check(compiled, x), inputs))) == 48


def test_a_whole_graph_is_one_list_of_native_steps_which_explain_shows():
    compiled = BLOCK.compile(untimed())
    assert "until it has run" in compiled.explain()
    check(compiled, random(1, 8, 8, 8))
    assert compiled._latest.linker.executable.steps.python_steps == 0
    first, second, pool, *_ = compiled.explain().splitlines()[1:]
    assert "activation=relu" in first
    assert "side_input" in second
    assert "max pool" in pool


def test_a_dense_block_copies_only_its_input():
    def dense(g, x):
        parts = [x]
        for _ in range(3):
            seen = g.activation(g.concat(parts), "relu")
            parts.append(g.conv(seen, random(8, seen.shape[1], 1, 1)))
        return g.reduce(g.concat(parts), "mean", (2, 3))

    compiled = (graph := graph_of(dense, x=OPEN)).compile(untimed())
    check(compiled, random(2, 8, 5, 5), graph)
    assert [step.operation.split()[0] for step in compiled._report()] == [
        "conv",
        "copy",
        "conv",
        "conv",
        "mean",
    ]


def test_the_arena_of_a_long_network_holds_two_tensors():
    def deep(g, x):
        for _ in range(6):
            x = g.elementwise("add", g.conv(g.conv(x, W, padding=1), W, padding=1), x)
        return x

    compiled, x = graph_of(deep, x=OPEN).compile(untimed()), random(1, 8, 16, 16)
    compiled.run({"x": x})
    assert compiled._latest.linker._arena.tensor_bytes == 2 * x.nbytes


def test_a_new_size_borrows_and_is_tuned_in_a_warm_up():
    own = engine(tuning_budget=0.05)
    compiled = BLOCK.compile(own)
    check(compiled, random(1, 8, 8, 8))
    check(compiled, random(1, 8, 9, 14))
    assert (own.stats().tunings, own.stats().borrowings) == (2, 2)
    with own.tuning():
        check(compiled, random(1, 8, 9, 14))
    assert own.stats().tunings == 4
    assert not any(program.is_stand_in for program in compiled._programs())


def test_the_store_serves_a_deployment_that_may_not_tune():
    x = random(1, 8, 8, 8)
    with pytest.raises(ce.CacheMissError):
        BLOCK.compile(stored_engine(selection="cached_only")).run({"x": x})
    check(BLOCK.compile(stored_engine(tuning_budget=0.05)), x)
    deployed = stored_engine(selection="cached_only")
    check(BLOCK.compile(deployed), x)
    assert deployed.stats().recalls == 2


def test_an_api_1_plugin_serves_a_graph_without_seeing_a_prologue():
    graph = graph_of(lambda g, x: g.activation(g.conv(g.activation(x, "mish"), W), "hardswish"), x=OPEN)
    backend = FakeBackend()
    check(
        graph.compile(engine([backend], backends=["fake"], selection="heuristic")), random(1, 8, 6, 6), graph
    )
    assert backend.runs["only"]
    assert not any(problem.features for problem in backend.asked)


def test_a_kernel_that_fails_later_is_replaced_with_a_warning():
    def fragile(problem, arrays, workspace):
        if broken:
            raise RuntimeError("worn out")
        reference.compute(problem, arrays)

    broken, backend = False, FakeBackend(first=Algorithm(fault=fragile), second=Algorithm())
    own, x = engine([backend], backends=["fake"], selection="heuristic"), random(1, 8, 6, 6)
    compiled = BLOCK.compile(own)
    check(compiled, x)
    broken = True
    with pytest.warns(ce.ConvEngineWarning, match="worn out"):
        check(compiled, x)
    assert own.stats().failures == 2


def test_the_arena_comes_from_the_engines_allocator():
    asked = []
    own = engine(allocator=lambda n, *_: asked.append(n) or np.empty(n, np.uint8), selection="heuristic")
    compiled = BLOCK.compile(own)
    check(compiled, random(1, 8, 8, 8))
    asked.clear()
    check(compiled, random(1, 8, 8, 8))
    assert len(asked) == 1


def test_old_sizes_are_dropped_and_a_closed_engine_is_refused():
    own = engine(selection="heuristic")
    compiled = graph_of(lambda g, x: g.conv(x, W), x=OPEN).compile(own)
    compiled.run({"x": random(1, 8, 3, 3)})
    first = weakref.ref(compiled._programs()[0])
    for width in range(4, 44):
        compiled.run({"x": random(1, 8, 3, width)})
    gc.collect()
    assert first() is None
    own.close()
    with pytest.raises(ce.ConvEngineError, match="closed"):
        compiled.run({"x": random(1, 8, 3, 3)})


@pytest.mark.parametrize(
    "line",
    [
        "conv x=1x70x9x9/cl w=75x70x1x1 bias activation=relu",
        "conv x=1x40x30/cl w=50x40x3 x_activation=relu",
        "conv x=1x480x9x9/cl w=480x1x3x3 groups=480",
        "conv x=1x180x9x9/cl w=180x3x3x3 groups=60",
        "deconv x=1x100x9x9/cl w=100x3x4x4 stride=2 bias",
    ],
)
@pytest.mark.filterwarnings("ignore:none of onednn")
@pytest.mark.long
def test_weights_are_held_once_and_come_back_whole_from_every_verbatim_copy(line):
    problem, runtime, dropped = parse_problem(f"{line} prepacked"), runtime_for("cpu"), 0
    trials = [trial for name in ("simd", "onednn") for trial in ce.testing.check_problem(name, problem)]
    for trial in (each for _, each in flatten(tuple(trials)) if each.error is not None and not each.inner):
        own = engine(pin={str(problem): glob.escape(trial.name)}, selection="heuristic")
        context = device_context(runtime, ForeignAdapter(), None, 0)
        kernel, values = own._planner.program(problem, context).built.kernel, random(*problem.w.shape)
        weights, plain = Weights(values, "cpu"), weakref.ref(values)
        del values
        copies = weights.for_kernel(kernel, runtime)
        dropped += plain() is None
        assert (plain() is None) == ("w" not in copies and kernel.packing.is_verbatim)
        again = weights.for_kernel(Kernel(None), runtime)["w"]
        assert np.array_equal(problem.w.as_numpy(again.address), random(*problem.w.shape)), trial.name
    assert dropped


def test_a_dropped_graph_frees_its_memory_without_a_collection():
    compiled = BLOCK.compile(untimed())
    check(compiled, random(1, 8, 8, 8))
    weights = weakref.ref(next(iter(compiled._lowerer.weights.values())))
    del compiled
    assert weights() is None


def planned(make, shape):
    """The tasks of a graph that is never run, and their arena."""
    compiled = graph_of(make, x=shape).compile(untimed())
    tasks, _ = compiled._lowerer.lower({"x": ce.TensorSpec(shape)}, {})
    return tasks, plan_arena(tasks)


def test_a_block_that_narrows_needs_twice_its_input_and_scratch_goes_into_the_gaps():
    def make(g, x):
        x = g.deconv(g.conv(x, random(16, 8, 1, 1)), random(16, 16, 2, 2), stride=2)
        branch = g.conv(g.group_norm(g.conv(g.group_norm(x, 2), random(8, 16, 1, 1)), 2), random(8, 8, 1, 1))
        return g.reduce(g.elementwise("add", g.conv(x, random(8, 16, 1, 1)), branch), "mean", (2, 3))

    tasks, arena = planned(make, (1, 8, 1024, 1024))
    widest = 4 * 16 * 2048**2
    assert 2 * widest <= arena.tensor_bytes < 2.001 * widest
    assert arena.scratch_offset(len(tasks) - 1, widest) + widest <= arena.tensor_bytes


def test_a_sum_with_a_transposed_shortcut_is_fused_into_the_layer_before_it():
    def make(g, x):
        x = g.transpose(g.layer_norm(g.transpose(x, (0, 2, 3, 1))), (0, 3, 1, 2))
        return g.elementwise("add", g.conv(x, random(8, 8, 1, 1)), x)

    tasks, _ = planned(make, (1, 8, 4, 4))
    assert "side_input" in tasks[-1].tensors
