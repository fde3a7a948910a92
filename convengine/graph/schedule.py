"""A network's steps for one size, before they have kernels."""

from __future__ import annotations

from typing import NamedTuple

from convengine.graph.nodes import Node
from convengine.graph.tensors import Tensor
from convengine.graph.weights import Weights
from convengine.ir.problem import Problem
from convengine.runtimes.graph_steps import GpuStep, GraphStep


class Task(NamedTuple):
    """One convolution or other step of a node, with its tensors by role. It writes `y`."""

    node: Node
    work: Problem | GraphStep | GpuStep
    tensors: dict[str, Tensor]
    overwritable: tuple[str, ...] = ()  # The roles that may be `y` itself.
    weights: Weights | None = None
