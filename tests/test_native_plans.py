"""`plan.native`, called as a framework in C would call it."""

import ctypes
import gc
import re
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import pytest
import torch

import convengine as ce
from convengine.backend import Operands
from convengine.dispatch import export
from convengine.executor.step_list import Status
from convengine.ir.notation import parse_problem
from convengine.rewrites import REWRITES
from examples.native_call.__main__ import capsule_pointer, compile_library
from tests.fakes import Algorithm, FakeBackend
from tests.support import BACKENDS, Case, engine, passes, run_python
from tests.test_rewrites import LINES

LINE = "conv x=2x8x9x9 w=8x8x3x3 padding=1"
HEADER = Path(ce.get_include(), "convengine.h")


class Kernel(ctypes.Structure):
    _fields_ = (
        ("version", c_int),
        ("run", ctypes.CFUNCTYPE(c_int, *[c_void_p] * 4)),
        ("context", c_void_p),
        ("workspace_bytes", c_size_t),
        ("last_error", ctypes.CFUNCTYPE(c_char_p)),
    )


def call(capsule, case, stream=0, **changes):
    """The status with its message. The workspace is at an odd address, between bytes that must stay."""
    kernel = Kernel.from_address(capsule_pointer(capsule, b"convengine.kernel"))
    assert kernel.version == 1
    memory = torch.full((kernel.workspace_bytes + 2,), 77, dtype=torch.uint8, device=case.out.device)
    tensors = case.tensors | {case.problem.kind.result: case.out, "workspace": memory[1:]}
    addresses = {role: tensor.data_ptr() for role, tensor in tensors.items()} | changes
    operands = (c_void_p * len(Operands._fields))(*map(addresses.get, Operands._fields))
    synchronize = torch.cuda.synchronize if case.out.is_cuda else lambda: None
    synchronize()

    def run():
        status = kernel.run(kernel.context, operands, addresses["workspace"], stream)
        return status & 255, kernel.last_error().decode() if status else ""

    with ThreadPoolExecutor(1) as pool:  # A new thread has no CUDA context.
        outcome = pool.submit(run).result()
    synchronize()
    assert memory[0] == memory[-1] == 77
    return outcome


def assert_runs(plan, case, **changes):
    case.out.fill_(float("nan"))
    assert call(plan.native, case, **changes) == (Status.OK, "")
    case.check(case.out)


@pytest.fixture(params=["in C", "without a compiler"])
def either_way(request, monkeypatch):
    if request.param != "in C":
        monkeypatch.setattr(export, "extension", None)


@pytest.mark.parametrize("which", [0, 1], ids=["the vendor's", "ours"])
@pytest.mark.parametrize(
    "line",
    [
        *passes("conv x=2x16x9x9 w=16x1x3x3 groups=16 channels_last"),
        "conv x=2x16x9x9 w=16x1x3x3 groups=16 channels_last bias side_input activation=relu prepacked",
    ],
)
def test_each_of_our_backends_runs_natively(line, which, device, either_way):
    case = Case(line, device)
    plan = case.plan(engine(backends=[BACKENDS[device][which]], selection="heuristic"))
    assert "Python" not in plan.explain()
    assert_runs(plan, case, **{"w": None} if case.problem.prepacked else {})


@pytest.mark.parametrize(
    "rewrite",
    [each for each in REWRITES if each.name not in ("prologue", "dequantize", "pad_channels")],
    ids=lambda rewrite: rewrite.name,
)
def test_each_rewrite_runs_natively(rewrite, device):
    # cuDNN takes no 1-D problem, and `as_2d` cannot follow a pinned rewrite.
    lines = sorted(LINES, key=lambda line: len(parse_problem(line).axes) > 1)[::-1]
    case = next(case for line in lines if rewrite.candidates((case := Case(line, device)).problem))
    pin = {str(case.problem): str(rewrite.candidates(case.problem)[0])}
    plan = case.plan(engine(selection="heuristic", pin=pin))
    assert plan.name.startswith(rewrite.name)
    assert "Python" not in plan.explain()
    assert_runs(plan, case)


