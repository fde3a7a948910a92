"""The CPU runtime's steps against float64: each build of the C, and the NumPy that stands in for it."""

import contextlib
import ctypes
import functools
import importlib
import itertools
import math

import numpy as np
import pytest
import torch

from convengine.errors import UnsupportedError
from convengine.ir.epilogue import Activation, Epilogue
from convengine.ir.roles import Operands
from convengine.ir.tensor import DType, TensorSpec
from convengine.rewrites.view import View
from convengine.runtimes import Elementwise, Fourier, FrameSum, SpectralProduct
from convengine.runtimes.cpu import native_steps
from convengine.runtimes.cpu.runtime import cpu_runtime
from tests.support import ACTIVATIONS, CALL_ACTIVATIONS

REALS = DType.FLOAT32, DType.FLOAT64
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


@pytest.fixture(params=["avx2", "portable", "numpy"])
def runtime(request, monkeypatch):
    def extension(accumulator=DType.FLOAT32):
        name = f"convengine.runtimes.cpu._{request.param}_{8 * accumulator.itemsize}"
        return None if request.param == "numpy" else importlib.import_module(name)

    if request.param == "avx2" and not native_steps.extension().HAS_AVX2:
        pytest.skip("this processor lacks AVX2")
    monkeypatch.setattr(native_steps, "extension", extension)
    with cpu_runtime(3).activate():
        yield cpu_runtime(3)


