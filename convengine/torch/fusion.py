"""Traces a module, and joins each convolution with the batch norm, sum and activation that follow it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F

from convengine.ir.epilogue import DEFAULT_ALPHAS, Activation
from convengine.torch.conversion import CONVS, DECONVS, is_stock
from convengine.torch.frozen import FrozenConv, FrozenLinear

_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_IDLE = nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d
_MODULE_ACTIVATIONS: dict[type, Activation] = {
    nn.ReLU: Activation.RELU,
    nn.ReLU6: Activation.RELU6,
    nn.LeakyReLU: Activation.LEAKY_RELU,
    nn.ELU: Activation.ELU,
    nn.Sigmoid: Activation.SIGMOID,
    nn.Tanh: Activation.TANH,
    nn.GELU: Activation.GELU,
    nn.SiLU: Activation.SILU,
    nn.Hardswish: Activation.HARDSWISH,
    nn.Hardsigmoid: Activation.HARDSIGMOID,
    nn.Mish: Activation.MISH,
    nn.Hardtanh: Activation.CLIP,
}
# By what a node calls: a function, or a method's name.
_CALLED_ACTIVATIONS = {
    target: activation
    for activation in _MODULE_ACTIVATIONS.values()
    for stem in ["hardtanh" if activation is Activation.CLIP else str(activation)]
    for name in (stem, f"{stem}_")
    for target in (name, getattr(F, name, name), getattr(torch, name, name))
}
_SUMS = operator.add, torch.add, "add"


def has_hooks(module: nn.Module) -> bool:
    """Whether the module itself has forward hooks or forward pre-hooks."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


class Tracer(fx.Tracer):
    """An FX tracer that leaves convolutions, and modules with hooks or a patched `forward`, whole."""

    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Whether `m` becomes one node of the graph, instead of being traced into."""
        is_opaque = has_hooks(m) or "forward" in vars(m) or isinstance(m, (*CONVS, *DECONVS, FrozenConv))
        return is_opaque or super().is_leaf_module(m, module_qualified_name)


def trace(module: nn.Module) -> fx.GraphModule | None:
    """Traces a module with FX, or returns None if a graph could not stand for it.

    That is so if it has optional arguments, looks at values, or keeps state.
    """
    parameters = inspect.signature(module.forward).parameters.values()
    if any(p.default is not p.empty or p.kind is not p.POSITIONAL_OR_KEYWORD for p in parameters):
        return None
    before = [(state, _snapshot(state)) for each in module.modules() for state in (vars(each), each._buffers)]
    try:
        traced: fx.GraphModule | None = fx.GraphModule(module, Tracer().trace(module), type(module).__name__)
    except Exception:
        traced = None
    for state, (old, lengths) in before:
        kept = {name: value for name, value in state.items() if not name.startswith("_tensor_constant")}
        if kept.keys() != old.keys() or any(kept[name] is not old[name] for name in old):
            traced = None
        for name, length in lengths.items():
            if len(old[name]) > length:
                del old[name][length:]
                traced = None
        state.clear()
        state.update(old)
    return traced


def _snapshot(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
    return dict(state), {name: len(value) for name, value in state.items() if type(value) is list}


def fuse(traced: fx.GraphModule, freeze: Callable[[str], FrozenConv | None]) -> None:
    """Freezes the graph's convolutions in place, each fused with the norm, sum and activation after it.

    `freeze` takes a submodule's name, and gives what is to stand for it, if anything.
    """
    _simplify(traced)
    for node in list(traced.graph.nodes):
        is_call = node.op == "call_module" and len(node.args) == 1 and not node.kwargs
        if not is_call or (frozen := freeze(node.target)) is None:
            continue
        node.target = f"{node.name}_frozen"
        traced.add_submodule(node.target, frozen)
        on_channels = () if isinstance(frozen, FrozenLinear) else (_absorb_norm, _absorb_sum)
        for absorb in (*on_channels, _absorb_activation):
            user = _follower(node)
            if user is not None and absorb(traced, node, user, frozen):
                user.replace_all_uses_with(node)
                traced.graph.erase_node(user)
    _drop_unread(traced)
    traced.delete_all_unused_submodules()
    traced.recompile()


def _module_of(traced: fx.GraphModule, node: fx.Node) -> Any:
    module = traced.get_submodule(str(node.target)) if node.op == "call_module" else None
    return None if module is None or has_hooks(module) else module


def _simplify(traced: fx.GraphModule) -> None:
    for node in list(traced.graph.nodes):
        if type(_module_of(traced, node)) in _IDLE and node.args:
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
        elif node.target is torch._assert and _compares_rank(node.args[0]):
            traced.graph.erase_node(node)
    _drop_unread(traced)


def _compares_rank(condition: Any) -> bool:
    """Whether a condition compares a tensor's `ndim`, as the batch norms of some libraries assert."""
    if not isinstance(condition, fx.Node) or condition.target is not operator.eq:
        return False
    return any(node.target is getattr and node.args[1] == "ndim" for node in condition.all_input_nodes)


