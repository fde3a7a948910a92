"""Stands in for most of Dynamo's guards on a model that has not been changed.

Dynamo checks some fifty things about each module in every call, which is a third of a small network's time.
While no dictionary of any module has changed, the guards that read only such dictionaries still hold.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version
from torch._dynamo.source import TypeSource, WeakRefCallSource

from convengine.engine import Engine
from convengine.torch.methods import Method

_TABLES = "_modules", "_parameters", "_buffers"
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# These change only with the hooks.
_HOOK_FLAGS = "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"
_attributes_of = operator.attrgetter("__dict__")  # Quicker than `vars`.
_IMMUTABLE = int, float, bool, str, type(None)
# The kinds of guards that depend only on the value itself. Others may look at its class's attributes.
_KINDS = {
    *("BOOL_MATCH", "CONSTANT_MATCH", "EQUALS_MATCH", "NONE_MATCH", "TENSOR_MATCH", "TYPE_MATCH"),
    *("DICT_KEYS_MATCH", "EMPTY_NN_MODULE_HOOKS_DICT", "NOT_PRESENT_IN_GENERIC_DICT", "SEQUENCE_LENGTH"),
    *("CLOSURE_MATCH", "DUPLICATE_INPUT"),
}


class Snapshot:
    """Which objects a model's modules hold, and where their tensors lie."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = modules = list(model.modules())
        states = [vars(each) for each in modules]
        tables = [state[name] for state in states for name in (*_TABLES, *_HOOKS) if name in state]
        self._empty = [each for each in tables if not each]
        self._filled = [each for each in tables if each]
        held = (*model.parameters(), *model.buffers())
        self._tensors = [
            each for each in held if type(each) in (Tensor, nn.Parameter) and each.layout is torch.strided
        ]
        self._marks = self._take()

    def holds(self) -> bool:
        """Whether all is as it was, but for the tensors' values."""
        return not any(self._empty) and self._marks == self._take()

    def _take(self) -> list[list[Any]]:
        probes: Any = (
            (dict_version, map(_attributes_of, self._modules)),
            (dict_version, self._filled),
            (type, self._modules),
            (torch._C._data_address, self._tensors),  # type: ignore[attr-defined]
        )
        return [[*map(probe, items)] for probe, items in probes]

    def needed_guards(self, root: str, guards: Sequence[Any]) -> list[bool]:
        """For each of Dynamo's guards, whether it says more than this does. `root` names the model."""
        # An OrderedDict's version misses its order.
        plain = (each for each in self._filled if type(each) is dict)
        flags = (vars(each).get(name) for each in self._modules for name in _HOOK_FLAGS)
        known = {id(each) for each in (*self._modules, *self._empty, *plain, *flags, *self._tensors)}
        scope, unknown = {"L": {root: self._modules[0]}}, object()

        @functools.cache
        def value_of(source: Any) -> Any:
            """The value that a guard reads, if the way to it leads only through what is known."""
            if not hasattr(source, "base"):
                return self._modules[0] if source.name == f"L[{root!r}]" else unknown
            if (base := value_of(source.base)) is unknown or source.name == source.base.name:
                return base
            member = getattr(source, "member", "")
            is_attribute = source.name == f"{source.base.name}.{member}"
            if is_attribute and member in _constant_members(base):
                return getattr(base, member)
            if isinstance(source, TypeSource) and isinstance(base, Method):
                return type(base)
            if is_attribute and isinstance(base, nn.Module):
                value = vars(base).get(member, unknown)
            elif isinstance(base, dict | tuple) and source.name.startswith(f"{source.base.name}["):
                value = eval(source.name, scope)
            elif isinstance(source, WeakRefCallSource):
                value = base()
            else:
                return unknown
            return (
                value if id(value) in known or isinstance(value, Method) or _is_immutable(value) else unknown
            )

        def is_needed(entry: Any) -> bool:
            sources = [entry.orig_guard.originating_source]
            if entry.guard_type == "DUPLICATE_INPUT":
                sources.append(entry.orig_guard.create_fn.keywords["source_b"])
            return entry.guard_type not in _KINDS or any(value_of(each) is unknown for each in sources)

        return [*map(is_needed, guards)]


def _constant_members(value: Any) -> tuple[str, ...]:
    """The attributes of our own objects that a converted module's call reads, and that never change."""
    if isinstance(value, type):
        return ("__call__",) * issubclass(value, Method)
    return ("module", "engine") if isinstance(value, Method) else ("_number",) * isinstance(value, Engine)


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) in _IMMUTABLE
