"""Quantized problems with seeded tensors, their exact results on PyTorch, and small quantized graphs."""

import numpy as np
import torch
from hypothesis import strategies as st

import convengine as ce
from convengine.ir.notation import parse_problem
from convengine_simd import builds
from convengine_simd.backend import SimdBackend
from convengine_simd.integer.offers import extensions_of
from tests.strategies import lines, one_of, spelt
from tests.support import ACTIVATIONS, Case, _forward, arguments_of

# Each instruction set alone, and with all its extensions.
BACKENDS = {
    "+".join((name, *extensions)): SimdBackend(name, extensions)
    for name in builds.usable_instruction_sets()
    for extensions in ((), tuple(extensions_of(name)))
}


def snapped(values, encoding):
    low, high = encoding.bounds
    return ((values / encoding.scale).round() + encoding.zero_point).clamp(low, high)


class QuantizedCase(Case):
    """Its weights' scales keep most results off the ends of their range."""

    def __init__(self, line, device="cpu", seed=0):
        self.problem = problem = parse_problem(line, device)
        encodings, generator = problem.encodings, torch.Generator().manual_seed(seed)
        size = 40 * (encodings.sums or encodings.y or encodings.x).scale
        self.tensors = {}
        for role, spec in problem.tensors.items():
            count = spec.span_bytes // spec.dtype.itemsize
            if spec.dtype.is_integer:
                low, high = encodings.weight_bounds if role == "w" else encodings.by_role[role].bounds
                values = torch.randint(low, high + 1, (count,), generator=generator)
            elif role == "w_scale":
                usual = 100 * 74 * max(problem.terms, 1) ** 0.5 * encodings.x.scale
                values = (torch.rand(count, generator=generator) + 0.5) * size / usual
            else:
                values = torch.randn(count, generator=generator) * (size if role != "slope" else 1)
            self.tensors[role] = values.to(device, getattr(torch, spec.dtype)).as_strided(
                spec.shape, spec.strides
            )
        self.out = self.tensors.pop("y")
        self.operands = [self.tensors["x"], self.tensors["w"]]

    @property
    def arguments(self):
        encodings, scales = self.problem.encodings, self.tensors["w_scale"].cpu().numpy()
        side = encodings.side_input
        quantization = ce.Quantization(encodings.x[:2], scales, encodings.y, side and side[:2])
        return arguments_of(self.problem) | self.extras | {"out": self.out, "quantization": quantization}

    def run(self, engine):
        return getattr(engine, self.problem.kind)(*self._operands(engine), **self.arguments)

    def truth(self):
        """In float64, which holds the sums exactly."""
        problem, epilogue, encodings = self.problem, self.problem.epilogue, self.problem.encodings
        given = {role: tensor.cpu().double() for role, tensor in self.tensors.items()}
        by_channel = -1, *[1] * len(problem.axes)
        y = _forward(problem, given["x"] - encodings.x.zero_point, given["w"])
        y = y * given["w_scale"].reshape(by_channel) * encodings.x.scale * epilogue.conv_scale
        y = y + given["bias"].reshape(by_channel) if epilogue.bias else y
        if sums := encodings.sums:
            y = (snapped(y, sums) - sums.zero_point) * sums.scale
        if table := encodings.table:
            picks = (y / sums.scale).round().long() + sums.unsigned.zero_point
            y = (torch.tensor([*encodings.entries]).double()[picks] - table.unsigned.zero_point) * table.scale
        if epilogue.side_input:
            scale, zero_point, *_ = encodings.side_input or (1, 0)
            y = y + (given["side_input"] - zero_point) * scale * epilogue.side_input_scale
        if epilogue.slope:
            y = torch.nn.functional.prelu(y, given["slope"])
        else:
            y = ACTIVATIONS[epilogue.activation](y, epilogue.alpha, epilogue.beta)
        return snapped(y, encodings.y) if encodings.y else y

    def check(self, result, precision="standard"):
        """Only a value that lies at a tie may differ, so nearly all must be equal."""
        expected = self.truth()
        assert (result.shape, result.dtype) == (expected.shape, self.out.dtype)
        gaps = (result.cpu().double() - expected).abs()
        if self.problem.encodings.y:
            assert gaps.max() <= 1 + bool(self.problem.encodings.sums)
            assert gaps.sum() <= 2 + gaps.numel() / 500
        else:
            far = gaps > 5e-5 * max(expected.abs().max(), self.problem.encodings.x.scale)
            assert far.sum() <= bool(self.problem.encodings.sums) * (1 + gaps.numel() / 500)