@pytest.fixture
def new():
    """Makes a random tensor in an allocation of exactly its size, so that AddressSanitizer sees past it."""

    def new(random, spec):
        start = libc.malloc(ctypes.c_size_t(max(spec.span_bytes, 1)))
        stack.callback(libc.free, ctypes.c_void_p(start))
        memory = TensorSpec([spec.span_bytes // spec.dtype.itemsize], spec.dtype).as_numpy(start)
        memory[:] = random.standard_normal(memory.size)
        return spec.as_numpy(start - spec.bounds[0])

    with contextlib.ExitStack() as stack:
        yield new


def pick(random, *values):
    return values[random.integers(len(values))]


def scattered(random, shape, dtype):
    """A tensor with its axes in any order, some with gaps or reversed."""
    strides, size = [0] * len(shape), 1
    for axis in random.permutation(len(shape)):
        size *= pick(random, 1, 1, 1, 1, 1, 2, 3)
        strides[axis] = size * pick(random, 1, 1, 1, 1, 1, -1)
        size *= shape[axis]
    return TensorSpec(shape, dtype, "cpu", strides, dtype.itemsize)


def windows(random, spec):
    """A view that cuts axes past their ends or splits them, with each element's index in the tensor."""
    view, indices = View("", spec), list(np.indices(spec.shape))
    for axis in reversed(range(2, len(spec.shape))):
        start, step, extent = int(random.integers(-3, 4)), pick(random, 1, 2, 3), spec.shape[axis]
        parts = pick(random, [(extent + 2, 1)], [(extent // step + 2, step), (step, 1)], [(extent, 1)])
        positions = start + sum(
            i * s for i, (_, s) in zip(np.indices([n for n, _ in parts]), parts, strict=True)
        )
        view = view.spread(axis, parts, start)
        indices = [np.take(index, np.zeros_like(positions), axis) for index in indices]
        indices[axis] = indices[axis] + positions.reshape(
            *positions.shape, *[1] * (indices[0].ndim - axis - len(parts))
        )
    inside = np.all([(i >= 0) & (i < n) for i, n in zip(indices, spec.shape, strict=True)], axis=0)
    return view, tuple(index[inside] for index in indices), inside


def assert_close(actual, expected, dtype, eps=4):
    bound = eps * torch.finfo(getattr(torch, dtype)).eps * max(np.abs(expected).max(), 1)
    assert np.abs(actual.astype(expected.dtype) - expected).max() <= bound


@pytest.mark.parametrize("limited", ["source", "result"])
def test_elementwise_steps_between_any_strides_types_and_limits(limited, runtime, new, seed):
    for random in map(np.random.default_rng, range(60 * seed, 60 * seed + 60)):
        shape = [pick(random, 1, 2, 3, 8, 17, 33) for _ in range(pick(random, 2, 3, 3, 4))]
        shape[random.integers(len(shape))] *= pick(random, 1, 1, max(60000 // math.prod(shape), 1))
        wide = pick(random, False, False, True)
        types = (DType.FLOAT64,) if wide else (DType.FLOAT32, DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)
        whole = scattered(random, shape, pick(random, *types))
        view, indices, inside = windows(random, whole)
        plain, side = (scattered(random, view.spec.shape, pick(random, *types)) for _ in range(2))
        bias = scattered(random, shape[1:2], pick(random, DType.FLOAT32, *types))
        activation = pick(random, None, *CALL_ACTIVATIONS)
        epilogue = pick(
            random,
            Epilogue(),
            Epilogue(bias, activation=activation, alpha=0.3, beta=0.6),
            Epilogue(bias, side, 0.5, -2.0, activation, 0.3, 0.6),
        )
        tensor, other, biases, sides = (new(random, spec) for spec in (whole, plain, bias, side))
        if limited == "source":
            step = Elementwise(plain, view.spec, epilogue, view.limits)
            addresses = tensor.ctypes.data + view.offset_bytes, 0, other.ctypes.data
            values = np.zeros(inside.shape)
            values[inside] = tensor[indices]
        else:
            step = Elementwise(view.spec, plain, epilogue, view.limits, clips=True)
            addresses = other.ctypes.data, 0, tensor.ctypes.data + view.offset_bytes
            values = other.astype(float)
        if epilogue.side_input:
            values = 0.5 * values - 2 * sides.astype(float)
        if epilogue.bias:
            values = values + biases.astype(float).reshape(-1, *[1] * (values.ndim - 2))
        values = ACTIVATIONS[epilogue.activation](torch.tensor(values), 0.3, 0.6).numpy()
        expected = tensor.astype(float)
        expected[indices] = values[inside]
        runtime.build(step)(Operands(*addresses, biases.ctypes.data, sides.ctypes.data), 0, 0)
        assert_close(*((other, values) if limited == "source" else (tensor, expected)), step.result.dtype)


@pytest.mark.parametrize(("result", "inputs"), [*itertools.product(DType, repeat=2)])
def test_each_pair_of_types_is_converted_or_refused(result, inputs, runtime, new):
    random = np.random.default_rng(0)
    specs = [scattered(random, (2, 19, 5), dtype) for dtype in (result, inputs, inputs)]
    step = Elementwise(specs[0], specs[1], Epilogue(side_input=specs[2]))
    y, x, side = (new(random, spec) for spec in specs)
    try:
        run = runtime.build(step)
    except UnsupportedError:
        assert inputs is not DType.FLOAT32
        assert result.accumulator is not inputs.accumulator
        return
    run(Operands(x.ctypes.data, 0, y.ctypes.data, 0, side.ctypes.data), 0, 0)
    assert_close(y, x.astype(float) + side.astype(float), result)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(
    ("count", "lengths"),
    [
        *(
            (count, (length,))
            for count in (1, 19)
            for length in (2, 4, 6, 18, 30, 512, 540, 1250, 4374, 24576)
        ),
        (1, (1 << 19,)),
        (5, (6, 10)),
        (3, (75, 48)),
        (2, (4, 1200)),
        (2, (600, 2)),
        (3, (10, 18, 24)),
    ],
)
def test_fourier_transforms_there_and_back(count, lengths, dtype, runtime, new):
    random, spec = np.random.default_rng(0), TensorSpec(Fourier(count, lengths, dtype).shape, dtype)
    buffer, workspace = new(random, spec), new(random, spec)
    signals, axes = buffer[..., : lengths[-1]].astype(float), range(1, len(spec.shape))
    for inverse in (False, True):
        run = runtime.build(Fourier(count, lengths, dtype, inverse))
        run(Operands(0, 0, buffer.ctypes.data), workspace.ctypes.data, 0)
        if inverse:
            assert_close(buffer[..., : lengths[-1]], math.prod(lengths) * signals, dtype, eps=6)
        else:
            assert_close(buffer, np.fft.rfftn(signals, axes=axes).view(float), dtype, eps=6)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("length", [2, 14, 64, 2050])
@pytest.mark.parametrize("conjugates", [False, True])
def test_products_of_spectra(length, conjugates, dtype, runtime, new):
    specs = [TensorSpec((*shape, length), dtype) for shape in ((2, 3, 4), (2, 3, 5), (4, 3, 5))]
    result, left, right = map(functools.partial(new, np.random.default_rng(0)), specs)
    run = runtime.build(SpectralProduct(*specs, conjugates))
    run(Operands(left.ctypes.data, right.ctypes.data, result.ctypes.data), 0, 0)
    left, right = (array.astype(float).view(complex) for array in (left, right))
    expected = np.einsum("agkf,bgkf->agbf", left, right.conj() if conjugates else right)
    assert_close(result, np.ascontiguousarray(expected).view(float), dtype)


def test_sums_of_frames(runtime, new, seed):
    for random in map(np.random.default_rng, range(40 * seed, 40 * seed + 40)):
        rank, dtype = pick(random, 1, 2, 3), pick(random, *REALS)
        counts, taps, hops, extents = (random.integers(1, top, rank).tolist() for top in (5, 7, 5, 16))
        starts = (-random.integers(0, 5, rank)).tolist()
        shapes = (2, 3, *extents), (2, 3, *(n for pair in zip(counts, taps, strict=True) for n in pair))
        specs = [scattered(random, shape, dtype) for shape in shapes]
        result, frames = (new(random, spec) for spec in specs)
        run = runtime.build(FrameSum(*specs, tuple(starts), tuple(hops)))
        run(Operands(frames.ctypes.data, 0, result.ctypes.data), 0, 0)
        expected = np.zeros(result.shape)
        for index in np.ndindex(frames.shape[2:]):
            position = np.array(starts) + np.array(index[::2]) * hops + index[1::2]
            if ((position >= 0) & (position < extents)).all():
                expected[:, :, *position] += frames[:, :, *index]
        assert_close(result, expected, dtype)


def test_a_prelu_has_a_slope_for_each_channel(runtime, new):
    for random in map(np.random.default_rng, range(30)):
        shape = [pick(random, 1, 3, 17, 33) for _ in range(3)]
        dtype = pick(random, *DType)
        result, source = (scattered(random, shape, dtype) for _ in range(2))
        vector = TensorSpec(shape[1:2], dtype)
        y, x, bias, slope = (new(random, spec) for spec in (result, source, vector, vector))
        step = Elementwise(result, source, Epilogue(vector, activation=Activation.PRELU, slope=vector))
        runtime.build(step)(
            Operands(x.ctypes.data, 0, y.ctypes.data, bias.ctypes.data, slope=slope.ctypes.data), 0, 0
        )
        sums = x.astype(float) + bias.astype(float)[:, None]
        assert_close(y, np.where(sums < 0, sums * slope.astype(float)[:, None], sums), dtype)
