"""Rewrites a captured graph into fewer forms. None of this depends on the weights' values."""

from __future__ import annotations

import contextlib
import inspect
import operator
import re
from typing import Any

import torch
from torch import fx

from convengine.errors import UnsupportedError
from convengine.torch import functional
from convengine.torch.capture.calls import argument, bases_of, example, is_plain, name_of, records_gradient
from convengine.torch.capture.sizes import Sizes, symbol_inputs
from convengine.torch.capture.translations import TRANSLATIONS, VIEWS
from convengine.torch.operator import OPERATOR, read_pass

_CONVOLUTIONS = {f"conv{kind}{axes}d": axes for kind in ("", "_transpose") for axes in (1, 2, 3)}
_DROPOUTS = "dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"
_ARITHMETIC = "add", "sub", "mul", "truediv", "div"
# These change a tensor's shape or strides in place, and so the example of the node that made it.
_RESHAPING = re.compile("(as_strided|resize(_as)?|set|(un)?squeeze|swap(axes|dims)|t|transpose)_")
# Parts of the names that start forward mode and `torch.func`, and of those that switch autograd on or off.
_TRANSFORMS = "dual_level", "increment_nesting"
_MODE_SWITCHES = "grad_enabled", "inference_mode"


def convert(module: fx.GraphModule, engine_number: int) -> None:
    """Makes each convolution, in the bodies of loops and checkpoints too, a call of `convolution`."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.nodes:
                if arguments := _convolution_arguments(node, engine_number):
                    node.target, node.args, node.kwargs = functional.convolution, arguments, {}
            each.recompile()


def _convolution_arguments(node: fx.Node, engine_number: int) -> tuple[Any, ...] | None:
    name = name_of(node)
    if node.target is OPERATOR and node.args[-2] == "y":
        geometry, *_ = read_pass(*node.args[3:])
        if any(before != after for before, after in geometry.padding):
            return None
        steps = geometry._replace(padding=tuple(before for before, _ in geometry.padding))[1:]  # type: ignore[misc]
        return geometry.is_deconv, len(geometry.stride), *node.args[:3], steps, node.args[-4]
    if name not in _CONVOLUTIONS:
        return None
    bound = inspect.signature(getattr(functional, name)).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    steps = tuple(
        given.get(each, 0) for each in ("stride", "padding", "output_padding", "dilation", "groups")
    )
    tensors = given["input"], given["weight"], given["bias"]
    return "transpose" in name, _CONVOLUTIONS[name], *tensors, steps, engine_number


def obstacle(graph: fx.Graph) -> str:
    """Why the graph's examples cannot be trusted, or ""."""
    for node in graph.nodes:
        if _RESHAPING.fullmatch(name_of(node)):
            return "the model reshapes a tensor in place"
        if name_of(node) in ("detach_", "requires_grad_"):
            return "the model changes in place whether a tensor needs a gradient"
        if any(part in getattr(node.target, "__name__", "") for part in _TRANSFORMS):
            return "the model uses forward mode or torch.func"
    return ""


def canonical(graph: fx.Graph) -> fx.Graph:
    """A copy that computes the same, with no needless alias, write in place or read of a size."""
    graph = copy_of(graph)
    _note_grad_mode(graph)
    _name_inplace(graph)
    _detach_sizes(graph)
    _spell_out_casts(graph)
    for node in list(graph.nodes):
        if _is_idle(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
    places = {node: place for place, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        _unwrite(node, places)
    return graph


def copy_of(graph: fx.Graph) -> fx.Graph:
    """A copy whose nodes have the same examples."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _note_grad_mode(graph: fx.Graph) -> None:
    """A graph that switches the mode is taken to have it on throughout."""
    is_on = torch.is_grad_enabled() or any(node.target is torch._C._set_grad_enabled for node in graph.nodes)
    switches = 0
    for node in graph.nodes:
        switches += any(part in getattr(node.target, "__name__", "") for part in _MODE_SWITCHES)
        node.meta["has_grad_mode"], node.meta["mode_switches"] = is_on, switches


def _detach_sizes(graph: fx.Graph) -> None:
    """Computes sizes from the graph's inputs, so that no tensor has to exist only to be measured."""
    inputs = symbol_inputs(graph)
    for node in graph.nodes:
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), _number_or_node)
        is_size = name_of(node) in ("size", "numel", "sym_size") or (
            node.target is getattr and node.args[1] == "shape"
        )
        if is_size and node.all_input_nodes[0].op != "placeholder" and example(node) is not None:
            with contextlib.suppress(UnsupportedError):
                sizes = Sizes(inputs)
                node.target = sizes.evaluator(example(node))
                node.op, node.args, node.kwargs = "call_function", tuple(sizes.needed), {}


