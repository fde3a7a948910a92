"""The values of cudnn_graph.h that the backend uses."""

import ctypes
from enum import Enum, IntEnum
from typing import Any

from convengine.backend import DType

DATA_TYPES = {DType.FLOAT32: 0, DType.FLOAT64: 1, DType.FLOAT16: 2, DType.BFLOAT16: 9, DType.INT8: 3}
INT32 = 4
CROSS_CORRELATION = 1
HEURISTIC_A, HEURISTIC_FALLBACK = 3, 2
RUNTIME_COMPILATION = 0  # A behaviour note.


class Descriptor(IntEnum):
    """The kinds of backend descriptor: cudnnBackendDescriptorType_t."""

    POINTWISE = 0
    CONVOLUTION = 1
    ENGINE = 2
    ENGINE_CONFIG = 3
    HEURISTICS = 4
    PLAN = 5
    KNOB = 7
    FORWARD = 10
    BACKWARD_FILTER = 11
    BACKWARD_DATA = 12
    POINTWISE_OPERATION = 13
    GRAPH = 15
    VARIANT_PACK = 16
    TENSOR = 17


class Type(Enum):
    """An attribute's type: cuDNN's code for it, and its C type."""

    HANDLE = 0, ctypes.c_void_p
    DATA_TYPE = 1, ctypes.c_int
    BOOLEAN = 2, ctypes.c_bool
    INT64 = 3, ctypes.c_int64
    FLOAT = 4, ctypes.c_float
    DOUBLE = 5, ctypes.c_double
    POINTER = 6, ctypes.c_void_p
    CONVOLUTION_MODE = 7, ctypes.c_int
    HEURISTIC_MODE = 8, ctypes.c_int
    KNOB_TYPE = 9, ctypes.c_int
    NUMERICAL_NOTE = 11, ctypes.c_int
    POINTWISE_MODE = 14, ctypes.c_int
    DESCRIPTOR = 15, ctypes.c_void_p
    BEHAVIOUR_NOTE = 19, ctypes.c_int

    def __init__(self, code: int, ctype: Any) -> None:
        self.code, self.ctype = code, ctype


Attribute = tuple[int, Type]

POINTWISE_MODE = 0, Type.POINTWISE_MODE
POINTWISE_PRECISION = 1, Type.DATA_TYPE
RELU_UPPER_CLIP = 4, Type.DOUBLE
RELU_SLOPE = 5, Type.DOUBLE
ELU_ALPHA = 6, Type.DOUBLE

CONVOLUTION_PRECISION = 100, Type.DATA_TYPE
CONVOLUTION_MODE = 101, Type.CONVOLUTION_MODE
CONVOLUTION_DILATIONS = 102, Type.INT64
CONVOLUTION_STRIDES = 103, Type.INT64
CONVOLUTION_AFTER = 104, Type.INT64
CONVOLUTION_BEFORE = 105, Type.INT64
CONVOLUTION_AXES = 106, Type.INT64

HEURISTICS_MODE = 200, Type.HEURISTIC_MODE
HEURISTICS_GRAPH = 201, Type.DESCRIPTOR
HEURISTICS_RESULTS = 202, Type.DESCRIPTOR
CONFIG_ENGINE = 300, Type.DESCRIPTOR
CONFIG_KNOBS = 302, Type.DESCRIPTOR
PLAN_HANDLE = 400, Type.HANDLE
PLAN_CONFIG = 401, Type.DESCRIPTOR
PLAN_WORKSPACE_BYTES = 402, Type.INT64
KNOB_TYPE = 600, Type.KNOB_TYPE
KNOB_VALUE = 601, Type.INT64

# The codes of each convolution operation's attributes.
OPERATION_CODES = {
    Descriptor.FORWARD: {"alpha": 700, "beta": 701, "geometry": 702, "w": 703, "wide": 704, "narrow": 705},
    Descriptor.BACKWARD_DATA: {
        "alpha": 706,
        "beta": 707,
        "geometry": 708,
        "w": 709,
        "wide": 710,
        "narrow": 711,
    },
    Descriptor.BACKWARD_FILTER: {
        "alpha": 712,
        "beta": 713,
        "geometry": 714,
        "w": 715,
        "wide": 716,
        "narrow": 717,
    },
}
OPERATION_POINTWISE = 750, Type.DESCRIPTOR
OPERATION_FIRST = 751, Type.DESCRIPTOR
OPERATION_SECOND = 752, Type.DESCRIPTOR
OPERATION_RESULT = 753, Type.DESCRIPTOR
OPERATION_FIRST_SCALE = 754, Type.FLOAT
OPERATION_SECOND_SCALE = 755, Type.FLOAT

GRAPH_HANDLE = 800, Type.HANDLE
GRAPH_OPERATIONS = 801, Type.DESCRIPTOR

TENSOR_ALIGNMENT = 900, Type.INT64
TENSOR_DATA_TYPE = 901, Type.DATA_TYPE
TENSOR_SHAPE = 902, Type.INT64
TENSOR_STRIDES = 903, Type.INT64
TENSOR_ID = 906, Type.INT64
TENSOR_IS_VIRTUAL = 907, Type.BOOLEAN

PACK_IDS = 1000, Type.INT64
PACK_ADDRESSES = 1001, Type.POINTER
PACK_WORKSPACE = 1003, Type.POINTER

ENGINE_GRAPH = 1300, Type.DESCRIPTOR
ENGINE_INDEX = 1301, Type.INT64
ENGINE_NUMERICAL_NOTES = 1303, Type.NUMERICAL_NOTE
ENGINE_BEHAVIOUR_NOTES = 1305, Type.BEHAVIOUR_NOTE


class Pointwise(IntEnum):
    """The pointwise operations: cudnnPointwiseMode_t."""

    ADD = 0
    RELU = 100
    TANH = 101
    SIGMOID = 102
    ELU = 103
    GELU = 104
    SWISH = 106


class NumericalNote(IntEnum):
    """The numerical properties of an engine: cudnnBackendNumericalNote_t."""

    TENSOR_CORE = 0
    DOWN_CONVERTS_INPUTS = 1
    REDUCED_PRECISION_SUMS = 2
    FFT = 3
    NONDETERMINISTIC = 4
    WINOGRAD = 5
    KEEPS_NAN = 9
