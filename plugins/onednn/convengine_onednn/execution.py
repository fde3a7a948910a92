"""Runs one primitive: through _execute.c, or through ctypes where that is not built."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping
from typing import NamedTuple

from convengine.backend import Handle, Operands, Run, address_of, native_run, optional_extension
from convengine_onednn.library import ExecArg, error_for, library

extension = optional_extension(f"{__package__}._execute")

WORKSPACE = "workspace"
_SLOTS = *Operands._fields, WORKSPACE, None
_FUNCTIONS = "stream_create", "stream_destroy", "memory_create", "memory_destroy", "primitive_execute"
_IN_ORDER = 1
_VECTOR_BYTES = 64


class Memory(NamedTuple):
    """A tensor that lies `offset` bytes into an operand, into the workspace or, for None, into all memory."""

    layout: Handle
    buffer: str | None
    offset: int = 0
    owner: object = None


def constant(layout: Handle, data: bytes) -> Memory:
    """A tensor with those bytes, which the kernel keeps."""
    copy = ctypes.create_string_buffer(data, _VECTOR_BYTES)
    return Memory(layout, None, ctypes.addressof(copy), copy)


def primitive_run(primitive: Handle, arguments: Mapping[int, Memory], copies_side_input: bool) -> Run:
    """The primitive as a Kernel's `run`. One that copies the side input to `y` skips that if they are one."""
    dnnl = library()
    tensors = [(kind, m.layout, _SLOTS.index(m.buffer), m.offset) for kind, m in arguments.items()]
    if extension:
        fields = [address_of(getattr(dnnl, name)) for name in _FUNCTIONS]
        fields += address_of(dnnl.engine), address_of(primitive), copies_side_input, len(tensors)
        for kind, layout, slot, offset in tensors:
            fields += kind, address_of(layout), slot, offset
        return native_run(
            extension.RUN, struct.pack(f"{len(fields)}Q", *fields), _raise, primitive, arguments
        )

    def run(operands: Operands, workspace: int, _stream: int) -> None:
        if copies_side_input and operands.side_input == operands.y:
            return
        table = *operands, workspace, 0
        memories = {
            kind: dnnl.create(
                "memory", dnnl.memory_create, layout, dnnl.engine, table[_SLOTS.index(buffer)] + offset
            )
            for kind, (layout, buffer, offset, _) in arguments.items()
        }
        pairs = (ExecArg * len(memories))(*(ExecArg(kind, m._as_parameter_) for kind, m in memories.items()))
        stream = dnnl.create("stream", dnnl.stream_create, dnnl.engine, _IN_ORDER)
        dnnl.primitive_execute(primitive, stream, len(pairs), pairs)

    return run


def _raise(status: int) -> None:
    raise error_for(status, "dnnl_primitive_execute")
