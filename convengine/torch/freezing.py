"""Makes a model for inference alone, and checks it against the original."""

from __future__ import annotations

import contextlib
import copy
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from convengine.api import default_engine
from convengine.engine import Engine
from convengine.errors import ConvEngineError, ConvEngineWarning
from convengine.torch import fusion
from convengine.torch.conversion import CONVS, DECONVS, convert, is_stock, require_model
from convengine.torch.frozen import FrozenConv, FrozenLinear
from convengine.torch.functional import DTYPES

# Of an output's largest magnitude. Rounding adds up through a network, and a wrong graph differs by far more.
_AGREEMENT = {torch.float64: 1e-6, torch.float32: 1e-3}
_ROUGH_AGREEMENT = 0.1  # For 16-bit types and TF32.


def freeze(model: nn.Module, example_inputs: Any, engine: Engine | None = None) -> nn.Module:
    """A copy of `model` in eval mode, with batch norms folded, epilogues fused and weights prepacked.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. The copy is tuned and
    checked on them, and takes other shapes too.
    """
    require_model(model, engine)
    original = copy.deepcopy(model).eval().requires_grad_(False)
    with _watching(watched := copy.deepcopy(original)) as plain:  # A call may change a model's state.
        expected = _outputs(watched, example_inputs)
    # The model's own code may need row-major tensors, or reach into the modules that graphs replace.
    troubles = []
    for traces, channels_last in itertools.product((True, False), repeat=2):
        frozen = _Freezer(plain, engine, traces, channels_last).visit(copy.deepcopy(original), "")
        convert(frozen, engine)
        try:
            with (engine or default_engine())._warming_up(then_serves=False):
                _require_agreement(_outputs(frozen, example_inputs), expected)
        except (ConvEngineError, MemoryError):
            raise
        except Exception as error:
            troubles.append(error)
            continue
        if not traces:
            warnings.warn(
                f"nothing is folded or fused, because then: {troubles[1]}", ConvEngineWarning, stacklevel=2
            )
        return frozen
    raise ConvEngineError(f"the model cannot be frozen: {troubles[-1]}") from troubles[-1]


@contextlib.contextmanager
def _watching(model: nn.Module) -> Iterator[dict[str, bool]]:
    """Records for each module that is called, by name, whether it always got suitable positional tensors."""
    plain: dict[str, bool] = {}
    names = {module: name for name, module in model.named_modules()}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_plain = not kwargs and all(isinstance(arg, Tensor) for arg in args)
        if isinstance(module, CONVS + DECONVS):
            is_plain = is_plain and len(args) == 1 and args[0].dim() == len(module.kernel_size) + 2
        elif isinstance(module, nn.Linear):
            is_plain = is_plain and len(args) == 1 and args[0].dim() == 4 and args[0].is_cpu
        plain[names[module]] = plain.get(names[module], True) and is_plain

    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield plain


class _Freezer:
    """One attempt at freezing a model, with or without tracing and channels-last results."""

    def __init__(
        self, plain: Mapping[str, bool], engine: Engine | None, traces: bool, channels_last: bool
    ) -> None:
        self._plain, self._engine, self._traces, self._channels_last = plain, engine, traces, channels_last

    def visit(self, module: nn.Module, name: str) -> nn.Module:
        """The module's replacement: one fused graph if it can be traced, else itself with frozen children."""
        if isinstance(module, CONVS + DECONVS):
            return self._frozen(module, name) or module
        prefix = f"{name}." if name else ""
        may_trace = self._traces and self._plain.get(name) and not fusion.has_hooks(module)
        has_convs = any(isinstance(each, CONVS + DECONVS) for each in module.modules())
        if may_trace and has_convs and (traced := fusion.trace(module)):
            fusion.fuse(traced, lambda inner: self._frozen(module.get_submodule(inner), prefix + inner))
            for node in traced.graph.find_nodes(op="call_method", target="view"):
                if self._channels_last and not any(isinstance(arg, torch.dtype) for arg in node.args):
                    node.target = "reshape"
            traced.recompile()
            vars(traced).update(
                {key: value for key, value in vars(module).items() if not hasattr(traced, key)}
            )
            return traced.eval()
        for key, child in module.named_children():
            setattr(module, key, self.visit(child, prefix + key))
        return module

    def _frozen(self, module: Any, name: str) -> FrozenConv | None:
        is_plain = self._plain.get(name) and not fusion.has_hooks(module)
        if not (
            is_plain and is_stock(module, (*CONVS, *DECONVS, nn.Linear)) and module.weight.dtype in DTYPES
        ):
            return None
        if isinstance(module, nn.Linear):
            return FrozenLinear(module, self._engine)
        return FrozenConv(module, self._engine, self._channels_last)


def _outputs(model: nn.Module, inputs: Any) -> list[Tensor]:
    """Runs the model on copies of the inputs, with the same random numbers each time, for its tensors."""
    inputs = _pytree.tree_map_only(
        Tensor, Tensor.clone, dict(inputs) if isinstance(inputs, Mapping) else inputs
    )
    devices = {
        leaf.get_device() for leaf in _pytree.tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.is_cuda
    }
    with torch.no_grad(), torch.random.fork_rng(devices):
        if isinstance(inputs, dict):
            outputs = model(**inputs)
        else:
            outputs = model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    return [leaf for leaf in _pytree.tree_leaves(outputs) if isinstance(leaf, Tensor)]


def _require_agreement(outputs: list[Tensor], expected: list[Tensor]) -> None:
    if [(t.shape, t.dtype) for t in outputs] != [(t.shape, t.dtype) for t in expected]:
        raise ValueError("its outputs have other shapes or types than the original's")
    for ours, theirs in zip(outputs, expected, strict=True):
        if not theirs.is_floating_point() or not theirs.isfinite().any():
            continue
        is_rough = theirs.is_cuda and theirs.dtype is torch.float32
        bound = _ROUGH_AGREEMENT if is_rough else _AGREEMENT.get(theirs.dtype, _ROUGH_AGREEMENT)
        finite = theirs.isfinite()
        gap, size = (float(values[finite].abs().max()) for values in (ours - theirs, theirs))
        if not gap <= bound * size:
            raise ValueError(f"an output of up to {size:.2g} differs from the original's by {gap:.2g}")
