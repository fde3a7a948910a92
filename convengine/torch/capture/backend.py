"""The backend of `torch.compile`, which the entry point `convengine` names."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.utils.weak import WeakIdKeyDictionary

from convengine.api import default_engine
from convengine.arrays.torch import PLAIN_TYPES
from convengine.engine import Engine
from convengine.errors import ArgumentError, brief
from convengine.torch.capture import canonical
from convengine.torch.capture.calls import ancestors, example, is_plain, name_of
from convengine.torch.capture.folded import Folded
from convengine.torch.capture.replays import Samples
from convengine.torch.capture.translator import NEEDS_GRADIENT
from convengine.torch.capture.watch import Watch
from convengine.torch.engines import engine_numbered, gpu_switches, require_engine
from convengine.torch.functional import convolution
from convengine.torch.handbacks import count_unfused
from convengine.torch.observers import is_intercepted
from convengine.torch.visits import Visit, is_inferring, visits

torch.compiler.allow_in_graph(convolution)

_MAX_WASTED_FOLDS = 2  # For one weight, in a row.
_SAMPLING = (
    "a CUDA graph may change its weights, so each call waits for the GPU to compare them. "
    "options={'freezing': True} says that none does"
)
_FIRST_REVIEW = 8  # Restless weights are watched for one call after this many, and after each doubling.


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles a graph that Dynamo has captured. The options are `engine` and `freezing`.

    `freezing` promises that no CUDA graph writes the weights, or is replayed after they have changed.
    """
    options = dict(options or {})
    require_engine(engine := options.pop("engine", None))
    is_frozen = options.pop("freezing", torch._inductor.config.freezing)
    if options:
        raise ArgumentError(f"options has {brief(list(options))}; expected only 'engine' and 'freezing'")
    return Captured(module, inputs, engine, is_frozen).run


def frozen_backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any]
) -> Callable[..., Any]:
    """The backend for frozen models."""
    run = Captured(module, inputs, options["engine"], is_frozen=True).run

    def in_callers_mode(*inputs: Any) -> Any:
        with torch.inference_mode() if is_inferring.get() else contextlib.nullcontext():
            return run(*inputs)

    # The model's state, or a container that it was given, may hold tensors that only this mode can write.
    return (
        in_callers_mode if any(isinstance(each, Tensor) and each.is_inference() for each in inputs) else run
    )


class _Instance:
    """What is folded for one set of weights. Dynamo uses a graph for every module that its guards fit."""

    def __init__(self) -> None:
        self.folded: Folded | None = None
        self.samples: Samples | None = None  # Of the folded weights that a CUDA graph could change.
        self.settings: object = None  # What chose its engine.
        self.calls = 0  # Since it was folded.
        self.restless: set[int] = set()  # The weights that change in every call, and so are not folded.
        self.replayed: set[int] = set()  # Likewise, for those that a CUDA graph changes.
        self._was_replayed = False
        self._wasted: Counter[int] = Counter()
        self._review: Watch | None = None

    def is_stale(self, inputs: Sequence[Any]) -> bool:
        """Whether a folded weight has changed, or a restless one has come to rest."""
        if self.samples and self.folded and torch.cuda.is_current_stream_capturing():
            self.samples.assert_in_replays()
            return self.folded.watch.have_moved(inputs)
        if self.folded and (changed := self.folded.watch.changed(inputs)):
            self._wasted = Counter({index: self._wasted[index] + 1 for index in changed if self.calls == 1})
            self.restless |= {index for index, count in self._wasted.items() if count >= _MAX_WASTED_FOLDS}
            return True
        if self.samples and self.folded:
            self.samples.may_be_replayed |= self.folded.watch.has_seen_access
            if self.samples.have_changed():
                # No mark will show when these rest either, so a review would find them still.
                self.replayed |= {*self.folded.used} if self.calls == 1 and self._was_replayed else set()
                self._was_replayed = self.calls == 1
                return True
        review, self._review = self._review, None
        if review and (resting := self.restless - review.changed(inputs)):
            self.restless -= resting
            return True
        if self.restless and self.calls >= _FIRST_REVIEW and self.calls.bit_count() == 1:
            self._review = Watch(inputs, sorted(self.restless))
        return False