@pytest.mark.parametrize("pin", ["onednn:*", "simd:*", "fft", "unfuse"])
@pytest.mark.long
def test_a_plan_runs_while_another_thread_holds_the_gil(pin, tmp_path):
    code = """
        import ctypes, signal, sys, numpy as np, convengine as ce
        from examples.native_call.__main__ import capsule_pointer
        line = "conv x=1x8x60x60 w=8x8x20x25 bias prepacked"
        engine = ce.Engine(ce.Config(selection="heuristic", pin={line: sys.argv[2]}))
        x, w, bias, y = (np.ones(shape, "f") for shape in ((1, 8, 60, 60), (8, 8, 20, 25), 8, (1, 8, 41, 36)))
        plan = engine.plan("conv", x, engine.prepack(w), bias)
        addresses = capsule_pointer(plan.native, b"convengine.kernel"), *(a.ctypes.data for a in (x, bias, y))
        signal.alarm(60)
        # PyDLL keeps the GIL while the function waits for its thread.
        status = ctypes.PyDLL(sys.argv[1]).run_on_new_thread(*map(ctypes.c_void_p, addresses))
        print(status, np.allclose(y, 4001))
    """
    assert run_python(code, compile_library(tmp_path), pin) == "0 True\n"


@pytest.mark.gpu
def test_a_plan_queues_its_work_on_the_given_stream_and_can_be_captured():
    case = Case(f"{LINE} bias activation=gelu prepacked", "cuda:0")
    plan = case.plan(engine(pin={str(case.problem): "unfuse"}))
    assert_runs(plan, case, stream=torch.cuda.Stream().cuda_stream)
    kernel = Kernel.from_address(capsule_pointer(plan.native, b"convengine.kernel"))
    workspace = torch.empty(kernel.workspace_bytes, dtype=torch.uint8, device="cuda")
    tensors = case.tensors["x"], case.tensors["w"], case.out, case.tensors["bias"]
    operands, graph = (c_void_p * 6)(*(tensor.data_ptr() for tensor in tensors)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream().cuda_stream
        assert kernel.run(kernel.context, operands, workspace.data_ptr(), stream) == Status.OK
    case.tensors["x"].normal_()
    graph.replay()
    case.check(case.out)


def test_threads_share_a_plan(device):
    cases = [Case(f"{LINE} bias side_input activation=elu", device, seed) for seed in range(4)]
    plan = cases[0].plan(engine(pin={str(cases[0].problem): "unfuse"}))
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(lambda case: [assert_runs(plan, case) for _ in range(5)], cases))


def test_a_plan_runs_on_its_own_number_of_threads_and_restores_the_callers():
    seen, threads = [], torch.get_num_threads()
    backend = FakeBackend(only=Algorithm())
    case = Case(LINE)
    try:
        torch.set_num_threads(3)
        plan = case.plan(engine([backend], backends=["fake"]))
        torch.set_num_threads(1)
        backend.algorithms["only"].fault = lambda *_: seen.append(ce.runtimes.thread_count())
        kernel = Kernel.from_address(capsule_pointer(plan.native, b"convengine.kernel"))
        operands = (c_void_p * 6)(*(tensor.data_ptr() for tensor in (*case.operands, case.out)))
        assert kernel.run(kernel.context, operands, None, None) == Status.OK
        assert (seen, ce.runtimes.thread_count()) == ([3], 1)
    finally:
        torch.set_num_threads(threads)


def test_a_capsule_outlives_its_plan_and_engine_and_then_frees_the_weights(device):
    case, own = Case(f"{LINE} prepacked", device), engine()
    weights = own.prepack(case.tensors["w"])
    capsule = own.plan("conv", case.tensors["x"], weights, **case.arguments).native
    alive = weakref.ref(weights)
    own.close()
    del own, weights
    gc.collect()
    assert call(capsule, case) == (Status.OK, "")
    case.check(case.out)
    del capsule
    gc.collect()
    assert alive() is None


