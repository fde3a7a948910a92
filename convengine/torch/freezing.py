"""Makes a model for inference alone, and checks it against the original."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import gc
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree

from convengine.api import default_engine
from convengine.engine import Engine
from convengine.errors import ArgumentError, ConvEngineError, ConvEngineWarning, brief
from convengine.torch import agreement
from convengine.torch.conversion import Model, convert, require_model
from convengine.torch.entry import Capture, FrozenMethod
from convengine.torch.methods import method_in
from convengine.torch.old_keys import OldKeys
from convengine.torch.progress import showing_tunings


@torch.inference_mode(False)
def freeze(
    model: Model, example_inputs: Any, engine: Engine | None = None, *, method: str = "forward"
) -> Model:
    """A copy of `model` in eval mode, whose `method` runs as fused graphs with its weights folded in.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. The copy is tuned and
    checked on them, and takes other shapes too.
    """
    from convengine.torch.capture.snapshot import Snapshot

    require_model(model, engine)
    if not isinstance(method, str) or not callable(getattr(model, method, None)) or method in model._modules:
        raise ArgumentError(
            f"method is {brief(method)}; expected the name of a method of {type(model).__name__}"
        )
    frozen = _copy(model).eval().requires_grad_(False)
    # A call may change a model's state, so each is made on a copy.
    with (old_keys := OldKeys()).learning(original := _copy(frozen)):
        before = Snapshot(original)
        expected = _outputs(original, method, example_inputs)
        capture = Capture(method, is_stateful=not before.holds())
    has_tf32 = (
        torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"
        or (engine or default_engine()).config.precision == "tf32"
    )
    rounding = agreement.disturb(original := _copy(frozen), has_tf32)
    disturbed = _outputs(original, method, example_inputs)
    del original, before

    convert(frozen, engine)
    entry = capture(frozen, engine)
    if method == "forward":
        old_keys(frozen, engine)

    def trouble() -> str:
        with _understudy(frozen) as trial, _tuning(engine or default_engine()):
            try:
                found = _outputs(trial, method, example_inputs)
            except (ConvEngineError, MemoryError):
                raise
            except Exception as error:
                return f"it raises {type(error).__name__}: {error}"
        entry.take_over(cast(FrozenMethod, method_in(getattr(trial, method))))
        return agreement.disagreement(found, expected, disturbed, rounding)

    if captured := trouble():
        entry.capture = dataclasses.replace(capture, obstacle=f"when it is captured, {captured}")
        if converted := trouble():
            raise ConvEngineError(f"the model cannot be frozen: {converted}")
        warnings.warn(f"nothing is folded or fused, because then {captured}", ConvEngineWarning, stacklevel=3)
    # This frees the copies. Tracing has also made a full collection due, which would stall a request.
    gc.collect()
    return frozen


def _copy(model: Model, shared: Mapping[int, Tensor] = {}) -> Model:
    """A deep copy. The hooks of `weight_norm` and pruning leave tensors that `deepcopy` itself refuses."""
    held = (
        value for module in model.modules() for value in (*vars(module).values(), *module._buffers.values())
    )
    computed = {
        id(each): each.detach().clone() for each in held if isinstance(each, Tensor) and not each.is_leaf
    }
    return copy.deepcopy(model, computed | dict(shared))


@contextlib.contextmanager
def _understudy(model: Model) -> Iterator[Model]:
    """A copy with the model's own weights, so that what is folded for it serves the model too."""
    weights = (each for each in (*model.parameters(), *model.buffers()) if each.layout is torch.strided)
    before = [(each, each.clone()) for each in weights]
    yield _copy(model, {id(each): each for each, _ in before})
    for weight, values in before:
        if not torch.equal(weight, values):
            weight.data = values


@contextlib.contextmanager
def _tuning(engine: Engine) -> Iterator[None]:
    with engine._warming_up(then_serves=False), showing_tunings(engine):
        yield


@contextlib.contextmanager
def _forking_other_generators() -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _outputs(model: nn.Module, method: str, inputs: Any) -> agreement.Outputs:
    """Calls the method on copies of the inputs, with the same random numbers each time."""
    inputs = _pytree.tree_map_only(
        Tensor, lambda x: x.detach().clone(), dict(inputs) if isinstance(inputs, Mapping) else inputs
    )
    devices = {
        leaf.get_device() for leaf in _pytree.tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.is_cuda
    }
    with torch.no_grad(), torch.random.fork_rng(devices), _forking_other_generators():
        return agreement.outputs_of(
            call_with(model if method == "forward" else getattr(model, method), inputs)
        )


def call_with(function: Any, inputs: Any) -> Any:
    """Calls a function on a tensor, a tuple of arguments or a dict of keyword arguments."""
    if isinstance(inputs, Mapping):
        return function(**inputs)
    return function(*inputs) if isinstance(inputs, tuple | list) else function(inputs)
