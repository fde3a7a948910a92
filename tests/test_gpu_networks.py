"""Whole networks on a GPU, through each front end: streams, CUDA graphs, memory and accuracy."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import convengine as ce
import convengine.onnx as ceo
import convengine.torch as cet
from benchmarks.checks import calibrated
from benchmarks.networks import NETWORKS, images
from convengine.testing.graphs import reference_outputs, require_close
from tests.graphs import graph_of, random
from tests.onnx_models import model_of, node, runtimes
from tests.support import engine, run_python
from tests.test_gpu_graphs import own  # noqa: F401
from tests.torch_models import Block, close, left_to_pytorch, steps_of, visits_of

pytestmark = pytest.mark.usefixtures("quick_torch")
gpu = pytest.mark.gpu


def block(g, x):
    y = g.activation(g.group_norm(g.conv(x, random(32, 16, 3, 3) / 12, padding=1), 4), "silu")
    return g.conv(g.pool(y, "max", 2), random(8, 32, 1, 1) / 6)


BLOCK = graph_of(block, x=("n", 16, "h", "w"))


def require_block(y, x):
    require_close("y", y.cpu().numpy(), reference_outputs(BLOCK, {"x": x.cpu().numpy()})["y"], 1e-4)


@gpu
def test_a_graph_is_captured_after_one_call_and_outlives_its_owner_there():
    compiled, x = BLOCK.compile(engine(), device="cuda"), torch.randn(2, 16, 12, 10, device="cuda")
    compiled.run({"x": x})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = compiled.run({"x": x})["y"]
        with pytest.raises(ce.CaptureError, match="Warm up first"):
            compiled.run({"x": x[:1]})
    del compiled
    gc.collect()
    for _ in range(40):  # Enough to have freed memory used again.
        ce.to_device(np.full(2**22, np.nan, np.float32), "cuda")
    x.normal_()
    graph.replay()
    require_block(y, x)


@gpu
def test_streams_and_threads_share_a_graph():
    compiled = BLOCK.compile(engine(selection="heuristic"), device="cuda")

    def serve(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)
            x = torch.randn(4, 16, 40, 30 + number % 2, device="cuda")
            results = [compiled.run({"x": x})["y"] for _ in range(30)]
            assert all(torch.equal(each, results[0]) for each in results)
            require_block(results[0], x)

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(serve, range(4)))) == 4


@gpu
def test_the_arena_comes_from_the_engines_allocator_on_the_callers_stream():
    asked = []

    def allocator(nbytes, device, stream):
        asked.append((device, stream))
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    compiled = BLOCK.compile(ce.Engine(ce.Config(selection="heuristic"), allocator=allocator), device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        compiled.run({"x": (x := torch.randn(1, 16, 8, 8, device="cuda"))})
        asked.clear()
        require_block(compiled.run({"x": x})["y"], x)
    assert asked == [("cuda:0", stream.cuda_stream)]


@gpu
def test_cupy_arrays_and_a_mixture_of_libraries_on_streams_of_their_own():
    cupy = pytest.importorskip("cupy")
    graph = graph_of(lambda g, a, b: g.elementwise("add", a, b), a=(1000,), b=(1000,))
    compiled, a = graph.compile(engine(), device="cuda"), cupy.ones(1000, "float32")
    assert (compiled.run({"a": a, "b": a})["y"] == 2).all()
    for value in (2, 3):
        with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            y = compiled.run({"a": a, "b": torch.full((1000,), float(value), device="cuda")})["y"]
            assert (y == value + 1).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("middle", "stages"), [("Softmax", "c"), ("Hardmax", "co")])
def test_an_onnx_model_takes_arrays_on_the_host_and_on_the_gpu(own, dtype, middle, stages):  # noqa: F811
    nodes = [node("Conv", "x,w", "a", pads=[1] * 4), node("Relu", "a", "b"), node(middle, "b", "y")]
    inputs = {"x": (1 if dtype is np.float32 else 10, ["n", 8, "h", "w"])}
    source = model_of(nodes, inputs, "b,y", {"w": (random(8, 8, 3, 3) / 8).astype(dtype)})
    model, x = ceo.load(source, own, device="cuda"), random(2, 8, 5, 6).astype(dtype)
    expected = ceo.load(source, engine(selection="heuristic")).run(None, {"x": x})[0]
    assert runtimes(model) == stages
    y = model.run(None, {"x": x})[0]
    assert type(y) is np.ndarray
    np.testing.assert_allclose(y, expected, atol=1e-5 if dtype is np.float32 else 1e-2)
    there = model.run(None, {"x": ce.to_device(x, "cuda")})[0]
    assert there.device == "cuda:0"
    assert np.array_equal(there.numpy(), y)
    if own.config.backends is None:
        assert model.run(None, {"x": torch.from_numpy(x).cuda()})[1].is_cuda


@gpu
@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "dtype", "has_tf32"),
    [
        ("ResNet-50", torch.float32, False),
        ("MobileNetV2", torch.float32, True),
        ("EfficientNet-B0", torch.float16, False),
        ("ConvNeXt-T", torch.bfloat16, False),
        ("U-Net", torch.bfloat16, False),
    ],
)
def test_a_frozen_network_is_one_graph_and_as_accurate_as_stock(name, dtype, has_tf32, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", has_tf32)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", has_tf32)
    model = calibrated(NETWORKS[name](), images(4, 64)).to("cuda", dtype, memory_format=torch.channels_last)
    x = images(4, 64, "cuda").to(dtype)
    frozen, exact = cet.freeze(model, x), copy.deepcopy(model).double()(x.double())
    assert (frozen(x) - exact).norm() <= 2 * (model(x) - exact).norm()
    visits = visits_of(frozen)
    assert (left_to_pytorch(visits), len(visits[0].folded.runs)) == (set(), 1)
    assert not [step for step in steps_of(visits) if "copy" in step]


@gpu
@torch.no_grad()
def test_a_linear_layer_follows_its_own_switch_for_tf32_and_autocast_is_fused(monkeypatch):
    model = nn.Sequential(nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Linear(8, 8)).cuda().eval()
    frozen = cet.freeze(model, x := torch.randn(2, 8, 8, 8, device="cuda"))
    assert left_to_pytorch(visits_of(frozen)) == set()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    frozen(x)
    assert left_to_pytorch(visits_of(frozen)) == {"linear"}
    with torch.autocast("cuda", torch.bfloat16):
        close(frozen(x), model(x), atol=0.03)
    assert left_to_pytorch(visits_of(frozen)) == set()
    assert all("bfloat16" in step for step in steps_of(visits_of(frozen)) if "conv" in step)


@gpu
@torch.no_grad()
@pytest.mark.parametrize("is_captured_first", [False, True])
def test_the_backend_fuses_and_sees_weights_change_even_in_a_cuda_graph(is_captured_first):
    model, x = Block().cuda(), torch.randn(2, 4, 6, 6, device="cuda")
    compiled = torch.compile(model, backend="convengine")
    if not is_captured_first:
        assert left_to_pytorch(visits_of(compiled, x)) == set()
        model.conv.weight.data.neg_()
        close(compiled(x), model(x))
    with torch.cuda.graph(step := torch.cuda.CUDAGraph()):
        model.conv.weight.mul_(-1.1)
    for _ in range(6):
        close(compiled(x), model(x))
        step.replay()


REPLAYED_TOO_LATE = """
import torch
model, x = torch.nn.Conv2d(8, 8, 1).cuda().requires_grad_(False), torch.randn(1, 8, 4, 4, device="cuda")
compiled = torch.compile(model, backend="convengine")
compiled(x)
model.weight.data_ptr()  # As a Triton kernel would ask. It clears the mark.
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    y = compiled(x)
graph.replay()
torch.testing.assert_close(y, model(x), atol=1e-2, rtol=0)
model.weight.neg_()
try:
    graph.replay()
    torch.cuda.synchronize()
except RuntimeError as error:
    print(error, flush=True)
__import__("os")._exit(0)
"""


@gpu
def test_a_cuda_graph_with_folded_weights_refuses_to_run_once_they_have_changed():
    assert "device-side assert" in run_python(REPLAYED_TOO_LATE)
