"""A plan as the capsule of `plan.native`, for callers in C."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Mapping
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from convengine._support.extensions import address_of
from convengine.dispatch.packed import PackedForm, PackedWeights
from convengine.dispatch.request import Request
from convengine.executor import Native, Run, chain
from convengine.executor.step_list import RUN_FUNCTION, Status, extension
from convengine.ir.roles import PACKED, ROLES, Operands
from convengine.ir.tensor import align_scratch
from convengine.planning.offers import scratch_bytes
from convengine.plugin_api.kernel import Kernel
from convengine.runtimes import Runtime

_VERSION = 1
_CAPSULE_NAME = b"convengine.kernel"
_pack_requirement = struct.Struct("16sqPqq").pack


class _Requirement(NamedTuple):
    """What a plan requires of one of its operands, as in _executor.c."""

    alignment: int = 0  # 0 if the caller does not provide it. Its address is then `constant`.
    constant: int = 0
    dense_bytes: int = 0  # 0 if it has gaps, which another tensor may lie in.
    may_be_result: bool = False


class _Export(NamedTuple):
    """A plan's function, with its terms for a call. `result` is a role."""

    run: Run
    requirements: Mapping[str, _Requirement]
    result: str
    workspace_bytes: int


class _Kernel(ctypes.Structure):
    """A `convengine_kernel`."""

    _fields_ = (
        ("version", c_int),
        ("run", c_void_p),
        ("context", c_void_p),
        ("workspace_bytes", c_size_t),
        ("last_error", c_void_p),
    )


def native_capsule(
    request: Request, kernel: Kernel, weights: PackedWeights | None, runtime: Runtime
) -> object:
    """The capsule for calls like `request`. It packs `weights` now, if the kernel wants that."""
    requirements = _requirements(request)
    form, packed = PackedForm.of(kernel.packing), 0
    if weights is not None:
        if kernel.packing and form:
            with runtime.activate():
                packed = weights._packed(kernel.packing, form, runtime, weights._home_stream or 0)
        requirements |= {"w": _Requirement(constant=weights._address), PACKED: _Requirement(constant=packed)}
    run = runtime.activating(chain(kernel.run))
    export = _Export(run, requirements, request.problem.kind.result, scratch_bytes(kernel.workspace_bytes))
    return (_capsule_in_c if extension else _capsule_in_python)(export, (weights, form))


def _requirements(request: Request) -> dict[str, _Requirement]:
    problem = request.problem
    return {
        role: _Requirement(
            alignment=1 if role in request.misaligned else spec.alignment,
            dense_bytes=spec.span_bytes if spec.bounds == (0, spec.size * spec.dtype.itemsize) else 0,
            may_be_result=role == problem.kind.result or (role == "side_input" and problem.may_be_in_place),
        )
        for role, spec in problem.tensors.items()
        if spec.size and role != "w_scale"
    }


def _capsule_in_c(export: _Export, weights: object) -> object:
    assert extension
    steps = chain(export.run).native
    head = struct.pack(
        "2P2q", steps.function, steps.context, export.workspace_bytes, ROLES.index(export.result)
    )
    rest = (
        _pack_requirement(role.encode(), *export.requirements.get(role, _Requirement())) for role in ROLES
    )
    entry = Native(extension.RUN_EXPORT, head + b"".join(rest), None, steps, weights)
    kernel = _Kernel(_VERSION, entry.function, entry.context, export.workspace_bytes, extension.LAST_ERROR)
    return extension.capsule(ctypes.addressof(kernel), (kernel, entry))


# Without a C compiler, ctypes stands in for _executor.c, and holds the GIL. A capsule can then have no
# destructor, which might run after Python has ended, so what it needs is never freed.
_never_freed: list[object] = []
_failure = threading.local()
_NO_MESSAGE = ctypes.create_string_buffer(1)
_last_error = ctypes.CFUNCTYPE(c_void_p)(lambda: ctypes.addressof(getattr(_failure, "message", _NO_MESSAGE)))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _capsule_in_python(export: _Export, weights: object) -> object:
    def run(context: int | None, table: int | None, workspace: int | None, stream: int | None) -> int:
        if not table:
            return _fail(Status.BAD_ARGUMENT, "operands is NULL")
        addresses = {
            role: (c_size_t * len(ROLES)).from_address(table)[ROLES.index(role)]
            if needs.alignment
            else needs.constant
            for role, needs in export.requirements.items()
        }
        if refusal := _refusal(export, addresses, workspace or 0):
            return _fail(Status.BAD_ARGUMENT, refusal)
        try:
            export.run(Operands(0, 0, 0)._replace(**addresses), align_scratch(workspace or 0), stream or 0)
        except BaseException as error:  # ctypes would print it, and return no status.
            status = Status.OUT_OF_MEMORY if isinstance(error, MemoryError) else Status.KERNEL_FAILED
            return _fail(status, f"a step in Python raised {error!r}")
        return Status.OK

    function = RUN_FUNCTION(run)
    kernel = _Kernel(_VERSION, address_of(function), None, export.workspace_bytes, address_of(_last_error))
    _never_freed.append((function, kernel, weights))
    return _new_capsule(ctypes.addressof(kernel), _CAPSULE_NAME, None)


def _fail(status: Status, message: str) -> int:
    _failure.message = ctypes.create_string_buffer(message.encode(errors="replace"))
    return status


def _refusal(export: _Export, addresses: Mapping[str, int], workspace: int) -> str:
    def overlap(role: str, start: int, nbytes: int) -> bool:
        end = addresses[role] + export.requirements[role].dense_bytes
        return max(addresses[role], start) < min(end, start + nbytes)

    if export.workspace_bytes and not workspace:
        return "workspace is NULL"
    given = {role: needs for role, needs in export.requirements.items() if needs.alignment}
    result, result_bytes = (
        addresses.get(export.result, 0),
        given.get(export.result, _Requirement()).dense_bytes,
    )
    for role, needs in given.items():
        if not addresses[role]:
            return f"{role} is NULL"
        if addresses[role] % needs.alignment:
            return f"{role} has less alignment than planned"
        if overlap(role, workspace, export.workspace_bytes):
            return f"{role} overlaps the workspace"
        if overlap(role, result, result_bytes) and not (needs.may_be_result and addresses[role] == result):
            return f"{role} overlaps the result"
    return ""
