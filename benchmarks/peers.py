"""Inference by others than eager PyTorch. A peer gives each of its ways, and its fastest counts."""

from __future__ import annotations

from collections.abc import Callable

import torch

from benchmarks import runtimes
from benchmarks.sides import Sides, Work

Peer = Callable[[Sides], list[Work]]


def compiled(sides: Sides) -> list[Work]:
    """With and without CUDA graphs, which are told that the tensors stay where they are."""
    works = []
    for mode in ("max-autotune-no-cudagraphs", "max-autotune"):
        for tensor in (sides.x, sides.w, sides.bias):
            torch._dynamo.mark_static_address(tensor, guard=False)
        eager = sides.torch_inference()
        # Dynamo keeps what it compiles with the function's code, and tries all of that on each call.
        eager.__code__ = eager.__code__.replace()
        works.append(torch.compile(eager, mode=mode, dynamic=False, fullgraph=True))
    return works


PEERS: dict[str, dict[str, Peer]] = {
    "cpu": {"ONNX Runtime": runtimes.onnx_runtime, "OpenVINO": runtimes.openvino},
    "cuda": {"torch.compile": compiled},
}
