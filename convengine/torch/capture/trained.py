"""Fuses the norms of a captured graph whose gradients are needed, each with its residual and activation."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from convengine.engine import Engine
from convengine.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from convengine.graph.builder import Graph
from convengine.graph.passes.patterns import activation_of
from convengine.ir.epilogue import Activation
from convengine.ir.formula import Term
from convengine.torch.arguments import find_geometry
from convengine.torch.capture.calls import (
    argument,
    example,
    is_plain,
    is_pure,
    label_of,
    name_of,
    records_gradient,
    tensors_in,
)
from convengine.torch.capture.runs import has_graphs
from convengine.torch.capture.translations import TRANSLATIONS, Site
from convengine.torch.handbacks import count_unfused
from convengine.torch.training.kernels import Norm, kernels_for
from convengine.torch.training.layers import ChannelsLastConv, FusedLayer, global_mean

_NORMS = "batch_norm", "group_norm", "instance_norm"
# Not `clamp`, whose gradient at a bound differs from that of the activation with the same values.
_ACTIVATIONS = {*Activation, "hardtanh"} - {Activation.CLIP, Activation.PRELU}


def replace_trained(graph: fx.Graph, engine: Engine | None) -> list[str]:
    """Rewrites the graph, and returns the names of what it has fused."""
    names = []
    for node in list(graph.nodes):
        name = name_of(node)
        if node._erased or not records_gradient(node):
            continue
        try:
            if name in (*_NORMS, "mul"):
                names.append(_Fusion(node, engine).replace())
            elif name == "mean" or name.startswith("adaptive_avg_pool"):
                _replace_mean(node)
        except UnsupportedError as error:
            if name in _NORMS:
                node.meta["reason"] = str(error)
                count_unfused(engine, f"a norm trains in PyTorch, since {error}")
    return names


def _require_kernels(node: fx.Node) -> None:
    tensors = tensors_in([example(each) for each in (node, *node.all_input_nodes)])
    value = tensors[0]
    if not (value.is_cpu and has_graphs(value)):
        raise UnsupportedError(f"no norm is fused for training in {value.dtype} on {value.device.type}")
    if not all(
        is_plain(each) and (each.dtype, each.device) == (value.dtype, value.device) for each in tensors
    ):
        raise UnsupportedError("its tensors are empty, or differ in type or device")
    kernels_for(Norm(1, True), torch.Size((1, 1, 1)), value.dtype)


def _is_like(one: Any, other: fx.Node) -> bool:
    """Whether an argument is a tensor that has the other's shape at every size."""
    return isinstance(one, fx.Node) and isinstance(example(one), Tensor) and _shape(one) == _shape(other)


def _shape(node: fx.Node) -> list[Any]:
    return [n.node.expr if isinstance(n, torch.SymInt) else n for n in example(node).shape]


def _is_by_channel(one: Any, other: fx.Node) -> bool:
    """Whether an argument is a tensor that is the same at all of the other's positions, which are several."""
    if not (isinstance(one, fx.Node) and isinstance(example(one), Tensor)):
        return False
    positions = _shape(other)[2:]
    return any(n != 1 for n in positions) and all(n == 1 for n in _shape(one)[-len(positions) :])


