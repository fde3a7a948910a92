"""Fuses each norm with its residual and its activation."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor, fx

from convengine.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from convengine.graph.builder import Graph
from convengine.graph.passes.patterns import activation_of
from convengine.ir.epilogue import Activation
from convengine.ir.formula import Term
from convengine.torch.capture.calls import example, is_pure, label_of, name_of, tensors_in
from convengine.torch.capture.trained.nodes import (
    is_image,
    is_like,
    is_residual,
    layer_of,
    on_gpu,
    put_layer,
    read_example,
    require_kernels,
    shape_of,
    sole_reader,
    summand_of,
)
from convengine.torch.capture.translations import TRANSLATIONS, Site
from convengine.torch.training.norm import Norm
from convengine.torch.training.norms import FusedNorm, Scaling, kernels_for

NORMS = "batch_norm", "group_norm", "instance_norm"
# Not `clamp`, whose gradient at a bound differs from that of the activation with the same values.
_ACTIVATIONS = {*Activation, "hardtanh"} - {Activation.CLIP, Activation.PRELU}


def replace_norm(node: fx.Node) -> str:
    """Makes one layer of a norm or a scaling, and of what follows it. Returns the layer's name.

    If the norm has running statistics, the layer takes its place, so that they change when they did.
    """
    _require_kernels(node)
    chain, residual, term = [node], None, None
    x, *rest = _scaling(chain) if name_of(node) == "mul" else _norm(node)
    parameters = tensors_in([example(each) for each in rest if isinstance(each, fx.Node)])
    if len({each.dtype for each in parameters}) > 1:
        raise UnsupportedError("its parameters differ in type")
    if not on_gpu(node) and example(x).dtype is not example(node).dtype:
        raise UnsupportedError("it changes its input's type, on a CPU")
    if (other := _summand(chain)) and is_residual(other, node):
        residual = other
        chain += chain[-1].users
    if (
        (user := sole_reader(chain[-1]))
        and (found := _activation_in(user))
        and (not residual or found.function is Activation.RELU)
    ):
        term = found
        chain.append(user)
    value, names = (
        example(chain[-1]) if residual else read_example(chain[-1]),
        [label_of(node), *map(name_of, chain[1:])],
    )
    if name_of(node) == "mul":
        is_per_sample = any(len(shape_of(each)) == value.dim() and shape_of(each)[0] != 1 for each in rest)
        layer: FusedNorm = Scaling(is_per_sample, term, value.dtype)
    else:
        layer = FusedNorm(name_of(node) != "batch_norm", term, value.dtype)
    put_layer(layer, (x, residual, *rest), chain, chain[-1] if is_pure(node) else node, value)
    return f"{' + '.join(names)} ({node.name})"


def replace_activation(node: fx.Node) -> None:
    """Makes a layer of the node if it is an activation of a layer's result, as in a gate."""
    term, x = _activation_in(node), next(iter(node.all_input_nodes), node)
    if (
        term and layer_of(x) and len(x.users) == 1 and example(x).dim() > 2
    ):  # It saves x, so none may write that.
        with contextlib.suppress(UnsupportedError):
            _require_kernels(node)
            put_layer(FusedNorm(False, term, example(node).dtype), (x,), [node], node, example(node))


def _require_kernels(node: fx.Node) -> None:
    require_kernels(node)
    if not on_gpu(node):  # This raises if the C is not built.
        kernels_for(Norm(1, True), torch.Size((1, 1, 1)), *[example(node).dtype] * 2, None)


def _norm(node: fx.Node) -> list[Any]:
    """A FusedNorm's operands, but for the residual."""
    name = name_of(node)
    try:
        # `torch.group_norm` has one more, which picks its kernel.
        bound = inspect.signature(getattr(torch.nn.functional, name)).bind(
            *node.args[: 5 if name == "group_norm" else None], **node.kwargs
        )
    except TypeError:
        raise UnsupportedError("it has other arguments than a fused norm") from None
    bound.apply_defaults()
    given = bound.arguments
    mean, variance = statistics = given.get("running_mean"), given.get("running_var")
    if (mean or variance) and (name == "instance_norm" or not (mean and variance)):
        raise UnsupportedError("only a batch norm's pair of running statistics is kept up by a fused norm")
    if any(example(each).requires_grad for each in statistics if each):
        raise UnsupportedError("its running statistics need gradients")
    if example(node).dim() < 3:
        raise UnsupportedError("its input has no positions")
    groups = given.get("num_groups", None if given.get("training", True) else 0)
    return [
        given["input"],
        given["weight"],
        given["bias"],
        *statistics,
        groups,
        given["eps"],
        given.get("momentum", 0.0),
    ]


def _scaling(chain: list[fx.Node]) -> list[Any]:
    """A Scaling's operands, but for the residual. It adds the node of any shift to the chain."""
    (node,) = chain
    args: Any = node.args if is_pure(node) and len(node.args) == 2 else (None, None)
    x, scale = args[:: 1 if is_like(args[0], node) else -1]
    if not (is_like(x, node) and _is_by_channel(scale, node) and is_image(x)):
        raise UnsupportedError("it is no scaling by channel")
    shift = _summand(chain)
    if not (shift and _is_by_channel(shift, node) and example(shift).dtype is example(scale).dtype):
        return [x, scale]
    chain += node.users
    return [x, scale, shift]


def _summand(chain: list[fx.Node]) -> fx.Node | None:
    """What the next node adds to the chain's value, if that exists in time for the layer."""
    other = summand_of(chain[-1])
    return other if other and (is_pure(chain[0]) or other < chain[0]) else None


def _is_by_channel(one: Any, other: fx.Node) -> bool:
    """Whether an argument is a tensor that is the same at all of the other's positions, which are several."""
    if not (isinstance(one, fx.Node) and isinstance(example(one), Tensor)):
        return False
    positions = shape_of(other)[2:]
    return any(n != 1 for n in positions) and all(n == 1 for n in shape_of(one)[-len(positions) :])


def _activation_in(node: fx.Node) -> Term | None:
    if (
        name_of(node) not in _ACTIVATIONS
        or len(node.all_input_nodes) != 1
        or not (node.args and is_pure(node))
    ):
        return None
    graph = Graph("float64")
    with contextlib.suppress(UnsupportedError, ArgumentError, ArgumentTypeError, TypeError):
        return activation_of(
            TRANSLATIONS[name_of(node)](
                Site(graph, (1,)), graph.input("x", (1,)), *node.args[1:], **node.kwargs
            )
        )
    return None


def count_together(graph: fx.Graph) -> None:
    """Has one call add 1 to each batch norm's count of batches, where nothing else reads that."""
    additions = [node for node in graph.find_nodes(op="call_method", target="add_") if _counts(node)]
    if additions:
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            graph.call_function(torch._foreach_add_, ([node.args[0] for node in additions], 1))
        for node in additions:
            graph.erase_node(node)


def _counts(node: fx.Node) -> bool:
    count, *step = node.args
    is_private = isinstance(count, fx.Node) and count.op == "placeholder" and len(count.users) == 1
    return (
        is_private and step == [1] and not (node.users or node.kwargs) and "num_batches_tracked" in str(count)
    )
