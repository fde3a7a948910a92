"""Folded constants are rounded to 16 bits in ways whose errors do not add up."""

import ml_dtypes
import numpy as np
import pytest

from convengine.graph import operations as ops
from convengine.graph import reference
from convengine.graph.passes import optimised
from convengine.graph.rounding import balanced
from convengine.ir.precision import tolerance
from convengine.ir.tensor import DType
from convengine.testing.graphs import require_close
from tests.graphs import graph_of, network_of, random

HALVES = DType.BFLOAT16, DType.FLOAT16


def conv_of(weights, groups=1, is_transposed=False):
    return ops.Conv(weights, None, (), (), (), groups, is_transposed)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("is_transposed", "summed"), [(False, (2, 3, 4)), (True, (1,))])
def test_the_errors_of_a_sum_cancel_and_each_stays_small(dtype, is_transposed, summed):
    weights = random(256, 32, 3, 3)
    ours, nearest = (
        (each.astype(np.float32) - weights).reshape(2, 128, 32, 3, 3)
        for each in (balanced(conv_of(weights, 2, is_transposed), dtype), weights.astype(dtype.numpy))
    )
    unit = float(ml_dtypes.finfo(dtype.numpy).eps)  # In the last place of one weight.
    assert ours.sum(summed).std() < unit < nearest.sum(summed).std() / 2
    assert ours.std() < 1.05 * nearest.std()


def test_dense_weights_are_balanced_for_tf32_too():
    weights = random(64, 128, 3, 3)
    rounded = balanced(conv_of(weights), DType.FLOAT32, has_tf32=True)
    assert not (rounded.view(np.uint32) % 2**13).any()
    assert (rounded - weights).sum((1, 2, 3)).std() < 2**-10
    depthwise = conv_of(random(64, 1, 3, 3), 64)
    assert balanced(depthwise, DType.FLOAT32, has_tf32=True) is depthwise.weights


def test_weights_that_are_exact_stay_as_they_are():
    weights = random(8, 64, 1)
    weights[:, ::2], weights[:, 1] = 0, 2**-20
    rounded = balanced(conv_of(weights), DType.BFLOAT16)
    assert not rounded[:, ::2].any()
    assert (rounded[:, 1] == 2**-20).all()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("activation", "is_fused"), [("relu", True), ("leaky_relu", True), ("silu", False)])
def test_a_norm_before_a_convolution_is_fused_only_with_factors_that_are_almost_exact(
    dtype, activation, is_fused
):
    def make(g, x):
        y = g.batch_norm(x, random(64), np.ones(64), np.append(random(63), 0), random(1, 64)[0])
        return g.conv(g.activation(y, activation), random(6, 32, 1), groups=2)

    network, feeds = network_of(graph_of(make, dtype, x=(2, 64, 5))), {"x": random(2, 64, 5)}
    fused = optimised(network)
    found, expected = (reference.run(each, feeds)["y"] for each in (fused, network))
    require_close("y", found, expected, tolerance(dtype))
    factors = np.array([each.constant for each in fused.outputs["y"].inputs[1:]])
    assert len(factors) == 2 * is_fused
    errors = abs(factors.astype(dtype.numpy).astype(np.float32) - factors)
    assert errors.sum() <= float(ml_dtypes.finfo(dtype.numpy).eps) / 100 * abs(factors).sum()
