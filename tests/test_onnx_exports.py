"""Models as PyTorch's exporters write them, with dynamic axes."""

import io
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.onnx_models import assert_agrees, load, model_of, node, runtimes
from tests.support import normal


class Block(nn.Module):
    """A function of a convolution's result, of the input, and of some more modules."""

    def __init__(self, function, *modules):
        super().__init__()
        self.conv, self.function, self.more = nn.Conv2d(4, 8, 3, padding=1), function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(self.conv(x), x, *self.more)


def same_padded(y, x, conv):
    """As timm pads for TensorFlow's weights."""
    h, w = (
        torch.clamp(((n / 2).ceil().long() - 1) * 2 + 3 - n, min=0) for n in map(torch.as_tensor, y.shape[2:])
    )
    return conv(F.pad(y, (w // 2, w - w // 2, h // 2, h - h // 2)))


def shuffled(y, x):
    n, c, h, w = y.shape
    one, other = y.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w).chunk(2, 1)
    return one * other.sigmoid()


def excited(y, x, linear):
    return y * F.hardsigmoid(linear(y.mean((2, 3))))[..., None, None].expand_as(y)


def block(name):
    torch.manual_seed(0)
    linear, strided = nn.Linear(8, 8), nn.Conv2d(8, 8, 3, 2)
    return {
        "classifier": lambda: Block(
            lambda y, x, norm, fc: fc(F.adaptive_avg_pool2d(F.relu6(norm(y.relu())), 1).flatten(1)).softmax(
                1
            ),
            nn.BatchNorm2d(8),
            linear,
        ),
        "excitation": lambda: Block(excited, linear),
        "shuffle": lambda: Block(shuffled),
        "convnext": lambda: Block(
            lambda y, x, norm, fc: y + F.gelu(fc(norm(y.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2),
            nn.LayerNorm(8),
            linear,
        ),
        "group norm": lambda: Block(lambda y, x, norm: F.silu(norm(y)), nn.GroupNorm(2, 8)),
        "neck": lambda: Block(
            lambda y, x: (y + F.interpolate(F.max_pool2d(y, 3, 2, 1), size=y.shape[2:]), F.avg_pool2d(y, 2))
        ),
        "upsampling": lambda: Block(
            lambda y, x, up: torch.cat([F.interpolate(x, scale_factor=2.0, mode="bilinear"), up(y)], 1),
            nn.ConvTranspose2d(8, 2, 4, 2, 1),
        ),
        "odd scale": lambda: Block(
            lambda y, x: F.interpolate(y, scale_factor=1.5, mode="bilinear", align_corners=True)
        ),
        "pixels": lambda: Block(
            lambda y, x, act: F.pixel_shuffle(act(F.pad(y, (1, 2, 2, 1), mode="reflect")), 2), nn.PReLU(8)
        ),
        "same padding": lambda: Block(same_padded, strided),
        "crop": lambda: Block(
            lambda y, x, conv: y[..., : (z := conv(y)).shape[2], : z.shape[3]] + z, strided
        ),
        "zeros": lambda: Block(
            lambda y, x: (torch.zeros_like(y) + y.flip(1), torch.cat([y, torch.ones_like(x)], 1))
        ),
        "weight norm": lambda: Block(
            lambda y, x, conv: conv(y), nn.utils.parametrizations.weight_norm(strided)
        ),
        "select": lambda: Block(lambda y, x: y[:, 1] - y[:, :, -1].amax(1, keepdim=True)),
    }[name]().eval()


NAMES = [
    *("classifier", "excitation", "shuffle", "convnext", "group norm", "neck", "upsampling", "odd scale"),
    *("pixels", "same padding", "crop", "zeros", "weight norm", "select"),
]


def check(module, source, shapes=((2, 4, 12, 10), (3, 4, 9, 15))):
    model = load(source)
    assert runtimes(model) == "c", model.explain()
    for shape in shapes:
        with torch.no_grad():
            expected = module(x := torch.from_numpy(normal(*shape)))
        expected = [expected] if isinstance(expected, torch.Tensor) else list(expected)
        torch.testing.assert_close(model.run(None, {"x": x}), expected, rtol=1e-4, atol=1e-4)


def traced(module, x, opset, **options):
    file, axes = io.BytesIO(), {"x": {0: "n", 2: "h", 3: "w"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (x,),
            file,
            input_names=["x"],
            dynamic_axes=axes,
            opset_version=opset,
            dynamo=False,
            **options,
        )
    return file.getvalue()


@pytest.mark.parametrize(
    "opset", [11, 17, 20, *(pytest.param(n, marks=pytest.mark.long) for n in (12, 13, 14, 15, 16, 18, 19))]
)
@pytest.mark.parametrize("name", NAMES)
def test_a_traced_block_is_all_ours(name, opset):
    module = block(name)
    check(module, traced(module, torch.ones(2, 4, 12, 10), opset, do_constant_folding=opset != 20))


@pytest.mark.parametrize("opset", [9, 10])
@pytest.mark.parametrize("name", ["classifier", "convnext", "group norm", "weight norm"])
def test_a_block_in_an_old_opset_is_all_ours(name, opset):
    module = block(name)
    check(module, traced(module, torch.ones(2, 4, 12, 10), opset))


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in NAMES if name != "same padding"])
def test_a_block_from_the_dynamo_exporter_is_all_ours(name, tmp_path):
    pytest.importorskip("onnxscript")
    module, axes = block(name), dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    with warnings.catch_warnings(action="ignore"):
        x, path = torch.ones(2, 4, 12, 10), tmp_path / "model.onnx"
        torch.onnx.export(module, (x,), path, input_names=["x"], dynamic_shapes=[axes], dynamo=True)
    check(module, path)


def test_the_dynamo_exporters_ways_with_shapes_are_ours():
    """It slices a Shape by attributes, computes on scalars, and reshapes with allowzero."""
    nodes = [
        node("Conv", "x,w", "a"),
        node("Shape", "x", "n", start=0, end=1),
        node("Shape", "a", "height", start=2, end=3),
        node("Squeeze", "height", "h"),
        node("Mod", "h,two", "odd"),
        node("Sub", "h,odd", "even"),
        node("Reshape", "even,rest", "end", allowzero=1),
        node("Slice", "a,zero,end,axis", "cut"),
        node("Split", "cut", "top,bottom", axis=2, num_outputs=2),
        node("CastLike", "two,top", "factor"),
        node("Mul", "bottom,factor", "scaled"),
        node("Add", "top,scaled", "sum"),
        node("ReduceMean", "sum,axis", "mean", keepdims=1, noop_with_empty_axes=0),
        node("Concat", "n,rest", "rows", axis=0),
        node("Reshape", "mean,rows", "y", allowzero=1),
    ]
    constants = {"w": normal(2, 4, 1, 1), "two": 2, "rest": [-1], "zero": [0], "axis": [2]}
    proto = model_of(nodes, {"x": ["n", 4, "h", "w"]}, "y", constants, opset=20)
    assert_agrees(proto, {"x": normal(1, 4, 6, 3)}, {"x": normal(2, 4, 9, 5)})


def test_arithmetic_on_extents_rounds_as_onnx_does():
    nodes = [
        node("Shape", "x", "s"),
        node("Sub", "five,s", "d"),
        node("Div", "d,two", "q"),
        node("Mod", "d,two", "m"),
    ]
    nodes += [
        node("Cast", "s", "f", to=1),
        node("Mul", "f,k", "g"),
        node("Ceil", "g", "c"),
        node("Less", "d,two", "l"),
    ]
    nodes += [node("Where", "l,q,m", "y"), node("ReduceProd", "s", "p"), node("Cast", "c", "i", to=7)]
    proto = model_of(nodes, {"x": ["a", "b"]}, "q,m,y,p,i", {"five": 5, "two": 2, "k": np.float32(0.7)})
    assert_agrees(proto, *({"x": normal(*shape)} for shape in ((1, 8), (10, 5), (4, 12))), stages="")


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_are_clamped_as_onnx_does(step):
    bounds = [(start, end) for start in (-99, -2, 1, 99) for end in (-(2**63), -99, -1, 3, 99)]
    constants = {f"k{n}": [n] for n in {step, 0, *np.ravel(bounds).tolist()}}
    nodes = [node("Slice", f"x,k{a},k{b},k0,k{step}", f"y{i}") for i, (a, b) in enumerate(bounds)]
    proto = model_of(nodes, {"x": ["n"]}, ",".join(each.output[0] for each in nodes), constants)
    assert_agrees(proto, {"x": normal(1)}, {"x": normal(7)})


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, [node("Upsample", "x", "y", scales=[1.0, 1.0, 2.0, 3.0])]),
        (9, [node("Upsample", "x,scales", "y", mode="linear")]),
        (10, [node("Resize", "x,scales", "y")]),
        (9, [node("Slice", "x", "y", starts=[1], ends=[-1], axes=[2])]),
        (
            10,
            [
                node("Pad", "x", "p", pads=[0, 0, 1, -1, 0, 0, 0, 2], value=3.0),
                node("Clip", "p", "y", max=1.0),
            ],
        ),
        (11, [node("Softmax", "x", "y")]),
        (11, [node("Split", "x", "y,z", split=[1, 3], axis=1)]),
        (11, [node("Unsqueeze", "x", "u", axes=[0, -1]), node("ReduceSum", "u", "y", axes=[2], keepdims=0)]),
        (18, [node("GroupNormalization", "x,pair,pair", "y", num_groups=2)]),
    ],
    ids=lambda each: each if isinstance(each, int) else each[0].op_type,
)
def test_an_operators_older_forms_keep_their_meaning(opset, nodes):
    constants = {"scales": np.float32([1, 1, 2, 1.5]), "pair": normal(2)}
    proto = model_of(nodes, {"x": ["n", 4, "h", "w"]}, "y", constants, opset)
    if nodes[0].op_type != "GroupNormalization":
        assert_agrees(proto, {"x": normal(2, 4, 5, 6)})
        return
    x, pair = torch.from_numpy(normal(2, 4, 5, 6)), torch.from_numpy(normal(2)).repeat_interleave(2)
    torch.testing.assert_close(load(proto).run(None, {"x": x})[0], F.group_norm(x, 2, pair, pair))


def test_float64_stays_float64():
    module = block("convnext").double()
    (y,) = load(traced(module, x := torch.randn(2, 4, 6, 5, dtype=torch.float64), 20)).run(None, {"x": x})
    torch.testing.assert_close(y, module(x).detach(), rtol=1e-7, atol=1e-7)


@pytest.mark.long
def test_pretrained_resnet_50_gives_pytorchs_top_five_classes():
    from transformers import ResNetForImageClassification

    from examples.classify import assets

    try:
        module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False).eval()
    except OSError as error:
        pytest.skip(f"the weights cannot be fetched: {error}")
    x = torch.from_numpy(assets.load_image(assets.sample_photograph()))
    model = load(traced(module, x, 17))
    (logits,), (expected,) = model.run(None, {"x": x}), module(x)
    assert runtimes(model) == "c"
    assert logits.topk(5).indices.tolist() == expected.topk(5).indices.tolist()
    assert "cat" in module.config.id2label[int(logits.argmax())]
    torch.testing.assert_close(logits, expected.detach(), rtol=1e-3, atol=1e-3)
