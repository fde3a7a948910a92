"""CuPy's arrays, on its streams and in its memory pool."""

import numpy as np
import pytest

from tests.support import assert_conv, engine, normal

pytestmark = pytest.mark.gpu
X, W = normal(2, 16, 20, 20), normal(16, 16, 3, 3)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_results_are_its_arrays_from_its_pool_in_the_inputs_layout(cupy):
    own, x, w = engine(selection="heuristic"), cupy.asarray(X), cupy.asarray(W)
    channels_last = cupy.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    before = cupy.get_default_memory_pool().used_bytes()
    results = (
        own.conv(x, w),
        own.conv(channels_last, own.prepack(w)),
        own.conv(x[..., ::-1], w[..., ::-1])[..., ::-1],
    )
    assert cupy.get_default_memory_pool().used_bytes() >= before + sum(y.nbytes for y in results)
    assert (results[0].flags.c_contiguous, results[1].strides[1]) == (True, 4)
    for y in results:
        assert type(y) is cupy.ndarray
        assert_conv(y.get(), X, W)
    assert own.conv(x[:0], w).shape == (0, 16, 18, 18)


@pytest.mark.parametrize("is_explicit", [False, True])
def test_work_follows_what_is_queued_on_the_stream(cupy, is_explicit):
    own, x, w, stream = (
        engine(selection="heuristic"),
        cupy.zeros(X.shape, "f"),
        cupy.asarray(W),
        cupy.cuda.Stream(non_blocking=True),
    )
    values, ballast = cupy.asarray(X), cupy.ones(2**26, np.float32)
    own.conv(x, w)
    cupy.cuda.Device().synchronize()
    with stream:
        for _ in range(50):
            ballast *= 1
        x += values
        y = None if is_explicit else own.conv(x, w)
    y = own.conv(x, w, stream=stream.ptr) if is_explicit else y
    stream.synchronize()
    assert_conv(y.get(), X, W)
