"""Makes the stages of a model, each of which reads and writes named arrays."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from convengine.engine import Engine
from convengine.errors import UnavailableError
from convengine.graph.extents import Symbol, Values, symbol_of, symbols_in
from convengine.graph.nodes import Node
from convengine.onnx.calls import Scope
from convengine.onnx.importer import Imported, Kind, Step, label_of
from convengine.onnx.partition import Part, partition
from convengine.onnx.sessions import ForeignStage, Piece, onnx_runtime
from convengine.onnx.translation import translate
from convengine.onnx.values import Given, Integers, Value, expressions_of, follows_from_shapes


class Stage(Protocol):
    """A part of a model that one runtime computes in one call."""

    inputs: list[str]

    def run(self, arrays: dict[str, Any], symbols: Values) -> None:
        """Adds its results to `arrays`, and the extents that it finds out to `symbols`."""

    def explain(self) -> str:
        """What it does, and how long that takes."""

    def summary(self) -> dict[str, Any]:
        """The same as `explain`, for JSON."""


class GraphStage:
    """A stage that is one of our graphs."""

    def __init__(
        self, scope: Scope, outputs: Iterable[str], symbols: set[Symbol], engine: Engine | None, device: str
    ) -> None:
        self.outputs = list(outputs)
        for name in self.outputs:
            scope.graph.output(
                name, scope.node(name, may_be_integers=True), scope.dtype_of(scope.values[name])
            )
        self.inputs = list(scope.inputs)
        self.graph = scope.graph.compile(engine, device=device)
        self.symbols = symbols - {symbol_of(n) for node in scope.inputs.values() for n in node.shape}

    def run(self, arrays: dict[str, Any], symbols: Values) -> None:
        feeds = {name: arrays[name] for name in self.inputs}
        arrays.update(self.graph._run(feeds, {each: symbols[each] for each in self.symbols}))

    def explain(self) -> str:
        return f"convengine\n{self.graph.explain()}"

    def summary(self) -> dict[str, Any]:
        return {"runtime": "convengine", "steps": [step._asdict() for step in self.graph._report()]}


def is_one_graph(model: Imported) -> bool:
    """Whether the graph that the import has built is the whole model."""
    return (
        all(step.kind is not Kind.FOREIGN for step in model.steps)
        and model.scope.inputs.keys() == model.inputs.keys()
        and all(isinstance(model.values[name], Node | Integers) for name in model.outputs)
    )


def stages_of(model: Imported, engine: Engine | None) -> list[Stage]:
    """The model's stages, in order. Outputs that follow from shapes are left to the caller."""
    if is_one_graph(model):
        return [GraphStage(model.scope, dict.fromkeys(model.outputs), set(), engine, model.device)]
    _require_runtime(model)
    # From the last to the first, since a stage gives only what those after it need.
    names = set(model.outputs)
    symbols = _symbols(model.values[name] for name in names if follows_from_shapes(model.values[name]))
    planned: list[GraphStage | Piece] = []
    for part in reversed(partition(model)):
        if part.kind is Kind.FOREIGN:
            stage: GraphStage | Piece = Piece(model, part.steps, names, symbols)
        elif outputs := [name for step in part.steps for name in step.writes if name in names]:
            stage = _graph_stage(model, part, outputs, engine)
        else:
            continue
        if stage.outputs:
            planned.append(stage)
            names.update(stage.inputs)
            symbols |= stage.symbols
    types: dict[str, str] = {}
    return [ForeignStage(each, types) if isinstance(each, Piece) else each for each in reversed(planned)]


def _symbols(values: Iterable[Value]) -> set[Symbol]:
    return symbols_in(tuple(map(expressions_of, values)))


def _graph_stage(model: Imported, part: Part, outputs: Sequence[str], engine: Engine | None) -> GraphStage:
    """Translates the steps again, with inputs in place of what other stages compute."""
    own = {name for step in part.steps for name in step.writes}
    outer = {name: model.values[name] for step in part.steps for name in step.reads if name not in own}
    crossing: dict[str, Value] = {
        name: Given(model.scope.dtype_of(value), value.shape)
        for name, value in outer.items()
        if not follows_from_shapes(value) and not isinstance(value, Given)
    }
    scope = Scope(model.scope.dtype, model.scope.opset, ChainMap(crossing, outer))
    scope.extents = model.scope.extents
    for step in part.steps:
        scope.values.update(zip(step.node.output, translate(step.node, scope, set()), strict=False))
    used = (value for name, value in outer.items() if name in scope.inputs or follows_from_shapes(value))
    return GraphStage(scope, outputs, _symbols(used), engine, model.device)


def _require_runtime(model: Imported) -> None:
    foreign: list[Step] = [step for step in model.steps if step.kind is Kind.FOREIGN]
    if foreign and not onnx_runtime():
        groups: dict[tuple[str, str], list[Step]] = {}
        for step in foreign:
            groups.setdefault((step.node.op_type, step.reason), []).append(step)
        lines = [
            f"{label_of(first.node)}{f' and {len(rest)} more' if rest else ''}: {first.reason}"
            for first, *rest in groups.values()
        ]
        raise UnavailableError(
            f"{model.label} has {len(foreign)} nodes that need ONNX Runtime, which is not installed: "
            'pip install ".[onnxruntime]"\n  ' + "\n  ".join(lines)
        )
