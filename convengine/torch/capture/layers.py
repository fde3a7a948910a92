"""Fuses single convolutions that no graph can hold: signal filters, and those of 16 bits on a CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import fx

from convengine.engine import Engine
from convengine.errors import UnsupportedError
from convengine.graph import operations as ops
from convengine.graph.nodes import Network, Node
from convengine.graph.passes import optimised
from convengine.graph.passes.affines import fold_affines
from convengine.graph.passes.constants import fold_constants
from convengine.graph.passes.epilogues import fuse_epilogues
from convengine.ir.epilogue import Activation
from convengine.ir.problem import is_signal_filter
from convengine.torch.arguments import find_geometry
from convengine.torch.capture.calls import bases_of, example, is_pure, label_of, name_of
from convengine.torch.capture.constants import Constants
from convengine.torch.capture.runs import has_graphs
from convengine.torch.capture.sizes import symbol_inputs
from convengine.torch.capture.translator import Translator, require_translatable
from convengine.torch.frozen import FrozenConv
from convengine.torch.functional import DTYPES

_PASSES = fold_constants, fold_affines, fuse_epilogues
_SCALAR_COUNTS = {Activation.LEAKY_RELU: 1, Activation.ELU: 1, Activation.CLIP: 2}  # As PyTorch takes them.


def replace_layers(graph: fx.Graph, constants: Constants, engine: Engine | None) -> dict[str, FrozenConv]:
    """Rewrites the graph, and returns the fused layers by the names of what each stands for."""
    layers: dict[fx.Node, tuple[str, FrozenConv]] = {}
    for node in list(graph.nodes):
        if name_of(node) == "convolution" and _is_layer(node, constants, engine):
            with contextlib.suppress(UnsupportedError):
                call, name, layer = _replace(node, constants, engine, layers)
                layers[call] = name, layer
    return dict(layers.values())


def _is_layer(node: fx.Node, constants: Constants, engine: Engine | None) -> bool:
    args: Any = node.args
    is_deconv, axes, x, w, bias, steps, _ = args
    if not all(each in constants for each in (w, bias) if each is not None) or x in constants:
        return False
    geometry = find_geometry(is_deconv, example(w).shape[2:], *steps)
    if not geometry or example(x).dim() != axes + 2 or example(x).dtype not in DTYPES:
        return False
    # Without an engine, a signal filter has one of its own, which a graph could not use.
    is_filter = engine is None and is_signal_filter(example(x).shape, geometry.groups)
    return bool(is_filter) or (example(x).is_cpu and not has_graphs(example(x)))


def _replace(
    node: fx.Node, constants: Constants, engine: Engine | None, layers: Container[fx.Node]
) -> tuple[fx.Node, str, FrozenConv]:
    require_translatable(node)
    args: Any = node.args
    is_deconv, _, x, w, bias, steps, _ = args
    chain, probe, side_inputs = _longest_chain(node, constants, layers)
    weight, scale = constants.take(w), torch.tensor(probe.weights).flatten()
    scale, groups = scale.to(weight.device), steps[-1]
    by_group = scale.view(groups, *((1, -1) if is_deconv else (-1, 1)), *[1] * (weight.dim() - 2))
    weight.copy_((weight.unflatten(0, (groups, -1)) * by_group).flatten(0, 1))
    shift = None if probe.bias is None else torch.tensor(probe.bias, device=weight.device)
    if bias is not None:
        shift = constants.take(bias) * scale + (0 if shift is None else shift)
    shift = None if shift is None else shift.to(weight.dtype)
    layer = FrozenConv(is_deconv, weight, shift, steps, engine, weight.dim() > 3 or has_graphs(weight))
    if not all(each.isfinite().all() for each in layer.buffers()):
        raise UnsupportedError("its folded weights are not finite")
    if term := probe.activation:
        layer.activation = str(term.function)
        scalars = [term.alpha, term.beta][: _SCALAR_COUNTS.get(Activation(layer.activation), 0)]
        layer.alpha, layer.beta = (*scalars, None, None)[:2]
    with node.graph.inserting_after(chain[-1]):
        call = node.graph.call_function(layer.forward, (x, *side_inputs))
    call.meta = {"example_value": example(chain[-1]), "has_grad_mode": False, "is_new": True, "kind": "layer"}
    chain[-1].replace_all_uses_with(call)
    for each in reversed(chain):
        node.graph.erase_node(each)
    return (
        call,
        " + ".join([label_of(node), *(name_of(each) for each in chain[1:])]) + f" ({node.name})",
        layer,
    )


def _longest_chain(
    conv: fx.Node, constants: Constants, layers: Container[fx.Node]
) -> tuple[list[fx.Node], ops.Conv, list[fx.Node]]:
    """The nodes that fuse with a convolution, the probe that they leave, and its side input.

    The probe multiplies each channel by 1. So the graph's own passes leave the scale in its weights.
    """
    translator = Translator(torch.float64, constants, symbol_inputs(conv.graph))
    channels, ones = int(example(conv).shape[1]), [1] * (example(conv).dim() - 1)
    result = translator.graph.conv(translator.feed(conv), np.ones((channels, *ones)), groups=channels)
    translator.values[conv], chain = result, [conv]
    while (user := _follower(chain[-1], layers)) is not None:
        try:
            translator.add(user)
        except UnsupportedError:
            break
        if not isinstance(value := translator.values[user], Node):
            break
        fused = optimised(Network({"y": value}, translator.graph._dtype), _PASSES).outputs["y"]
        if not isinstance(fused.operation, ops.Conv) or fused.operation.slope is not None:
            break
        if fused.inputs[0] is not result.inputs[0] or not set(fused.inputs) <= translator.feeds.keys():
            break
        result, chain = fused, [*chain, user]
    assert isinstance(result.operation, ops.Conv)
    return chain, result.operation, [translator.feeds[each] for each in result.inputs[1:]]


def _follower(node: fx.Node, layers: Container[fx.Node]) -> fx.Node | None:
    """The node's only reader, if that makes a new tensor, and nothing between them has an effect."""
    user, between = next(iter(node.users), node), node.next
    if len(node.users) != 1 or bases_of(user):
        return None
    while between is not user and (between in layers or is_pure(between)):
        between = between.next
    return user if between is user and name_of(user) != "clone" else None