def test_bad_addresses_are_refused_before_a_write(either_way):
    case = Case(f"{LINE} bias side_input")
    backend = FakeBackend(only=Algorithm(workspace=1000))
    capsule = case.plan(engine([backend], backends=["fake"])).native
    x, y = case.tensors["x"].data_ptr(), case.out.data_ptr()
    backend.runs.clear()
    for changes, message in (
        ({"bias": None}, "bias is NULL"),
        ({"y": None}, "y is NULL"),
        ({"workspace": None}, "workspace is NULL"),
        ({"x": x + 2}, "x has less alignment than planned"),
        ({"x": y}, "x overlaps the result"),
        ({"side_input": y + 64}, "side_input overlaps the result"),
        ({"workspace": x + 100}, "x overlaps the workspace"),
    ):
        assert call(capsule, case, **changes) == (Status.BAD_ARGUMENT, message)
    kernel = Kernel.from_address(capsule_pointer(capsule, b"convengine.kernel"))
    assert kernel.run(kernel.context, None, None, None) == Status.BAD_ARGUMENT
    assert not backend.runs


def test_the_side_input_may_be_the_result(device, either_way):
    case = Case(f"{LINE} side_input activation=relu", device)
    plan = case.plan(engine())
    case.out.copy_(case.tensors["side_input"])
    assert call(plan.native, case, side_input=case.out.data_ptr()) == (Status.OK, "")
    case.check(case.out)


@pytest.mark.parametrize("line", ["conv x=0x4x5 w=4x4x3", "conv x=2x0x5 w=4x0x3 bias"])
def test_an_empty_tensor_needs_no_address(line, device, either_way):
    case = Case(line, device)
    plan = case.plan(engine())
    assert call(plan.native, case, x=None) == (Status.OK, "")
    assert (case.out == case.tensors.get("bias", torch.zeros(4, device=device))[:, None]).all()


@pytest.mark.parametrize(
    ("error", "status"),
    [(ValueError("no luck"), Status.KERNEL_FAILED), (MemoryError(), Status.OUT_OF_MEMORY)],
)
def test_a_plugin_in_python_runs_through_the_trampoline_and_its_errors_become_statuses(
    error, status, either_way
):
    def fail(*_):
        raise error

    case, backend = Case(LINE), FakeBackend()
    plan = case.plan(engine([backend], backends=["fake"]))
    assert "steps that run in Python, and so take the GIL: 1" in plan.explain()
    backend.algorithms["only"].fault = fail
    assert call(plan.native, case) == (status, f"a step in Python raised {error!r}")
    backend.algorithms["only"].fault = None
    assert_runs(plan, case)


@pytest.mark.parametrize("language", [("cc", "-xc", "-std=c99"), ("c++", "-xc++", "-std=c++11")])
def test_the_header_stands_alone(language):
    assert (
        subprocess.run([*language, "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only", HEADER]).returncode == 0
    )


def test_the_header_and_python_agree_on_roles_and_statuses():
    text = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    members = re.search(r"struct convengine_operands {(.*?)}", text, re.DOTALL)[1]
    assert tuple(re.findall(r"(\w+)[,;]", members)) == Operands._fields
    assert re.findall(r"CONVENGINE_(\w+) = (\d)", text) == [(s.name, str(s.value)) for s in Status]


def test_all_works_without_any_c_module_and_says_so():
    code = """
        import importlib.machinery, sys

        class NoCompiler:
            def find_spec(name, path, target=None):
                spec = name.startswith("convengine") and importlib.machinery.PathFinder.find_spec(name, path)
                if spec and isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
                    raise ImportError(name)

        sys.meta_path.insert(0, NoCompiler)
        import convengine as ce
        from convengine.cli import main
        from tests.support import Case, engine
        from tests.test_native_plans import assert_runs

        for line, pin in (
            ("conv x=2x8x9x9 w=8x8x3x3 bias activation=elu prepacked", "unfuse"),
            ("conv x=2x4x900 w=4x4x300 bias", "fft"),
            ("deconv x=2x18x3x11 w=18x1x2x32 stride=2x8", "overlap_add"),
        ):
            case, own = Case(line), engine(pin={line: pin})
            for _ in range(3):
                case.run_and_check(own)
            assert_runs(case.plan(own), case)
            assert "run in Python" in case.plan(own).explain()
        main(["doctor", "--json"])
    """
    assert run_python(code).count("not built, so calls cost more") == 4
