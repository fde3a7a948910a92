"""A captured graph with the values of its weights folded in."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from convengine.engine import Engine
from convengine.torch.capture.calls import (
    bases_of,
    example,
    is_pure,
    label_of,
    name_of,
    records_gradient,
    with_bases,
)
from convengine.torch.capture.canonical import copy_of
from convengine.torch.capture.constants import Constants
from convengine.torch.capture.layers import replace_layers
from convengine.torch.capture.leftovers import compile_leftovers
from convengine.torch.capture.runs import replace_runs
from convengine.torch.capture.strides import restore_strides
from convengine.torch.capture.trained import replace_trained
from convengine.torch.capture.watch import Watch, can_watch
from convengine.torch.engines import engine_for

_MIN_LAZY_SIZE = 2**14


class Folded:
    """What computes a captured graph for as long as `watch` sees no change.

    `weights` are the indices of the inputs that may be taken for constants.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        root: fx.GraphModule,
        graph: fx.Graph,
        inputs: Sequence[Any],
        weights: Collection[int],
        engine: Engine | None,
    ) -> None:
        graph = copy_of(graph)
        placeholders = list(graph.find_nodes(op="placeholder"))
        with torch._C._DisableAutocast():
            fixed = [placeholders[index] for index in weights if can_watch(inputs[index])]
            constants = Constants(graph, dict(zip(placeholders, inputs, strict=True)), fixed)
            self.layers = [*replace_layers(graph, constants, engine)]
        self.runs = replace_runs(graph, constants, lambda value: engine or engine_for(value))
        _keep_constant_outputs(graph, constants)
        for node in reversed(graph.nodes):
            if not node.users and node.op != "placeholder" and (node in constants or is_pure(node)):
                graph.erase_node(node)
        _read_copies_of_folded_weights(graph, constants)
        self.layers += replace_trained(graph, engine)
        left = [
            node
            for node in graph.nodes
            if "reason" in node.meta and node.op != "output" and "kind" not in node.meta
        ]
        # By operation and reason: the places of the nodes that PyTorch runs.
        self.left: dict[tuple[str, str], list[str]] = {}
        for node in left:
            operation = name_of(node) or getattr(node.target, "__name__", str(node.target))
            self.left.setdefault((operation, node.meta["reason"]), []).append(label_of(node))
        used, suspects = (
            [i for i, node in enumerate(placeholders) if node in each]
            for each in (constants.used, constants.suspects)
        )
        self.watch = Watch(inputs, used, suspects)
        self.used = used
        restore_strides(graph)
        self.compiled_stretches = compile_leftovers(graph, engine)
        self.forward = fx.GraphModule(root, graph).forward


def _keep_constant_outputs(graph: fx.Graph, constants: Constants) -> None:
    """Such as the weights that a hook for `weight_norm` stores. Each call gets a copy, lazy if large."""
    for node in graph.output_node().all_input_nodes:
        if (
            node in constants
            and node.op != "placeholder"
            and not bases_of(node)
            and isinstance(example(node), torch.Tensor)
        ):
            kept = torch._lazy_clone(constants.take(node))
            node.op, node.target, node.args, node.kwargs = "call_function", _copier(kept), (), {}


def _read_copies_of_folded_weights(graph: fx.Graph, constants: Constants) -> None:
    """A kernel that read one of these itself could clear its mark, and each call would check its values."""
    returned = with_bases(graph, graph.output_node().all_input_nodes)
    for node in constants.used - returned:
        if node.users and not any(map(records_gradient, node.users)):
            copy = constants.take(node)
            if copy.stride() == example(node).stride():
                with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                    twin = graph.call_function(_giver(copy))
                twin.meta["example_value"] = example(node)
                node.replace_all_uses_with(twin)


def _giver(kept: torch.Tensor) -> Any:
    def weight() -> torch.Tensor:
        return kept

    return weight


def _copier(kept: torch.Tensor) -> Any:
    def constant() -> torch.Tensor:
        return kept.clone() if kept.numel() < _MIN_LAZY_SIZE else torch._lazy_clone(kept)

    return constant
