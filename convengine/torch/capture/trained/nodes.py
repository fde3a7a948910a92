"""What the rewrites for training ask of a graph's nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from convengine.errors import UnsupportedError
from convengine.torch.capture.calls import example, is_plain, is_pure, name_of, records_gradient, tensors_in
from convengine.torch.functional import DTYPES
from convengine.torch.training import kernels
from convengine.torch.training.layer import Layer


def on_gpu(node: fx.Node) -> bool:
    """Whether the node's tensor is on a GPU."""
    return kernels.on_gpu(example(node))


def require_kernels(node: fx.Node) -> None:
    """Raises UnsupportedError unless kernels can take the node's tensors."""
    value, *inputs = tensors_in([example(each) for each in (node, *node.all_input_nodes)])
    if value.dtype not in DTYPES or not (value.is_cpu or value.is_cuda):
        raise UnsupportedError(f"no norm is fused for training in {value.dtype} on {value.device.type}")
    dtypes = (value.dtype,) if value.dtype is torch.float64 else DTYPES[:3]
    if not all(
        is_plain(each) and each.dtype in dtypes and each.device == value.device for each in (value, *inputs)
    ):
        raise UnsupportedError("its tensors are empty, or differ in type or device")


def layer_of(node: fx.Node) -> Layer | None:
    """The layer that the node stands for."""
    return node.meta.get("layer")


def mark(node: fx.Node, value: Tensor | None) -> fx.Node:
    """Gives a node whose result is new, and may be channels-last, its example."""
    node.meta = {"example_value": value, "has_grad_mode": True, "is_new": True, "kind": "layer"}
    return node


def put_layer(
    layer: Layer, operands: Sequence[Any], chain: Sequence[fx.Node], place: fx.Node, value: Tensor
) -> None:
    """Replaces a chain of nodes by one for the layer, which stands before `place`.

    It has the layer's operands for arguments, and as `inputs` the nodes that its `definition` takes.
    """
    graph, own, twins = place.graph, fx.Graph(), dict[fx.Node, fx.Node]()
    inputs = list(dict.fromkeys(each for node in chain for each in node.all_input_nodes if each not in chain))
    twins |= {each: own.placeholder(each.name) for each in inputs}
    for node in chain:
        twins[node] = own.node_copy(node, twins.__getitem__)
        twins[node].meta = {}
    own.output(twins[chain[-1]])
    with graph.inserting_before(place):
        call = mark(graph.call_function(layer.forward, tuple(operands), {"inputs": inputs}), value)
    call.meta |= {"layer": layer, "definition": own, "has_effect": not all(map(is_pure, chain))}
    layer.needed = tuple(
        isinstance(each, fx.Node) and getattr(example(each), "requires_grad", False) for each in operands
    )
    chain[-1].replace_all_uses_with(call)
    for node in reversed(chain):
        graph.erase_node(node)


def paste_definition(layer: fx.Node, graph: fx.Graph, twin_of: Callable[[fx.Node], fx.Node]) -> fx.Node:
    """Copies a layer's definition into a graph, where it reads the twins of its inputs."""
    definition, inputs = layer.meta["definition"], cast(list[fx.Node], layer.kwargs["inputs"])
    twins = dict(zip(definition.find_nodes(op="placeholder"), map(twin_of, inputs), strict=True))
    return cast(fx.Node, graph.graph_copy(definition, twins))


def shape_of(node: fx.Node) -> list[Any]:
    """With expressions for the open extents."""
    return [n.node.expr if isinstance(n, torch.SymInt) else n for n in example(node).shape]


def is_like(one: Any, other: fx.Node) -> bool:
    """Whether an argument is a tensor that has the other's shape at every size."""
    return isinstance(one, fx.Node) and isinstance(example(one), Tensor) and shape_of(one) == shape_of(other)


def is_image(node: Any) -> bool:
    """Whether a tensor comes from a convolution or a layer, so that its second axis has the channels."""
    while not (name_of(node) == "convolution" or "kind" in node.meta):
        if not (is_pure(node) and node.args and is_like(node.args[0], node)):
            return False
        node = node.args[0]
    return True


def sole_reader(node: fx.Node) -> fx.Node | None:
    """The node's only reader, if nothing up to it has an effect and kernels can take its tensors."""
    if len(node.users) != 1:
        return None
    user, between = next(iter(node.users)), node.next
    while between is not user and is_pure(between):
        between = between.next
    if between is not user or not is_pure(user) or not isinstance(example(user), Tensor):
        return None
    try:
        require_kernels(user)
    except UnsupportedError:
        return None
    return user


def summand_of(node: fx.Node) -> fx.Node | None:
    """What the node's sole reader adds to it, if the sum has the node's shape and type."""
    user = sole_reader(node)
    if not user or name_of(user) != "add" or user.kwargs or len(user.args) != 2:
        return None
    others = [each for each in user.all_input_nodes if each is not node]
    return (
        others[0] if others and is_like(user, node) and example(user).dtype is example(node).dtype else None
    )


def is_residual(other: fx.Node, node: fx.Node) -> bool:
    """Whether a layer can add the other tensor to the node's, since it has that shape and type."""
    return is_like(other, node) and example(other).dtype is example(node).dtype


def read_example(node: fx.Node) -> Tensor:
    """The node's example. If only convolutions read it, that has the type that autocast gives them."""
    value: Tensor = example(node)
    dtypes = {example(user).dtype if _convolves(user, node) else value.dtype for user in node.users}
    with torch.enable_grad():  # The example says whether a gradient is needed.
        return value.to(dtypes.pop()) if len(dtypes) == 1 and kernels.on_gpu(value) else value


def _convolves(user: fx.Node, x: fx.Node) -> bool:
    return name_of(user) == "convolution" and records_gradient(user) and x not in user.args[3:5]
