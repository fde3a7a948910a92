"""The roles of a problem's operands. Every order of them, in Python and in C, is derived from here."""

from __future__ import annotations

from typing import NamedTuple


class Operands(NamedTuple):
    """The addresses of a problem's tensors, by role, and 0 for those it does not have.

    `side_input` may equal `y` if the two have the same strides. Nothing else overlaps the result.
    """

    x: int
    w: int
    y: int
    bias: int = 0
    side_input: int = 0
    packed: int = 0
    x_scale: int = 0
    x_shift: int = 0
    slope: int = 0
    w_scale: int = 0


# As kernels get them, and as `convengine_operands` in convengine.h has them. New roles go at the end.
ROLES = Operands._fields
# Those of an Epilogue that the forward functions have an argument for. No call has those after PACKED.
EPILOGUE_ROLES = "bias", "side_input"
CHANNEL_ROLES = "bias", "slope", "w_scale"  # Those with one value for each output channel.
PACKED = "packed"
WORKSPACE = "workspace"

# A kernel's table of addresses: its operands, then its workspace.
SLOTS = {name: slot for slot, name in enumerate((*ROLES, WORKSPACE))}
# A call's arrays: the pass's two inputs, whose roles depend on the pass, the epilogue's, and the result.
POSITIONS = {name: position for position, name in enumerate(("first", "second", *EPILOGUE_ROLES, "out"))}
