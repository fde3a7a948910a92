"""A convolution engine that times every candidate, checks the winner and remembers it."""

from convengine import backend, selection, testing
from convengine._support.pickles import register_released_paths
from convengine.api import (
    conv,
    conv_backward_data,
    conv_backward_filter,
    deconv,
    deconv_backward_data,
    deconv_backward_filter,
    default_engine,
    get_include,
)
from convengine.arrays import Array, ArrayAdapter, register_array_adapter, to_device
from convengine.config import Config
from convengine.dispatch.packed import PackedWeights
from convengine.engine import Engine
from convengine.errors import (
    ArgumentError,
    ArgumentTypeError,
    BackendError,
    CacheMissError,
    CaptureError,
    ConfigError,
    ConvEngineError,
    ConvEngineWarning,
    DeviceError,
    OutOfMemoryError,
    UnavailableError,
    UnsupportedError,
)
from convengine.graph.builder import Graph
from convengine.ir.quantization import Quantization
from convengine.ir.tensor import TensorSpec
from convengine.plan import Plan

__version__ = "0.1.0"

register_released_paths()

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Array",
    "ArrayAdapter",
    "BackendError",
    "CacheMissError",
    "CaptureError",
    "Config",
    "ConfigError",
    "ConvEngineError",
    "ConvEngineWarning",
    "DeviceError",
    "Engine",
    "Graph",
    "OutOfMemoryError",
    "PackedWeights",
    "Plan",
    "Quantization",
    "TensorSpec",
    "UnavailableError",
    "UnsupportedError",
    "backend",
    "conv",
    "conv_backward_data",
    "conv_backward_filter",
    "deconv",
    "deconv_backward_data",
    "deconv_backward_filter",
    "default_engine",
    "get_include",
    "register_array_adapter",
    "selection",
    "testing",
    "to_device",
]