def _spell_out_casts(graph: fx.Graph) -> None:
    """Under a GPU's autocast, gives a convolution or a Linear its input in the type that it computes in."""
    for node in list(graph.nodes):
        index = {"convolution": 2, "linear": 0}.get(name_of(node), len(node.args))
        if (
            index >= len(node.args)
            or not isinstance(x := node.args[index], fx.Node)
            or records_gradient(node)
        ):
            continue
        if (
            is_plain(example(x))
            and example(x).is_cuda
            and example(x).dtype is not (dtype := example(node).dtype)
        ):
            with graph.inserting_before(node):
                cast = graph.call_method("to", (x, dtype))
            cast.meta = node.meta | {"example_value": example(x).to(dtype)}
            node.update_arg(index, cast)


def _number_or_node(node: fx.Node) -> Any:
    """A guard may have fixed an integer that Dynamo first left open."""
    value = example(node)
    return int(value.node.expr) if isinstance(value, torch.SymInt) and value.node.expr.is_Integer else node


def _is_idle(node: fx.Node) -> bool:
    """Whether the node's readers may read its input instead."""
    name = name_of(node)
    if node.target is getattr:  # Dynamo leaves these behind where it has taken an attribute for a constant.
        return not node.users
    if name.rstrip("_") in _DROPOUTS:
        is_off = argument(node, 2, "training", node.kwargs.get("train")) is False
        return is_off or (name == "dropout" and argument(node, 1, "p") == 0)
    if name == "truediv" and isinstance(node.args[1], int | float) and node.args[1] == 1:  # As in diffusers.
        (source,) = node.all_input_nodes
        is_new = name_of(source) == "add" and len(source.users) == 1 and "out" not in source.kwargs
        return is_new and is_plain(example(source)) and example(source).is_floating_point()
    return name in ("expand", "expand_as") and all(_broadcasts_anyway(node, user) for user in node.users)


def _broadcasts_anyway(expanded: fx.Node, user: fx.Node) -> bool:
    others = [example(each) for each in user.all_input_nodes if each is not expanded]
    if name_of(user) not in _ARITHMETIC or len(others) != 1 or not isinstance(others[0], torch.Tensor):
        return False
    return example(expanded.all_input_nodes[0]).dim() > 0 and str(others[0].shape) == str(example(user).shape)


def _unwrite(node: fx.Node, places: dict[fx.Node, int]) -> None:
    """Turns a write in place into a new tensor, if nothing can tell the difference."""
    if not (twin := _twin_without_write(node)) or not isinstance(written := node.args[0], fx.Node):
        return
    operands = [example(each) for each in node.all_input_nodes]
    if not all(is_plain(each) and each.dtype is operands[0].dtype for each in operands):
        return
    root = written
    while bases := bases_of(root):
        if name_of(root) not in VIEWS or name_of(root) in ("getitem", "chunk", "split", "split_with_sizes"):
            return  # A part of a tensor has strides that a new one would not.
        root = bases[0]
    if records_gradient(node) and node.meta["mode_switches"] != root.meta["mode_switches"]:
        return  # A write that autograd does not record leaves the tensor its history. A new tensor has none.
    later = places[node]
    family = _aliases(root, later, places) - {written}
    if root.op not in ("call_function", "call_method") or any(
        places[user] > later for each in family for user in each.users
    ):
        return
    written.replace_all_uses_with(node, lambda user: places[user] > later)
    node.target, node.args, node.kwargs = twin
    node.meta["is_new"] = True


def _aliases(root: fx.Node, before: int, places: dict[fx.Node, int]) -> set[fx.Node]:
    found, pending = {root}, [root]
    while pending:
        base = pending.pop()
        views = {user for user in base.users if places[user] < before and base in bases_of(user)} - found
        found |= views
        pending += views
    return found


def _twin_without_write(node: fx.Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The target and arguments that give what a write in place does, as a new tensor."""
    name, target = name_of(node), node.target
    twin: Any = None
    if not node.args:
        return None
    if name in TRANSLATIONS and node.kwargs.get("inplace"):
        return target, node.args, {**node.kwargs, "inplace": False}
    if name[:1] == "i" and name[1:] in _ARITHMETIC:
        twin = getattr(operator, name[1:])
    elif name.endswith("_") and name[:-1] in TRANSLATIONS.keys() - VIEWS:
        if isinstance(target, torch._ops.OpOverload):
            twin = getattr(torch.ops.aten, name[:-1])
        else:
            twin = (
                name[:-1]
                if node.op == "call_method"
                else getattr(torch, name[:-1], None) or getattr(torch._C._nn, name[:-1], None)
            )
    return (twin, node.args, dict(node.kwargs)) if twin else None


def _name_inplace(graph: fx.Graph) -> None:
    """Passes the argument `inplace` by its name."""
    for node in graph.nodes:
        if name_of(node) in TRANSLATIONS and inspect.isfunction(node.target):
            names = list(inspect.signature(node.target).parameters)[: len(node.args)]
            if names[-1:] == ["inplace"]:
                node.args, node.kwargs = node.args[:-1], {**node.kwargs, "inplace": node.args[-1]}
