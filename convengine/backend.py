"""All that a plugin needs. docs/backends.md explains how the parts fit."""

from convengine._support.extensions import address_of, optional_extension
from convengine.errors import BackendError, OutOfMemoryError, UnavailableError, UnsupportedError
from convengine.executor import Run, chain, native_run
from convengine.ir.encoding import Encoding, Encodings
from convengine.ir.epilogue import Activation, Epilogue
from convengine.ir.problem import Axis, Kind, Problem
from convengine.ir.prologue import Prologue
from convengine.ir.tensor import DType, Layout, TensorSpec, align_scratch
from convengine.plugin_api.fingerprints import source_digest
from convengine.plugin_api.gpu import Gpu, Source
from convengine.plugin_api.handle import Handle
from convengine.plugin_api.hookspecs import hookimpl
from convengine.plugin_api.kernel import (
    API_VERSION,
    Backend,
    Candidate,
    Kernel,
    Note,
    Operands,
    Packing,
    Tier,
)
from convengine.plugin_api.quantized import encoding_macros, packed_encodings
from convengine.runtimes import device_model, gpu_for
from convengine.runtimes.cuda.libraries import nvidia_library

__all__ = [
    "API_VERSION",
    "Activation",
    "Axis",
    "Backend",
    "BackendError",
    "Candidate",
    "DType",
    "Encoding",
    "Encodings",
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
    "Prologue",
    "Run",
    "Source",
    "TensorSpec",
    "Tier",
    "UnavailableError",
    "UnsupportedError",
    "address_of",
    "align_scratch",
    "chain",
    "device_model",
    "encoding_macros",
    "gpu_for",
    "hookimpl",
    "native_run",
    "nvidia_library",
    "optional_extension",
    "packed_encodings",
    "source_digest",
]
