"""An execution plan as a Kernel."""

from __future__ import annotations

import ctypes
import functools
import struct

from convengine.backend import Handle, Kernel, Operands, Problem
from convengine_cudnn import constants as c
from convengine_cudnn.context import Context, context_for, native
from convengine_cudnn.graph import tensor_id
from convengine_cudnn.library import library

# As in a Job of _execute.c.
_FUNCTIONS = (
    "BackendCreateDescriptor",
    "BackendSetAttribute",
    "BackendFinalize",
    "BackendDestroyDescriptor",
    "SetStream",
    "BackendExecute",
)
_MAX_TENSORS = 5


def plan_kernel(problem: Problem, plan: Handle) -> Kernel:
    cudnn, context = library(), context_for(problem.device)
    ids = [tensor_id(role) for role in problem.tensors]
    if native:
        job = _job(context, plan, ids)
        run = functools.partial(native.execute, job, context.native_lock, cudnn.check, plan)
    else:
        run = functools.partial(_execute_in_python, context, plan, ids)
    return Kernel(run, cudnn.numbers(plan, c.PLAN_WORKSPACE_BYTES)[0])


def _job(context: Context, plan: Handle, ids: list[int]) -> bytes:
    functions = (ctypes.cast(getattr(library(), name), ctypes.c_void_p) for name in _FUNCTIONS)
    pointers = [pointer.value for pointer in (*functions, context.handle, plan._as_parameter_)]
    fields = *pointers, ctypes.addressof(context.stream), len(ids), *ids, *[0] * (_MAX_TENSORS - len(ids))
    return struct.pack(f"{len(fields)}Q", *fields)


def _execute_in_python(
    context: Context, plan: Handle, ids: list[int], operands: Operands, workspace: int, stream: int
) -> None:
    cudnn = library()
    addresses = {c.PACK_IDS: ids, c.PACK_ADDRESSES: [operands[i] for i in ids], c.PACK_WORKSPACE: workspace}
    pack = cudnn.make(c.Descriptor.VARIANT_PACK, addresses)
    with context.lock:
        if stream != (context.stream.value or 0):
            cudnn.SetStream(context.handle, stream)
            context.stream.value = stream
        cudnn.BackendExecute(context.handle, plan, pack)
