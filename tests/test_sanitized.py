"""For `make test-asan`. The guard bands of other tests hide a stray read from AddressSanitizer."""

import contextlib
import ctypes
from pathlib import Path

import pytest

import convengine as ce
from convengine.backend import Operands, Tier
from convengine.ir.notation import parse_problem
from convengine.runtimes.cpu.runtime import cpu_runtime
from convengine_simd import builds
from convengine_simd.backend import SimdBackend
from tests.strategies import check_all, graph_lines, lines
from tests.test_simd import random_line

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
        ):
            check(line)
    assert {"direct", "winograd", "depthwise", "fft"} <= methods
