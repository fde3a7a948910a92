"""A jitted training step of Flax networks on 224x224 images in float32, with our convolutions and XLA's."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import convengine as ce
from benchmarks.timing import in_new_process, median_seconds
from convengine.cli.output import Output
from convengine.planning.report import format_seconds

Layer = Callable[..., Any]  # A convolution and a batch norm: (x, channels, taps, stride, groups).
EXTENT = 224
BATCHES = {"cpu": 8, "cuda": 64}
_CLASSES = 1000
_GRADIENT_ERROR = 2e-2  # A rounding that flips a ReLU shows in the gradients.
# For each stage of MobileNetV2: its expansion, channels, blocks and first stride.
_MOBILE_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _resnet18(nn: Any, layer: Layer, x: Any) -> Any:
    x = nn.max_pool(nn.relu(layer(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = 1 if channels == x.shape[-1] else 2
        branch = layer(nn.relu(layer(x, channels, 3, stride)), channels, 3)
        x = nn.relu(branch + (x if stride == 1 else layer(x, channels, 1, stride)))
    return x


def _mobilenet_v2(nn: Any, layer: Layer, x: Any) -> Any:
    x = nn.relu6(layer(x, 32, 3, 2))
    for expansion, channels, blocks, first_stride in _MOBILE_STAGES:
        for stride in (first_stride, *[1] * (blocks - 1)):
            wide = expansion * x.shape[-1]
            branch = x if expansion == 1 else nn.relu6(layer(x, wide, 1))
            branch = layer(nn.relu6(layer(branch, wide, 3, stride, wide)), channels, 1)
            x = x + branch if branch.shape == x.shape else branch
    return nn.relu6(layer(x, 1280, 1))


NETWORKS = {"resnet18": _resnet18, "mobilenet_v2": _mobilenet_v2}


def _model(name: str, convolve: Callable[..., Any]) -> Any:
    from flax import linen as nn

    def layer(x: Any, channels: int, taps: int, stride: int = 1, groups: int = 1) -> Any:
        conv = functools.partial(nn.Conv, use_bias=False, conv_general_dilated=convolve)
        x = conv(channels, (taps, taps), stride, feature_group_count=groups)(x)
        # These keep most units active, without which rounding errors would grow from layer to layer.
        scale, shift = nn.initializers.constant(0.5), nn.initializers.constant(0.7)
        return nn.BatchNorm(use_running_average=False, scale_init=scale, bias_init=shift)(x)

    def classify(_module: Any, x: Any) -> Any:
        return nn.Dense(_CLASSES)(NETWORKS[name](nn, layer, x).mean((1, 2)))

    return type("Network", (nn.Module,), {"__call__": nn.compact(classify)})()


def _training_step(model: Any) -> Callable[..., Any]:
    """A jitted step of SGD with momentum. From velocities of zero, the new ones are the gradients."""
    import jax

    def step(variables: Any, velocities: Any, x: Any, labels: Any) -> tuple[Any, Any]:
        def loss(weights: Any) -> tuple[Any, Any]:
            logits, statistics = model.apply(variables | {"params": weights}, x, mutable="batch_stats")
            return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, _CLASSES)).sum(1).mean(), statistics

        gradients, statistics = jax.grad(loss, has_aux=True)(variables["params"])
        velocities = jax.tree.map(lambda v, g: 0.9 * v + g, velocities, gradients)
        weights = jax.tree.map(lambda w, v: w - 0.01 * v, variables["params"], velocities)
        return statistics | {"params": weights}, velocities

    return jax.jit(step)


def _require_same_gradients(name: str, ours: Any, theirs: Any, exact: Any) -> None:
    """Each filter is judged by itself. `exact` are XLA's without TF32."""
    for layer in (layer for layer in exact if layer.startswith("Conv")):
        found, xlas, expected = (np.asarray(side[layer]["kernel"]) for side in (ours, theirs, exact))
        error, xlas_error = (np.linalg.norm(g - expected) / np.linalg.norm(expected) for g in (found, xlas))
        if not error <= min(max(_GRADIENT_ERROR, 2.5 * xlas_error), 0.7):
            raise AssertionError(
                f"{name}, {layer}: the gradients differ by {error:.1e}, and XLA's by {xlas_error:.1e}"
            )


def _measure(name: str, device: str, selections: Path) -> list[float]:
    """Our seconds and XLA's. It sets up JAX and the default engine, and so needs a process of its own."""
    platform, _, index = device.partition(":")
    os.environ |= {"JAX_PLATFORMS": platform, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    # It is the default engine that Flax's layers get, and only that one follows lax into TF32.
    os.environ |= {"CONVENGINE_CACHE__PATH": str(selections), "CONVENGINE_CACHE__KEY": "exact"}
    import jax

    import convengine.jax as cej

    jax.config.update("jax_default_device", jax.devices()[int(index or 0)])
    models = [_model(name, convolve) for convolve in (cej.conv_general_dilated, jax.lax.conv_general_dilated)]
    random, batch = np.random.default_rng(0), BATCHES[platform]
    x = jax.numpy.asarray(random.standard_normal((batch, EXTENT, EXTENT, 3), np.float32))
    labels = jax.numpy.asarray(random.integers(_CLASSES, size=batch))
    variables = jax.jit(models[1].init)(jax.random.key(0), x)
    arguments = variables, jax.tree.map(jax.numpy.zeros_like, variables["params"]), x, labels

    def finish(step: Callable[..., Any]) -> Any:
        return jax.block_until_ready(step(*arguments))[1]

    works = [functools.partial(finish, _training_step(model)) for model in models]
    with ce.default_engine().tuning():
        ours, theirs = (work() for work in works)
    with jax.default_matmul_precision("highest"):
        exact = theirs if platform == "cpu" else works[1]()
    _require_same_gradients(name, ours, theirs, exact)
    if handbacks := ce.default_engine().stats().handbacks:
        raise AssertionError(f"{name}: {handbacks} convolutions stayed with lax")
    # Each work waits for its own results, so the timer has no device to wait for.
    return median_seconds(works, "cpu", budget_s=10, many_pools=True)


def run(device: str, output: Output) -> list[dict[str, object]]:
    batch = BATCHES[device.partition(":")[0]]
    with tempfile.TemporaryDirectory() as folder:
        times_s = {
            name: in_new_process(_measure, name, device, Path(folder, "selections.db"))
            for name in output.track(list(NETWORKS), f"Flax, batch {batch}", str)
        }
    columns = "network", "convengine", "XLA", "speed-up"
    rows = [(name, *map(format_seconds, pair), f"{pair[1] / pair[0]:.2f}x") for name, pair in times_s.items()]
    output.line(f"\na Flax training step in float32, batch {batch}")
    output.table(columns, rows, right=columns[1:])
    return [{"network": name, "batch": batch, "seconds": pair} for name, pair in times_s.items()]
