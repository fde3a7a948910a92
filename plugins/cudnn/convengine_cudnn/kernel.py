"""An execution plan as a Kernel."""

from __future__ import annotations

import ctypes

from convengine.backend import Handle, Kernel, Operands, Problem
from convengine_cudnn import constants as c
from convengine_cudnn.context import context_for
from convengine_cudnn.graph import tensor_id
from convengine_cudnn.library import library

_MAX_PACKS = 32


def plan_kernel(problem: Problem, plan: Handle) -> Kernel:
    cudnn, context = library(), context_for(problem.device)
    ids = [tensor_id(role) for role in problem.tensors]
    id_array, address_array = (ctypes.c_int64 * len(ids))(*ids), ctypes.c_void_p * len(ids)
    # A pack binds addresses to tensors. Caching allocators give the same ones again and again.
    packs: dict[tuple[Operands, int], Handle] = {}
    execute = cudnn.BackendExecute

    def new_pack(operands: Operands, workspace: int) -> Handle:
        pack = cudnn.blank(c.Descriptor.VARIANT_PACK)
        for (code, of_type), count, values in (
            (c.PACK_IDS, len(ids), id_array),
            (c.PACK_ADDRESSES, len(ids), address_array(*[operands[i] for i in ids])),
            (c.PACK_WORKSPACE, 1, ctypes.byref(ctypes.c_void_p(workspace))),
        ):
            cudnn.BackendSetAttribute(pack, code, of_type.code, count, values)
        cudnn.BackendFinalize(pack)
        if len(packs) >= _MAX_PACKS:
            del packs[next(iter(packs))]
        packs[operands, workspace] = pack
        return pack

    def run(operands: Operands, workspace: int, stream: int) -> None:
        with context.lock:
            pack = packs.get((operands, workspace)) or new_pack(operands, workspace)
            if stream != context.stream:
                cudnn.SetStream(context.handle, stream)
                context.stream = stream
            if status := execute(context.handle, plan._as_parameter_, pack._as_parameter_):
                raise cudnn.error_for(status)

    return Kernel(run, cudnn.numbers(plan, c.PLAN_WORKSPACE_BYTES)[0])