class _Fusion:
    """A norm or a scaling, and the nodes after it that one call can stand for.

    If the norm has running statistics, the call takes its place, so that they change when they did.
    """

    def __init__(self, node: fx.Node, engine: Engine | None) -> None:
        _require_kernels(node)
        self._chain, self._layer = [node], FusedLayer(engine)
        self._residual: fx.Node | None = None
        self._arguments = self._scaling() if name_of(node) == "mul" else self._norm()
        if (other := self._summand()) and _is_like(other, node):
            self._residual = other
            self._chain += self._chain[-1].users
        user = self._follower()
        if user and (term := _activation(user)) and (not self._residual or term.function is Activation.RELU):
            self._layer.activation, self._layer.activate = term, _as_function(user)
            self._chain.append(user)

    def replace(self) -> str:
        """Puts the call in the graph, and returns its name."""
        first, last, x = self._chain[0], self._chain[-1], next(iter(self._arguments.values()))
        method = getattr(self._layer, name_of(first).replace("mul", "scale"))
        with first.graph.inserting_before(last if is_pure(first) else first):
            call = first.graph.call_function(method, (self._residual,), self._arguments)
        call.meta = {"example_value": example(last), "has_grad_mode": True, "is_new": True, "kind": "layer"}
        last.replace_all_uses_with(call)
        names = [label_of(first), *map(name_of, self._chain[1:])]
        for each in reversed(self._chain):
            first.graph.erase_node(each)
        if name_of(x) == "convolution":
            _give_channels_last(x, self._layer.engine)
        return f"{' + '.join(names)} ({first.name}), forward and backward"

    def _norm(self) -> dict[str, Any]:
        node = self._chain[0]
        signature = inspect.signature(getattr(self._layer, name_of(node)))
        try:
            given = dict(signature.bind(None, *node.args, **node.kwargs).arguments)
        except TypeError:
            raise UnsupportedError("it has other arguments than a fused norm") from None
        del given["residual"]
        statistics = [given[name] for name in ("running_mean", "running_var") if given.get(name)]
        if statistics and (name_of(node) == "instance_norm" or len(statistics) == 1):
            raise UnsupportedError(
                "only a batch norm's pair of running statistics is kept up by a fused norm"
            )
        if any(example(each).requires_grad for each in statistics):
            raise UnsupportedError("its running statistics need gradients")
        if example(node).dim() < 3:
            raise UnsupportedError("its input has no positions")
        return given

    def _scaling(self) -> dict[str, Any]:
        node = self._chain[0]
        x, scale = (
            node.args[:: 1 if _is_like(node.args[0], node) else -1]
            if is_pure(node) and len(node.args) == 2
            else (None, None)
        )
        if not (_is_like(x, node) and _is_by_channel(scale, node) and _is_image(x)):
            raise UnsupportedError("its gradient is needed")
        shift = self._summand()
        if not (shift and _is_by_channel(shift, node) and _is_like(next(iter(node.users)), node)):
            return {"x": x, "scale": scale}
        self._chain += node.users
        return {"x": x, "scale": scale, "shift": shift}

    def _summand(self) -> fx.Node | None:
        """What the next node adds to the chain's value, if that exists in time for the call."""
        user = self._follower()
        if not user or name_of(user) != "add" or user.kwargs or len(user.args) != 2:
            return None
        others = [each for each in user.all_input_nodes if each is not self._chain[-1]]
        first = self._chain[0]
        return others[0] if others and (is_pure(first) or others[0] < first) else None

    def _follower(self) -> fx.Node | None:
        """The only reader of the chain's value, if nothing up to it has an effect."""
        last = self._chain[-1]
        if len(last.users) != 1:
            return None
        user, between = next(iter(last.users)), last.next
        while between is not user and is_pure(between):
            between = between.next
        with contextlib.suppress(UnsupportedError):
            if between is user and is_pure(user) and isinstance(example(user), Tensor):
                _require_kernels(user)
                return user
        return None


def _is_image(node: Any) -> bool:
    """Whether a tensor comes from a convolution or a fused norm, so that its second axis has the channels."""
    while not (name_of(node) == "convolution" or "kind" in node.meta):
        if not (is_pure(node) and _is_like(node.args[0], node)):
            return False
        node = node.args[0]
    return True


def _activation(node: fx.Node) -> Term | None:
    if name_of(node) not in _ACTIVATIONS or len(node.all_input_nodes) != 1 or not node.args:
        return None
    graph = Graph("float64")
    with contextlib.suppress(UnsupportedError, ArgumentError, ArgumentTypeError, TypeError):
        return activation_of(
            TRANSLATIONS[name_of(node)](
                Site(graph, (1,)), graph.input("x", (1,)), *node.args[1:], **node.kwargs
            )
        )
    return None


def _as_function(node: fx.Node) -> Callable[[Tensor], Tensor]:
    function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    args, kwargs = node.args[1:], node.kwargs
    return lambda x: function(x, *args, **kwargs)


def _give_channels_last(node: fx.Node, engine: Engine | None) -> None:
    args: Any = node.args
    is_deconv, axes, x, w, bias, steps, _ = args
    with contextlib.suppress(UnsupportedError):
        _require_kernels(node)
        if example(x).dim() == axes + 2 and find_geometry(is_deconv, [1] * axes, *steps):
            node.target, node.args = ChannelsLastConv(is_deconv, steps, engine).convolve, (x, w, bias)
            node.meta["kind"] = "layer"


def _replace_mean(node: fx.Node) -> None:
    _require_kernels(node)
    x: Any = argument(node, 0, "input")
    rank, shape = example(x).dim(), _shape(node)
    if name_of(node) == "mean":
        axes = argument(node, 1, "dim")
        axes = axes if isinstance(axes, tuple | list) else [axes]
        is_global = all(type(axis) is int for axis in axes) and {axis % rank for axis in axes} == {
            *range(2, rank)
        }
    else:
        is_global = name_of(node).endswith(f"{rank - 2}d") and all(n == 1 for n in shape[2:])
    if rank > 2 and is_global and _is_image(x):
        node.op, node.target, node.args, node.kwargs = (
            "call_function",
            global_mean,
            (x, len(shape) == rank),
            {},
        )
        node.meta["kind"] = "layer"
