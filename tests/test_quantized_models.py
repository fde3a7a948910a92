"""Models from ONNX Runtime's quantizer and from PyTorch's export flow."""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from onnxruntime.quantization import QuantType
from torch import fx, nn

import convengine as ce
import convengine.onnx as ceo
import convengine.torch as cet
from benchmarks import int8
from benchmarks.quantize import meaning, quantize
from convengine.cli import main
from convengine.onnx import stages
from tests.onnx_models import assert_agrees, load, model_of, node, runtimes
from tests.support import engine, normal, run_python

DECOMPOSED = torch.ops.quantized_decomposed


class Blocks(nn.Module):
    """A little of each network that is quantized."""

    def __init__(self):
        super().__init__()
        self.stem, self.dense = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, padding=1)
        self.depthwise, self.gate = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 16, 1)
        self.grouped, self.head = nn.Conv2d(32, 32, 3, padding=1, groups=8), nn.Linear(32, 10)
        self.mix = nn.Linear(10, 10, bias=False)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 2)
        x = (x + self.dense(x)).relu()
        y = F.leaky_relu(self.depthwise(x), 0.1)
        y = y * self.gate(F.adaptive_avg_pool2d(y, 1)).sigmoid()
        features = F.avg_pool2d(self.grouped(torch.cat([x, y], 1)), 3)  # An even window has many ties.
        return self.mix(self.head(F.adaptive_avg_pool2d(features, 1).flatten(1))), features


