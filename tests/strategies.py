"""Hypothesis's strategies for problems, and the way that every property is run."""

import hypothesis
from hypothesis import strategies as st

from convengine.ir.epilogue import DEFAULT_ALPHAS, DEFAULT_BETAS
from convengine.ir.notation import parse_problem
from convengine.ir.tensor import Layout, dense_strides
from tests.support import CALL_ACTIVATIONS, passes


def check_all(strategy, check, seed, examples):
    """Each seed has examples of its own, the same in every run."""
    settings = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )

    def holds(example):
        check(example)

    hypothesis.seed(seed)(settings(hypothesis.given(strategy)(holds)))()


def one_of(*values):
    return st.sampled_from(values)


def spelt(values, separator="x"):
    return separator.join(map(str, values))


@st.composite
def _axis(draw, is_deconv, rank):
    taps = draw(one_of(3, 1, 2, 3, 4, 5, 7) if rank < 3 else st.integers(1, 3))
    stride, dilation = draw(one_of(1, 1, 1, 2, 2, 3, 5)), draw(one_of(1, 1, 1, 2, 3))
    window, slack = (taps - 1) * dilation + 1, draw(st.integers(0, (40, 14, 4)[rank - 1]))
    before, after = draw(st.just((window // 2,) * 2) | st.tuples(*[st.integers(0, window + 1)] * 2))
    if is_deconv:
        extent = max(-((window - before - after - 1) // stride), 0) + 1 + slack // stride
    else:
        extent = max(window - before - after, 1) + slack
    extra = draw(st.integers(0, max(stride, dilation) - 1)) if is_deconv else 0
    return extent, taps, stride, dilation, f"{before}:{after}", extra


@st.composite
def _storage(draw, spec, is_read, may_reverse):
    """Any order of axes, with gaps, or repeats in an input, at any alignment."""
    rank = len(spec.shape)
    if draw(st.integers(0, 3)) < 3:
        return ""
    steps = draw(st.lists(one_of(1, 1, 2), min_size=rank, max_size=rank))
    room = tuple(
        extent * step + draw(one_of(0, 0, 1)) for extent, step in zip(spec.shape, steps, strict=True)
    )
    order = draw(st.just(spec.axis_order) | st.permutations(range(rank)))
    signs = one_of(*[1] * 6, *[0] * is_read, *[-1] * may_reverse)
    strides = [s * step * draw(signs) for s, step in zip(dense_strides(room, order), steps, strict=True)]
    return f"/{spelt(strides, ',')}@{draw(one_of(16, 8, spec.dtype.itemsize))}"


@st.composite
def _window(draw, spec, layout):
    """Dense, or cut from a larger tensor of that layout."""
    gaps = [one_of(0, 8, 27) if axis == 1 else one_of(0, 0, 1, 8) for axis in range(len(spec.shape))]
    is_cut = draw(st.booleans())
    room = tuple(extent + draw(gap) * is_cut for extent, gap in zip(spec.shape, gaps, strict=True))
    return f"/{spelt(layout.strides(room), ',')}"


@st.composite
def _epilogue(draw):
    words = [draw(one_of("", "bias", "bias=float32")), draw(one_of("", "", "conv_scale=-0.75"))]
    words.append(draw(one_of("", "", "side_input", "side_input side_input_scale=1.5")))
    if activation := draw(st.none() | one_of(*CALL_ACTIVATIONS)):
        words += f"activation={activation}", draw(one_of("", "alpha=0.3")) * (activation in DEFAULT_ALPHAS)
        words.append(draw(one_of("", "beta=0.7", "beta=0.1")) * (activation in DEFAULT_BETAS))
    return words


@st.composite
def lines(draw, may_reverse=True):
    """A small problem of any pass, geometry, layout, type and epilogue. PyTorch holds no reversed axis."""
    kind, rank = draw(one_of("conv", "conv", "deconv")), draw(one_of(2, 2, 2, 1, 3))
    extents, taps, stride, dilation, padding, extra = zip(
        *(draw(_axis(kind == "deconv", rank)) for _ in range(rank)), strict=True
    )
    channels = one_of(8, 1, 2, 3, 4, 16, 17, 32)
    groups, inputs, outputs = draw(
        st.tuples(st.just(1), channels, channels)
        | st.tuples(st.integers(2, 4), channels.filter(lambda c: c < 20), one_of(1, 4, 5, 8))
        | st.tuples(channels, st.just(1), one_of(1, 1, 2))
    )
    w = (groups * inputs, outputs) if kind == "deconv" else (groups * outputs, inputs)
    shapes = f"x={spelt((draw(st.integers(1, 3)), groups * inputs, *extents))} w={spelt(w + taps)}"
    words = [
        draw(one_of("float32", "float32", "bfloat16", "float16", "float64")),
        draw(one_of("channels_last", "")),
        f"stride={spelt(stride)} dilation={spelt(dilation)} padding={spelt(padding)} groups={groups}",
        f"output_padding={spelt(extra)}" * (kind == "deconv"),
    ]
    problem = parse_problem(draw(one_of(*passes(" ".join((kind, shapes, *words))))))
    for role, spec in problem.tensors.items():
        storage = draw(_storage(spec, role != problem.kind.result, may_reverse))
        words.append(f"{role}={spelt(spec.shape)}{storage}")
    words += draw(_epilogue()) if problem.kind.result == "y" else ()
    words.append(draw(one_of("", "prepacked")) * (problem.kind.result != "w"))
    return " ".join(filter(None, (problem.kind, *words)))


@st.composite
def graph_lines(draw, may_reverse=True):
    """A forward problem of `lines`, with a prologue or a PReLU."""
    problem = parse_problem(draw(lines(may_reverse).filter(lambda line: "backward" not in line)))
    rows = spelt(problem.x.shape[:2])
    words = [draw(one_of("", role, f"{role}={rows}")) for role in ("x_scale", "x_shift")]
    if activation := draw(st.none() | one_of(*CALL_ACTIVATIONS)):
        words += f"x_activation={activation}", "x_alpha=0.3" * (activation in DEFAULT_ALPHAS)
    if not problem.epilogue.activation and (not any(words) or draw(st.booleans())):
        words.append("activation=prelu")
    return " ".join(filter(None, (str(problem), *words)))


@st.composite
def degenerate_shapes(draw):
    """A layer that a vendor's fastest kernels take, on windows, and with many axes of length 1.

    Such a tensor fits more than one layout, and most of `lines` are too odd for those kernels.
    """
    kind, layout = draw(one_of("conv", "conv", "deconv")), draw(one_of(*Layout))
    taps = draw(st.lists(one_of(1, 1, 2, 3), min_size=2, max_size=3))
    padding = [draw(one_of(0, count // 2)) * (kind == "conv") for count in taps]
    least = [
        max(count - 2 * ends, 1) if kind == "conv" else 1 for count, ends in zip(taps, padding, strict=True)
    ]
    extents = [extent + draw(one_of(0, 0, 1, 4, 9)) for extent in least]
    groups, inputs, outputs = draw(
        st.tuples(st.just(1), one_of(8, 1, 3, 24, 64), one_of(8, 1, 9, 64))
        | st.tuples(one_of(2, 3), st.just(8), one_of(8, 3))
        | st.tuples(one_of(8, 32), st.just(1), st.just(1))
    )
    w = (groups * inputs, outputs) if kind == "deconv" else (groups * outputs, inputs)
    words = [
        draw(one_of("bfloat16", "float16", "float32")),
        "channels_last" * (layout is Layout.CHANNELS_LAST),
        f"stride={spelt(draw(one_of(1, 1, 2)) for _ in taps)} padding={spelt(padding)} groups={groups}",
        f"w={spelt((*w, *taps))}",
    ]
    x = f"x={spelt((draw(st.integers(1, 3)), groups * inputs, *extents))}"
    line = " ".join((kind, x, *words))
    problem = parse_problem(draw(one_of(line, *passes(line))))
    for role in "xy":
        spec = problem.tensors[role]
        words.append(f"{role}={spelt(spec.shape)}{draw(_window(spec, layout))}")
    if problem.kind.result == "y":
        words.append(draw(one_of("", "bias", "bias activation=relu", "conv_scale=-0.75")))
    return " ".join(filter(None, (problem.kind, *words)))
