"""A Problem as oneDNN's memory descriptors, attributes and primitive descriptors."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from dataclasses import replace

from convengine.backend import Activation, Epilogue, Handle, Layout, Problem, TensorSpec
from convengine_onednn import quantization
from convengine_onednn.library import (
    DATA_TYPES,
    LAST_IMPLEMENTATION,
    Algorithm,
    Arg,
    Dims,
    Query,
    creating,
    library,
)

ANY = "any"  # The layout that the implementation likes best.
_TRAINING, _INFERENCE = 64, 96
_TAG_ANY = 1
_FPMATH_STRICT = 0
_SCRATCHPAD_USER = 1

# By the role of the result: the argument that each of the tensors is.
ARGUMENTS = {
    "y": {"x": Arg.SRC, "w": Arg.WEIGHTS, "y": Arg.DST},
    "x": {"x": Arg.DIFF_SRC, "w": Arg.WEIGHTS, "y": Arg.DIFF_DST},
    "w": {"x": Arg.SRC, "w": Arg.DIFF_WEIGHTS, "y": Arg.DIFF_DST},
}


def strided(spec: TensorSpec) -> Handle:
    """The memory descriptor of a tensor with its own strides."""
    dnnl = library()
    arguments = len(spec.shape), Dims(*spec.shape), DATA_TYPES[spec.dtype], Dims(*spec.strides)
    return dnnl.create("memory_desc", dnnl.memory_desc_create_with_strides, *arguments)


def _any_layout(spec: TensorSpec) -> Handle:
    dnnl = library()
    arguments = len(spec.shape), Dims(*spec.shape), DATA_TYPES[spec.dtype], _TAG_ANY
    return dnnl.create("memory_desc", dnnl.memory_desc_create_with_tag, *arguments)


def weights_spec(problem: Problem) -> TensorSpec:
    """The weights' memory with oneDNN's axes: [groups, if many; output channels; input channels; *filter]."""
    w, groups = problem.w, problem.groups
    per_group = w.shape[0] // groups
    shape, strides = (groups, per_group, *w.shape[1:]), (per_group * w.strides[0], *w.strides)
    axes = [0, 2, 1] if problem.kind.is_deconv else [0, 1, 2]
    return replace(w, shape=shape, strides=strides).permuted([*axes[groups == 1 :], *range(3, len(shape))])


def bias_spec(problem: Problem, broadcast: bool) -> TensorSpec | None:
    """The bias, if any: as a vector or, with `broadcast`, with y's rank for a binary operation."""
    bias = problem.epilogue.bias
    return TensorSpec((1, *bias.shape, *[1] * len(problem.axes)), bias.dtype) if bias and broadcast else bias


def scales_afterwards(problem: Problem) -> bool:
    """Whether `conv_scale` is a post-op. In a quantized problem it is part of the scale of x."""
    return problem.epilogue.conv_scale != 1 and not problem.encodings


def _eltwise(epilogue: Epilogue) -> tuple[Algorithm, float, float]:
    """The activation as an algorithm with its alpha and beta."""
    assert epilogue.activation
    return {
        Activation.RELU: (Algorithm.RELU, 0.0, 0.0),
        Activation.RELU6: (Algorithm.CLIP, 0.0, 6.0),
        Activation.LEAKY_RELU: (Algorithm.RELU, epilogue.alpha, 0.0),
        Activation.ELU: (Algorithm.ELU, epilogue.alpha, 0.0),
        Activation.SIGMOID: (Algorithm.LOGISTIC, 0.0, 0.0),
        Activation.TANH: (Algorithm.TANH, 0.0, 0.0),
        Activation.GELU: (Algorithm.GELU_ERF, 0.0, 0.0),
        Activation.SILU: (Algorithm.SWISH, 1.0, 0.0),
        Activation.HARDSWISH: (Algorithm.HARDSWISH, 1 / 6, 0.5),
        Activation.HARDSIGMOID: (Algorithm.HARDSIGMOID, epilogue.alpha, epilogue.beta),
        Activation.MISH: (Algorithm.MISH, 0.0, 0.0),
        # oneDNN refuses crossed bounds, which give the upper one everywhere.
        Activation.CLIP: (Algorithm.CLIP, min(epilogue.alpha, epilogue.beta), epilogue.beta),
        Activation.GELU_TANH: (Algorithm.GELU_TANH, 0.0, 0.0),
    }[epilogue.activation]


def attributes(problem: Problem | None = None) -> Handle:
    """Primitive attributes for strict arithmetic and our own scratchpad, with the epilogue as post-ops."""
    dnnl = library()
    attr = dnnl.create("primitive_attr", dnnl.primitive_attr_create)
    dnnl.primitive_attr_set_fpmath_mode(attr, _FPMATH_STRICT)  # An environment variable sets the default.
    dnnl.primitive_attr_set_scratchpad_mode(attr, _SCRATCHPAD_USER)  # The library's is tied to one thread.
    if problem and ((epilogue := problem.epilogue) or problem.encodings):
        post_ops = dnnl.create("post_ops", dnnl.post_ops_create)
        if problem.encodings:
            quantization.describe(problem, attr, post_ops)
        if scales_afterwards(problem):
            dnnl.post_ops_append_eltwise(post_ops, Algorithm.LINEAR, epilogue.conv_scale, 0)
            # oneDNN adds its own bias before any post-op, so after a scale ours must be a post-op too.
            if bias := bias_spec(problem, broadcast=True):
                dnnl.post_ops_append_binary(post_ops, Algorithm.ADD, strided(bias))
        if epilogue.side_input and not problem.encodings:
            dnnl.post_ops_append_sum(post_ops, epilogue.side_input_scale, 0, 0)
        if epilogue.activation:
            dnnl.post_ops_append_eltwise(post_ops, *_eltwise(epilogue))
        dnnl.primitive_attr_set_post_ops(attr, post_ops)
    return attr


