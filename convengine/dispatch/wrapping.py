"""Turns a problem's kernel into one that takes just a call's arrays."""

from __future__ import annotations

from dataclasses import replace

from convengine.arrays import to_device
from convengine.dispatch.realignment import realigning
from convengine.dispatch.request import Request
from convengine.executor import Address, chain
from convengine.ir.roles import SLOTS
from convengine.plugin_api.kernel import Kernel
from convengine.runtimes import Runtime


def for_request(kernel: Kernel, request: Request, runtime: Runtime) -> Kernel:
    """The kernel with its own copy of the weights' scales, and with copies of the misaligned inputs."""
    if request.w_scale is not None:
        scales = to_device(request.w_scale, runtime.device)
        addresses: dict[str, Address] = {name: (name, 0) for name in SLOTS}
        run = chain(kernel.run).on(addresses | {"w_scale": (None, scales._address)}, scales)
        kernel = replace(kernel, run=run)
    return realigning(kernel, request.misaligned, runtime)
