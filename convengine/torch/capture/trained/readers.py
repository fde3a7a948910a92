"""Has a GPU's fused norm add up the gradients from several readers of its result, or of its input.

Autograd would add them in a pass of its own, which moves three tensors where the norm reads one more.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from convengine.torch.capture.calls import example, is_pure, name_of, records_gradient
from convengine.torch.capture.trained.nodes import is_layer, on_gpu, result_of
from convengine.torch.capture.translations import VIEWS
from convengine.torch.training.pooling import global_mean


def give_aliases(graph: fx.Graph) -> None:
    """Rewrites the graph."""
    for call in [node for node in graph.nodes if "norm" in node.meta and on_gpu(node)]:
        x: Any = call.args[1]
        users, readers = list(call.users), _readers(call)
        means = [each for each in readers if each.target is global_mean]  # Their gradient is a broadcast.
        second = (means or readers)[-1:] if len(readers) > 1 else []
        later = [each for each in _readers(x) if each > call] if example(x).requires_grad else []
        if not (second or later):
            continue
        call.meta["norm"].has_aliases = True
        y, alias, own = (result_of(call, index, example(each)) for index, each in enumerate((call, call, x)))
        for user in users:
            user.replace_input_with(call, alias if user in second else y)
        for user in later:
            user.replace_input_with(x, own)


def _readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that read a tensor, in order. There are none if one might write to it, or to a view of it."""
    users = sorted(user for user in node.users if user.op != "output")
    is_safe = is_layer(node) and all(
        is_layer(user) or (is_pure(user) and name_of(user) not in VIEWS) for user in users
    )
    return [user for user in users if records_gradient(user)] if is_safe else []
