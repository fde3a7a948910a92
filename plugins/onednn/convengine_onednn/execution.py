"""Runs one primitive: through _execute.c, or through ctypes where that is not built."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

from convengine.backend import Handle, Operands, Run, address_of, native_run, optional_extension
from convengine_onednn.library import ExecArg, error_for, library

extension = optional_extension(f"{__package__}._execute")

WORKSPACE = "workspace"
_SLOTS = *Operands._fields, WORKSPACE
_FUNCTIONS = "stream_create", "stream_destroy", "memory_create", "memory_destroy", "primitive_execute"
_IN_ORDER = 1


class Memory(NamedTuple):
    """A tensor that lies `offset` bytes into an operand, or into the workspace."""

    layout: Handle
    buffer: str
    offset: int = 0


def primitive_run(primitive: Handle, arguments: Mapping[int, Memory], copies_side_input: bool) -> Run:
    """The primitive as a Kernel's `run`. One that copies the side input to `y` skips that if they are one."""
    dnnl = library()
    tensors = [(kind, m.layout, _SLOTS.index(m.buffer), m.offset) for kind, m in arguments.items()]
    if extension:
        fields = [address_of(getattr(dnnl, name)) for name in _FUNCTIONS]
        fields += address_of(dnnl.engine), address_of(primitive), copies_side_input, len(tensors)
        for kind, layout, slot, offset in tensors:
            fields += kind, address_of(layout), slot, offset
        return native_run(extension.RUN, struct.pack(f"{len(fields)}Q", *fields), _raise, primitive, tensors)

    def run(operands: Operands, workspace: int, _stream: int) -> None:
        if copies_side_input and operands.side_input == operands.y:
            return
        table = *operands, workspace
        memories = {
            kind: dnnl.create("memory", dnnl.memory_create, layout, dnnl.engine, table[slot] + offset)
            for kind, layout, slot, offset in tensors
        }
        pairs = (ExecArg * len(memories))(*(ExecArg(kind, m._as_parameter_) for kind, m in memories.items()))
        stream = dnnl.create("stream", dnnl.stream_create, dnnl.engine, _IN_ORDER)
        dnnl.primitive_execute(primitive, stream, len(pairs), pairs)

    return run


def _raise(status: int) -> None:
    raise error_for(status, "dnnl_primitive_execute")