class Captured:
    """One captured graph. Unless it `is_frozen`, it looks out for CUDA graphs that change its weights."""

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], engine: Engine | None, is_frozen: bool
    ) -> None:
        canonical.convert(module, engine._number if engine else 0)
        convs: list[Any] = [node for node in module.graph.nodes if name_of(node) == "convolution"]
        numbers = {node.args[-1] for node in convs}
        self._module, self._engine = module, engine or engine_numbered(max(numbers, default=0))
        self._end = _end_of(module)
        self._obstacle = canonical.obstacle(module.graph)
        if len(numbers) > 1:
            self._obstacle = "its convolutions have different engines"
        # DistributedDataParallel splits a graph, and gives the parts fake inputs, which hide their classes.
        self._awaits_inputs = any(type(each) is FakeTensor for each in inputs)
        self._refuse_subclasses([each for each in inputs if type(each) is not FakeTensor])
        self._is_frozen, self._has_convs = is_frozen, bool(convs)
        self._on_gpu = any(each.is_cuda for each in inputs if isinstance(each, Tensor))
        if not convs and not self._on_gpu:
            self._obstacle = "it has no convolution"
        self._graph = module.graph if self._obstacle else canonical.canonical(module.graph)
        placeholders = list(module.graph.find_nodes(op="placeholder"))
        self._weights = {index for index, node in enumerate(placeholders) if _is_weight(node)}
        self._fixed = [index for index in self._weights if not example(placeholders[index]).requires_grad]
        filters = (node for conv in convs for node in sorted(ancestors(conv.args[3])) if _is_weight(node))
        self._owner = next(map(placeholders.index, filters), None)  # The input that tells modules apart.
        self._instances = WeakIdKeyDictionary()
        self._lock = threading.Lock()

    def run(self, *inputs: Any) -> Any:
        """The graph's outputs."""
        start = time.perf_counter()
        if self._awaits_inputs:
            self._refuse_subclasses(inputs)
            self._awaits_inputs = False
        obstacle = self._obstacle or self._obstacle_now(inputs)
        if obstacle:
            if self._has_convs:
                count_unfused(self._engine, obstacle)
            folded, is_new, outputs = None, False, self._module.forward(*inputs)
        else:
            with self._lock:
                folded, is_new = self._folded(inputs)
            outputs = folded.forward(*inputs)
        if (seen := visits.get()) is not None:
            seen.append(Visit(folded, obstacle, self._end, time.perf_counter() - start, is_new))
        return outputs

    def _refuse_subclasses(self, inputs: Sequence[Any]) -> None:
        if any(isinstance(each, Tensor) and type(each) not in PLAIN_TYPES for each in inputs):
            self._obstacle = "an input is of a subclass of Tensor"

    def _obstacle_now(self, inputs: Sequence[Any]) -> str:
        if is_intercepted():
            return "a mode or transform of PyTorch's is at work"
        # PyTorch 2.11's guards miss `requires_grad_()` on a parameter.
        if torch.is_grad_enabled() and any(inputs[index].requires_grad for index in self._fixed):
            return "a weight's gradient is needed, which it was not at first"
        return ""

    def _folded(self, inputs: Sequence[Any]) -> tuple[Folded, bool]:
        """What serves these weights, and whether it is new."""
        owner = self._module if self._owner is None else inputs[self._owner]
        if (instance := self._instances.get(owner)) is None:
            instance = self._instances[owner] = _Instance()
        settings = None if self._engine else (default_engine(), self._on_gpu and gpu_switches())
        if instance.is_stale(inputs) or instance.settings != settings or not instance.folded:
            instance.folded = instance.samples = None
            weights = self._weights - instance.restless - instance.replayed
            instance.folded = folded = Folded(self._module, self._graph, inputs, weights, self._engine)
            instance.settings, instance.calls = settings, 0
            if not self._is_frozen and (sampled := [inputs[i] for i in folded.used if inputs[i].is_cuda]):
                instance.samples = Samples(sampled)
                if instance.samples.may_be_replayed:
                    count_unfused(self._engine, _SAMPLING)
            reasons = {reason for operation, reason in folded.left if operation == "convolution"}
            # Training is no slower way.
            for reason in reasons if self._is_frozen else reasons - {NEEDS_GRADIENT}:
                count_unfused(self._engine, f"a convolution is not fused, since {reason}")
            if folded.watch.compares_memory:
                count_unfused(
                    self._engine,
                    "its weights lie in a file or an array, so each call compares them with a copy",
                )
        instance.calls += 1
        return instance.folded, instance.calls == 1


def _is_weight(node: fx.Node) -> bool:
    """Whether the node is an input that Dynamo took from a module's parameters or buffers."""
    is_static = node.op == "placeholder" and node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(is_static) and is_plain(example(node)) and all(type(n) is int for n in example(node).shape)


def _end_of(module: fx.GraphModule) -> str:
    """What made Dynamo end the graph before the function's end, or ""."""
    end: Any = getattr(module, "compile_subgraph_reason", None)
    if not end or not end.graph_break:
        return ""
    place = "".join(f" ({frame.filename}:{frame.lineno})" for frame in end.user_stack[-1:])
    return f"{end.reason.strip().splitlines()[0]}{place}"
