"""Makes layers of the convolutions that are next to layers, with their residuals."""

from __future__ import annotations

from typing import Any

from torch import fx

from convengine.engine import Engine
from convengine.errors import UnsupportedError
from convengine.torch.arguments import find_geometry
from convengine.torch.capture.calls import argument, example, label_of, name_of
from convengine.torch.capture.trained.nodes import (
    is_residual,
    layer_of,
    mark,
    on_gpu,
    paste_definition,
    put_layer,
    require_kernels,
    summand_of,
)
from convengine.torch.passes import Geometry
from convengine.torch.training.convolutions import Convolution, doubling_weights
from convengine.torch.training.pooling import Upsampling


def replace_convolution(node: fx.Node, engine: Engine | None) -> list[str]:
    """Replaces the node if it suits, and returns the layer's name if that is more than a convolution."""
    if not (geometry := _geometry(node)):
        return []
    operands: Any = node.args[2:5]
    (x, w, _), chain, names = operands, [node], [label_of(node)]
    if (residual := summand_of(node)) and is_residual(residual, node):
        chain, names, operands = [node, *node.users], [*names, "add"], (*operands, residual)
    if deconv := _doubling(x, w, geometry):
        with node.graph.inserting_before(x):
            weights = mark(node.graph.call_function(doubling_weights, (w,)), example(w))
        source, upsampled = x.args[0], _restored(x)
        chain, names, geometry = [upsampled, *chain], ["upsampling", *names], deconv
        operands = source, weights, *operands[2:]
    elif padded := _padded(x, geometry):
        chain, names, geometry, operands = [x, *chain], ["pad", *names], padded, (x.args[0], *operands[1:])
    put_layer(Convolution(geometry, engine), operands, chain, chain[-1], example(chain[-1]))
    return [f"{' + '.join(names)} ({node.name})"] * (len(names) > 1)


def _geometry(node: fx.Node) -> Geometry | None:
    """That of a convolution that is to be a layer."""
    args: Any = node.args
    is_deconv, axes, x, w, _, steps, _ = args
    try:
        require_kernels(node)
    except UnsupportedError:
        return None
    sources = x.all_input_nodes if name_of(x) == "pad" else [x]
    taps = example(w).shape[2:]
    is_plain = example(x).dim() == axes + 2 and all(type(each) is int for each in taps)
    return (
        find_geometry(is_deconv, taps, *steps)
        if is_plain and any(map(layer_of, (*sources, *node.users)))
        else None
    )


def _doubling(x: fx.Node, w: fx.Node, geometry: Geometry) -> Geometry | None:
    """The deconv that does both a doubling and the 3x3 conv after it, with 4 products in place of 9.

    On a CPU, Winograd's transform saves more.
    """
    is_doubling = isinstance(layer := layer_of(x), Upsampling) and layer.factors == (2, 2) and on_gpu(x)
    is_plain = geometry == Geometry(False, (1, 1), ((1, 1),) * 2, (0, 0), (1, 1), 1)
    fits = is_doubling and is_plain and list(x.users) == [x.next] and example(w).shape[2:] == (3, 3)
    return geometry._replace(is_deconv=True, stride=(2, 2)) if fits else None


def _padded(x: fx.Node, geometry: Geometry) -> Geometry | None:
    """The conv that also does the padding with zeros just before it, as models from TensorFlow have."""
    if name_of(x) != "pad" or geometry.is_deconv or list(x.users) != [x.next] or not x.args:
        return None
    ends, axes = argument(x, 1, "pad"), len(geometry.padding)
    has_zeros = argument(x, 2, "mode", "constant") == "constant" and argument(x, 3, "value") in (None, 0)
    if not (has_zeros and isinstance(ends, tuple | list) and len(ends) <= 2 * axes):
        return None
    if not all(type(end) is int and end >= 0 for end in ends):
        return None
    ends = [*ends, *[0] * (2 * axes - len(ends))]  # The last axis comes first.
    pairs = zip(geometry.padding, ends[-2::-2], ends[::-2], strict=True)
    return geometry._replace(padding=tuple((own[0] + before, own[1] + after) for own, before, after in pairs))


def _restored(layer: fx.Node) -> fx.Node:
    """Puts a layer's definition back in its place."""
    with layer.graph.inserting_before(layer):
        node = paste_definition(layer, layer.graph, lambda each: each)
    node.meta = {"example_value": example(layer)}
    layer.replace_all_uses_with(node)
    layer.graph.erase_node(layer)
    return node
