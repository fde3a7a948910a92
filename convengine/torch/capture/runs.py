"""Replaces the longest runs of a captured graph's nodes that a graph can hold, each by one call."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx
from torch._C._profiler import _RecordFunctionFast

from convengine.engine import Engine
from convengine.errors import UnsupportedError
from convengine.graph.compiled import CompiledGraph
from convengine.graph.nodes import Network
from convengine.graph.passes.views import inverse
from convengine.ir.tensor import DType
from convengine.torch.capture.calls import example, is_pure, name_of, order_of, reads_tensors, tensors_in
from convengine.torch.capture.constants import Constants
from convengine.torch.capture.quantized import QUANTIZE
from convengine.torch.capture.sizes import symbol_inputs
from convengine.torch.capture.translations import VIEWS
from convengine.torch.capture.translator import Translator, integer_type, require_translatable
from convengine.torch.functional import DTYPES

_PRODUCTS = {"linear", "matmul", "mm"}


def has_graphs(value: Tensor) -> bool:
    """Whether graphs have the tensor's device and type."""
    return value.dtype in (DTYPES if value.is_cuda else (torch.float32, torch.float64) * value.is_cpu)


class Run:
    """A graph, called with its feeds and then the values of its symbols."""

    def __init__(self, translator: Translator, results: Sequence[fx.Node], engine: Engine) -> None:
        graph, orders = translator.graph, [order_of(example(node)) for node in results]
        # A graph's outputs are row-major, so each is transposed to give the strides that PyTorch would.
        outputs = {
            node.name: graph.transpose(translator.values[node], order)
            for node, order in zip(results, orders, strict=True)
        }
        integers = {node.name: DType.of(dtype) for node in results if (dtype := integer_type(example(node)))}
        network = Network(outputs, graph._dtype, integers)
        self.graph = CompiledGraph(
            network, {each.name: each for each in network.inputs}, engine, str(example(results[0]).device)
        )
        self.time_s = 0.0  # Of the latest call.
        self.names = [each.name for each in network.inputs]
        self._axes = [None if order == tuple(sorted(order)) else inverse(order) for order in orders]
        self._values = translator.sizes.binder()

    def run(self, feeds: Sequence[Tensor], *numbers: int) -> list[Tensor]:
        """The results."""
        start = time.perf_counter()
        # A run may end after its `no_grad` block.
        feeds = [x.detach() if x.requires_grad else x for x in feeds]
        with _RecordFunctionFast("convengine::graph", feeds):
            outputs = self.graph._run(dict(zip(self.names, feeds, strict=True)), self._values(numbers))
        self.time_s = time.perf_counter() - start
        return [y.permute(axes) if axes else y for y, axes in zip(outputs.values(), self._axes, strict=True)]


class _Partitioner:
    """Walks the nodes in order. A run stays open until PyTorch reads from it, or may write to a tensor."""

    def __init__(self, graph: fx.Graph, constants: Constants, engine_of: Callable[[Tensor], Engine]) -> None:
        self.runs: list[Run] = []
        self._graph, self._constants, self._engine_of = graph, constants, engine_of
        self._symbols = symbol_inputs(graph)
        self._open: Translator | None = None
        self._kind: tuple[torch.dtype, torch.device] | None = None
        self._used = set(constants.used)  # Without the weights that only the open run has taken.

    def visit(self, node: fx.Node) -> None:
        """Takes the node into the open run, or notes why it stays with PyTorch."""
        if node in self._constants or (not reads_tensors(node) and node.op != "output"):
            return
        is_reader = self._open is not None and any(each in self._open.values for each in node.all_input_nodes)
        if name_of(node) in VIEWS and not (self._open and node.all_input_nodes[0] in self._open.values):
            node.meta["reason"] = "it is a view"
        else:
            try:
                self._take(node)
                return
            except UnsupportedError as error:
                node.meta["reason"] = str(error)
        if is_reader or not is_pure(node):
            self._close(node)

    def _take(self, node: fx.Node) -> None:
        require_translatable(node, self._constants)
        value = tensors_in(example(node.all_input_nodes[0] if name_of(node) == QUANTIZE else node))[0]
        if not has_graphs(value):
            raise UnsupportedError(f"graphs have no {value.dtype} on {value.device.type}")
        if all(each in self._constants or not tensors_in(example(each)) for each in node.all_input_nodes):
            raise UnsupportedError("it resizes a constant")
        if name_of(node) in _PRODUCTS and self._rounds_too_much(value):
            raise UnsupportedError("PyTorch's switches allow TF32 for convolutions, but not for this product")
        if (kind := (value.dtype, value.device)) != self._kind:
            self._close(node)
        self._open, self._kind = self._open or Translator(value.dtype, self._constants, self._symbols), kind
        self._like = value  # Of the run's floats.
        self._open.add(node)

    def _rounds_too_much(self, value: Tensor) -> bool:
        has_tf32 = (
            value.is_cuda
            and value.dtype is torch.float32
            and self._engine_of(value).config.precision == "tf32"
        )
        return has_tf32 and torch._C._get_fp32_precision_getter("cuda", "matmul") != "tf32"

    def _close(self, before: fx.Node) -> None:
        translator, self._open = self._open, None
        if translator is None:
            return
        members = translator.values
        # Without one of these a run would gain nothing. On a GPU, products alone are best left to Inductor.
        gains = {"convolution", *(_PRODUCTS if self._kind and self._kind[1].type == "cpu" else ())}
        if gains.isdisjoint(map(name_of, members)):
            for node in members:
                node.meta["reason"] = "no convolution is next to it"
            self._constants.used &= self._used
            return
        self._used |= self._constants.used
        # PyTorch makes the views that it reads, so that they alias their bases.
        kept: set[fx.Node] = set()
        for node in reversed(members):
            if any(user not in members or (user in kept and name_of(user) in VIEWS) for user in node.users):
                kept.add(node)
        if results := [node for node in members if node in kept and name_of(node) not in VIEWS]:
            self._replace(translator, results, before)
        for node in members:
            if node in kept and name_of(node) in VIEWS:
                before.prepend(node)
                node.meta["reason"] = "it is a view"

    def _replace(self, translator: Translator, results: Sequence[fx.Node], before: fx.Node) -> None:
        run = Run(translator, results, self._engine_of(self._like))
        feeds = {each.name: node for each, node in translator.feeds.items()}
        self.runs.append(run)
        with self._graph.inserting_before(before):
            call = self._graph.call_function(
                run.run, ([feeds[name] for name in run.names], *translator.sizes.needed)
            )
            call.meta["kind"] = "run"
            for index, node in enumerate(results):
                result = self._graph.call_function(operator.getitem, (call, index))
                result.meta = {key: node.meta[key] for key in ("example_value", "has_grad_mode")}
                node.replace_all_uses_with(result)


def replace_runs(graph: fx.Graph, constants: Constants, engine_of: Callable[[Tensor], Engine]) -> list[Run]:
    """Rewrites the graph, and leaves the nodes that nothing reads any more in it."""
    partitioner = _Partitioner(graph, constants, engine_of)
    for node in list(graph.nodes):
        partitioner.visit(node)
    return partitioner.runs
