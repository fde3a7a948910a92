"""The C modules that launch work on a GPU, with functions of our own in place of the vendor's."""

import ctypes
import struct
from ctypes import c_int, c_int64, c_void_p
from types import SimpleNamespace

import pytest

import convengine as ce
from convengine.backend import Handle, Operands
from convengine.ir.notation import parse_problem
from convengine.runtimes.cuda import calls
from convengine_cudnn import context, kernel
from convengine_cudnn.constants import PACK_ADDRESSES, PACK_IDS, PACK_WORKSPACE, Descriptor

WORDS = ctypes.POINTER(c_int64)


def function(body, *types):
    return ctypes.CFUNCTYPE(c_int, *types)(lambda *arguments: body(*arguments) or 0)


def test_a_plan_runs_on_its_own_pack_and_the_handle_follows_the_stream(monkeypatch):
    log, statuses = [], [0, 0, 7]

    def create(kind, pointer):
        pointer[0] = 100 + kind

    def fail(status):
        raise RuntimeError(status)

    cudnn = SimpleNamespace(
        BackendCreateDescriptor=function(create, c_int, WORDS),
        BackendSetAttribute=function(
            lambda _, *a: log.append((*a[:2], a[3][: a[2]])), c_void_p, c_int, c_int, c_int64, WORDS
        ),
        BackendFinalize=function(lambda pack: log.append("finalized"), c_void_p),
        BackendDestroyDescriptor=function(lambda pack: log.append("destroyed"), c_void_p),
        SetStream=function(lambda *arguments: log.append(arguments), c_void_p, c_void_p),
        BackendExecute=function(lambda *arguments: log.append(arguments) or statuses.pop(0), *[c_void_p] * 3),
        check=fail,
        numbers=lambda *_: [64],
    )
    monkeypatch.setattr(context, "_new_handle", lambda: c_void_p(1))
    monkeypatch.setattr(kernel, "library", lambda: cudnn)
    own = context.Context()
    monkeypatch.setattr(kernel, "context_for", lambda device: own)
    problem = parse_problem("conv x=1x1x2x2 w=1x1x2x2 side_input", "cuda")
    run = kernel.plan_kernel(problem, Handle(c_void_p(2), lambda plan: log.append("plan freed"))).run

    operands = Operands(x=10, w=20, y=30, side_input=50)
    values = {PACK_IDS: [0, 1, 2, 4], PACK_ADDRESSES: [10, 20, 30, 50], PACK_WORKSPACE: [256]}
    binding = [*((code, of_type.code, each) for (code, of_type), each in values.items()), "finalized"]
    running = [(1, 2, 100 + Descriptor.VARIANT_PACK), "destroyed"]
    run(operands, 256, 9)
    run(operands, 256, 9)
    with pytest.raises(RuntimeError, match="7"):
        run(operands, 256, 0)
    assert log == [*binding, (1, 9), *running, *binding, *running, *binding, (1, None), *running]


@pytest.fixture
def driver(monkeypatch):
    fake = SimpleNamespace()
    monkeypatch.setattr(calls, "_driver", lambda: fake)
    return fake


@pytest.mark.parametrize("extension", [calls.extension, None], ids=["in C", "in Python"])
def test_a_launch_has_its_shape_stream_and_parameter(extension, driver, monkeypatch):
    seen, codes = [], [0, 0, 2, 719]

    def launch(config, handle, parameters, extra):
        *shape, stream, _, attributes = struct.unpack("7I4xQQI", ctypes.string_at(config, 52))
        seen.append((shape, stream, attributes, handle, ctypes.string_at(parameters[0], 27), extra))
        return codes.pop(0)

    typed = function(launch, c_void_p, c_void_p, ctypes.POINTER(c_void_p), c_void_p)
    # As a library's function is called: without declared types.
    driver.cuLaunchKernelEx = ctypes.cast(typed, ctypes.CFUNCTYPE(c_int, *[c_void_p] * 4))
    monkeypatch.setattr(calls, "extension", extension)
    launcher = calls.DriverLauncher(5, blocks=3, threads=64, shared_bytes=128, starts_early=True)
    parameter = struct.pack("3Q", 30, 256, 10) + b"a\0b"
    launcher(parameter, 2**40)
    run = launcher.bind(("y", "workspace", "x"), b"a\0b")
    run(Operands(10, 20, 30), 256, 2**40)
    assert seen == [([3, 1, 1, 64, 1, 1, 128], 2**40, 1, 5, parameter, None)] * 2
    for error, words in ((ce.OutOfMemoryError, "out of memory"), (ce.DeviceError, "LAUNCH_FAILED")):
        with pytest.raises(error, match=words):
            run(Operands(10, 20, 30), 256, 0)
    with pytest.raises(ce.UnsupportedError, match="4097 bytes"):
        launcher.bind(("x",), bytes(4089))


def test_a_native_plan_pushes_its_context_and_pops_it_after_a_failure_too(driver):
    log = []
    driver.cuCtxPushCurrent_v2 = function(log.append, c_void_p)
    driver.cuCtxPopCurrent_v2 = function(lambda _: log.append("popped"), c_void_p)
    driver.cuMemcpyDtoDAsync_v2 = function(lambda *arguments: log.append(arguments) or 2, *[c_void_p] * 4)
    with pytest.raises(ce.OutOfMemoryError):
        calls.activating(7, calls.copy(12).native)(Operands(10, 20, 30), 0, 9)
    assert log == [7, (30, 10, 12, 9), "popped"]


@pytest.mark.parametrize(
    ("context", "stream", "is_ready"), [(7, 0, True), (7, 8, True), (6, 0, False), (7, 9, False)]
)
def test_the_fast_path_needs_its_context_and_no_capture(context, stream, is_ready, driver):
    driver.cuCtxGetCurrent = function(lambda current: current.__setitem__(0, 7), WORDS)
    driver.cuStreamIsCapturing = function(
        lambda asked, state: state.__setitem__(0, asked != 8), c_void_p, ctypes.POINTER(c_int)
    )
    assert calls.readiness_test(context, stream)() is is_ready
