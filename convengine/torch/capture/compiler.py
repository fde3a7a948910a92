"""Has Dynamo compile one method of one frozen model."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
import torch._meta_registrations
import torch.fx.experimental._config
from torch import nn

from convengine.engine import Engine
from convengine.torch.capture.backend import frozen_backend
from convengine.torch.capture.snapshot import Snapshot

_MAX_SNAPSHOTS = (
    3  # A model that changes more often gets all of Dynamo's guards, which tell its states apart.
)
_DYNAMO_CONFIG = {
    "recompile_limit": 64,  # After a graph break, one function may serve each of a network's layers.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "specialize_float": True,
    "suppress_errors": True,  # The function then runs as Python, which also gives the model's own errors.
    "use_numpy_random_stream": True,
}
# These are quicker than `config.patch`. Each returns the function that undoes it.
_PATCHERS = (
    torch._dynamo.config._make_closure_patcher(**_DYNAMO_CONFIG),
    torch.fx.experimental._config._make_closure_patcher(use_duck_shape=False),  # type: ignore[attr-defined]
)
# PyTorch 2.11's version tests the remainder to no effect, and so guards on the parity of what is pooled.
torch._meta_registrations.div_rtn = operator.floordiv


class Compiler:
    """Runs `function(model, ...)` under Dynamo, with every extent open from the start.

    `is_stateful` says that the model's own calls change its attributes.
    """

    def __init__(self, function: Any, engine: Engine | None, is_stateful: bool) -> None:
        self._code, self._engine = function.__code__, engine
        self._snapshots_left = 0 if is_stateful else _MAX_SNAPSHOTS
        self._snapshot: Snapshot | None = None
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, model: nn.Module, *arguments: Any) -> Any:
        """The function's result."""
        compiled = self._compiled
        if not compiled or (self._snapshot and not self._snapshot.holds()):
            compiled = self._renew(model)
        undoers = [patch() for patch in _PATCHERS]
        try:
            return compiled(model, *arguments)
        finally:
            for undo in undoers:
                undo()

    def move_to(self, twin: nn.Module) -> None:
        """From now on, serves a model that is as the earlier one was before its calls."""
        if self._snapshot:
            self._snapshot = Snapshot(twin)

    def _renew(self, model: nn.Module) -> Callable[..., Any]:
        snapshot = Snapshot(model) if self._snapshots_left > 0 else None
        options: Any = {
            "engine": self._engine,
            **({"guard_filter_fn": self._needed_guards} if snapshot else {}),
        }
        # Dynamo keeps its graphs on the code object, so this has one of its own.
        own = FunctionType(self._code.replace(), {"__name__": __name__, "__builtins__": __builtins__})
        self._compiled = compiled = torch.compile(own, backend=frozen_backend, dynamic=True, options=options)
        self._snapshot, self._snapshots_left = snapshot, self._snapshots_left - 1
        return compiled

    def _needed_guards(self, guards: Sequence[Any]) -> list[bool]:
        snapshot = self._snapshot
        return snapshot.needed_guards(self._code.co_varnames[0], guards) if snapshot else [True] * len(guards)
