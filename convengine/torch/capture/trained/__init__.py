"""Replaces what lies between the convolutions of a captured graph whose gradients are needed."""

from __future__ import annotations

from torch import fx

from convengine.engine import Engine
from convengine.errors import UnsupportedError
from convengine.torch.capture.calls import name_of, records_gradient
from convengine.torch.capture.trained import pools
from convengine.torch.capture.trained.convolutions import replace_convolutions
from convengine.torch.capture.trained.norms import NORMS, count_together, replace_norm
from convengine.torch.capture.trained.readers import give_aliases
from convengine.torch.handbacks import count_unfused


def replace_trained(graph: fx.Graph, engine: Engine | None) -> list[str]:
    """Rewrites the graph, and returns the names of what it has fused."""
    names = []
    for node in list(graph.nodes):
        name = name_of(node)
        if node._erased or not records_gradient(node):
            continue
        try:
            if name in (*NORMS, "mul"):
                names.append(replace_norm(node, engine))
            elif name == "mean" or name.startswith("adaptive_avg_pool"):
                pools.replace_mean(node)
            elif name in pools.WINDOWS:
                names.append(pools.replace_windows(node, engine))
        except UnsupportedError as error:
            if name in NORMS:
                node.meta["reason"] = str(error)
                count_unfused(engine, f"a norm trains in PyTorch, since {error}")
    if names:
        count_together(graph)
        names += replace_convolutions(graph, engine)
        give_aliases(graph)
    return [f"{name}, forward and backward" for name in names]
