"""Streams, graphs and contexts."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import convengine as ce
from convengine.planning.records import flatten
from tests.support import Case, assert_conv, engine, run_python
from tests.test_arrays import DLPackOnly

gpu = pytest.mark.gpu
SLEEP_CYCLES = 20_000_000


def operands():
    torch.manual_seed(0)
    return torch.randn(2, 16, 12, 12, device="cuda"), torch.randn(16, 16, 3, 3, device="cuda")


@gpu
@pytest.mark.parametrize("how", ["current", "handle", "protocol", "dlpack"])
def test_work_follows_the_callers_stream_and_does_not_wait(how):
    x, w = operands()
    own, stream = engine(), torch.cuda.Stream()

    def call(x):
        if how == "current":
            with torch.cuda.stream(stream):
                return own.conv(x, w)
        if how == "dlpack":
            return own.conv(DLPackOnly(x), DLPackOnly(w), stream=stream)
        return own.conv(x, w, stream=stream.cuda_stream if how == "handle" else stream)

    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    call(late)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20 * SLEEP_CYCLES)
        late.copy_(x)
    y = call(late)
    assert not stream.query()
    del late
    torch.full_like(x, float("nan"))  # On the default stream, in the input's memory if that was let go.
    stream.synchronize()
    assert_conv(torch.from_dlpack(y), x, w)


@gpu
def test_weights_packed_on_another_stream_outlive_the_work_that_reads_them():
    (x, w), own, stream = operands(), engine(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        own.conv(x, own.prepack(w))
    packed = own.prepack(w)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10 * SLEEP_CYCLES)
        y = own.conv(x, packed)
    del packed
    _reusers = [torch.full((w.numel() + 64,), float("nan"), device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert_conv(y, x, w)


@gpu
def test_an_array_outlives_the_stream_that_wrote_it():
    from cuda.bindings import driver

    (x, w), own = operands(), engine()
    own.conv(DLPackOnly(x), DLPackOnly(w))
    stream = driver.cuStreamCreate(1)[1]
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        torch.cuda._sleep(10 * SLEEP_CYCLES)
    y = own.conv(DLPackOnly(x), DLPackOnly(w), stream=int(stream))
    driver.cuStreamDestroy(stream)
    assert_conv(torch.from_numpy(y.numpy()).cuda(), x, w)


@gpu
def test_an_out_of_another_library_is_ready_on_that_librarys_stream():
    (x, w), own = operands(), engine()
    out = own.conv(DLPackOnly(x), w, out=torch.empty(2, 16, 10, 10, device="cuda")).zero_()
    foreign = ce.to_device(x.cpu().numpy(), "cuda")
    own.conv(foreign, w, out=torch.empty_like(out))
    torch.cuda._sleep(10 * SLEEP_CYCLES)
    with torch.cuda.stream(torch.cuda.Stream()):
        seen = own.conv(foreign, w, out=out).clone()
    torch.cuda.synchronize()
    assert_conv(seen, x, w)


class Produced:
    """An array that has only the CUDA array interface, which names its producer's stream."""

    def __init__(self, tensor, stream):
        self.tensor = tensor
        named = {"version": 3, "stream": stream.cuda_stream}
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | named