def implementations(problem: Problem, layout: str) -> Iterator[tuple[str, Handle]]:
    """Each implementation's name, in oneDNN's order, with a descriptor that is valid until the next."""
    dnnl = library()
    descriptor = _primitive_descriptor(problem, layout)
    while True:
        yield _name_of(descriptor), descriptor
        with creating:
            status = dnnl.primitive_desc_next_impl(descriptor)
        if status == LAST_IMPLEMENTATION:
            return


def _primitive_descriptor(problem: Problem, layout: str) -> Handle:
    dnnl, axes = library(), problem.axes
    x, y = (
        _any_layout(t) if layout == ANY else strided(t.dense(Layout(layout))) for t in (problem.x, problem.y)
    )
    w = _any_layout(weights_spec(problem))  # Plain weights would lose the fast kernels.
    # Even padding has the most kernels. A deconv's must be exact, as it sets the result's extent.
    ends = [axis.overhang if problem.kind.is_deconv else axis.evenest_after for axis in axes]
    geometry = (
        Dims(*problem.stride),
        Dims(*(axis.dilation - 1 for axis in axes)),  # oneDNN counts the gaps.
        Dims(*(axis.before for axis in axes)),
        Dims(*ends),
    )
    operation = "deconvolution" if problem.kind.is_deconv else "convolution"
    algorithm, attr = Algorithm[operation.upper()], attributes(problem)

    def create(direction: str, *arguments: object) -> Handle:
        function = getattr(dnnl, f"{operation}_{direction}_primitive_desc_create")
        return dnnl.create("primitive_desc", function, dnnl.engine, *arguments, attr)

    if problem.kind.result == "y":
        bias = None if scales_afterwards(problem) else problem.epilogue.bias
        return create("forward", _INFERENCE, algorithm, x, w, bias and strided(bias), y, *geometry)
    hint = create("forward", _TRAINING, algorithm, x, w, None, y, *geometry)
    if problem.kind.result == "x":
        return create("backward_data", algorithm, x, w, y, *geometry, hint)
    return create("backward_weights", algorithm, x, w, None, y, *geometry, hint)


def epilogue_descriptor(problem: Problem, y: Handle, bias: Handle | None) -> Handle:
    """A primitive that adds the bias, if any, to `y` and applies the activation, in place."""
    dnnl = library()
    if bias:
        arguments = dnnl.engine, Algorithm.ADD, y, bias, y, attributes(problem)
        return dnnl.create("primitive_desc", dnnl.binary_primitive_desc_create, *arguments)
    algorithm, alpha, beta = _eltwise(problem.epilogue)
    setup = dnnl.engine, _INFERENCE, algorithm, y, y, alpha, beta, attributes()
    return dnnl.create("primitive_desc", dnnl.eltwise_forward_primitive_desc_create, *setup)


def _name_of(descriptor: Handle) -> str:
    name = ctypes.c_char_p()
    library().primitive_desc_query(descriptor, Query.IMPLEMENTATION, 0, ctypes.byref(name))
    return (name.value or b"").decode()


def memory_of(descriptor: Handle, argument: int) -> Handle:
    """The layout in which a primitive wants one of its arguments."""
    dnnl = library()
    borrowed = dnnl.primitive_desc_query_md(descriptor, Query.ARGUMENT, argument)
    return dnnl.create("memory_desc", dnnl.memory_desc_clone, borrowed)


def layout_taken(problem: Problem, descriptor: Handle) -> str:
    """The named layout in which a primitive wants both activations, or ANY."""
    dnnl, arguments = library(), ARGUMENTS[problem.kind.result]

    def wants(role: str, layout: Layout) -> bool:
        wanted = dnnl.primitive_desc_query_md(descriptor, Query.ARGUMENT, arguments[role])
        return bool(dnnl.memory_desc_equal(wanted, strided(problem.tensors[role].dense(layout))))

    layouts = Layout.CHANNELS_LAST, Layout.ROW_MAJOR
    return next((str(layout) for layout in layouts if wants("x", layout) and wants("y", layout)), ANY)


def spell_layout(memory: Handle, rank: int) -> str:
    """A memory descriptor's layout as text, which is equal only for equal layouts."""
    dnnl = library()

    def numbers(query: Query, count: int) -> list[int]:
        dims = ctypes.POINTER(Dims)()
        dnnl.memory_desc_query(memory, query, ctypes.byref(dims))
        return list(dims.contents[:count])

    blocks = ctypes.c_int()
    dnnl.memory_desc_query(memory, Query.BLOCK_COUNT, ctypes.byref(blocks))
    outer = [numbers(query, rank) for query in (Query.PADDED_DIMS, Query.STRIDES)]
    return str(outer + [numbers(query, blocks.value) for query in (Query.BLOCK_SIZES, Query.BLOCK_AXES)])
