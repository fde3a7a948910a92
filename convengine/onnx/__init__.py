"""Runs ONNX models: `load(path).run(None, {"x": x})`. It needs the onnx extra, and no PyTorch."""

try:
    import onnx as _onnx  # noqa: F401
except ImportError as _error:
    raise ImportError('convengine.onnx needs the onnx extra: pip install ".[onnx]"') from _error

from convengine.onnx.model import Model, load

__all__ = ["Model", "load"]
