"""An execution plan as a Kernel."""

from __future__ import annotations

import ctypes
import functools
import struct

from convengine.backend import Handle, Kernel, Operands, Problem, address_of, native_run
from convengine_cudnn import constants as c
from convengine_cudnn.context import Context, context_for, extension
from convengine_cudnn.graph import tensor_id
from convengine_cudnn.library import library

# In the order of _execute.c's KernelContext.
_FUNCTIONS = (
    "BackendCreateDescriptor",
    "BackendSetAttribute",
    "BackendFinalize",
    "BackendDestroyDescriptor",
    "SetStream",
    "BackendExecute",
)


def plan_kernel(problem: Problem, plan: Handle) -> Kernel:
    """The kernel that runs an execution plan, and keeps it alive."""
    cudnn, context = library(), context_for(problem.device)
    ids = [tensor_id(role) for role in problem.tensors]
    if extension:
        run = native_run(extension.RUN, _kernel_context(context, plan, ids), cudnn.check, plan)
    else:
        run = functools.partial(_execute_in_python, context, plan, ids)
    return Kernel(run, cudnn.numbers(plan, c.PLAN_WORKSPACE_BYTES)[0])


def _kernel_context(context: Context, plan: Handle, ids: list[int]) -> bytes:
    functions = (address_of(getattr(library(), name)) for name in _FUNCTIONS)
    handles = context.handle.value, plan._as_parameter_.value, ctypes.addressof(context.stream)
    fields = *functions, *handles, context.native_lock, len(ids), *ids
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
