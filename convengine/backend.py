"""All that a plugin needs. docs/backends.md explains how the parts fit."""

from convengine.epilogue import Activation, Epilogue
from convengine.errors import BackendError, OutOfMemoryError, UnavailableError, UnsupportedError
from convengine.handle import Handle
from convengine.hookspecs import hookimpl
from convengine.kernel import API_VERSION, Backend, Candidate, Kernel, Note, Operands, Packing, Tier
from convengine.problem import Axis, Kind, Problem
from convengine.runtimes import device_model
from convengine.tensor import DType, Layout, TensorSpec, align_scratch

__all__ = [
    "API_VERSION",
    "Activation",
    "Axis",
    "Backend",
    "BackendError",
    "Candidate",
    "DType",
    "Epilogue",
    "Handle",
    "Kernel",
    "Kind",
    "Layout",
    "Note",
    "Operands",
    "OutOfMemoryError",
    "Packing",
    "Problem",
    "TensorSpec",
    "Tier",
    "UnavailableError",
    "UnsupportedError",
    "align_scratch",
    "device_model",
    "hookimpl",
]
