"""For `make test-asan`. The guard bands of other tests hide a stray read from AddressSanitizer."""

import contextlib
import ctypes
from pathlib import Path

import pytest

import convengine as ce
from convengine.backend import Operands, Tier
from convengine.ir.notation import parse_problem
from convengine.ir.tensor import DType
from convengine.runtimes.cpu.graph import native_steps
from convengine.runtimes.cpu.graph.native_steps import builds as graph_builds
from convengine.runtimes.cpu.runtime import cpu_runtime
from convengine.runtimes.graph_steps import workspace_bytes
from convengine.testing.graphs import node_cases
from convengine_simd import builds
from convengine_simd.backend import SimdBackend
from tests import quantized
from tests.graphs import RandomGraph, graph_of, random, untimed
from tests.strategies import check_all, graph_lines, lines
from tests.test_simd import forward_line, random_line, row_major_line

libc = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(libc, "__asan_init"), reason="run `make test-asan`")


def exactly(nbytes, alignment, taken):
    taken.append(pointer := ctypes.c_void_p())
    assert libc.posix_memalign(ctypes.byref(pointer), *map(ctypes.c_size_t, (alignment, max(nbytes, 1)))) == 0
    ctypes.memset(pointer, 0, nbytes)
    return pointer.value


def run_on_exact_allocations(kernel, problem):
    taken = []
    addresses = {role: exactly(t.span_bytes, 8, taken) - t.bounds[0] for role, t in problem.tensors.items()}
    if kernel.packing:
        addresses["packed"] = exactly(kernel.packing.nbytes, 256, taken)
        kernel.packing.run(addresses["w"], addresses["packed"], 0)
    kernel.run(Operands(**addresses), exactly(kernel.workspace_bytes, 256, taken), 0)
    for pointer in taken:
        libc.free(pointer)


@pytest.mark.parametrize("instruction_set", builds.usable_instruction_sets())
@pytest.mark.parametrize("threads", [1, 5])
def test_no_kernel_leaves_its_operands(instruction_set, threads, seed):
    assert b"__asan_report" in Path(builds.load(instruction_set).__file__).read_bytes()
    backend, methods = SimdBackend(instruction_set), set()

    def check(line):
        problem = parse_problem(line)
        with contextlib.suppress(ce.UnsupportedError):  # A rewrite would take it.
            for candidate in backend.candidates(problem, Tier.FIRST):
                run_on_exact_allocations(backend.build(problem, candidate), problem)
                methods.add(candidate.name)

    with cpu_runtime(threads).activate():
        check_all(lines(), check, seed, examples=200)
        check_all(graph_lines(), check, seed, examples=100)
        for line in (
            *map(str, ce.testing.problems()),
            *map(random_line, range(300 * seed, 300 * seed + 300)),
            *map(forward_line, range(200 * seed, 200 * seed + 200)),
            *map(row_major_line, range(60 * seed, 60 * seed + 60)),
        ):
            check(line)
    assert {"direct", "winograd", "depthwise", "fft", "pointwise", "stencil", "im2col"} <= methods


@pytest.mark.parametrize("instruction_set", graph_builds(DType.FLOAT32))
def test_no_step_of_a_graph_leaves_its_tensors(instruction_set, monkeypatch, seed):
    """Each buffer gets an allocation of its own, in place of its part of the arena."""
    monkeypatch.setattr(native_steps, "builds", lambda dtype: {"": graph_builds(dtype)[instruction_set]})
    grown = [RandomGraph([seed, index], "float32") for index in range(30)]
    grown += [quantized.QuantizedGraph([seed, index]) for index in range(30)]
    runs = [(each.graph, each.feeds()) for each in grown]
    runs += [(graph_of(case.build, x=case.shape), {"x": random(*case.shape)}) for case in node_cases()]
    kinds = set()
    for graph, feeds in runs:
        (compiled := graph.compile(untimed())).run(feeds)
        for task, *_ in compiled._latest.linker.executable.bound:
            if task.weights is None:
                taken = []
                spans = {role: each.spec.bounds for role, each in task.tensors.items()}
                addresses = {role: exactly(high - low, 8, taken) - low for role, (low, high) in spans.items()}
                scratch = exactly(workspace_bytes(task.work), 256, taken)
                cpu_runtime(2).build(task.work)(Operands(**{"x": 0, "w": 0} | addresses), scratch, 0)
                kinds.add(type(task.work))
                for pointer in taken:
                    libc.free(pointer)
    assert len(kinds) == 6


@pytest.mark.parametrize("name", quantized.BACKENDS)
@pytest.mark.parametrize("threads", [1, 5])
def test_no_integer_kernel_leaves_its_operands(name, threads, seed):
    backend = quantized.BACKENDS[name]

    def check(line):
        problem = parse_problem(line)
        with contextlib.suppress(ce.UnsupportedError):
            for candidate in backend.candidates(problem, Tier.FIRST):
                run_on_exact_allocations(backend.build(problem, candidate), problem)

    with cpu_runtime(threads).activate():
        check_all(quantized.quantized_lines(), check, seed, examples=150)