def quantized_file(folder, module, samples, form="QDQ", **options):
    source, target = folder / "floats.onnx", folder / "integers.onnx"
    axes = {"x": {0: "n", 2: "h", 3: "w"}}
    torch.onnx.export(
        module, (torch.from_numpy(samples[0]),), source, input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    quantize(source, target, samples, form, **options)
    return target


def assert_near(found, expected):
    assert np.linalg.norm(found - expected) <= 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(
    "options",
    [{}, {"activation_type": QuantType.QInt8, "per_channel": False}, {"reduce_range": True}],
    ids=["uint8", "int8", "7 bits"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_quantized_file_stays_in_integers_without_onnx_runtime(
    form, options, device, tmp_path, monkeypatch
):
    torch.manual_seed(0)
    file = quantized_file(tmp_path, Blocks().eval(), [normal(4, 3, 32, 32)], form, **options)
    monkeypatch.setattr(stages, "onnx_runtime", lambda: None)
    model = ceo.load(file, counted := engine(selection="heuristic"), device=device)
    for x in (normal(2, 3, 32, 32), normal(1, 3, 24, 40)):
        for found, expected in zip(model.run(None, {"x": x}), meaning(file, x), strict=True):
            assert_near(found, expected)
    problems = [program.problem for program in model._graphs()[0]._programs()]
    assert [problem.encodings.w_bits for problem in problems] == [8 - ("reduce_range" in options)] * 7
    assert sum(bool(problem.encodings.sums and problem.encodings.side_input) for problem in problems) == 1
    if device == "cpu":  # A GPU also rounds the sums before a table, and those of the last layer.
        assert sum(bool(problem.encodings.sums) for problem in problems) == 1
    assert "dequantize >" not in model.explain()
    assert counted.stats().dequantized == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_quantized_file_is_tuned_ahead(tmp_path, capsys):
    file = quantized_file(tmp_path, Blocks().eval(), [x := normal(1, 3, 32, 32)])
    (config := tmp_path / "config.toml").write_text("tuning_budget = 0.02")
    assert main(["tune", str(file), "--config", str(config), "--shape", "1x3x32x32"]) == 0
    model = ceo.load(file, ce.Engine(ce.Config(selection="cached_only")))
    assert_near(model.run(None, {"x": x})[1], meaning(file, x)[1])


def pair(x, y, scale="s", point="z", **axis):
    return [
        node("QuantizeLinear", f"{x},{scale},{point}", f"{x}_q", **axis),
        node("DequantizeLinear", f"{x}_q,{scale},{point}", y, **axis),
    ]


CONSTANTS = {"s": np.float32(0.03), "z": np.uint8(120), "ws": np.float32([0.01, 0.02]), "wz": np.int8([0, 0])}
X = {"x": normal(1, 4, 5, 5)}


@pytest.mark.parametrize(
    ("operator", "w", "axis", "attributes", "is_integer"),
    [
        ("Conv", normal(2, 4, 3, 3), 0, {}, True),
        ("Conv", normal(2, 2, 3, 3), 1, {"group": 2}, False),
        ("ConvTranspose", normal(4, 2, 3, 3), 1, {"group": 2, "strides": [2, 2]}, True),
        ("MatMul", normal(5, 2), 1, {}, True),
    ],
)
def test_float_weights_are_quantized_as_the_model_is_loaded(operator, w, axis, attributes, is_integer):
    nodes = [
        *pair("x", "a"),
        *pair("w", "b", "ws", "wz", axis=axis),
        node(operator, "a,b", "y", **attributes),
    ]
    model = assert_agrees(model_of(nodes, {"x": [1, 4, 5, 5]}, constants=CONSTANTS | {"w": w}), X)
    assert ("runs in floats" not in model.explain()) == is_integer


def test_integers_cross_to_onnx_runtime_and_back():
    w = np.random.default_rng(0).integers(0, 256, (2, 4, 1, 1), np.uint8)
    constants = CONSTANTS | {"w": w, "wz": np.uint8([128, 128])}
    nodes = [
        node("BitwiseNot", "x", "a"),
        node("QLinearConv", "a,s,z,w,ws,wz,s,z", "b"),
        node("Transpose", "b", "y"),
    ]
    feeds = {"x": np.random.default_rng(1).integers(100, 170, (1, 4, 5, 5), np.uint8)}
    proto = model_of(nodes, {"x": (onnx.TensorProto.UINT8, [1, 4, 5, 5])}, constants=constants, opset=18)
    assert "conv uint8" in assert_agrees(proto, feeds, stages="oc").explain()
    nodes = [
        *pair("x", "a"),
        node("Conv", "a,v", "b"),
        node("QuantizeLinear", "b,s,z", "c"),
        node("BitwiseNot", "c", "y"),
    ]
    assert_agrees(
        model_of(nodes, {"x": [1, 4, 5, 5]}, constants=CONSTANTS | {"v": normal(2, 4, 1, 1)}, opset=18),
        X,
        stages="co",
    )


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_a_bad_scale_is_refused_with_its_node(scale):
    with pytest.raises(
        ce.ConfigError, match=r"node QuantizeLinear 'x_q': it has the scale .*; expected one that is pos"
    ):
        load(model_of(pair("x", "y"), {"x": [4]}, constants=CONSTANTS | {"s": np.float32(scale)}))


def test_the_benchmark_refuses_a_wrong_result(tmp_path, monkeypatch):
    module = nn.Sequential(nn.Conv2d(3, 8, 4, 4))
    files = tmp_path / "floats.onnx", quantized_file(tmp_path, module, [normal(1, 3, 224, 224)])
    monkeypatch.setattr(int8, "installed_binders", dict)
    monkeypatch.setattr(int8, "meaning", lambda file, x: [1.1 * meaning(file, x)[0]])
    with pytest.raises(AssertionError, match=r"our error is 9\.1%"):
        int8.measure("ResNet-50", files, 1, False)


@pytest.mark.long
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_pretrained_resnet_50_gives_onnx_runtimes_classes(form, device, tmp_path):
    from skimage import data
    from transformers import ResNetForImageClassification

    from examples.classify import assets

    try:
        module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False).eval()
    except OSError as error:
        pytest.skip(f"the weights cannot be fetched: {error}")
    photographs = [
        assets.load_image(Path(data.data_dir, name)) for name in ("chelsea.png", "coffee.png", "rocket.jpg")
    ]
    model = load(file := quantized_file(tmp_path, module, photographs, form), device)
    classes = [int(model.run(None, {"x": x})[0].argmax()) for x in photographs]
    assert classes == [meaning(file, x)[0].argmax() for x in photographs]
    assert "cat" in module.config.id2label[classes[0]]
    assert runtimes(model) == "c"
    assert "runs in floats" not in model.explain()


class Exported(nn.Module):
    """Calls the operators that PyTorch's export flow writes."""

    def __init__(self, high=255):
        super().__init__()
        self.high = high
        self.register_buffer("w", torch.randint(-127, 128, (8, 8, 3, 3), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(8) / 900 + 0.001)
        self.register_buffer("points", torch.zeros(8, dtype=torch.int64))

    def forward(self, x):
        w = DECOMPOSED.dequantize_per_channel.default(
            self.w, self.scales, self.points, 0, -128, 127, torch.int8
        )
        for encoding in ((0.031, 60, 0, self.high, torch.uint8), (0.047, -100, -128, 127, torch.int8)):
            integers = DECOMPOSED.quantize_per_tensor.default(x, *encoding)
            x = DECOMPOSED.dequantize_per_tensor.default(integers, *encoding)
            x = (F.conv2d(x, w, padding=1) + x).relu()
        return x, integers


@pytest.mark.parametrize("high", [255, 127])
def test_freeze_and_the_backend_keep_pytorchs_quantized_operators_in_integers(high, device):
    torch.manual_seed(0)
    tracer, own = fx.Tracer(), engine(selection="heuristic")
    tracer.proxy_buffer_attributes = True
    model = fx.GraphModule(root := Exported(high).to(device), tracer.trace(root))
    frozen = cet.freeze(model, torch.randn(2, 8, 9, 9).to(device), own)
    assert cet.explain(frozen).count("conv uint8") == 2
    compiled = torch.compile(model, backend="convengine", options={"engine": own})
    x = torch.randn(1, 8, 6, 11).to(device)
    with torch.no_grad():
        for each in (frozen, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)), compiled):
            for found, expected in zip(each(x), model(x), strict=True):
                assert found.dtype == expected.dtype
                assert_near(found.float().cpu().numpy(), expected.float().cpu().numpy())
    assert (own.stats().unfused, own.stats().dequantized) == (0, 0)


@pytest.mark.long
def test_a_model_from_torchao_is_frozen_in_integers():
    """In a process of its own, since transformers would take torchao up wherever it finds it."""
    if not (folder := Path(sys.prefix, "quantizers")).exists():
        pytest.skip("needs torchao, which `make test-long` installs")
    code = """
        import torch
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
        from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
        import convengine.torch as cet
        from benchmarks.export import seeded

        x = torch.randn(2, 3, 64, 64)
        quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
        model = prepare_pt2e(torch.export.export(seeded("ResNet-50"), (x,)).module(), quantizer)
        model(x)
        frozen = cet.freeze(model := convert_pt2e(model), x)
        print(cet.explain(frozen).count("conv uint8"), float((frozen(x) - model(x)).norm() / model(x).norm()))
    """
    layers, error = run_python(code, env={"PYTHONPATH": str(folder)}).split()[-2:]
    assert int(layers) == 54
    assert float(error) < 0.03
