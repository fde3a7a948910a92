"""Seeded random graphs: every pass keeps their meaning, and no two live tensors share memory."""

import numpy as np
import pytest

from convengine.graph import arena, reference
from convengine.graph.passes import GPU_PASSES, PASSES, optimised
from convengine.testing.graphs import reference_outputs, require_close
from tests.graphs import RandomGraph, compiled_with, network_of

GRAPHS_PER_SEED = 12


@pytest.fixture
def graphs(seed):
    return [RandomGraph([seed, index]) for index in range(GRAPHS_PER_SEED)]


def require_outputs(actual, expected, bound=1e-9):
    assert actual.keys() == expected.keys()
    for name in expected:
        require_close(name, actual[name], expected[name], bound)


def test_each_pass_keeps_the_meaning_alone_and_when_it_alone_is_left_out(graphs):
    choices = [[each] for each in GPU_PASSES] + [
        [p for p in GPU_PASSES if p is not each] for each in GPU_PASSES
    ]
    for each in graphs[::3]:
        feeds = each.feeds()
        expected = reference_outputs(each.graph, feeds)
        for passes in choices:
            require_outputs(reference.run(optimised(network_of(each.graph), passes), feeds), expected)


def test_graphs_run_right_at_several_sizes_with_all_passes_none_and_some(graphs):
    for each in graphs:
        for passes in (PASSES, (), tuple(p for p in PASSES if each.pick(True, False))):
            compiled = compiled_with(each.graph, passes)
            for feeds in (each.feeds(), each.feeds()):
                before = feeds["x"].copy()
                require_outputs(compiled.run(feeds), reference_outputs(each.graph, feeds))
                assert np.array_equal(feeds["x"], before)


def test_graphs_run_right_in_float32(seed):
    for index in range(GRAPHS_PER_SEED):
        each = RandomGraph([seed, index], "float32")
        feeds = each.feeds()
        require_outputs(
            compiled_with(each.graph, PASSES).run(feeds), reference_outputs(each.graph, feeds), 2e-4
        )


@pytest.mark.parametrize("cached_bytes", [2**25, 0], ids=["by first fit", "by size"])
def test_a_task_reads_only_bytes_that_hold_its_own_buffer(graphs, cached_bytes, monkeypatch):
    """It marks each element of the arena with the buffer that was last written there."""
    monkeypatch.setattr(arena, "_MAX_CACHED_BYTES", cached_bytes)
    for each in graphs:
        compiled = compiled_with(each.graph, PASSES)
        compiled.run(each.feeds())
        executable = compiled._latest.linker.executable
        owners = np.zeros(executable.arena_bytes // 8 + 1, np.float64)

        def marks(tensor, owners=owners):
            low, high = tensor.spec.bounds
            assert 0 <= tensor.address[1] + low < tensor.address[1] + high <= owners.nbytes
            return tensor.spec.as_numpy(owners.ctypes.data + tensor.address[1])

        for index, (task, *_) in enumerate(executable.bound):
            scratch = compiled._latest.linker._arena.scratch_offset(index, 512)
            owners[scratch // 8 :][:64] = 0
            own = {role: t for role, t in task.tensors.items() if t.buffer.is_in_arena and t.spec.size}
            y = own.pop("y", None)
            assert all((marks(tensor) == id(tensor.buffer)).all() for tensor in own.values())
            if y:
                marks(y)[...] = id(y.buffer)
            for role, tensor in own.items():
                is_y = y and role in task.overwritable and tensor.address == y.address
                assert is_y or (marks(tensor) == id(tensor.buffer)).all()
