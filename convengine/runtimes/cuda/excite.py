"""Builds an Excite step on the kernel of excite.cu."""

from __future__ import annotations

import math
import struct
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.executor import Run
from convengine.ir.encoding import Encoding
from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.base import Runtime
from convengine.runtimes.cuda.reductions import lanes_of
from convengine.runtimes.graph_steps import Excite, Gate, GateLayer

_THREADS = 1024
_MAX_LANES = 8  # With more, the threads' sums would take longer to add up than to load.
_PIECE = 16
_AFFINE = np.dtype({"names": ["offset", "factor", "bias"], "formats": ["i4", "f4", "f4"], "itemsize": 16})
_pack = struct.Struct("Q4q4ififi").pack
# A gate's constants, with their owner. All sizes of its graph share them.
_uploaded: weakref.WeakKeyDictionary[Gate, tuple[object, int]] = weakref.WeakKeyDictionary()


def source_for(step: Excite) -> Source:
    """The kernel's source, which depends on the channels and on no other extent."""
    squeezing, exciting = (
        each.activation.function if each.activation else "none" for each in step.gate.layers
    )
    hidden, channels = step.gate.layers[0].weights.shape
    return Source.of(
        __package__,
        "excite.cu",
        THREADS=_THREADS,
        LANES=math.gcd(lanes_of(step.source, 2), lanes_of(step.result, 2), _MAX_LANES),
        CHANNELS=channels,
        HIDDEN=hidden,
        SQUEEZING=squeezing,
        EXCITING=exciting,
        APPLIES=step.product is not None,
    )


def build(runtime: Runtime, gpu: Gpu, step: Excite) -> Run:
    """The step's kernel. The gate's constants are uploaded now, unless they have been."""
    gate, x, (samples, positions, channels) = step.gate, step.encoding, step.source.shape
    if gate not in _uploaded:
        inputs = gate.means, gate.layers[0].result
        data = np.concatenate([_constants(*pair) for pair in zip(gate.layers, inputs, strict=True)])
        owner, address = runtime.allocate(data.nbytes, 0)
        runtime.upload(address, data, 0)
        _uploaded[gate] = owner, address
    owner, address = _uploaded[gate]
    gates, product = gate.layers[1].result, step.product or Encoding()
    parts = max(min(gpu.processors // samples, positions * channels // (_THREADS * _MAX_LANES)), 1)
    arguments = _pack(
        address,
        *step.result.strides[:2],
        *step.source.strides[:2],
        *(positions, parts, x.zero_point, gates.zero_point),
        *(x.scale / gate.means.scale, gate.means.zero_point),
        *(x.scale * gates.scale / product.scale, product.zero_point),
    )
    launcher = gpu.load(source_for(step), "excite", _THREADS).launcher(samples * parts)
    return launcher.bind(("y", "x"), arguments, owner)


def _constants(layer: GateLayer, inputs: Encoding) -> NDArray[Any]:
    """The bytes of the kernel's struct Layer."""
    outputs, term = len(layer.weights), layer.activation
    padded = np.pad(layer.weights, ((0, 0), (0, -layer.weights.shape[1] % _PIECE)))
    affines = np.zeros(outputs, _AFFINE)
    affines["offset"] = layer.weights.sum(1, dtype=np.int32) * inputs.zero_point
    affines["factor"], affines["bias"] = layer.w_scale * inputs.scale, layer.bias
    parameters = (term.alpha, term.beta) if term else (0, 0)
    parts = (
        padded.reshape(outputs, -1, _PIECE).swapaxes(0, 1).tobytes(),
        affines.tobytes(),
        layer.entries,
        struct.pack("fi2f", 1 / layer.rounding.scale, layer.rounding.zero_point, *parameters),
    )
    return np.frombuffer(b"".join(parts), np.uint8)
