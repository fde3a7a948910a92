"""Inputs at an address that is no multiple of their elements' size, such as weights mapped from a file.

No kernel may read those, so their bytes are copied first.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from convengine.executor import Address, chain
from convengine.ir.roles import SLOTS, WORKSPACE
from convengine.ir.tensor import MAX_ALIGNMENT, TensorSpec, align_scratch
from convengine.planning.stats import Counters
from convengine.plugin_api.kernel import Kernel
from convengine.runtimes import Copy, Runtime

_MESSAGE = (
    "an operand's address is no multiple of its elements' size, as with weights that are mapped from a file, "
    "so each call copies it. Copy it once yourself to save that time"
)


def count_realignment(misaligned: Mapping[str, TensorSpec], counters: Counters) -> None:
    """Counts a new call key in the stats, if any of its inputs is misaligned."""
    if misaligned:
        counters.count_fallback("realignments", _MESSAGE)


def realigning(kernel: Kernel, misaligned: Mapping[str, TensorSpec], runtime: Runtime) -> Kernel:
    """Wraps a kernel so that it first copies the `misaligned` inputs, and runs on the copies.

    The copies lie in the workspace, after the kernel's own part.
    """
    if not misaligned:
        return kernel
    addresses: dict[str, Address] = {name: (name, 0) for name in SLOTS}
    copies, nbytes = [], align_scratch(kernel.workspace_bytes)
    for role, spec in misaligned.items():
        low = spec.bounds[0]
        start = nbytes + low % MAX_ALIGNMENT
        copies.append(
            chain(runtime.build(Copy(spec.span_bytes))).on({"x": (role, low), "y": (WORKSPACE, start)})
        )
        addresses[role] = WORKSPACE, start - low
        nbytes += align_scratch(spec.span_bytes + MAX_ALIGNMENT)
    return replace(kernel, run=chain(*copies, chain(kernel.run).on(addresses)), workspace_bytes=nbytes)
