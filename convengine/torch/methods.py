"""Instance attributes that hide a module's methods, and follow it into each kind of copy."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeAlias

from torch import fx, nn

from convengine.engine import Engine

Maker: TypeAlias = Callable[[nn.Module, Engine | None], object]


class Method:
    """An instance attribute that overrides the method `name` of one module.

    The module is held weakly, so dropping a model frees it at once.
    """

    name: str

    def __init__(self, module: nn.Module, engine: Engine | None) -> None:
        self.module: Any = weakref.ref(module)
        self.engine = engine

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.module(), self.engine)


class Computation(Method):
    """A method that computes for its module, such as its convolution. Making one attaches it to the module.

    A shallow copy of the module would share it, and compute with the original's weights and settings. So it
    comes with methods that give each copy one of its own.
    """

    def __init__(self, module: nn.Module, engine: Engine | None) -> None:
        super().__init__(module, engine)
        companions = (each(module, engine) for each in (_Replicate, _Reduce))
        vars(module).update({method.name: method for method in (self, *companions)})

    def maker(self) -> Maker:
        """What gives a copy of the module this method."""
        return type(self)


def method_in(attribute: object) -> Method | None:
    """The Method that a module's attribute is, or is bound to."""
    method = attribute.__self__ if isinstance(attribute, MethodType) else attribute
    return method if isinstance(method, Method) else None


def _methods(module: nn.Module) -> dict[str, Method]:
    """The Methods that are in force on a module, by name.

    Another library may keep one under a new name, and call it from its own: that one is left out.
    """
    found = ((name, method_in(attribute)) for name, attribute in vars(module).items())
    return {name: method for name, method in found if method and method.name == name}


_Computations: TypeAlias = list[tuple[Maker, Engine | None]]


def _computations(module: nn.Module) -> _Computations:
    return [
        (each.maker(), each.engine) for each in _methods(module).values() if isinstance(each, Computation)
    ]


def remake(
    make: Callable[..., nn.Module], arguments: tuple[Any, ...], computations: _Computations
) -> nn.Module:
    """Makes a module with those computations attached. Pickles name this function."""
    module = make(*arguments)
    for computation, engine in computations:
        computation(module, engine)
    return module


def _without_methods(state: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    ours = _methods(module)
    return {name: value for name, value in state.items() if name not in ours}


class DeepCopy(Method):
    """Overrides `__deepcopy__`, for a class whose own would copy the Methods with all other attributes."""

    name = "__deepcopy__"

    def __call__(self, memo: dict[int, Any]) -> nn.Module:
        module = self.module()
        names = _methods(module).keys()
        memo.update((id(vars(module)[name]), None) for name in names)
        twin: nn.Module = getattr(type(module), self.name)(module, memo)
        for name in names:
            vars(twin).pop(name, None)
        return remake(lambda: twin, (), _computations(module))


class _Replicate(Method):
    """Overrides the method that DataParallel copies a module with, so that replicas stay converted."""

    name = "_replicate_for_data_parallel"

    def __call__(self) -> nn.Module:
        module = self.module()
        return remake(type(module)._replicate_for_data_parallel, (module,), _computations(module))


class _Reduce(Method):
    """Overrides the method that `copy` and `pickle` use, so that each copy gets Methods of its own."""

    name = "__reduce_ex__"

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        module = self.module()
        make, arguments, *rest = getattr(type(module), self.name)(module, protocol)
        if rest and isinstance(rest[0], dict):  # The state.
            rest[0] = _without_methods(rest[0], module)
        elif isinstance(module, fx.GraphModule):  # It has its state as its first argument.
            arguments = _without_methods(arguments[0], module), *arguments[1:]
        return remake, (make, arguments, _computations(module)), *rest
