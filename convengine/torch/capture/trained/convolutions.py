"""Makes layers of the convolutions next to layers, with their residuals and autocast's casts."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import fx

from convengine.engine import Engine
from convengine.errors import UnsupportedError
from convengine.torch.arguments import find_geometry
from convengine.torch.capture.calls import example, label_of, name_of, records_gradient
from convengine.torch.capture.trained.nodes import (
    erase,
    is_layer,
    is_like,
    mark_layer,
    on_gpu,
    require_kernels,
    result_of,
    summand_of,
)
from convengine.torch.capture.trained.norms import activation_in
from convengine.torch.passes import Geometry
from convengine.torch.training.convolutions import ChannelsLastConv, doubling_weights
from convengine.torch.training.weights import SideStream, Weights

# The weights that are cast together get their gradients together. DistributedDataParallel's buckets are as
# large.
_GROUP_BYTES = 25 * 2**20
_WEIGHT_PLACES = 1, 2  # Among a layer's arguments.


def replace_convolutions(graph: fx.Graph, engine: Engine | None) -> list[str]:
    """Rewrites the graph, and returns the names of the layers that are more than a convolution."""
    names, layers = [], []
    for node in list(graph.nodes):
        if name_of(node) == "convolution" and records_gradient(node) and (geometry := _geometry(node)):
            layer, parts = _replace(node, geometry, engine)
            layers.append(layer)
            names += [f"{' + '.join(parts)} ({node.name})"] * (len(parts) > 1)
    layers = sorted(filter(on_gpu, layers))
    _cast_weights(layers)
    for layer in layers:
        for place in (0, *_WEIGHT_PLACES):
            _cast(layer, place)
    return names


def _geometry(node: fx.Node) -> Geometry | None:
    """That of a convolution that is to be a layer."""
    args: Any = node.args
    is_deconv, axes, x, w, _, steps, _ = args
    try:
        require_kernels(node)
    except UnsupportedError:
        return None
    source = x.args[0] if activation_in(x) else x
    is_next = any("norm" in user.meta for user in node.users) or (on_gpu(node) and is_layer(source))
    taps = example(w).shape[2:]
    is_plain = example(x).dim() == axes + 2 and all(type(each) is int for each in taps)
    return find_geometry(is_deconv, taps, *steps) if is_next and is_plain else None


def _replace(node: fx.Node, geometry: Geometry, engine: Engine | None) -> tuple[fx.Node, list[str]]:
    """The layer, and the names of its parts."""
    graph, value, chain, parts = node.graph, example(node), [node], [label_of(node)]
    operands: Any = node.args[2:5]
    x, w, _ = operands
    residual = summand_of(node) if on_gpu(node) else None
    if residual and is_like(residual, node) and example(residual).dtype is value.dtype:
        chain, parts, operands = [node, *node.users], [*parts, "add"], (*operands, residual)
    with graph.inserting_before(chain[-1]):
        if deconv := _doubling(x, w, geometry):
            weights = mark_layer(
                graph.call_function(doubling_weights, (w, value.dtype)), example(w).to(value.dtype)
            )
            chain, parts, geometry = [x, *chain], ["upsampling", *parts], deconv
            operands = x.args[0], weights, *operands[2:]
        conv = ChannelsLastConv(geometry, engine)
        layer = mark_layer(graph.call_function(conv.convolve, operands), example(chain[-1]))
    layer.meta["conv"] = conv
    erase(chain, layer)
    return layer, parts


def _doubling(x: Any, w: Any, geometry: Geometry) -> Geometry | None:
    """The deconv that does both a doubling and the 3x3 conv after it, with 4 products in place of 9."""
    is_private = x.meta.get("repeats") == (2, 2) and len(x.users) == 1 and x.next in x.users
    is_plain = geometry == Geometry(False, (1, 1), ((1, 1),) * 2, (0, 0), (1, 1), 1)
    fits = is_private and is_plain and example(w).shape[2:] == (3, 3)
    return geometry._replace(is_deconv=True, stride=(2, 2)) if fits else None


def _cast_weights(layers: list[fx.Node]) -> None:
    """Gives one node to each group of weights that are inputs of the graph, read only by these layers."""
    groups: dict[object, list[list[fx.Node]]] = defaultdict(lambda: [[]])
    for layer in layers:
        weights = _weights_of(layer)
        dtypes = {example(each).dtype for each in weights.values()}
        if len(dtypes) == 1 and all(_is_private(each) for each in weights.values()):
            own = groups[example(layer).device, example(layer).dtype, *dtypes]
            if sum(example(_weights_of(each)[1]).nbytes for each in own[-1]) >= _GROUP_BYTES:
                own.append([])
            own[-1].append(layer)
    for own in groups.values():
        device = example(own[0][0]).device
        side = SideStream(device) if device.type == "cuda" else None
        for group in own:
            _cast_together(group, side)


def _weights_of(layer: Any) -> dict[int, fx.Node]:
    return {place: layer.args[place] for place in _WEIGHT_PLACES if layer.args[place] is not None}


def _is_private(weight: fx.Node) -> bool:
    is_fixed = all(type(extent) is int for extent in example(weight).shape)
    return weight.op == "placeholder" and is_fixed and all("conv" in user.meta for user in weight.users)


def _cast_together(layers: list[fx.Node], side: SideStream | None) -> None:
    graph, dtype = layers[0].graph, example(layers[0]).dtype
    uses = [(layer, place, weight) for layer in layers for place, weight in _weights_of(layer).items()]
    with graph.inserting_before(layers[0]):
        call = mark_layer(
            graph.call_function(Weights(dtype, side).cast, tuple(weight for *_, weight in uses)), None
        )
    for index, (layer, place, weight) in enumerate(uses):
        layer.update_arg(place, result_of(call, index, example(weight).to(dtype)))
        layer.meta["conv"].side = side


def _cast(layer: fx.Node, place: int) -> None:
    operand: Any = layer.args[place]
    if operand is not None and example(operand).dtype is not (dtype := example(layer).dtype):
        with layer.graph.inserting_before(layer):
            cast = layer.graph.call_method("to", (operand, dtype))
        layer.update_arg(place, mark_layer(cast, example(operand).to(dtype)))
