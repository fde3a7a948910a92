"""Loads the `state_dict` of a model that release 1 of `freeze` made.

That named each traced layer `<its node>_frozen`, and folded the batch norm after it into its weights.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from convengine.engine import Engine
from convengine.errors import ArgumentError
from convengine.torch.conversion import CONVS, DECONVS
from convengine.torch.methods import Computation, Maker

_OLD_KEY = re.compile(r"((?:.*\.)?)(\w+)_frozen\.weight")


class OldKeys:
    """Knows the calls of a model's layers on the example, and the norm after each."""

    def __init__(self) -> None:
        self._calls: list[list[str]] = []

    @contextlib.contextmanager
    def learning(self, model: nn.Module) -> Iterator[None]:
        """Learns from the block's call of the model."""
        paths = {module: path for path, module in model.named_modules()}
        latest: list[object] = []

        def after_layer(module: nn.Module, _inputs: object, y: object) -> None:
            self._calls.append([paths[module], ""])
            latest[:] = [y]

        def before_norm(module: nn.Module, inputs: tuple[object, ...]) -> None:
            if latest and inputs and inputs[0] is latest.pop():
                self._calls[-1][1] = paths[module]

        with contextlib.ExitStack() as hooks:
            for module in paths:
                if isinstance(module, (*CONVS, *DECONVS, nn.Linear)):
                    hooks.enter_context(module.register_forward_hook(after_layer))
                elif "running_var" in module._buffers:
                    hooks.enter_context(module.register_forward_pre_hook(before_norm))
            yield

    def __call__(self, model: nn.Module, engine: Engine | None) -> None:
        """Has the model accept old keys."""
        _Load(model, self)

    def rename(self, model: nn.Module, state: dict[str, Any], prefix: str) -> None:
        """Gives old keys the model's own names. A norm that was folded then only adds its layer's bias."""
        matches = [_OLD_KEY.fullmatch(key.removeprefix(prefix)) for key in state if key.startswith(prefix)]
        own = model.state_dict() if any(matches) else {}
        if not (graphs := {match[1] for match in matches if match and match[0] not in own}):
            return
        old = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        new: dict[str, Tensor] = {}
        for graph in graphs:
            nodes = fx.Graph()
            for layer, norm in (call for call in self._calls if call[0].startswith(graph)):
                name = f"{graph}{nodes.call_module(layer.removeprefix(graph)).name}_frozen"
                if f"{name}.weight" in old:
                    folded = norm if norm and f"{norm}.running_var" not in old else ""
                    _unfold(
                        model, layer, folded, old.pop(f"{name}.weight"), old.pop(f"{name}.bias", None), new
                    )
        # A graph dropped the modules that it did not call, and stored every tensor that it read.
        unused = {key: value for key, value in own.items() if key.startswith(tuple(graphs))}
        kept = {
            key: value
            for key, value in old.items()
            if key in own or "_frozen." in key or not key.startswith(tuple(graphs))
        }
        state.update({prefix + key: value for key, value in (unused | kept | new).items()})


class _Load(Computation):
    """Overrides the method that `load_state_dict` calls first. A hook would not follow a shallow copy."""

    name = "_load_from_state_dict"

    def __init__(self, module: nn.Module, keys: OldKeys) -> None:
        super().__init__(module, None)
        self._keys = keys

    def maker(self) -> Maker:
        """What gives a copy of the module this method."""
        return self._keys

    def __call__(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        module = self.module()
        self._keys.rename(module, state, prefix)
        getattr(type(module), self.name)(module, state, prefix, *rest)


def _unfold(
    model: nn.Module, path: str, norm_path: str, weight: Tensor, bias: Tensor | None, new: dict[str, Tensor]
) -> None:
    """Adds one call's keys. A layer that is called twice may have had another norm folded in each time."""
    layer: Any = model.get_submodule(path)
    norm: Any = model.get_submodule(norm_path) if norm_path else None
    weight = weight.squeeze((2, 3)) if isinstance(layer, nn.Linear) else weight
    first = new.setdefault(f"{path}.weight", weight)
    if bias is not None and layer.bias is not None:
        bias = bias - new.setdefault(f"{path}.bias", bias)
    scale: Any = 1.0
    if not torch.equal(first, weight):
        rows, wanted = first.flatten(1).double(), weight.flatten(1).double()
        scale = ((rows * wanted).sum(1) / rows.square().sum(1)).nan_to_num(1)
        is_scaled = torch.allclose(rows * scale[:, None], wanted, 8 * torch.finfo(weight.dtype).eps)
        if not is_scaled or getattr(norm, "weight", None) is None or isinstance(layer, DECONVS):
            raise ArgumentError(f"the state_dict has different weights for the calls of {path}")
    if norm is not None and bias is not None:
        ones = torch.ones_like(bias)
        values = {"running_mean": -bias, "running_var": ones - getattr(norm, "eps", 1e-5)}
        if getattr(norm, "weight", None) is not None:
            scale = (ones * scale).to(bias.dtype)
            shift = bias + (1 - scale) * new.get(f"{path}.bias", 0)
            values |= {"running_mean": 0 * ones, "weight": scale, "bias": shift}
        new |= {f"{norm_path}.{name}": value for name, value in values.items()}
