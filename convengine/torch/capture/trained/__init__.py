"""Fuses the part of a captured graph whose gradients are needed: into layers, and those into segments."""

from __future__ import annotations

from torch import fx

from convengine.engine import Engine
from convengine.errors import UnsupportedError
from convengine.torch.capture.calls import name_of, records_gradient
from convengine.torch.capture.trained import norms, pools
from convengine.torch.capture.trained.convolutions import replace_convolution
from convengine.torch.capture.trained.segments import replace_layers
from convengine.torch.handbacks import count_unfused


def replace_trained(graph: fx.Graph, engine: Engine | None) -> list[str]:
    """Rewrites the graph, and returns the names of what it has fused.

    Without a norm or a scaling it changes nothing, since Inductor then does better with the graph as a whole.
    """
    names: list[str] = []
    for node in _recorded(graph):
        name = "" if node._erased else name_of(node)
        try:
            if name in (*norms.NORMS, "mul"):
                names.append(norms.replace_norm(node))
            elif names and (name == "mean" or name.startswith("adaptive_avg_pool")):
                pools.replace_mean(node)
            elif names and name in pools.WINDOWS:
                names.append(pools.replace_windows(node))
        except UnsupportedError as error:
            if name in norms.NORMS:
                node.meta["reason"] = str(error)
                count_unfused(engine, f"a norm trains in PyTorch, since {error}")
    if not names:
        return []
    norms.count_together(graph)
    for node in _recorded(graph):
        if name_of(node) == "convolution":
            names += replace_convolution(node, engine)
        elif not node._erased:
            norms.replace_activation(node)
    replace_layers(graph, engine)
    return [f"{name}, forward and backward" for name in names]


def _recorded(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op != "placeholder" and records_gradient(node)]
