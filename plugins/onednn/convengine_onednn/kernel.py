"""A primitive with the reorders before and after it, as a Kernel."""

from __future__ import annotations

import ctypes
from dataclasses import replace

from convengine.backend import (
    Handle,
    Kernel,
    Operands,
    Packing,
    Problem,
    Run,
    align_scratch,
    chain,
)
from convengine_onednn import descriptors, quantization
from convengine_onednn.execution import WORKSPACE, Memory, primitive_run
from convengine_onednn.library import Arg, library


class _Program:
    """Primitives that run one after another, and the workspace that they need."""

    def __init__(self) -> None:
        self.workspace_bytes = 0
        self.steps: list[Run] = []

    def temporary(self, layout: Handle) -> Memory:
        """Reserves room in the workspace for a tensor of that layout."""
        memory = Memory(layout, WORKSPACE, self.workspace_bytes)
        self.workspace_bytes += align_scratch(library().memory_desc_get_size(layout))
        return memory

    def add(self, descriptor: Handle, arguments: dict[int, Memory], copies_side_input: bool = False) -> None:
        """Adds the descriptor's primitive, with room for its scratchpad."""
        dnnl = library()
        scratchpad = descriptors.memory_of(descriptor, Arg.SCRATCHPAD)
        if dnnl.memory_desc_get_size(scratchpad):
            arguments = arguments | {Arg.SCRATCHPAD: self.temporary(scratchpad)}
        primitive = dnnl.create("primitive", dnnl.primitive_create, descriptor)
        self.steps.append(primitive_run(primitive, arguments, copies_side_input))

    def reorder(self, source: Memory, target: Memory) -> None:
        """Adds a copy from one layout to another."""
        dnnl = library()
        arguments = source.layout, dnnl.engine, target.layout, dnnl.engine, descriptors.attributes()
        descriptor = dnnl.create("primitive_desc", dnnl.reorder_primitive_desc_create, *arguments)
        copies_side_input = (source.buffer, target.buffer) == ("side_input", "y")
        self.add(descriptor, {Arg.SRC: source, Arg.DST: target}, copies_side_input)


def build_kernel(problem: Problem, descriptor: Handle, epilogue_after: bool) -> Kernel:
    """The descriptor's primitive with its reorders. With `epilogue_after`, another one does the epilogue."""
    dnnl, program, packing = library(), _Program(), None
    result = problem.kind.result
    specs = problem.tensors | {"w": descriptors.weights_spec(problem)}
    scaled = descriptors.scales_afterwards(problem)
    if bias := descriptors.bias_spec(problem, broadcast=scaled or epilogue_after):
        specs["bias"] = bias
    given = {role: Memory(descriptors.strided(spec), role) for role, spec in specs.items()}

    used = dict(given)
    for role, argument in descriptors.ARGUMENTS[result].items():
        layout = descriptors.memory_of(descriptor, argument)
        if dnnl.memory_desc_equal(layout, given[role].layout):
            continue
        if role == "w" and problem.prepacked:
            used[role] = Memory(layout, "packed")
            packing = _packing(given[role], used[role], f"{specs[role]}", len(specs[role].shape))
            if encodings := problem.encodings:  # Its copy ends in sums of weights, which depend on these.
                key = f"{packing.key} {packing.nbytes} {problem.dtype} {bool(encodings.x.zero_point)}"
                packing = replace(packing, key=key, is_verbatim=False)
            continue
        used[role] = program.temporary(layout)
        if role != result:
            program.reorder(given[role], used[role])
    if "side_input" in given:  # The sum post-op adds what the destination held before.
        program.reorder(given["side_input"], used["y"])

    arguments: dict[int, Memory] = {arg: used[role] for role, arg in descriptors.ARGUMENTS[result].items()}
    if bias and not epilogue_after:
        arguments[Arg.SECOND_POST_OP_SRC if scaled else Arg.BIAS] = given["bias"]
    if problem.encodings:
        arguments[Arg.SCALES | Arg.WEIGHTS] = given["w_scale"]
        arguments |= quantization.constants(problem)
    program.add(descriptor, arguments)
    if epilogue_after:
        epilogue = descriptors.epilogue_descriptor(
            problem, used["y"].layout, given["bias"].layout if bias else None
        )
        program.add(
            epilogue,
            {Arg.SRC: used["y"], Arg.DST: used["y"]} | ({Arg.SECOND_SRC: given["bias"]} if bias else {}),
        )
    if used[result] is not given[result]:
        program.reorder(used[result], given[result])
    return Kernel(chain(*program.steps), program.workspace_bytes, packing)


def _packing(source: Memory, packed: Memory, source_name: str, rank: int) -> Packing:
    program = _Program()
    program.reorder(source, packed)
    (reorder,), workspace_bytes = program.steps, program.workspace_bytes

    def run(w: int, address: int, stream: int) -> None:
        scratch = ctypes.create_string_buffer(align_scratch(workspace_bytes + 1) * 2)
        reorder(Operands(0, w, 0, packed=address), align_scratch(ctypes.addressof(scratch)), stream)

    key = f"onednn {source_name} {descriptors.spell_layout(packed.layout, rank)}"
    return Packing(
        key, library().memory_desc_get_size(packed.layout), run, is_all_it_reads=True, is_verbatim=True
    )
