"""All that a plugin needs. docs/backends.md explains how the parts fit."""

from convengine.epilogue import Activation, Epilogue
from convengine.errors import BackendError, OutOfMemoryError, UnavailableError, UnsupportedError
from convengine.gpu import Gpu, Source
from convengine.handle import Handle
from convengine.hookspecs import hookimpl
from convengine.kernel import API_VERSION, Backend, Candidate, Kernel, Note, Operands, Packing, Tier
from convengine.problem import Axis, Kind, Problem
from convengine.runtimes import device_model, gpu_for
from convengine.runtimes.cuda.libraries import nvidia_library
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
    "Gpu",
    "Handle",
    "Kernel",
    "Kind",
    "Layout",
    "Note",
    "Operands",
    "OutOfMemoryError",
    "Packing",
    "Problem",
    "Source",
    "TensorSpec",
    "Tier",
    "UnavailableError",
    "UnsupportedError",
    "align_scratch",
    "device_model",
    "gpu_for",
    "hookimpl",
    "nvidia_library",
]
