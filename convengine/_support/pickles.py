"""Keeps the module paths that released pickles hold for public classes which have since moved."""

import importlib
import sys

_MOVED = {
    "tensor": "ir.tensor",
    "problem": "ir.problem",
    "epilogue": "ir.epilogue",
    "kernel": "plugin_api.kernel",
    "gpu": "plugin_api.gpu",
}


def register_released_paths() -> None:
    """Adds the old module paths to `sys.modules`, where pickle finds them after importing the package."""
    for old, new in _MOVED.items():
        sys.modules[f"convengine.{old}"] = importlib.import_module(f"convengine.{new}")
