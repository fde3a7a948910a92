"""One layer's work, done by convengine and by PyTorch on the same tensors."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import convengine as ce
from convengine.cli.workloads import Layer
from convengine.ir.precision import Precision
from convengine.ir.tensor import Layout

Work = Callable[[], Sequence[torch.Tensor]]


def torch_precision(device: str, dtype: str) -> Precision:
    """Ours that matches PyTorch's default, which is TF32 for float32 on a GPU."""
    return "tf32" if device != "cpu" and dtype == "float32" else "standard"


class Sides:
    """Seeded tensors for `layer`. Each method gives a function that does the work once."""

    def __init__(self, layer: Layer, batch: int, device: str, dtype: str, layout: Layout) -> None:
        self._layer = layer
        self._deconv = layer.op == "deconv"
        self._passes = [
            layer.problem(which, batch, device, layout, dtype) for which in ("forward", "backward_filter")
        ]
        self.problem = problem = self._passes[0]
        generator = torch.Generator(device).manual_seed(0)

        def random(shape: tuple[int, ...], scale: float = 1) -> torch.Tensor:
            tensor = torch.empty_strided(
                shape, layout.strides(shape), dtype=getattr(torch, dtype), device=device
            )
            return tensor.normal_(std=scale, generator=generator)

        self.x, self.dy = random(problem.x.shape), random(problem.y.shape)
        self.w, self.bias = (
            random(problem.w.shape, 1 / math.sqrt(problem.terms)),
            random(problem.y.shape[1:2]),
        )
        self._geometry: dict[str, Any] = {
            "stride": problem.stride,
            "padding": tuple(before for before, _ in problem.padding),
            "dilation": problem.dilation,
            "groups": layer.groups,
        }
        self._output_padding = tuple(before - after for before, after in problem.padding)
        if self._deconv:
            self._geometry["output_padding"] = self._output_padding
        self._torch_forward = getattr(torch, f"conv{'_transpose' * self._deconv}{len(problem.axes)}d")

    def our_passes(self, engine: ce.Engine) -> list[Work]:
        x, w, dy, geometry = self.x, self.w, self.dy, self._geometry
        suffixes = "", "_backward_data", "_backward_filter"
        forward, data, filter_ = (getattr(engine, self._layer.op + suffix) for suffix in suffixes)
        return [
            lambda: (forward(x, w, **geometry),),
            lambda: (data(dy, w, x_shape=x.shape, **geometry),),
            lambda: (filter_(x, dy, w_shape=w.shape, **geometry),),
        ]

    def our_training(self, engine: ce.Engine) -> Work:
        forward, data, filter_ = self.our_passes(engine)
        return lambda: (*forward(), *data(), *filter_())

    def torch_passes(self) -> list[Work]:
        x, w, geometry, forward = self.x, self.w, self._geometry, self._torch_forward
        data, filter_ = self._torch_backward(True, False), self._torch_backward(False, True)
        return [lambda: (forward(x, w, **geometry),), lambda: data()[:1], lambda: filter_()[1:2]]

    def torch_training(self) -> Work:
        """Both gradients come from one call, without autograd's own cost."""
        x, w, geometry, forward = self.x, self.w, self._geometry, self._torch_forward
        backward = self._torch_backward(True, True)
        return lambda: (forward(x, w, **geometry), *backward()[:2])

    def _torch_backward(self, data: bool, filter_: bool) -> Work:
        steps = [self._geometry[name] for name in ("stride", "padding", "dilation")]
        rest = self._deconv, self._output_padding, self._geometry["groups"], (data, filter_, False)
        return functools.partial(
            torch.ops.aten.convolution_backward.default, self.dy, self.x, self.w, None, *steps, *rest
        )

    def our_inference(self, engine: ce.Engine) -> Work:
        x, w, bias, geometry = self.x, engine.prepack(self.w), self.bias, self._geometry
        forward = getattr(engine, self._layer.op)
        return lambda: (forward(x, w, bias, activation="relu", **geometry),)

    def torch_inference(self) -> Work:
        x, w, bias, geometry, forward = self.x, self.w, self.bias, self._geometry, self._torch_forward
        return lambda: (forward(x, w, bias, **geometry).relu_(),)

    def our_winners(self, engine: ce.Engine, mode: str) -> list[str]:
        """The names of the kernels that the engine has chosen for each pass."""
        x, w, dy, op, geometry = self.x, self.w, self.dy, self._layer.op, self._geometry
        if mode == "inference":
            return [engine.plan(op, x, engine.prepack(w), self.bias, activation="relu", **geometry).name]
        return [
            engine.plan(op, x, w, **geometry).name,
            engine.plan(f"{op}_backward_data", dy, w, x_shape=x.shape, **geometry).name,
            engine.plan(f"{op}_backward_filter", x, dy, w_shape=w.shape, **geometry).name,
        ]

    def exact_training(self, passes: slice = slice(None)) -> list[torch.Tensor]:
        """PyTorch's results in float64."""
        wide = copy.copy(self)
        wide.x, wide.w, wide.dy = self.x.double(), self.w.double(), self.dy.double()
        return [work()[0] for work in wide.torch_passes()[passes]]

    def require_agreement(
        self, ours: Work, theirs: Work, precision: Precision = "standard", exact: Work | None = None
    ) -> None:
        """Either side may be off by the design's bound. Where they differ by more, `exact` judges ours.

        On a CPU without instructions for bfloat16, PyTorch's own filter gradient can be off by 8%.
        """
        bound = ce.testing.tolerance(self.x.dtype, precision, max(problem.terms for problem in self._passes))
        error = _difference(ours, theirs)
        if not (error <= 2 * bound or (exact and _difference(ours, exact) <= bound)):
            raise AssertionError(
                f"{self._layer.name}: the results differ by {error:.1e}, over {2 * bound:.1e}"
            )


def _difference(ours: Work, theirs: Work) -> float:
    """The largest among their results, and NaN if any is."""
    errors = [
        float((mine.double() - other.double()).abs().max() / other.abs().max())
        for mine, other in zip(ours(), theirs(), strict=True)
    ]
    return float(torch.tensor(errors).max())