@st.composite
def _encoding(draw, dtype):
    """Two scales are equal or have no simple ratio, which would put many values at ties."""
    low = -128 * (dtype == "int8")
    return f"{dtype}:{draw(one_of(0.0213717, 0.125, 0.731593))}:{low + draw(one_of(0, 255, 128, 3, 77))}"


@st.composite
def quantized_lines(draw, for_graphs=True):
    """A forward problem of `lines` in integers, mostly with its channels last."""
    problem = parse_problem(draw(lines(may_reverse=False).filter(lambda line: "backward" not in line)))
    kept = (
        "stride",
        "padding",
        "output_padding",
        "dilation",
        "groups",
        "activation",
        "alpha",
        "beta",
        "prepacked",
    )
    words = [word for word in str(problem).split()[2:] if word.partition("=")[0] in kept]
    dtypes = one_of("uint8", "uint8", "int8")
    words += (dtype := draw(dtypes)), f"x_encoding={draw(_encoding(dtype))}", draw(one_of("", "bias"))
    shape, (n, c, *extents) = spelt(problem.x.shape), problem.x.shape
    gaps = ce.backend.Layout.CHANNELS_LAST.strides((n, c + 5, *(extent + 1 for extent in extents)))
    words += f"x={shape}{draw(one_of('', '', '/' + spelt(gaps, ',')))}", f"w={spelt(problem.w.shape)}"
    words += draw(one_of("channels_last", "channels_last", "")), draw(one_of("", "", "conv_scale=-0.75"))
    words += [f"y_encoding={draw(_encoding(draw(dtypes)))}"] * draw(one_of(1, 1, 1, 0))
    words += ["side_input"] * (has_side := draw(st.booleans()))
    words += [f"side_input_encoding={draw(_encoding(draw(dtypes)))}"] * (has_side and draw(one_of(1, 1, 0)))
    rounding = draw(_encoding("uint8"))
    words += [f"{role}_encoding={rounding}" for role in ("sums", "table")][
        : for_graphs and draw(one_of(0, 0, 0, 1, 2))
    ]
    return " ".join(filter(None, (problem.kind, *words)))


def excited(blocks, x, hidden):
    """x after a squeeze-and-excite block, whose activations are rounded before, after or both."""
    graph, y = blocks.graph, blocks.rounded(blocks.graph.reduce(x, "mean", (2, 3)))
    for outputs, names in ((hidden, ("relu", "silu")), (x.shape[1], ("sigmoid", "hardsigmoid"))):
        y = blocks.conv(y, outputs, 1)
        y = blocks.rounded(graph.activation(blocks.pick(y, blocks.rounded(y)), blocks.pick(*names)))
    return graph.elementwise("multiply", x, y)


