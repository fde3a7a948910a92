"""The method of a frozen model that has Dynamo capture the model's own."""

from __future__ import annotations

import copy
import time
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils import _pytree

from convengine.engine import Engine
from convengine.torch.conversion import CONVS, DECONVS, Redirection, wrapper_of
from convengine.torch.handbacks import count_unfused
from convengine.torch.methods import Computation, DeepCopy, Maker, method_in
from convengine.torch.observers import is_intercepted
from convengine.torch.visits import Trip, is_inferring, is_recording, recording

if TYPE_CHECKING:
    from convengine.torch.capture.compiler import Compiler


def _call(frozen_model_: nn.Module, name: str, args: Any, kwargs: Any) -> Any:
    """Calls the method as it was before freezing. Guards tell the model by a name that no other code has."""
    if (hidden := getattr(frozen_model_, f"_{name}_before_freezing", None)) is not None:
        return hidden(*args, **kwargs)
    return getattr(type(frozen_model_), name)(frozen_model_, *args, **kwargs)


@dataclass(frozen=True)
class Capture:
    """What `freeze` has found out about a method. Copies and pickles of the model hold this."""

    name: str
    is_stateful: bool = False  # Its calls change the model's attributes.
    obstacle: str = ""  # Why nothing may be captured.

    def __call__(self, module: nn.Module, engine: Engine | None) -> FrozenMethod:
        """Freezes the module's method."""
        return FrozenMethod(module, engine, self)


class FrozenMethod(Computation):
    """Hides one method of a model. It holds the model strongly, as a bound method does."""

    def __init__(self, module: nn.Module, engine: Engine | None, capture: Capture) -> None:
        self.name, self.capture = capture.name, capture
        self.trip: Trip | None = None  # The latest call.
        self.compiler: Compiler | None = None
        self._owner = module
        self._knows_grad_mode = False
        # Another library's attribute stays in force, and goes into copies, under another name.
        if self.name in vars(module) and not method_in(vars(module)[self.name]):
            vars(module)[f"_{self.name}_before_freezing"] = vars(module)[self.name]
        super().__init__(module, engine)
        if hasattr(type(module), DeepCopy.name):
            vars(module)[DeepCopy.name] = DeepCopy(module, engine)
        if callable(own := getattr(type(module), self.name, None)):
            vars(module)[self.name] = MethodType(wrapper_of(own), self)

    def take_over(self, other: FrozenMethod) -> None:
        """Takes what has been compiled for a copy of the model, which must not run again."""
        self.trip, self.compiler = other.trip, other.compiler
        if self.compiler:
            self.compiler.move_to(self._owner)

    def maker(self) -> Maker:
        """What gives a copy of the module this method."""
        return self.capture

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model's own method, captured if it can be."""
        if not torch.compiler.is_dynamo_compiling():
            return self._run(args, kwargs)
        return (self._run_outside_dynamo if _may_break_graph() else self._as_python)(args, kwargs)

    def _as_python(self, args: Any, kwargs: Any) -> Any:
        if not isinstance(self._owner, CONVS + DECONVS):
            return _call(self._owner, self.name, args, kwargs)
        with Redirection(self.engine):  # In place of the method that `convert` would have put here.
            return _call(self._owner, self.name, args, kwargs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        start = time.perf_counter()
        leaves = _pytree.tree_leaves((args, kwargs)) if kwargs or set(map(type, args)) - {Tensor} else args
        if obstacle := self._obstacle(leaves):
            seen, result = [], self._as_python(args, kwargs)
        else:
            with recording() as seen, torch.set_grad_enabled(self._keeps_grad_mode()):
                call = self._outside_inference_mode if torch.is_inference_mode_enabled() else self._captured
                result = call(args, kwargs)
            obstacle = "" if seen else "Dynamo captured nothing"
        if obstacle:
            count_unfused(self.engine, obstacle)
        self.trip = Trip(seen, obstacle, time.perf_counter() - start)
        return result

    _run_outside_dynamo = _disable_dynamo(_run)

    def _keeps_grad_mode(self) -> bool:
        """Nothing can compile while a CUDA graph is captured, so that may go without a mode that is new."""
        if not torch.is_grad_enabled():
            return False
        self._knows_grad_mode |= not (
            torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        )
        return self._knows_grad_mode

    def _captured(self, args: Any, kwargs: Any) -> Any:
        if self.compiler is None:
            from convengine.torch.capture.compiler import Compiler

            _own_weights(self._owner)
            self.compiler = Compiler(_call, self.engine, self.capture.is_stateful)
        return self.compiler(self._owner, self.name, args, kwargs)

    def _outside_inference_mode(self, args: Any, kwargs: Any) -> Any:
        """Dynamo would compile again for that mode, so `no_grad` stands in for it."""
        token = is_inferring.set(True)
        try:
            with torch.inference_mode(False), torch.no_grad():
                aliases = {id(each): _ordinary(each) for each in (*args, *kwargs.values())}
                named = {name: aliases[id(each)] for name, each in kwargs.items()}
                return self._captured(tuple([aliases[id(each)] for each in args]), named)
        finally:
            is_inferring.reset(token)

    def _obstacle(self, leaves: Any) -> str:
        if (
            is_intercepted()
            or torch._C._is_tracing()
            or any(isinstance(each, torch.fx.Proxy) for each in leaves)
        ):
            return "a tracer, mode or transform of PyTorch's is at work"
        if getattr(self._owner, "_is_replica", False):
            return "DataParallel makes its replicas anew in each call"
        if torch.is_grad_enabled() and any(
            isinstance(each, Tensor) and each.requires_grad for each in leaves
        ):
            return "its gradients are needed"
        return self.capture.obstacle


@torch.inference_mode(False)
def _own_weights(module: nn.Module) -> None:
    """Moves the weights that `torch.load` made, which cannot be told from those that an array shares."""
    memo: dict[int, Any] = {}
    for weight in (*module.parameters(), *module.buffers()):
        is_dense = weight.is_cpu and weight.layout is torch.strided
        if is_dense and not (weight.untyped_storage().resizable() or weight.untyped_storage().is_shared()):
            weight.data = copy.deepcopy(weight.data, memo)


def _ordinary(x: Any) -> Any:
    """For an inference tensor, an alias that is not one."""
    if type(x) is not Tensor or x.layout is not torch.strided or not x.is_inference():
        return x
    empty = torch.empty(0, dtype=x.dtype, device=x.device)
    return empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _may_break_graph() -> bool:
    """Whether a frozen model may leave the graph that Dynamo is capturing, to run its own."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if is_recording():  # The graph is a frozen model's too.
        return False
    if is_whole := InstructionTranslator.current_tx().one_graph:
        count_unfused(None, "a frozen model is inside a graph that must be whole")
    return not is_whole


vars(_may_break_graph)["_dynamo_marked_constant"] = True  # As in handbacks.py.
