"""Seeded inputs for a quantized problem, and a sample of its result from exact sums."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.planning.oracle import PERIODS, Indices, Oracle, steepness

_SPREAD = 40  # The usual size of a sum, in units of what it is rounded to. So few results saturate.
_SLACK = 1e-4  # Of that size. A sum that is so near a tie may be rounded either way.


@functools.cache
def _integers(role: str, low: int, high: int, ends: float) -> NDArray[Any]:
    """Random integers, of which that share is one of the two ends."""
    random = np.random.default_rng(period := PERIODS[role])
    values = random.integers(low, high + 1, period)
    values = np.where(random.random(period) < ends, random.choice([low, high], period), values)
    return values.astype(np.int8 if low < 0 else np.uint8)


@functools.cache
def _uniform(role: str) -> NDArray[Any]:
    return np.random.default_rng(period := PERIODS[role]).uniform(-1, 1, period)


class IntegerOracle(Oracle):
    """An Oracle for a quantized problem. An integer's error is its distance from the real result, in units.

    Half of the weights are the ends of their range. If it `is_hostile` so is all of x, which shows a kernel
    that saturates.
    """

    def _expect(self, only_ends: bool) -> tuple[list[Indices], tuple[int, ...]]:
        problem, epilogue, encodings = self._problem, self._problem.epilogue, self._problem.encodings
        assert encodings
        rounding = encodings.sums or encodings.y
        size = _SPREAD * rounding.scale if rounding else 1.0
        x, w = (
            _integers("x", *encodings.x.bounds, only_ends),
            _integers("w", *encodings.weight_bounds, 0.5),
        )
        centred = x - float(encodings.x.zero_point)
        usual_sum = math.sqrt(problem.terms * np.mean(centred**2) * np.mean(np.square(w, dtype=float)))
        w_scale = size / (usual_sum * encodings.x.scale * (abs(epilogue.conv_scale) or 1))
        reals = {role: _uniform(role) * (1 if role == "slope" else size) for role in epilogue.tensors}
        reals["w_scale"] = np.clip(w_scale * (1 + _uniform("w_scale") / 2), 1e-37, 1e37)
        self.patterns = {"x": x, "w": w} | {role: each.astype(np.float32) for role, each in reals.items()}
        if side := encodings.side_input:
            self.patterns["side_input"] = _integers("side_input", *side.bounds, 0)
        self._tables = {role: each.astype(np.float64) for role, each in self.patterns.items()} | {
            "x": centred
        }

        indices, sums = self._data_sums()
        others = [
            self._read(role, indices if role == "side_input" else indices[1:2]) if role in reals else None
            for role in ("bias", "side_input", "slope")
        ]
        sums *= self._read("w_scale", indices[1:2])
        slack = _SLACK * usual_sum * w_scale * bool(rounding)
        ends = np.array([encodings.finish(sums + sign * slack, epilogue, *others) for sign in (-1, 1)])
        if y := encodings.y:
            ends, self.magnitude = np.clip(ends / y.scale + y.zero_point, *y.bounds), 1.0
        else:
            self.magnitude = max(
                float(abs(ends).max()), 2 * size * steepness(epilogue.activation, epilogue.alpha)
            )
        self._lowest, self._highest = ends.min(0).reshape(-1), ends.max(0).reshape(-1)
        return indices, sums.shape

    @np.errstate(all="ignore")
    def error(self, actual: NDArray[Any]) -> float:
        gaps = np.maximum(self._lowest - actual, actual - self._highest)
        return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0) / self.magnitude)