class QuantizedGraph:
    """A seeded graph of the blocks that quantizers write, on the input "x"."""

    weight_ends = 128, 128, 128, 200  # The last is too large for int8.

    def __init__(self, seed):
        self.rng, self.graph = np.random.default_rng(seed), ce.Graph()
        self.nodes = [self.rounded(self.graph.input("x", ("n", self.pick(3, 8, 20, 70), "h", "w")))]
        blocks = [getattr(self, name) for name in dir(self) if name.startswith("add_")] + [self.add_conv] * 3
        for _ in range(self.rng.integers(3, 9)):
            y = self.pick(*blocks)(self.pick(self.nodes[-1], self.nodes[-1], self.pick(*self.nodes)))
            self.nodes.append(self.rounded(y) if self.pick(1, 1, 1, 0) else y)
        self.graph.output("y", self.nodes[-1])
        self.graph.output("other", self.pick(*self.nodes))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def feeds(self):
        shape = self.pick(1, 2), self.nodes[0].shape[1], self.pick(5, 8), self.pick(4, 9)
        return {"x": self.rng.standard_normal(shape).astype(np.float32)}

    def rounded(self, x):
        """Its scales have no simple ratios, so that few values lie at ties."""
        dtype, point = self.pick(("uint8", 128), ("uint8", 101), ("uint8", 0), ("int8", -9))
        encoding = self.rng.uniform(0.02, 0.05), point, dtype
        return self.graph.dequantize(self.graph.quantize(x, *encoding), *encoding)

    def conv(self, x, outputs, taps=3, groups=1, function="conv", **geometry):
        shape = (outputs, x.shape[1] // groups) if function == "conv" else (x.shape[1], outputs)
        w = self.rng.integers(-127, self.pick(*self.weight_ends), (*shape, taps, taps))
        scales = self.rng.uniform(0.5, 1.5, outputs) / (74 * taps * (x.shape[1] / groups) ** 0.5)
        arguments = {"padding": taps // 2, "groups": groups, "w_scale": scales} | geometry
        return getattr(self.graph, function)(x, w, self.rng.standard_normal(outputs) / 2, **arguments)

    def add_conv(self, x):
        y = self.conv(x, self.pick(8, 24, 65), self.pick(1, 3), stride=self.pick(1, 1, 2))
        return self.pick(y, self.graph.activation(y, self.pick("relu", "relu6", "hardswish")))

    def add_deconv(self, x):
        return self.conv(x, 8, function="deconv", stride=2)

    def add_depthwise(self, x):
        return self.conv(self.graph.pad(x, [0, 0, (0, 1), (1, 0)]), x.shape[1], groups=x.shape[1])

    def add_residual(self, x):
        y = self.conv(x, x.shape[1])
        return self.graph.activation(self.graph.elementwise("add", self.pick(y, self.rounded(y)), x), "relu")

    def add_activation(self, x):
        gate = self.rounded(self.graph.activation(x, self.pick("sigmoid", "hardsigmoid", "leaky_relu")))
        return self.graph.elementwise("multiply", x, gate)

    def add_activated_conv(self, x):
        y = self.rounded(self.conv(x, x.shape[1], self.pick(1, 3), self.pick(1, x.shape[1])))
        y = self.add_activation(y)
        return self.pick(y, self.graph.elementwise("add", self.rounded(y), x))

    def add_gate(self, x):
        means = self.rounded(self.graph.reduce(x, self.pick("mean", "max", "l2"), (2, 3)))
        gate = self.graph.activation(self.conv(means, x.shape[1], 1), "sigmoid")
        return self.graph.elementwise("multiply", x, self.rounded(gate))

    def add_excite(self, x):
        return excited(self, x, self.pick(4, 19))

    def add_concat(self, x):
        half = self.graph.slice(x, 1, 0, self.pick(None, 2))
        return self.graph.concat([half, self.pick(x, self.rounded(self.conv(x, 16, 1)))])

    def add_pool(self, x):
        return self.graph.pool(x, self.pick("max", "mean"), 3, stride=self.pick(1, 2), padding=1)

    def add_resize(self, x):
        return self.graph.resize(x, scales=(1, 1, 2, 1), interpolation=self.pick("floor", "linear"))

    def add_norm(self, x):
        mean, variance = self.rng.uniform(0.5, 1, (2, x.shape[1]))
        return self.pick(self.graph.batch_norm(x, mean, variance), self.graph.softmax(x, 1))

    def add_shuffle(self, x):
        return self.graph.channel_shuffle(x, 2 - x.shape[1] % 2)
