"""A primitive with the reorders round it, as a Kernel."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from convengine.backend import Handle, Kernel, Operands, Packing, Problem, align_scratch
from convengine_onednn import descriptors
from convengine_onednn.library import Arg, ExecArg, error_for, library

_WORKSPACE = len(Operands._fields)  # Addresses are found in the operands, followed by the workspace.
_Y, _SIDE_INPUT, _PACKED = map(Operands._fields.index, ("y", "side_input", "packed"))


class _Memory(NamedTuple):
    """A tensor that lies `offset` bytes after the address in `slot`."""

    layout: Handle
    slot: int
    offset: int = 0


class _Step(NamedTuple):
    primitive: Handle
    arguments: dict[int, _Memory]
    moot_in_place: bool = False  # It copies the side input to y, which may be the same memory.


class _Binding:
    """oneDNN's memory objects hold addresses, so each run in progress needs a set of its own."""

    def __init__(self, steps: Sequence[_Step]) -> None:
        dnnl = library()
        self._stream = dnnl.create("stream", dnnl.stream_create, dnnl.engine, 1)
        self._objects = {
            memory: dnnl.create("memory", dnnl.memory_create, memory.layout, dnnl.engine, None)
            for memory in dict.fromkeys(memory for step in steps for memory in step.arguments.values())
        }
        # The last item is the address that the object holds now.
        self._pointers: list[list[Any]] = [
            [held._as_parameter_, m.slot, m.offset, 0] for m, held in self._objects.items()
        ]
        self._calls = []
        for step in steps:
            pairs = [
                ExecArg(arg, self._objects[memory]._as_parameter_) for arg, memory in step.arguments.items()
            ]
            call = (
                step.primitive._as_parameter_,
                self._stream._as_parameter_,
                len(pairs),
                (ExecArg * len(pairs))(*pairs),
            )
            self._calls.append((step.moot_in_place, call))
        self._set_address, self._execute = dnnl.memory_set_data_handle, dnnl.primitive_execute

    def run(self, addresses: Sequence[int]) -> None:
        for pointer in self._pointers:
            held, slot, offset, current = pointer
            address = addresses[slot] + offset
            if address != current:
                if status := self._set_address(held, address):
                    raise error_for(status, "dnnl_memory_set_data_handle")
                pointer[3] = address
        for moot_in_place, call in self._calls:
            if moot_in_place and addresses[_SIDE_INPUT] == addresses[_Y]:
                continue
            if status := self._execute(*call):
                raise error_for(status, "dnnl_primitive_execute")


class _Program:
    """Primitives that run one after another, and the workspace that they need."""

    def __init__(self) -> None:
        self.workspace_bytes = 0
        self._steps: list[_Step] = []
        self._idle: list[_Binding] = []

    def temporary(self, layout: Handle) -> _Memory:
        memory = _Memory(layout, _WORKSPACE, self.workspace_bytes)
        self.workspace_bytes += align_scratch(library().memory_desc_get_size(layout))
        return memory

    def add(self, descriptor: Handle, arguments: dict[int, _Memory], moot_in_place: bool = False) -> None:
        dnnl = library()
        scratchpad = descriptors.memory_of(descriptor, Arg.SCRATCHPAD)
        if dnnl.memory_desc_get_size(scratchpad):
            arguments = arguments | {Arg.SCRATCHPAD: self.temporary(scratchpad)}
        self._steps.append(
            _Step(dnnl.create("primitive", dnnl.primitive_create, descriptor), arguments, moot_in_place)
        )

    def reorder(self, source: _Memory, target: _Memory, moot_in_place: bool = False) -> None:
        dnnl = library()
        arguments = source.layout, dnnl.engine, target.layout, dnnl.engine, descriptors.attributes()
        descriptor = dnnl.create("primitive_desc", dnnl.reorder_primitive_desc_create, *arguments)
        self.add(descriptor, {Arg.SRC: source, Arg.DST: target}, moot_in_place)

    def run(self, operands: Operands, workspace: int, stream: int) -> None:
        try:
            binding = self._idle.pop()
        except IndexError:
            binding = _Binding(self._steps)
        binding.run((*operands, workspace))
        self._idle.append(binding)


def build_kernel(problem: Problem, descriptor: Handle, epilogue_after: bool) -> Kernel:
    """With `epilogue_after`, the descriptor leaves the epilogue to a primitive of its own."""
    dnnl, program, packing = library(), _Program(), None
    result = problem.kind.result
    specs = problem.tensors | {"w": descriptors.weights_spec(problem)}
    scaled = problem.epilogue.conv_scale != 1
    if bias := descriptors.bias_spec(problem, broadcast=scaled or epilogue_after):
        specs["bias"] = bias
    given = {
        role: _Memory(descriptors.strided(spec), Operands._fields.index(role)) for role, spec in specs.items()
    }

    used = dict(given)
    for role, argument in descriptors.ARGUMENTS[result].items():
        layout = descriptors.memory_of(descriptor, argument)
        if dnnl.memory_desc_equal(layout, given[role].layout):
            continue
        if role == "w" and problem.prepacked:
            used[role] = _Memory(layout, _PACKED)
            packing = _packing(given[role], used[role], f"{specs[role]}", len(specs[role].shape))
            continue
        used[role] = program.temporary(layout)
        if role != result:
            program.reorder(given[role], used[role])
    if "side_input" in given:  # The sum post-op adds what the destination held before.
        program.reorder(given["side_input"], used["y"], moot_in_place=used["y"] is given["y"])

    arguments: dict[int, _Memory] = {arg: used[role] for role, arg in descriptors.ARGUMENTS[result].items()}
    if bias and not epilogue_after:
        arguments[Arg.SECOND_POST_OP_SRC if scaled else Arg.BIAS] = given["bias"]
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
    return Kernel(program.run, program.workspace_bytes, packing)


def _packing(source: _Memory, packed: _Memory, source_name: str, rank: int) -> Packing:
    program = _Program()
    program.reorder(source, packed)

    def run(w: int, address: int, stream: int) -> None:
        scratch = ctypes.create_string_buffer(align_scratch(program.workspace_bytes + 1) * 2)
        program.run(Operands(0, w, 0, packed=address), align_scratch(ctypes.addressof(scratch)), stream)

    key = f"onednn {source_name} {descriptors.spell_layout(packed.layout, rank)}"
    return Packing(key, library().memory_desc_get_size(packed.layout), run)
