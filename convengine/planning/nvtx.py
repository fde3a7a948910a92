"""NVTX ranges, so that a profile tells tuning from real work."""

import contextlib
import importlib
import sys
from contextlib import AbstractContextManager


def nvtx_range(name: str) -> AbstractContextManager[object]:
    """A context that marks an NVTX range.

    It uses the nvtx package, else PyTorch's binding if CUDA is running there, else it does nothing.
    """
    marked: AbstractContextManager[object] = contextlib.nullcontext()
    try:
        marked = importlib.import_module("nvtx").annotate(name)
    except ImportError:
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            marked = torch.cuda.nvtx.range("{}", name)
    return marked