@gpu
@pytest.mark.parametrize("role", ["x", "w", "out", "workspace"])
@pytest.mark.parametrize("is_explicit", [False, True])
def test_the_producer_of_a_cuda_array_interface_waits_for_our_kernel(role, is_explicit):
    (x, w), producer, ours = operands(), torch.cuda.Stream(), torch.cuda.Stream()
    line = "conv x=2x16x12x12 w=16x16x3x3"
    plan = engine(selection="heuristic", pin={line: "layout*"}).plan("conv", x, w)
    tensors = {"x": x.clone(), "w": w.clone(), "out": plan(x, w).zero_()}
    tensors["workspace"] = torch.zeros(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    arrays = tensors | {role: Produced(tensors[role], producer)}
    torch.cuda.synchronize()
    with torch.cuda.stream(ours):
        # With a first operand of an unknown library, the default stream is the current one.
        with torch.cuda.stream(torch.cuda.default_stream() if role == "x" and not is_explicit else ours):
            torch.cuda._sleep(20 * SLEEP_CYCLES)
        plan(**arrays, stream=ours if is_explicit else None)
    with torch.cuda.stream(producer):
        seen = tensors["out"].clone()
        if role != "out":
            tensors[role].zero_()
    torch.cuda.synchronize()
    assert_conv(seen, x, w)
    assert_conv(tensors["out"], x, w)


@gpu
def test_threads_with_their_own_streams_share_a_shape():
    (x, w), own = operands(), engine()
    torch.cuda.synchronize()

    def work(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            total = 0
            for _ in range(1000):
                torch.cuda._sleep(SLEEP_CYCLES // 1000)
                total = total + own.conv(x * scale, w, activation="leaky_relu", alpha=1).double()
            assert_conv(total / (1000 * scale), x, w)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    assert own.stats().tunings == 1


@gpu
def test_a_thread_without_a_context_is_left_without_one():
    from cuda.bindings import driver

    (x, w), own, seen = operands(), engine(), []
    out = own.conv(x, w, out=torch.empty(2, 16, 10, 10, device="cuda")).zero_()

    def work():
        own.conv(x, w, out=out)
        seen.append(int(driver.cuCtxGetCurrent()[1]))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [0]
    assert_conv(out, x, w)


@gpu
def test_a_captured_call_survives_eviction_and_a_cold_one_is_refused():
    (x, w), own, graph = operands(), engine(cache={"capacity": 1}), torch.cuda.CUDAGraph()
    packed = own.prepack(w)
    own.conv(x, packed, conv_scale=2)
    with torch.cuda.graph(graph):
        y = own.conv(x, packed, conv_scale=2)
        with pytest.raises(ce.CaptureError, match="Warm up first"):
            own.conv(x, w, stride=2)
    own.conv(x.repeat(8, 1, 4, 4), w, stride=3)
    own.close()
    del own
    gc.collect()
    for _ in range(1000):
        x.normal_()
        graph.replay()
        assert_conv(y / 2, x, w)


@gpu
def test_layers_of_one_shape_can_be_captured_right_after_their_kernel_is_swapped():
    (x, w), own, graph = operands(), engine(tuning_budget=0.2), torch.cuda.CUDAGraph()
    first, second = own.prepack(w), own.prepack(-w)
    own.conv(x[:1], first)
    own.conv(x, second)
    deadline = time.monotonic() + 100
    while own.stats().tunings < 2 and time.monotonic() < deadline:
        own.conv(x, first)
    own.conv(x, first)  # It swaps the kernel, which the second layer has yet to meet.
    with torch.cuda.graph(graph):
        results = own.conv(x, first), own.conv(x, second)
    graph.replay()
    assert (own.stats().tunings, own.stats().borrowings) == (2, 1)
    assert_conv(results[0], x, w)
    assert_conv(results[1], x, -w)


@gpu
def test_fused_graphs_compete_with_the_unfused_form():
    case = Case(
        "conv bfloat16 x=32x144x56x56 w=144x1x3x3 padding=1 groups=144 bias activation=relu channels_last",
        "cuda:0",
    )
    trials = case.plan(engine(backends=["cudnn"], tuning_budget=5)).trials
    timed = {trial.name.split(":")[0].split(" > ")[0] for trial in trials if trial.time_s}
    assert {"cudnn", "unfuse"} <= timed


@gpu
def test_engines_that_compile_wait_for_a_budget_that_has_room_for_them():
    case = Case("conv bfloat16 x=128x64x56x56 w=64x64x3x3 bias activation=gelu channels_last", "cuda:0")
    plans = [case.plan(engine(backends=["cudnn"], tuning_budget=budget)) for budget in (2, 6)]
    outcomes = [{trial.outcome for trial in plan.trials if "_jit" in trial.name} for plan in plans]
    assert outcomes[0] == {"skipped"}
    assert outcomes[1] & {"won", "slower"}


@gpu
def test_cudnn_falls_back_with_one_warning():
    case = Case("conv x=2x16x12x12 w=16x16x3x3", "cuda:0")
    first = {
        trial.name.split("cudnn:")[-1] for _, trial in flatten(case.plan(engine()).trials) if trial.backend
    }
    own = engine(backends=["cudnn"], exclude=sorted(first))
    with pytest.warns(ce.ConvEngineWarning, match="none of cudnn's first choices"):
        case.run_and_check(own)
    assert case.plan(own).backend == "cudnn"


@gpu
def test_tf32_is_used_only_when_it_is_asked_for():
    case = Case("conv x=16x128x28x28 w=128x128x3x3 padding=1 channels_last", "cuda:0")
    standard, tf32 = (case.plan(engine(precision=precision)).trials for precision in ("standard", "tf32"))
    assert any("TF32" in trial.reason for trial in standard)
    assert max(trial.error or 0 for trial in standard) < 5e-5 < max(trial.error or 0 for trial in tf32)


@gpu
def test_tuning_on_a_full_gpu_is_right_or_says_so_and_stores_nothing(store):
    code = """
        import torch, convengine as ce
        x, w = torch.ones(16, 64, 128, 128, device="cuda"), torch.ones(64, 64, 3, 3, device="cuda")
        out = torch.empty(16, 64, 126, 126, device="cuda")
        ce.Engine(ce.Config(selection="heuristic")).conv(x[:1], w)
        room = torch.cuda.memory_reserved() + 2**25
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        ce.conv(x, w, out=out)
        print(float(out.min()), float(out.max()))
    """
    assert [round(float(value)) for value in run_python(code).split()] == [576, 576]
    assert not store.exists()


@gpu
def test_launches_work_without_the_c_modules():
    code = """
        import sys
        sys.modules["convengine.runtimes.cuda._calls"] = sys.modules["convengine_cudnn._execute"] = None
        import numpy as np, convengine as ce
        x = ce.to_device(np.ones((1, 1, 3, 3), "f"), "cuda")
        for backend in ("cudnn", "nvrtc"):
            engine = ce.Engine(ce.Config(backends=[backend], selection="heuristic"))
            print([engine.conv(x, x, stream=stream).numpy().item() for stream in (None, 2, None)])
    """
    assert run_python(code) == "[9.0, 9.0, 9.0]\n" * 2


@gpu
def test_a_forked_child_is_told_to_spawn():
    code = """
        import os, numpy as np, convengine as ce
        x = ce.to_device(np.ones((1, 1, 4, 4), "f"), "cuda")
        ce.conv(x, x)
        if os.fork() == 0:
            try:
                ce.conv(x, x)
            except ce.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(ce.conv(x, x).numpy().item())
    """
    message, parent = run_python(code).splitlines()
    assert "spawn" in message
    assert parent == "16.0"
