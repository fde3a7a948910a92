"""How tensors are shown to cuDNN, which reads the layout off the strides, even of axes of length 1."""

from __future__ import annotations

from dataclasses import replace

from convengine.backend import Layout, Problem, TensorSpec


def layouts_of(spec: TensorSpec) -> list[Layout]:
    """The layouts whose order of axes the tensor has, whether it is dense or a slice of a dense tensor."""
    order = [axis for axis in spec.axis_order if spec.shape[axis] > 1]
    return [
        layout
        for layout in Layout
        if spec.is_nested and order == [axis for axis in _axes(spec, layout) if spec.shape[axis] > 1]
    ]


def normalized_specs(problem: Problem) -> dict[str, TensorSpec]:
    """The problem's tensors by role, with strides from which cuDNN infers the right layout.

    Each must fit a layout. A tensor that fits both is given that of the others.
    """
    specs = dict(problem.tensors)
    if "bias" in specs:
        bias = specs["bias"]
        specs["bias"] = TensorSpec(
            (1, *bias.shape, *[1] * len(problem.axes)), bias.dtype, bias.device, None, bias.alignment
        )
    fits = {role: layouts_of(spec) for role, spec in specs.items()}
    shared = next((each[0] for each in fits.values() if len(each) == 1), Layout.CHANNELS_LAST)
    return {
        role: _in_order(spec, shared if shared in fits[role] else fits[role][0])
        for role, spec in specs.items()
    }


def _axes(spec: TensorSpec, layout: Layout) -> list[int]:
    """A layout's axes, from the outermost to the innermost."""
    batch, channels, *spatial = range(len(spec.shape))
    return [batch, channels, *spatial] if layout is Layout.ROW_MAJOR else [batch, *spatial, channels]


def _in_order(spec: TensorSpec, layout: Layout) -> TensorSpec:
    """Gives an axis of length 1 the stride of the next longer one outside it.

    Engines take several axes for one, and step through them all by the stride of the innermost.
    """
    axes, strides = _axes(spec, layout), list(spec.strides)
    step = max((n * stride for n, stride in zip(spec.shape, strides, strict=True) if n > 1), default=1)
    for axis in axes:
        if spec.shape[axis] > 1:
            step = strides[axis]
        else:
            strides[axis] = 1 if axis == axes[-1] else step
    return replace(spec, strides=tuple(strides))
