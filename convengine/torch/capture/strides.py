"""Fused layers give channels-last results. This gives the traced strides back to all that may notice."""

from __future__ import annotations

from torch import Tensor, fx

from convengine.graph.passes.views import inverse
from convengine.torch.capture.calls import bases_of, example, is_pure, name_of, order_of


def restore_strides(graph: fx.Graph) -> None:
    """Copies a tensor where it is made, so that all of its readers and views still share one."""
    is_free: dict[fx.Node, bool] = {}
    for node in reversed(graph.nodes):
        is_free[node] = all(
            "kind" in user.meta or (is_pure(user) and (is_free[user] or node not in bases_of(user)))
            for user in node.users
        )
    unsure: set[fx.Node] = set()
    for node in list(graph.nodes):
        kind = node.meta.get("kind")
        if kind == "run" or (kind != "layer" and unsure.isdisjoint(node.all_input_nodes)):
            continue
        if name_of(node) == "contiguous" and is_free[source := node.all_input_nodes[0]]:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif is_free[node] or bases_of(node):
            unsure.add(node)
            if (name := name_of(node)) in ("view", "view_as"):
                node.op, node.target = "call_method", name.replace("view", "reshape")
                node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}
        else:
            with graph.inserting_after(node):
                copy = graph.call_function(in_order, (node, order_of(example(node))))
            copy.meta = {
                "example_value": example(node),
                "has_grad_mode": node.meta.get("has_grad_mode", True),
            }
            node.replace_all_uses_with(copy)
            copy.update_arg(0, node)


def in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """The tensor, or a copy of it, that is dense with its axes in that order."""
    return x.permute(order).contiguous().permute(inverse(order))
