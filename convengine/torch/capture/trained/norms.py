"""Fuses each norm with its residual and its activation."""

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
from convengine.torch.capture.calls import example, is_pure, label_of, name_of, tensors_in
from convengine.torch.capture.trained.nodes import (
    erase,
    is_image,
    is_like,
    mark_layer,
    on_gpu,
    read_example,
    require_kernels,
    shape_of,
    sole_reader,
    summand_of,
)
from convengine.torch.capture.translations import TRANSLATIONS, Site
from convengine.torch.training.fused import kernels_for
from convengine.torch.training.layers import FusedLayer
from convengine.torch.training.norm import Norm

NORMS = "batch_norm", "group_norm", "instance_norm"
# Not `clamp`, whose gradient at a bound differs from that of the activation with the same values.
_ACTIVATIONS = {*Activation, "hardtanh"} - {Activation.CLIP, Activation.PRELU}


def replace_norm(node: fx.Node, engine: Engine | None) -> str:
    """Puts one call in the place of a norm or a scaling, and of what follows it. Returns the call's name."""
    require_kernels(node)
    if not on_gpu(node):  # This raises if the C is not built.
        kernels_for(Norm(1, True), torch.Size((1, 1, 1)), *[example(node).dtype] * 2, None)
    return _Fusion(node, engine).replace()


class _Fusion:
    """A norm or a scaling, and the nodes after it that one call can stand for.

    If the norm has running statistics, the call takes its place, so that they change when they did.
    """

    def __init__(self, node: fx.Node, engine: Engine | None) -> None:
        self._chain, self._layer = [node], FusedLayer(engine)
        self._residual: fx.Node | None = None
        self._arguments = self._scaling() if name_of(node) == "mul" else self._norm()
        _, *parameters = (example(each) for each in self._arguments.values() if isinstance(each, fx.Node))
        if len({each.dtype for each in tensors_in(parameters)}) > 1:
            raise UnsupportedError("its parameters differ in type")
        if (
            (other := self._summand())
            and is_like(other, node)
            and example(other).dtype is example(node).dtype
        ):
            self._residual = other
            self._chain += self._chain[-1].users
        user = sole_reader(self._chain[-1])
        if (
            user
            and (term := activation_in(user))
            and (not self._residual or term.function is Activation.RELU)
        ):
            self._layer.activation, self._layer.activate = term, _as_function(user)
            self._chain.append(user)

    def replace(self) -> str:
        """Puts the call in the graph, and returns its name."""
        first, last = self._chain[0], self._chain[-1]
        method = getattr(self._layer, name_of(first).replace("mul", "scale"))
        value = example(last) if self._residual else read_example(last)
        self._layer.dtype = value.dtype
        x, *_ = self._arguments
        with first.graph.inserting_before(last if is_pure(first) else first):
            call = first.graph.call_function(
                method, (self._residual, self._arguments.pop(x)), self._arguments
            )
        mark_layer(call, value).meta["norm"] = self._layer
        names = [label_of(first), *map(name_of, self._chain[1:])]
        erase(self._chain, call)
        return f"{' + '.join(names)} ({first.name})"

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
        args: Any = node.args if is_pure(node) and len(node.args) == 2 else (None, None)
        x, scale = args[:: 1 if is_like(args[0], node) else -1]
        if not (is_like(x, node) and _is_by_channel(scale, node) and is_image(x)):
            raise UnsupportedError("its gradient is needed")
        shift = self._summand()
        if not (shift and _is_by_channel(shift, node) and example(shift).dtype is example(scale).dtype):
            return {"x": x, "scale": scale}
        self._chain += node.users
        return {"x": x, "scale": scale, "shift": shift}

    def _summand(self) -> fx.Node | None:
        """What the next node adds to the chain's value, if that exists in time for the call."""
        first, other = self._chain[0], summand_of(self._chain[-1])
        return other if other and (is_pure(first) or other < first) else None


def _is_by_channel(one: Any, other: fx.Node) -> bool:
    """Whether an argument is a tensor that is the same at all of the other's positions, which are several."""
    if not (isinstance(one, fx.Node) and isinstance(example(one), Tensor)):
        return False
    positions = shape_of(other)[2:]
    return any(n != 1 for n in positions) and all(n == 1 for n in shape_of(one)[-len(positions) :])


def activation_in(node: fx.Node) -> Term | None:
    """The activation that the node is, if it is one."""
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


def count_together(graph: fx.Graph) -> None:
    """Has one call add 1 to each batch norm's count of batches, where nothing else reads that."""
    additions = [node for node in graph.find_nodes(op="call_method", target="add_") if _counts(node)]
    if additions:
        with graph.inserting_before(additions[0]):
            graph.call_function(torch._foreach_add_, ([node.args[0] for node in additions], 1))
        for node in additions:
            graph.erase_node(node)


def _counts(node: fx.Node) -> bool:
    count, *step = node.args
    is_private = isinstance(count, fx.Node) and count.op == "placeholder" and len(count.users) == 1
    return (
        is_private and step == [1] and not (node.users or node.kwargs) and "num_batches_tracked" in str(count)
    )
