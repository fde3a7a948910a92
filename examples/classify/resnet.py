"""ResNet-18 on convengine, with NumPy for the pooling and the classifier."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import convengine as ce
from examples.classify import assets


class Convolution:
    """A convolution, its batch norm, the residual sum and the ReLU, as one planned call."""

    def __init__(self, engine: ce.Engine, w: NDArray[Any], bias: NDArray[Any], **arguments: Any) -> None:
        self._engine = engine
        channels_last = np.ascontiguousarray(w.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        self._w = engine.prepack(ce.to_device(channels_last, engine.device))
        self._bias = ce.to_device(bias, engine.device)
        self._arguments = arguments | {"padding": w.shape[2] // 2}
        self._inputs: tuple[ce.Array, ce.Array | None]
        self.plan: ce.Plan | None = None

    def __call__(self, x: ce.Array, residual: ce.Array | None = None) -> ce.Array:
        if self.plan is None:
            self.plan = self._engine.plan(
                "conv", x, self._w, self._bias, side_input=residual, **self._arguments
            )
        self._inputs = x, residual
        y: ce.Array = self.plan(x, self._w, bias=self._bias, side_input=residual)
        return y

    def seconds(self, calls: int = 20) -> float:
        """The time of one call on the last inputs. Fetching the last result waits for a GPU."""
        start = time.perf_counter()
        for _ in range(calls):
            y = self(*self._inputs)
        y.numpy()
        return (time.perf_counter() - start) / calls


def _max_pool(x: NDArray[Any]) -> NDArray[Any]:
    """3 x 3 with stride 2. Zeros will do for padding, after a ReLU."""
    padded = np.pad(x.transpose(0, 2, 3, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    height, width = x.shape[2:]
    taps = [
        padded[:, i : i + height : 2, j : j + width : 2] for i, j in itertools.product(range(3), repeat=2)
    ]
    return np.asarray(np.max(taps, axis=0)).transpose(0, 3, 1, 2)


class ResNet18:
    """It runs wherever the engine's config has its first backend."""

    def __init__(self, engine: ce.Engine, weights: assets.Weights) -> None:
        self._device = engine.device
        self._classifier = weights["fc.weight"], weights["fc.bias"]
        self.layers: dict[str, Convolution] = {}
        for name, (w, bias) in assets.folded(weights).items():
            widens = w.shape[0] != w.shape[1]
            activation = None if "downsample" in name else "relu"
            self.layers[name] = Convolution(engine, w, bias, stride=2 if widens else 1, activation=activation)

    def __call__(
        self, image: NDArray[Any], on_layer: Callable[[str], None] = lambda name: None
    ) -> NDArray[Any]:
        """The logits. `on_layer` hears of each layer just before it runs."""

        def run(name: str, x: ce.Array, residual: ce.Array | None = None) -> ce.Array:
            on_layer(name)
            return self.layers[name](x, residual)

        x = run("conv1", ce.to_device(image, self._device))
        x = ce.to_device(_max_pool(x.numpy()), self._device)
        for stage, index in itertools.product(range(1, len(assets.STAGE_CHANNELS) + 1), range(2)):
            block, shortcut = f"layer{stage}.{index}", f"layer{stage}.{index}.downsample.0"
            residual = run(shortcut, x) if shortcut in self.layers else x
            x = run(f"{block}.conv2", run(f"{block}.conv1", x), residual)
        weight, bias = self._classifier
        return np.asarray(np.einsum("nc,kc->nk", x.numpy().mean(axis=(2, 3)), weight) + bias)
