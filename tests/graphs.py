"""Small graphs for the tests, and seeded random ones."""

import functools

import numpy as np

import convengine as ce
from convengine.graph.compiled import CompiledGraph
from convengine.graph.nodes import Network
from tests.support import engine

ACTIVATIONS = "relu", "leaky_relu", "silu", "hardswish", "gelu", "tanh", "mish", "clip"


@functools.cache
def untimed():
    return engine(selection="heuristic")


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def graph_of(make, dtype="float32", **shapes):
    graph = ce.Graph(dtype)
    graph.output("y", make(graph, *(graph.input(name, shape) for name, shape in shapes.items())))
    return graph


def network_of(graph):
    return Network(graph._outputs, graph._dtype, graph._integers)


def compiled_with(graph, passes, device="cpu", engine=None):
    return CompiledGraph(network_of(graph), graph._inputs, engine or untimed(), device, passes)


class RandomGraph:
    """Grows from the input "x", whose batch and spatial extents are open. Any node may be read again."""

    def __init__(self, seed, dtype="float64"):
        self.rng = rng = np.random.default_rng(seed)
        self.graph = graph = ce.Graph(dtype)
        self.axes, self.channels = self.pick(1, 2, 2, 2, 3), self.pick(3, 4, 8, 18)
        self.nodes = [graph.input("x", ("n", self.channels, *"abc"[: self.axes]))]
        growths = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        growths += [self.add_conv, self.add_activation, self.add_affine, self.add_sum] * 3
        for _ in range(rng.integers(6, 22)):
            x = self.nodes[-1] if rng.random() < 0.8 else self.pick(*self.nodes)
            self.nodes.append(self.pick(*growths)(graph, x, x.shape[1]))
        for index, node in enumerate(
            [self.nodes[-1], *(self.pick(*self.nodes) for _ in range(self.pick(0, 1, 2)))]
        ):
            graph.output(f"y{index}", node)

    def feeds(self):
        shape = self.pick(1, 2, 3), self.channels, *self.rng.integers(3, 13 - 2 * self.axes, self.axes)
        return {"x": self.rng.standard_normal(shape).astype(self.graph._dtype.numpy)}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weights(self, *shape):
        return self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    def by_channel(self, channels):
        return self.rng.uniform(0.5, 1.5, (channels, *[1] * self.axes)) * self.pick(1, -1)

    def like(self, x, skipped=()):
        def kept(node):
            return [extent for axis, extent in enumerate(node.shape) if axis not in skipped]

        return self.pick(*(node for node in self.nodes if kept(node) == kept(x)))

    def add_conv(self, g, x, c):
        taps, groups = self.pick(1, 3), self.pick(1, 1, c)
        outputs = c if groups > 1 else self.pick(c, c, 4, 20)
        w, bias = (
            self.weights(outputs, c // groups, *[taps] * self.axes),
            self.pick(None, self.weights(outputs)),
        )
        return g.conv(
            x, w, bias, padding=self.pick("same", taps // 2), stride=self.pick(1, 1, 1, 2), groups=groups
        )

    def add_deconv(self, g, x, c):
        groups = self.pick(1, 2 - c % 2)
        return g.deconv(x, self.weights(c, 4, *[3] * self.axes), padding=1, groups=groups)

    def add_padded_conv(self, g, x, c):
        pads = [0, 0, *(self.pick((1, 1), (0, 2), (2, 0)) for _ in range(self.axes))]
        x = g.pad(x, pads, self.pick("constant", "constant", "edge"), self.pick(0, 0, 1))
        if self.pick(True, False):
            x = g.pad(x, [0, 0, *[(-1, 1)] * self.axes])
        return g.conv(x, self.weights(c, c, *[3] * self.axes), padding=self.pick(0, 0, 1))

    def add_activation(self, g, x, c):
        return g.activation(x, self.pick(*ACTIVATIONS))

    def add_spelt_activation(self, g, x, c):
        gate = g.activation(x, self.pick("sigmoid", "hardsigmoid", "tanh"))
        return g.elementwise("multiply", *self.pick((x, gate), (gate, x)))

    def add_prelu(self, g, x, c):
        return g.prelu(x, self.pick(self.by_channel(c), 0.2))

    def add_affine(self, g, x, c):
        constant = self.pick(self.by_channel(c), 0.75, g.elementwise("abs", self.by_channel(c)))
        function = self.pick("add", "subtract", "multiply", "divide")
        return g.elementwise(function, *(x, constant)[:: 1 if function == "divide" else self.pick(1, -1)])

    def add_sum(self, g, x, c):
        return g.elementwise(
            self.pick("add", "add", "subtract", "maximum"), *(x, self.like(x))[:: self.pick(1, -1)]
        )

    def add_gate(self, g, x, c):
        mean = g.reduce(x, "mean", list(range(2, 2 + self.axes)), keepdims=False)
        gate = g.activation(g.linear(mean, self.weights(c, c)), "sigmoid")
        return g.elementwise("multiply", x, g.reshape(gate, (x.shape[0], c, *[1] * self.axes)))

    def add_group_norm(self, g, x, c):
        return g.group_norm(x, self.pick(1, 2 - c % 2), self.weights(c), self.weights(c), epsilon=0.1)

    def add_mixer(self, g, x, c):
        rows = g.layer_norm(g.transpose(x, (0, *range(2, 2 + self.axes), 1)), epsilon=0.1)
        rows = g.linear(g.elementwise("multiply", rows, self.weights(c)), self.weights(c, c))
        rows = g.activation(g.elementwise("add", rows, self.weights(c)), "gelu")
        return g.transpose(rows, (0, 1 + self.axes, *range(1, 1 + self.axes)))

    def add_softmax(self, g, x, c):
        return g.softmax(x, self.pick(1, -1))

    def add_concat(self, g, x, c):
        axis = self.pick(1, 1, 1, 2)
        parts = [x, *(self.like(x, [axis]) for _ in range(self.pick(0, 1, 2)))]
        return g.concat(parts[:: self.pick(1, -1)], axis) if c < 40 else x

    def add_dense_block(self, g, x, c):
        parts = [x]
        for _ in range(3):
            seen = g.activation(g.concat(parts), "relu")
            parts.append(g.conv(seen, self.weights(2, seen.shape[1], *[1] * self.axes)))
        return g.concat(parts)

    def add_slice(self, g, x, c):
        return g.slice(x, 1, c // 2) if self.pick(True, False) else g.slice(x, -1, step=self.pick(-1, 2))

    def add_shuffle(self, g, x, c):
        return g.channel_shuffle(x, 2 - c % 2)

    def add_transpose(self, g, x, c):
        return g.transpose(x, (0, 1, *range(1 + self.axes, 1, -1)))

    def add_flattening(self, g, x, c):
        rows = g.reshape(x, (x.shape[0], -1))
        return g.reshape(self.pick(rows, g.activation(rows, "tanh")), x.shape)

    def add_pool(self, g, x, c):
        return g.pool(x, self.pick("max", "mean"), 3, stride=self.pick(1, 2), padding=1)

    def add_upsampled_conv(self, g, x, c):
        doubled = g.resize(
            x, scales=(1, 1, *[2] * self.axes), interpolation="floor", coordinates="asymmetric"
        )
        return g.pool(g.conv(doubled, self.weights(4, c, *[3] * self.axes), padding=1), "mean", 2)

    def add_resize(self, g, x, c):
        shape = *x.shape[:2], *self.pick(*self.nodes).shape[2:]
        return g.resize(x, shape, interpolation=self.pick("linear", "floor"))
