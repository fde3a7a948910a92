"""Has Inductor compile the stretches of a captured graph that stay with PyTorch on a GPU."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._triton import has_triton

from convengine.engine import Engine
from convengine.torch.capture.calls import (
    example,
    is_alias,
    is_pure,
    name_of,
    reads_tensors,
    records_gradient,
    tensors_in,
)
from convengine.torch.capture.strides import in_order
from convengine.torch.functional import convolve_in_python
from convengine.torch.handbacks import count_unfused

_MIN_OPERATIONS = 2  # A single one has nothing to be fused with.
_LIBRARY_CALLS = {"convolution", "linear", "matmul", "mm", "bmm", "scaled_dot_product_attention"}
_INDUCTOR_CONFIG = {"fallback_random": True, "freezing": False, "triton.cudagraphs": False}


def compile_leftovers(graph: fx.Graph, engine: Engine | None) -> int:
    """Replaces each stretch that is worth it by one call, and returns how many there are."""
    stretches: list[dict[fx.Node, None]] = [{}]
    for node in graph.nodes:
        is_scalar = is_pure(node) and not reads_tensors(node) and not tensors_in(example(node))
        if is_scalar and stretches[-1].keys().isdisjoint(node.all_input_nodes):
            continue  # It stays where it is, which is before the stretch's call.
        if _is_compilable(node):
            stretches[-1][node] = None
        elif stretches[-1]:
            stretches.append({})
    # Between segments, a gate's or a classifier's small tensors are not worth another node of autograd.
    is_fusable = _is_large if any("is_segment" in node.meta for node in graph.nodes) else _can_be_fused
    chosen = [list(each) for each in stretches if sum(map(is_fusable, each)) >= _MIN_OPERATIONS]
    if chosen and (reason := _obstacle(engine)):
        count_unfused(engine, f"what stays with PyTorch is not compiled, since {reason}")
        return 0
    for stretch in chosen:
        _replace(graph, stretch, engine)
    return len(chosen)


def _obstacle(engine: Engine | None) -> str:
    if engine and engine.config.deterministic:
        return "Inductor's kernels may differ from one process to the next"
    return "" if has_triton() else "Triton is not installed"


def _is_compilable(node: fx.Node) -> bool:
    if "kind" in node.meta or any(each.meta.get("kind") == "run" for each in node.all_input_nodes):
        return False
    if name_of(node) == "convolution":
        # Inductor has no kernel for one of ours. But each stretch that trains costs a node of autograd.
        return records_gradient(node)
    return (bool(name_of(node)) or node.target in (getattr, in_order)) and "has_grad_mode" in node.meta


def _can_be_fused(node: fx.Node) -> bool:
    is_work = not is_alias(node) and name_of(node) not in _LIBRARY_CALLS
    return is_work and any(map(_suits_inductor, tensors_in(example(node))))


def _is_large(node: fx.Node) -> bool:
    extents = (extent for each in tensors_in(example(node)) for extent in each.shape[2:])
    return _can_be_fused(node) and any(type(extent) is not int or extent > 1 for extent in extents)


def _suits_inductor(value: Tensor) -> bool:
    return value.is_cuda


def _replace(graph: fx.Graph, stretch: Sequence[fx.Node], engine: Engine | None) -> None:
    inside, own = set(stretch), fx.Graph()
    inputs = list(
        dict.fromkeys(each for node in stretch for each in node.all_input_nodes if each not in inside)
    )
    outputs = [node for node in stretch if not inside.issuperset(node.users)]

    def traceable_convolution(*arguments: Any) -> Tensor:
        is_deconv, axes, x, w, bias, steps, _ = arguments
        return convolve_in_python(is_deconv, axes, x, w, bias, steps, engine)

    twins = {node: own.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    # Dynamo traces it again, with open extents. Those that are fixed here are to be constants of its kernels.
    for node in inputs:
        for axis, extent in enumerate(example(node).shape if isinstance(example(node), Tensor) else ()):
            if type(extent) is int or extent.node.expr.is_Integer:
                own.call_function(torch._dynamo.mark_static, (twins[node], axis))
    for node in stretch:
        twins[node] = own.node_copy(node, twins.__getitem__)
        twins[node].meta = {}
        if name_of(node) == "convolution":
            twins[node].target = traceable_convolution
    own.output(tuple(twins[node] for node in outputs))
    is_dynamic = any(isinstance(example(each), torch.SymInt) for each in graph.find_nodes(op="placeholder"))
    forward = fx.GraphModule({}, own).forward
    compiled = torch.compile(forward, backend=functools.partial(_inductor, engine), dynamic=is_dynamic)

    def stretch_for_inductor(*values: Any) -> Any:
        return compiled(*values)

    with graph.inserting_before(stretch[-1].next):
        call = graph.call_function(stretch_for_inductor, tuple(inputs))
        for index, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (call, index))
            result.meta = {"example_value": example(node)}
            node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(stretch):
        graph.erase_node(node)


def _inductor(engine: Engine | None, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    try:
        compiled: Any = compile_fx(module, inputs, config_patches=_INDUCTOR_CONFIG)
    except torch._dynamo.exc.RestartAnalysis:
        raise
    except Exception as error:
        count_unfused(
            engine, f"what stays with PyTorch is not compiled, since Inductor raised {type(error).__name__}"
        )
        compiled = module.forward
    function: Callable[..., Any] = compiled
    return function
