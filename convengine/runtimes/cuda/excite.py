"""Builds an Excite step on the kernel of excite.cu."""

from __future__ import annotations

import math
import struct
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convengine.executor import Run
from convengine.ir.encoding import Encoding, finite_factor
from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.base import Runtime
from convengine.runtimes.cuda.reductions import lanes_of
from convengine.runtimes.graph_steps import Excite, Gate, GateLayer

_THREADS = 512  # Unless a block has more outputs.
_MAX_PARTS = 8  # The largest cluster that every card with clusters has.
_MIN_SLICE = 32  # A sector of memory.
_MAX_LANES = 8  # With more, the threads' sums would take longer to add up than to load.
_PIECE = 16
_AFFINE = np.dtype({"names": ["offset", "factor", "bias"], "formats": ["i4", "f4", "f4"], "itemsize": 16})
_pack = struct.Struct("Q4q4ififi").pack


class _Cut(NamedTuple):
    """How a sample is divided among blocks. Both counts of channels are whole pieces."""

    parts: int
    slice: int
    hidden: int

    @classmethod
    def of(cls, gpu: Gpu, step: Excite) -> _Cut:
        """As many parts as help to fill the card, if it has clusters."""
        hidden, channels = step.gate.layers[0].weights.shape
        most = min(2 * gpu.processors // step.source.shape[0], _MAX_PARTS) if gpu.capability >= 90 else 1
        each = _in_pieces(max(-(-channels // max(most, 1)), min(channels, _MIN_SLICE)))
        return cls(-(-channels // each), each, _in_pieces(hidden))

    @property
    def threads(self) -> int:
        """Those of a block, each of which finishes at most one output of a layer."""
        return _THREADS if max(self.slice, self.hidden) <= _THREADS else 2 * _THREADS

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's struct Shared."""
        return 10 * self.slice + (5 + 4 * self.parts) * self.hidden + 2 * 256 + 16


# A gate's constants, with their owner. The sizes of its graph share them.
_uploaded: weakref.WeakKeyDictionary[Gate, dict[_Cut, tuple[object, int]]] = weakref.WeakKeyDictionary()


def source_for(gpu: Gpu, step: Excite) -> Source:
    """The kernel's source, which does not depend on the positions."""
    cut = _Cut.of(gpu, step)
    squeezing, exciting = (
        each.activation.function if each.activation else "none" for each in step.gate.layers
    )
    return Source.of(
        __package__,
        "excite.cu",
        THREADS=cut.threads,
        LANES=math.gcd(lanes_of(step.source, 2), lanes_of(step.result, 2), _MAX_LANES),
        PARTS=cut.parts,
        SLICE=cut.slice,
        HIDDEN=cut.hidden,
        SQUEEZING=squeezing,
        EXCITING=exciting,
        APPLIES=step.product is not None,
    )


def build(runtime: Runtime, gpu: Gpu, step: Excite) -> Run:
    """The step's kernel. The gate's constants are uploaded now, unless they have been."""
    gate, x, (samples, positions, channels) = step.gate, step.encoding, step.source.shape
    cut, copies = _Cut.of(gpu, step), _uploaded.setdefault(gate, {})
    if cut not in copies:
        data = _parts(gate, cut)
        owner, address = runtime.allocate(data.nbytes, 0)
        runtime.upload(address, data, 0)
        copies[cut] = owner, address
    owner, address = copies[cut]
    gates, product = gate.layers[1].result, step.product or Encoding()
    arguments = _pack(
        address,
        *step.result.strides[:2],
        *step.source.strides[:2],
        *(positions, channels, x.zero_point, gates.zero_point),
        *(finite_factor(x.scale / gate.means.scale), gate.means.zero_point),
        *(finite_factor(x.scale * gates.scale / product.scale), product.zero_point),
    )
    function = gpu.load(source_for(gpu, step), "excite", cut.threads, cut.shared_bytes)
    return function.launcher(samples * cut.parts, cut.parts).bind(("y", "x"), arguments, owner)


def _in_pieces(channels: int) -> int:
    return channels + -channels % _PIECE


def _parts(gate: Gate, cut: _Cut) -> NDArray[Any]:
    """The bytes of the kernel's struct Part, for each block of a cluster."""
    (squeezing, exciting), hidden = gate.layers, range(cut.hidden)
    layers: list[bytes] = []
    for start in range(0, cut.parts * cut.slice, cut.slice):
        own = range(start, start + cut.slice)
        layers += _layer(squeezing, gate.means, own, hidden), _layer(exciting, squeezing.result, hidden, own)
    return np.frombuffer(b"".join(layers), np.uint8)


def _layer(layer: GateLayer, x: Encoding, inputs: range, outputs: range) -> bytes:
    """The kernel's struct Layer for those channels, which may reach past the last."""
    rows, term = slice(outputs.start, outputs.stop), layer.activation
    own = layer.weights[rows, inputs.start : inputs.stop]
    weights = np.pad(own, ((0, len(outputs) - own.shape[0]), (0, len(inputs) - own.shape[1])))
    affines = np.zeros(len(outputs), _AFFINE)
    used = affines[: len(own)]
    used["offset"] = layer.weights[rows].sum(1, dtype=np.int32) * x.zero_point
    used["factor"], used["bias"] = layer.w_scale[rows] * x.scale, layer.bias[rows]
    parameters = (term.alpha, term.beta) if term else (0, 0)
    return (
        weights.reshape(len(outputs), -1, _PIECE).swapaxes(0, 1).tobytes()
        + affines.tobytes()
        + layer.entries
        + struct.pack("fi2f", 1 / layer.rounding.scale, layer.rounding.zero_point, *parameters)
    )
