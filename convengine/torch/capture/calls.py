"""What the nodes of a captured graph call, and what they do to memory.

Dynamo gives each node an example of its value. A tensor's is a fake one, with symbolic extents and no data.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.utils import _pytree

from convengine.torch.capture.quantized import QUANTIZED_NAMESPACE
from convengine.torch.capture.translations import TRANSLATIONS, VIEWS
from convengine.torch.functional import convolution

_NAMESPACES = torch.nn.functional, torch, torch._C._nn, torch.linalg, operator
_REORDERED = "batch_norm", "instance_norm"  # Their arguments have another order in `torch` than in `nn`.
_SCALARS = torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size, int, float


def example(node: fx.Node) -> Any:
    """The example of the node's value, if it has one."""
    return node.meta.get("example_value")


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that a value is or holds."""
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def is_plain(value: object) -> bool:
    """Whether an example is of a dense tensor that is not empty."""
    if type(value) is not FakeTensor or value.layout is not torch.strided or value.is_nested:
        return False
    return not any(type(extent) is int and not extent for extent in value.shape)


def records_gradient(node: fx.Node) -> bool:
    """Whether autograd records the node. A parameter's view requires a gradient in any mode."""
    return any(each.requires_grad for each in tensors_in(example(node))) and node.meta["has_grad_mode"]


def name_of(node: fx.Node) -> str:
    """One name for an operation, be it called as a function, a method or an operator. Others have ""."""
    target = node.target
    if node.op != "call_function":
        return str(target) if node.op == "call_method" else ""
    if isinstance(packet := getattr(target, "overloadpacket", target), torch._ops.OpOverloadPacket):
        namespace, _, name = packet._qualified_op_name.partition("::")
        if namespace == QUANTIZED_NAMESPACE:
            return f"decomposed_{name}"
        if namespace != "aten" or name == "convolution":
            return ""
    else:
        name = getattr(target, "__name__", "")
        is_known = any(getattr(each, name, None) is target for each in _NAMESPACES)
        if not (target is convolution if name == "convolution" else is_known):
            return ""
    is_reordered = name in _REORDERED and target is not getattr(torch.nn.functional, name)
    return f"torch_{name}" if is_reordered else name


def label_of(node: fx.Node) -> str:
    """The path of the module that made the call, or else the node's own name."""
    stack = node.meta.get("nn_module_stack") or {}
    paths = [path for path, _ in stack.values()]
    parts = paths[-1].translate(str.maketrans("[]'", "...")).split(".") if paths else []
    return ".".join([each for each in parts if each not in ("", "_modules")][2:]) or node.name


def argument(node: fx.Node, index: int, name: str, default: Any = None) -> Any:
    """One of a call's arguments, by its place or its name."""
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def reads_tensors(node: fx.Node) -> bool:
    """Whether any of the node's arguments is or holds a tensor."""
    return any(tensors_in(example(each)) for each in node.all_input_nodes)


def is_pure(node: fx.Node) -> bool:
    """Whether the node is known to have no effect, and to give the same values for inputs of any strides."""
    name, value = name_of(node), example(node)
    if isinstance(value, _SCALARS):
        return node.op != "placeholder" and not reads_tensors(node)
    if name not in TRANSLATIONS or "out" in node.kwargs or node.kwargs.get("inplace"):
        return False
    if name.removeprefix("torch_") in _REORDERED:
        return not _updates_statistics(node, name)
    if name == "view":
        return not any(isinstance(each, torch.dtype) for each in (*node.args, *node.kwargs.values()))
    return isinstance(value, Tensor) or name in VIEWS


def _updates_statistics(node: fx.Node, name: str) -> bool:
    has_statistics = argument(node, 3 if name.startswith("torch_") else 1, "running_mean") is not None
    flag = ("training", False) if name.endswith("batch_norm") else ("use_input_stats", True)
    return has_statistics and argument(node, 5, *flag) is not False


def bases_of(node: fx.Node) -> list[fx.Node]:
    """The inputs whose memory the node's value may share."""
    # A write in place that has become a new tensor still has the example of what it wrote.
    if node.meta.get("is_new"):
        return []
    if name_of(node) in VIEWS:
        return node.all_input_nodes[:1]
    own = _storages(node)
    return [each for each in node.all_input_nodes if own & _storages(each)]


def with_bases(graph: fx.Graph, nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes, and all the earlier ones whose memory they may share."""
    found = set(nodes)
    for node in reversed(graph.nodes):
        found.update(bases_of(node) if node in found else ())
    return found


def is_alias(node: fx.Node) -> bool:
    """Whether the node is a view that does not have to copy, for the strides that it was traced with."""
    return name_of(node) in VIEWS and not _storages(node).isdisjoint(_storages(node.all_input_nodes[0]))


def _storages(node: fx.Node) -> set[int]:
    """Tensors that show no storage are all taken to share one."""
    return {each.untyped_storage()._cdata if is_plain(each) else 0 for each in tensors_in(example(node))}


def order_of(value: Tensor) -> tuple[int, ...]:
    """An example's axes, from the outermost in memory to the innermost."""
    strides: list[Any] = [each if type(each) is int else each.node.hint for each in value.stride()]  # type: ignore[attr-defined]
    is_single = [type(extent) is int and extent == 1 for extent in value.shape]
    return tuple(sorted(range(value.dim()), key=lambda axis: (-(strides[axis] or 0), is_single[axis])))


def ancestors(node: fx.Node) -> set[fx.Node]:
    """The node, and all that it depends on."""
    found, pending = {node}, [node]
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found