def _drop_unread(traced: fx.GraphModule) -> None:
    """Removes the unused nodes that are known to have no side effect.

    Any other unused call may be a write in place.
    """
    for node in reversed(traced.graph.nodes):
        if not node.users and (node.op == "get_attr" or node.target in (getattr, operator.eq)):
            traced.graph.erase_node(node)


def _follower(node: fx.Node) -> fx.Node | None:
    """The node's only user, if nothing runs between them that could change a tensor in place."""
    following = node.next
    while following.op == "get_attr":
        following = following.next
    return following if list(node.users) == [following] and following.op != "output" else None


def _absorb_norm(traced: fx.GraphModule, node: fx.Node, user: fx.Node, frozen: FrozenConv) -> bool:
    norm = _module_of(traced, user)
    if norm is not None and is_stock(norm, _NORMS):
        terms = [norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps]
    elif user.target is F.batch_norm:
        given = inspect.signature(F.batch_norm).bind(*user.args, **user.kwargs)
        given.apply_defaults()
        x, *terms, training, _, eps = given.args
        if (
            x is not node
            or training is not False
            or any(n.op != "get_attr" for n in user.all_input_nodes[1:])
        ):
            return False
        terms = [
            operator.attrgetter(str(t.target))(traced) if isinstance(t, fx.Node) else t for t in (*terms, eps)
        ]
    else:
        return False
    is_foldable = terms[0] is not None and terms[0].shape == (frozen.out_channels,)
    if is_foldable:
        frozen.fold(*terms)
    return is_foldable


def _absorb_sum(traced: fx.GraphModule, node: fx.Node, user: fx.Node, frozen: FrozenConv) -> bool:
    is_sum = user.op != "call_module" and (
        user.target in _SUMS or (user.target == "add_" and user.args[0] is node)
    )
    others = [
        other for other in user.args if isinstance(other, fx.Node) and other is not node and other < node
    ]
    if not is_sum or user.kwargs or len(user.args) != 2 or not others:
        return False
    node.args = *node.args, *others
    return True


def _absorb_activation(traced: fx.GraphModule, node: fx.Node, user: fx.Node, frozen: FrozenConv) -> bool:
    if user.op == "call_module":
        module = _module_of(traced, user)
        activation, settings = _MODULE_ACTIVATIONS.get(type(module)), vars(module) if module else {}
    else:
        activation, settings = _CALLED_ACTIVATIONS.get(user.target), user.kwargs
    is_plain = user.args == (node,) and user.all_input_nodes == [node] and "forward" not in settings
    if activation is None or not is_plain:
        return False
    if activation is Activation.GELU and settings.get("approximate") == "tanh":
        activation = Activation.GELU_TANH
    frozen.activation = str(activation)
    if activation is Activation.CLIP:
        frozen.alpha, frozen.beta = float(settings.get("min_val", -1)), float(settings.get("max_val", 1))
    elif activation in (Activation.LEAKY_RELU, Activation.ELU):
        frozen.alpha = float(
            settings.get("negative_slope", settings.get("alpha", DEFAULT_ALPHAS[activation]))
        )
    return True
