"""Bounds on what is taken in, far above what users bring. docs/limits.md states them."""

MIB = 2**20

MAX_CONFIG_BYTES = 4 * MIB
MAX_WORKLOAD_BYTES = 32 * MIB
MAX_EXPORT_BYTES = 512 * MIB  # A selection file of the default size, when full, gives about 100 MiB.
MAX_ONNX_BYTES = 2048 * MIB  # Protobuf's own.
MAX_SELECTION_BYTES = 16 * MIB

MAX_NESTING = 64
MAX_VALUES = 20_000_000  # In a JSON file. Each takes up to 80 bytes of memory, however short it is.
MAX_ENTRIES = 100_000  # A workload's items, and the problems that they pose.
MAX_EXPORT_ENTRIES = 1_000_000
MAX_ONNX_NODES = 1_000_000  # Once its functions are inlined.
MAX_LINE_LENGTH = 4096  # Of a problem's line.

MAX_RANK = 8  # Of a graph's tensors.
MAX_STEP = 2**31 - 1  # Vendor libraries keep strides, padding and dilation in 32 bits.
MAX_TENSOR_BYTES = 2**48  # More than any machine addresses.
